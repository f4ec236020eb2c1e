"""Context inside a step or a question: what users and tools said, which a model reads and never scores.

A step of a conversation is its context, a mark, and the assistant's own text. So trees, scorers and servers handle
conversations as they do any solution. Text without the mark has no context, and text from outside loses the mark.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

MARK = "\ufdd0"
"""A noncharacter, which Unicode sets aside for a program's own use."""

SYSTEM, USER, ASSISTANT, TOOLS = "System", "User", "Assistant", "Tools"
_SPEAKER = rf"({SYSTEM}|{USER}|{ASSISTANT}|{TOOLS}|Result of [^\n:]{{1,100}}): "


class Said(NamedTuple):
    speaker: str
    text: str


def result_of_tool(name: str, text: str) -> Said:
    return Said("Result of " + (re.sub(r"[\n:]", " ", name)[:100] or "a tool"), text)


def context_of(turns: Iterable[Said], next_speaker: str) -> str:
    """A line that would pass for the start of a turn is indented, so that neither a model nor a page mistakes it."""
    indented = (f"{speaker}: " + re.sub(rf"\n(?= *+{_SPEAKER})", "\n ", text) + "\n" for speaker, text in turns)
    return f"{''.join(indented)}{next_speaker}: "


def said_in(context: str) -> list[Said]:
    """The turns that `context_of` was given, and then the next speaker's. A plain text is one turn of nobody's."""
    before, *parts = re.split(rf"(?m)^{_SPEAKER}", without_mark(context))
    texts = (re.sub(rf"\n (?= *+{_SPEAKER})", "\n", text).removesuffix("\n") for text in parts[1::2])
    return [Said("", before)] * bool(before) + list(map(Said, parts[::2], texts))


def has_user_turn(step: str) -> bool:
    """Whether the user spoke between the step before and this one."""
    return any(speaker == USER for speaker, _ in said_in(context_in(step)))


def with_context(context: str, text: str) -> str:
    context, text = without_mark(context), without_mark(text)
    return context + MARK + text if context else text


def context_in(step: str) -> str:
    return step.rpartition(MARK)[0]


def own_text(step: str) -> str:
    """What the assistant wrote in a step, or what the user asked in a question."""
    return step.rpartition(MARK)[2]


def without_mark(step: str) -> str:
    """The context and the text as one, for a reader that makes no difference between them."""
    return step.replace(MARK, "")
