"""The table of formats, and the one place that says which of them a file has."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from typing import Any, Literal

from prmflow.config.data_stages import PrepareParams
from prmflow.core.errors import InputError
from prmflow.core.files import Record, check_format
from prmflow.core.labels import merged
from prmflow.core.splitter import BY_LINE, Splitter
from prmflow.core.steps import MAX_STEPS, without_mark
from prmflow.core.tree import REVIEW, Tree
from prmflow.data.chat.messages import role_of
from prmflow.data.chat.solutions import messages_in
from prmflow.data.columns import with_named_columns
from prmflow.data.logs import LogReader, is_log
from prmflow.data.outcomes import REWARD_NAMES, is_verdict, stated_outcomes
from prmflow.data.records import unpacked_fields
from prmflow.data.rows import (
    GOLD_NAMES,
    REPLY_NAMES,
    RESPONSE_NAMES,
    Grader,
    Leftovers,
    Row,
    UnusableRowError,
    list_in,
    normalize_name,
    usable,
)
from prmflow.data.sources import DEFAULTS
from prmflow.data.step_labels import (
    SHEPHERD_TAG,
    has_signs_for_turns,
    read_flat_row,
    read_listed,
    read_openr,
    read_processbench,
    read_shepherd,
    read_task,
    read_trl,
    read_turns,
)

FIRST_ROWS = 1000
"""This many rows decide a file's format."""
TRACE_NAMES = ("observations", "spans", "resource_spans", "trace_id", "span_id", "run_type")


@dataclass(frozen=True)
class Format:
    name: str
    holds: Literal["labels", "logs", "problems", "spans"]
    columns: tuple[str, ...] = ()
    fits: Callable[[Record, PrepareParams], object] = lambda fields, params: True
    """What a row must be like, besides having the columns. Problem files may have a `label` or a `kind` too."""
    read: Callable[[Record], Tree | None] | None = None
    """For labels. Logs are read with their whole file in view, and problems by their domain."""


def _read_own(fields: Record) -> Tree | None:
    if "kind" not in fields:
        return Tree.from_record(fields)
    check_format("This file of trees", fields.get("format"), 1)
    return None


def _is_own(fields: Record, _: PrepareParams) -> bool:
    return fields.get("kind") == "trees" or {"nodes", "rollouts"} <= fields.keys()


def _is_tagged(fields: Record, _: PrepareParams) -> bool:
    return SHEPHERD_TAG in str(fields["input"])


def _has_gold(fields: Record, params: PrepareParams) -> bool:
    return bool(params.answer_column) or any(fields.get(name) not in (None, "") for name in GOLD_NAMES)


TREES = Format("prmflow's trees", "labels", (), _is_own, _read_own)
FLAT = Format("flattened PRM800K", "labels", ("instruction", "responses", "next_response"), read=read_flat_row)
"""A row holds one label, and its neighbours hold the rest of its tree."""
PROBLEMS = Format("problems", "problems", (), _has_gold)
FORMATS = [
    Format("PRM800K", "labels", ("question", "label"), lambda own, _: isinstance(own["label"], dict), read_task),
    FLAT,
    Format("Math-Shepherd", "labels", ("input", "label"), _is_tagged, read_shepherd),
    Format("OpenRLHF", "labels", ("input", "value"), _is_tagged, read_listed),
    Format("TRL stepwise", "labels", ("prompt", "completions", "labels"), read=read_trl),
    Format("ProcessBench", "labels", ("problem", "steps", "label"), read=read_processbench),
    Format("OpenR", "labels", ("question", "reasoning_steps"), read=read_openr),
    Format("RLHFlow's + and - turns", "labels", (), lambda own, _: has_signs_for_turns(own), read_turns),
    TREES,
    Format("Inspect's log", "logs", ("messages", "target", "scores")),
    Format("logs", "logs", (), is_log),
    PROBLEMS,
    Format("a trace", "spans", (), lambda own, _: not own.keys().isdisjoint(TRACE_NAMES)),
]
"""A row is of the first that it fits."""


def detect(rows: Iterable[Row], params: PrepareParams = DEFAULTS) -> tuple[Format, Iterator[Row]]:
    """The format that most of the first rows have, and all the rows, with the usual names for their columns."""
    rows = (with_named_columns(row, params) for row in rows)
    head = list(islice(rows, FIRST_ROWS))
    cells = list(map(unpacked_fields, head))
    if written := _written_column(cells, params):
        head, rows = [_as_response(row, written) for row in head], (_as_response(row, written) for row in rows)
        cells = list(map(unpacked_fields, head))
    votes = Counter(_format_of(fields, params) for fields in cells)
    # One row of labels among problems is as odd as one problem among labels, so a tie goes by the table's order.
    kind = max(FORMATS, key=lambda each: votes[each]) if votes.keys() - {None} else PROBLEMS
    if kind.holds == "spans":
        raise InputError(
            f"{head[0].where}: this is a trace, whose spans are the calls of a model and not problems with answers. "
            "Export one row for each task, with its chat in `messages` and its outcome in `passed`."
        )
    return kind, chain(head, rows)


def _format_of(fields: Record, params: PrepareParams) -> Format | None:
    return next((each for each in FORMATS if fields.keys() >= set(each.columns) and each.fits(fields, params)), None)


