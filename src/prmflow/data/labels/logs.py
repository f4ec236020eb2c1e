"""A team's logs: solutions with an outcome, with labels on any of their steps, or with neither."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from prmflow.config.preparation import Prepare
from prmflow.core.context import own_text
from prmflow.core.files import Record, check_format
from prmflow.core.problem import FROM_LOG, SOURCE, Problem
from prmflow.core.tree import LOG, REVIEW, Label, Rollout, Tree
from prmflow.data.chat import Conversation, Split
from prmflow.data.columns import TEST_NAMES, take_question
from prmflow.data.labels.solutions import whole_solution
from prmflow.data.outcomes import is_verdict, outcome_columns, outcome_of
from prmflow.data.protocol import Grader
from prmflow.data.responses import RESPONSE_NAMES, read_solution, require_few_steps, turns_of
from prmflow.data.rows import ANSWER_NAMES, QUESTION_NAMES, UnusableRowError, normalize_name, other_columns

REVIEWS_FORMAT = 1
LABEL_NAMES = ("step_labels", "labels")
RATINGS = {"right": 1, "correct": 1, "true": 1, "wrong": 0, "incorrect": 0, "false": 0}
NEUTRAL = "neutral"
LIST_NAMES = ("responses", "completions")
WRITTEN_NAMES = ("output", "solution", "answer")
"""With `prepare.prefer_outcomes`, the response of a row that has no other."""


def is_log(fields: Record, params: Prepare) -> bool:
    """A gold answer makes a row a problem to sample, unless it has step labels or a chat that no policy could write."""
    messages = fields.get("messages")
    is_chat = turns_of("assistant", messages) > 0
    names = (*RESPONSE_NAMES, *LIST_NAMES, "steps", *(WRITTEN_NAMES if params.prefer_outcomes else ()))
    if not is_chat and not any(fields.get(name) for name in names):
        return False
    has_outcome, has_gold = bool(outcome_columns(fields)), _gold(fields, params) is not None
    if any(isinstance(fields.get(name), list | dict) for name in LABEL_NAMES) and not _lists_responses(fields):
        return "step_labels" in fields or not has_gold or _are_ratings(fields["labels"])
    if has_gold and not params.prefer_outcomes:
        return is_chat and (turns_of("user", messages) > 1 or (has_outcome and turns_of("assistant", messages) > 1))
    return is_chat or has_outcome


def has_negative_labels(rows: Iterable[Record]) -> bool:
    """Whether a file rates steps as -1, 0 and 1, so that 0 is neutral and not wrong."""
    return any(str(label) in ("-1", "-1.0") for fields in rows for label in _values(_label_cell(fields)))


@dataclass(frozen=True)
class LogReader:
    params: Prepare
    split: Split
    zero_is_neutral: bool
    grader: Grader | None = None

    def read(self, fields: Record) -> Tree:
        if is_review := fields.get(SOURCE) == REVIEW:
            check_format("This file of reviews", fields.get("format", REVIEWS_FORMAT), REVIEWS_FORMAT)
        fields, logs, labels = self._with_usual_names(fields), list[Rollout](), list[Label]()
        for own in _each_response(fields):
            solution = read_solution(own, self.split)
            require_few_steps(solution.steps)
            logs.append(whole_solution(solution.steps, LOG, self._outcome(own, solution)))
            labels += self._labels(solution, _label_cell(own), REVIEW if is_review else LOG)
        if not all(log.steps for log in logs):
            raise UnusableRowError("no steps")
        # A policy can be sampled on a plain problem with a gold answer, as on those of other step labels.
        gold = "" if self.params.prefer_outcomes or fields.get("messages") else self._gold_answer(fields)
        return Tree(Problem(solution.question.strip(), gold, other_columns(fields) | {FROM_LOG: True}), logs, labels)

    def _with_usual_names(self, fields: Record) -> Record:
        fields, chosen = dict(fields), normalize_name(self.params.question_column or "")
        column = next((name for name in (chosen, *QUESTION_NAMES) if fields.get(name) is not None), None)
        if column and not isinstance(fields[column], list) and not fields.get("messages"):
            # A review names its problem exactly as prmflow holds it.
            fields["problem"] = fields[column] if fields.get(SOURCE) == REVIEW else take_question(fields, column)
        if not any(fields.get(name) for name in (*RESPONSE_NAMES, *LIST_NAMES, "steps", "messages")):
            written = (fields[name] for name in WRITTEN_NAMES if fields.get(name) and not is_verdict(fields[name]))
            fields["response"] = next(written, None) if self.params.prefer_outcomes else None
        return fields

    def _outcome(self, fields: Record, solution: Conversation) -> bool | None:
        """A chat with a gold answer and no outcome is graded on its last message."""
        if outcome_columns(fields) or not (
            self.grader and fields.get("messages") and (gold := self._gold_answer(fields))
        ):
            return outcome_of(fields)
        start = [-1, *solution.last_steps.values()][-2] + 1
        answer = self.grader.extract("".join(map(own_text, solution.steps[start:])))
        return None if answer is None else self.grader.grade(gold, answer)

    def _gold_answer(self, fields: Record) -> str:
        gold = _gold(fields, self.params)
        if not (self.grader and isinstance(gold, str | int | float)):
            return ""
        answer = self.grader.extract(str(gold)) or str(gold).strip()
        return answer if self.grader.is_gold(answer) else ""

    def _labels(self, solution: Conversation, cell: object, source: str) -> list[Label]:
        labels = []
        for step, given in _by_step(solution, cell).items():
            if given is None or given != given or given == "":
                continue
            word, node = str(given).strip().lower(), solution.steps[: step + 1]
            if word == NEUTRAL or (self.zero_is_neutral and word in ("0", "0.0")):
                labels.append(Label(node, 1.0, 0, source, neutral=True))
            else:
                labels.append(Label(node, _value(word), 0, source))
        return labels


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


def _each_response(fields: Record) -> list[Record]:
    """A row with a list of responses has a list of outcomes."""
    if not (responses := _lists_responses(fields)):
        return [fields]
    outcomes = {name: fields[name] for name in outcome_columns(fields)}
    if not all(isinstance(cell, list) and len(cell) == len(responses) for cell in outcomes.values()):
        raise UnusableRowError(f"{len(responses)} responses, and not as many outcomes")
    return [
        fields | {"response": response} | {name: cell[index] for name, cell in outcomes.items()}
        for index, response in enumerate(responses)
    ]


def _lists_responses(fields: Record) -> Sequence[str]:
    lists = (cell for name in (*LIST_NAMES, *RESPONSE_NAMES) if isinstance(cell := fields.get(name), list))
    return next((cell for cell in lists if all(isinstance(each, str) for each in cell)), [])


def _gold(fields: Record, params: Prepare) -> object:
    names = [normalize_name(params.answer_column)] if params.answer_column else (*ANSWER_NAMES, *TEST_NAMES)
    golds = (fields.get(name) for name in (*names, "reward_model") if name not in outcome_columns(fields))
    return next((gold for gold in golds if gold not in (None, "")), None)


def _label_cell(fields: Record) -> object:
    return next((fields[name] for name in LABEL_NAMES if fields.get(name) is not None), None)


def _values(cell: object) -> list[Any]:
    return list(cell.values()) if isinstance(cell, dict) else cell if isinstance(cell, list) else []


def _are_ratings(cell: object) -> bool:
    """A problem's `labels` may also be its topics."""
    words = [str(label).lower() for label in _values(cell) if label is not None]
    return bool(words) and all(word in (*RATINGS, NEUTRAL, "-1", "0", "1") for word in words)
