"""A row of a user's file: the usual names of its columns, its limits, and what a domain must offer to read it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

from prmflow.core.errors import InputError
from prmflow.core.files import Record

MAX_CHARACTERS = 2**24
"""The longest record that is read."""
MAX_NESTING = 200
MAX_CELL = 200

QUESTION_NAMES = (
    *("question", "problem", "question_text", "problem_text", "problem_statement", "word_problem", "s_question"),
    *("questions", "problems", "input", "prompt", "query", "instruction", "exercise", "q"),
)
GOLD_NAMES = (
    *("answer", "final_answer", "correct_answer", "expected_answer", "gold_answer", "reference_answer", "answer_key"),
    *("answers", "target", "gold", "ground_truth", "ground_truth_answer", "answer_index", "correct_option"),
    *("gt", "gts", "gt_answer", "gt_ans", "true_answer", "target_answer"),
)
ANSWER_NAMES = (*GOLD_NAMES, "l_solutions", "solution", "result", "output", "ans", "a")
RESPONSE_NAMES = ("response", "responses", "completion", "completions")
"""In any file, these hold what a model wrote."""
REPLY_NAMES = (
    *("response", "completion", "gen_ai.output.messages", "output", "generation", "model_output", "reply"),
    *("final_output", "final_response"),
)
"""In a log, the one reply."""
CHAT_NAMES = ("messages", "conversations", "conversation", "traj", "trajectory", "gen_ai.input.messages")
SYSTEM_NAMES = ("system", "system_prompt", "instructions", "gen_ai.system_instructions")
TOOL_NAMES = ("tools", "functions", "tool_definitions", "gen_ai.tool.definitions")
SPLIT_NAMES = ("split", "split_name", "data_split", "dataset_split")


class UnusableRowError(Exception):
    """One row is left out; the rest of its file can be used."""


@dataclass(frozen=True, slots=True)
class Row:
    """A record as its file has it, with its place there."""

    fields: Record
    where: str
    names: tuple[str, ...] = ()
    """Of the folders, the file and the sheet or Hub split that it is in. They may name its split."""
    fault: str = ""
    """Why the record could not be parsed, where the reader was asked to go on past such records."""


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """`Final Answer:`, `final-answer` and `finalAnswer` are all `final_answer`."""
    return re.sub(r"[\s-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name.strip().strip(":*\ufeff ")).lower())


def names_for(chosen: str | None, usual: tuple[str, ...]) -> tuple[str, ...]:
    """The column that a parameter names, or else the usual ones."""
    return (normalize_name(chosen),) if chosen else usual


def plain_fields(row: Row) -> Record:
    """The fields under normalised names. Of two that differ only in case or spacing, the first is kept."""
    fields: Record = {}
    for name, value in row.fields.items():
        key = normalize_name(name)
        if key in fields and key in (*QUESTION_NAMES, *ANSWER_NAMES) and fields[key] != value:
            raise duplicate_column(row.where, name)
        fields.setdefault(key, value)
    return fields


def first_cell(fields: Record, names: Iterable[str]) -> Any:
    """The first of these columns that is not empty, or None."""
    return next((cell for name in names if (cell := fields.get(name)) not in (None, "")), None)


def list_in(cell: object) -> list[Any]:
    """Empty if the cell holds anything but a list."""
    return cell if isinstance(cell, list) else []


def other_columns(fields: Record) -> Record:
    """The short cells of a row of labels, and those of its `metadata`. Results can be sliced by any of them."""
    if isinstance(metadata := fields.get("metadata"), dict):
        fields = {normalize_name(name): cell for name, cell in metadata.items()} | fields
    return {
        name: cell if isinstance(cell, int) else str(cell)
        for name, cell in fields.items()
        if name not in (*QUESTION_NAMES, *ANSWER_NAMES, *RESPONSE_NAMES, "label", "format")
        and not isinstance(cell, list | dict | None)
        and 0 < len(str(cell)) <= MAX_CELL
    }


def duplicate_column(where: str, name: str) -> InputError:
    return InputError(f"{where}: two columns are called {name.strip()!r}, and they differ. Rename or remove one.")


def too_large(where: str) -> InputError:
    return InputError(
        f"{where}: a record of over {MAX_CHARACTERS:,} characters, which is the limit. Close any open quote or "
        "bracket there, or save the file with one problem to a line."
    )


def too_deep(where: str) -> InputError:
    return InputError(f"{where}: a record nested over {MAX_NESTING} levels deep, which is the limit. Flatten it.")


class Grader(Protocol):
    def extract(self, text: str) -> str | None: ...

    def grade(self, gold: str, answer: str) -> bool | None: ...

    def gold_in(self, text: str, column: str) -> str | None: ...

    def is_gold(self, answer: str) -> bool: ...
