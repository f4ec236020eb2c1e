"""Reading CSV, TSV and xlsx, with the header below any titles and notes, and commas that may be decimal marks."""

import csv
import datetime
import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import islice, product
from pathlib import Path
from typing import IO, Any

from prmflow.config.data_stages import PrepareParams
from prmflow.core.errors import InputError
from prmflow.core.progress import note
from prmflow.data.rows import (
    ANSWER_NAMES,
    CHAT_NAMES,
    MAX_CHARACTERS,
    QUESTION_NAMES,
    Row,
    duplicate_column,
    first_cell,
    names_for,
    normalize_name,
    too_large,
)

SIGN, UNIT = r"[-+\N{MINUS SIGN}]?", r"(?:\s?[%€$])?"
GROUPED = r"[1-9]\d{0,2}(?:[.\s']\d{3})+"
WITH_COMMA = re.compile(rf"{SIGN}(?:{GROUPED}|\d+),\d+(?:[eE][-+]?\d+)?{UNIT}")
INTEGER = re.compile(rf"{SIGN}(?:{GROUPED}|[1-9]\d*|0){UNIT}")
THOUSANDS = re.compile(rf"{SIGN}[1-9]\d{{0,2}},\d{{3}}{UNIT}")
# These can be neither a pair nor a number with a thousands separator.
UNMISTAKABLE = re.compile(rf"{SIGN}(?:{GROUPED},\d+|\d+,0\d?|0,\d{{3,}}|\d{{1,3}},\d{{5,}}){UNIT}(?<!\d,0)")
WITH_POINT = re.compile(rf"{SIGN}(?:\d+(?:,\d{{3}})*\.\d+|\d+(?:,\d+){{2,}}){UNIT}")

MAX_HEADER_LINE = 50
QUESTION_SCORE = 2
OTHER_QUESTION_NAMES = ("text", "task", "description", *CHAT_NAMES)

Line = tuple[str, Sequence[Any]]
"""A line's location, for error messages, and its cells."""


def delimited_rows(file: IO[str], path: Path, params: PrepareParams) -> list[Row]:
    csv.field_size_limit(MAX_CHARACTERS)
    lines: list[str] = []
    while line := file.readline(MAX_CHARACTERS + 1):
        if len(line) > MAX_CHARACTERS:
            raise too_large(f"{path}, line {len(lines) + 1}")
        lines.append(line)
    first, delimiter = _header_line(lines, params)
    try:
        table = _split(lines, first, delimiter, csv.QUOTE_MINIMAL, path)
    except InputError:
        if delimiter != "\t":
            raise
        table = _split(lines, first, delimiter, csv.QUOTE_NONE, path)  # Many programs write TSV with no quoting.
    return _with_decimal_points(_rows(table, f"Quote cells that hold {delimiter!r}."), delimiter, params)


def workbook_rows(path: Path, params: PrepareParams) -> Iterator[Row]:
    """Each visible sheet that has a question column."""
    sheets = {name: table for name, table in _sheets(path).items() if any(any(cells) for _, cells in table)}
    scores = {
        name: [_header_score(cells, params) for _, cells in table[:MAX_HEADER_LINE]] for name, table in sheets.items()
    }
    enough = min(max(map(max, scores.values()), default=0), QUESTION_SCORE)
    for name, own in scores.items():
        if max(own) < enough:
            note(f"{path}: the sheet {name!r} has no question column, and is not read.")
            continue
        for row in _with_decimal_points(_rows(sheets[name][own.index(max(own)) :], None), ",", params):
            yield Row(row.fields, row.where, (name,))


def _header_line(lines: list[str], params: PrepareParams) -> tuple[int, str]:
    """The line that looks most like a header, and its delimiter. Each is parsed alone: a title may open a quote."""

    def rank(option: tuple[int, str]) -> tuple[int, int, int]:
        number, delimiter = option
        cells = next(csv.reader([lines[number]], delimiter=delimiter, skipinitialspace=True), [])
        return _header_score(cells, params), -number, len(cells)

    return max(product(range(min(len(lines), MAX_HEADER_LINE)), ",;\t|"), key=rank, default=(0, ","))


def _header_score(cells: Sequence[Any], params: PrepareParams) -> int:
    """1 for a line of several texts, 2 if one of them names a question, and 3 if another names an answer."""
    names = {normalize_name(cell) for cell in cells if isinstance(cell, str) and 0 < len(cell.strip()) < 100}
    questions = names_for(params.question_column, (*QUESTION_NAMES, *OTHER_QUESTION_NAMES))
    questions += names_for(params.messages_column, ("messages",))
    if len(names) < 2 or names.isdisjoint(questions):
        return 1 if len(names) >= 2 else 0
    return QUESTION_SCORE if names.isdisjoint(names_for(params.answer_column, ANSWER_NAMES)) else QUESTION_SCORE + 1


