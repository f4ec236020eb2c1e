"""The math domain: its few-shot prompt, how it reads gold answers, and how it grades."""

import re
from collections.abc import Iterable

from prmflow.config.data_stages import Mutation, PrepareParams
from prmflow.core.problem import Problem
from prmflow.core.progress import note
from prmflow.core.tree import Label, Node
from prmflow.data.problems import FEW_WORDS, FLAGS, MOSTLY, NO_FINAL_ANSWER, ROWS_CHECKED, Found
from prmflow.data.rows import Row, UnusableRowError
from prmflow.domains.domain import Domain
from prmflow.domains.math.answers import extract_answer, has_balanced_braces, normalize
from prmflow.domains.math.equivalence import compare, vote_together
from prmflow.domains.math.mistakes import mutation_labels
from prmflow.domains.math.quantities import quantity, stated_quantity

# One example for each way of combining two numbers, so that a small policy copies the layout and not an operation.
EXAMPLES = [
    (
        "A choir has 13 women and 15 men. They stand in rows of 7. How many rows do they make?",
        ["The choir has 13 + 15 = 28 singers.", "They make 28 / 7 = 4 rows.", "The answer is 4."],
    ),
    (
        "Ines has 4 trays with 6 seedlings in each. She plants 5 of them. How many seedlings does she have left?",
        ["Ines had 4 * 6 = 24 seedlings.", "Now she has 24 - 5 = 19 seedlings.", "The answer is 19."],
    ),
    (
        "Ravi had 46 tickets. He used 19 of them. Then he got 8 more. How many tickets does he have now?",
        ["After using 19, he had 46 - 19 = 27 tickets.", "Then he had 27 + 8 = 35 tickets.", "The answer is 35."],
    ),
]
THOUGHTS = [
    [("Find the number of singers.", "13 + 15 = 28"), ("Divide them into rows.", "28 / 7 = 4")],
    [("Find the number of seedlings she had.", "4 * 6 = 24"), ("Take away the planted ones.", "24 - 5 = 19")],
    [("Take away the used tickets.", "46 - 19 = 27"), ("Add the new tickets.", "27 + 8 = 35")],
]
THOUGHT_EXAMPLES = [
    (question, [*thoughts, ("State the answer.", steps[-1])])
    for (question, steps), thoughts in zip(EXAMPLES, THOUGHTS, strict=True)
]


class MathDomain(Domain):
    name = "math"
    instruction = "Reason step by step, and put your final answer within \\boxed{}."
    examples = EXAMPLES
    thought_examples = THOUGHT_EXAMPLES
    example_question = "Mia has 3 bags with 5 apples in each. She eats 2 apples. How many apples does she have left?"

    def extract(self, text: str) -> str | None:
        return extract_answer(text)

    def grade(self, gold: str, answer: str) -> bool | None:
        return compare(gold, answer)

    def same(self, a: str, b: str) -> bool:
        return vote_together(a, b)

    def mutate(self, problem: Problem, steps: Node, params: Mutation) -> list[Label]:
        return mutation_labels(problem, steps, params)

    def read_problems(
        self, rows: Iterable[Row], params: PrepareParams, skipped: list[dict[str, str]]
    ) -> list[tuple[Problem, Row]]:
        found = super().read_problems(rows, params, skipped)
        warn_of_unlikely_golds(found)
        return found

    def unchecked(self) -> Domain:
        return _UncheckedMath()

    def gold_in(self, text: str, column: str) -> str | None:
        """Of a worked solution that marks no final answer, it takes a last line that is only a number."""
        if stated := self.extract(text):
            return stated
        if not _is_worked_solution(text, column):
            return super().gold_in(text, column)
        if "\n" in text and quantity(normalize(last_line := text.rpartition("\n")[2].strip())):
            return last_line
        raise UnusableRowError(NO_FINAL_ANSWER)

    def is_gold(self, answer: str) -> bool:
        return has_balanced_braces(answer) and not ENDS_IN_AN_OPERATOR.search(answer) and super().is_gold(answer)


class _UncheckedMath(MathDomain):
    def grade(self, gold: str, answer: str) -> bool | None:
        return gold == answer or None

    def golds_agree(self, a: str, b: str) -> bool:
        return True


OF_SOLUTIONS = re.compile(r"solution|rationale|explanation|reasoning|working")
WORD = re.compile(r"(?<![\\\w{])[^\W\d_]{2,}")
CALCULATION = re.compile(
    r"\d\W{0,3}(?:[-+*/x\N{MULTIPLICATION SIGN}\N{DIVISION SIGN}]|\\[a-z]+)\W{0,3}\d[\d.,]*\W{0,2}= ?\W?\d"
)
SENTENCE_END = re.compile(r"\n|[.!?] +[A-Z]")
ENOUGH_TO_VARY = 20
LONG_WORD = re.compile(r"(?<![\\\w{])[^\W\d_]{4,}(?![\w(])")
LINK_OR_ID = re.compile(r"\w://|[^\W\d_]{3}[_/-]\d|\.(?:json|png|jpg|txt)$|^[0-9a-f-]{16,}$")

ENDS_IN_AN_OPERATOR = re.compile(r"\d[-+/^]$")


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
