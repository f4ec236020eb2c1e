"""Rows from files and Hub data sets, each with its place for error messages."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prmflow.errors import InputError

SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
DECIMAL_COMMA = re.compile(r"-?\d[\d.\s]*,\d+")
GZIP_MARK = b"\x1f\x8b"
SPACE = re.compile(r"\s*")


class UnusableRowError(Exception):
    """One row is left out; the rest of its file can be used."""


@dataclass(frozen=True, slots=True)
class Row:
    fields: dict[str, Any]
    where: str
    in_test_split: bool = False


def problem_files(path: Path) -> list[Path]:
    """The file itself, or all that a folder holds apart from hidden files and notes."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the path of a problem file, or of a folder of them.")
    if path.is_file():
        return [path]
    return [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file()
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
        and file.suffix not in (".md", ".dvc")
        and not file.name.upper().startswith(("README", "LICENSE", "LICENCE"))
    ]


def is_test_file(path: Path) -> bool:
    """`test.jsonl`, `gsm8k_test.csv` or `test-00000-of-00001.parquet`."""
    return re.search(r"(^|[-_.])test(-\d+-of-\d+)?$", unzipped(path).stem.lower()) is not None


def unzipped(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def read_file(path: Path) -> Iterator[Row]:
    suffix = unzipped(_existing(path)).suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path} is not of a kind that prmflow reads. Save it as one of: {', '.join(SUFFIXES)}.")
    if suffix == ".parquet":
        rows = _parquet(path)
    elif suffix in (".csv", ".tsv"):
        rows = _table(path, "\t" if suffix == ".tsv" else ",")
    else:
        rows = read_json_objects(path)
    in_test_split = is_test_file(path)
    return (Row(row.fields, row.where, in_test_split) for row in rows)


def read_hub(spec: str) -> Iterator[Row]:
    import datasets

    name, _, revision = spec.partition("@")
    name, _, config = name.partition(":")
    try:
        splits = datasets.load_dataset(name, config or None, revision=revision or None)
    except Exception as error:  # It has no one type for a wrong name, a missing config and a failed download.
        raise InputError(f"The Hub data set {spec!r} could not be loaded. Check prepare.hub. {error}") from error
    for split, rows in splits.items():
        for number, fields in enumerate(rows, start=1):
            yield Row(fields, f"{spec}, {split} row {number}", split == "test")


def read_json_objects(path: Path) -> Iterator[Row]:
    """Reads JSON Lines, an array, or objects one after another, whatever the file is called."""
    text, decoder = _text(path), json.JSONDecoder()
    line, start, end = 1, 0, 0
    while (space := SPACE.match(text, end)) and space.end() < len(text):
        line, start = line + text.count("\n", start, space.end()), space.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {line}: not valid JSON ({error}). Mend or remove that record.") from None
        is_array = isinstance(value, list)
        for number, fields in enumerate(value if is_array else [value], start=1):
            where = f"{path}, item {number}" if is_array else f"{path}, line {line}"
            if not isinstance(fields, dict):
                raise InputError(f"{where}: expected an object with named fields, and found {fields!r:.60}.")
            yield Row(fields, where)


def _table(path: Path, default_delimiter: str) -> Iterator[Row]:
    text = _text(path).lstrip()
    delimiter = max(default_delimiter + ",;\t", key=text.partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    try:
        header = next(reader, [])
        for cells in reader:
            where = f"{path}, line {reader.line_num}"
            if any(cells[len(header) :]):
                raise InputError(f"{where}: more cells than the header has. Quote cells that hold {delimiter!r}.")
            if delimiter == ";" and (number := next(filter(DECIMAL_COMMA.fullmatch, cells), None)):
                raise InputError(f"{where}: {number} may be one number or two. Write decimals with a point.")
            if any(cell.strip() for cell in cells):
                yield Row(dict(zip(header, cells + [""] * len(header), strict=False)), where)
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Check the quotes on that line.") from None


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet file ({error}). Export it again.") from None
    return (Row(fields, f"{path}, row {number}") for number, fields in enumerate(rows, start=1))


def _text(path: Path) -> str:
    content = _existing(path).read_bytes()
    try:
        content = gzip.decompress(content) if content.startswith(GZIP_MARK) else content
        return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Fetch it again.") from None


def _existing(path: Path) -> Path:
    if not path.exists() or path.is_dir():
        raise InputError(f"{path} is not a file. Check the path.")
    return path
