"""One source's rows as problems. Each row gives a problem, or is listed with the reason why not."""

from collections.abc import Iterable
from itertools import islice

from prmflow.config.preparation import Prepare
from prmflow.core.errors import InputError
from prmflow.core.problem import Problem
from prmflow.core.progress import beat, note
from prmflow.data.columns import MissingColumnError, flat_row, to_problem
from prmflow.data.golds import ROWS_CHECKED, refuse_rivals, warn_of_contradictions, warn_of_unlikely, with_convention
from prmflow.data.rows import Row, UnusableRowError
from prmflow.data.unused import how_to_name_labels, seems_labelled, unused_columns
from prmflow.domains import CodeDomain, Domain
from prmflow.domains.code.reading import faults, to_task


def usable_problems(
    source: Iterable[Row], params: Prepare, domain: Domain, skipped: list[dict[str, str]]
) -> list[tuple[Problem, Row]]:
    if isinstance(domain, CodeDomain):
        found = _problems(list(source), params, domain, skipped)
        checked = list(zip(found, faults([task for task, _ in found], domain.sandbox), strict=True))
        skipped += [{"where": row.where, "reason": fault} for (_, row), fault in checked if fault]
        return [each for each, fault in checked if not fault]
    rows = list(map(flat_row, source))
    found = _problems(rows, with_convention(rows, params), domain, skipped)
    refuse_rivals(found, params, domain)
    warn_of_contradictions(found, domain)
    warn_of_unlikely(found, domain)
    if labelled := next((row for _, row in islice(found, ROWS_CHECKED) if seems_labelled(row)), None):
        unused = ", ".join(unused_columns(problem for problem, _ in found))
        note(
            f"warning: {labelled.where} was read as a problem with no step labels, and these columns were not used: "
            f"{unused:.300}. {how_to_name_labels()}"
        )
    return found


def _problems(
    rows: list[Row], params: Prepare, domain: Domain, skipped: list[dict[str, str]]
) -> list[tuple[Problem, Row]]:
    is_code, found, lacking = isinstance(domain, CodeDomain), [], list[MissingColumnError]()
    for row in rows:
        beat()
        try:
            found.append((to_task(row, params) if is_code else to_problem(row, params, domain), row))
        except UnusableRowError as reason:
            skipped.append({"where": row.where, "reason": str(reason)})
        except MissingColumnError as error:
            skipped.append({"where": row.where, "reason": f"no {error.role}"})
            lacking.append(error.with_traceback(None))
    if lacking and len(lacking) == len(rows):
        raise InputError(f"{lacking[0]} {how_to_name_labels()}") if seems_labelled(rows[0]) else lacking[0]
    return found
