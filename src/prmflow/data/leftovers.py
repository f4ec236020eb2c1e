"""What reading leaves: rows that cannot be used, columns that nothing reads, and outcomes that are void."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from pydantic import ValidationError

from prmflow.core.progress import beat, counted, note
from prmflow.data.rows import Row, UnusableRowError

T = TypeVar("T")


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
