"""The real policy: grades what an engine writes, and samples nothing twice."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from prmflow.config.params import Params
from prmflow.core.concurrency import for_each
from prmflow.core.files import digest
from prmflow.core.problem import Problem
from prmflow.core.tree import Node, Rollout
from prmflow.domains import CodeDomain, Domain, get_domain
from prmflow.domains.code.prompt import CodeGenerator, CodePrompt
from prmflow.domains.generation import StepGenerator, ThoughtExpressionGenerator
from prmflow.domains.grading import Timeouts, graded
from prmflow.domains.prompt import Prompt
from prmflow.inference.gpus import present_gpus
from prmflow.inference.pins import pinned
from prmflow.inference.source import policy_source
from prmflow.pipeline.placement import local_plan
from prmflow.planning.serving import Serving
from prmflow.rollout.context import WithinContext, too_long
from prmflow.rollout.failures import FailedRequests
from prmflow.rollout.journal import Journal
from prmflow.rollout.protocol import Completion, ContextError, Engine, Request

SAMPLING_VERSION = 1
"""Raise it when the same settings would sample differently, as after a change to a prompt or a default."""

SAMPLES_A_REQUEST = 64
"""A request is answered, and its samples are stored, only when the last of them ends."""

StartEngine = Callable[[Params, Prompt], Awaitable[Engine]]


def policy_identity(params: Params) -> str:
    # Without the defaults, so that a new parameter leaves the identity of stored samples as it is.
    settings = digest(params.policy.model_dump(exclude_defaults=True), params.domain, SAMPLING_VERSION)
    return f"{params.policy.model}@{params.policy.revision}#{settings[:12]}"


def open_journal(root: Path | None, params: Params) -> Journal:
    return Journal(root, policy_identity(params), params.policy.max_tokens, params.policy.prompt == "chat_api")


def make_prompt(params: Params, domain: Domain) -> Prompt:
    return (CodePrompt if isinstance(domain, CodeDomain) else Prompt)(params.policy, domain)


async def start_engine(params: Params, prompt: Prompt, serving: Serving | None = None) -> Engine:
    """A server that this starts takes every card, unless `serving` leaves room for a scorer."""
    if params.runtime.urls or params.runtime.engine == "vllm":
        from prmflow.rollout.remote.engine import RemoteEngine

        serving = None if params.runtime.urls else serving or local_plan(params).serving()
        return await RemoteEngine.start(policy_source(params.policy), params.runtime, serving=serving)
    from prmflow.rollout.embedded.engine import EmbeddedEngine

    present_gpus()  # Refuses a card that torch cannot use.
    return await EmbeddedEngine.start(pinned(policy_source(params.policy)), prompt, params.runtime.embedded_batch)


class LazyEngine:
    """Starts on first need, so that a stage whose samples are all stored loads no model."""

    def __init__(self, start: Callable[[], Awaitable[Engine]]) -> None:
        self._start = start
        self._engine: asyncio.Future[Engine] | None = None

    async def complete(self, request: Request) -> list[Completion]:
        self._engine = self._engine or asyncio.ensure_future(self._start())
        return await (await asyncio.shield(self._engine)).complete(request)

    async def close(self) -> None:
        if self._engine is not None:
            self._engine.cancel()
            [engine] = await asyncio.gather(self._engine, return_exceptions=True)
            if not isinstance(engine, BaseException):
                await engine.close()


class Sampler:
    def __init__(self, params: Params, store: Path | None, start: StartEngine) -> None:
        self.store = open_journal(store, params)
        self.faults = FailedRequests("policy.model")
        self.on_rollouts: Callable[[int], object] = lambda count: None
        """For showing progress."""
        self.domain, self.timeouts = get_domain(params), Timeouts(params.runtime.grader_timeouts)
        self._params, self._root, self.prompt = params, store, make_prompt(params, self.domain)
        self.engine = LazyEngine(lambda: start(params, self.prompt))
        writer = ThoughtExpressionGenerator if params.policy.steps == "thought_expression" else StepGenerator
        writer = CodeGenerator if isinstance(self.domain, CodeDomain) else writer
        self._writer = writer(params.policy, self.prompt, WithinContext(self.faults.watching(self.engine.complete)))

    def greedy(self) -> "Sampler":
        """The same policy at temperature 0, on this one's engine."""

        async def own_engine(*_: object) -> Engine:
            return self.engine

        return Sampler(self._params.greedy(), self._root, own_engine)

    async def sample(self, problem: Problem, start: Node, visits: range, *, one_step: bool = False) -> list[Rollout]:
        found = {visit: self.store.get(problem, (start, visit, one_step)) for visit in visits}

        async def draw(run: range) -> None:
            try:
                written = await self._writer.write(problem, start, run, one_step)
            except ContextError as error:
                raise too_long(problem, error) from None
            self.faults.report(problem)
            drawn = [
                Rollout(start, *each, self.store.policy, visit, one_step=one_step)
                for visit, each in zip(run, written, strict=True)
            ]
            self.store.add(problem, drawn)
            found.update(zip(run, drawn, strict=True))

        if runs := list(_missing_runs(found)):
            await for_each(runs, draw, lambda _: None, len(runs))
        self.on_rollouts(len(visits))
        # Split anew, since a journal that was refilled from annotated trees may hold spans.
        split = [replace(each, steps=self.prompt.steps_of("".join(each.steps))) for each in found.values() if each]
        return await self.grade(problem, split)

    async def grade(self, problem: Problem, rollouts: list[Rollout]) -> list[Rollout]:
        rollouts = await asyncio.to_thread(lambda: [graded(problem, each, self.domain) for each in rollouts])
        self.timeouts.watch(problem, rollouts)
        return rollouts


def _missing_runs(found: dict[int, Rollout | None]) -> Iterator[range]:
    for is_missing, group in groupby(found, key=lambda visit: found[visit] is None):
        if is_missing:
            visits = list(group)
            for first in visits[::SAMPLES_A_REQUEST]:
                yield range(first, min(first + SAMPLES_A_REQUEST, visits[-1] + 1))


@asynccontextmanager
async def open_policy(params: Params, store: Path | None, start: StartEngine = start_engine) -> AsyncIterator[Sampler]:
    """On leaving, a server that was started is stopped, so that the GPUs are free for training."""
    sampler = Sampler(params, store, start)
    try:
        yield sampler
    finally:
        await sampler.engine.close()
