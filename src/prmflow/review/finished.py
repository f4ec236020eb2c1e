"""Which solutions need no more ratings. As in PRM800K, a review ends at the last step, or at the first wrong one."""

from collections.abc import Sequence
from typing import NamedTuple

from prmflow.review.ratings import Review, Solution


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
