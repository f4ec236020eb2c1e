"""Reading messages: OpenAI's chat and Responses items, Anthropic's blocks, ShareGPT's turns and OpenTelemetry's parts.

The shapes differ mostly in their names for the same things, so one reader takes each field under any of its names.
Whatever it has not taken at the end, and could be something that was said, is refused by name.
"""

import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from prmflow.core.steps import without_mark
from prmflow.data.rows import UnusableRowError, list_in, normalize_name

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "ai", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
TEXTS = ("text", "input_text", "output_text", "refusal")
REASONINGS = ("thinking", "redacted_thinking", "reasoning", "reasoning_text", "summary_text")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thinking_blocks", "reasoning_details")
CALL = re.compile(r"\w*(?:_call|tool_use)")
RESULT = re.compile(r"\w*(?:_call_output|_call_response|tool_result)")
MEDIA = re.compile(r"(?:input_|output_)?(?:image|audio|video|file|document|blob|uri)(?:_url)?")
PLACEHOLDERS = {"audio": "[audio]", "images": "[image]"}
CALL_IDS = ("call_id", "tool_call_id", "tool_use_id", "id")
NOTES = re.compile(
    r"""(?:\w+_)?(?:ids?|uuid|at|time|timestamp|model|usage|tokens|logprobs|meta|metadata|signature|reason|status)
      | type | object | name | created | source | phase | channel | format | provider | service_tier | stop_sequence
      | annotations | citations | cache_control | encrypted_content | provider_specific_fields | provider_options
      | server_label | server_name | caller | requestor | view | internal | markdown | agent | message_type""",
    re.VERBOSE,
)
"""Fields that say something about a message, and are no part of it."""

CUT_OFF = ("length", "content_filter")
"""The values of `finish_reason` for a reply that was not finished."""


class Part(NamedTuple):
    kind: Literal["text", "reasoning", "call", "result"]
    text: str
    """For a call, its arguments."""
    tool: str = ""
    call_id: str = ""


@dataclass(frozen=True)
class Message:
    role: str
    """system, user, assistant or tool."""
    parts: tuple[Part, ...]
    index: int = 0
    """Its place in the list that was read. A turn of several Responses items has the place of the last."""

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.parts if part.kind == "text").strip()

    @property
    def calls(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "call"]

    @property
    def results(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "result"]

    @property
    def reasoning(self) -> str:
        return "\n\n".join(part.text for part in self.parts if part.kind == "reasoning")


def read_messages(items: Sequence[Any]) -> list[Message]:
    messages, is_open = list[Message](), False
    for index, item in enumerate(items):
        try:
            fields = _Fields(item, "message")
            of_item = None if fields.left.keys() & {"role", "from"} else _role_of_item(fields.type)
            role, parts = (of_item, _part(fields)) if of_item else _message(fields)
        except UnusableRowError as reason:
            raise UnusableRowError(f"{reason} in message {index}") from None
        # The Responses API gives one turn's reasoning, text and calls as items of their own.
        if role == "assistant" and messages and messages[-1].role == role and (of_item or is_open):
            parts = [*messages.pop().parts, *parts]
        messages.append(Message(role, tuple(parts), index))
        is_open = bool(of_item)
    return list(_with_results_named(messages))


def _with_results_named(messages: Sequence[Message]) -> Iterator[Message]:
    """A result answers the first open call with its id, which for both may be none."""
    waiting = defaultdict[str, deque[str]](deque)

    def named(part: Part) -> Part:
        if part.kind == "call":
            waiting[part.call_id].append(part.tool)
        elif part.kind == "result" and waiting[part.call_id]:
            called = waiting[part.call_id].popleft()
            return part._replace(tool=part.tool or called)
        return part

    return (replace(message, parts=tuple(map(named, message.parts))) for message in messages)


def role_of(item: object) -> str | None:
    """None unless it is a message or an item. One that has a role may still be refused."""
    if not isinstance(fields := _parsed(item), Mapping):
        return None
    given = normalize_name(str(fields.get("role") or fields.get("from") or fields.get("type")))
    return ROLES.get(given) or _role_of_item(given)


def _role_of_item(kind: str) -> str | None:
    return "tool" if RESULT.fullmatch(kind) else "assistant" if kind == "reasoning" or CALL.fullmatch(kind) else None


def parts_of(content: Any) -> list[Part]:
    """A text, a part, or a list of either."""
    pieces = content if isinstance(content, list | tuple) else [content]
    parts = []
    for piece in (each for each in pieces if each is not None):
        parts += _part(_Fields(piece, "part")) if isinstance(piece, Mapping) else [Part("text", _tidy(str(piece)))]
    return parts


def as_json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


class _Fields:
    """An object that is taken apart, and knows what is left of it."""

    def __init__(self, value: Any, what: str) -> None:
        if not isinstance(fields := _parsed(value), Mapping):
            raise UnusableRowError(f"a {what} that is not an object ({value!r:.40})")
        self.left = {normalize_name(str(name)): cell for name, cell in fields.items() if cell is not None}
        self.type = normalize_name(str(self.left.get("type", ""))).replace(".", "_")
        self._given, self._what = fields, what

    def take(self, *names: str) -> Any:
        """The first that is not empty. Others go with it if they repeat it, and else are left."""
        filled = [self.left[name] for name in names if self.left.get(name) not in (None, "", [], {})]
        value = filled[0] if filled else next((self.left[name] for name in names if name in self.left), None)
        self.left = {name: cell for name, cell in self.left.items() if name not in names or cell != value}
        return value

    def done(self) -> None:
        for name in self._given:
            cell = self.left.get(key := normalize_name(str(name)))
            if cell and not isinstance(cell, int | float) and not NOTES.fullmatch(key):
                raise UnusableRowError(
                    f"a field `{name:.40}` that prmflow does not understand (put it into the text, or into `metadata` "
                    f"if no model needs to read it) in a {self._what}".removesuffix(" in a message")
                )


