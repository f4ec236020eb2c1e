"""Opens a user's file or pipe as text, whether or not it is gzipped."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from prmflow.core.errors import InputError

GZIP_MAGIC = b"\x1f\x8b"
SAMPLE_BYTES = 2**24
MOJIBAKE = re.compile(rb"[\x80-\xff]{4}|[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\xbf]{2}")
"""Nearly any bytes decode as Windows-1252. These show another script's code page, or UTF-8 with a few bad bytes."""


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    try:
        with _open_bytes(path) as file:
            encoding = encoding or _detect(file.read(SAMPLE_BYTES), path)
            file.seek(0)
            yield io.TextIOWrapper(file, "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding)
    except UnicodeError as error:
        raise _unreadable(str(path), f"it is not all {encoding} ({error})") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Fetch it again.") from None


@contextmanager
def _open_bytes(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        seekable = file if file.seekable() else io.BytesIO(file.read())  # A pipe can be read only once.
        is_gzipped = seekable.read(2) == GZIP_MAGIC
        seekable.seek(0)
        yield gzip.GzipFile(fileobj=seekable) if is_gzipped else seekable


def _detect(sample: bytes, path: Path) -> str:
    """No detector can tell code pages apart in a short file, so any but Windows-1252 must be named."""
    encoding = json.detect_encoding(sample)
    try:
        codecs.getincrementaldecoder(encoding)().decode(sample)
    except UnicodeDecodeError as error:
        if encoding != "utf-8" or MOJIBAKE.search(sample):
            line = sample.count(b"\n", 0, error.start) + 1
            raise _unreadable(f"{path}, line {line}", f"this is neither {encoding} nor Windows-1252") from None
        return "cp1252"
    return encoding


def _unreadable(where: str, cause: str) -> InputError:
    return InputError(f"{where}: {cause}. Save the file as UTF-8, or name its encoding in prepare.encoding.")
