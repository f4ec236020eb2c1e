"""Cutting a solution's text into steps. The steps always join to the text, less any spaces at its end."""

import re
from collections.abc import Sequence
from itertools import pairwise

THINK, END_THINK = "<think>", "</think>"
THOUGHT, EXPRESSION = "Thought:", "Math:"
"""What the two lines of a thought-and-expression step begin with."""

MAX_STEPS = 1024
"""The step limit for a user's solution. A tree holds each step's whole path, so its size is quadratic in steps."""

CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")
"""As in GSM8K's `48/2 = <<48/2=24>>24`."""

PARAGRAPH_END = re.compile(
    r"""(?m:^)[ \t]*+(?P<fence>`{3,}+|~{3,}+)[^`\n]*+\n(?s:.*?)(?:(?m:^)[ \t]*+(?P=fence)|\Z)
      | \n(?:[ \t]*+\n)++(?![ \t]*+[-*_]{3,}+[ \t]*+(?:\n|\Z))""",
    re.VERBOSE,
)
WORD = re.compile(r"\S+(?:[ \t]*\n)*")


def split_after(text: str, separator: str) -> list[str]:
    """Steps keep the line breaks after them: a prefix cut inside such a token would be tokenised another way."""
    text = text.rstrip(" \t")
    return cut(text, [match.end() for match in re.finditer(rf"{separator}(?:[ \t]*\n)*", text)])


def split_paragraphs(text: str) -> list[str]:
    """A fenced block is never cut, and a line such as `---` stays with the step before it."""
    text = text.rstrip(" \t")
    return cut(text, [match.end() for match in PARAGRAPH_END.finditer(text) if not match["fence"]])


def split_before(text: str, pattern: str) -> list[str]:
    text = text.rstrip(" \t")
    return cut(text, [match.start() for match in re.finditer(pattern, text)])


def split_into_spans(text: str, words: int) -> list[str]:
    """A span begins with the space before its first word, as that word's token does."""
    return cut(text, [word.end() for word in WORD.finditer(text)][words - 1 :: words])


def strip_blank_lines(step: str) -> str:
    """Strips the blank lines around a step, but keeps its indentation, which matters in code."""
    return step[step.rfind("\n", 0, len(step) - len(step.lstrip())) + 1 :].rstrip()


def is_thinking(text: str) -> bool:
    return text.rfind(THINK) > text.rfind(END_THINK)


def after_thinking(text: str) -> str:
    """The text after `</think>`, or an empty string if the thinking has not ended."""
    return "" if is_thinking(text) else text.rpartition(END_THINK)[2]


def without_thinking(steps: Sequence[str]) -> list[str]:
    """Each step with its thinking text removed."""
    hidden, visible = len("".join(steps)) - len(after_thinking("".join(steps))), []
    for step in steps:
        visible.append(step[max(hidden, 0) :])
        hidden -= len(step)
    return visible


def fold_thinking(steps: Sequence[str]) -> list[str]:
    """Makes the thinking part of the first step after it, so that it is never probed or scored by itself."""
    first = next((index for index, rest in enumerate(without_thinking(steps)) if rest.strip()), len(steps))
    return ["".join(steps[: first + 1]), *steps[first + 1 :]] if steps else []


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
