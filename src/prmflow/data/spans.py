"""Where each step stands in the text that it was cut from."""

from collections.abc import Iterator, Sequence
from typing import Any

from prmflow.core.context import MARK, own_text
from prmflow.data.chat import Conversation, Message

Span = tuple[int, int]
"""A step is `text[start:end]`, without the white space around it."""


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
    first = 0
    for index, last in chat.last_steps.items():
        message = Message.model_validate(messages[index])
        content, hidden = message.content if isinstance(message.content, str) else message.text, len(message.thinking)
        for start, end in locate(chat.steps[first : last + 1 - len(message.calls)], message.thinking + content):
            yield index, (max(start - hidden, 0), max(end - hidden, 0))
        for _ in message.calls:
            yield index, (len(content), len(content))
        first = last + 1
