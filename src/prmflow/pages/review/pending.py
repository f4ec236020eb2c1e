"""The training solutions that still need ratings, and how much a review of each would teach the model."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

from prmflow.config.params import Params
from prmflow.core.errors import InputError
from prmflow.core.labels import read_reviews, solutions_of, whole_solution
from prmflow.core.problem import LOGGED, Problem, read_problems
from prmflow.core.tree import OUTCOME, REVIEW, TEACHER_OUTCOME, Label, Tree, read_trees, read_trees_of, step_id
from prmflow.domains.domain import get_domain
from prmflow.pages.review.ratings import FILE_NAME, Review, ReviewFile, Solution, ratings_in
from prmflow.workspace.folder import Workspace

SURROGATE = re.compile(r"[\ud800-\udfff]")
"""JSON can spell half of a surrogate pair. No page can show it, and prepare would skip its review."""


class RatedStep(NamedTuple):
    problem: str
    step: str
    is_wrong: bool


class Finished:
    def __init__(self, reviews: Sequence[Review], others: Sequence[RatedStep]) -> None:
        own = (
            RatedStep(review.solution.problem.id, step, rating == "wrong")
            for review in reviews
            for step, rating in review.rated.items()
        )
        self._rated = {each.step: each for each in (*others, *own)}
        self._problems = {each.problem for each in self._rated.values()}

    def __contains__(self, solution: Solution) -> bool:
        if solution.problem.id not in self._problems:  # This spares hashing the steps of most solutions.
            return False
        rated = [self._rated[step] for step in solution.step_ids if step in self._rated]
        return solution.id in self._rated or any(each.is_wrong for each in rated)


@dataclass(frozen=True)
class Reviewable(Solution):
    labels: tuple[Label | None, ...]
    """One for each step, from sources other than review."""
    correct: bool | None
    """The outcome, where it is known."""

    @property
    def verdicts(self) -> list[bool | None]:
        """Whether the labels call each step right. A label that only repeats the outcome says nothing of its step."""
        return [_verdict(label) if label and not _is_outcome(label) else None for label in self.labels]

    @property
    def is_known_wrong(self) -> bool:
        return self.correct is False or (self.correct is None and False in self.verdicts)


def _verdict(label: Label) -> bool:
    """A step from which some rollout reached the answer is right."""
    return label.value > 0 if label.visits else label.value >= 0.5


def _is_outcome(label: Label) -> bool:
    return label.is_outcome or label.source in (OUTCOME, TEACHER_OUTCOME)


def candidates_in(tree: Tree, with_label_paths: bool) -> list[Reviewable]:
    """Imported labels often come with no rollout. In a sampled tree, such labels are those of planted errors."""
    finished = (each for each in tree.rollouts if each.end == "finished")
    outcomes = {each.path: each.correct for each in sorted(finished, key=lambda each: each.correct is not None)}
    if with_label_paths:
        outcomes |= {each.steps: None for each in solutions_of(tree) if each.steps not in outcomes}
    labels = {label.node: label for label in reversed(tree.labels) if label.source != REVIEW}
    problem = replace(tree.problem, extra={})
    return [
        Reviewable(problem, steps, tuple(labels.get(steps[:depth]) for depth in range(1, len(steps) + 1)), correct)
        for steps, correct in outcomes.items()
        if "".join(steps).strip() and not SURROGATE.search("".join([problem.question, *steps]))
    ]


class TrainingSolutions:
    """Held-out ones are never offered: ratings on solutions that the model picked would bias the gate.

    It reads the outputs with no lock. A run replaces each file whole, and one that it is remaking is passed over.
    """

    def __init__(self, workspace: Workspace, params: Params) -> None:
        self._workspace, self._params = workspace, params
        self._imported = workspace.imported("train")
        if not self._imported.exists() or not workspace.problems("train").exists():
            raise InputError(
                f"Nothing is prepared in {workspace.root}, so there is nothing to review. Run `prmflow run` first. "
                "For logs and step labels, `dvc repro prepare` is enough."
            )
        self._problems = {problem.id: problem for problem in read_problems(workspace.problems("train"))}

    def by_problem(self) -> Iterator[list[Reviewable]]:
        """Streams sampled and imported solutions in turn. One solution may come more than once."""
        imported = (tree for tree in _trees(self._imported) if all(label.source != REVIEW for label in tree.labels))
        for own, other in zip_longest(self._own_trees(), imported):
            if own:
                yield candidates_in(own, with_label_paths=False)
            if other:
                yield candidates_in(other, with_label_paths=True)

    def of_problems(self, ids: Collection[str]) -> Iterator[Reviewable]:
        for tree in self._own_trees(ids):
            yield from candidates_in(tree, with_label_paths=False)
        for tree in _trees(self._imported, ids):
            yield from candidates_in(tree, with_label_paths=True)

    def rated_in_other_files(self, file: ReviewFile) -> list[RatedStep]:
        """What prepare read from `file` itself is left out, since it may have been undone since."""
        own = ratings_in(replace(file, path=self._workspace.sources / FILE_NAME).read())
        steps = (
            RatedStep(tree.problem.id, step_id(tree.problem, label.node), is_wrong=not label.value)
            for tree in read_reviews([self._imported])
            for label in tree.labels
            if label.source == REVIEW
        )
        return [each for each in steps if each.step not in own]

    def _own_trees(self, ids: Collection[str] | None = None) -> Iterator[Tree]:
        """The samples may be older than the split, so their problems are checked against it."""
        sampled = chain(_trees(self._workspace.labels, ids), _trees(self._workspace.samples("train"), ids))
        yield from (tree for tree in sampled if tree.problem.id in self._problems)
        for problem in self._problems.values():
            if LOGGED in problem.extra and (ids is None or problem.id in ids):
                yield self._logged(problem)

    def _logged(self, problem: Problem) -> Tree:
        """Logged solutions of a problem with a gold answer, which the generate stage may not have taken yet."""
        split = get_domain(self._params).prompt(self._params.policy).splitter
        return Tree(problem, [whole_solution(split(text), "logged") for text in problem.extra[LOGGED]])


def _trees(path: Path, ids: Collection[str] | None = None) -> Iterator[Tree]:
    if path.exists():
        yield from read_trees(path) if ids is None else read_trees_of(path, ids)


@dataclass(frozen=True)
class ModelView:
    scores: Sequence[float]
    """Fewer than the steps where the solution is longer than the model's context."""
    threshold: float

    @property
    def confidences(self) -> list[float]:
        """The scores, stretched so that the model's threshold is at 0.5."""
        return [self._stretched(score) for score in self.scores]

    def _stretched(self, score: float) -> float:
        if score < self.threshold:
            return score / self.threshold / 2
        return 1 - (1 - score) / max(1 - self.threshold, 1e-9) / 2


