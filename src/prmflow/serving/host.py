"""The served model: requests share its batches, and a new version takes over between two of them."""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import NamedTuple

from prmflow.errors import InputError
from prmflow.reward.card import Scored
from prmflow.reward.protocol import Solution
from prmflow.serving.backends import Backend

TRIAL = [("2 + 3?", ["5"])]
SOLUTIONS_AT_ONCE = 128
MOST_WAITING = 4096
"""Solutions. Past this a request is turned away at once, and not after a long wait."""


class OverloadedError(Exception):
    pass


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


class _Request(NamedTuple):
    solutions: Sequence[Solution]
    reply: asyncio.Future[Reply]


class Host:
    def __init__(self, model: Loaded, max_tokens: int) -> None:
        self.model, self.batches, self._has_failed = model, 0, False
        self._max_tokens = max_tokens
        self._waiting: deque[_Request] = deque()
        self._busy = asyncio.Lock()
        self._loop: asyncio.Task[None] | None = None

    async def score(self, solutions: Sequence[Solution]) -> Reply:
        """One version scores all of them."""
        if sum(len(request.solutions) for request in self._waiting) >= MOST_WAITING:
            raise OverloadedError
        self._waiting.append(request := _Request(solutions, asyncio.get_running_loop().create_future()))
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._drain())
        return await asyncio.shield(request.reply)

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

    async def _drain(self) -> None:
        while self._waiting:
            async with self._busy:
                if batch := self._next_batch():
                    await self._answer(batch)

    def _next_batch(self) -> list[_Request]:
        """A request that this version cannot read fails alone."""
        batch: list[_Request] = []
        while self._waiting and sum(len(request.solutions) for request in batch) < SOLUTIONS_AT_ONCE:
            request = self._waiting.popleft()
            try:
                self._check_length(request.solutions)
            except Exception as error:
                request.reply.set_exception(error)
            else:
                batch.append(request)
        return batch

    def _check_length(self, solutions: Sequence[Solution]) -> None:
        backend = self.model.backend
        limit = min(self._max_tokens, backend.context or self._max_tokens)
        length = max(
            (len(each.tokens) for solution in solutions for each in backend.layout.encode(*solution)), default=0
        )
        if length > limit:
            raise InputError(f"A solution has {length} tokens with its problem, and the limit is {limit}. Shorten it.")

    async def _answer(self, batch: list[_Request]) -> None:
        backend = self.model.backend
        try:
            chances = iter(await backend.chances([each for request in batch for each in request.solutions]))
        except Exception as error:
            self._has_failed = True
            for request in batch:
                request.reply.set_exception(error)
            return
        self.batches, self._has_failed = self.batches + 1, False
        for request in batch:
            request.reply.set_result(Reply(self.model, [backend.card.read(next(chances)) for _ in request.solutions]))
