"""Checking a source's gold answers, since wrong ones would make every label wrong."""

from collections.abc import Sequence
from contextlib import suppress

from prmflow.config.preparation import Prepare
from prmflow.core.errors import InputError
from prmflow.core.problem import Problem
from prmflow.core.progress import note
from prmflow.data.choices import convention_of, take_choices
from prmflow.data.columns import MissingColumnError, find_columns, to_problem
from prmflow.data.protocol import Grader
from prmflow.data.rows import GOLD_NAMES, Row, UnusableRowError

ROWS_CHECKED = 1000
FEW_WORDS = 3
PERHAPS_GOLD = ("label", "solution")
"""Columns that may hold the gold answer, but often hold a topic, a verdict or a worked solution."""
FLAGS = {"0", "1", "-1", "0.0", "1.0", "true", "false"}
MOSTLY = 0.8
NO_FINAL_ANSWER = "a solution that states no final answer"

Found = Sequence[tuple[Problem, Row]]


def stated_gold(text: str, column: str, grader: Grader) -> str | None:
    """Extracts the final answer if the answer column holds a worked solution. None if `text` is already one."""
    if stated := grader.extract(text):
        return stated
    is_long = column in ("solution", "output") and len(text.split()) > FEW_WORDS
    if is_long or "\\boxed" in text or "####" in text:
        raise UnusableRowError(NO_FINAL_ANSWER)
    return None


def with_convention(rows: Sequence[Row], params: Prepare) -> Prepare:
    """`params` with `choice_answer: auto` resolved for these rows."""
    if params.choice_answer != "auto":
        return params
    cases = []
    for row in rows:
        with suppress(UnusableRowError, MissingColumnError):
            if choices := take_choices(dict(row.fields)):
                cases.append((row.where, row.fields.get(find_columns(row, params)[1]), choices))
    return params.model_copy(update={"choice_answer": convention_of(cases)})


def check_other_gold_columns(found: Found, params: Prepare, grader: Grader) -> None:
    """Raises if another column could be the gold answer and disagrees. In logs, `answer` is often the model's own."""
    for name in () if params.answer_column else (*GOLD_NAMES, *PERHAPS_GOLD):
        both = [(problem, row) for problem, row in found if problem.answer and _has_other_gold(problem, row, name)]
        pairs = _answers_in(name, both[:: len(both) // ROWS_CHECKED + 1], params, grader)
        odd = [(ours, theirs, row) for ours, theirs, row in pairs if _differ(ours, theirs, grader)]
        if name in PERHAPS_GOLD and (
            len(odd) > MOSTLY * len(pairs) or all(theirs.lower() in FLAGS for _, theirs, _ in pairs)
        ):
            continue
        if odd:
            ours, theirs, row = odd[0]
            taken = find_columns(row, params)[1]
            raise InputError(
                f"{row.where}: the gold answer may be {ours!r:.40} in `{taken}`, or {theirs!r:.40} in `{name}`. The "
                f"two columns differ in {len(odd)} of {len(pairs)} rows that were checked. Say which with `--set "
                f"prepare.answer_column={name}` or `={taken}`, or remove the other column."
            )


def warn_of_contradictions(found: Found, grader: Grader) -> None:
    """Warns if answers disagree with their solutions, as when a script mangled them. The answer column still wins."""
    solved = [
        (each, row) for each, row in found if each.answer and each.worked_solution and "choices" not in each.extra
    ]
    sample = solved[:: len(solved) // ROWS_CHECKED + 1]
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


def _has_other_gold(problem: Problem, row: Row, name: str) -> bool:
    """Whether the unused column `name` holds something that could be the answer."""
    cell = row.fields.get(name) if name in problem.extra else None
    return cell not in (None, "") and (name in GOLD_NAMES or len(str(cell).split()) <= 3)


def _answers_in(name: str, found: Found, params: Prepare, grader: Grader) -> list[tuple[str, str, Row]]:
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
