"""Opens a user's file or pipe as text, whether or not it is gzipped."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from prmflow.core.errors import InputError

GZIP_MAGIC = b"\x1f\x8b"
SAMPLE_BYTES = 2**24
UTF = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
"""No detector can tell code pages apart in a short file, so any but Windows-1252 must be named in prepare.encoding."""
MOJIBAKE = re.compile(
    rb"[\x80-\xff]{4}"  # A word in another script's code page.
    rb"|[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\xbf]{2}"  # UTF-8 with a few bad bytes.
    rb"|\A(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff|.?\x00)"  # A damaged file that begins as UTF-8, UTF-16 or UTF-32.
)
"""Nearly any bytes decode as Windows-1252, and a file with these would be read as nonsense."""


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
    import chardet

    found = chardet.detect(sample, max_bytes=SAMPLE_BYTES, include_encodings=UTF, no_match_encoding=None)["encoding"]
    if found is None and MOJIBAKE.search(sample):
        line = sample.decode(errors="replace").partition("\N{REPLACEMENT CHARACTER}")[0].count("\n") + 1
        raise _unreadable(f"{path}, line {line}", "this is not valid UTF-8, UTF-16, UTF-32 or Windows-1252")
    return found or "cp1252"


def _unreadable(where: str, cause: str) -> InputError:
    return InputError(f"{where}: {cause}. Save the file as UTF-8, or name its encoding in prepare.encoding.")
