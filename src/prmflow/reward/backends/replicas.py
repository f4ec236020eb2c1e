"""Running a local model on each device of a placement, behind one batcher."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from prmflow.inference.hardware import compute
from prmflow.planning.scorers import Placement
from prmflow.reward.backends.local import LocalBackend, Model
from prmflow.reward.backends.workers import start_workers
from prmflow.reward.batcher import BATCH_SIZE, Batcher


@asynccontextmanager
async def open_replicas(
    load: Callable[[], Model], placement: Placement, batch_size: int = BATCH_SIZE
) -> AsyncIterator[Batcher]:
    if placement.is_this_process:
        yield Batcher(LocalBackend(await compute(load)), batch_size=batch_size)
    else:
        async with start_workers(load, placement) as workers:
            yield Batcher(*workers, batch_size=batch_size)
