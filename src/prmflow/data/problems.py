"""One source's rows as problems. Gold answers are checked, since wrong ones would make every label wrong."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

from prmflow.config.data_stages import PrepareParams
from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.problem import LOGGED, Problem
from prmflow.core.progress import note
from prmflow.data.columns import STORY_NAMES, MissingColumnError, find_columns, flat_row, to_problem, with_convention
from prmflow.data.formats import known_formats
from prmflow.data.logs import is_log
from prmflow.data.outcomes import (
    OF_OUTCOMES,
    OF_STEPS,
    REWARD_NAMES,
    UNKNOWN,
    VERDICT_WORDS,
    YES_OR_NO,
    how_to_label,
    stated_outcomes,
)
from prmflow.data.records import cells_in
from prmflow.data.rows import GOLD_NAMES, SPLIT_NAMES, Grader, Row, UnusableRowError, usable
from prmflow.data.step_labels import SHEPHERD_TAG

ROWS_CHECKED = 1000
FEW_WORDS = 3
PERHAPS_GOLD = ("label", "solution")
"""Columns that may hold the gold answer, but often hold a topic, a verdict or a worked solution."""
FLAGS = {"0", "1", "-1", "0.0", "1.0", "true", "false"}
PERHAPS_REPLY = ("answer", "final_answer", "output", "result", "solution")
SCALES = (*REWARD_NAMES, "rating", "stars", "feedback", "user_rating", "user_feedback")
OF_CALLS = ("model", "model_name", "usage", "finish_reason", "latency", "latency_ms", "completion_tokens")
OF_VERDICTS = re.compile(r"label|rating|reward|verdict|annotation|value|correct")
MOSTLY = 0.8
NO_FINAL_ANSWER = "a solution that states no final answer"

Found = Sequence[tuple[Problem, Row]]

USED_NAMES = ("solution", "steps", "choices", "group", "numbers", *STORY_NAMES, LOGGED, *SPLIT_NAMES)


def usable_problems(
    source: Iterable[Row], params: PrepareParams, grader: Grader, skipped: list[dict[str, str]]
) -> list[tuple[Problem, Row]]:
    rows = list(map(flat_row, source))
    found = read_rows(rows, partial(to_problem, params=with_convention(rows, params), grader=grader), skipped)
    _check_golds_are_no_replies(found, params, grader)
    _check_other_gold_columns(found, params, grader)
    _warn_of_contradictions(found, grader)
    if labelled := next((row for _, row in islice(found, ROWS_CHECKED) if _seems_labelled(row.fields)), None):
        unused = ", ".join(unused_columns(problem for problem, _ in found))
        note(
            f"warning: {labelled.where} was read as a problem with no step labels, and these columns were not used: "
            f"{unused:.300}. {_how_to_name_labels(labelled)}"
        )
    as_logs = params.model_copy(update={"prefer_outcomes": True})
    if found and found[0][0].answer and is_log(rows[0].fields, as_logs):
        note(
            f"{rows[0].where} has an answer, so it was read as a problem. To learn from its reply "
            "as a log, use --preset logs, or set prepare.prefer_outcomes to true."
        )
    return found


def read_rows(
    rows: list[Row], read: Callable[[Row], Problem], skipped: list[dict[str, str]]
) -> list[tuple[Problem, Row]]:
    """A file is refused if all its rows lack a column."""
    lacking = list[MissingColumnError]()

    def read_or_skip(row: Row) -> Problem:
        try:
            return read(row)
        except MissingColumnError as error:
            lacking.append(error.with_traceback(None))
            raise UnusableRowError(f"no {error.role}") from None

    found = list(usable(rows, read_or_skip, skipped))
    if lacking and len(lacking) == len(rows):
        error = lacking[0]
        raise InputError(f"{error} {_how_to_name_labels(rows[0])}") if _seems_labelled(rows[0].fields) else error
    return found


def stated_gold(text: str, column: str, grader: Grader) -> str | None:
    """Extracts the final answer if the answer column holds a worked solution. None if `text` is already one."""
    if stated := grader.extract(text):
        return stated
    is_long = column in ("solution", "output") and len(text.split()) > FEW_WORDS
    if is_long or "\\boxed" in text or "####" in text:
        raise UnusableRowError(NO_FINAL_ANSWER)
    return None


def unused_columns(problems: Iterable[Problem]) -> list[str]:
    return list(dict.fromkeys(name for problem in problems for name in problem.extra if name not in USED_NAMES))


def _check_golds_are_no_replies(found: Found, params: PrepareParams, grader: Grader) -> None:
    """Raises if the answers may be a model's, since other columns rate them or tell of the call that made them."""
    answered = [(problem, row) for problem, row in found[:ROWS_CHECKED] if problem.answer]
    if not answered and (name := _rating_column(found[:ROWS_CHECKED], ())):
        raise InputError(
            f"{found[0][1].where}: no row has a gold answer or an outcome, and `{name}` was not used. If it says "
            f"whether a response passed, name it with `--set prepare.outcome_column={name}`."
        )
    if params.answer_column or not answered or (column := find_columns(answered[0][1], params)[1]) not in PERHAPS_REPLY:
        return
    if name := _failing_column(answered, grader) if LOGGED in answered[0][0].extra else _rating_column(answered):
        raise InputError(
            f"{answered[0][1].where}: beside `{name}`, `{column}` may hold a model's replies, and no gold answers. "
            f"If it does, rename it to `response`, and name any outcome with `--set prepare.outcome_column=NAME`. "
            f"If it is the gold answer, say so with `--set prepare.answer_column={column}`."
        )


