"""What a log says of its solution: whether it passed, and the labels of its steps or messages."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.tree import Label
from prmflow.data.chat.conversation import Conversation
from prmflow.data.rows import Row, UnusableRowError, list_in

NAMED_OUTCOME = "prepare.outcome_column"
"""What a row calls the column that this parameter names."""
VERDICT_NAMES = (
    *("passed", "pass", "correct", "is_correct", "success", "succeeded"),
    *("resolved", "outcome", "final_label"),
)
REWARD_NAMES = ("reward", "rewards", "score", "scores")
"""Read only if no verdict is given, since a reward may also pay for format or length."""
WORDED_NAMES = ("result", "verdict", "grade", "label", "answer")
"""These hold an outcome only when they hold a word for one."""

PASS_OR_FAIL = {"pass": True, "passed": True, "fail": False, "failed": False}
VERDICT_WORDS = PASS_OR_FAIL | {"success": True, "correct": True, "failure": False, "incorrect": False}
YES_OR_NO = {
    **VERDICT_WORDS,
    **dict.fromkeys(("true", "yes", "right", "good", "up"), True),
    **dict.fromkeys(("false", "no", "wrong", "bad", "down"), False),
}
"""These are an outcome only in a column that is known to hold one."""
INSPECT_MARKS = {"C": True, "I": False, "P": False, "N": False}
"""Correct, incorrect, partly correct and no answer."""
UNKNOWN = ("", "none", "null", "nan", "n/a", "unknown", "{}")
PASS_MARK = 0.5
DECIMAL_COMMA = re.compile(r",(?!000$)")
"""Only 1,000 could be either a thousand or a reward."""

ERROR_NAMES = ("error", "error_message", "error_type", "error.type", "exception", "exception_info")
ENDING_NAMES = (
    *("status", "exit_status", "outcome"),
    *("finish_reason", "stop_reason", "stop_condition", "termination_reason"),
)
ENDED_IN_ERROR = re.compile(
    r"(?:has_|infra\w*_|env\w*_|api_|exit_|internal_|status_code_)?(?:error|errored|exception|crashed)"
)
INFRASTRUCTURE = re.compile(
    r"(?i)sandbox|container|docker|connect|network|rate.?limit|unavailable|overloaded|infra|api.?(?:error|timeout|status)|server"
)

LABEL_NAMES = ("step_labels", "labels")
RATINGS = {"right": 1, "correct": 1, "true": 1, "wrong": 0, "incorrect": 0, "false": 0}
NEUTRAL = "neutral"
ZERO, MINUS_ONE = ("0", "0.0"), ("-1", "-1.0")
STRAYS = 10

OF_STEPS = re.compile(
    r"(?<![a-z])(?:error_?(?:step|ind|loc|pos)|first_error|mistake|wrong|steps?_.*(?:label|rating|score|reward|correct))"
)
OF_OUTCOMES = re.compile(
    r"(?<![a-z])(?:good|bad|ok|right|wrong|correct(?:ness)?|pass(?:ed)?|fail(?:ed)?|success(?:ful)?|(?:re)?solved|acc(?:uracy|epted)?"
    r"|approved|helpful|liked?|thumbs?|feedback|verdict|judge?(?:ment)?|scores?|rewards?|ratings?|stars|match|outcome)(?![a-z])"
)
"""These two find the names of unused columns that may hold step labels or an outcome."""


class ScaleError(UnusableRowError):
    """A number outside -1 to 1. On such a scale, 1 may well be a failure."""


def outcome_columns(fields: Record) -> list[str]:
    if NAMED_OUTCOME in fields:
        return [NAMED_OUTCOME] * (_word(fields[NAMED_OUTCOME]) not in UNKNOWN)
    verdicts = [name for name in VERDICT_NAMES if _word(fields.get(name)) not in UNKNOWN]
    verdicts += [name for name in WORDED_NAMES if _word(fields.get(name)) in VERDICT_WORDS]
    if isinstance(fields.get("label"), bool):  # As in TRL's unpaired preferences.
        verdicts.append("label")
    return verdicts or [name for name in REWARD_NAMES if _word(fields.get(name)) not in UNKNOWN][:1]


def outcome_of(fields: Record) -> bool | None:
    outcomes = {name: _passed_by(name, fields[name]) for name in outcome_columns(fields)}
    if len(set(outcomes.values())) > 1:
        raise UnusableRowError(f"outcomes that disagree, in {' and '.join(outcomes)}")
    return next(iter(outcomes.values()), None)


def stated_outcomes(fields: Record) -> dict[str, bool]:
    """By column, leaving out those that hold something else."""
    outcomes = {}
    for name in outcome_columns(fields):
        with suppress(UnusableRowError):
            outcomes[name] = _passed_by(name, fields[name])
    return outcomes


def is_verdict(answer: object) -> bool:
    return isinstance(answer, str) and len(answer) < 20 and _word(answer) in PASS_OR_FAIL


def _passed_by(name: str, cell: object) -> bool:
    if isinstance(cell, list) and len(cell) == 1:
        return _passed_by(name, cell[0])
    if isinstance(cell, dict):  # A scorer's name, and then its verdict.
        if "value" not in cell and len(cell) > 1:
            raise ScaleError(f"several fields in `{name}` ({', '.join(map(str, cell)):.60})")
        inner = cell.get("value", next(iter(cell.values()), None))
        return INSPECT_MARKS[str(inner)] if str(inner) in INSPECT_MARKS else _passed_by(name, inner)
    if (word := _word(cell)) in YES_OR_NO:
        return YES_OR_NO[word]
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


def zero_is_neutral(rows: Sequence[Row], fields: Sequence[Record]) -> bool:
    """Whether a file rates steps as -1, 0 and 1. Raises if its -1s are so few that they may be slips."""
    labels = [(row, str(label)) for row, own in zip(rows, fields, strict=True) for label in _values(_label_cell(own))]
    negative, zeros = [row for row, label in labels if label in MINUS_ONE], sum(label in ZERO for _, label in labels)
    if 0 < len(negative) < min(zeros / 2, max(STRAYS, zeros / STRAYS)):
        raise InputError(
            f"{negative[0].where}: {len(negative)} of this file's step labels are -1 and {zeros} are 0, so it is not "
            "clear whether 0 means wrong or neutral. Change each -1 to 0, or each 0 to `neutral`."
        )
    return bool(negative)


def labels_of(solution: Conversation, fields: Record, source: str, zero_is_neutral: bool) -> list[Label]:
    labels = []
    for step, given in _by_step(solution, _label_cell(fields)).items():
        if given is None or given != given or given == "":
            continue
        word, node = _word(given), solution.steps[: step + 1]
        is_neutral = word == NEUTRAL or (zero_is_neutral and word in ZERO)
        labels.append(Label(node, 1.0 if is_neutral else _value(word), 0, source, is_neutral))
    return labels


def are_ratings(cell: object) -> bool:
    """A problem's `labels` may also be its topics."""
    words = [str(label).lower() for label in _values(cell) if label is not None]
    return bool(words) and all(word in (*RATINGS, NEUTRAL, "-1", "0", "1") for word in words)


