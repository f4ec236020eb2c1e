"""Ways to select an answer from N samples, and how often each is right.

Ties are not broken: each tied answer gets its share of the credit, which is what a random choice earns on average.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prmflow.core.files import digest
from prmflow.evaluation.figures import Estimate
from prmflow.evaluation.intervals import LEVEL, Floats, lower_bound, mean_estimate
from prmflow.evaluation.samples import NO_ANSWER, ProblemSamples
from prmflow.model.scores import ScoringConfig

MAX_SUBSETS = 100


class Subsets(NamedTuple):
    """Subsets of a problem's samples. Each array has a row for each subset."""

    vote: NDArray[np.int32]
    correct: NDArray[np.bool_]
    score: Floats
    has_answer: NDArray[np.bool_]
    is_flagged: NDArray[np.bool_]
    """One of its steps scores under the threshold."""


def _vote(drawn: Subsets, counted: NDArray[np.bool_], weights: Floats | None = None) -> Floats:
    subsets, answers = len(drawn.vote), max(int(drawn.vote.max()) + 1, 1)
    cells = (np.arange(subsets)[:, None] * answers + drawn.vote)[counted]

    def tally(values: NDArray[Any] | None) -> NDArray[Any]:
        return np.bincount(cells, None if values is None else values[counted], subsets * answers).reshape(subsets, -1)

    votes = tally(None)
    return _best(votes if weights is None else tally(weights), tally(drawn.correct) / votes.clip(1), votes > 0)


def _filtered_vote(drawn: Subsets) -> Floats:
    passed = drawn.has_answer & ~drawn.is_flagged
    return _vote(drawn, np.where(passed.any(1, keepdims=True), passed, drawn.has_answer))


def _best(weights: NDArray[Any], credit: NDArray[Any], stands: NDArray[np.bool_]) -> Floats:
    """The mean credit of each row's heaviest options, or 0 where none stands."""
    tied = stands & (weights == np.where(stands, weights, -np.inf).max(1, keepdims=True))
    shares: Floats = (credit * tied).sum(1) / tied.sum(1).clip(1)
    return shares


SELECTIONS: dict[str, Callable[[Subsets], Floats]] = {
    "majority_vote": lambda drawn: _vote(drawn, drawn.has_answer),
    "best_of_n": lambda drawn: _best(drawn.score, drawn.correct, drawn.has_answer),
    "weighted_vote": lambda drawn: _vote(drawn, drawn.has_answer, drawn.score),
    "filtered_vote": _filtered_vote,
}
METHODS = ("pass_at_1", *SELECTIONS, "pass_at_n")


def accuracy(problem: ProblemSamples, method: str, n: int, scoring: ScoringConfig) -> float:
    """The chance that `method` is right on this problem, given `n` of its samples, or all if it has fewer."""
    return accuracies(problem, [method], n, scoring)[method]


def accuracies(problem: ProblemSamples, methods: Sequence[str], n: int, scoring: ScoringConfig) -> dict[str, float]:
    total, right, n = len(problem), int(problem.correct.sum()), min(n, len(problem))
    found = {"pass_at_1": right / total, "pass_at_n": 1 - math.comb(total - right, n) / math.comb(total, n)}
    scores, subsets = problem.scores(scoring), _subsets(total, n, problem.id)
    # In the order of their scores, so that answers with the same scores get the same sum, and tie.
    subsets = np.take_along_axis(subsets, scores[subsets].argsort(1), 1)
    is_flagged = problem.is_scored & (problem.scores(scoring, "min") < scoring.threshold)
    columns = (problem.votes, problem.correct, scores, problem.votes != NO_ANSWER, is_flagged)
    drawn = Subsets._make(column[subsets] for column in columns)
    return {
        name: found[name] if name in found else math.fsum(SELECTIONS[name](drawn)) / len(subsets) for name in methods
    }


def ranking(problem: ProblemSamples, scoring: ScoringConfig) -> float | None:
    """How often a right solution outranks a wrong one. None where the problem does not have both."""
    right, wrong = problem.right_and_wrong(scoring)
    return wins(right, wrong) / (len(right) * len(wrong)) if len(right) and len(wrong) else None


def wins(ours: Floats, theirs: Floats) -> float:
    """In how many pairs ours is the higher. A tie is half a win."""
    ordered = np.sort(theirs)
    return float(ordered.searchsorted(ours, "left").sum() + ordered.searchsorted(ours, "right").sum()) / 2


def _subsets(total: int, n: int, seed: str) -> NDArray[np.int64]:
    """All subsets where there are few. Each method gets the same ones, which keeps comparisons paired."""
    if math.comb(total, n) <= MAX_SUBSETS:
        return np.array(list(combinations(range(total), n)))
    rng = np.random.default_rng(int(digest(seed), 16))
    return np.array([rng.choice(total, n, replace=False, shuffle=False) for _ in range(MAX_SUBSETS)])


def mixed(problems: Sequence[ProblemSamples]) -> list[ProblemSamples]:
    """Those that have a ranking: a right solution, and a wrong one that states an answer."""
    return [problem for problem in problems if len(set(problem.correct[problem.is_scored].tolist())) == 2]


class Outcomes:
    """A metric's value on each problem. Two intervals can overlap where the paired difference is clear."""

    def __init__(self, problems: Sequence[ProblemSamples], values: Iterable[float | None], lowest: float = 0.0) -> None:
        """A problem whose value is None is left out."""
        kept = [(problem, value) for problem, value in zip(problems, values, strict=True) if value is not None]
        self.problems, self.values = [problem for problem, _ in kept], [value for _, value in kept]
        self.families, self._lowest = [problem.family for problem in self.problems], lowest

    def __len__(self) -> int:
        return len(self.values)

    def __sub__(self, other: "Outcomes") -> "Outcomes":
        """On the problems that both have."""
        theirs = {problem.id: value for problem, value in zip(other.problems, other.values, strict=True)}
        pairs = zip(self.problems, self.values, strict=True)
        differences = [own - theirs[each.id] if each.id in theirs else None for each, own in pairs]
        return Outcomes(self.problems, differences, lowest=-1.0)

    @property
    def value(self) -> float:
        return fmean(self.values)

    def estimate(self) -> Estimate:
        return mean_estimate(self.values, self.families, self._lowest)

    def lower_bound(self, level: float = LEVEL) -> float:
        return lower_bound(self.values, self.families, level)


def outcomes(problems: Sequence[ProblemSamples], metric: str, scoring: ScoringConfig) -> Outcomes:
    """`metric` is `ranking`, or a way to select an answer from all of a problem's samples."""
    if metric == "ranking":
        return Outcomes(problems, [ranking(each, scoring) for each in problems])
    return Outcomes(problems, [accuracy(each, metric, len(each), scoring) for each in problems])
