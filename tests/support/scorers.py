"""Models behind the batcher, as the stages have them."""

import asyncio
import threading
from contextlib import asynccontextmanager

from prmflow.evaluation.held_out import score_solutions
from prmflow.hardware.devices import compute
from prmflow.model.batcher import Batcher
from prmflow.model.local import IncrementalScorer, LocalBackend
from prmflow.model.scores import ScoringConfig


def incremental(network):
    return Batcher(LocalBackend(IncrementalScorer(network)))


def scored_solutions(trees, model):
    """`model` needs only a method `probabilities`."""
    model.scoring = ScoringConfig()
    return asyncio.run(score_solutions(trees, Batcher(LocalBackend(model)), "solutions"))


@asynccontextmanager
async def holding(host, until_waiting):
    """Keeps the served model busy with one request, so that those started in the block wait and share a batch."""
    [queue], released = host.model.batcher.queues, threading.Event()
    busy = asyncio.gather(compute(lambda: released.wait(120)), host.model.batcher.score("Busy?", ["Yes."]))
    try:
        async with asyncio.timeout(120):
            await asyncio.sleep(0)
            while queue.waiting:
                await asyncio.sleep(0)
            yield
            while len(queue.waiting) < until_waiting:
                await asyncio.sleep(0.01)
    finally:
        released.set()
        await busy
