"""Math-Shepherd (Wang et al., 2023): `input` ends each step in a tag, and `label` has + or - in the tag's place."""

import re
from typing import Annotated

from pydantic import BaseModel, BeforeValidator

from prmflow.config.section import Share
from prmflow.core.files import Record
from prmflow.core.problem import Problem
from prmflow.core.tree import Tree
from prmflow.data.chat.messages import read_messages, role_of
from prmflow.data.chat.solutions import messages_in
from prmflow.data.labels.solutions import chain
from prmflow.data.outcomes import outcome_columns
from prmflow.data.rows import UnusableRowError

TAG = "\N{CYRILLIC SMALL LETTER KA}\N{CYRILLIC SMALL LETTER I}"
FIRST_STEP = "Step 1:"
HEADING = re.compile(r"^\s*Step \d+:")


class Row(BaseModel):
    input: str
    label: str
    task: str | None = None


class ListedRow(BaseModel):
    """OpenRLHF's copy, which lists a sign or a soft label for each tag."""

    input: str
    value: list[Annotated[Share, BeforeValidator(lambda sign: {"+": 1, "-": 0}.get(str(sign), sign))]]
    task: str | None = None


def read(fields: Record) -> Tree:
    if isinstance(fields.get("label"), list):
        return read_listed(fields | {"value": fields["label"]})
    row = Row.model_validate(fields)
    return _tree(row, _signs(row.input, row.label))


def read_listed(fields: Record) -> Tree:
    row = ListedRow.model_validate(fields)
    offsets = [tag.start() for tag in re.finditer(TAG, row.input)]
    if len(offsets) != len(row.value):
        raise UnusableRowError(f"{len(row.value)} labels for {len(offsets)} steps")
    return _tree(row, dict(zip(offsets, row.value, strict=True)))


def has_signs_for_turns(fields: Record) -> bool:
    """RLHFlow's copy is a chat: the user gives each step, and the assistant answers + or -."""
    turns = [each for each in messages_in(fields) if isinstance(each, dict)]
    replies = [each.get("content", each.get("value")) for each in turns if role_of(each) == "assistant"]
    return bool(replies) and all(reply in ("+", "-") for reply in replies) and not outcome_columns(fields)


def read_turns(fields: Record) -> Tree:
    messages = read_messages(messages_in(fields))
    text = "".join(f"{each.text} {TAG}\n" for each in messages if each.role == "user")
    return read_listed({"input": text, "value": [each.text for each in messages if each.role == "assistant"]})


def _tree(row: Row | ListedRow, signs: dict[int, float]) -> Tree:
    # Solutions repeat "Step 1:" far more often than questions hold it. A tag before it is part of the question.
    if (start := row.input.find(FIRST_STEP)) < 0:
        raise UnusableRowError(f"no {FIRST_STEP!r} to show where its question ends and its labelled steps begin")
    signs = {offset: sign for offset, sign in signs.items() if start < offset}
    if not signs:
        raise UnusableRowError("no labelled step")
    # A step that lost its tag joins the next one, whose label holds for both.
    starts = [start, *(offset + len(TAG) for offset in signs)]
    steps = [HEADING.sub("", row.input[begin:end]).strip() for begin, end in zip(starts, signs, strict=False)]
    problem = Problem(row.input[:start].strip(), "", {"task": row.task} if row.task else {})
    return chain(problem, steps, list(signs.values()), "math-shepherd")


def _signs(text: str, label: str) -> dict[int, float]:
    """Each tag's offset and sign. Walks both texts, since the tag is longer than a sign and math has signs too."""
    signs, offset, label_offset = {}, 0, 0
    *pieces, last = text.split(TAG)
    for piece in pieces:
        if not label.startswith(piece, label_offset):
            raise UnusableRowError("a label that differs from its input in more than the tags")
        offset, label_offset = offset + len(piece), label_offset + len(piece)
        if label.startswith(("+", "-"), label_offset):
            signs[offset] = float(label[label_offset] == "+")
        offset, label_offset = offset + len(TAG), label_offset + (1 if offset in signs else len(TAG))
    if label[label_offset:].strip() != last.strip():
        raise UnusableRowError("a label that differs from its input in more than the tags")
    return signs
