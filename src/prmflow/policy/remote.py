"""An engine behind an OpenAI-style API: servers at given URLs, or a vLLM that it starts itself."""

import asyncio
from contextlib import AsyncExitStack
from typing import Self

import aiohttp

from prmflow.config.runtime import Runtime
from prmflow.errors import RunError
from prmflow.files import Record
from prmflow.models.pins import pinned
from prmflow.models.source import ModelSource
from prmflow.planning.serving import Serving
from prmflow.policy.endpoint import Keys, PromptTooLongError
from prmflow.policy.fleet import Fleet
from prmflow.policy.protocol import Completion, Request
from prmflow.policy.server import server_command, vllm_server
from prmflow.steps import END_THINK, THINK

POLICY_KEYS = Keys()
OWN_SERVER_RETRY_SECONDS = 20.0
"""Nothing restarts a stage's own server but the stage's next try."""


class RemoteEngine:
    def __init__(self, fleet: Fleet, resources: AsyncExitStack) -> None:
        self._fleet, self._resources = fleet, resources

    @classmethod
    async def start(
        cls, model: ModelSource, runtime: Runtime, keys: Keys = POLICY_KEYS, serving: Serving | None = None
    ) -> Self:
        """`serving` lays out the server, if this starts one."""
        async with AsyncExitStack() as resources:
            connector = aiohttp.TCPConnector(limit=0)  # Each endpoint has limits of its own.
            session = await resources.enter_async_context(aiohttp.ClientSession(connector=connector))
            if not (urls := runtime.urls):
                command = server_command(runtime.vllm_command, pinned(model))
                server = vllm_server(command, runtime.startup_seconds, session, serving)
                urls = [await resources.enter_async_context(server)]
                runtime = runtime.model_copy(update={"retry_seconds": OWN_SERVER_RETRY_SECONDS})
            fleet = Fleet(session, model, runtime, keys)
            await fleet.connect(urls)
            return cls(fleet, resources.pop_all())

    async def complete(self, request: Request) -> list[Completion]:
        if request.is_message:
            return await asyncio.gather(*(self._chat(request, index) for index in range(request.n)))
        fields = ("prompt", "add_special_tokens", "n", "seed", "max_tokens", "temperature", "top_p", "stop")
        body = {field: getattr(request, field) for field in fields} | {
            "include_stop_str_in_output": True,
            "return_token_ids": True,
            # Left unset, these would come from the model's generation_config.json.
            "top_k": 0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
        }
        try:
            reply = await self._fleet.post("/v1/completions", body, request.family)
        except PromptTooLongError:
            return [Completion("", 0, "length")] * request.n
        choices = sorted(reply.get("choices", []), key=lambda choice: choice["index"])
        if len(choices) != request.n:
            raise RunError(f"The server gave {len(choices)} samples for n={request.n}. Use one that supports `n`.")
        return [_completion(choice, reply) for choice in choices]

    async def close(self) -> None:
        await self._resources.aclose()

    async def _chat(self, request: Request, index: int) -> Completion:
        """Uses only what all chat APIs have: one reply to a request, and a seed of 31 bits."""
        body = {field: getattr(request, field) for field in ("max_tokens", "temperature", "top_p")} | {
            "messages": [{"role": "user", "content": request.prompt}],
            "seed": (request.seed + index) % 2**31,
        }
        try:
            reply = await self._fleet.post("/v1/chat/completions", body, request.family)
        except PromptTooLongError:
            return Completion("", 0, "length")
        [choice] = reply["choices"]
        text = choice["message"].get("content") or ""
        if reasoning := choice["message"].get("reasoning_content") or choice["message"].get("reasoning"):
            text = f"{THINK}{reasoning}{END_THINK}{text}"
        return _completion(choice | {"text": text}, reply)


def _completion(choice: Record, reply: Record) -> Completion:
    if choice.get("token_ids") is not None:
        tokens = len(choice["token_ids"])
    else:  # Other servers count only a whole reply's tokens.
        tokens = round(reply["usage"]["completion_tokens"] / len(reply["choices"]))
    if choice["finish_reason"] == "length":
        return Completion(choice["text"], tokens, "length")
    # `stop_reason` is the string that matched, and null or a token id where the model ended by itself.
    by_string = isinstance(choice.get("stop_reason"), str)
    return Completion(choice["text"], tokens, "stop_string" if by_string else "end_token")