def how_to_label(names: Iterable[str]) -> str:
    """Whether `error_steps: [2]` counts from 0 or from 1, and what it says of the steps after, only its maker knows."""
    name = next(filter(OF_STEPS.search, names), None)
    return f"Turn `{name}` into a column `labels`, with true, false or null for each step." if name else ""


def _by_step(solution: Conversation, cell: object) -> dict[int, Any]:
    """A message's label goes on its last step, where the model has read all of the message."""
    last_steps = solution.last_steps
    if isinstance(cell, dict):
        places = last_steps or dict(enumerate(range(len(solution.steps))))
        given = {str(key): label for key, label in cell.items() if label is not None}
        if unknown := given.keys() - set(map(str, places)):
            raise UnusableRowError(f"a label at index {min(unknown):.20}, where the assistant wrote nothing")
        return {step: given[str(index)] for index, step in places.items() if str(index) in given}
    if cell is not None and not isinstance(cell, list):
        raise UnusableRowError(f"step labels that are neither a list nor an object ({cell!r:.40})")
    if not cell or len(cell) == len(solution.steps):
        return dict(enumerate(cell or []))
    if len(last_steps) > 1 and len(cell) == len(last_steps):
        return dict(zip(last_steps.values(), cell, strict=True))
    raise UnusableRowError(f"{len(cell)} labels for {len(solution.steps)} steps")


def _value(word: str) -> float:
    try:
        value = float(RATINGS.get(word, word))
    except ValueError:
        value = math.nan
    if not (0 <= value <= 1 or value == -1):
        raise UnusableRowError(f"a step label {word!r:.20}, which is not right, neutral, wrong or a number from 0 to 1")
    return max(value, 0.0)


def _label_cell(fields: Record) -> object:
    return next((fields[name] for name in LABEL_NAMES if fields.get(name) is not None), None)


def _values(cell: object) -> list[Any]:
    return list(cell.values()) if isinstance(cell, dict) else list_in(cell)


def _word(cell: object) -> str:
    return str(cell).strip().lower()
