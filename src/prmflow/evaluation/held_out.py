"""Held-out evidence: scoring it a few problems at a time, and which of it may calibrate a model or judge it."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from typing import Any, NamedTuple

from prmflow.core.concurrency import for_each
from prmflow.core.files import digest
from prmflow.core.labels import LabelledSolution, solutions_of
from prmflow.core.problem import HELD_OUT_SET, Problem
from prmflow.core.progress import Progress, note
from prmflow.core.tree import Label, Tree
from prmflow.data.near_duplicates import Fingerprints
from prmflow.domains.domain import Domain
from prmflow.evaluation.samples import ProblemSamples, Sample
from prmflow.model.batcher import Batcher
from prmflow.model.scores import ScoringConfig, Solution, StepProbabilities, longer_than_context, solution_score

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
    """The labelled steps up to the first error, each under a key that solutions share. A log has all of its own."""
    unread: int = 0
    """How many of its last steps lie past the model's context. Their probability is 1."""
    is_log: bool = False
    outcome: bool | None = None
    """Whether a log passed."""
    whole_score: float | None = None
    """From a baseline that scores a log as a whole, in place of the aggregate of its steps."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The other cells of its own record."""

    @property
    def is_past_context(self) -> bool:
        return self.unread > 0

    @property
    def steps_read(self) -> int:
        return len(self.probabilities.positive) - self.unread

    def step_scores(self, scoring: ScoringConfig) -> list[float]:
        """Of the steps that were read."""
        return scoring.step_scores(self.probabilities)[: self.steps_read]

    def judged_scores(self, scoring: ScoringConfig) -> list[float]:
        """The step scores, in which a log's unlabelled steps can never be flagged."""
        scores = scoring.step_scores(self.probabilities)
        if not self.is_log:
            return scores
        places = {step.place for step in self.labelled.values()}
        return [score if place in places else math.inf for place, score in enumerate(scores)]

    def score(self, scoring: ScoringConfig) -> float | None:
        if self.whole_score is not None:
            return self.whole_score
        finished = self.probabilities.finished if self.outcome is not None else None  # Others may be cut short.
        return solution_score(scoring.step_scores(self.probabilities), scoring.aggregation, self.unread, finished)


def labelled_solutions(trees: Iterable[Tree]) -> list[LabelledSolution]:
    return sorted((each for tree in trees for each in solutions_of(tree)), key=lambda each: each.problem.id)


def up_to_first_error(solution: LabelledSolution) -> Solution:
    error = solution.first_error()
    return solution.problem.question, solution.steps[: error + 1] if error >= 0 else solution.steps


def measured_part(solution: LabelledSolution) -> Solution:
    """A log is read whole. In any other solution no measure looks past the first error."""
    return (solution.problem.question, solution.steps) if solution.is_log else up_to_first_error(solution)


def outcome_of(solution: LabelledSolution) -> bool | None:
    return solution.rollout.correct if solution.rollout and solution.is_log else None


def rating_of(label: Label) -> int:
    if label.neutral:
        return 0
    return 1 if label.value > 0 else -1


def with_scores(solution: LabelledSolution, probabilities: StepProbabilities) -> ScoredSolution:
    """A neutral step is not an error. A step that the model could not read passes, so an error there is missed."""
    problem, steps = solution.problem, len(measured_part(solution)[1])
    labels = [(place, label) for place, label in enumerate(solution.labels[:steps]) if label]
    # Two logs may begin alike and be labelled differently, so they share no key.
    owner = problem.id
    if solution.is_log:
        owner = digest(owner, solution.steps, [(place, rating_of(label)) for place, label in labels])
    labelled = {
        digest(owner, label.node): LabelledStep(place, rating_of(label), digest(label.node[:-1]))
        for place, label in labels
    }
    return ScoredSolution(
        problem.id,
        problem.family,
        probabilities.padded(steps, 1.0),
        solution.first_error(),
        labelled,
        unread=steps - len(probabilities.positive),
        is_log=solution.is_log,
        outcome=outcome_of(solution),
        columns=problem.extra,
    )


