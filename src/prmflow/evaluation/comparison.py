"""Two models on the same evidence: their paired difference on any metric, and where they disagree most."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from heapq import nlargest
from itertools import chain
from typing import NamedTuple

from prmflow.config.params import RegistryParams
from prmflow.core.problem import Problem
from prmflow.core.tree import Node, Tree
from prmflow.evaluation.figures import Estimate, Figures
from prmflow.evaluation.held_out import HeldOut, ScoredSolution, labelled_solutions, measured_part, outcome_of
from prmflow.evaluation.intervals import Bootstrap
from prmflow.evaluation.samples import ProblemSamples
from prmflow.evaluation.step_metrics import (
    first_error_f1,
    outcome_auc,
    step_auc,
    unread_steps,
    with_outcomes,
    with_step_labels,
)
from prmflow.evaluation.votes import Outcomes, outcomes
from prmflow.model.scores import ScoringConfig

Scores = tuple[Sequence[ScoredSolution], ScoringConfig]
"""A model's scores, and how they are read."""

DISAGREEMENTS = 5
SAMPLE_METRICS = ("ranking", "weighted_vote", "best_of_n", "filtered_vote")


class LabelMetric(NamedTuple):
    title: str
    evidence: str
    baseline: str
    """All that the baseline knows."""


LABEL_METRICS = {
    "f1": LabelMetric("first-error F1", "step labels", "position and words"),
    "step_auc": LabelMetric("step AUC", "step labels", "position and words"),
    "outcome_auc": LabelMetric("outcome AUC", "outcomes", "length and words"),
}


@dataclass(frozen=True)
class ModelScores:
    """A model's scores on samples, and on any step labels, that neither model was trained or calibrated on."""

    problems: Sequence[ProblemSamples]
    scoring: ScoringConfig
    solutions: Sequence[ScoredSolution] = ()


class Paired(NamedTuple):
    """Two models' metric on the same evidence."""

    problems: int
    ours: Bootstrap | Outcomes
    theirs: Bootstrap | Outcomes
    lead: Bootstrap | Outcomes


def compare(metric: str, ours: ModelScores, theirs: ModelScores) -> Paired | None:
    """None where there is no evidence, or only of one kind. The gate, its slices and `models compare` all ask this."""
    if metric not in LABEL_METRICS:
        own, other = (outcomes(each.problems, metric, each.scoring) for each in (ours, theirs))
        return Paired(len(lead), own, other, lead) if (lead := own - other) else None
    if not (both := paired(metric, (ours.solutions, ours.scoring), (theirs.solutions, theirs.scoring))):
        return None
    return Paired(len({each.problem_id for each in evidence_for(metric, ours.solutions)}), *both, both[0] - both[1])


def evidence_for(metric: str, solutions: Sequence[ScoredSolution]) -> list[ScoredSolution]:
    return with_outcomes(solutions) if metric == "outcome_auc" else with_step_labels(solutions)


def paired(metric: str, ours: Scores, theirs: Scores) -> tuple[Bootstrap, Bootstrap] | None:
    """Both models' metric on the same solutions. Step AUC takes the steps that both have read."""
    if metric == "step_auc":
        unread = unread_steps([*ours[0], *theirs[0]])
        own, other = step_auc(*ours, unread), step_auc(*theirs, unread)
    else:
        measure = outcome_auc if metric == "outcome_auc" else first_error_f1
        own, other = measure(*ours), measure(*theirs)
    return (own, other) if own and other else None


