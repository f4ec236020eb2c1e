"""Opens a user's file or pipe as text, whether or not it is gzipped."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from prmflow.core.errors import InputError

GZIP_MAGIC = b"\x1f\x8b"
MAX_UNPACKED_RATIO, ANY_UNPACKED_BYTES = 100, 2**24


@contextmanager
def open_text(path: Path, encoding: str | None, is_held_whole: bool = False) -> Iterator[IO[str]]:
    """Without an `encoding`, the file is Unicode. Say if it `is_held_whole` in memory, which limits its size."""
    try:
        with path.open("rb") as packed:
            file: Any = gzip.GzipFile(fileobj=packed) if packed.peek().startswith(GZIP_MAGIC) else packed
            if is_held_whole and file is not packed:
                _check_unpacked_size(file, path)
            yield io.TextIOWrapper(file, encoding or json.detect_encoding(file.peek(4)))
    except UnicodeError as error:
        raise InputError(
            f"{path} is not all {encoding or 'Unicode'} ({error}). Save it as UTF-8, or name its encoding in "
            "prepare.encoding, as in `--set prepare.encoding=cp1252`."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Fetch it again.") from None


def _check_unpacked_size(file: gzip.GzipFile, path: Path) -> None:
    limit = max(ANY_UNPACKED_BYTES, MAX_UNPACKED_RATIO * path.stat().st_size)
    if file.seek(limit + 1) > limit:
        raise InputError(
            f"{path} unpacks to over {MAX_UNPACKED_RATIO} times its size, which is the limit for a table. If that "
            "is as it should be, unpack it first."
        )
    file.seek(0)
