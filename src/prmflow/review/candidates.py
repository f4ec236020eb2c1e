"""The training solutions that can be reviewed.

Held-out ones are never offered: ratings on solutions that the model picked would bias the gate.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path

from prmflow.config.params import Params
from prmflow.core.errors import InputError
from prmflow.core.problem import LOGGED, Problem, read_problems
from prmflow.core.tree import OUTCOME, REVIEW, TEACHER_OUTCOME, Label, Tree, read_trees, read_trees_of, step_id
from prmflow.data.labels.precedence import read_reviews
from prmflow.data.labels.solutions import solutions_of, whole_solution
from prmflow.domains.loading import get_domain
from prmflow.pipeline.workspace import Workspace
from prmflow.review.finished import RatedStep
from prmflow.review.ratings import FILE_NAME, ReviewFile, Solution, ratings_in

SURROGATE = re.compile(r"[\ud800-\udfff]")
"""JSON can spell half of a surrogate pair. No page can show it, and prepare would skip its review."""


@dataclass(frozen=True)
class Candidate(Solution):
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


def candidates_in(tree: Tree, with_label_paths: bool) -> list[Candidate]:
    """Imported labels often come with no rollout. In a sampled tree, such labels are those of planted errors."""
    finished = (each for each in tree.rollouts if each.end == "finished")
    outcomes = {each.path: each.correct for each in sorted(finished, key=lambda each: each.correct is not None)}
    if with_label_paths:
        outcomes |= {each.steps: None for each in solutions_of(tree) if each.steps not in outcomes}
    labels = {label.node: label for label in reversed(tree.labels) if label.source != REVIEW}
    problem = replace(tree.problem, extra={})
    return [
        Candidate(problem, steps, tuple(labels.get(steps[:depth]) for depth in range(1, len(steps) + 1)), correct)
        for steps, correct in outcomes.items()
        if "".join(steps).strip() and not SURROGATE.search("".join([problem.question, *steps]))
    ]


class TrainingSolutions:
    """Reads the outputs with no lock. A run replaces each file whole, and one that it is remaking is passed over."""

    def __init__(self, workspace: Workspace, params: Params) -> None:
        self._workspace, self._params = workspace, params
        self._imported = workspace.imported("train")
        if not self._imported.exists() or not workspace.problems("train").exists():
            raise InputError(
                f"Nothing is prepared in {workspace.root}, so there is nothing to review. Run `prmflow run` first. "
                "For logs and step labels, `dvc repro prepare` is enough."
            )
        self._problems = {problem.id: problem for problem in read_problems(workspace.problems("train"))}

    def by_problem(self) -> Iterator[list[Candidate]]:
        """Streams sampled and imported solutions in turn. One solution may come more than once."""
        imported = (tree for tree in _trees(self._imported) if all(label.source != REVIEW for label in tree.labels))
        for own, other in zip_longest(self._own_trees(), imported):
            if own:
                yield candidates_in(own, with_label_paths=False)
            if other:
                yield candidates_in(other, with_label_paths=True)

    def of_problems(self, ids: Collection[str]) -> Iterator[Candidate]:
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
