"""A chat cut into a question and steps, and where each step stands in the text that it was cut from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from prmflow.core.splitter import TURN, Splitter
from prmflow.core.steps import (
    ASSISTANT,
    END_THINK,
    MARK,
    SYSTEM,
    THINK,
    TOOLS,
    USER,
    Said,
    context_of,
    own_text,
    result_of_tool,
    with_context,
)
from prmflow.data.chat.messages import Message, Part, read_messages
from prmflow.data.rows import UnusableRowError

Span = tuple[int, int]
"""A step is `text[start:end]`, without the white space around it."""


@dataclass(frozen=True)
class Conversation:
    question: str
    steps: tuple[str, ...]
    last_steps: dict[int, int] = field(default_factory=dict)
    """For each message of the assistant that holds a step, by its index: the index of its last step."""
    awaits_tool: bool = False
    """Whether the assistant's last message calls a tool."""
    is_chat: bool = False
    """Whether it was given as messages, and not as a text or as steps."""
    ends_with_result: bool = False
    """Whether the assistant has said nothing since a tool's result."""

    @property
    def is_reply(self) -> bool:
        """Whether it was given whole, as a text or a chat. A list of steps may be a beginning."""
        return bool(self.last_steps)

    def first_step_after(self, history: int) -> int:
        """The first step that is not in the first `history` messages."""
        return max((step + 1 for message, step in self.last_steps.items() if message < history), default=0)

    def turns_from(self, first: int = 0) -> dict[int, range] | None:
        """For a chat: the steps of each message of the assistant, counted from the step `first`."""
        starts = [0, *(last + 1 for last in self.last_steps.values())]
        turns = zip(self.last_steps.items(), starts, strict=False)
        found = {message: range(start - first, last + 1 - first) for (message, last), start in turns if start >= first}
        return found if self.is_chat else None


def read_conversation(
    messages: Sequence[Message], splitter: Splitter, system: str = "", tools: str = "", prompt: int = 0
) -> Conversation:
    """The question ends with the user's first message, or with the user's last among the first `prompt`."""
    users = [place for place, message in enumerate(messages) if message.role == "user" and message.text]
    asks = max((place for place in users if messages[place].index < prompt), default=next(iter(users), 0))
    if not messages or messages[asks].role == "assistant" or not messages[asks].text:
        raise UnusableRowError("no question in its messages")
    opening = [Said(SYSTEM, system)] * bool(system) + [each for own in messages[:asks] for each in _said(own)]
    *results, asked = _said(messages[asks])
    opening += results + [Said(TOOLS, tools)] * bool(tools)
    question = with_context(context_of(opening, USER) if opening else "", asked.text)

    steps, last_steps, context, awaits_tool = list[str](), dict[int, int](), list[Said](), False
    for message in messages[asks + 1 :]:
        if message.role != "assistant":
            context += _said(message)
            continue
        for is_result, parts in groupby(message.parts, key=lambda part: part.kind == "result"):
            if is_result:  # Of a tool that the provider ran in the middle of the turn.
                context += _said(Message("tool", tuple(parts)))
            elif own := _steps_of(list(parts), splitter):
                steps += [with_context(context_of(context, ASSISTANT) if context or steps else "", own[0]), *own[1:]]
                last_steps[message.index], context = len(steps) - 1, []
                awaits_tool = bool(message.calls) and not message.results
    if not steps:
        raise UnusableRowError("no reply of the assistant in its messages")
    ends_with_result = any(speaker not in (USER, SYSTEM) for speaker, _ in context)
    return Conversation(question, tuple(steps), last_steps, awaits_tool, True, ends_with_result)


def _steps_of(parts: Sequence[Part], splitter: Splitter) -> list[str]:
    """A tool call is one step, whatever line breaks its arguments hold."""
    if splitter.steps == TURN:
        return list(splitter("\n".join(text for text, _ in _written(parts))))
    return [step for text, is_call in _written(parts) for step in ([text] if is_call else splitter(text))]


def _written(parts: Sequence[Part]) -> Iterator[tuple[str, bool]]:
    """Each call, and each stretch of reasoning and text between calls, with whether it is a call."""
    for is_call, group in groupby(parts, key=lambda part: part.kind == "call"):
        own = Message("assistant", tuple(group))
        if is_call:
            yield from ((with_context("", f"Call {call.tool}({call.text})"), True) for call in own.parts)
        elif text := (_thinking_of(own) + own.text).rstrip():
            yield text, False


def _thinking_of(message: Message) -> str:
    """Reasoning that came apart from the text, as a model would have written it before."""
    return f"{THINK}{message.reasoning}{END_THINK}\n\n" if message.reasoning else ""


def _said(message: Message) -> list[Said]:
    """Anthropic puts the results of tools into the user's message, before any words of the user's own."""
    said = [result_of_tool(part.tool, part.text) for part in message.results]
    text = "\n".join(text for text, _ in _written([part for part in message.parts if part.kind != "result"]))
    return [*said, Said(message.role.capitalize(), text)] if text or not said else said


def locate(steps: Sequence[str], text: str) -> list[Span]:
    """White space is ignored, since cutting changes line ends and indentation. A missing step gets an empty span."""
    places = [place for place, character in enumerate(text) if not character.isspace() and character != MARK]
    compact, wanted = "".join(text[place] for place in places), ["".join(own_text(step).split()) for step in steps]
    # The words before a program may quote its first line.
    cursor, spans, end = max(compact.find("".join(wanted)), 0), [], 0
    for step in wanted:
        start = end
        if step and (found := compact.find(step, cursor)) >= 0:
            cursor = found + len(step)
            start, end = places[found], places[cursor - 1] + 1
        spans.append((start, end))
    return spans


def locate_in_chat(chat: Conversation, messages: Sequence[Any]) -> Iterator[tuple[int, Span]]:
    """Each step's message, and its span in that message's content. Reasoning and tool calls are not content."""
    read = {message.index: message for message in read_messages(messages)}
    for index, steps in (chat.turns_from() or {}).items():
        given = messages[index].get("content") if isinstance(messages[index], Mapping) else None
        thinking, content = _thinking_of(read[index]), given if isinstance(given, str) else read[index].text
        calls = "".join(f"Call {call.tool}({call.text})" for call in read[index].calls)
        for span in locate(chat.steps[steps.start : steps.stop], thinking + content + calls):
            start, end = (min(max(place - len(thinking), 0), len(content)) for place in span)
            yield index, (start, end)
