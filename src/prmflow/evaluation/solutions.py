"""Solutions with step labels, and a model's scores for them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from prmflow.core.concurrency import for_each
from prmflow.core.files import digest
from prmflow.core.progress import Progress, note
from prmflow.core.tree import Tree
from prmflow.data.labels.solutions import LabelledSolution, solutions_of
from prmflow.reward.batcher import Batcher
from prmflow.reward.protocol import Solution, longer_than_context
from prmflow.reward.scores import StepProbabilities

PROBLEMS_AT_ONCE = 8


class LabelledStep(NamedTuple):
    place: int
    rating: int
    """-1, 0 for neutral, or 1."""
    parent: str
    """A hash of the steps before it, which its siblings share."""


@dataclass(frozen=True)
class ScoredSolution:
    problem_id: str
    family: str
    probabilities: StepProbabilities
    first_error: int
    labelled: dict[str, LabelledStep]
    """The labelled steps up to the first error, each under a key that solutions share."""
    is_past_context: bool = False


def labelled_solutions(trees: Iterable[Tree]) -> list[LabelledSolution]:
    return sorted((each for tree in trees for each in solutions_of(tree)), key=lambda each: each.problem.id)


def up_to_first_error(solution: LabelledSolution) -> Solution:
    """No measure looks past the first error, so the rest need not be read."""
    error = solution.first_error()
    return solution.problem.question, solution.steps[: error + 1] if error >= 0 else solution.steps


def with_scores(solution: LabelledSolution, probabilities: StepProbabilities) -> ScoredSolution:
    """A neutral step is not an error. A step that the model could not read passes, so an error there is missed."""
    problem, error = solution.problem.id, solution.first_error()
    labelled = {
        digest(problem, label.node): LabelledStep(
            place, -1 if place == error else int(not label.neutral), digest(label.node[:-1])
        )
        for place, label in enumerate(solution.labels[: error + 1] if error >= 0 else solution.labels)
        if label
    }
    steps = len(up_to_first_error(solution)[1])
    is_cut = len(probabilities.positive) < steps
    return ScoredSolution(problem, solution.problem.family, probabilities.padded(steps, 1.0), error, labelled, is_cut)


async def score_solutions(trees: Sequence[Tree], scorer: Batcher, title: str) -> list[ScoredSolution]:
    scored, solutions = list[ScoredSolution](), labelled_solutions(trees)
    problems = [list(own) for _, own in groupby(solutions, key=lambda each: each.problem.id)]
    batches = [
        [each for own in problems[first : first + PROBLEMS_AT_ONCE] for each in own]
        for first in range(0, len(problems), PROBLEMS_AT_ONCE)
    ]

    async def score(batch: list[LabelledSolution]) -> list[ScoredSolution]:
        probabilities = await scorer.probabilities(list(map(up_to_first_error, batch)))
        progress.advance(len(batch))
        return list(map(with_scores, batch, probabilities))

    with Progress(title, len(solutions), "solutions") as progress:
        await for_each(batches, score, scored.extend, scorer.concurrency, backlog=1)
    if past_context := sum(each.is_past_context for each in scored):
        note(f"warning: {title}: {longer_than_context(past_context)} No error past it is found.")
    return scored
