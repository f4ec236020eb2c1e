"""A reward model in several processes, one to a card. When they end, the cards are free again."""

import asyncio
import io
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager, redirect_stderr
from itertools import cycle
from typing import Any, Protocol, TypeVar

import torch

from prmflow.core.errors import RunError
from prmflow.core.progress import beat, note
from prmflow.inference.gpus import visible_ids
from prmflow.planning.places import Places
from prmflow.reward.protocol import BatchScorer, Solution
from prmflow.reward.scores import ScoringConfig, StepProbabilities

T = TypeVar("T")
BATCHES_A_WORKER = 2
"""The next one waits in the worker, so that its card is not idle while this process reads a result."""


class Model(BatchScorer, Protocol):
    @property
    def scoring(self) -> ScoringConfig: ...


class Worker:
    def __init__(self, process: ProcessPoolExecutor, said: set[str]) -> None:
        self._process, self._said = process, said

    def submit(self, work: Callable[[Any], T], argument: Any) -> Future[tuple[T, str]]:
        with _naming_a_death():
            return self._process.submit(_with_notes, work, argument)

    def result(self, future: Future[tuple[T, str]]) -> T:
        """What several workers would each say is said once."""
        with _naming_a_death():
            result, notes = future.result()
        for line in notes.splitlines():
            if line not in self._said:
                self._said.add(line)
                note(line)
        beat()
        return result

    async def probabilities(self, solutions: list[Solution]) -> list[StepProbabilities]:
        future = self.submit(_probabilities, solutions)
        with _naming_a_death():
            await asyncio.wrap_future(future)
        return self.result(future)


class Workers:
    def __init__(self, each: list[Worker], scoring: ScoringConfig) -> None:
        self.each, self.scoring = each, scoring

    def probabilities(self, solutions: Iterable[Solution]) -> list[StepProbabilities]:
        [probabilities] = self.probabilities_of_batches([list(solutions)])
        return probabilities

    def probabilities_of_batches(self, batches: Iterable[list[Solution]]) -> Iterator[list[StepProbabilities]]:
        """A batch is scored whole by one worker, so the scores do not depend on how many there are."""
        under_way = deque[tuple[Worker, Future[tuple[list[StepProbabilities], str]]]]()
        for worker, batch in zip(cycle(self.each), batches):
            under_way.append((worker, worker.submit(_probabilities, batch)))
            if len(under_way) >= BATCHES_A_WORKER * len(self.each):
                yield Worker.result(*under_way.popleft())
        for worker, future in under_way:
            yield worker.result(future)


@contextmanager
def start_workers(load: Callable[[], Model], places: Places) -> Iterator[Workers]:
    """`load` is pickled, and called in each. All have loaded on return, so a server can then take what is left."""
    ids, spawn, said = visible_ids(), multiprocessing.get_context("spawn"), set[str]()
    threads = max(1, torch.get_num_threads() // len(places.cards))
    with ExitStack() as stack:
        workers = []
        for scoring in places.cards:
            process = ProcessPoolExecutor(1, spawn, _begin, ("" if scoring is None else ids[scoring], threads))
            stack.callback(process.shutdown, cancel_futures=True)
            workers.append(Worker(process, said))
        loading = [worker.submit(_load, load) for worker in workers]
        cards = [worker.result(future) for worker, future in zip(workers, loading, strict=True)]
        yield Workers(workers, cards[0])


@contextmanager
def _naming_a_death() -> Iterator[None]:
    try:
        yield
    except BrokenProcessPool:
        raise RunError("A scoring process died. If this machine's memory ran out, lower runtime.processes.") from None


_model: Model
"""In a worker."""


def _begin(visible: str, threads: int) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    torch.set_num_threads(threads)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C for all.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """One that was killed would otherwise leave its workers holding the cards."""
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


def _load(load: Callable[[], Model]) -> ScoringConfig:
    global _model
    _model = load()
    return _model.scoring


def _probabilities(solutions: list[Solution]) -> list[StepProbabilities]:
    return _model.probabilities(solutions)
