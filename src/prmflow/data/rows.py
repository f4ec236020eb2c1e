"""A row of a user's file, the limits on it, and the account of the rows and columns that reading leaves unused."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Protocol, TypeVar

from pydantic import ValidationError

from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.progress import beat, counted, note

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

T = TypeVar("T")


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


@dataclass
class Leftovers:
    rows: list[dict[str, str]] = field(default_factory=list)
    """Each row that was left out, with `where` it is and the `reason`."""
    columns: dict[str, None] = field(default_factory=dict)
    """Those that hold something and were not read, in their files' order."""
    errored: list[str] = field(default_factory=list)
    """Where the logs are that ended in an error of the infrastructure, and so have no outcome."""

    def report(self) -> None:
        if self.columns:
            note(f"Columns that were not used: {', '.join(self.columns):.300}.")
        if errored := self.errored:
            note(f"No outcome for {counted(len(errored), 'logs')} that ended in an error, as at {errored[0]}.")


def usable(rows: Iterable[Row], read: Callable[[Row], T], skipped: list[dict[str, str]]) -> Iterator[tuple[T, Row]]:
    """What each row reads as. One that cannot be used is added to `skipped` with the reason."""
    for row in rows:
        beat()
        try:
            found = read(row)
        except UnusableRowError as reason:
            skipped.append({"where": row.where, "reason": str(reason)})
        except ValidationError as error:
            first = error.errors()[0]
            name = ".".join(map(str, first["loc"]))
            fault = f"no {name}" if first["type"] == "missing" else f"a bad {name} ({first['msg']})"
            skipped.append({"where": row.where, "reason": fault})
        else:
            yield found, row
