"""OpenAI's chat completions: the request, the reply as a stream, and errors."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from prmflow.core.files import Record
from prmflow.serving.schemas import Body, Message, Messages

OPENAI_FIELDS = (
    *("frequency_penalty", "function_call", "functions", "logit_bias", "logprobs", "max_completion_tokens"),
    *("max_tokens", "metadata", "modalities", "parallel_tool_calls", "prediction", "presence_penalty"),
    *("prompt_cache_key", "reasoning_effort", "response_format", "safety_identifier", "service_tier", "stop"),
    *("store", "tool_choice", "top_logprobs", "top_p", "user", "verbosity"),
)
VLLM_FIELDS = ("chat_template_kwargs", "min_p", "min_tokens", "repetition_penalty", "structured_outputs", "top_k")
PASSED_ON = frozenset((*OPENAI_FIELDS, *VLLM_FIELDS))
"""No other field reaches the policy. Some proxies would take an address or a key from the body."""


class ChatError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.headers: dict[str, str] = {}

    def to_record(self) -> Record:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class StreamOptions(Body):
    include_usage: bool | None = None


class ChatRequest(Body):
    model_config = ConfigDict(extra="allow")

    model: str
    """One of the policy's, as in `/v1/models`."""
    messages: Messages
    tools: list[Message] | None = None
    temperature: float | None = None
    seed: int | None = None
    n: Annotated[int, Field(ge=1)] | None = None
    """How many replies to return, best first."""
    best_of: Annotated[int, Field(ge=1)] | None = None
    """The most replies to sample. The default and the limit are the server's `--samples`."""
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @model_validator(mode="after")
    def has_only_known_fields(self) -> Self:
        if unknown := sorted((self.model_extra or {}).keys() - PASSED_ON):
            raise ValueError(f"Unrecognized request argument: {', '.join(unknown)!r:.200}")
        return self

    def for_policy(self, count: int, drawn: int) -> Record:
        """Each round has a seed of its own, or it would repeat the first."""
        body = self.model_dump(exclude_none=True, exclude={"n", "best_of", "stream", "stream_options"})
        return body | ({"n": count} if count > 1 else {}) | ({} if self.seed is None else {"seed": self.seed + drawn})


class Choice(BaseModel):
    model_config = ConfigDict(extra="allow")

    message: Message
    finish_reason: str | None = None


class Completion(BaseModel):
    model_config = ConfigDict(extra="allow")

    choices: Annotated[list[Choice], Field(min_length=1)]
    usage: dict[str, Any] | None = None


def total_usage(first: Record, second: Record) -> Record:
    """Adds every count, nested ones such as the reasoning tokens too."""
    total = dict(first)
    for name, count in second.items():
        if isinstance(count, dict):
            total[name] = total_usage(total.get(name) or {}, count)
        elif isinstance(count, int | float):
            total[name] = (total.get(name) or 0) + count
    return total


def as_events(reply: Record, with_usage: bool) -> Iterator[str]:
    """A whole reply as server-sent events. Nothing can be sent earlier, since any sample might yet lose."""
    head = {name: value for name, value in reply.items() if name != "usage"} | {"object": "chat.completion.chunk"}
    chunks = []
    for choice in reply["choices"]:
        delta = {name: value for name, value in choice["message"].items() if value not in (None, [])}
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
        start = {"index": choice["index"], "delta": delta, "logprobs": choice.get("logprobs"), "finish_reason": None}
        end = {"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}
        chunks += [head | {"choices": [start]}, head | {"choices": [end]}]
    if with_usage:
        chunks.append(head | {"choices": [], "usage": reply.get("usage")})
    yield from (f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    yield "data: [DONE]\n\n"
