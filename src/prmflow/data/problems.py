"""Converting one source's rows to problems. A row that cannot be used is listed with the reason."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice

from prmflow.config.preparation import Prepare
from prmflow.core.errors import InputError
from prmflow.core.problem import Problem
from prmflow.core.progress import beat, note
from prmflow.data.columns import MissingColumnError, flat_row, to_problem
from prmflow.data.golds import ROWS_CHECKED, check_other_gold_columns, warn_of_contradictions, with_convention
from prmflow.data.labels.logs import is_log
from prmflow.data.protocol import Grader
from prmflow.data.rows import Row, UnusableRowError
from prmflow.data.unused import how_to_name_labels, seems_labelled, unused_columns


def usable_problems(
    source: Iterable[Row], params: Prepare, grader: Grader, skipped: list[dict[str, str]]
) -> list[tuple[Problem, Row]]:
    rows = list(map(flat_row, source))
    found = read_rows(rows, partial(to_problem, params=with_convention(rows, params), grader=grader), skipped)
    check_other_gold_columns(found, params, grader)
    warn_of_contradictions(found, grader)
    if labelled := next((row for _, row in islice(found, ROWS_CHECKED) if seems_labelled(row)), None):
        unused = ", ".join(unused_columns(problem for problem, _ in found))
        note(
            f"warning: {labelled.where} was read as a problem with no step labels, and these columns were not used: "
            f"{unused:.300}. {how_to_name_labels()}"
        )
    as_logs = params.model_copy(update={"prefer_outcomes": True})
    if found and found[0][0].answer and is_log(rows[0].fields, as_logs):
        note(
            f"{rows[0].where} has an answer, so it was read as a problem. To learn from its reply and outcome "
            "as a log, use --preset logs, or set prepare.prefer_outcomes to true."
        )
    return found


def read_rows(
    rows: list[Row], read: Callable[[Row], Problem], skipped: list[dict[str, str]]
) -> list[tuple[Problem, Row]]:
    found, lacking = [], list[MissingColumnError]()
    for row in rows:
        beat()
        try:
            found.append((read(row), row))
        except UnusableRowError as reason:
            skipped.append({"where": row.where, "reason": str(reason)})
        except MissingColumnError as error:
            skipped.append({"where": row.where, "reason": f"no {error.role}"})
            lacking.append(error.with_traceback(None))
    if lacking and len(lacking) == len(rows):
        raise InputError(f"{lacking[0]} {how_to_name_labels()}") if seems_labelled(rows[0]) else lacking[0]
    return found
