"""Two models on the same evidence: their paired differences, and the solutions on which they disagree most."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from prmflow.core.problem import Problem
from prmflow.core.tree import Node, Tree
from prmflow.evaluation.figures import Estimate, Figures
from prmflow.evaluation.gate import ModelScores
from prmflow.evaluation.held_out import labelled_solutions, measured_part, outcome_of
from prmflow.evaluation.label_metrics import LABEL_METRICS, evidence_for, paired
from prmflow.evaluation.votes import outcomes

SAMPLE_METRICS = ("ranking", "weighted_vote", "best_of_n", "filtered_vote")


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
    found = {}
    for metric in SAMPLE_METRICS:
        first, second = outcomes(a.problems, metric, a.scoring), outcomes(b.problems, metric, b.scoring)
        if lead := second - first:
            found[metric] = Difference(
                problems=len(lead), a=first.estimate(), b=second.estimate(), difference=lead.estimate()
            )
    for metric in LABEL_METRICS:
        if pair := paired(metric, (a.solutions, a.scoring), (b.solutions, b.scoring)):
            problems = len({each.problem_id for each in evidence_for(metric, a.solutions)})
            found[metric] = Difference(
                problems=problems, a=pair[0].estimate(), b=pair[1].estimate(), difference=(pair[1] - pair[0]).estimate()
            )
    return found


def on_samples(tree: Tree, a: ModelScores, b: ModelScores) -> Iterator[Disagreement]:
    first, second = (next(each for each in model.problems if each.id == tree.problem.id) for model in (a, b))
    for rollout, own, other in zip(tree.rollouts, first.samples, second.samples, strict=True):
        if own.scores:
            scores = own.score(a.scoring), other.score(b.scoring)
            steps = own.step_scores(a.scoring), other.step_scores(b.scoring)
            yield Disagreement(tree.problem, rollout.path, own.correct, scores, steps)


def on_labels(trees: Sequence[Tree], a: ModelScores, b: ModelScores) -> Iterator[Disagreement]:
    for solution, own, other in zip(labelled_solutions(trees), a.solutions, b.solutions, strict=True):
        is_right = solution.first_error() < 0 and outcome_of(solution) is not False
        steps = (
            a.scoring.step_scores(own.probabilities)[: own.steps_read],
            b.scoring.step_scores(other.probabilities)[: other.steps_read],
        )
        scores = own.score(a.scoring), other.score(b.scoring)
        yield Disagreement(solution.problem, tuple(measured_part(solution)[1]), is_right, scores, steps)
