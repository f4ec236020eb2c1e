"""Converting one source's rows to problems. A row that cannot be used is listed with the reason."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice

from prmflow.config.preparation import Prepare
from prmflow.core.errors import InputError
from prmflow.core.problem import LOGGED, Problem
from prmflow.core.progress import note
from prmflow.data.columns import STORY_NAMES, MissingColumnError, flat_row, to_problem
from prmflow.data.formats import known_formats
from prmflow.data.golds import (
    ROWS_CHECKED,
    check_golds_are_no_replies,
    check_other_gold_columns,
    warn_of_contradictions,
    with_convention,
)
from prmflow.data.leftovers import how_to_label, seems_labelled, usable
from prmflow.data.logs import is_log
from prmflow.data.marks import COLUMNS
from prmflow.data.protocol import Grader
from prmflow.data.rows import Row, UnusableRowError

READ = ("solution", "steps", "choices", "group", "numbers", *STORY_NAMES, LOGGED, *COLUMNS)


def usable_problems(
    source: Iterable[Row], params: Prepare, grader: Grader, skipped: list[dict[str, str]]
) -> list[tuple[Problem, Row]]:
    rows = list(map(flat_row, source))
    found = read_rows(rows, partial(to_problem, params=with_convention(rows, params), grader=grader), skipped)
    check_golds_are_no_replies(found, params, grader)
    check_other_gold_columns(found, params, grader)
    warn_of_contradictions(found, grader)
    if labelled := next((row for _, row in islice(found, ROWS_CHECKED) if seems_labelled(row.fields)), None):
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
        raise (
            InputError(f"{lacking[0]} {_how_to_name_labels(rows[0])}") if seems_labelled(rows[0].fields) else lacking[0]
        )
    return found


def unused_columns(problems: Iterable[Problem]) -> list[str]:
    return list(dict.fromkeys(name for problem in problems for name in problem.extra if name not in READ))


def _how_to_name_labels(row: Row) -> str:
    formats = f"If the file holds step labels, give its columns the names of one of these formats: {known_formats()}."
    return f"{how_to_label(row.fields)} {formats}".lstrip()
