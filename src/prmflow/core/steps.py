"""The text of steps: cutting it, the thinking in it, and its context, which is what users and tools said.

The steps always join to the solution's text, less any spaces at its end.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

THOUGHT, EXPRESSION = "Thought:", "Math:"
"""What the two lines of a thought-and-expression step begin with."""

MAX_STEPS = 1024
"""The step limit for a user's solution. A tree holds each step's whole path, so its size is quadratic in steps."""

CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")
"""As in GSM8K's `48/2 = <<48/2=24>>24`."""

WORD = re.compile(r"\S+(?:[ \t]*\n)*")


def cut(text: str, offsets: list[int]) -> list[str]:
    """Splits at the given offsets. A blank piece joins the next step, or at the end the previous one."""
    steps, blank = [], ""
    for start, end in pairwise([0, *offsets, len(text)]):
        if text[start:end].strip():
            steps.append(blank + text[start:end])
            blank = ""
        else:
            blank += text[start:end]
    return [*steps[:-1], steps[-1] + blank] if steps else []


def split_after(text: str, separator: str) -> list[str]:
    """Steps keep the line breaks after them: a prefix cut inside such a token would be tokenised another way."""
    text = text.rstrip(" \t")
    return cut(text, [match.end() for match in re.finditer(rf"{separator}(?:[ \t]*\n)*", text)])


def split_into_spans(text: str, words: int) -> list[str]:
    """A span begins with the space before its first word, as that word's token does."""
    return cut(text, [word.end() for word in WORD.finditer(text)][words - 1 :: words])


def strip_blank_lines(step: str) -> str:
    """Strips the blank lines around a step, but keeps its indentation, which matters in code."""
    return step[step.rfind("\n", 0, len(step) - len(step.lstrip())) + 1 :].rstrip()


THINK, END_THINK = "<think>", "</think>"
THINKING_MARKS = {
    THINK: END_THINK,
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis": "<|end|><|start|>assistant<|channel|>final<|message|>",
    "assistantanalysis": "assistantfinal",
}
"""What opens and closes thinking. The last three are Gemma 4's channel, and gpt-oss's with and without its special
tokens. A text comes without its tokenizer, so these cannot be looked up there."""
_THINKING_MARK = re.compile(
    "|".join(re.escape(mark) for pair in THINKING_MARKS.items() for mark in pair)
    + r"|<\|channel\|>final[^<]*+(?:<\|constrain\|>[^<]*+)?<\|message\|>"
)
_FIRST_CHANNEL = re.compile(r"""\s*+(?:(analysis)(?=[^\W_]|[\\$"*#<(\[]|-\d| to=)|final(?=[A-Z\d\\$*#]|```))""")
"""Without special tokens, the name of gpt-oss's first channel runs into its text, as no word of a sentence does."""
_END_OF_CHANNELS = re.compile(r"(?:<\|return\|>|<\|end\|>|<turn\|>)\s*+\Z")


def after_thinking(text: str) -> str:
    """The text after the thinking, or an empty string if that has not ended."""
    return _END_OF_CHANNELS.sub("", text[thinking_length(text) :])


def without_thinking(steps: Sequence[str]) -> list[str]:
    """Each step with its thinking text removed."""
    hidden, visible = thinking_length("".join(steps)), []
    for step in steps:
        visible.append(step[max(hidden, 0) :])
        hidden -= len(step)
    return visible


def thinking_length(text: str) -> int:
    """How many characters come before the answer. A prompt may have opened the thinking, so its end is enough."""
    end, awaited = _last_mark(text)
    return len(text) if awaited else end


def is_thinking(text: str) -> bool:
    return awaited_mark(text) is not None


def awaited_mark(text: str) -> str | None:
    """The mark that would close the thinking in which `text` ends, or None if it ends in none."""
    return _last_mark(text)[1]


def begins_with_mark(text: str) -> bool:
    return bool(_THINKING_MARK.match(text.lstrip()) or _FIRST_CHANNEL.match(text))


def opening_mark(prompt: str) -> str:
    """The end of a prompt that opens the thinking for the model, or an empty string."""
    return next((prompt[prompt.rfind(mark) :] for mark in THINKING_MARKS if prompt.rstrip().endswith(mark)), "")


def _last_mark(text: str) -> tuple[int, str | None]:
    """Where the last mark of thinking ends, and what closes the thinking if that mark opened it."""
    if marks := list(_THINKING_MARK.finditer(text)):
        return marks[-1].end(), THINKING_MARKS.get(marks[-1][0])
    if first := _FIRST_CHANNEL.match(text):
        return first.end(), first[1] and THINKING_MARKS["assistantanalysis"]
    return 0, None


MARK = "\ufdd0"
"""Stands between a step's context, which a model reads and never scores, and the assistant's own text. So trees,
scorers and servers handle conversations as they do any solution. It is a noncharacter, which Unicode sets aside for a
program's own use, and text from outside loses it."""

SYSTEM, USER, ASSISTANT, TOOLS = "System", "User", "Assistant", "Tools"
_SPEAKER = rf"({SYSTEM}|{USER}|{ASSISTANT}|{TOOLS}|Result of [^\n:]{{1,100}}): "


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
