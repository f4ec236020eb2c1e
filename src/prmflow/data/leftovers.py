"""What reading leaves: rows that cannot be used, columns that nothing reads, and outcomes that are void."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import ValidationError

from prmflow.core.files import Record
from prmflow.core.progress import beat, counted, note
from prmflow.data.chat.messages import role_of
from prmflow.data.records import unpacked
from prmflow.data.rows import Row, UnusableRowError, normalize_name
from prmflow.data.step_labels import SHEPHERD_TAG

T = TypeVar("T")
OF_STEPS = re.compile(
    r"(?<![a-z])(?:error_?(?:step|ind|loc|pos)|first_error|mistake|wrong|steps?_.*(?:label|rating|score|reward|correct))"
)
OF_VERDICTS = re.compile(r"label|rating|reward|verdict|annotation|value|correct")
OF_OUTCOMES = re.compile(
    r"(?<![a-z])(?:good|bad|ok|right|wrong|correct(?:ness)?|pass(?:ed)?|fail(?:ed)?|success(?:ful)?|(?:re)?solved|acc(?:uracy|epted)?"
    r"|approved|helpful|liked?|thumbs?|feedback|verdict|judge?(?:ment)?|scores?|rewards?|ratings?|stars|match|outcome)(?![a-z])"
)


@dataclass
class Leftovers:
    rows: list[dict[str, str]] = field(default_factory=list)
    """Each row that was left out, with `where` it is and the `reason`."""
    columns: dict[str, None] = field(default_factory=dict)
    """Those that hold something and were not read, in their files' order."""
    errored: list[str] = field(default_factory=list)
    """Where the logs are that ended in an error of the infrastructure, and so have no outcome."""

    def add_columns(self, fields: Record, read: Iterable[str]) -> None:
        filled = (name for name, cell in fields.items() if cell not in (None, "", [], {}))
        self.columns |= dict.fromkeys(name for name in filled if name not in read)

    def report(self) -> None:
        if self.columns:
            note(f"Columns that were not used: {', '.join(self.columns):.300}.")
        if self.errored:
            note(
                f"No outcome for {counted(len(self.errored), 'logs')} that ended in an error, as at {self.errored[0]}."
            )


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


def seems_labelled(fields: Record) -> bool:
    """Whether a row that is in no known format may hold step labels all the same."""
    has_steps = any(
        (isinstance(cell, str) and f" {SHEPHERD_TAG}\n" in f"{cell}\n")
        or (cell and re.search("steps|step_|_step", name))
        for name, cell in fields.items()
    )
    verdicts = [cell for name, cell in fields.items() if OF_VERDICTS.search(name) and not isinstance(cell, dict)]
    has_list = any(str(cell).startswith("[") for cell in verdicts)
    is_marked = bool(verdicts) or any(map(OF_STEPS.search, fields))
    return (has_steps and is_marked) or (has_list and any(re.search("label|rating", name) for name in fields))


def how_to_label(names: Iterable[str]) -> str:
    """Whether `error_steps: [2]` counts from 0 or from 1, and what it says of the steps after, only its maker knows."""
    name = next(filter(OF_STEPS.search, names), None)
    return f"Turn `{name}` into a column `labels`, with true, false or null for each step." if name else ""


def how_to_name_chat(fields: Record) -> str:
    path = next(
        (path for path, cell in cells_in(fields) if isinstance(cell, list) and cell and all(map(role_of, cell))), None
    )
    return f"If `{path}` is the chat, name it with `--set prepare.messages_column={path}`." if path else ""


def cells_in(fields: Record, within: str = "") -> Iterator[tuple[str, Any]]:
    """Each cell, and each field of an object in one, by its dotted name."""
    for name, cell in fields.items():
        path, value = within + normalize_name(str(name)), unpacked(cell)
        yield from cells_in(value, f"{path}.") if isinstance(value, dict) else [(path, value)]
