"""The labels that a log gives its steps or its messages."""

import math
from collections.abc import Sequence
from typing import Any

from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.tree import Label
from prmflow.data.chat.conversation import Conversation
from prmflow.data.rows import Row, UnusableRowError

LABEL_NAMES = ("step_labels", "labels")
RATINGS = {"right": 1, "correct": 1, "true": 1, "wrong": 0, "incorrect": 0, "false": 0}
NEUTRAL = "neutral"
ZERO, MINUS_ONE = ("0", "0.0"), ("-1", "-1.0")
STRAYS = 10


def zero_is_neutral(rows: Sequence[Row], fields: Sequence[Record]) -> bool:
    """Whether a file rates steps as -1, 0 and 1. Raises if its -1s are so few that they may be slips."""
    labels = [(row, str(label)) for row, own in zip(rows, fields, strict=True) for label in _values(label_cell(own))]
    negative, zeros = [row for row, label in labels if label in MINUS_ONE], sum(label in ZERO for _, label in labels)
    if 0 < len(negative) < min(zeros / 2, max(STRAYS, zeros / STRAYS)):
        raise InputError(
            f"{negative[0].where}: {len(negative)} of this file's step labels are -1 and {zeros} are 0, so it is not "
            "clear whether 0 means wrong or neutral. Change each -1 to 0, or each 0 to `neutral`."
        )
    return bool(negative)


def labels_of(solution: Conversation, fields: Record, source: str, zero_is_neutral: bool) -> list[Label]:
    labels = []
    for step, given in _by_step(solution, label_cell(fields)).items():
        if given is None or given != given or given == "":
            continue
        word, node = str(given).strip().lower(), solution.steps[: step + 1]
        is_neutral = word == NEUTRAL or (zero_is_neutral and word in ZERO)
        labels.append(Label(node, 1.0 if is_neutral else _value(word), 0, source, is_neutral))
    return labels


def label_cell(fields: Record) -> object:
    return next((fields[name] for name in LABEL_NAMES if fields.get(name) is not None), None)


def are_ratings(cell: object) -> bool:
    """A problem's `labels` may also be its topics."""
    words = [str(label).lower() for label in _values(cell) if label is not None]
    return bool(words) and all(word in (*RATINGS, NEUTRAL, "-1", "0", "1") for word in words)


def _by_step(solution: Conversation, cell: object) -> dict[int, Any]:
    """A message's label goes on its last step, where the model has read all of the message."""
    last_steps = solution.last_steps
    if isinstance(cell, dict):
        places = last_steps or dict(enumerate(range(len(solution.steps))))
        given = {str(key): label for key, label in cell.items() if label is not None}
        if unknown := given.keys() - set(map(str, places)):
            raise UnusableRowError(f"a label at index {min(unknown):.20}, where the assistant wrote nothing")
        return {step: given[str(index)] for index, step in places.items() if str(index) in given}
    if cell is not None and not isinstance(cell, list):
        raise UnusableRowError(f"step labels that are neither a list nor an object ({cell!r:.40})")
    if not cell or len(cell) == len(solution.steps):
        return dict(enumerate(cell or []))
    if len(last_steps) > 1 and len(cell) == len(last_steps):
        return dict(zip(last_steps.values(), cell, strict=True))
    raise UnusableRowError(f"{len(cell)} labels for {len(solution.steps)} steps")


def _value(word: str) -> float:
    try:
        value = float(RATINGS.get(word, word))
    except ValueError:
        value = math.nan
    if not (0 <= value <= 1 or value == -1):
        raise UnusableRowError(f"a step label {word!r:.20}, which is not right, neutral, wrong or a number from 0 to 1")
    return max(value, 0.0)


def _values(cell: object) -> list[Any]:
    return list(cell.values()) if isinstance(cell, dict) else cell if isinstance(cell, list) else []
