"""The served model, with load shedding and a swap to a new version that loses no request."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import NamedTuple

from prmflow.core.errors import InputError
from prmflow.reward.batcher import BadSolutionError, Batcher
from prmflow.reward.encoder import Layout
from prmflow.reward.protocol import Solution
from prmflow.reward.scores import Scored, StepProbabilities
from prmflow.serving.lengths import check_length

TRIAL = [("2 + 3?", ["5"])]
BATCH_SIZE = 128
MAX_WAITING = 4096
"""The queue limit, in solutions. Past it a request is refused at once, and not after a long wait."""


class OverloadedError(Exception):
    pass


@dataclass(frozen=True)
class ServedModel:
    name: str
    version: int | None
    """None for a model that is not from the registry."""
    batcher: Batcher
    layout: Layout
    context: int | None
    resources: AsyncExitStack


class Reply(NamedTuple):
    model: ServedModel
    probabilities: list[StepProbabilities]

    @property
    def scored(self) -> list[Scored]:
        return list(map(self.model.batcher.scoring.read, self.probabilities))


class Host:
    def __init__(self, model: ServedModel, max_tokens: int) -> None:
        self.model, self._max_tokens, self._earlier_batches = model, max_tokens, 0
        self.unanswered = 0
        """The number of solutions that are being length-checked, are queued, or are being scored."""

    @property
    def batches(self) -> int:
        return self._earlier_batches + self.model.batcher.queues[0].batches

    async def score(self, solutions: Sequence[Solution]) -> Reply:
        """Scores all the solutions with one model version, even during a swap."""
        if self.unanswered >= MAX_WAITING:
            raise OverloadedError
        self.unanswered += len(solutions)
        try:
            # Checked before queueing and off the event loop, so that a refusal neither waits nor blocks others.
            await asyncio.to_thread(self._check_lengths, solutions)
            model = self.model
            return Reply(model, await model.batcher.probabilities(solutions))
        finally:
            self.unanswered -= len(solutions)

    async def is_healthy(self) -> bool:
        """After a failure, tries a request itself, since a load balancer sends none to a failing server."""
        [queue] = self.model.batcher.queues
        if queue.has_failed:
            with suppress(Exception):
                await self.score(TRIAL)
        return not queue.has_failed

    async def replace(self, model: ServedModel) -> None:
        """The old version answers the requests that it has before it is closed."""
        self._earlier_batches = self.batches
        old, self.model = self.model, model
        await old.batcher.queues[0].join()
        await old.resources.aclose()

    def _check_lengths(self, solutions: Sequence[Solution]) -> None:
        model = self.model
        limit = min(self._max_tokens, model.context or self._max_tokens)
        for index, solution in enumerate(solutions):
            try:
                check_length(model.layout, solution, limit)
            except InputError as error:
                raise BadSolutionError(index, error) from None
