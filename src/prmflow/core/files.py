"""Stored files: written atomically, marked with a format version, and told apart by their hashes."""

import errno
import gc
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from prmflow.core.errors import InputError

Record = dict[str, Any]
Parsed = TypeVar("Parsed")

_json_line = partial(json.dumps, default=str)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or folder, renamed to `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        yield draft
        for written in (*draft.rglob("*"), draft):
            flush_to_disk(written)
        if draft.is_dir() and path.is_dir():
            shutil.rmtree(path)
        draft.replace(path)
        flush_to_disk(path.parent)
    finally:
        remove(draft)


def flush_to_disk(path: Path) -> None:
    """Without this, a power cut can leave a file with its name and none of its content."""
    if path.is_symlink():
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot flush a folder.
            raise
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def copy_folder(source: Path, target: Path, without: Sequence[str] = ()) -> None:
    """Atomically, and without the files' modes, since those of a cache are read-only."""
    with atomic_write(target) as draft:
        shutil.copytree(source, draft, ignore=shutil.ignore_patterns(*without), copy_function=shutil.copyfile)


def is_taken(path: Path) -> bool:
    """Whether anything but an empty folder is there."""
    return path.exists() and not (path.is_dir() and not any(path.iterdir()))


def size_of(path: Path) -> int:
    return sum(file.lstat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Mapping[str, Any], version: int = 1) -> None:
    write_text(path, json.dumps({"format": version, **content}, indent=2, allow_nan=False) + "\n")


def read_json(path: Path, version: int = 1) -> Record:
    """The content of a file from `write_json`, less its format version, which may be any up to `version`."""
    try:
        content: Record = dict(json.loads(path.read_text(encoding="utf-8")))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Fix it, or restore it from Git or DVC.") from None
    check_format(path, content.pop("format", None), version)
    return content


@contextmanager
def record_writer(
    path: Path, kind: str, version: int = 1, to_line: Callable[[Record], str] = _json_line
) -> Iterator[Callable[[Record], object]]:
    """Writes JSON Lines under a first line that gives their kind and format version."""
    with atomic_write(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.write(json.dumps({"kind": kind, "format": version}) + "\n")
        yield lambda record: file.write(to_line(record) + "\n")


def read_lines(path: Path, kind: str, parse: Callable[[str], Parsed], version: int = 1) -> Iterator[Parsed]:
    """The records of a file from `record_writer`, each as `parse` reads its line."""
    if not path.is_file():
        raise InputError(f"{path} is missing. Make it with `prmflow run`, or fetch it with `dvc pull`.")
    with path.open(encoding="utf-8") as file:
        try:
            header = parse_record(file.readline() or "{}")
            if header.get("kind") != kind:
                raise InputError(f"{path} is not a file of {kind}. Restore it with `dvc checkout`.")
            check_format(path, header.get("format"), version)
            yield from map(parse, file)
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"{path} is damaged or cut short ({error}). Make it again with `dvc repro --force --single-item` and "
                "its stage's name. Stored samples are reused."
            ) from None


def parse_record(line: str | bytes) -> Record:
    """Parses with the garbage collector off, which would keep scanning the 50,000 lists of a large tree."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        return dict(json.loads(line))
    finally:
        if was_on:
            gc.enable()


def count_records(path: Path) -> int:
    with path.open("rb") as file:
        return sum(1 for _ in file) - 1


def check_format(where: object, found: object, known: int | str) -> None:
    """Raises `InputError` unless `found` is a format version from 1 to `known`."""
    if str(found) not in map(str, range(1, int(known) + 1)):
        raise InputError(f"{where} has format {found!r}, and this prmflow reads up to format {known}. Upgrade prmflow.")


def digest(*parts: object) -> str:
    """A hash of JSON values that is the same on every machine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(*paths: Path) -> str:
    total = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                total.update(chunk)
    return total.hexdigest()
