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
    normalize_name,
    plain_fields,
    too_deep,
    too_large,
)

GZIP_MAGIC = b"\x1f\x8b"
MAX_UNPACKED_RATIO, ANY_UNPACKED_BYTES = 100, 2**24

CHUNK = 2**18
SPACE = re.compile(r"[\s\ufeff\x1a]*")
"""Includes the byte order marks and DOS end-of-file marks that concatenating files leaves behind."""
NEXT_RECORD = re.compile(r"\n[^\s}\]]")

LONGEST_LIST = 1_000_000
LIST_NAMES = (
    *("responses", "completions", "steps", "labels", "step_labels", "value", "rewards", *TOOL_NAMES),
    *("numbers", "tests", "test_list", "test_imports"),
)
OBJECT_NAMES: tuple[str, ...] = (
    "question",
    "label",
    "prompt",
    "reward_model",
    "extra_info",
    "reasoning_steps",
    "metadata",
    "scores",
)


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

    text: str

    def __str__(self) -> str:
        return self.text


def _verbatim(text: str) -> float:
    number = VerbatimFloat(text)
    number.text = text
    return number


DECODER = json.JSONDecoder(parse_float=_verbatim, strict=False)


def json_rows(file: IO[str], path: Path, past_faults: bool = False) -> Iterator[Row]:
    """With `past_faults`, a broken line gives a row with its `fault`. A broken array cannot be read on from."""
    stream, items = _Stream(file, path), 0
    only_lines = past_faults and stream.peek() != "["
    while character := stream.peek():
        if character != "[" or only_lines:
            where = stream.where()
            try:
                yield from _unwrapped(stream.value(), where)
            except InputError as error:
                if not past_faults:
                    raise
                yield Row({}, where, fault=str(error))
                stream.skip_to_next_record()
            stream.skip(",")
            continue
        stream.skip("[")
        while (character := stream.peek()) != "]":
            if not character:
                raise InputError(f"{stream.where()}: the file ends inside its array. It may have been cut short.")
            items += 1
            where = f"{stream.where()}, item {items}"
            yield _row(stream.value(), where)
            stream.skip(",")
        stream.skip("]")


def depth_of(value: object) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [inner for each in level for inner in (each.values() if isinstance(each, dict) else each)]
    return depth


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


class _Stream:
    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._position, self._line = "", 0, 1

    def where(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not white space, or an empty string at the end of the file."""
        while True:
            self._move(next(SPACE.finditer(self._text, self._position)).end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def skip(self, character: str) -> None:
        if self.peek() == character:
            self._move(self._position + 1)

    def skip_to_next_record(self) -> None:
        """Moves to the next line that is not indented, as the lines inside a record would be."""
        while not (found := NEXT_RECORD.search(self._text, self._position)):
            self._move(max(len(self._text) - 1, self._position))
            if not self._read_more():
                return self._move(len(self._text))
        return self._move(found.start())

    def value(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._position)
                break
            except RecursionError:
                raise too_deep(self.where()) from None
            except ValueError as error:
                # An error near the end of the buffer, or in an open string, may only mean that more must be read.
                position = getattr(error, "pos", self._position)
                is_incomplete = position > len(self._text) - 16 or "Unterminated" in str(error)
                if is_incomplete and len(self._text) - self._position > MAX_CHARACTERS:
                    raise too_large(self.where()) from None
                if not (is_incomplete and self._read_more()):
                    cause = getattr(error, "msg", str(error)[:60]).removesuffix(" starting at").removesuffix(" at")
                    near = f"near {self._text[max(position - 20, self._position) : position + 20]!r}"
                    raise InputError(
                        f"{self.where()}: not valid JSON ({cause}, {near}). Fix or remove that record."
                    ) from None
        if end - self._position > MAX_CHARACTERS:
            raise too_large(self.where())
        brackets = self._text.count("{", self._position, end) + self._text.count("[", self._position, end)
        if brackets > MAX_NESTING and depth_of(value) > MAX_NESTING:
            raise too_deep(self.where())
        self._move(end)
        return value

    def _move(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles the buffer, so that a large record is parsed a few times and not once for each chunk."""
        if more := self._file.read(max(CHUNK, len(self._text) - self._position)):
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)


OBJECT_NAMES += CHAT_NAMES
MESSAGE_NAMES = ("input", *REPLY_NAMES)
TEXT_LIST_NAMES = ("answers", "response", "completion")
ITEM = re.compile(r"""('(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|[\w.+-]++|[\]}])(\s++(?=[\w'"\[{.+-]))?""", re.DOTALL)
OPENS_A_LIST = re.compile(r"""\[\s*['"]""")


def unpacked(cell: object) -> Any:
    """Parses a cell that holds JSON, or a Python or NumPy repr. Anything else is returned unchanged."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    with suppress(ValueError, RecursionError):
        value = json.loads(cell, strict=False)
        return value if depth_of(value) <= MAX_NESTING else cell
    if len(cell) > LONGEST_LIST:
        return cell
    # NumPy prints no commas, and Python would join the texts.
    module = parse(ITEM.sub(lambda item: f"{item[1]}," if item[2] else item[1], cell.strip()))
    if module and len(module.body) == 1 and isinstance(statement := module.body[0], ast.Expr):
        with suppress(ValueError, TypeError, RecursionError):
            return json.loads(json.dumps(ast.literal_eval(statement.value)))
    return cell


def unpacked_fields(row: Row) -> dict[str, Any]:
    """The row's fields under normalised names. Only some are parsed, since the answer `[1, 2]` is an interval."""
    fields = plain_fields(row)
    if isinstance(attributes := unpacked(fields.get("attributes")), dict):  # Of an OpenTelemetry span.
        fields = attributes | {name: cell for name, cell in fields.items() if name != "attributes"}
    for name in fields.keys() & {*LIST_NAMES, *OBJECT_NAMES, *TEXT_LIST_NAMES, *MESSAGE_NAMES, *SYSTEM_NAMES}:
        if isinstance(fields[name], str) and _belongs_in(name, value := unpacked(fields[name])):
            fields[name] = value
    if isinstance(choices := fields.get("choices"), list) and any(
        isinstance(each, dict) and "message" in each for each in choices
    ):
        fields.setdefault("response", {"choices": fields.pop("choices")})  # An API's answer, merged into its request.
    return fields


def is_broken_list(cell: object) -> bool:
    return isinstance(cell, str) and OPENS_A_LIST.match(cell) is not None and unpacked(cell) is cell


def without_nulls(value: Any) -> Any:
    """Parquet gives every object in a column the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {name: without_nulls(inner) for name, inner in value.items() if inner is not None}
    return [without_nulls(inner) for inner in value] if isinstance(value, list) else value


def _belongs_in(name: str, value: object) -> bool:
    if name in MESSAGE_NAMES and _holds_messages(value):
        return True
    if name in SYSTEM_NAMES:
        return isinstance(value, list) and all(isinstance(each, dict) and each.get("type") == "text" for each in value)
    if name in LIST_NAMES:
        return isinstance(value, list) or (name.endswith("labels") and isinstance(value, dict))
    if name in TEXT_LIST_NAMES:
        return isinstance(value, list) and all(isinstance(each, str) for each in value)
    is_object = isinstance(value, dict) or (
        isinstance(value, list) and any(isinstance(each, dict | str) for each in value)
    )
    return is_object and name in OBJECT_NAMES


def _holds_messages(value: object) -> bool:
    """Other JSON is what a model wrote."""
    if isinstance(value, dict):
        return value.get("role") == "assistant" or value.get("object") in ("chat.completion", "response")
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) and role_of(each) for each in value)