def choose_metric(held_out: HeldOut, params: RegistryParams) -> tuple[str, str]:
    """The chosen metric, unless it lacks evidence that another has. Also a sentence that says so, or else nothing."""
    chosen = params.metric
    if chosen not in LABEL_METRICS and held_out.samples:
        return chosen, ""
    families = _families(held_out)
    candidates = [chosen if chosen in LABEL_METRICS else "f1", "step_auc" if chosen == "outcome_auc" else "outcome_auc"]
    # Where neither has enough, the refusal is about the one that comes closer.
    metric = max(candidates, key=lambda name: min(families[name], params.min_problems))
    if chosen == "outcome_auc" and held_out.samples and families[metric] < params.min_problems:
        metric = "ranking"
    if metric == chosen:
        return chosen, ""
    lack = f"too few {LABEL_METRICS[chosen].evidence} of both kinds" if chosen in LABEL_METRICS else "no samples"
    title = LABEL_METRICS[metric].title if metric in LABEL_METRICS else metric
    return metric, f"Validation has {lack} for registry.metric ({chosen}), so the gate used {title}."


def _families(held_out: HeldOut) -> dict[str, int]:
    """How many families each metric would rest on, or 0 where all of its evidence is of one kind."""
    families, kinds = defaultdict[str, set[str]](set), defaultdict[str, set[bool]](set)
    for each in labelled_solutions(held_out.labelled):
        verdicts = zip(each.labels, each.verdicts(), measured_part(each)[1], strict=False)
        found = {"step_auc": {is_right for label, is_right, _ in verdicts if label}}
        found["f1"] = {each.first_error() < 0} if each.labels else set()
        found["outcome_auc"] = set() if (outcome := outcome_of(each)) is None else {outcome}
        for metric, own in found.items():
            if own:
                families[metric].add(each.problem.family)
                kinds[metric] |= own
    return {metric: len(families[metric]) if len(kinds[metric]) == 2 else 0 for metric in LABEL_METRICS}


class Difference(Figures):
    problems: int
    a: Estimate
    b: Estimate
    difference: Estimate
    """B less A."""


class Disagreement(NamedTuple):
    problem: Problem
    steps: Node
    is_right: bool
    scores: tuple[float | None, float | None]
    step_scores: tuple[list[float], list[float]]

    @property
    def gap(self) -> float:
        return abs((self.scores[0] or 0.0) - (self.scores[1] or 0.0))


def differences(a: ModelScores, b: ModelScores) -> dict[str, Difference]:
    """For every metric that has evidence."""
    return {
        metric: Difference(
            problems=pair.problems, a=pair.theirs.estimate(), b=pair.ours.estimate(), difference=pair.lead.estimate()
        )
        for metric in (*SAMPLE_METRICS, *LABEL_METRICS)
        if (pair := compare(metric, b, a))
    }


def disagreements(
    sampled: Iterable[Tree], labelled: Sequence[Tree], a: ModelScores, b: ModelScores
) -> list[Disagreement]:
    """The widest few. Each problem gives one, or a single problem's samples could fill the list."""
    widest: dict[str, Disagreement] = {}
    for each in chain(_on_labels(labelled, a, b), (own for tree in sampled for own in _on_samples(tree, a, b))):
        widest[each.problem.id] = max(widest.get(each.problem.id, each), each, key=lambda own: own.gap)
    return nlargest(DISAGREEMENTS, (each for each in widest.values() if each.gap), key=lambda each: each.gap)


def _on_samples(tree: Tree, a: ModelScores, b: ModelScores) -> Iterator[Disagreement]:
    first, second = (next(each for each in model.problems if each.id == tree.problem.id) for model in (a, b))
    for rollout, own, other in zip(tree.rollouts, first.samples, second.samples, strict=True):
        if own.scores:
            scores = own.score(a.scoring), other.score(b.scoring)
            steps = own.step_scores(a.scoring), other.step_scores(b.scoring)
            yield Disagreement(tree.problem, rollout.path, own.correct, scores, steps)


def _on_labels(trees: Sequence[Tree], a: ModelScores, b: ModelScores) -> Iterator[Disagreement]:
    for solution, own, other in zip(labelled_solutions(trees), a.solutions, b.solutions, strict=True):
        is_right = solution.first_error() < 0 and outcome_of(solution) is not False
        steps = own.step_scores(a.scoring), other.step_scores(b.scoring)
        scores = own.score(a.scoring), other.score(b.scoring)
        yield Disagreement(solution.problem, tuple(measured_part(solution)[1]), is_right, scores, steps)
