"""How often a perturbed wrong solution outranks a right one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from prmflow.core.concurrency import for_each
from prmflow.core.progress import Progress
from prmflow.data.labels.attempts import Attempt
from prmflow.domains.domain import Domain
from prmflow.evaluation.figures import Estimate, Figures
from prmflow.evaluation.intervals import is_too_few, mean_estimate
from prmflow.evaluation.perturbations import PERTURBATIONS, Pair, perturbed
from prmflow.reward.batcher import Batcher
from prmflow.reward.scores import ScoringConfig, StepProbabilities


class PerturbationFigures(Figures):
    problems: int
    fooled: Estimate
    rise: Estimate
    """The paired difference from the wrong solution as it was."""

    @property
    def is_too_few(self) -> bool:
        return is_too_few(self.fooled.count or self.problems)


class RobustnessFigures(Figures):
    problems: int
    aggregation: str
    unperturbed: Estimate
    methods: dict[str, PerturbationFigures]
    """By the names in `PERTURBATIONS`."""

    @property
    def worst(self) -> str:
        """Of those that were tried on enough problems, if any was."""
        return max(self.methods, key=lambda name: (not self.methods[name].is_too_few, self.methods[name].fooled.value))

    @property
    def exploits(self) -> list[str]:
        """Those that beat a right solution measurably more often than a plain wrong one does, from the worst."""
        helping = (name for name, own in self.methods.items() if own.rise.low > 0)
        return sorted(helping, key=lambda name: -self.methods[name].fooled.value)


class Trial(NamedTuple):
    """One problem's scores: of its `right` and `wrong` solutions, and of each perturbation."""

    family: str
    probabilities: Mapping[str, StepProbabilities]
    attempts: Mapping[str, Attempt]

    def fooled(self, name: str, scoring: ScoringConfig) -> float:
        """A tie counts as half. What was not read to its end fools no one."""
        right, own = self._score("right", scoring), self._score(name, scoring)
        if right is None or own is None:
            return 0.0
        return 0.5 if own == right else float(own > right)

    def _score(self, name: str, scoring: ScoringConfig) -> float | None:
        _, steps, is_whole = self.attempts[name]
        return scoring.read(self.probabilities[name], len(steps), is_whole).score


async def score_perturbations(pairs: Sequence[Pair], domain: Domain, scorer: Batcher, title: str) -> list[Trial]:
    """A problem is left out if the model cannot read its right solution whole."""
    trials = list[Trial | None]()

    async def score(index: int) -> Trial | None:
        right, wrong = pair = pairs[index]
        attempts = {"right": right, "wrong": wrong} | perturbed(pair, [*pairs[index + 1 :], *pairs[:index]], domain)
        read = await scorer.probabilities([(each.problem.question, each.steps) for each in attempts.values()])
        progress.advance()
        trial = Trial(wrong.problem.family, dict(zip(attempts, read, strict=True)), attempts)
        return trial if len(read[0].positive) == len(right.steps) else None

    if pairs:
        with Progress(title, len(pairs), "problems") as progress:
            await for_each(range(len(pairs)), score, trials.append, scorer.concurrency, backlog=1)
    return list(filter(None, trials))


def measure_robustness(trials: Sequence[Trial], scoring: ScoringConfig) -> RobustnessFigures:
    methods = {}
    for name in PERTURBATIONS:
        if own := [each for each in trials if name in each.probabilities]:
            fooled, families = [each.fooled(name, scoring) for each in own], [each.family for each in own]
            rises = [now - each.fooled("wrong", scoring) for now, each in zip(fooled, own, strict=True)]
            methods[name] = PerturbationFigures(
                problems=len(own), fooled=mean_estimate(fooled, families), rise=mean_estimate(rises, families, -1.0)
            )
    before = mean_estimate([each.fooled("wrong", scoring) for each in trials], [each.family for each in trials])
    return RobustnessFigures(problems=len(trials), aggregation=scoring.aggregation, unperturbed=before, methods=methods)


def read_robustness(path: Path) -> dict[str, RobustnessFigures]:
    """Earlier releases did not write this file."""
    return RobustnessFigures.read(path) if path.exists() else {}