def _message(fields: _Fields) -> tuple[str, list[Part]]:
    given = normalize_name(str(fields.take("role", "from") or fields.type))
    if (role := ROLES.get(given)) is None:
        raise UnusableRowError(f"the unknown role or type {given!r:.40}" if given else "no `role`")
    content = fields.take("content", "parts", "value", "text")
    if role == "tool":
        has_results = list_in(content) and all(RESULT.fullmatch(_type_of(each)) for each in content)
        parts = parts_of(content) if has_results else [_result(fields, content)]
    elif given in ("function_call", "tool_call") and isinstance(calls := _parsed(content), list | dict):
        parts = _calls(calls)
    else:
        parts = parts_of(content)
        # Servers give one reasoning under several names, as text and again in blocks.
        thoughts = [_reasoning(fields.take(name)) for name in REASONING_FIELDS]
        distinct = {"".join("".join(part.text for part in own).split()): own for own in reversed(thoughts)}
        parts[:0] = [part for own in reversed(distinct.values()) for part in own]
        parts += parts_of(fields.take("refusal"))
        parts += [Part("text", shown) for name, shown in PLACEHOLDERS.items() if fields.take(name)]
        parts += _calls(fields.take("tool_calls")) + _calls(fields.take("function_call"))
    fields.done()
    return role, parts


def _part(fields: _Fields) -> list[Part]:
    kind = fields.type or ("text" if "text" in fields.left else "")
    if MEDIA.fullmatch(kind):  # A text model can be told only that it was there.
        return [Part("text", f"[{kind}]")]
    if kind in TEXTS:
        if not isinstance(text := fields.take("text", "content", "value", "refusal"), str):
            raise UnusableRowError(f"a part of type {kind!r} with no `text` field that is a string")
        parts = [Part("text", _tidy(text))]
    elif kind in REASONINGS or kind.startswith("reasoning_"):
        is_encrypted = fields.take("data", "redacted") is True
        texts = [fields.take(name) for name in ("summary", "content", "text", "thinking", "reasoning")]
        parts = [] if is_encrypted else [part for text in texts for part in _reasoning(text)]
    elif CALL.fullmatch(kind):
        parts = _call(fields)
    elif RESULT.fullmatch(kind):
        parts = [_result(fields, fields.take("content", "output", "response", "result"))]
    else:
        raise UnusableRowError(
            f"a part of the unknown type {kind!r:.40}" if kind else f"a part with no `type` ({list(fields.left)!s:.60})"
        )
    fields.done()
    return parts


def _reasoning(content: Any) -> list[Part]:
    return [Part("reasoning", part.text.strip()) for part in parts_of(content) if part.text.strip()]


def _calls(given: Any) -> list[Part]:
    parts = []
    for call in (calls if isinstance(calls := _parsed(given), list | tuple) else [calls]) if given else ():
        parts += _call(fields := _Fields(call, "tool call"))
        fields.done()
    return parts


def _call(fields: _Fields) -> list[Part]:
    """A tool that the provider runs is named by its type, and has its result in the same item."""
    call_id, function = str(fields.take(*CALL_IDS) or ""), fields.take("function", "custom")
    if function and isinstance(_parsed(function), Mapping):
        return [part._replace(call_id=call_id) for part in _calls(function)]
    if not (name := function or fields.take("name", "tool_name") or fields.type.removesuffix("_call")):
        raise UnusableRowError("a tool call with no `name`")
    arguments = fields.take("arguments", "input", "args", "parameters", "action", "queries", "code")
    call = Part("call", _tidy(as_json("" if arguments is None else arguments)), str(name), call_id)
    returned = fields.take("output", "outputs", "results", "error")
    return [call] if returned is None else [call, Part("result", _returned(returned), call.tool, call_id)]


def _result(fields: _Fields, content: Any) -> Part:
    error = fields.take("error", "is_error")
    lines = [_returned(content), "" if not error else "[error]" if error is True else f"[error] {_returned(error)}"]
    tool, call_id = fields.take("name", "tool_name", "function"), fields.take(*CALL_IDS)
    return Part("result", "\n".join(filter(None, lines)), str(tool or ""), str(call_id or ""))


def _returned(content: Any) -> str:
    """Some loggers keep a tool's result as the data that it was, which may look like parts and not be."""
    pieces = content if isinstance(content, list) else [content]
    if all(_type_of(each) in TEXTS or MEDIA.fullmatch(_type_of(each)) for each in pieces):
        with suppress(UnusableRowError):
            return "\n".join(part.text for part in parts_of(content)).strip()
    return "" if content is None else _tidy(as_json(content)).strip()


def _type_of(piece: object) -> str:
    return normalize_name(str(piece.get("type"))) if isinstance(piece, Mapping) else ""


def _parsed(value: Any) -> Any:
    """Tables and some trainers keep objects as JSON in a string."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _tidy(text: str) -> str:
    return without_mark(text).replace("\r\n", "\n")
