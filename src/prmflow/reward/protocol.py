"""The two sides of scoring: a `Scorer` is what annotators and searches call, and a `Backend` is what computes.

A solution that is too long for the model gets scores for the steps that fit, and none as a whole.
"""

from collections.abc import Sequence
from typing import Protocol

from prmflow.core.progress import counted
from prmflow.reward.scores import Scored, ScoringConfig, StepProbabilities

Solution = tuple[str, Sequence[str]]
"""A question and its steps."""


class Scorer(Protocol):
    async def score(self, question: str, steps: Sequence[str]) -> Scored: ...


class Backend(Protocol):
    @property
    def scoring(self) -> ScoringConfig: ...

    async def probabilities(self, solutions: Sequence[Solution]) -> list[StepProbabilities]:
        """Scores one batch. An `InputError` means that one of the solutions cannot be scored."""


def longer_than_context(count: int, things: str = "solutions") -> str:
    return f"{counted(count, things)} {'is' if count == 1 else 'are'} longer than the reward model's context."
