"""The served model, with load shedding, a swap to a new version that loses no request, and counts for Prometheus."""

import asyncio
import sys
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.data.chat.conversation import Conversation
from prmflow.data.chat.solutions import as_messages, read_solution, require_few_steps
from prmflow.data.rows import UnusableRowError
from prmflow.model.batcher import BadSolutionError, Batcher
from prmflow.model.encoder import Layout, fitting_steps, too_long
from prmflow.model.scores import Solution, StepProbabilities
from prmflow.serving.reward_model import UNREADABLE, Reading

TRIAL = [("2 + 3?", ["5"])]
BATCH_SIZE = 128
MAX_WAITING = 4096
"""The queue limit, in solutions. Past it a request is refused at once, and not after a long wait."""

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class OverloadedError(Exception):
    pass


class UnreadableError(InputError):
    """A response or a chat holds no solution."""


@dataclass(frozen=True)
class ServedModel:
    name: str
    version: int | None
    """None for a model that is not from the registry."""
    batcher: Batcher
    layout: Layout
    context: int | None
    resources: AsyncExitStack


class Unsplit(NamedTuple):
    """A response or a chat, which the model that scores it cuts into steps. It is scored as far as it fits."""

    fields: Record
    history: int = 0
    """How many of its messages are only read. Candidates are ranked by what follows those."""
    may_fail: bool = False
    """If it cannot be scored whole, it gets no steps, and the rest of its request is still answered."""

    @classmethod
    def reply(cls, prompt: Any, reply: Any, tools: Any = None, system: Any = None, may_fail: bool = False) -> "Unsplit":
        history = as_messages(prompt, "user")
        fields = {"messages": [*history, *as_messages(reply, "assistant")], "tools": tools, "system": system}
        return cls(fields, len(history), may_fail)


class Served(NamedTuple):
    model: ServedModel
    readings: list[Reading]
    probabilities: list[StepProbabilities]

    @property
    def names(self) -> Record:
        return {"model": self.model.name, "version": self.model.version}

    @property
    def results(self) -> list[Record]:
        scoring = self.model.batcher.scoring
        return [each.result(own, scoring) for each, own in zip(self.readings, self.probabilities, strict=True)]


class Host:
    def __init__(self, model: ServedModel, max_tokens: int | None = None) -> None:
        self.model, self._max_tokens, self._earlier_batches = model, max_tokens, 0
        self.answered = 0
        self.unanswered = 0
        """The number of solutions that are being length-checked, are queued, or are being scored."""
        self.metrics = Metrics(self)

    @property
    def batches(self) -> int:
        return self._earlier_batches + self.model.batcher.queues[0].batches

    async def score(self, solutions: Sequence[Solution | Unsplit], stops_at_context: bool = False) -> Served:
        """Scores all the solutions with one model version, even during a swap."""
        if self.unanswered >= MAX_WAITING:
            raise OverloadedError
        self.unanswered += len(solutions)
        try:
            # Checked before queueing and off the event loop, so that a refusal neither waits nor blocks others.
            model = None
            while model is not self.model:  # A new version may split and tokenise them differently.
                model = self.model
                read = await asyncio.to_thread(self._read_all, model, solutions, stops_at_context)
            fitting = [(each.chat.question, each.chat.steps[:count]) for each, count in read]
            probabilities = await model.batcher.probabilities(fitting)
            self.answered += len(solutions)
            return Served(model, [each for each, _ in read], probabilities)
        finally:
            self.unanswered -= len(solutions)

    async def is_healthy(self) -> bool:
        """After a failure, tries a request itself, since a load balancer sends none to a failing server."""
        [queue] = self.model.batcher.queues
        if queue.has_failed:
            with suppress(Exception):
                await self.score(TRIAL)
        return not queue.has_failed

    async def replace(self, model: ServedModel) -> None:
        """The old version answers the requests that it has before it is closed."""
        self._earlier_batches = self.batches
        old, self.model = self.model, model
        await old.batcher.queues[0].join()
        await old.resources.aclose()

    def _read_all(
        self, model: ServedModel, solutions: Sequence[Solution | Unsplit], stops_at_context: bool
    ) -> list[tuple[Reading, int]]:
        limit, read = min(self._max_tokens or sys.maxsize, model.context or sys.maxsize), []
        for index, solution in enumerate(solutions):
            try:
                read.append(_read(model, solution, limit, stops_at_context))
            except (UnusableRowError, InputError) as error:
                if not (isinstance(solution, Unsplit) and solution.may_fail):
                    cause = error if isinstance(error, InputError) else UnreadableError(f"The solution has {error}.")
                    raise BadSolutionError(index, cause) from None
                read.append((UNREADABLE, 0))
        return read


def _read(model: ServedModel, solution: Solution | Unsplit, limit: int, stops_at_context: bool) -> tuple[Reading, int]:
    """Also returns how many of its steps fit `limit`."""
    if isinstance(solution, Unsplit):
        chat = read_solution(solution.fields, model.batcher.scoring.split)
        # A candidate that calls a tool will go on. Were it unfinished, any guess at the answer would outrank it.
        reading = Reading(chat, chat.first_step_after(solution.history), bool(solution.history) and chat.awaits_tool)
        if not reading.steps:
            raise UnusableRowError("no reply of the assistant")
        required = chat.steps if solution.may_fail else chat.steps[: reading.first + 1]
        require_few_steps(required)
    else:
        reading = Reading(Conversation(solution[0], tuple(solution[1])))
        required = () if stops_at_context else reading.chat.steps
    if (count := fitting_steps(model.layout, *reading.solution, limit)) < len(required):
        raise too_long(limit)
    return reading, count


class Metrics:
    def __init__(self, host: Host) -> None:
        self._host, self.registry = host, CollectorRegistry()
        self.requests = self._counter("requests", "Requests that were answered.", "route", "status")
        self.seconds = Histogram(
            "prmflow_request_seconds", "Time to answer.", ["route"], buckets=SECONDS, registry=self.registry
        )
        self.samples = self._counter("policy_samples", "Replies drawn from the policy.")
        self.samples_saved = self._counter("policy_samples_saved", "Replies not drawn, as the answer was settled.")
        self.samples_unscored = self._counter("policy_samples_unscored", "Replies that were not scored whole.")
        self.tokens = self._counter("policy_tokens", "Tokens, as the policy counted them.", "kind")
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        host = self._host
        model = GaugeMetricFamily("prmflow_model_info", "The model that is being served.", labels=["model", "version"])
        model.add_metric([host.model.name, str(host.model.version or "")], 1)
        yield model
        yield GaugeMetricFamily("prmflow_solutions_waiting", "Solutions that have no scores yet.", host.unanswered)
        yield CounterMetricFamily("prmflow_solutions", "Solutions that were scored.", host.answered)
        yield CounterMetricFamily("prmflow_batches", "Batches that were scored.", host.batches)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"prmflow_{name}", meaning, labels, registry=self.registry)