async def score_solutions(trees: Sequence[Tree], scorer: Batcher, title: str) -> list[ScoredSolution]:
    scored, solutions = list[ScoredSolution](), labelled_solutions(trees)
    problems = [list(own) for _, own in groupby(solutions, key=lambda each: each.problem.id)]
    batches = [
        [each for own in problems[first : first + PROBLEMS_AT_ONCE] for each in own]
        for first in range(0, len(problems), PROBLEMS_AT_ONCE)
    ]

    async def score(batch: list[LabelledSolution]) -> list[ScoredSolution]:
        probabilities = await scorer.probabilities(list(map(measured_part, batch)))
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
        note(f"warning: {title}: {longer_than_context(past_context)} Such a solution ranks last.")
    return scored


def answered(tree: Tree) -> list[Solution]:
    return [(tree.problem.question, rollout.path) for rollout in tree.rollouts if rollout.answer is not None]


def collect_samples(tree: Tree, domain: Domain, probabilities: list[StepProbabilities] | None = None) -> ProblemSamples:
    """`probabilities` are those of the `answered` solutions. Without them, the samples serve for majority votes."""
    votes = number_answers((rollout.answer for rollout in tree.rollouts if rollout.answer is not None), domain)
    scored, samples = iter(probabilities or []), []
    for rollout in tree.rollouts:
        vote, own, unread = None if rollout.answer is None else votes[rollout.answer], StepProbabilities([], []), 0
        if vote is not None and probabilities is not None:
            own = next(scored)
            own, unread = own.padded(len(rollout.path), 0.0), len(rollout.path) - len(own.positive)
        samples.append(
            Sample(vote, bool(rollout.correct), rollout.tokens, own.positive, own.neutral, unread, own.finished)
        )
    return ProblemSamples(tree.problem.id, samples, tree.problem.family, tree.problem.extra)


def number_answers(answers: Iterable[str], domain: Domain) -> dict[str, int]:
    """Equivalent answers share a number. Each spelling is compared once, however many samples have it."""
    firsts, votes = list[str](), {}
    for answer in dict.fromkeys(answers):
        votes[answer] = next((vote for vote, other in enumerate(firsts) if domain.same(other, answer)), len(firsts))
        if votes[answer] == len(firsts):
            firsts.append(answer)
    return votes


@dataclass(frozen=True)
class HeldOut:
    """One set's evidence, of two kinds: problems with their samples, and step labels with their scored solutions."""

    problems: Sequence[Problem] = ()
    samples: Sequence[ProblemSamples] = ()
    labelled: Sequence[Tree] = ()
    solutions: Sequence[ScoredSolution] = ()

    @property
    def labelled_ids(self) -> set[str]:
        return {tree.problem.id for tree in self.labelled}

    @property
    def ids(self) -> set[str]:
        return {problem.id for problem in self.problems} | self.labelled_ids

    def calibration_part(self, share: float) -> "HeldOut":
        return self._excluding(lambda problems: {each.id for each in problems} - _calibration_ids(problems, share))

    def judged_part(self, share: float) -> "HeldOut":
        return self._excluding(lambda problems: _calibration_ids(problems, share))

    def first(self, limit: int | None) -> "HeldOut":
        """By id, which is a hash, so the order of a file does not bias them."""
        return self.without(self.ids - set(sorted(self.ids)[:limit]))

    def without(self, ids: Collection[str]) -> "HeldOut":
        return self._excluding(lambda _: set(ids))

    def unseen(self, trained_on: Fingerprints, similarity: float) -> "HeldOut":
        """A near-duplicate counts as seen: it may have been held out only after a model had learnt from the other."""
        return self.without(trained_on.seen([*self.problems, *(tree.problem for tree in self.labelled)], similarity))

    def _excluding(self, choose: Callable[[list[Problem]], set[str]]) -> "HeldOut":
        """`choose` is asked once for each kind of evidence."""
        sampled, labelled = choose(list(self.problems)), choose([tree.problem for tree in self.labelled])
        return HeldOut(
            [each for each in self.problems if each.id not in sampled],
            [each for each in self.samples if each.id not in sampled],
            [each for each in self.labelled if each.problem.id not in labelled],
            [each for each in self.solutions if each.problem_id not in labelled],
        )


def _calibration_ids(problems: Sequence[Problem], share: float) -> set[str]:
    """Chosen by hash, so that a problem keeps its part as data is added. One problem is always left to judge on."""
    ids = [problem.id for problem in problems if problem.place("tuning") < share]
    return set(ids[: len(problems) - 1])
