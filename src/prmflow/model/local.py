"""The backends that run transformers on this machine: in this process, or in one process for each GPU."""

import asyncio
import io
import multiprocessing
import os
import signal
import threading
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, asynccontextmanager, redirect_stderr
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from typing import Any, Protocol, TypeVar

import torch

from prmflow.config.hub import ModelSource
from prmflow.core.errors import RunError
from prmflow.core.progress import beat, note
from prmflow.hardware.devices import compute
from prmflow.hardware.gpus import visible_ids
from prmflow.hardware.layout import Placement
from prmflow.hardware.memory import CACHE_BYTES
from prmflow.model.attention import shares_prefixes
from prmflow.model.batcher import BATCH_SIZE, Batcher
from prmflow.model.checkpoint import load_network
from prmflow.model.classifier import head_of
from prmflow.model.encoder import Encoded
from prmflow.model.network import Network, to_probabilities
from prmflow.model.prefixes import CachedSequence, PrefixReader, group_means
from prmflow.model.scores import ScoringConfig, Solution, StepProbabilities

MAX_CACHED_SEQUENCES = 10_000

T = TypeVar("T")


class SyncModel(Protocol):
    """A synchronous model: a network, a network with a KV cache, a head on stored features, or a server."""

    @property
    def scoring(self) -> ScoringConfig: ...

    def probabilities(self, solutions: Sequence[Solution]) -> list[StepProbabilities]: ...


@dataclass(frozen=True)
class LocalBackend:
    model: SyncModel

    @property
    def scoring(self) -> ScoringConfig:
        return self.model.scoring

    async def probabilities(self, solutions: Sequence[Solution]) -> list[StepProbabilities]:
        return await compute(partial(self.model.probabilities, solutions))


@asynccontextmanager
async def open_replicas(
    load: Callable[[], SyncModel], placement: Placement, batch_size: int = BATCH_SIZE
) -> AsyncIterator[Batcher]:
    """Each worker calls the pickled `load`. This waits for all, so that vLLM sees the memory that is left."""
    if placement.is_this_process:
        yield Batcher(LocalBackend(await compute(load)), batch_size=batch_size)
        return
    ids, spawn = visible_ids(), multiprocessing.get_context("spawn")
    threads = max(1, torch.get_num_threads() // len(placement.devices))
    note_once = cache(note)  # Every worker has the same to say.
    with ExitStack() as stack:
        workers = []
        for gpu in placement.devices:
            process = ProcessPoolExecutor(1, spawn, _init_worker, ("" if gpu is None else ids[gpu], threads))
            stack.callback(process.shutdown, cancel_futures=True)
            workers.append(_Worker(process, note_once))
        await asyncio.gather(*(worker.load(load) for worker in workers))
        yield Batcher(*workers, batch_size=batch_size)


class IncrementalScorer:
    """A network with a prefix cache, so that a solution that grows costs only its new steps."""

    def __init__(self, network: Network, cache_bytes: int = CACHE_BYTES) -> None:
        self.network, self.scoring = network, network.scoring
        self.reader = PrefixReader(network.module, cache_bytes=cache_bytes)
        self._logits: dict[Hashable, torch.Tensor] = {}
        """Cached because, when each step has its own sequence, a search asks for the earlier ones repeatedly."""

    @torch.inference_mode()
    def probabilities(self, solutions: Iterable[Solution]) -> list[StepProbabilities]:
        network, solutions = self.network, list(solutions)
        encoded = [network.encode(*solution) for solution in solutions]
        asked = [(question, each) for (question, _), (own, _) in zip(solutions, encoded, strict=True) for each in own]
        if not asked or not shares_prefixes(network.module.config, max(len(each.tokens) for _, each in asked)):
            return network.probabilities(solutions)
        if len(self._logits) > MAX_CACHED_SEQUENCES:
            self._logits.clear()
        new = {_key(each): (question, each) for question, each in asked if _key(each) not in self._logits}
        passes = self.reader.read([(question, each.tokens) for question, each in new.values()])
        unread = (each for _, each in new.values())
        states = [self._step_states(list(islice(unread, len(cached))), cached) for cached in passes]
        if states:
            logits = head_of(network.module)(torch.cat(states)).float().cpu()
            self._logits.update(zip(new, logits.split([len(each.ends) for _, each in new.values()]), strict=True))
        results = []
        for own, steps in encoded:
            logits = torch.cat([self._logits[_key(each)] for each in own]) if own else torch.zeros(0, 1)
            results.append(to_probabilities(logits, own, steps, self.scoring, network.name))
        return results

    def _step_states(self, sequences: Sequence[Encoded], cached: Sequence[CachedSequence]) -> torch.Tensor:
        """One hidden state for each scored step. A whole pass is pooled at once, since a GPU is slow to launch."""
        steps = [
            [own.slots[span.start : span.stop] for span in each.spans(step)]
            for each, own in zip(sequences, cached, strict=True)
            for step in each.ends
        ]
        spans = self.reader.span_means([slots for step in steps for slots in step])
        return group_means(spans, list(map(len, steps))).to(self.network.module.dtype)


def load_incremental(
    source: ModelSource,
    layout: str | None = None,
    step_tag: str | None = None,
    *,
    neutral: str | None = None,
    fast: bool = False,
    cache_bytes: int = CACHE_BYTES,
) -> IncrementalScorer:
    """Loads a scorer with a prefix cache, for searches and annotators. `neutral` overrides the model's setting."""
    network = load_network(source, layout, step_tag, fast=fast)
    scoring = replace(network.scoring, neutral=neutral or network.scoring.neutral)
    return IncrementalScorer(replace(network, scoring=scoring), cache_bytes)


def _key(sequence: Encoded) -> Hashable:
    return sequence.tokens, tuple(map(sequence.spans, sequence.ends))


class _Worker:
    """A backend in a process of its own."""

    scoring: ScoringConfig

    def __init__(self, process: ProcessPoolExecutor, show: Callable[[str], None]) -> None:
        self._process, self._show = process, show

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
            self._show(line)
        beat()
        return result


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
