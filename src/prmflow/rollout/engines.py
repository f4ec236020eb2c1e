"""Starting the inference engine that `runtime` selects."""

import asyncio
from collections.abc import Awaitable, Callable

from prmflow.config.runtime import Runtime
from prmflow.config.sampling import Policy
from prmflow.domains.prompt import Prompt
from prmflow.inference.completions import Completion, Engine, Request
from prmflow.inference.gpus import present_gpus
from prmflow.inference.pins import pinned
from prmflow.inference.shape import ModelShape
from prmflow.inference.source import policy_source
from prmflow.planning.serving import VllmLayout, plan_serving


async def start_engine(params: Policy, runtime: Runtime, prompt: Prompt, serving: VllmLayout | None = None) -> Engine:
    """A vLLM server that this starts takes every GPU, unless `serving` leaves room for a scorer."""
    source = policy_source(params)
    if runtime.urls or runtime.engine == "vllm":
        from prmflow.rollout.remote.engine import RemoteEngine

        if not runtime.urls and serving is None and (gpus := present_gpus()).count:
            serving = plan_serving(ModelShape.of_source(pinned(source)), params, runtime, gpus)
        return await RemoteEngine.start(source, runtime, serving=serving, chat=prompt.chat_format)
    from prmflow.rollout.embedded.engine import EmbeddedEngine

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
