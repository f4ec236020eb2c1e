"""First-error F1 and step AUC, as functions of how often a bootstrap draws each family of problems."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from prmflow.evaluation.cases import Case
from prmflow.evaluation.intervals import RESAMPLES, unseen_share
from prmflow.reward.scores import ScoringConfig

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Statistic:
    families: int
    of_draws: Callable[[Floats], float]
    lowest: float = 0.0

    @property
    def value(self) -> float:
        return self.of_draws(np.ones(self.families))

    def resampled(self) -> Floats:
        """Every statistic gets the same resamples, which pairs two models on the same cases."""
        rng, count = np.random.default_rng(0), self.families
        draws = (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(RESAMPLES))
        return np.array([self.of_draws(each.astype(float)) for each in draws])

    def interval(self, name: str) -> dict[str, float]:
        low, high = np.percentile(self.resampled(), [2.5, 97.5]).tolist()
        if low == high:  # As with a single family. The families that were not seen may differ.
            unseen = unseen_share(self.families)
            low, high = max(low - unseen, self.lowest), min(high + unseen, 1.0)
        return {name: self.value, f"{name}_low": low, f"{name}_high": high}

    def lower_bound(self) -> float:
        """One-sided at 2.5%, by Student's t: on few problems the percentiles are too close.

        Two models that agree on every case have no spread, and may still differ on others.
        """
        spread = stats.t.ppf(0.975, max(self.families - 1, 1)) * self.resampled().std(ddof=1)
        return self.value - max(float(spread), unseen_share(self.families))

    def __sub__(self, other: "Statistic") -> "Statistic":
        return Statistic(self.families, lambda draws: self.of_draws(draws) - other.of_draws(draws), -1.0)


def hits(cases: Sequence[Case], scoring: ScoringConfig) -> Floats:
    """For each family: its cases with an error, and those found; its cases with none, and those cleared."""
    numbers = _family_numbers(cases)
    counts = np.zeros((len(set(numbers.values())), 2, 2))
    for case in cases:
        is_hit = scoring.first_error(scoring.step_scores(case.probabilities)) == case.first_error
        counts[numbers[case.id], int(case.first_error < 0)] += 1, is_hit
    return counts


def first_error_f1(cases: Sequence[Case], scoring: ScoringConfig) -> Statistic | None:
    """The harmonic mean of the accuracies on solutions with an error and on those with none. None without both."""
    counts = hits(cases, scoring)

    def of_draws(draws: Floats) -> float:
        totals, right = (draws @ counts.reshape(-1, 4)).reshape(2, 2).T
        return float(harmonic_mean(*right / np.maximum(totals, 1)))

    return Statistic(len(counts), of_draws) if counts[..., 0].sum(0).all() else None


def step_auc(cases: Sequence[Case], scoring: ScoringConfig) -> Statistic | None:
    """How often a right step outscores a wrong one, of any problem. It needs no threshold. None without both."""
    numbers, steps = _family_numbers(cases), scored_steps(cases, scoring)
    if len({is_right for _, _, is_right in steps}) < 2:
        return None
    problems = np.array([numbers[problem] for problem, _, _ in steps])
    _, ranks = np.unique([score for _, score, _ in steps], return_inverse=True)
    truths = np.array([is_right for _, _, is_right in steps])

    def of_draws(draws: Floats) -> float:
        right, wrong = (np.bincount(ranks, draws[problems] * kind) for kind in (truths, ~truths))
        pairs = right.sum() * wrong.sum()
        return float(right @ (wrong.cumsum() - wrong / 2) / pairs) if pairs else 0.5

    return Statistic(len(set(numbers.values())), of_draws)


STEP_METRICS = {"f1": first_error_f1, "step_auc": step_auc}


def scored_steps(cases: Sequence[Case], scoring: ScoringConfig) -> list[tuple[str, float, bool]]:
    """Each labelled step once: its problem, its score, and whether it is right."""
    steps: dict[str, tuple[str, float, bool]] = {}
    for case in cases:
        scores = scoring.step_scores(case.probabilities)
        steps |= {key: (case.id, scores[step.place], step.rating >= 0) for key, step in case.labelled.items()}
    return list(steps.values())


def harmonic_mean(a: Floats | float, b: Floats | float) -> Floats:
    return np.asarray(2 * a * b / np.maximum(a + b, 1e-12))


def _family_numbers(cases: Sequence[Case]) -> dict[str, int]:
    """By problem."""
    families, numbers = {case.id: case.family for case in cases}, dict[str, int]()
    return {problem: numbers.setdefault(families[problem], len(numbers)) for problem in sorted(families)}
