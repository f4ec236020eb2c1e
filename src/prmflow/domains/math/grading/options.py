"""An answer that gives a value, and also names the option that has it: `12, which is option D`."""

import re

AFTER_VALUE = re.compile(
    r"(?:[\s$*.,;:(\N{EM DASH}\N{EN DASH}-]|\\[)\]]){0,12}"
    r"(?i:(?:(?:which|that|this|it|so|i\.e\.),? )?(?:(?:is|corresponds to|corresponding to|matches|matching) )?"
    r"(?:(?:answer )?(?:option|choice) |(?<=is )answer |(?<=is )(?=\**\()))"
    r"[*(]{0,3}([A-J])\b(?![*)]{0,3},? (?:is|was|or|and|would)\b)"
)
IN_ANSWER = re.compile(r"(?P<value>.*\S) \((?i:option |choice )?\(?(?P<letter>[A-J])\)?\)")


def with_option(answer: str, rest: str) -> str:
    """Adds the option's letter to `answer`, if `rest`, the text after it, names one."""
    named = AFTER_VALUE.match(rest)
    return f"{answer} (option {named[1]})" if named and not re.search(rf"\b{named[1]}\b", answer) else answer


def named_option(answer: str) -> str | None:
    named = IN_ANSWER.fullmatch(answer)
    return named["letter"] if named and not re.search(r"\b[A-J]\b|\b(?:or|not)\b", named["value"]) else None


def without_option(answer: str) -> str:
    return re.sub(r" \(option [A-J]\)$", "", answer)
