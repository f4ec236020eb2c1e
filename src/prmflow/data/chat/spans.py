"""Where each step stands in the text that it was cut from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prmflow.core.context import MARK, own_text
from prmflow.data.chat.conversation import Conversation, thinking_of
from prmflow.data.chat.messages import read_messages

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
    read = {message.index: message for message in read_messages(messages)}
    for index, steps in (chat.turns_from() or {}).items():
        given, thinking = (
            messages[index].get("content") if isinstance(messages[index], Mapping) else None,
            thinking_of(read[index].parts),
        )
        content = given if isinstance(given, str) else read[index].text
        calls = "".join(f"Call {call.tool}({call.text})" for call in read[index].calls)
        for span in locate(chat.steps[steps.start : steps.stop], thinking + content + calls):
            start, end = (min(max(place - len(thinking), 0), len(content)) for place in span)
            yield index, (start, end)
