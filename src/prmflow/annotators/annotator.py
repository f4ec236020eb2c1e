"""What an annotator works with, and the record that describes it to validation, estimates and the stages."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Protocol

from pydantic import BaseModel

from prmflow.config.data_stages import AnnotateParams, PolicyParams
from prmflow.config.plugins import ANNOTATORS, load_method
from prmflow.core.completions import Policy
from prmflow.core.errors import InputError
from prmflow.core.problem import Problem
from prmflow.core.steps import split_into_spans
from prmflow.core.tree import ROOT, Label, Node, Rollout, Tree
from prmflow.domains.domain import Domain
from prmflow.model.scores import Scorer


class Judge(Protocol):
    async def first_error(self, problem: Problem, steps: Node) -> int | None:
        """The index of the first wrong step, -1 if all are correct, or None if the judge gave no verdict."""


@dataclass(frozen=True)
class Models:
    policy: Policy
    domain: Domain
    teacher: Scorer | None = None
    selector: Scorer | None = None
    judge: Judge | None = None


class Annotation:
    """One problem's annotation in progress. Rollouts sampled through it join the tree and use up the budget."""

    def __init__(
        self, tree: Tree, models: Models, params: AnnotateParams, on_rollouts: Callable[[int], object] | None = None
    ) -> None:
        self.tree = Tree(tree.problem)
        self.budget = params.budget
        """The number of rollouts left to spend."""
        self.counts: Counter[str] = Counter()
        """Counters that are summed over all problems for the stage's metrics."""
        self.domain, self.teacher, self.judge = models.domain, models.teacher, models.judge
        self._on_rollouts = on_rollouts
        self._policy, self._cut_is_wrong = models.policy, params.cut_rollouts == "wrong"
        # A log keeps its steps, since its outcome labels and any reviews name them.
        self._span = None if tree.logs else _span_words(tree, params.spans)
        self._drawn = Counter((rollout.start, rollout.one_step) for rollout in tree.rollouts)
        for rollout in tree.rollouts:  # A failed request has left a gap in the visits.
            draws = rollout.start, rollout.one_step
            self._drawn[draws] = max(self._drawn[draws], rollout.visit + 1)
        self._grow(tree.rollouts)
        self.solutions = [rollout for rollout in self.tree.started_at(ROOT) if rollout.steps]
        """The solutions to label."""

    async def roll_out(self, node: Node, count: int) -> list[Rollout]:
        """`count` new, graded rollouts from `node`, or as many as the budget allows."""
        return await self._draw(node, count, one_step=False)

    async def expand(self, node: Node, count: int) -> list[Rollout]:
        """`count` new single steps after `node`, or as many as the budget allows."""
        return await self._draw(node, count, one_step=True)

    async def _draw(self, node: Node, count: int, one_step: bool) -> list[Rollout]:
        if (count := min(count, self.budget)) <= 0:
            return []
        # Reserved before the await, so that concurrent calls get different visits.
        first = self._drawn[node, one_step]
        self._drawn[node, one_step] += count
        self.budget -= count
        drawn = await self._policy.sample(self.tree.problem, node, range(first, first + count), one_step=one_step)
        self.counts.update(rollouts=len(drawn), tokens=sum(rollout.tokens for rollout in drawn))
        if self._on_rollouts:
            self._on_rollouts(count)
        return self._grow(drawn)

    def _grow(self, rollouts: Iterable[Rollout]) -> list[Rollout]:
        grown = []
        for rollout in rollouts:
            if self._cut_is_wrong and rollout.end == "cut" and not rollout.is_empty:
                rollout = replace(rollout, correct=False)
            if self._span:
                rollout = replace(rollout, steps=tuple(split_into_spans("".join(rollout.steps), self._span)))
            grown.append(rollout)
        self.tree.add(grown)
        return grown


def _span_words(tree: Tree, spans: int | None) -> int | None:
    lengths = [len("".join(rollout.steps).split()) for rollout in tree.rollouts]
    return max(1, round(fmean(lengths) / spans)) if spans and lengths else None


@dataclass(frozen=True)
class Annotator:
    label: Callable[[Annotation, AnnotateParams], Awaitable[list[Label]]]
    """Labels one problem."""
    options: type[BaseModel] | None = None
    """Its own parameters, which `annotate.options` is checked against."""

    needs_rollouts: bool = False
    """It samples from prefixes, which needs gold answers and a policy that is not a chat API."""
    needs_gold: bool = False
    """It labels by final-answer correctness, so the policy must be correct sometimes."""
    needs_mixed_samples: bool = False
    """It can label only problems with both a right and a wrong sample."""
    needs_judge: bool = False
    needs_teacher: bool = False
    needs_reference: bool = False
    """It labels the problems' worked solutions, and so needs no samples."""

    labels_samples: bool = True
    """It labels `Annotation.solutions`, so `annotate.select` can choose those."""
    gives_outcomes: bool = True
    """The last step of a wrong solution gets a label too, as a loss on whole solutions needs."""
    gives_pairs: bool = False
    """It labels alternatives to a step, as a pairwise loss needs."""
    gives_neutral: bool = False

    conflicts: Callable[[AnnotateParams, PolicyParams], Iterable[str]] = lambda params, policy: ()
    """Any further reasons why it cannot work with these parameters, each with its remedy."""
    remedy: str = (
        "Raise annotate.budget, or check that the problems have answers and that any judge can finish a verdict in "
        "annotate.judge.max_tokens."
    )
    """What to tell the user when it labels nothing."""

    @property
    def labels_logs(self) -> bool:
        """Whether it asks another model and needs nothing else, so that it can label a team's logs too."""
        needs_more = self.needs_rollouts or self.needs_gold or self.needs_reference
        return (self.needs_judge or self.needs_teacher) and self.labels_samples and not needs_more

    def filters_problems(self, params: AnnotateParams) -> bool:
        """Whether only problems with a right and a wrong sample are labelled."""
        return params.filter == "mixed" or (params.filter == "auto" and self.needs_mixed_samples)

    def needs_right_solutions(self, params: AnnotateParams) -> bool:
        return self.needs_gold or self.needs_rollouts or self.filters_problems(params)


def get_annotator(params: AnnotateParams) -> Annotator:
    found = load_method(params.method, ANNOTATORS, "annotate.method", params.workspace)
    if not isinstance(found, Annotator):
        raise InputError(
            f"annotate.method is {params.method}, which is no prmflow.Annotator. Name the record that holds the "
            f"coroutine, as in `MINE = Annotator({params.method.rpartition(':')[2]})`. See docs/extending.md."
        )
    return found