def _split(lines: list[str], first: int, delimiter: str, quoting: Any, path: Path) -> list[Line]:
    reader = csv.reader(lines[first:], delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    table: list[Line] = []
    while True:
        where = f"{path}, line {first + reader.line_num + 1}"
        try:
            table.append((where, next(reader)))
        except StopIteration:
            return table
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(where) from None
            raise InputError(f"{where}: {error}. Check the quotes from that line on.") from None


def _rows(table: Sequence[Line], remedy_for_extra_cells: str | None) -> list[Row]:
    header, rows = [str(name).strip() for name in table[0][1]] if table else [], []
    while header and not header[-1]:
        header.pop()
    for where, cells in islice(table, 1, None):
        if remedy_for_extra_cells and any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(f"{where}: more cells than the header has. {remedy_for_extra_cells}")
        if not any(str(cell).strip(" \t\n\x1a") for cell in cells):
            continue
        fields: dict[str, Any] = {}
        for name, cell in zip(header, [*cells, *[""] * len(header)], strict=False):
            differs = name and fields.setdefault(name, cell) != cell
            if differs and normalize_name(name) in (*QUESTION_NAMES, *ANSWER_NAMES):
                raise duplicate_column(where, name)
        rows.append(Row(fields, where))
    return rows


def _sheets(path: Path) -> dict[str, list[Line]]:
    import openpyxl

    sheets: dict[str, list[Line]] = {}
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
                    rows = enumerate(sheet.iter_rows(), start=1)
                    sheets[sheet.title] = [
                        (f"{path}, sheet {sheet.title}, row {n}", list(map(_displayed, row))) for n, row in rows
                    ]
    except Exception as error:  # A damaged workbook fails as a zip file, as XML, or inside openpyxl.
        raise InputError(f"{path} is not a readable xlsx file ({error}). Save it again, with no password.") from None
    return sheets


def _displayed(cell: Any) -> Any:
    """A cell as text, as its author sees it, but not rounded. A date stays a date: it may once have been `1/2`."""
    value, number_format = cell.value, cell.number_format or ""
    if isinstance(value, datetime.time):
        return f"{value.hour}:{value:%M:%S}" if value.second else f"{value.hour}:{value:%M}"
    if isinstance(value, datetime.date | datetime.timedelta):
        return value
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else re.sub("(?:_x000D_|\r)\n?", "\n", str(value))
    if number_format.endswith("%"):
        return f"{100 * value:.15g}%"
    return f"{value:.15g}".zfill(len(number_format) if re.fullmatch("0+", number_format) else 0)


def _with_decimal_points(rows: list[Row], delimiter: str, params: PrepareParams) -> list[Row]:
    names = {normalize_name(name): name for name in (rows[0].fields if rows else ())}
    if (column := first_cell(names, names_for(params.answer_column, ANSWER_NAMES))) is None:
        return rows
    cells = [(row.where, cell.strip()) for row in rows if isinstance(cell := row.fields[column], str) and cell.strip()]
    if _has_decimal_commas(cells, delimiter) if params.decimal_comma is None else params.decimal_comma:
        for row in rows:
            row.fields[column] = _with_point(row.fields[column])
            # MAWPS lists a question's numbers in one cell, which a spreadsheet reformats if there is only one.
            if "numbers" in names and re.fullmatch(r"\d+,\d+", str(numbers := row.fields[names["numbers"]])):
                row.fields[names["numbers"]] = _with_point(numbers)
    return rows


def _with_point(cell: object) -> object:
    if isinstance(cell, str) and (WITH_COMMA.fullmatch(cell.strip()) or INTEGER.fullmatch(cell.strip())):
        return re.sub(r"[.\s']", "", cell).replace(",", ".")
    return cell


def _has_decimal_commas(cells: Sequence[tuple[str, str]], delimiter: str) -> bool:
    """A spreadsheet that writes decimal commas does so for all numbers, and separates cells by semicolons."""
    with_comma = [(where, cell) for where, cell in cells if WITH_COMMA.fullmatch(cell)]
    with_point = sum(bool(WITH_POINT.fullmatch(cell) and not INTEGER.fullmatch(cell)) for _, cell in cells)
    if with_point >= len(with_comma) / 4:
        return False
    not_thousands = [(where, cell) for where, cell in with_comma if not THOUSANDS.fullmatch(cell)]
    all_numbers = all(WITH_COMMA.fullmatch(cell) or INTEGER.fullmatch(cell) or cell.isalpha() for _, cell in cells)
    unmistakable = [(where, cell) for where, cell in not_thousands if UNMISTAKABLE.fullmatch(cell)]
    where, cell = (unmistakable or not_thousands or with_comma)[0]
    if all_numbers and not_thousands and (delimiter == ";" or len(unmistakable) > len(with_comma) / 4):
        note(
            f"{where}: by {cell}, commas in answers are decimal marks. prepare.decimal_comma: false keeps them as text."
        )
        return True
    if delimiter == ";" or unmistakable:
        other = "have a thousands mark" if THOUSANDS.fullmatch(cell) else "be two numbers"
        raise InputError(f"{where}: {cell} may be a decimal, or {other}. Set prepare.decimal_comma to true or false.")
    if not_thousands and all_numbers:
        note(f"{where}: {cell} and its like are kept as text. prepare.decimal_comma: true would read them as decimals.")
    return False
