"""Running a local model on each device of a placement, in one process per GPU. The GPUs are freed when they exit."""

import asyncio
import io
import multiprocessing
import os
import signal
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, asynccontextmanager, redirect_stderr
from typing import Any, TypeVar

import torch

from prmflow.core.errors import RunError
from prmflow.core.progress import beat, note
from prmflow.hardware.devices import compute
from prmflow.hardware.gpus import visible_ids
from prmflow.hardware.layout import Placement
from prmflow.model.batcher import BATCH_SIZE, Batcher
from prmflow.model.local import LocalBackend, SyncModel
from prmflow.model.scores import ScoringConfig, Solution, StepProbabilities

T = TypeVar("T")


class Worker:
    scoring: ScoringConfig

    def __init__(self, process: ProcessPoolExecutor, printed: set[str]) -> None:
        self._process, self._printed = process, printed

    async def load(self, load: Callable[[], SyncModel]) -> None:
        self.scoring = await self._call(_load, load)

    async def probabilities(self, solutions: Sequence[Solution]) -> list[StepProbabilities]:
        return await self._call(_probabilities, solutions)

    async def _call(self, work: Callable[[Any], T], argument: Any) -> T:
        try:
            result, notes = await asyncio.wrap_future(self._process.submit(_with_notes, work, argument))
        except BrokenProcessPool:
            raise RunError(
                "A scoring process died. If this machine's memory ran out, lower runtime.processes."
            ) from None
        for line in notes.splitlines():
            if line not in self._printed:  # Every worker would print the same message.
                self._printed.add(line)
                note(line)
        beat()
        return result


@asynccontextmanager
async def start_workers(load: Callable[[], SyncModel], placement: Placement) -> AsyncIterator[list[Worker]]:
    """Starts workers that each call the pickled `load`. Waits for them, so that vLLM sees the memory that is left."""
    ids, spawn, printed = visible_ids(), multiprocessing.get_context("spawn"), set[str]()
    threads = max(1, torch.get_num_threads() // len(placement.devices))
    with ExitStack() as stack:
        workers = []
        for gpu in placement.devices:
            process = ProcessPoolExecutor(1, spawn, _init_worker, ("" if gpu is None else ids[gpu], threads))
            stack.callback(process.shutdown, cancel_futures=True)
            workers.append(Worker(process, printed))
        await asyncio.gather(*(worker.load(load) for worker in workers))
        yield workers


_model: SyncModel
"""The model of this worker process."""


def _init_worker(visible: str, threads: int) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    torch.set_num_threads(threads)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C for all.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """Exits when the parent does, or a killed parent would leave its workers holding the GPUs."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _with_notes(work: Callable[[Any], T], argument: Any) -> tuple[T, str]:
    try:
        with redirect_stderr(io.StringIO()) as notes, torch.inference_mode():
            return work(argument), notes.getvalue()
    except torch.OutOfMemoryError as error:
        raise RunError(
            f"The reward model ran out of GPU memory. See whether another program holds some. {error}"
        ) from None


def _load(load: Callable[[], SyncModel]) -> ScoringConfig:
    global _model
    _model = load()
    return _model.scoring


def _probabilities(solutions: Sequence[Solution]) -> list[StepProbabilities]:
    return _model.probabilities(solutions)


@asynccontextmanager
async def open_replicas(
    load: Callable[[], SyncModel], placement: Placement, batch_size: int = BATCH_SIZE
) -> AsyncIterator[Batcher]:
    if placement.is_this_process:
        yield Batcher(LocalBackend(await compute(load)), batch_size=batch_size)
    else:
        async with start_workers(load, placement) as workers:
            yield Batcher(*workers, batch_size=batch_size)
