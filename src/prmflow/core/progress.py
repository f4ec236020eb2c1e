"""Progress and notes, on standard error."""

import math
import os
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    import rich.progress

SECONDS_BETWEEN_UPDATES = 0.5
SECONDS_BETWEEN_LOG_LINES = 20
PLURAL_S = re.compile(r"(?<![aisu])s\b")
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
CLEAR_LINE = "\r\x1b[K"

HEARTBEAT_VARIABLE = "PRMFLOW_HEARTBEAT_FILE"
"""A parent process that watches for a stall names a file here, which is touched whenever work gets done."""

_generated = Counter[str]()
"""The tokens that this process has sampled. They show progress long before a batch's first result."""


def note(message: str) -> None:
    clear_line()
    print(printable(message), file=sys.stderr, flush=True)


note_once = cache(note)


def clear_line() -> None:
    """Erases the progress bar, so that other output can take its line. The next update draws it again."""
    if sys.stderr.isatty():
        print(CLEAR_LINE, end="", file=sys.stderr, flush=True)


def on_one_line(text: str) -> str:
    """With a space for each line break and control character, for users' text that is shown in a table."""
    return "".join(each if each.isprintable() else " " for each in text)


def printable(text: str) -> str:
    """Spells out control characters, which users' files may hold and a terminal would obey."""
    return CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def counted(count: int, things: str) -> str:
    """The first plural in `things` becomes a singular for a count of 1."""
    return f"{count} {PLURAL_S.sub('', things, count=1) if count == 1 else things}"


def listed(counts: Mapping[str, int]) -> str:
    return ", ".join(counted(count, name.replace("_", " ")) for name, count in counts.items() if count)


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def beat() -> None:
    with suppress(KeyError, OSError):
        os.utime(os.environ[HEARTBEAT_VARIABLE])


def count_tokens(tokens: int) -> None:
    _generated["tokens"] += tokens


class Progress:
    """Work done and time left: a bar on a terminal, and a plain line now and then in a log.

    A timer updates it, and not the work, which arrives in bursts when a whole batch ends. A total of 0 is unknown.
    """

    def __init__(self, title: str, total: int, unit: str, quiet: bool = False) -> None:
        self.title, self.total, self.unit, self._quiet = title, total, unit, quiet
        self._done, self._detail, self._tokens_before = 0, "", _generated["tokens"]
        self._finished = threading.Event()
        self._timer = threading.Thread(target=self._display, daemon=True)

    def __enter__(self) -> Self:
        beat()
        if self._quiet:
            return self
        if self.total:
            note(f"{self.title}: {counted(self.total, self.unit)}")
        self._started, self._bar = time.monotonic(), _rich_progress()
        self._timer.start()
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if self._quiet:
            return
        self._finished.set()
        self._timer.join()
        if error_type is None and self._done:
            note(f"{self.title}: {counted(self._done, self.unit)} in {clock(time.monotonic() - self._started)}")

    def advance(self, amount: int = 1, detail: str = "") -> None:
        beat()
        self._done += amount
        self._detail = detail

    def _display(self) -> None:
        bar, logged_at = self._bar, self._started
        bar.add_task(self.title, total=self.total, count="", detail="")
        [task] = bar.tasks
        with bar:
            if not bar.disable:
                bar.console.show_cursor()  # rich hides it, and it would stay hidden if this process were killed.
            while not self._finished.wait(SECONDS_BETWEEN_UPDATES):
                tokens = _generated["tokens"] - self._tokens_before
                details = [f"{tokens:,} tokens written" if tokens else "", self._detail]
                count = f"{self._done}/{self.total} {self.unit}" if self.total else counted(self._done, self.unit)
                task.total = self.total or None  # `update` would start its estimate over whenever the total changes.
                bar.update(
                    task.id, completed=self._done, count=count, detail=", ".join(filter(None, details)), refresh=True
                )
                if bar.disable and time.monotonic() - logged_at >= SECONDS_BETWEEN_LOG_LINES:
                    logged_at = time.monotonic()
                    done = f"{self.title}: {count} after {clock(task.elapsed or 0)}"
                    left = f"about {clock(task.time_remaining)} left" if task.time_remaining else ""
                    note(", ".join(filter(None, [done, *details, left])))


def _rich_progress() -> "rich.progress.Progress":
    """Imported late, to keep `--help` quick and because a registered model may run where rich is not installed."""
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    console = Console(stderr=True)
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=10),
        progress.TextColumn("{task.fields[count]}", markup=False),
        progress.TimeElapsedColumn(),
        "ETA",
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[detail]}", markup=False, table_column=Column(ratio=1, no_wrap=True)),
        console=console,
        disable=not (sys.stderr.isatty() and console.is_interactive),
        expand=True,
        transient=True,
        auto_refresh=False,
        speed_estimate_period=math.inf,  # A batch may take longer than any fixed window.
        redirect_stdout=False,  # rich would send the results to standard error.
        redirect_stderr=False,
    )
