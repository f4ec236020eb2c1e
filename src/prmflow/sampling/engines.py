"""Starting the engine that `runtime` selects, and what becomes of requests that are too long or get no sample."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from prmflow.config.data_stages import PolicyParams
from prmflow.config.hub import pinned, policy_source
from prmflow.config.params import RuntimeParams
from prmflow.core.completions import Complete, Completion, ContextError, Engine, Request
from prmflow.core.errors import InputError
from prmflow.core.problem import Problem
from prmflow.core.progress import counted, note
from prmflow.domains.prompt import Prompt
from prmflow.hardware.gpus import present_gpus
from prmflow.hardware.layout import VllmLayout, plan_serving
from prmflow.hardware.shape import ModelShape

LONGER_CONTEXT = "Give the server a longer context (--max-model-len in vLLM), or lower policy.max_tokens."

MAX_FAILURE_RATE = 0.1
"""A higher failure rate would bias which problems have samples."""
FEW_PROBLEMS = 10


async def start_engine(
    params: PolicyParams, runtime: RuntimeParams, prompt: Prompt, serving: VllmLayout | None = None
) -> Engine:
    """A vLLM server that this starts takes every GPU, unless `serving` leaves room for a scorer."""
    source = policy_source(params)
    if runtime.urls or runtime.engine == "vllm":
        from prmflow.sampling.remote import RemoteEngine

        if not runtime.urls and serving is None and (gpus := present_gpus()).count:
            serving = plan_serving(ModelShape.of_source(pinned(source)), params, runtime, gpus)
        return await RemoteEngine.start(source, runtime, serving=serving, chat=prompt.chat_format)
    from prmflow.sampling.embedded import EmbeddedEngine

    present_gpus()  # Refuses a GPU that torch cannot use.
    return await EmbeddedEngine.start(pinned(source), prompt, runtime.embedded_batch)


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


class WithinContext:
    """Retries with a lower `max_tokens` when the steps fill the context. A question that does not fit is an error."""

    def __init__(self, complete: Complete) -> None:
        self._complete, self._fitting = complete, set[str]()

    async def __call__(self, request: Request) -> list[Completion]:
        try:
            return await self._complete(request)
        except ContextError:
            if request.bare_prompt in ("", request.prompt):
                raise
        if request.family not in self._fitting:
            await self._complete(replace(request, prompt=request.bare_prompt, n=1))
            self._fitting.add(request.family)
        # Some servers want room for all of max_tokens, though the solution may need few.
        while (request := replace(request, max_tokens=request.max_tokens // 2)).max_tokens:
            with suppress(ContextError):
                return await self._complete(request)
        return [Completion("", 0, "length")] * request.n


def does_not_fit(problem: Problem, error: ContextError, remedy: str = LONGER_CONTEXT) -> InputError:
    return InputError(f"The problem {problem.quoted} does not fit: {error} {remedy} Finished samples are kept.")


class FailedRequests:
    """Tracks failed requests. A few are reported and skipped; many mean a faulty server, and stop the stage."""

    def __init__(self, parameter: str) -> None:
        self._parameter, self._asked, self._failed = parameter, 0, 0
        self._causes: dict[str, str] = {}
        self._named: dict[str, str] = {}

    def watching(self, complete: Complete) -> Complete:
        async def watched(request: Request) -> list[Completion]:
            completions = await complete(request)
            faults = [each.fault for each in completions if each.fault]
            self._asked, self._failed = self._asked + len(completions), self._failed + len(faults)
            if faults:
                self._causes[request.family] = faults[0]
            return completions

        return watched

    def report(self, problem: Problem) -> None:
        if problem.id in self._causes and problem.id not in self._named:
            self._named[problem.id] = f"{problem.quoted}: {self._causes[problem.id]}"
            note(f"warning: a request gave no sample, and is left out. It was for {self._named[problem.id]}.")
        if len(self._named) > FEW_PROBLEMS:
            self.require_few(of=self._asked)

    def require_few(self, of: int) -> None:
        """Raises if too many samples failed. A single problem may always fail, unless it is the only one."""
        if self._named and self._failed > MAX_FAILURE_RATE * of and (len(self._named) > 1 or self._failed >= of):
            raise InputError(
                f"{self._parameter} failed to give {counted(self._failed, 'samples')}, as for "
                f"{min(self._named.values())}. Check the server, or remove the problems that are named above. "
                "Finished samples are kept."
            )
