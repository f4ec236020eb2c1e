"""Records from a user's JSON, whether it is a file, a pipe, or printed into the cell of a table."""

import ast
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.splitter import parse
from prmflow.data.chat.messages import role_of
from prmflow.data.rows import (
    CHAT_NAMES,
    MAX_CHARACTERS,
    MAX_NESTING,
    QUESTION_NAMES,
    REPLY_NAMES,
    SYSTEM_NAMES,
    TOOL_NAMES,
    Row,
    list_in,
    normalize_name,
    plain_fields,
    too_deep,
    too_large,
)

GZIP_MAGIC = b"\x1f\x8b"
MAX_UNPACKED_RATIO, ANY_UNPACKED_BYTES = 100, 2**24

BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")
"""Includes the byte order marks and DOS end-of-file marks that concatenating files leaves behind."""
NEXT_RECORD = re.compile(r"\n[^\s}\]]|\Z")
"""A line that is not indented, as the lines inside a record would be."""

LIST_NAMES = (
    *("responses", "completions", "steps", "labels", "step_labels", "value", "rewards", *TOOL_NAMES),
    *("numbers", "tests", "test_list", "test_imports"),
)
OBJECT_NAMES = (
    *("question", "label", "prompt", "reward_model", "extra_info", "reasoning_steps", "metadata", "scores"),
    *CHAT_NAMES,
)
MESSAGE_NAMES = ("input", *REPLY_NAMES)
TEXT_LIST_NAMES = ("answers", "response", "completion")
PACKED_NAMES = {*LIST_NAMES, *OBJECT_NAMES, *MESSAGE_NAMES, *TEXT_LIST_NAMES, *SYSTEM_NAMES}
LONGEST_REPR = 1_000_000
ITEM = re.compile(r"""('(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|[\w.+-]++|[\]}])(\s++(?=[\w'"\[{.+-]))?""", re.DOTALL)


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


class VerbatimFloat(float):
    """Prints as the file has it, so that the answer 2.50 stays 2.50, and a long one keeps its digits."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


DECODER = json.JSONDecoder(parse_float=VerbatimFloat, strict=False)


def json_rows(file: IO[str], path: Path, past_faults: bool = False) -> Iterator[Row]:
    """JSON Lines are read a line at a time. An array or an indented object is read whole, with all that follows it.

    With `past_faults`, a broken line gives a row with its `fault`. A broken array cannot be read on from.
    """
    lines = ((number, line) for number, line in enumerate(file, start=1) if not BETWEEN.fullmatch(line))
    for place, (number, line) in enumerate(lines):
        is_array, ending = line.lstrip().startswith("[") and not (past_faults and place), line.rstrip()[-1]
        past_faults &= not is_array
        # A line that was cut short must not bring the rest of a long file into memory, if that is still to be read.
        goes_on = is_array or (ending in "{[," if past_faults else ending != "}")
        yield from _rows_in(line + file.read() if goes_on else line, path, number, past_faults)


def _rows_in(text: str, path: Path, line: int, past_faults: bool) -> Iterator[Row]:
    start = end = items = 0
    in_array = False
    while True:
        previous, start = start, next(BETWEEN.finditer(text, end)).end()
        line += text.count("\n", previous, start)
        where = f"{path}, line {line}"
        if start == len(text):
            break
        if text[start] == ("]" if in_array else "[") and not past_faults:
            in_array, end = not in_array, start + 1
            continue
        try:
            value, end = _decoded(text, start, where)
            items += in_array
            yield from [_row(value, f"{where}, item {items}")] if in_array else _unwrapped(value, where)
        except InputError as error:
            if not past_faults:
                raise
            yield Row({}, where, fault=str(error))
            end = next(NEXT_RECORD.finditer(text, max(start, end))).start()
    if in_array:
        raise InputError(f"{where}: the file ends inside its array. It may have been cut short.")


def _decoded(text: str, start: int, where: str) -> tuple[object, int]:
    """The value that begins at `start`, and its end."""
    try:
        value, end = DECODER.raw_decode(text, start)
    except RecursionError:
        raise too_deep(where) from None
    except ValueError as error:
        position = getattr(error, "pos", start)
        cause = getattr(error, "msg", str(error)[:60]).removesuffix(" starting at").removesuffix(" at")
        near = text[max(position - 20, start) : position + 20]
        raise InputError(f"{where}: not valid JSON ({cause}, near {near!r}). Fix or remove that record.") from None
    if end - start > MAX_CHARACTERS:
        raise too_large(where)
    if text.count("{", start, end) + text.count("[", start, end) > MAX_NESTING and depth_of(value) > MAX_NESTING:
        raise too_deep(where)
    return value, end


def _row(value: object, where: str) -> Row:
    if not isinstance(value, dict):
        raise InputError(f"{where}: expected an object with named fields, and found {value!r:.60}.")
    return Row(value, where)


def _unwrapped(value: object, where: str) -> Iterator[Row]:
    """`{"data": [...]}` holds its problems in one list, and pandas writes an object for each column."""
    row = _row(value, where)
    columns = row.fields
    if _is_problem(columns) and all(isinstance(each, dict) and "0" in each for each in columns.values()):
        for index in dict.fromkeys(index for each in columns.values() for index in each):
            yield Row({name: each.get(index) for name, each in columns.items()}, f"{where}, index {index}")
        return
    lists = [(name, each) for name, each in columns.items() if isinstance(each, list) and each and _is_problem(each[0])]
    others = {normalize_name(name) for name, each in columns.items() if isinstance(each, str | list)}
    if len(lists) != 1 or (others - {normalize_name(lists[0][0])}) & {*QUESTION_NAMES, *CHAT_NAMES}:
        yield row
        return
    [(key, items)] = lists
    names = (key, *(str(each) for name, each in columns.items() if normalize_name(name) == "split"))
    for number, each in enumerate(items, start=1):
        yield replace(_row(each, f"{where}, item {number}"), names=names)


def _is_problem(value: object) -> bool:
    """A message may have an `input` too, if it is a call."""
    names = map(normalize_name, value) if isinstance(value, dict) and not role_of(value) else ()
    return any(name in (*QUESTION_NAMES, *CHAT_NAMES) for name in names)


def unpacked_fields(row: Row) -> Record:
    """The row's fields under normalised names. Only some are parsed, since the answer `[1, 2]` is an interval."""
    fields = plain_fields(row)
    if isinstance(attributes := unpacked(fields.get("attributes")), dict):  # Of an OpenTelemetry span.
        fields = attributes | {name: cell for name, cell in fields.items() if name != "attributes"}
    for name in fields.keys() & PACKED_NAMES:
        if isinstance(fields[name], str) and _belongs_in(name, value := unpacked(fields[name])):
            fields[name] = value
    if any(isinstance(each, dict) and "message" in each for each in list_in(fields.get("choices"))):
        fields.setdefault("response", {"choices": fields.pop("choices")})  # An API's answer, merged into its request.
    return fields


