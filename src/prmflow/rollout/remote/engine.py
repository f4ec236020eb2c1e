"""An engine behind an OpenAI-style API: servers at given URLs, or a vLLM that it starts itself."""

import asyncio
import re
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import Self

import aiohttp

from prmflow.clients.endpoint import ParameterNames, RefusedRequestError, validated
from prmflow.clients.limits import RequestLimits
from prmflow.clients.pool import ServerPool
from prmflow.clients.vllm import server_command, vllm_server
from prmflow.config.runtime import Runtime
from prmflow.core.files import Record
from prmflow.domains.chat_template import PLAIN_TEXT, ChatFormat
from prmflow.inference.completions import Completion, ContextError, Request
from prmflow.inference.pins import pinned
from prmflow.inference.source import ModelSource
from prmflow.planning.serving import VllmLayout
from prmflow.rollout.remote.chat_fields import EFFORT, TEMPLATE_OPTIONS, ChatFields
from prmflow.rollout.remote.replies import Choice, Reply

POLICY_PARAMETERS = ParameterNames()
OWN_SERVER_RETRY_SECONDS = 20.0
"""Short, because a server that the stage started is restarted only when the stage is retried."""
PLAIN_SAMPLING = {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
"""Left unset, vLLM takes these from the model's generation_config.json."""
WITH_SPECIAL_TOKENS = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
TRIES_PER_SAMPLE = 3
"""A reply that was filtered or empty may be so every time, and one problem is not worth the run."""
TOO_LONG = re.compile(
    r"context[ _](?:length|size|window)|maximum model length|max_model_len|prompt is too long|^status 413"
)
NAMES_N = re.compile(r"(?<![\w\\])n\b|\bchoices?\b")
FILTERED = re.compile(r"content_filter|content_policy|content management policy")


class RemoteEngine:
    def __init__(self, pool: ServerPool, resources: AsyncExitStack, chat: ChatFormat) -> None:
        self._pool, self._resources, self._format, self._fields = pool, resources, chat, ChatFields()
        self._takes_n = True

    @classmethod
    async def start(
        cls,
        model: ModelSource,
        runtime: Runtime,
        keys: ParameterNames = POLICY_PARAMETERS,
        serving: VllmLayout | None = None,
        limits: RequestLimits | None = None,
        chat: ChatFormat = PLAIN_TEXT,
    ) -> Self:
        """Connects to `runtime.urls`, or else starts vLLM with the GPU layout in `serving`."""
        async with AsyncExitStack() as resources:
            connector = aiohttp.TCPConnector(limit=0)  # Each endpoint has limits of its own.
            session = await resources.enter_async_context(aiohttp.ClientSession(connector=connector))
            if not (urls := runtime.urls):
                command = server_command(runtime, pinned(model))
                server = vllm_server(command, runtime, session, serving)
                urls = [await resources.enter_async_context(server)]
                runtime = runtime.model_copy(update={"retry_seconds": OWN_SERVER_RETRY_SECONDS})
            pool = ServerPool(session, model, runtime, keys, limits)
            await pool.connect(urls)
            return cls(pool, resources.pop_all(), chat)

    async def complete(self, request: Request) -> list[Completion]:
        if request.is_message:
            return await asyncio.gather(*(self._chat(request, index) for index in range(request.n)))
        if request.n > 1 and request.temperature == 0:  # They would all be the same, and so vLLM refuses.
            return await self.complete(replace(request, n=1)) * request.n
        if request.n > 1 and not self._takes_n:
            singles = (replace(request, n=1, seed=request.seed + index) for index in range(request.n))
            return [completion for [completion] in await asyncio.gather(*map(self.complete, singles))]
        if (reply := await self._continue(request)) is None:
            self._takes_n = False
            return await self.complete(request)
        completions = [
            replace(each, text=self._format.without_end_token(each.text)) if each.finish == "end_token" else each
            for each in reply.completions(request)[: request.n]
        ]
        if reply.names_stops or len(request.stop) != 1:
            return completions
        return await asyncio.gather(*(self._resolve_stop(request, *each) for each in enumerate(completions)))

    async def close(self) -> None:
        await self._resources.aclose()

    async def _continue(self, request: Request) -> Reply | None:
        """None if the server refuses or ignores `n`."""
        fields = ("prompt", "add_special_tokens", "n", "seed", "max_tokens", "temperature", "top_p", "stop")
        body = {field: getattr(request, field) for field in fields} | PLAIN_SAMPLING
        body |= {"include_stop_str_in_output": True, "return_token_ids": True}
        body |= {"stop_token_ids": list(self._format.turn_end)} if self._format.turn_end else {}
        body |= WITH_SPECIAL_TOKENS if self._format.kept_tokens else {}
        try:
            reply = await self._post("/v1/completions", body, request)
        except RefusedRequestError as error:
            if request.n > 1 and NAMES_N.search(error.cause):
                return None
            raise
        return reply if len(reply.choices) >= request.n else None

    async def _resolve_stop(self, request: Request, index: int, completion: Completion) -> Completion:
        """Tells end-of-text from a blank line, on a server with no `stop_reason`, by resampling with no stop string."""
        if completion.finish != "end_token":
            return completion
        unstopped = replace(request, n=1, seed=request.seed + index, stop=())
        [whole] = await self.complete(unstopped)
        text, stop, _ = whole.text.partition(request.stop[0])
        return Completion(text + stop, whole.tokens, "stop_string") if stop else whole

    async def _chat(self, request: Request, index: int) -> Completion:
        """Uses only what all chat APIs have: one reply to a request, and a seed of 31 bits."""
        body = {field: getattr(request, field) for field in ("max_tokens", "temperature", "top_p")} | {
            "messages": [{"role": "user", "content": request.prompt}],
            "seed": (request.seed + index) % 2**31,
        }
        body |= PLAIN_SAMPLING if self._pool.is_vllm else {}
        if options := self._format.options:
            # Hosted models, and gpt-oss under vLLM, render no template, and read the effort from a field of its own.
            body |= {TEMPLATE_OPTIONS: options} | ({EFFORT: options[EFFORT]} if EFFORT in options else {})
        while True:
            sent = self._fields.adapt(body, request)
            try:
                return (await self._post("/v1/chat/completions", sent, request)).completions(request)[0]
            except RefusedRequestError as error:
                self._fields.learn(error, body, request)
                if self._fields.adapt(body, request) == sent:
                    raise

    async def _post(self, route: str, body: Record, request: Request) -> Reply:
        for _ in range(TRIES_PER_SAMPLE):
            try:
                reply: Reply = await self._pool.post(route, body, request.family, partial(validated, Reply))
            except RefusedRequestError as error:
                if TOO_LONG.search(error.cause):
                    raise ContextError(error.refusal) from None
                if FILTERED.search(error.cause):
                    return Reply(choices=[Choice(finish_reason="content_filter")] * body.get("n", 1))
                raise
            reply.choices = reply.choices or [Choice(finish_reason="stop")] * body.get("n", 1)
            if not any(choice.fault for choice in reply.choices):
                break
        return reply
