"""Whether a source's gold answers can be trusted. With wrong ones, every label that follows is wrong."""

import re
from collections.abc import Sequence
from contextlib import suppress

from prmflow.config.preparation import Prepare
from prmflow.core.errors import InputError
from prmflow.core.problem import Problem
from prmflow.core.progress import note
from prmflow.data.choices import convention_of, take_choices
from prmflow.data.columns import MissingColumnError, find_columns, to_problem
from prmflow.data.rows import GOLD_NAMES, Row, UnusableRowError
from prmflow.domains import Domain
from prmflow.domains.math.domain import MathDomain
from prmflow.domains.math.grading.notation import tidy
from prmflow.domains.math.grading.quantities import stated_quantity

ROWS_CHECKED = 1000
PERHAPS_GOLD = ("label", "solution")
"""These often hold something else: a topic, a verdict, a worked solution."""
FLAGS = {"0", "1", "-1", "0.0", "1.0", "true", "false"}
MOSTLY = 0.8
ENOUGH_TO_VARY = 20
WORD = re.compile(r"(?<![\\\w{])[^\W\d_]{4,}(?![\w(])")
LINK_OR_ID = re.compile(r"\w://|[^\W\d_]{3}[_/-]\d|\.(?:json|png|jpg|txt)$|^[0-9a-f-]{16,}$")

Found = Sequence[tuple[Problem, Row]]


def with_convention(rows: Sequence[Row], params: Prepare) -> Prepare:
    """With `choice_answer` settled for these rows."""
    if params.choice_answer != "auto":
        return params
    cases = []
    for row in rows:
        with suppress(UnusableRowError, MissingColumnError):
            if choices := take_choices(dict(row.fields)):
                cases.append((row.where, row.fields.get(find_columns(row, params)[1]), choices))
    return params.model_copy(update={"choice_answer": convention_of(cases)})


def refuse_rivals(found: Found, params: Prepare, domain: Domain) -> None:
    """In a model's logged outputs, `answer` is often the model's own, and the gold stands beside it."""
    for name in () if params.answer_column else (*GOLD_NAMES, *PERHAPS_GOLD):
        both = [(problem, row) for problem, row in found if problem.answer and _has_rival(problem, row, name)]
        pairs = _answers_in(name, both[:: len(both) // ROWS_CHECKED + 1], params, domain)
        odd = [(ours, theirs, row) for ours, theirs, row in pairs if _differ(ours, theirs, domain)]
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


def warn_of_contradictions(found: Found, domain: Domain) -> None:
    """Answers that a script cut out of solutions may be mangled. The answer column still has the last word."""
    solved = [
        (each, row) for each, row in found if each.answer and each.worked_solution and "choices" not in each.extra
    ]
    sample = solved[:: len(solved) // ROWS_CHECKED + 1]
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


def warn_of_unlikely(found: Found, domain: Domain) -> None:
    """Against answers that no policy would give, every solution is wrong."""
    answered = [(problem, row) for problem, row in found if problem.answer and "choices" not in problem.extra]
    sample = answered[:: len(answered) // ROWS_CHECKED + 1] if isinstance(domain, MathDomain) else []
    flags = [each for each in sample if each[0].answer.lower() in FLAGS and not _asks_yes_or_no(each[0])]
    doubts = {
        "are neither a number nor a formula, so a solution is right only if it ends in the same words": [
            each for each in sample if _is_text(each[0].answer)
        ],
        "are letters, and their questions list no options (give those in a `choices` column)": [
            each for each in sample if _is_unexplained_letter(each[0])
        ],
        "are 0, 1, true or false, as verdicts on solutions would be": flags if len(sample) >= ENOUGH_TO_VARY else [],
    }
    for doubt, odd in doubts.items():
        if len(odd) > MOSTLY * len(sample):
            problem, row = odd[0]
            note(
                f"warning: {row.where}: the answer is {problem.answer!r:.60}. Of {len(sample)} answers that were "
                f"checked, {len(odd)} {doubt}. If another column holds the answers, name it in prepare.answer_column."
            )
            return


def _has_rival(problem: Problem, row: Row, name: str) -> bool:
    """The column that was taken is not among a problem's others."""
    cell = row.fields.get(name) if name in problem.extra else None
    return cell not in (None, "") and (name in GOLD_NAMES or len(str(cell).split()) <= 3)


def _answers_in(name: str, found: Found, params: Prepare, domain: Domain) -> list[tuple[str, str, Row]]:
    """Each problem's answer, and what it would be by the column `name`."""
    pairs = []
    with suppress(InputError):  # Numbers that could name any choice contradict nothing.
        params = with_convention([row for _, row in found], params.model_copy(update={"answer_column": name}))
        for problem, row in found:
            with suppress(UnusableRowError):
                pairs.append((problem.answer, to_problem(row, params, domain).answer, row))
    return [pair for pair in pairs if pair[1]]


def _differ(ours: str, theirs: str, domain: Domain) -> bool:
    return domain.grade(ours, theirs) is False and domain.grade(theirs, ours) is False


def _is_text(answer: str) -> bool:
    text = tidy(answer)
    if stated_quantity(text) or text.lower() in ("true", "false"):
        return False
    words = len(WORD.findall(text))
    return bool(LINK_OR_ID.search(text)) or words > 2 or (words > 0 and not re.search(r"[\d\\^=]", text))


def _is_unexplained_letter(problem: Problem) -> bool:
    return re.fullmatch(r"\(?[A-E]\)?", problem.answer) is not None and not all(
        re.search(rf"(?i)\b{letter}\s?[).:}}\]]", problem.question) for letter in "AB"
    )


def _asks_yes_or_no(problem: Problem) -> bool:
    return problem.answer.isalpha() and re.search(r"(?i)\b(?:true|false)\b", problem.question) is not None
