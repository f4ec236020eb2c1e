"""Reading gold answers from math data, and warning of those that do not look like math."""

import re

from prmflow.core.problem import Problem
from prmflow.core.progress import note
from prmflow.data.golds import FEW_WORDS, FLAGS, MOSTLY, NO_FINAL_ANSWER, ROWS_CHECKED, Found
from prmflow.data.rows import UnusableRowError
from prmflow.domains.math.grading.notation import normalize
from prmflow.domains.math.grading.quantities import quantity, stated_quantity

OF_SOLUTIONS = re.compile(r"solution|rationale|explanation|reasoning|working")
WORD = re.compile(r"(?<![\\\w{])[^\W\d_]{2,}")
CALCULATION = re.compile(
    r"\d\W{0,3}(?:[-+*/x\N{MULTIPLICATION SIGN}\N{DIVISION SIGN}]|\\[a-z]+)\W{0,3}\d[\d.,]*\W{0,2}= ?\W?\d"
)
SENTENCE_END = re.compile(r"\n|[.!?] +[A-Z]")
ENOUGH_TO_VARY = 20
LONG_WORD = re.compile(r"(?<![\\\w{])[^\W\d_]{4,}(?![\w(])")
LINK_OR_ID = re.compile(r"\w://|[^\W\d_]{3}[_/-]\d|\.(?:json|png|jpg|txt)$|^[0-9a-f-]{16,}$")


def last_line_of_solution(text: str, column: str) -> str | None:
    """The last line of a worked solution that marks no final answer. None if `text` is not a worked solution."""
    if not _is_worked_solution(text, column):
        return None
    if "\n" in text and quantity(normalize(last_line := text.rpartition("\n")[2].strip())):
        return last_line
    raise UnusableRowError(NO_FINAL_ANSWER)


def _is_worked_solution(text: str, column: str) -> bool:
    if len(text.split()) <= FEW_WORDS or stated_quantity(normalize(text.replace("\n", ". "))):
        return False
    words, has_parts = len(WORD.findall(text)), SENTENCE_END.search(text) is not None
    if CALCULATION.search(text):
        return has_parts or words > FEW_WORDS
    if OF_SOLUTIONS.search(column):
        return words > FEW_WORDS
    return has_parts and words > 3 * FEW_WORDS and re.search(r"\d", text) is not None


def warn_of_unlikely_golds(found: Found) -> None:
    """Warns if most gold answers are ones that no policy would give, since every solution would then be wrong."""
    answered = [(problem, row) for problem, row in found if problem.answer and "choices" not in problem.extra]
    sample = answered[:: len(answered) // ROWS_CHECKED + 1]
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


def _is_text(answer: str) -> bool:
    text = normalize(answer)
    if stated_quantity(text) or text.lower() in ("true", "false"):
        return False
    words = len(LONG_WORD.findall(text))
    return bool(LINK_OR_ID.search(text)) or words > 2 or (words > 0 and not re.search(r"[\d\\^=]", text))


def _is_unexplained_letter(problem: Problem) -> bool:
    return re.fullmatch(r"\(?[A-E]\)?", problem.answer) is not None and not all(
        re.search(rf"(?i)\b{letter}\s?[).:}}\]]", problem.question) for letter in "AB"
    )


def _asks_yes_or_no(problem: Problem) -> bool:
    return problem.answer.isalpha() and re.search(r"(?i)\b(?:true|false)\b", problem.question) is not None
