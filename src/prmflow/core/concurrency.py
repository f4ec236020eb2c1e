"""Running a coroutine on many items concurrently, with results in order."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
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