def _rating_column(found: Found, telling: Sequence[str] = OF_CALLS) -> str | None:
    cells = defaultdict[str, set[str]](set)
    for problem, _ in found:
        for path, cell in cells_in(problem.extra):
            cells[path] |= {str(cell).strip().lower()} - set(UNKNOWN)
    for path, own in cells.items():
        name, are_flags = path.rpartition(".")[2], own <= {*FLAGS, *YES_OR_NO}
        is_uniform = len(own) < 2 and not own & {"false", "no", "fail", "failed", "wrong", "incorrect", "bad"}
        is_rating = own <= VERDICT_WORDS.keys() or (OF_OUTCOMES.search(path) and (are_flags or name in SCALES))
        if own and (name in telling or (is_rating and not is_uniform)):
            return path
    return None


def _failing_column(found: Found, grader: Grader) -> str | None:
    """A response that failed cannot end in the gold answer. If most do, the column only repeats their answers."""
    failed = [
        (name, grader.grade(problem.answer, grader.extract(problem.extra.get(LOGGED, [""])[0]) or ""))
        for problem, row in found
        for name, passed in stated_outcomes(row.fields).items()
        if not passed and name not in REWARD_NAMES
    ]
    return failed[0][0] if 2 * sum(bool(agrees) for _, agrees in failed) > len(failed) else None


def _check_other_gold_columns(found: Found, params: PrepareParams, grader: Grader) -> None:
    """Raises if another column could be the gold answer and disagrees. In logs, `answer` is often the model's own."""
    for name in () if params.answer_column else (*GOLD_NAMES, *PERHAPS_GOLD):
        both = [(problem, row) for problem, row in found if problem.answer and _has_other_gold(problem, row, name)]
        pairs = _answers_in(name, _sample(both), params, grader)
        odd = [(ours, theirs, row) for ours, theirs, row in pairs if _differ(ours, theirs, grader)]
        is_unrelated = len(odd) > MOSTLY * len(pairs) or all(theirs.lower() in FLAGS for _, theirs, _ in pairs)
        if odd and not (name in PERHAPS_GOLD and is_unrelated):
            ours, theirs, row = odd[0]
            taken = find_columns(row, params)[1]
            raise InputError(
                f"{row.where}: the gold answer may be {ours!r:.40} in `{taken}`, or {theirs!r:.40} in `{name}`. The "
                f"two columns differ in {len(odd)} of {len(pairs)} rows that were checked. Say which with `--set "
                f"prepare.answer_column={name}` or `={taken}`, or remove the other column."
            )


def _has_other_gold(problem: Problem, row: Row, name: str) -> bool:
    """Whether the unused column `name` holds something that could be the answer."""
    cell = row.fields.get(name) if name in problem.extra else None
    return cell not in (None, "") and (name in GOLD_NAMES or len(str(cell).split()) <= FEW_WORDS)


def _answers_in(name: str, found: Found, params: PrepareParams, grader: Grader) -> list[tuple[str, str, Row]]:
    """Each problem's answer, and what it would be by the column `name`."""
    pairs = []
    with suppress(InputError):  # Numbers that could name any choice contradict nothing.
        params = with_convention([row for _, row in found], params.model_copy(update={"answer_column": name}))
        for problem, row in found:
            with suppress(UnusableRowError):
                pairs.append((problem.answer, to_problem(row, params, grader).answer, row))
    return [pair for pair in pairs if pair[1]]


def _differ(ours: str, theirs: str, grader: Grader) -> bool:
    return grader.grade(ours, theirs) is False and grader.grade(theirs, ours) is False


def _warn_of_contradictions(found: Found, grader: Grader) -> None:
    """Warns if answers disagree with their solutions, as when a script mangled them. The answer column still wins."""
    solved = [(own, row) for own, row in found if own.answer and own.worked_solution and "choices" not in own.extra]
    sample = _sample(solved)
    odd = [
        f"{row.where}: the answer is {problem.answer!r:.60}, and its solution ends in {stated!r:.60}"
        for problem, row in sample
        if (stated := grader.extract(problem.worked_solution)) and grader.grade(problem.answer, stated) is False
    ]
    if odd:
        note(
            f"warning: {odd[0]}. The two differ in {len(odd)} of {len(sample)} rows that were checked. To take the "
            "solutions' answers, set prepare.answer_column to solution."
        )


def _sample(found: Found) -> Found:
    return found[:: len(found) // ROWS_CHECKED + 1]


def _seems_labelled(fields: Record) -> bool:
    """Whether a row that is in no known format may hold step labels all the same."""
    has_steps = any(
        (isinstance(cell, str) and f" {SHEPHERD_TAG}\n" in f"{cell}\n")
        or (cell and re.search("steps|step_|_step", name))
        for name, cell in fields.items()
    )
    verdicts = [cell for name, cell in fields.items() if OF_VERDICTS.search(name) and not isinstance(cell, dict)]
    has_list = any(str(cell).startswith("[") for cell in verdicts)
    is_marked = bool(verdicts) or any(map(OF_STEPS.search, fields))
    return (has_steps and is_marked) or (has_list and any(re.search("label|rating", name) for name in fields))


def _how_to_name_labels(row: Row) -> str:
    formats = f"If the file holds step labels, give its columns the names of one of these formats: {known_formats()}."
    return f"{how_to_label(row.fields)} {formats}".lstrip()
