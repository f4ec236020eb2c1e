"""Giving a file's columns their usual names, so that no reader has to ask what the parameters call them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from prmflow.config.preparation import Prepare
from prmflow.data.cells import unpacked, unpacked_fields
from prmflow.data.chat.messages import role_of
from prmflow.data.chat.solutions import messages_in
from prmflow.data.outcomes import NAMED_OUTCOME, REWARD_NAMES, is_verdict, stated_outcomes
from prmflow.data.rows import REPLY_NAMES, RESPONSE_NAMES, SYSTEM_NAMES, TOOL_NAMES, Row, normalize_name

USUAL_NAMES = {"messages_column": "messages", "outcome_column": NAMED_OUTCOME, "group_column": "group"}
_ABSENT = object()


def with_named_columns(row: Row, params: Prepare) -> Row:
    """A file without such a column is read by the usual names, since a data folder may hold several kinds."""
    found = dict[str, Any]()
    for parameter, usual in USUAL_NAMES.items():
        if (path := getattr(params, parameter)) and (cell := _cell_at(row.fields, path)) is not _ABSENT:
            found[usual] = cell
            if usual == "messages" and "." in path:  # As in a request, whose tools and reply stand beside its messages.
                beside = {
                    name: _cell_at(row.fields, f"{path.rpartition('.')[0]}.{name}")
                    for name in (*SYSTEM_NAMES, *TOOL_NAMES, *REPLY_NAMES)
                }
                found |= {name: cell for name, cell in beside.items() if cell is not _ABSENT}
    if not found:
        return row
    taken = {*found, normalize_name(params.messages_column or "")}
    return replace(
        row, fields={name: cell for name, cell in row.fields.items() if normalize_name(name) not in taken} | found
    )


def named_in(row: Row, params: Prepare) -> set[str]:
    """The parameters whose column the row has."""
    paths = {parameter: getattr(params, parameter) for parameter in USUAL_NAMES}
    return {parameter for parameter, path in paths.items() if path and _cell_at(row.fields, path) is not _ABSENT}


def named_columns(params: Prepare) -> set[str]:
    """The columns in which the parameters' paths may begin."""
    paths = (normalize_name(getattr(params, parameter) or "").removeprefix("attributes.") for parameter in USUAL_NAMES)
    return {name for path in paths for name in (path, path.partition(".")[0])}


def written_column(head: Sequence[Row], params: Prepare) -> str | None:
    """The column that a model wrote, if the rows have an outcome and no `response`. It is never a gold answer."""
    rows = [unpacked_fields(row) for row in head]
    names = {
        name for fields in rows for name, cell in fields.items() if cell not in (None, "") and not is_verdict(cell)
    }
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


def with_reply(row: Row, column: str) -> Row:
    return replace(
        row,
        fields={
            "response" if normalize_name(name) == column else name: cell
            for name, cell in row.fields.items()
            if normalize_name(name) != "response"
        },
    )


def _cell_at(value: Any, path: str) -> Any:
    """Dots lead into objects and lists, unless a column has them in its name. A span's `attributes` needs no naming."""
    if not isinstance(fields := unpacked(value), dict | list):
        return _ABSENT
    path = normalize_name(path)
    for name, cell in fields.items() if isinstance(fields, dict) else enumerate(fields):
        if (key := normalize_name(str(name))) == path:
            return cell
        leads_on = key == "attributes" or path.startswith(f"{key}.")
        if leads_on and (inner := _cell_at(cell, path.removeprefix(f"{key}."))) is not _ABSENT:
            return inner
    return _ABSENT
