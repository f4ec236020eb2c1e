"""A metric's value on each problem. Two intervals can overlap where the paired difference is clear."""

from collections.abc import Iterable, Sequence

from prmflow.evaluation.figures import Estimate
from prmflow.evaluation.intervals import lower_bound, mean_estimate
from prmflow.evaluation.samples import ProblemSamples
from prmflow.evaluation.votes import accuracy, ranking
from prmflow.reward.scores import ScoringConfig


class Outcomes:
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
        return Outcomes(
            self.problems, [own - theirs[each.id] if each.id in theirs else None for each, own in pairs], -1.0
        )

    def estimate(self) -> Estimate:
        return mean_estimate(self.values, self.families, self._lowest)

    def lower_bound(self) -> float:
        return lower_bound(self.values, self.families)


def outcomes(problems: Sequence[ProblemSamples], metric: str, scoring: ScoringConfig) -> Outcomes:
    """`metric` is `ranking`, or a way to select an answer from all of a problem's samples."""
    if metric == "ranking":
        return Outcomes(problems, [ranking(each, scoring) for each in problems])
    return Outcomes(problems, [accuracy(each, metric, len(each), scoring) for each in problems])
