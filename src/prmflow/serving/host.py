"""The served model: requests share its batches, and a new version takes over between two of them."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from prmflow.core.errors import InputError
from prmflow.reward.protocol import Solution
from prmflow.reward.scores import Scored, StepProbabilities
from prmflow.serving.backends import Backend
from prmflow.serving.lengths import check_length

TRIAL = [("2 + 3?", ["5"])]
SOLUTIONS_AT_ONCE = 128
MOST_WAITING = 4096
"""Solutions. Past this a request is turned away at once, and not after a long wait."""


class OverloadedError(Exception):
    pass


class BadSolutionError(Exception):
    """One of a request's solutions cannot be scored, however often it is tried."""

    def __init__(self, index: int, cause: InputError) -> None:
        super().__init__(index, cause)
        self.index, self.cause = index, cause


@dataclass(frozen=True)
class Loaded:
    name: str
    version: int | None
    """None for a model that is not from the registry."""
    backend: Backend
    resources: AsyncExitStack


class Reply(NamedTuple):
    model: Loaded
    scored: list[Scored]


@dataclass(eq=False)
class _Request:
    solutions: Sequence[Solution]
    reply: asyncio.Future[Reply]
    """Cancelled when the client has gone."""

    def settle(self, result: Reply | Exception) -> None:
        if self.reply.done():
            return
        if isinstance(result, Exception):
            self.reply.set_exception(result)
        else:
            self.reply.set_result(result)


class Host:
    def __init__(self, model: Loaded, max_tokens: int) -> None:
        self.model, self.batches, self._has_failed = model, 0, False
        self.unanswered = 0
        """The solutions that are being measured, are waiting, or are being scored."""
        self._max_tokens = max_tokens
        self._waiting: deque[_Request] = deque()
        self._busy = asyncio.Lock()
        self._loop: asyncio.Task[None] | None = None

    async def score(self, solutions: Sequence[Solution]) -> Reply:
        """One version scores all of them. Cancelled before its batch begins, it costs the model nothing."""
        if self.unanswered >= MOST_WAITING:
            raise OverloadedError
        request = _Request(solutions, asyncio.get_running_loop().create_future())
        self.unanswered += len(solutions)
        try:
            # Before the queue and off the event loop: a refusal waits for no batch, and holds up nobody.
            await asyncio.to_thread(self._check_lengths, solutions)
            self._waiting.append(request)
            if self._loop is None or self._loop.done():
                self._loop = asyncio.create_task(self._drain())
            return await request.reply
        finally:
            self.unanswered -= len(solutions)
            if request in self._waiting:
                self._waiting.remove(request)

    async def is_healthy(self) -> bool:
        """After a failure it tries again itself: a load balancer sends no requests to a server that is failing."""
        if self._has_failed:
            with suppress(Exception):
                await self.score(TRIAL)
        return not self._has_failed

    async def replace(self, model: Loaded) -> None:
        async with self._busy:
            old, self.model = self.model, model
        await old.resources.aclose()

    def _check_lengths(self, solutions: Sequence[Solution]) -> None:
        backend = self.model.backend
        limit = min(self._max_tokens, backend.context or self._max_tokens)
        for index, solution in enumerate(solutions):
            with _naming_the_solution(index):
                check_length(backend.layout, solution, limit)

    async def _drain(self) -> None:
        while self._waiting:
            async with self._busy:
                if batch := self._next_batch():
                    await self._answer(batch)

    def _next_batch(self) -> list[_Request]:
        batch: list[_Request] = []
        while self._waiting and sum(len(request.solutions) for request in batch) < SOLUTIONS_AT_ONCE:
            batch.append(self._waiting.popleft())
        return batch

    async def _answer(self, batch: list[_Request]) -> None:
        try:
            probabilities = iter(await self._probabilities([each for request in batch for each in request.solutions]))
        except InputError:
            # The solutions of a batch share a pass, in which one NaN spreads to the others.
            for request in batch:
                if not request.reply.done():
                    request.settle(await self._one_by_one(request.solutions))
        except Exception as error:
            for request in batch:
                request.settle(error)
        else:
            for request in batch:
                request.settle(self._reply([next(probabilities) for _ in request.solutions]))

    async def _one_by_one(self, solutions: Sequence[Solution]) -> Reply | Exception:
        probabilities = []
        try:
            for index, solution in enumerate(solutions):
                with _naming_the_solution(index):
                    probabilities += await self._probabilities([solution])
        except Exception as error:
            return error
        return self._reply(probabilities)

    async def _probabilities(self, solutions: Sequence[Solution]) -> list[StepProbabilities]:
        try:
            probabilities = await self.model.backend.probabilities(solutions)
        except Exception:
            self._has_failed = True
            raise
        self.batches, self._has_failed = self.batches + 1, False
        return probabilities

    def _reply(self, probabilities: list[StepProbabilities]) -> Reply:
        return Reply(self.model, [self.model.backend.scoring.read(each) for each in probabilities])


@contextmanager
def _naming_the_solution(index: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise BadSolutionError(index, error) from None
