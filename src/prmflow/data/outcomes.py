"""Reading whether a logged solution passed."""

import re

from prmflow.core.files import Record
from prmflow.data.rows import UnusableRowError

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
REWARD_NAMES = ("reward", "rewards")
"""Read only if no verdict is given, since a reward may also pay for format or length."""
WORDED_NAMES = ("result", "verdict", "grade", "label", "answer")
"""These hold an outcome only when they hold a word for one."""

PASS_OR_FAIL = {"pass": True, "passed": True, "fail": False, "failed": False}
WORDS = PASS_OR_FAIL | {"success": True, "correct": True, "failure": False, "incorrect": False}
FLAGS = {"true": True, "yes": True, "right": True, "false": False, "no": False, "wrong": False}
UNKNOWN = ("", "none", "null", "nan", "n/a", "unknown")
PASS_MARK = 0.5
DECIMAL_COMMA = re.compile(r",(?!000$)")
"""Only 1,000 could be either a thousand or a reward."""


class ScaleError(UnusableRowError):
    """A number outside -1 to 1. On such a scale, 1 may well be a failure."""


def outcome_columns(fields: Record) -> list[str]:
    verdicts = [name for name in VERDICT_NAMES if _word(fields.get(name)) not in UNKNOWN]
    verdicts += [name for name in WORDED_NAMES if _word(fields.get(name)) in WORDS]
    if isinstance(fields.get("label"), bool):  # As in TRL's unpaired preferences.
        verdicts.append("label")
    return verdicts or [name for name in REWARD_NAMES if _word(fields.get(name)) not in UNKNOWN][:1]


def outcome_of(fields: Record) -> bool | None:
    outcomes = {name: _passed(name, fields[name]) for name in outcome_columns(fields)}
    if len(set(outcomes.values())) > 1:
        raise UnusableRowError(f"outcomes that disagree, in {' and '.join(outcomes)}")
    return next(iter(outcomes.values()), None)


def is_verdict(answer: object) -> bool:
    return _word(answer) in PASS_OR_FAIL


def _passed(name: str, cell: object) -> bool:
    if (word := _word(cell)) in WORDS | FLAGS:
        return (WORDS | FLAGS)[word]
    try:
        number = float(DECIMAL_COMMA.sub(".", word))
    except ValueError:
        raise UnusableRowError(f"a `{name}` that is neither a pass, a fail nor a number ({cell!r:.40})") from None
    if not -1 <= number <= 1:
        raise ScaleError(f"a `{name}` outside -1 to 1")
    return number >= PASS_MARK


def _word(cell: object) -> str:
    return str(cell).strip().lower()
