"""Dynamic batching for all backends. Requests that arrive while a backend is busy share its next batch."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle

from prmflow.core.errors import InputError
from prmflow.model.scores import Backend, Scored, Solution, StepProbabilities

BATCH_SIZE = 512
UNMERGED = 1
"""The batch size at which each request is a batch of its own, so that its scores depend on no other request."""


class BadSolutionError(InputError):
    """One of a request's solutions cannot be scored, however often it is tried."""

    def __init__(self, index: int, cause: InputError) -> None:
        super().__init__(str(cause))
        self.index, self.cause = index, cause


class Batcher:
    def __init__(self, *backends: Backend, batch_size: int = BATCH_SIZE) -> None:
        """`backends` are replicas of one model. A batch takes no more requests once it has `batch_size` solutions."""
        self.scoring = backends[0].scoring
        self.queues = [Queue(backend, batch_size) for backend in backends]
        self._assigned = defaultdict[str, Queue](partial(next, cycle(self.queues)))
        """Problems are assigned in turn, and each stays with the replica that has its prefixes cached."""

    @property
    def concurrency(self) -> int:
        """The number of requests that keeps every replica busy: one running and one waiting for each."""
        return 2 * len(self.queues)

    async def score(self, question: str, steps: Sequence[str]) -> Scored:
        [probabilities] = await self.probabilities([(question, steps)])
        return self.scoring.read(probabilities, len(steps))

    async def probabilities(self, solutions: Sequence[Solution]) -> list[StepProbabilities]:
        """Scores `solutions` in one batch. A request that is cancelled while it waits is never computed."""
        if not solutions:
            return []
        queue = self._assigned[solutions[0][0]] if len(self.queues) > 1 else self.queues[0]
        return await queue.request(solutions)


@dataclass(eq=False)
class _Request:
    solutions: Sequence[Solution]
    reply: asyncio.Future[list[StepProbabilities]]

    def settle(self, result: list[StepProbabilities] | Exception) -> None:
        if self.reply.done():  # The caller cancelled it.
            return
        if isinstance(result, Exception):
            self.reply.set_exception(result)
        else:
            self.reply.set_result(result)


class Queue:
    """The requests for one backend."""

    def __init__(self, backend: Backend, batch_size: int) -> None:
        self.waiting = deque[_Request]()
        self.batches, self.has_failed = 0, False
        self.backend, self._batch_size = backend, batch_size
        self._loop: asyncio.Task[None] | None = None

    async def request(self, solutions: Sequence[Solution]) -> list[StepProbabilities]:
        request = _Request(solutions, asyncio.get_running_loop().create_future())
        self.waiting.append(request)
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._drain())
        try:
            return await request.reply
        except asyncio.CancelledError:
            if request in self.waiting:
                self.waiting.remove(request)
            raise

    async def join(self) -> None:
        """Waits until every request has its answer."""
        if self._loop:
            await self._loop

    async def _drain(self) -> None:
        while self.waiting:
            batch, size = [], 0
            while self.waiting and size < self._batch_size:
                batch.append(self.waiting.popleft())
                size += len(batch[-1].solutions)
            await self._answer(batch)

    async def _answer(self, batch: list[_Request]) -> None:
        try:
            results = iter(await self._run([each for request in batch for each in request.solutions]))
        except InputError:
            # A batch shares one forward pass, where one NaN spreads to the rest, so each is retried alone.
            for request in batch:
                if not request.reply.done():
                    request.settle(await self._one_by_one(request.solutions))
        except Exception as error:
            for request in batch:
                request.settle(error)
        else:
            for request in batch:
                request.settle([next(results) for _ in request.solutions])

    async def _one_by_one(self, solutions: Sequence[Solution]) -> list[StepProbabilities] | Exception:
        results = []
        for index, solution in enumerate(solutions):
            try:
                results += await self._run([solution])
            except InputError as error:
                return BadSolutionError(index, error)
            except Exception as error:
                return error
        return results

    async def _run(self, solutions: Sequence[Solution]) -> list[StepProbabilities]:
        try:
            results = await self.backend.probabilities(solutions)
        except Exception:
            self.has_failed = True
            raise
        self.batches, self.has_failed = self.batches + 1, False
        return results
