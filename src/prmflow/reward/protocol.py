"""What searches, annotators and evaluation see of a reward model.

In a stage, a solution that is too long for the model gets scores for the steps that fit, and none for the rest.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, runtime_checkable

from prmflow.core.progress import counted
from prmflow.reward.scores import Scored, StepProbabilities

Solution = tuple[str, Sequence[str]]
"""A question and its steps."""


class Scorer(Protocol):
    async def score(self, question: str, steps: Sequence[str]) -> Scored: ...


class BatchScorer(Protocol):
    def probabilities(self, solutions: Iterable[Solution]) -> list[StepProbabilities]: ...


@runtime_checkable
class ParallelScorer(Protocol):
    def probabilities_of_batches(self, batches: Iterable[list[Solution]]) -> Iterator[list[StepProbabilities]]:
        """In order, with several batches under way at once."""


def probabilities_of_batches(
    model: BatchScorer, batches: Iterable[list[Solution]]
) -> Iterator[list[StepProbabilities]]:
    return (
        model.probabilities_of_batches(batches)
        if isinstance(model, ParallelScorer)
        else map(model.probabilities, batches)
    )


def longer_than_context(count: int, things: str = "solutions") -> str:
    return f"{counted(count, things)} {'is' if count == 1 else 'are'} longer than the reward model's context."
