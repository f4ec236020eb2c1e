"""Parsing lists and objects that were printed into a cell, as pandas does when it saves a table."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from prmflow.core.syntax import parse
from prmflow.data.chat.messages import role_of
from prmflow.data.objects import depth_of
from prmflow.data.rows import CHAT_NAMES, MAX_NESTING, REPLY_NAMES, SYSTEM_NAMES, TOOL_NAMES, Row, plain_fields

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
