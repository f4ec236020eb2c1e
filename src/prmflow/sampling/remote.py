"""An engine behind an OpenAI-style API: servers at given URLs, or a vLLM that it starts itself."""

import asyncio
import re
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal, Self

import aiohttp
from pydantic import BaseModel, BeforeValidator, NonNegativeInt

from prmflow.config.hub import ModelSource, pinned
from prmflow.config.params import RuntimeParams
from prmflow.core.completions import Completion, ContextError, Request, usual_ending
from prmflow.core.concurrency import RequestLimits
from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.progress import note, note_once
from prmflow.core.steps import END_THINK, THINK
from prmflow.domains.chat_template import PLAIN_TEXT, ChatFormat
from prmflow.hardware.layout import VllmLayout
from prmflow.model.servers.endpoint import ParameterNames, RefusedRequestError, validated
from prmflow.model.servers.pool import ServerPool, server_command, vllm_server

CHARACTERS_PER_TOKEN = 4

NEWER_LIMIT = "max_completion_tokens"
TEMPLATE_OPTIONS, EFFORT = "chat_template_kwargs", "reasoning_effort"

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


class ServerPart(BaseModel):
    type: str = "text"
    text: str = ""
    thinking: "str | list[ServerPart] | None" = None

    @property
    def thought(self) -> str:
        return "".join(part.text for part in self.thinking) if isinstance(self.thinking, list) else self.thinking or ""


class ServerMessage(BaseModel):
    content: str | list[ServerPart] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    @property
    def answer(self) -> str:
        if isinstance(self.content, list):
            return "".join(part.text for part in self.content if part.type in ("text", "output_text"))
        return self.content or ""

    @property
    def text(self) -> str:
        parts = self.content if isinstance(self.content, list) else []
        thinking = self.reasoning_content or self.reasoning or "".join(part.thought for part in parts)
        return f"{THINK}{thinking}{END_THINK}{self.answer}" if thinking else self.answer


class ServerChoice(BaseModel):
    index: int = 0
    finish_reason: Annotated[Literal["stop", "length", "content_filter"] | None, BeforeValidator(usual_ending)]
    """A server that is shutting down gives another, for samples that it ended early."""
    text: str | None = None
    message: ServerMessage | None = None
    token_ids: list[int] | None = None
    stop_reason: str | int | None = None
    """vLLM only: the stop string that matched, or null or a token id if the model ended by itself."""

    @property
    def written(self) -> str:
        return self.message.text if self.message else self.text or ""

    @property
    def fault(self) -> str | None:
        """Why the server gave no real sample, or None if it did."""
        if self.finish_reason == "content_filter":
            return "the server's content_filter stopped it"
        is_silent = self.finish_reason != "length" and self.message and not self.message.answer.strip()
        if is_silent or (self.text is None and self.message is None):
            return "the server's reply had no content"
        return None


class Usage(BaseModel):
    completion_tokens: NonNegativeInt | None = None


class ServerResponse(BaseModel):
    choices: list[ServerChoice]
    usage: Usage | None = None

    def completions(self, request: Request) -> list[Completion]:
        return [self._completion(choice, request) for choice in sorted(self.choices, key=lambda each: each.index)]

    @property
    def names_stops(self) -> bool:
        return all("stop_reason" in choice.model_fields_set for choice in self.choices)

    def _completion(self, choice: ServerChoice, request: Request) -> Completion:
        if choice.fault:
            return Completion.failed(choice.fault)
        text, tokens = choice.written, self._tokens(choice, request)
        if choice.finish_reason == "length" or (choice.finish_reason is None and tokens >= request.max_tokens):
            return Completion(text, tokens, "length")
        if isinstance(choice.stop_reason, str) or text.endswith(request.stop):
            return Completion(text, tokens, "stop_string")
        if not self.names_stops and len(request.stop) == 1 and text.strip():
            # Such a server drops the stop string too. If it was the model that ended, its next step is empty.
            return Completion(text + request.stop[0], tokens, "stop_string")
        return Completion(text, tokens, "end_token")

    def _tokens(self, choice: ServerChoice, request: Request) -> int:
        if choice.token_ids is not None:
            return len(choice.token_ids)
        if choice.finish_reason == "length":
            return request.max_tokens
        if self.usage and self.usage.completion_tokens is not None:  # The usage covers all choices.
            share = (1 + len(choice.written)) / sum(1 + len(each.written) for each in self.choices)
            return max(round(self.usage.completion_tokens * share), 1)
        note_once(f"warning: the server reports no usage, so {CHARACTERS_PER_TOKEN} characters are counted as a token.")
        return 1 + len(choice.written) // CHARACTERS_PER_TOKEN


