"""Multiple choice: the options go into the question, and the answer becomes a letter."""

import re
from collections.abc import Iterable
from itertools import takewhile
from string import ascii_uppercase
from typing import Any

from prmflow.core.errors import InputError
from prmflow.core.progress import note
from prmflow.data.records import unpacked
from prmflow.data.rows import UnusableRowError

LETTERED = re.compile(r"(?:^|(?<=\s))\(?([A-Z])[).:]\s*")
COLUMN_SERIES = [
    [prefix + mark for mark in marks]
    for prefix in ("option", "option_", "choice", "choice_")
    for marks in (ascii_uppercase.lower(), "123456789")
] + [list(ascii_uppercase.lower())]
CONVENTIONS = ("index_from_0", "index_from_1", "text")


def take_choices(fields: dict[str, Any]) -> list[str]:
    """Pops the choices from one column, or from the columns A, B and so on. Empty if there are none."""
    if given := fields.pop("choices", None) or fields.pop("options", None):
        return _choice_texts(given)
    for series in (each for each in COLUMN_SERIES if each[0] in fields):
        names = list(takewhile(fields.__contains__, series))
        if len(names) > (2 if names[0] == "a" else 1):
            texts = ["" if (cell := fields.pop(name)) is None else str(cell).strip() for name in names]
            return _choice_texts(list(takewhile(bool, texts))) if any(texts) else []
    return []


def _choice_texts(value: object) -> list[str]:
    """From a list, a mapping of letters, either one printed into a cell, or one text such as `A) 3 B) 4`."""
    value = unpacked(value)
    if isinstance(value, dict):
        value = value["text"] if "text" in value else [value[key] for key in sorted(value, key=str)]
    if isinstance(value, str):
        value = _split(value)
    if not isinstance(value, list) or not 2 <= len(value) <= len(ascii_uppercase):
        raise UnusableRowError("choices that are neither a list nor a text like 'A) 3 B) 4'")
    texts = [str(each).strip() for each in value]
    marks = [LETTERED.match(text) for text in texts]
    if all(mark and mark[1] == letter for mark, letter in zip(marks, ascii_uppercase, strict=False)):
        return [LETTERED.sub("", text, count=1) for text in texts]
    return texts


def with_choices(question: str, choices: list[str]) -> str:
    lines = (f"{letter}) {text}" for letter, text in zip(ascii_uppercase, choices, strict=False))
    return "\n".join([question, *lines, "Answer with a letter."])


def answer_letter(answer: str, choices: list[str], convention: str) -> str:
    """`answer` is a letter, one of the choices, or a number under the file's convention."""
    letters, marked = list(ascii_uppercase[: len(choices)]), LETTERED.match(answer)
    if answer.strip("().").upper() in letters:
        return answer.strip("().").upper()
    index = _choice_index(answer, choices, convention if is_index(answer) else "text")
    if index is None and marked and _choice_index(answer[marked.end() :], choices, "text") == ord(marked[1]) - ord("A"):
        return marked[1]
    if index is None:
        raise UnusableRowError("an answer that is none of its choices")
    return letters[index]


def is_index(answer: object) -> bool:
    return re.fullmatch(r"[0-9]{1,2}(?:\.0)?", str(answer).strip()) is not None


def convention_of(cases: Iterable[tuple[str, object, list[str]]]) -> str:
    """The one convention for numeric answers that fits most rows. A case is (location, answer, choices)."""
    cases = [(where, answer, choices) for where, answer, choices in cases if is_index(answer)]
    indices = {
        name: [_choice_index(str(answer).strip(), choices, name) for _, answer, choices in cases]
        for name in CONVENTIONS
    }
    fewest_misses = min(own.count(None) for own in indices.values())
    best, *ties = (name for name in CONVENTIONS if indices[name].count(None) == fewest_misses)
    if best == "index_from_0" and all(isinstance(answer, int) for _, answer, _ in cases):
        if cases and "text" in ties:
            note(f"{cases[0][0]}: answers are read as indexes from 0, and not as choices. See prepare.choice_answer.")
        return best  # As in MMLU and on the Hub.
    for other in ties:
        for (where, answer, _), ours, theirs in zip(cases, indices[best], indices[other], strict=True):
            if ours != theirs:
                raise InputError(
                    f"{where}: the answer {answer} names different choices as {best} and as {other}. Set "
                    "prepare.choice_answer to one of them, or give letters."
                )
    return best


def _choice_index(answer: str, choices: list[str], convention: str) -> int | None:
    if convention == "text":
        return choices.index(answer) if answer in choices else None
    first = 1 if convention == "index_from_1" else 0
    index = int(float(answer)) - first
    return index if 0 <= index < len(choices) else None


def _split(text: str) -> list[str]:
    """Only the next letter in order can begin a choice, so "vitamin C. " inside the first does not."""
    starts: list[int] = []
    for mark in LETTERED.finditer(text):
        if ord(mark[1]) - ord("A") == len(starts):
            starts.append(mark.start())
    return [text[start:end] for start, end in zip(starts, [*starts[1:], None], strict=False)]
