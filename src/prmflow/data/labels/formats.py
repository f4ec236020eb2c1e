"""Detecting the format of a step-label file, and reading whole files."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from pathlib import Path

from pydantic import ValidationError

from prmflow.config.preparation import Prepare
from prmflow.core.errors import InputError
from prmflow.core.files import Record, check_format
from prmflow.core.steps import MAX_STEPS
from prmflow.core.tree import REVIEW, Tree
from prmflow.data.cells import unpacked_fields
from prmflow.data.chat import Split, by_lines
from prmflow.data.labels import openr, prm800k, shepherd, stepwise
from prmflow.data.labels.logs import LogReader, has_negative_labels, is_log
from prmflow.data.labels.solutions import merged
from prmflow.data.outcomes import ScaleError
from prmflow.data.protocol import Grader
from prmflow.data.rows import ANSWER_NAMES, Row, UnusableRowError, normalize_name

FIRST_ROWS = 1000
DEFAULTS = Prepare()


def _read_own(fields: Record) -> Tree | None:
    if "kind" not in fields:
        return Tree.from_record(fields)
    check_format("This file of trees", fields.get("format"), 1)
    return None


@dataclass(frozen=True)
class Format:
    name: str
    columns: tuple[str, ...]
    read: Callable[[Record], Tree | None]
    is_flat: bool = False
    """A row holds one label, and its neighbours hold the rest of its tree."""


FORMATS = [
    Format("PRM800K", ("question", "label"), prm800k.read_task),
    Format("flattened PRM800K", ("instruction", "responses", "next_response"), prm800k.read_flat_row, is_flat=True),
    Format("Math-Shepherd", ("input", "label"), shepherd.read),
    Format("OpenRLHF", ("input", "value"), shepherd.read_listed),
    Format("TRL stepwise", ("prompt", "completions", "labels"), stepwise.read_trl),
    Format("ProcessBench", ("problem", "steps", "label"), stepwise.read_processbench),
    Format("OpenR", ("question", "reasoning_steps"), openr.read),
    Format("prmflow's trees", ("kind", "format"), _read_own),
]
LOGS = Format("logs", (), LogReader(DEFAULTS, by_lines, zero_is_neutral=False).read)


def detect(row: Row, params: Prepare = DEFAULTS) -> Format | None:
    """Problem files may have a `label` or a `kind` too, so the values of those are checked."""
    fields = unpacked_fields(row)
    is_plausible = {
        "PRM800K": isinstance(fields.get("label"), dict),
        "Math-Shepherd": shepherd.TAG in str(fields.get("input")),
        "OpenRLHF": shepherd.TAG in str(fields.get("input")),
        "prmflow's trees": fields.get("kind") == "trees",
    }
    matching = (each for each in FORMATS if fields.keys() >= set(each.columns) and is_plausible.get(each.name, True))
    return next(matching, LOGS if is_log(fields, params) else None)


def format_of(
    rows: Iterator[Row], params: Prepare = DEFAULTS, split: Split = by_lines, grader: Grader | None = None
) -> tuple[Format | None, Iterator[Row]]:
    """The format, if any, and all the rows. The first may lack labels, and a problem file may have a stray label."""
    head = list(islice(rows, 1))
    kind = detect(head[0], params) if head else None
    if head and kind is None:
        head += islice(rows, FIRST_ROWS)
        kinds = [kind for row in head if (kind := detect(row, params))]
        has_answer = any(normalize_name(name) in ANSWER_NAMES for name in head[0].fields)
        kind = kinds[0] if kinds and (2 * len(kinds) >= len(head) or not has_answer) else None
    if kind is not LOGS:
        return kind, chain(head, rows)
    head += rows
    reader = LogReader(params, split, has_negative_labels(map(unpacked_fields, head)), grader)
    return replace(LOGS, read=reader.read), iter(head)


def known_formats() -> str:
    return "; ".join(f"{each.name} ({', '.join(each.columns)})" for each in FORMATS[:-1])


def require_format(first: Row | None, path: Path) -> Format:
    if first is None:
        raise InputError(f"{path} has no rows. Give a file of step labels.")
    if (found := detect(first)) is None:
        raise InputError(
            f"{first.where}: {list(first.fields)!s:.200} are not the fields of step labels. Use: {known_formats()}."
        )
    return found


def read_labels(rows: Iterable[Row], kind: Format, skipped: list[dict[str, str]]) -> Iterator[Tree]:
    return (tree for tree, _ in read_records(rows, kind, skipped))


def read_records(rows: Iterable[Row], kind: Format, skipped: list[dict[str, str]]) -> Iterator[tuple[Tree, list[Row]]]:
    """A tree for each record, with the rows that gave it. Rows that cannot be used are added to `skipped`."""
    found = _trees(rows, kind, skipped)
    if not kind.is_flat:
        yield from ((tree, [row]) for tree, row in found)
        return
    for _, neighbours in groupby(found, key=lambda each: each[0].problem.question):
        trees, own = zip(*neighbours, strict=True)
        yield merged(trees)[0], list(own)


def _trees(rows: Iterable[Row], kind: Format, skipped: list[dict[str, str]]) -> Iterator[tuple[Tree, Row]]:
    negative, off_scale, usable, wrong = list[str](), list[str](), 0, 0
    for row in rows:
        try:
            # A table has an empty cell where JSON has no field.
            fields = {name: cell for name, cell in unpacked_fields(row).items() if cell != "" or name in kind.columns}
            if _steps_in(fields) > MAX_STEPS:
                raise UnusableRowError(f"over {MAX_STEPS} steps, which is the limit")
            tree = kind.read(fields)
            if tree is not None and not (tree.labels or (tree.logs and fields.get("source") != REVIEW)):
                raise UnusableRowError("no labelled step")
            if tree is not None and not tree.problem.question:
                raise UnusableRowError("no question")
        except UnusableRowError as reason:
            if isinstance(reason, ScaleError):
                off_scale.append(f"{row.where} has {reason}")
            skipped.append({"where": row.where, "reason": str(reason)})
        except ValidationError as error:
            first = error.errors()[0]
            field, cause = ".".join(map(str, first["loc"])), first["msg"]
            if first["type"] == "greater_than_equal" and first["loc"][0] in ("labels", "value"):
                negative.append(row.where)
                cause = "it is below 0; a wrong step is 0 or false"
            fault = f"no {field}" if first["type"] == "missing" else f"a bad {field} ({cause})"
            skipped.append({"where": row.where, "reason": fault})
        except (LookupError, TypeError, ValueError, AttributeError):
            skipped.append({"where": row.where, "reason": "a reference to a step or field that it does not have"})
        else:
            usable += 1
            if tree is not None and any(label.value == 0 for label in tree.labels):
                wrong += 1
            if tree:
                yield tree, row
    if len(off_scale) > usable / 10:
        raise InputError(
            f"{off_scale[0]}, as have {len(off_scale)} of this file's rows. It is not clear which of them passed. Add "
            "a column `passed` that is true or false."
        )
    if usable and len(negative) > wrong:
        raise InputError(
            f"{negative[0]}: a step's label is below 0, as in {len(negative)} of this file's rows. Without them, its "
            "wrong steps would be lost. Write a right or neutral step as 1 or true, and a wrong one as 0 or false."
        )


def _steps_in(fields: Record) -> int:
    """Counts the steps in the raw fields of any format, so that no tree is built from an oversized record."""
    label = fields.get("label")
    lists = [fields.get(name) for name in ("steps", "completions", "responses")]
    lists.append(label.get("steps") if isinstance(label, dict) else None)
    return max([str(fields.get("input")).count(shepherd.TAG), *(len(each) for each in lists if isinstance(each, list))])