def _belongs_in(name: str, value: object) -> bool:
    if name in MESSAGE_NAMES and _holds_messages(value):
        return True
    if name in SYSTEM_NAMES:
        return isinstance(value, list) and all(isinstance(each, dict) and each.get("type") == "text" for each in value)
    if name in LIST_NAMES:
        return isinstance(value, list) or (name.endswith("labels") and isinstance(value, dict))
    if name in TEXT_LIST_NAMES:
        return isinstance(value, list) and all(isinstance(each, str) for each in value)
    has_items = isinstance(value, list) and any(isinstance(each, dict | str) for each in value)
    return name in OBJECT_NAMES and (has_items or isinstance(value, dict))


def _holds_messages(value: object) -> bool:
    """Other JSON is what a model wrote."""
    if isinstance(value, dict):
        return value.get("role") == "assistant" or value.get("object") in ("chat.completion", "response")
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) and role_of(each) for each in value)


def unpacked(cell: object) -> Any:
    """Parses a cell that holds JSON, or a Python or NumPy repr. Anything else is returned unchanged."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    with suppress(ValueError, RecursionError):
        value = json.loads(cell, strict=False)
        return value if depth_of(value) <= MAX_NESTING else cell
    if len(cell) > LONGEST_REPR:
        return cell
    # NumPy prints no commas, and Python would join the texts.
    module = parse(ITEM.sub(lambda item: f"{item[1]}," if item[2] else item[1], cell.strip()))
    if module and len(module.body) == 1 and isinstance(statement := module.body[0], ast.Expr):
        with suppress(ValueError, TypeError, RecursionError):
            return json.loads(json.dumps(ast.literal_eval(statement.value)))
    return cell


def cells_in(fields: Record, within: str = "") -> Iterator[tuple[str, Any]]:
    """Each cell, and each field of an object in one, by its dotted name."""
    for name, cell in fields.items():
        path, value = within + normalize_name(str(name)), unpacked(cell)
        yield from cells_in(value, f"{path}.") if isinstance(value, dict) else [(path, value)]


def without_nulls(value: Any) -> Any:
    """Parquet gives every object in a column the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {name: without_nulls(inner) for name, inner in value.items() if inner is not None}
    return [without_nulls(inner) for inner in value] if isinstance(value, list) else value


def depth_of(value: object) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [inner for each in level for inner in (each.values() if isinstance(each, dict) else each)]
    return depth
