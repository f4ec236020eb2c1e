"""OpenAI-style chat messages, read as a question and steps. Training and scoring both read them here."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from prmflow.core.context import context_in, with_context
from prmflow.core.steps import END_THINK, THINK, split_after
from prmflow.data.rows import UnusableRowError

Split = Callable[[str], Sequence[str]]
"""Cuts what a model wrote into steps."""

Role = Literal["system", "developer", "user", "assistant", "tool", "function"]
TOOL_ROLES = ("tool", "function")
CUT_OFF = ("length", "content_filter")
"""The values of `finish_reason` for a reply that was not finished."""
TEXT_PARTS = ("text", "input_text", "output_text")
MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video", "video_url", "file", "input_file")


def by_lines(text: str) -> list[str]:
    return split_after(text, "\n")


def role_name(role: object) -> object:
    return role.strip().lower() if isinstance(role, str) else role


class Function(BaseModel):
    name: str
    arguments: Any = ""

    def as_text(self) -> str:
        arguments = self.arguments if isinstance(self.arguments, str) else _json(self.arguments)
        return f"Call {self.name}({arguments})"


class ToolCall(BaseModel):
    id: str | None = None
    function: Function


class Message(BaseModel):
    role: Annotated[Role, BeforeValidator(role_name)]
    content: str | list[Any] | dict[str, Any] | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    refusal: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: Function | None = None
    name: str | None = None
    tool_call_id: str | None = None

    @property
    def text(self) -> str:
        content = self.content
        if isinstance(content, list | dict):
            parts = content if isinstance(content, list) else [content]
            # Some loggers keep a tool's result as it was returned.
            is_data = self.role in TOOL_ROLES and not all(map(_is_text_part, parts))
            content = _json(content) if is_data else "\n".join(map(_text_of_part, parts))
        return (content or self.refusal or "").replace("\r\n", "\n").strip()

    @property
    def thinking(self) -> str:
        """The reasoning that came in a field of its own, as a model would have written it before the content."""
        reasoning = (self.reasoning_content or "").strip()
        return f"{THINK}{reasoning}{END_THINK}\n\n" if reasoning else ""

    @property
    def calls(self) -> list[Function]:
        return [call.function for call in self.tool_calls or []] + ([self.function_call] if self.function_call else [])


@dataclass(frozen=True)
class Conversation:
    question: str
    steps: tuple[str, ...]
    last_steps: dict[int, int]
    """For each message of the assistant that holds a step, by its index: the index of its last step."""
    awaits_tool: bool = False
    """Whether the assistant's last message calls a tool."""

    @property
    def is_reply(self) -> bool:
        """Whether it was given whole, as a text or a chat. A list of steps may be a beginning."""
        return bool(self.last_steps)

    def first_step_after(self, history: int) -> int:
        """The first step that is not in the first `history` messages."""
        return max((step + 1 for message, step in self.last_steps.items() if message < history), default=0)


def read_conversation(messages: Sequence[Message], tools: Sequence[Any] | None, split: Split) -> Conversation:
    """The question ends with the user's first message. Each later turn of others is context of the next step."""
    roles = [message.role for message in messages]
    asks = roles.index("user") if "user" in roles else 0
    if not messages or roles[asks] == "assistant" or not messages[asks].text:
        raise UnusableRowError("no question in its messages")
    names = {call.id: call.function.name for message in messages for call in message.tool_calls or []}
    opening = [_turn(message, names) for message in messages[:asks]]
    if tools:
        opening.append(f"Tools: {_json(without_nulls(list(tools)))}\n")
    question = with_context("".join([*opening, "User: "]) if opening else "", messages[asks].text)

    steps, last_steps, context = list[str](), dict[int, int](), ""
    for index, message in enumerate(messages[asks + 1 :], start=asks + 1):
        if message.role != "assistant":
            context += _turn(message, names)
        elif own := _steps_of(message, split):
            steps.append(with_context(f"{context}Assistant: " if context or steps else "", own[0]))
            steps += [with_context("", step) for step in own[1:]]
            last_steps[index], context = len(steps) - 1, ""
    if not steps:
        raise UnusableRowError("no reply of the assistant in its messages")
    return Conversation(question, tuple(steps), last_steps, bool(messages[max(last_steps)].calls))


def has_user_turn(step: str) -> bool:
    """Whether the user spoke between the step before and this one."""
    return "\nUser: " in f"\n{context_in(step)}"


def _steps_of(message: Message, split: Split) -> list[str]:
    """A tool call is always one step, whatever line breaks its arguments hold."""
    text = (message.thinking + message.text).rstrip()
    return [*(split(text) if text else []), *(call.as_text() for call in message.calls)]


def _turn(message: Message, names: dict[str | None, str]) -> str:
    speaker = "System" if message.role == "developer" else message.role.capitalize()
    if message.role in TOOL_ROLES:
        speaker = f"Result of {message.name or names.get(message.tool_call_id, 'a tool')}"
    lines = [message.text, *(call.as_text() for call in message.calls)]
    return f"{speaker}: " + "\n".join(filter(None, lines)) + "\n"


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in TEXT_PARTS and isinstance(part.get("text"), str)


def _text_of_part(part: Any) -> str:
    if isinstance(part, str) or _is_text_part(part):
        return part if isinstance(part, str) else str(part["text"])
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "refusal":
        return str(part.get("refusal") or "")
    if kind in MEDIA_PARTS:  # A text model can be told only that it was there.
        return f"[{kind}]"
    raise UnusableRowError(f"a content part of type {kind!r:.40}, which is not in OpenAI's chat format")


def without_nulls(value: Any) -> Any:
    """Parquet gives every tool the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {name: without_nulls(inner) for name, inner in value.items() if inner is not None}
    return [without_nulls(inner) for inner in value] if isinstance(value, list) else value


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