class Priority(NamedTuple):
    value: float
    reason: str
    """It gives away the outcome and the scores, so the page shows it only with them."""


def priority(candidate: Reviewable, scored: ModelView | None) -> Priority:
    if scored is None or not scored.scores:
        if candidate.is_known_wrong:
            return Priority(0.45, "It is known to be wrong.")
        if candidate.correct is None and True not in candidate.verdicts:
            return Priority(0.3, "It has no outcome and no label.")
        return Priority(0.15, "")
    confidences = scored.confidences
    weakest = min(confidences)
    options = [
        _disagreement(abs(verdict - confidence), f"The model and the label disagree on step {number}.")
        for number, (verdict, confidence) in enumerate(zip(candidate.verdicts, confidences, strict=False), start=1)
        if verdict is not None
    ]
    if len(confidences) < len(candidate.steps) and weakest >= 0.5:
        # An error may lie in the steps that the model could not read, so it has given no verdict on the whole.
        options.append(priority(candidate, None))
    elif candidate.is_known_wrong:
        options.append(Priority(weakest, "It is wrong, and the model finds no error in it." if weakest >= 0.5 else ""))
    elif candidate.correct and False not in candidate.verdicts:
        options.append(_disagreement(1 - weakest, "Its outcome is right, and the model finds an error in it."))
    elif not options:
        options.append(Priority(0.5 - abs(weakest - 0.5), "Nothing is known of it but the model's scores."))
    return max(options, key=lambda option: option.value)


def _disagreement(gap: float, reason: str) -> Priority:
    """Counts for less than a convincing wrong solution, since the label may be the one at fault."""
    return Priority(0.5 + (gap - 0.5) / 4, reason) if gap > 0.5 else Priority(gap, "")
