"""Scoring for searches and annotators, which ask for one solution at a time: calls from all problems share a batch."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Self

from prmflow.inference.hardware import compute
from prmflow.inference.prepacking import prepack
from prmflow.inference.source import ModelSource
from prmflow.planning.places import Places
from prmflow.reward.incremental import IncrementalScorer
from prmflow.reward.loading import load_network
from prmflow.reward.network import Network
from prmflow.reward.protocol import Scorer, Solution
from prmflow.reward.scores import Scored, ScoringConfig, StepProbabilities
from prmflow.reward.workers import start_workers

SOLUTIONS_AT_ONCE = 512


class Batcher:
    def __init__(
        self, probabilities: Callable[[list[Solution]], Awaitable[list[StepProbabilities]]], scoring: ScoringConfig
    ) -> None:
        self._probabilities, self._scoring = probabilities, scoring
        self._waiting: list[tuple[Solution, asyncio.Future[StepProbabilities]]] = []
        self._loop: asyncio.Task[None] | None = None

    async def score(self, question: str, steps: Sequence[str]) -> Scored:
        result: asyncio.Future[StepProbabilities] = asyncio.get_running_loop().create_future()
        self._waiting.append(((question, steps), result))
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._drain())
        return self._scoring.read(await asyncio.shield(result))

    async def _drain(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting[:SOLUTIONS_AT_ONCE], self._waiting[SOLUTIONS_AT_ONCE:]
            try:
                probabilities = await self._probabilities([solution for solution, _ in batch])
            except Exception as error:
                for _, result in batch:
                    result.set_exception(error)
            else:
                for (_, result), own in zip(batch, probabilities, strict=True):
                    result.set_result(own)


class LiveScorer(Batcher):
    """With the network in this process."""

    def __init__(self, network: Network) -> None:
        model = IncrementalScorer(network)
        super().__init__(lambda solutions: compute(partial(model.probabilities, solutions)), network.scoring)
        self.reader = model.reader

    @classmethod
    async def start(cls, source: ModelSource, neutral: str | None = None, **options: object) -> Self:
        return cls(await compute(partial(_network, source, neutral, options)))


class Spread:
    """Problems are dealt out in turn, and each stays with the scorer that has its prefixes."""

    def __init__(self, scorers: Sequence[Scorer]) -> None:
        self._turns, self._homes = cycle(scorers), dict[str, Scorer]()

    async def score(self, question: str, steps: Sequence[str]) -> Scored:
        if question not in self._homes:
            self._homes[question] = next(self._turns)
        return await self._homes[question].score(question, steps)


@asynccontextmanager
async def open_live_scorer(
    source: ModelSource, places: Places, neutral: str | None = None, **options: object
) -> AsyncIterator[Scorer]:
    """`options` are `load_network`'s. `neutral` replaces the model's own way of counting a neutral step."""
    if places.is_this_process:
        yield await LiveScorer.start(source, neutral, **options)
        return
    with start_workers(partial(_incremental, source, neutral, options, places.cache_bytes), places) as workers:
        yield Spread([Batcher(worker.probabilities, workers.scoring) for worker in workers.each])


def _network(source: ModelSource, neutral: str | None, options: dict[str, object]) -> Network:
    network = load_network(source, **options)  # type: ignore[arg-type]
    prepack(network.module.base_model)
    scoring = replace(network.scoring, neutral=neutral or network.scoring.neutral)
    return replace(network, scoring=scoring, stops_at_context=True)


def _incremental(
    source: ModelSource, neutral: str | None, options: dict[str, object], cache_bytes: int
) -> IncrementalScorer:
    return IncrementalScorer(_network(source, neutral, options), cache_bytes)
