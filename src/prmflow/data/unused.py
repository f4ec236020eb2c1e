"""Noticing columns that prmflow does not read, in case they hold step labels under other names."""

import re
from collections.abc import Iterable

from prmflow.core.problem import LOGGED, Problem
from prmflow.data.labels.formats import known_formats
from prmflow.data.labels.shepherd import TAG
from prmflow.data.marks import COLUMNS
from prmflow.data.rows import Row

READ = ("solution", "steps", "choices", "group", "numbers", "body", "context", "passage", LOGGED, *COLUMNS)
OF_STEPS = re.compile(r"(?<![a-z])(?:error|mistake|wrong|step_.*(?:label|rating|score|reward|correct))")
OF_VERDICTS = re.compile(r"label|rating|reward|verdict|annotation|value|correct")


def unused_columns(problems: Iterable[Problem]) -> list[str]:
    return list(dict.fromkeys(name for problem in problems for name in problem.extra if name not in READ))


def seems_labelled(row: Row) -> bool:
    """Whether a row that is in no known format may hold step labels all the same."""
    fields = row.fields
    has_steps = any(
        (isinstance(cell, str) and f" {TAG}\n" in f"{cell}\n") or (cell and re.search("steps|step_|_step", name))
        for name, cell in fields.items()
    )
    verdicts = [cell for name, cell in fields.items() if OF_VERDICTS.search(name) and not isinstance(cell, dict)]
    has_list = any(str(cell).startswith("[") for cell in verdicts)
    is_marked = bool(verdicts) or any(map(OF_STEPS.search, fields))
    return (has_steps and is_marked) or (has_list and any(re.search("label|rating", name) for name in fields))


def how_to_name_labels() -> str:
    return f"If the file holds step labels, give its columns the names of one of these formats: {known_formats()}."
