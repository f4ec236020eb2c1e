"""Errors that are shown as a message, with no traceback."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prmflow.core.progress import note

FAILURE_FILE_VARIABLE = "PRMFLOW_FAILURE_FILE"
"""A parent process that wants to report an error itself names a file here, and the status and message go there."""

NO_SPACE = re.compile(r"No space left on device|Disk quota exceeded|database or disk is full")
ALMOST_NO_BYTES = 2**20
URL_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+@")


class RunError(Exception):
    """Something outside prmflow failed: a server, a process, a disk."""


class InputError(RunError):
    """What the user gave cannot be used. The message names the cause and the remedy."""


class DiskFullError(RunError):
    def __init__(self, folder: Path) -> None:
        super().__init__(
            f"The disk is full, under {folder} or in the temporary folder. Free some space, as with `prmflow gc`, and "
            "run again. What was stored is unharmed."
        )


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Ends the process with the error's message, and status 2 for bad input or 1 for a failure."""
    try:
        with detect_full_disk(Path()):
            yield
    except (RunError, OSError) as error:
        status = 2 if isinstance(error, InputError) else 1
        try:
            Path(os.environ[FAILURE_FILE_VARIABLE]).write_text(f"{status} {error}", encoding="utf-8")
        except (KeyError, OSError):
            note(f"error: {error}")
        sys.exit(status)
    except KeyboardInterrupt:
        sys.exit(130)


def reported_error(failure_file: Path) -> RunError | None:
    """The error that a child process's `exit_on_error` wrote to `failure_file`, if any."""
    status, _, message = (failure_file.read_text(encoding="utf-8") if failure_file.exists() else "").partition(" ")
    return (InputError if status == "2" else RunError)(message) if message else None


@contextmanager
def detect_full_disk(folder: Path) -> Iterator[None]:
    """Turns any error caused by a full disk into `DiskFullError`, since libraries report it in different ways."""
    try:
        yield
    except (InputError, DiskFullError):
        raise
    except Exception as error:
        if NO_SPACE.search(str(error)) or is_full(folder):
            raise DiskFullError(folder.resolve()) from error
        raise


def is_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < ALMOST_NO_BYTES


def without_credentials(text: str) -> str:
    return URL_CREDENTIALS.sub("", text)
