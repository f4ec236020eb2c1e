"""Reading whether a logged solution passed."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from prmflow.core.files import Record
from prmflow.data.rows import UnusableRowError

NAMED_OUTCOME = "prepare.outcome_column"
"""What a row calls the column that this parameter names."""
VERDICT_NAMES = (
    "passed",
    "pass",
    "correct",
    "is_correct",
    "success",
    "succeeded",
    "resolved",
    "outcome",
    "final_label",
)
REWARD_NAMES = ("reward", "rewards", "score", "scores")
"""Read only if no verdict is given, since a reward may also pay for format or length."""
WORDED_NAMES = ("result", "verdict", "grade", "label", "answer")
"""These hold an outcome only when they hold a word for one."""

PASS_OR_FAIL = {"pass": True, "passed": True, "fail": False, "failed": False}
WORDS = PASS_OR_FAIL | {"success": True, "correct": True, "failure": False, "incorrect": False}
FLAGS = WORDS | {"true": True, "yes": True, "right": True, "false": False, "no": False, "wrong": False}
FLAGS |= {"good": True, "up": True, "bad": False, "down": False}
INSPECT_MARKS = {"C": True, "I": False, "P": False, "N": False}
"""Correct, incorrect, partly correct and no answer."""
UNKNOWN = ("", "none", "null", "nan", "n/a", "unknown", "{}")
PASS_MARK = 0.5
DECIMAL_COMMA = re.compile(r",(?!000$)")
"""Only 1,000 could be either a thousand or a reward."""

ERROR_NAMES = ("error", "error_message", "error_type", "error.type", "exception", "exception_info")
ENDING_NAMES = (
    "status",
    "exit_status",
    "finish_reason",
    "stop_reason",
    "stop_condition",
    "termination_reason",
    "outcome",
)
ENDED_IN_ERROR = re.compile(
    r"(?:has_|infra\w*_|env\w*_|api_|exit_|internal_|status_code_)?(?:error|errored|exception|crashed)"
)
INFRASTRUCTURE = re.compile(
    r"(?i)sandbox|container|docker|connect|network|rate.?limit|unavailable|overloaded|infra|api.?(?:error|timeout|status)|server"
)


class ScaleError(UnusableRowError):
    """A number outside -1 to 1. On such a scale, 1 may well be a failure."""


def outcome_columns(fields: Record) -> list[str]:
    if NAMED_OUTCOME in fields:
        return [NAMED_OUTCOME] * (_word(fields[NAMED_OUTCOME]) not in UNKNOWN)
    verdicts = [name for name in VERDICT_NAMES if _word(fields.get(name)) not in UNKNOWN]
    verdicts += [name for name in WORDED_NAMES if _word(fields.get(name)) in WORDS]
    if isinstance(fields.get("label"), bool):  # As in TRL's unpaired preferences.
        verdicts.append("label")
    return verdicts or [name for name in REWARD_NAMES if _word(fields.get(name)) not in UNKNOWN][:1]


def outcome_of(fields: Record) -> bool | None:
    outcomes = {name: passed_by(name, fields[name]) for name in outcome_columns(fields)}
    if len(set(outcomes.values())) > 1:
        raise UnusableRowError(f"outcomes that disagree, in {' and '.join(outcomes)}")
    return next(iter(outcomes.values()), None)


def stated_outcomes(fields: Record) -> dict[str, bool]:
    """By column, leaving out those that hold something else."""
    outcomes = {}
    for name in outcome_columns(fields):
        with suppress(UnusableRowError):
            outcomes[name] = passed_by(name, fields[name])
    return outcomes


def is_verdict(answer: object) -> bool:
    return isinstance(answer, str) and len(answer) < 20 and _word(answer) in PASS_OR_FAIL


def passed_by(name: str, cell: object) -> bool:
    if isinstance(cell, list) and len(cell) == 1:
        return passed_by(name, cell[0])
    if isinstance(cell, dict):  # A scorer's name, and then its verdict.
        if "value" not in cell and len(cell) > 1:
            raise ScaleError(f"several fields in `{name}` ({', '.join(map(str, cell)):.60})")
        inner = cell.get("value", next(iter(cell.values()), None))
        return INSPECT_MARKS[str(inner)] if str(inner) in INSPECT_MARKS else passed_by(name, inner)
    if (word := _word(cell)) in FLAGS:
        return FLAGS[word]
    if name == NAMED_OUTCOME and str(cell) in INSPECT_MARKS:
        return INSPECT_MARKS[str(cell)]
    try:
        number = float(DECIMAL_COMMA.sub(".", word))
    except ValueError:
        raise UnusableRowError(f"a `{name}` that is neither a pass, a fail nor a number ({cell!r:.40})") from None
    if not -1 <= number <= 1:
        raise ScaleError(f"a `{name}` outside -1 to 1")
    return number >= PASS_MARK


def errored_among(rows: Sequence[Record]) -> list[bool]:
    """Whether each rollout ended in an error of the infrastructure, which says nothing of the policy.

    Where most failures have an `error`, that column is the grader's reason, and only its words tell.
    """
    errors = [" ".join(_errors_in(fields)) for fields in rows]
    failed = [error for fields, error in zip(rows, errors, strict=True) if False in stated_outcomes(fields).values()]
    are_reasons = 2 * sum(map(bool, failed)) > len(failed)
    return [
        bool(INFRASTRUCTURE.search(error) if are_reasons else error)
        or any(ENDED_IN_ERROR.fullmatch(_word(ending)) for ending in _endings_in(fields))
        for fields, error in zip(rows, errors, strict=True)
    ]


def _endings_in(fields: Record) -> Iterator[object]:
    for cell in map(fields.get, ENDING_NAMES):
        yield from cell.values() if isinstance(cell, dict) else [cell]


def _errors_in(fields: Record) -> Iterator[str]:
    for holder in (fields, fields.get("info"), fields.get("metadata")):
        cells = map(holder.get, ERROR_NAMES) if isinstance(holder, dict) else ()
        yield from (str(cell) for cell in cells if cell and _word(cell) not in (*UNKNOWN, "false", "0"))


def _word(cell: object) -> str:
    return str(cell).strip().lower()
