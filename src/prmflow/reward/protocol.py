"""What searches, annotators and evaluation see of a reward model.

In a stage, a solution that is too long for the model gets scores for the steps that fit, and none for the rest.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, runtime_checkable

from prmflow.progress import counted
from prmflow.reward.card import Chances, Scored

Solution = tuple[str, Sequence[str]]
"""A question and its steps."""


class Scorer(Protocol):
    async def score(self, question: str, steps: Sequence[str]) -> Scored: ...


class BatchScorer(Protocol):
    def chances(self, solutions: Iterable[Solution]) -> list[Chances]: ...


@runtime_checkable
class ParallelScorer(Protocol):
    def chances_of_batches(self, batches: Iterable[list[Solution]]) -> Iterator[list[Chances]]:
        """In order, with several batches under way at once."""


def chances_of_batches(model: BatchScorer, batches: Iterable[list[Solution]]) -> Iterator[list[Chances]]:
    return model.chances_of_batches(batches) if isinstance(model, ParallelScorer) else map(model.chances, batches)


def longer_than_context(count: int, things: str = "solutions") -> str:
    return f"{counted(count, things)} {'is' if count == 1 else 'are'} longer than the reward model's context."
