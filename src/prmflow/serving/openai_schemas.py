"""OpenAI's chat completions: the request, the reply as a stream, and errors."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from prmflow.core.files import Record
from prmflow.data.chat.messages import read_messages
from prmflow.data.rows import UnusableRowError, normalize_name
from prmflow.serving.schemas import Body, Message, Messages

OPENAI_FIELDS = (
    *("audio", "function_call", "functions", "logit_bias", "metadata", "moderation", "prediction", "prompt_cache_key"),
    *("response_format", "safety_identifier", "stop", "tool_choice", "user", "web_search_options"),
)
FREE_FORM = frozenset((*OPENAI_FIELDS, "chat_template_kwargs", "structured_outputs"))
"""Fields that are known to be harmless, though their names or contents may look like the operator's."""
OPERATORS_WORDS = re.compile(
    r"""(?<![a-z])(?:
        ur[li]|base|host|port|endpoint|proxy|region|provider|deployment|fallback|callback|header|path|extra|litellm
      | key|secret|password|credential|auth\w*|(?<=_)token$|aws|azure|vertex|config|list|mock|guardrail|log|cost|retries
      | template|kwarg|xarg|param|processor|priority
    )s?(?![a-z])""",
    re.VERBOSE,
)
"""Some proxies would take an address or a key from the body, and vLLM a template or its own settings."""
KEY = re.compile(r'"([^"]*+)": ')
PART_FIELDS = ("type", "text", "thinking", "id", "function")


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
    def has_no_field_of_the_operators(self) -> Self:
        extra = (self.model_extra or {}).items()
        if refused := sorted(name for name, value in extra if name not in FREE_FORM and _is_operators(name, value)):
            raise ValueError(
                f"{', '.join(refused)!r:.200} could set the policy's address, key or configuration. Leave that out."
            )
        return self

    def for_policy(self, count: int, drawn: int) -> Record:
        """Each round has a seed of its own, or it would repeat the first."""
        body = self.model_dump(exclude_none=True, exclude={"n", "best_of", "stream", "stream_options"})
        return body | ({"n": count} if count > 1 else {}) | ({} if self.seed is None else {"seed": self.seed + drawn})


def _is_operators(name: str, value: object) -> bool:
    field = json.dumps({name: value})
    return "://" in field or any(OPERATORS_WORDS.search(normalize_name(each)) for each in KEY.findall(field))


class Choice(BaseModel):
    model_config = ConfigDict(extra="allow")

    message: Message
    finish_reason: str | None = None

    @cached_property
    def readable(self) -> Message:
        """The message without the fields and parts that prmflow does not understand. The client gets it whole."""
        message: Message = {"role": "assistant"}
        for name, value in self.message.items():
            if isinstance(value, list) and not _is_readable(message | {name: value}):
                value = [part for part in map(_essentials, value) if _is_readable(message | {name: [part]})]
            if name != "role" and _is_readable(message | {name: value}):
                message[name] = value
        return message


def _essentials(part: object) -> object:
    return {name: part[name] for name in PART_FIELDS if name in part} if isinstance(part, dict) else part


def _is_readable(message: Message) -> bool:
    with suppress(UnusableRowError):
        return bool(read_messages([message]))
    return False


class ChatCompletion(BaseModel):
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
