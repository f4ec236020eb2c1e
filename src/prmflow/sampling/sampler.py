"""The `PolicyParams` implementation: samples through an engine, grades, and reuses what the journal has stored."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from prmflow.config.data_stages import PolicyParams
from prmflow.config.params import RuntimeParams
from prmflow.config.plugins import DOMAINS
from prmflow.core.completions import ContextError, Engine
from prmflow.core.concurrency import for_each
from prmflow.core.errors import InputError
from prmflow.core.files import digest
from prmflow.core.problem import Problem
from prmflow.core.tree import Node, Rollout
from prmflow.domains.domain import Domain, graded
from prmflow.domains.grading import GraderTimeouts
from prmflow.domains.loading import prompt_digest
from prmflow.hardware.layout import VllmLayout
from prmflow.sampling.engines import FailedRequests, LazyEngine, WithinContext, start_engine, too_long
from prmflow.sampling.journal import Draw, Journal

SAMPLING_VERSION = 1
"""Raise it when the same settings would sample differently, as after a change to a built-in domain's prompt."""
UNSTATED: dict[str, object] = {
    "model": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "revision": "main",
    "prompt": "few_shot",
    "instruction": None,
    "chat_template_kwargs": {},
    "steps": "line",
    "step_pattern": r"(?m)^[^\w\n]*Step \d+",
    "thinking": "scored",
    "temperature": 0.7,
    "top_p": 1.0,
    "max_tokens": 128,
    "seed": 0,
    "thought_prompt": "Each Thought says in words what to find next.",
    "expression_prompt": "Each Math line carries out the Thought before it.",
    "expression_temperature": 0.7,
}
"""The value that each setting has where an identity leaves it out. These are part of the stored format, and stay when
a default changes. A new setting is added here with the value that samples as before it existed."""
SAMPLES_PER_REQUEST = 64
"""Limits the loss in a crash, since a request's samples are stored only when the last of them ends."""


def policy_identity(params: PolicyParams, domain: str) -> str:
    stated = {name: value for name, value in params.model_dump().items() if value != UNSTATED[name]}
    return f"{params.model}@{params.revision}#{digest(stated, domain, SAMPLING_VERSION)[:12]}"


def open_journal(folder: Path | None, params: PolicyParams, domain: Domain) -> Journal:
    prompt = None if domain.name in DOMAINS else prompt_digest(domain, params)
    return Journal(folder, policy_identity(params, domain.name), params.max_tokens, params.prompt == "chat_api", prompt)


class Sampler:
    def __init__(
        self,
        params: PolicyParams,
        domain: Domain,
        engine: Engine,
        journals: Path | None = None,
        max_timeouts: float = 0.05,
    ) -> None:
        """With no folder of `journals`, nothing is stored."""
        self.params, self.domain, self.engine, self.prompt = params, domain, engine, domain.prompt(params)
        self._journals, self.journal = journals, open_journal(journals, params, domain)
        self.failures, self.timeouts = FailedRequests("policy.model"), GraderTimeouts(max_timeouts)
        self._generator = self.prompt.generator(WithinContext(self.failures.watching(engine.complete)))

    def greedy(self) -> "Sampler":
        """The same policy at temperature 0, on this one's engine."""
        return Sampler(self.params.greedy(), self.domain, self.engine, self._journals, self.timeouts.max_share)

    async def sample(self, problem: Problem, start: Node, visits: range, *, one_step: bool = False) -> list[Rollout]:
        if self.params.prompt == "chat_api" and (start or one_step):
            raise InputError(
                "policy.prompt is chat_api, which can write only whole solutions, and a rollout from the middle of one "
                "was asked for. Set it to chat or few_shot, or set annotate.method to outcome, teacher or judge."
            )
        found = {visit: self._stored(problem, (start, visit, one_step)) for visit in visits}

        async def draw(run: range) -> None:
            try:
                generations = await self._generator.generate(problem, start, run, one_step)
            except ContextError as error:
                raise too_long(problem, error) from None
            self.failures.report(problem)
            drawn = [
                Rollout(start, steps, end, tokens, self.journal.policy, visit, stopped_at, one_step=one_step)
                for visit, (steps, end, tokens, stopped_at) in zip(run, generations, strict=True)
            ]
            self.journal.add(problem, drawn)
            found.update(zip(run, drawn, strict=True))

        if runs := list(_missing_runs(found)):
            await for_each(runs, draw, lambda _: None, len(runs))
        # Split anew, since a journal that was refilled from annotated trees may hold spans.
        split = [replace(each, steps=self.prompt.steps_of("".join(each.steps))) for each in found.values() if each]
        return await self.grade(problem, split)

    def _stored(self, problem: Problem, draw: Draw) -> Rollout | None:
        stored = self.journal.get(problem, draw)
        if stored is None or self.domain.name in DOMAINS:
            return stored
        # A plugin's `extract` says where a sample ends, and may have been edited since.
        if (rollout := self._generator.as_it_ends_now(stored)) is None:
            self.journal.discard(problem, draw)
        return rollout

    async def grade(self, problem: Problem, rollouts: list[Rollout]) -> list[Rollout]:
        rollouts = await asyncio.to_thread(lambda: [graded(problem, each, self.domain) for each in rollouts])
        self.timeouts.watch(problem, rollouts)
        return rollouts


def _missing_runs(found: dict[int, Rollout | None]) -> Iterator[range]:
    for is_missing, group in groupby(found, key=lambda visit: found[visit] is None):
        if is_missing:
            visits = list(group)
            for first in visits[::SAMPLES_PER_REQUEST]:
                yield range(first, min(first + SAMPLES_PER_REQUEST, visits[-1] + 1))


@asynccontextmanager
async def open_policy(
    params: PolicyParams,
    domain: Domain,
    runtime: RuntimeParams,
    journals: Path | None = None,
    serving: VllmLayout | None = None,
) -> AsyncIterator[Sampler]:
    """On leaving, a server that was started is stopped, so that the GPUs are free for training."""
    engine = LazyEngine(lambda: start_engine(params, runtime, sampler.prompt, serving))
    sampler = Sampler(params, domain, engine, journals, runtime.grader_timeouts)
    try:
        yield sampler
    finally:
        await engine.close()