def _written_column(rows: Sequence[Record], params: PrepareParams) -> str | None:
    """The column that a model wrote, if the rows have an outcome and no `response`. It is never a gold answer."""
    names = {name for own in rows for name, cell in own.items() if cell not in (None, "") and not is_verdict(cell)}
    if not names.isdisjoint((*RESPONSE_NAMES, "steps", "choices", "options")):
        return None
    if any(role_of(each) == "assistant" for fields in rows for each in messages_in(fields)[-1:]):
        return None
    outcomes = [own for fields in rows if (own := stated_outcomes(fields))]
    if 2 * len(outcomes) < len(rows):
        return None
    # Beside a chat or a mere score, or in a set that was checked and found right, `answer` may be the reference.
    has_failure = any(not passed for own in outcomes for name, passed in own.items() if name not in REWARD_NAMES)
    references = ("solution", "answer") if has_failure or params.prefer_outcomes else ()
    candidates = (*REPLY_NAMES, *(("final_answer",) if any(map(messages_in, rows)) else references))
    return next((name for name in candidates if name in names - {normalize_name(params.answer_column or "")}), None)


def _as_response(row: Row, column: str) -> Row:
    others = ((name, cell) for name, cell in row.fields.items() if normalize_name(name) != "response")
    return replace(row, fields={"response" if normalize_name(name) == column else name: cell for name, cell in others})


def known_formats() -> str:
    named = (each for each in FORMATS if each.holds == "labels" and each.columns)
    return "; ".join(f"{each.name} ({', '.join(each.columns)})" for each in named)


def detect_labels(rows: Iterable[Row], name: object, params: PrepareParams = DEFAULTS) -> tuple[Format, Iterator[Row]]:
    """For a file that must hold step labels or logs."""
    kind, rows = detect(rows, params)
    if kind is not PROBLEMS:
        return kind, rows
    if (first := next(rows, None)) is None:
        raise InputError(f"{name} has no rows. Give a file of step labels.")
    raise InputError(
        f"{first.where}: {list(first.fields)!s:.200} are not the fields of step labels. Use: {known_formats()}."
    )


def read_records(
    kind: Format,
    rows: Iterable[Row],
    leftovers: Leftovers,
    params: PrepareParams = DEFAULTS,
    splitter: Splitter = BY_LINE,
    grader: Grader | None = None,
) -> Iterator[tuple[Tree, list[Row]]]:
    """A tree for each log or record of labels, with the rows that gave it."""
    if kind.holds == "logs":
        found = iter(LogReader(params, splitter, grader).read_all(list(rows), leftovers))
    else:
        found = _labelled_trees(kind, rows, leftovers)
    if kind is FLAT:
        for _, neighbours in groupby(found, key=lambda each: each[0].problem.question):
            trees, own = zip(*neighbours, strict=True)
            yield merged(trees)[0], list(own)
    else:
        yield from ((tree, [row]) for tree, row in found)


def _labelled_trees(kind: Format, rows: Iterable[Row], leftovers: Leftovers) -> Iterator[tuple[Tree, Row]]:
    negative, count, wrong = list[str](), 0, 0

    def read(row: Row) -> Tree | None:
        # A table has an empty cell where JSON has no field.
        fields = {name: cell for name, cell in unpacked_fields(row).items() if cell != "" or name in kind.columns}
        if _steps_in(fields) > MAX_STEPS:
            raise UnusableRowError(f"over {MAX_STEPS} steps, which is the limit")
        values = (each for name in ("labels", "value") if name in kind.columns for each in list_in(fields.get(name)))
        if any(re.match(r"-[\d.]", str(each)) for each in values):
            negative.append(row.where)
            raise UnusableRowError("a label below 0; a wrong step is 0 or false")
        assert kind.read
        try:
            tree = kind.read(fields if kind is TREES else _unmarked(fields))
        except (LookupError, TypeError, AttributeError):
            raise UnusableRowError("a reference to a step or field that it does not have") from None
        if tree is not None and not (tree.labels or (tree.logs and fields.get("source") != REVIEW)):
            raise UnusableRowError("no labelled step")
        if tree is not None and not tree.problem.question:
            raise UnusableRowError("no question")
        return tree

    for tree, row in usable(rows, read, leftovers.rows):
        if tree:
            count, wrong = count + 1, wrong + any(label.value == 0 for label in tree.labels)
            yield tree, row
    if count and len(negative) > wrong:
        raise InputError(
            f"{negative[0]}: a step's label is below 0, as in {len(negative)} of this file's rows. Without them, its "
            "wrong steps would be lost. Write a right or neutral step as 1 or true, and a wrong one as 0 or false."
        )


def _steps_in(fields: Record) -> int:
    """Counts the steps in the raw fields of any format, so that no tree is built from an oversized record."""
    label = fields.get("label")
    lists = [fields.get(name) for name in ("steps", "completions", "responses")]
    lists.append(label.get("steps") if isinstance(label, dict) else None)
    return max([str(fields.get("input")).count(SHEPHERD_TAG), *(len(list_in(each)) for each in lists)])


def _unmarked(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _unmarked(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return list(map(_unmarked, value))
    return without_mark(value) if isinstance(value, str) else value
