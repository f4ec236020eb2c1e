"""Progress and notes, on standard error."""

import os
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Self

SECONDS_BETWEEN_LOG_LINES = 20
# The first results of a batch say little about the pace.
ENOUGH_TO_ESTIMATE = 50
PLURAL_S = re.compile(r"(?<![aisu])s\b")
CLEAR_LINE = "\r\x1b[K"

HEARTBEAT_VARIABLE = "PRMFLOW_HEARTBEAT_FILE"
"""A parent process that watches for a stall names a file here, which is touched whenever work gets done."""

_written = Counter[str]()
"""What this process's engines have generated. A batch's results come long after its first tokens."""


def count_tokens(tokens: int) -> None:
    _written["tokens"] += tokens


def counted(count: int, things: str) -> str:
    """The first plural in `things` becomes a singular for a count of 1."""
    return f"{count} {PLURAL_S.sub('', things, count=1) if count == 1 else things}"


def beat() -> None:
    with suppress(KeyError, OSError):
        os.utime(os.environ[HEARTBEAT_VARIABLE])


def clear_line() -> None:
    """On a terminal, makes way for other output."""
    if sys.stderr.isatty():
        print(CLEAR_LINE, end="", file=sys.stderr, flush=True)


def note(message: str) -> None:
    clear_line()
    print(message, file=sys.stderr, flush=True)


def listed(counts: Mapping[str, int]) -> str:
    return ", ".join(counted(count, name.replace("_", " ")) for name, count in counts.items() if count)


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Progress:
    """Work done and time left: one line that updates on a terminal, and a line now and then in a log.

    A clock drives it, and not the work, which arrives in bursts when a whole batch ends.
    """

    def __init__(self, title: str, total: int, unit: str, quiet: bool = False) -> None:
        self.title, self.total, self.unit, self._quiet = title, total, unit, quiet
        self._done, self._detail, self._tokens_before = 0, "", _written["tokens"]
        self._started = time.monotonic()
        self._first: tuple[float, int] | None = None
        """When the first results came, and how many. The pace is taken from there, which leaves out loading."""
        self._latest = self._started
        self._over = threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)

    def __enter__(self) -> Self:
        beat()
        if self._quiet:
            return self
        if self.total:
            note(f"{self.title}: {counted(self.total, self.unit)}")
        self._ticker.start()
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if self._quiet:
            return
        self._over.set()
        self._ticker.join()
        clear_line()
        if error_type is None and self._done:
            note(f"{self.title}: {counted(self._done, self.unit)} in {clock(time.monotonic() - self._started)}")

    def advance(self, amount: int = 1, detail: str = "") -> None:
        beat()
        self._done += amount
        self._detail, self._latest = detail, time.monotonic()
        if self._first is None and amount:
            self._first = (time.monotonic(), self._done)

    def __str__(self) -> str:
        now, tokens = time.monotonic(), _written["tokens"] - self._tokens_before
        parts = [
            f"{self.title}: {self._done}/{self.total} {self.unit} after {clock(now - self._started)}",
            f"{tokens:,} tokens written" if tokens else "",
            self._detail,
        ]
        since, before = self._first or (now, self._done)
        if self._done - before > min(self.total / 10, ENOUGH_TO_ESTIMATE):
            pace = (self._latest - since) / (self._done - before)
            left = pace * max(self.total - self._done, 0)
            if left >= now - self._latest:  # Else the pace was that of one burst, or of work that was stored.
                parts.append(f"about {clock(left)} left")
        return ", ".join(filter(None, parts))

    def _tick(self) -> None:
        live = sys.stderr.isatty()
        while not self._over.wait(0.5 if live else SECONDS_BETWEEN_LOG_LINES):
            print(f"{CLEAR_LINE}{self}" if live else f"{self}\n", end="", file=sys.stderr, flush=True)
