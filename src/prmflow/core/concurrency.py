"""Running many requests at once, with results in order, and within limits on their rate and number."""

import asyncio
from asyncio import Lock, sleep
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from time import monotonic
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Finished results wait for earlier ones. This many times `limit` may wait, which bounds the memory used.
BACKLOG = 8


async def for_each(
    items: Iterable[Item],
    work: Callable[[Item], Coroutine[Any, Any, Result]],
    consume: Callable[[Result], object],
    limit: int,
    backlog: int = BACKLOG,
) -> None:
    """Runs `work` on up to `limit` items at once, and hands over the results in the items' order."""
    slots = asyncio.Semaphore(limit)

    async def run(item: Item) -> Result:
        async with slots:
            return await work(item)

    try:
        async with asyncio.TaskGroup() as group:
            pending: deque[asyncio.Task[Result]] = deque()
            for item in items:
                pending.append(group.create_task(run(item)))
                if len(pending) >= backlog * limit:
                    consume(await pending.popleft())
            while pending:
                consume(await pending.popleft())
    except ExceptionGroup as errors:
        # Concurrent tasks usually fail for one reason, such as a lost server, so the first error is enough.
        first = errors.exceptions[0]
        raise first from first.__cause__


class BudgetSpentError(Exception):
    """The request was not sent."""


class RequestLimits:
    """Every try of a request passes through here just before it is sent, so retries count as the server sees them."""

    def __init__(self, per_minute: int | None = None, budget: int | None = None) -> None:
        self.per_minute, self.budget, self.sent = per_minute, budget, 0
        self._turn, self._next_at = Lock(), -float("inf")

    async def admit(self) -> None:
        """Spaces requests evenly, since many APIs enforce a minute's limit second by second."""
        async with self._turn:
            if self.budget is not None and self.sent >= self.budget:
                raise BudgetSpentError
            if self.per_minute:
                await sleep(max(self._next_at - monotonic(), 0))
                self._next_at = monotonic() + 60 / self.per_minute
            self.sent += 1
