"""Held-out evidence: which of it may calibrate a model, and which may judge it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from prmflow.core.problem import Problem
from prmflow.core.tree import Tree
from prmflow.data.fingerprints import Fingerprints
from prmflow.evaluation.samples import ProblemSamples
from prmflow.evaluation.scoring import ScoredSolution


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
        return self._excluding(lambda problems: _ids(problems) - _calibration_ids(problems, share))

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


def _ids(problems: Sequence[Problem]) -> set[str]:
    return {problem.id for problem in problems}