class ChatFields:
    """Learns from its refusals which fields of a request a hosted model does not take."""

    def __init__(self) -> None:
        self._refused: set[str] = set()

    def adapt(self, body: Record, request: Request) -> Record:
        """The body without refused fields. A field is dropped only if that does not change what is sampled."""
        if "max_tokens" in self._refused:
            body = {NEWER_LIMIT if field == "max_tokens" else field: value for field, value in body.items()}
        dropped = self._refused & _optional_fields(body, request)
        return {field: value for field, value in body.items() if field not in dropped}

    def learn(self, error: RefusedRequestError, body: Record, request: Request) -> None:
        named = {field for field in ("temperature", "top_p", "seed", TEMPLATE_OPTIONS, EFFORT) if field in error.cause}
        needed = sorted((named & body.keys()) - _optional_fields(body, request))
        if {TEMPLATE_OPTIONS, EFFORT}.intersection(needed):
            raise InputError(f"{error.refusal} Take what this model does not support out of policy.{TEMPLATE_OPTIONS}.")
        if needed:
            raise InputError(f"{error.refusal} If this model takes only its default, set policy.{needed[0]} to 1.")
        if "temperature" in named - self._refused and request.temperature != 1:
            note(f"warning: the model refuses a temperature of {request.temperature}, and is asked at its own.")
        self._refused |= named | ({"max_tokens"} if NEWER_LIMIT in error.cause else set())


def _optional_fields(body: Record, request: Request) -> set[str]:
    is_optional = {
        "seed": True,
        TEMPLATE_OPTIONS: body.get(TEMPLATE_OPTIONS, {}).keys() == {EFFORT},
        "top_p": request.top_p == 1,
        "temperature": request.temperature == 1 or request.any_temperature,
    }
    return {field for field, optional in is_optional.items() if optional}


class RemoteEngine:
    def __init__(self, pool: ServerPool, resources: AsyncExitStack, chat: ChatFormat) -> None:
        self._pool, self._resources, self._format, self._fields = pool, resources, chat, ChatFields()
        self._takes_n = True

    @classmethod
    async def start(
        cls,
        model: ModelSource,
        runtime: RuntimeParams,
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
                server = vllm_server(server_command(runtime, pinned(model)), runtime, session, serving)
                urls = [await resources.enter_async_context(server)]
                runtime = runtime.model_copy(update={"retry_seconds": OWN_SERVER_RETRY_SECONDS})
            pool = ServerPool(urls, session, model, runtime, keys, limits)
            await pool.connect()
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

    async def _continue(self, request: Request) -> ServerResponse | None:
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

    async def _post(self, route: str, body: Record, request: Request) -> ServerResponse:
        read = partial(validated, ServerResponse)
        for _ in range(TRIES_PER_SAMPLE):
            try:
                reply: ServerResponse = await self._pool.post(route, body, request.family, read)
            except RefusedRequestError as error:
                if TOO_LONG.search(error.cause):
                    raise ContextError(error.refusal) from None
                if FILTERED.search(error.cause):
                    return ServerResponse(choices=[ServerChoice(finish_reason="content_filter")] * body.get("n", 1))
                raise
            reply.choices = reply.choices or [ServerChoice(finish_reason="stop")] * body.get("n", 1)
            if not any(choice.fault for choice in reply.choices):
                break
        return reply
