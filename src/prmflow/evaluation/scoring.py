"""Scoring held-out samples and labelled solutions, a few problems at a time: all of them may not fit in memory."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import NamedTuple

from prmflow.core.concurrency import for_each
from prmflow.core.files import digest
from prmflow.core.problem import HELD_OUT_SET, Problem
from prmflow.core.progress import Progress, note
from prmflow.core.tree import Tree
from prmflow.data.labels.solutions import LabelledSolution, solutions_of
from prmflow.domains.domain import Domain
from prmflow.evaluation.samples import ProblemSamples, Sample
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


def set_name(split: str, problem: Problem) -> str:
    """Under which its figures stand: the split's name, or its extra set's."""
    return f"held_out/{problem.extra[HELD_OUT_SET]}" if split == "extra" else split


def sets_of(split: str, trees: Iterable[Tree]) -> dict[str, list[Tree]]:
    """The trees that hold anything, by their set's name."""
    sets = defaultdict(list)
    for tree in trees:
        if tree.rollouts or tree.labels:
            sets[set_name(split, tree.problem)].append(tree)
    return sets


async def score_trees(
    trees: Iterable[Tree], total: int, domain: Domain, scorer: Batcher, title: str
) -> list[tuple[Problem, ProblemSamples]]:
    """Of each tree that holds a solution. `total` is for showing progress."""
    sampled, scored = (tree for tree in trees if tree.rollouts), list[tuple[Problem, ProblemSamples]]()
    if (first := next(sampled, None)) is None:
        return scored

    async def score(tree: Tree) -> tuple[Problem, ProblemSamples]:
        samples = collect_samples(tree, domain, await scorer.probabilities(answered(tree)))
        progress.advance()
        return tree.problem, samples

    with Progress(title, total, "problems") as progress:
        await for_each(chain([first], sampled), score, scored.append, scorer.concurrency, backlog=1)
    if past_context := sum(samples.past_context for _, samples in scored):
        note(f"warning: {title}: {longer_than_context(past_context)} Steps past it score 0.")
    return scored


def answered(tree: Tree) -> list[Solution]:
    return [(tree.problem.question, rollout.path) for rollout in tree.rollouts if rollout.answer is not None]


def collect_samples(tree: Tree, domain: Domain, probabilities: list[StepProbabilities] | None = None) -> ProblemSamples:
    """`probabilities` are those of the `answered` solutions. Without them, the samples serve for majority votes."""
    votes = _votes((rollout.answer for rollout in tree.rollouts if rollout.answer is not None), domain)
    scored, samples, past_context = iter(probabilities or []), [], 0
    for rollout in tree.rollouts:
        vote, own = None if rollout.answer is None else votes[rollout.answer], StepProbabilities([], [])
        if vote is not None and probabilities is not None:
            own = next(scored)
            past_context += len(own.positive) < len(rollout.path)
            # The model cannot vouch for what it has not read.
            own = own.padded(len(rollout.path), 0.0)
        samples.append(Sample(vote, bool(rollout.correct), rollout.tokens, *own))
    return ProblemSamples(tree.problem.id, samples, past_context, tree.problem.family)


def _votes(answers: Iterable[str], domain: Domain) -> dict[str, int]:
    """Each spelling is compared once, however many samples have it."""
    firsts, votes = list[str](), {}
    for answer in dict.fromkeys(answers):
        votes[answer] = next((vote for vote, other in enumerate(firsts) if domain.same(other, answer)), len(firsts))
        if votes[answer] == len(firsts):
            firsts.append(answer)
    return votes
