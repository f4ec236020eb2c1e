"""From a gold answer, in any shape that a trainer's data set keeps it in, and a rollout's text, to a verdict."""

import ast
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Number
from string import ascii_uppercase
from typing import Any

from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.problem import Problem
from prmflow.core.steps import after_thinking
from prmflow.core.tree import Rollout
from prmflow.data.columns import TEST_NAMES
from prmflow.data.rows import GOLD_NAMES, Grader, Row, normalize_name, plain_fields
from prmflow.domains.math.answers import named_option

NAMES = {*GOLD_NAMES, "targets", "golden_answers", "value", "text", "aliases"}
NOTES = {"style", "answer_start"}
"""What verl and SQuAD keep beside the answer. Another field may change what is right, as a puzzle's `numbers` do."""
SERIALISED = re.compile(r"""\s*(?:\[\s*["']|\{\s*["'][^"']*["']\s*:)""")
"""Only with quotes, since `[1, 2]` is an interval and `{1, 2}` a set."""

FEW_TIMEOUTS = 10
LETTER = re.compile(r"(?:\\text\w*\{)?(?i:option |choice )?\(?([A-Z])(?:[).:](?:\s.*)?)?\}?", re.DOTALL)


def stated_answer(steps: Sequence[str], domain: Grader) -> str | None:
    """The solution's final answer. One inside `<think>` text does not count."""
    return domain.extract(after_thinking("".join(steps)))


def grade_against(gold: object, answer: str, domain: Grader) -> bool | None:
    """`gold` is a user's cell, as `gold_answers` reads it. May block."""
    if not (golds := gold_answers(gold)):
        raise InputError(f"The gold answer {gold!r:.60} is empty. Give the right answer, or leave the row out.")
    verdicts = set()
    for each in golds:
        if verdict := domain.grade(domain.extract(each) or each, answer):
            return True
        verdicts.add(verdict)
    return None if None in verdicts else False


def gold_answers(cell: object) -> list[str]:
    """The texts of which any is right. An empty cell has none, and one that cannot be read is an error."""
    try:
        return _answers(cell)
    except TypeError:
        raise InputError(
            f"The gold answer {cell!r:.80} cannot be read. Give a text, a number, a list of those of which any is "
            "right, or an object with only such a `target` or `answer`."
        ) from None


def _answers(cell: Any) -> list[str]:
    cell = cell.tolist() if hasattr(cell, "tolist") else cell  # Parquet gives arrays.
    if isinstance(cell, Mapping):
        filled = {normalize_name(str(name)): own for name, own in cell.items() if own is not None}
        if not filled.keys() <= NAMES | NOTES:
            raise TypeError
        return [answer for name, own in filled.items() if name in NAMES for answer in _answers(own)]
    if isinstance(cell, list | tuple | set):
        return [answer for own in cell for answer in _single(own)]
    if isinstance(cell, str) and SERIALISED.match(cell):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                parsed = parse(cell.strip())
                # The text itself may be the answer, as to what a program prints.
                return (answers := _answers(parsed)) and [*answers, cell]
    return _single(cell)


def _single(cell: Any) -> list[str]:
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if not isinstance(cell, str | Number | None):
        raise TypeError
    return [] if cell is None or cell != cell or not str(cell).strip() else [str(cell)]


def as_letter(answer: str, choices: Sequence[str], domain: Grader) -> str:
    """`C`, `(C) 12` and `12` all name one choice, and vote together."""
    by_letter = dict(zip(ascii_uppercase, choices, strict=False))
    if (letter := LETTER.fullmatch(answer)) and letter[1] in by_letter:
        return letter[1]
    matching = [letter for letter, choice in by_letter.items() if domain.grade(choice, answer)]
    return matching[0] if len(matching) == 1 else named_option(answer) or answer


def response_check(row: Row, domain: Grader) -> Callable[[], Record]:
    fields = plain_fields(row)
    gold, response = fields.get("gold"), fields.get("response")
    try:
        has_gold = not isinstance(gold, bool) and gold_answers(gold)
    except InputError as error:
        raise InputError(f"{row.where}: {error}") from None
    if not has_gold:
        remedy = " For `tests`, give --domain code." if fields.keys() & TEST_NAMES else ""
        raise InputError(f"{row.where}: `gold` must be the right answer, as text. Found: {gold!r:.60}.{remedy}")
    if not isinstance(response, str):
        raise InputError(f"{row.where}: `response` must be the solution, as text. Found: {response!r:.60}")

    def check() -> Record:
        answer = stated_answer([response], domain)
        correct = answer is not None and grade_against(gold, answer, domain)
        return {"correct": bool(correct), "answer": answer, "timed_out": correct is None}

    return check


class GraderTimeouts:
    """Stops the stage after many grader timeouts, which would leave only the easy answers labelled."""

    def __init__(self, max_share: float) -> None:
        self.max_share, self._graded, self.count = max_share, 0, 0

    def watch(self, problem: Problem, rollouts: Iterable[Rollout]) -> None:
        for rollout in rollouts:
            self._graded += rollout.end == "finished"
            if timed_out(problem, rollout):
                self.count += 1
                if self.count > max(FEW_TIMEOUTS, self.max_share * self._graded):
                    raise InputError(
                        f"The grader timed out on {self.count} of {self._graded} solutions, last on "
                        f"{rollout.answer!r:.80} against {problem.answer!r:.80}. Check such answers and the machine's "
                        "load, or raise runtime.grader_timeouts."
                    )


def timed_out(problem: Problem, rollout: Rollout) -> bool:
    return rollout.end == "finished" and rollout.correct is None and problem.answer != ""
