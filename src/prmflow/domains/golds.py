"""Gold answers, in the shapes that trainers' data sets keep them in."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from numbers import Number
from typing import Any

from prmflow.core.errors import InputError
from prmflow.data.rows import GOLD_NAMES, normalize_name

NAMES = {*GOLD_NAMES, "targets", "golden_answers", "value", "text", "aliases"}
NOTES = {"style", "answer_start"}
"""What verl and SQuAD keep beside the answer. Another field may change what is right, as a puzzle's `numbers` do."""
SERIALISED = re.compile(r"""\s*(?:\[\s*["']|\{\s*["'][^"']*["']\s*:)""")
"""Only with quotes, since `[1, 2]` is an interval and `{1, 2}` a set."""


def gold_answers(cell: object) -> list[str]:
    """The texts of which any is right. An empty cell has none, and one that cannot be read is an error."""
    try:
        return _answers(cell)
    except TypeError:
        raise InputError(
            f"The gold answer {cell!r:.80} cannot be read. Give a text, a number, a list of those of which any is "
            "right, or an object with only such a `target` or `answer`."
        ) from None


def _answers(cell: Any) -> list[str]:
    cell = cell.tolist() if hasattr(cell, "tolist") else cell  # Parquet gives arrays.
    if isinstance(cell, Mapping):
        filled = {normalize_name(str(name)): own for name, own in cell.items() if own is not None}
        if not filled.keys() <= NAMES | NOTES:
            raise TypeError
        return [answer for name, own in filled.items() if name in NAMES for answer in _answers(own)]
    if isinstance(cell, list | tuple | set):
        return [answer for own in cell for answer in _single(own)]
    if isinstance(cell, str) and SERIALISED.match(cell):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                parsed = parse(cell.strip())
                # The text itself may be the answer, as to what a program prints.
                return (answers := _answers(parsed)) and [*answers, cell]
    return _single(cell)


def _single(cell: Any) -> list[str]:
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if not isinstance(cell, str | Number | None):
        raise TypeError
    return [] if cell is None or cell != cell or not str(cell).strip() else [str(cell)]
