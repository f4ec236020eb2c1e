"""Whether a comma in a table's answers is a decimal mark. `3,4` may be a pair, and `1,250` may be 1250."""

import re
from collections.abc import Sequence

from prmflow.config.preparation import Prepare
from prmflow.core.errors import InputError
from prmflow.core.progress import note
from prmflow.data.rows import ANSWER_NAMES, Row, normalize_name

SIGN, UNIT = r"[-+\N{MINUS SIGN}]?", r"(?:\s?[%€$])?"
GROUPED = r"[1-9]\d{0,2}(?:[.\s']\d{3})+"
WITH_COMMA = re.compile(rf"{SIGN}(?:{GROUPED}|\d+),\d+(?:[eE][-+]?\d+)?{UNIT}")
INTEGER = re.compile(rf"{SIGN}(?:{GROUPED}|[1-9]\d*|0){UNIT}")
THOUSANDS = re.compile(rf"{SIGN}[1-9]\d{{0,2}},\d{{3}}{UNIT}")
# These can be neither a pair nor a number with a thousands separator.
UNMISTAKABLE = re.compile(rf"{SIGN}(?:{GROUPED},\d+|\d+,0\d?|0,\d{{3,}}|\d{{1,3}},\d{{5,}}){UNIT}(?<!\d,0)")
WITH_POINT = re.compile(rf"{SIGN}(?:\d+(?:,\d{{3}})*\.\d+|\d+(?:,\d+){{2,}}){UNIT}")


def with_decimal_points(rows: list[Row], delimiter: str, params: Prepare) -> list[Row]:
    names = {normalize_name(name): name for name in (rows[0].fields if rows else ())}
    wanted = [normalize_name(params.answer_column)] if params.answer_column else ANSWER_NAMES
    if (column := next((names[name] for name in wanted if name in names), None)) is None:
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
