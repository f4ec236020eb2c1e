"""One source's rows as problems. Each row gives a problem, or is listed with the reason why not."""

from collections.abc import Iterable
from contextlib import suppress

from prmflow.config.preparation import Prepare
from prmflow.data.choices import convention_of, take_choices
from prmflow.data.columns import MissingColumnError, find_columns, flat_row, to_problem
from prmflow.data.rows import Row, UnusableRowError
from prmflow.data.tasks import faults, to_task
from prmflow.domains import CodeDomain, Domain
from prmflow.problem import Problem
from prmflow.progress import beat, note

SOLUTIONS_CHECKED = 1000


def usable_problems(
    source: Iterable[Row], params: Prepare, domain: Domain, skipped: list[dict[str, str]]
) -> list[tuple[Problem, Row]]:
    is_code, found, lacking = isinstance(domain, CodeDomain), [], list[MissingColumnError]()
    rows = list(source if is_code else map(flat_row, source))
    if params.choice_answer == "auto" and not is_code:
        params = params.model_copy(update={"choice_answer": convention_of(_multiple_choices(rows, params))})
    for row in rows:
        beat()
        try:
            problem = to_task(row, params) if is_code else to_problem(row, params, domain)
            found.append((problem, Row({}, row.where, row.in_test_split)))
        except UnusableRowError as reason:
            skipped.append({"where": row.where, "reason": str(reason)})
        except MissingColumnError as error:
            skipped.append({"where": row.where, "reason": f"no {error.role}"})
            lacking.append(error.with_traceback(None))
    if lacking and len(lacking) == len(rows):
        raise lacking[0]
    if not isinstance(domain, CodeDomain):
        _warn_of_contradictions(found, domain)
        return found
    checked = list(zip(found, faults([task for task, _ in found], domain.sandbox), strict=True))
    skipped += [{"where": row.where, "reason": fault} for (_, row), fault in checked if fault]
    return [each for each, fault in checked if not fault]


def _warn_of_contradictions(found: list[tuple[Problem, Row]], domain: Domain) -> None:
    """Answers that a script cut out of solutions may be mangled. The answer column still has the last word."""
    solved = [
        (each, row) for each, row in found if each.answer and each.worked_solution and "choices" not in each.extra
    ]
    sample = solved[:: len(solved) // SOLUTIONS_CHECKED + 1]
    odd = [
        f"{row.where}: the answer is {problem.answer!r:.60}, and its solution ends in {stated!r:.60}"
        for problem, row in sample
        if (stated := domain.extract(problem.worked_solution)) and domain.grade(problem.answer, stated) is False
    ]
    if odd:
        note(
            f"warning: {odd[0]}. The two differ in {len(odd)} of {len(sample)} rows that were checked. To take the "
            "solutions' answers, set prepare.answer_column to solution."
        )


def _multiple_choices(rows: Iterable[Row], params: Prepare) -> Iterable[tuple[str, object, list[str]]]:
    for row in rows:
        with suppress(UnusableRowError, MissingColumnError):
            if choices := take_choices(dict(row.fields)):
                yield row.where, row.fields.get(find_columns(row, params)[1]), choices
