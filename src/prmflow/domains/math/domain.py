"""The math domain."""

import re
from collections.abc import Iterable

from prmflow.config.annotation import Mutation
from prmflow.config.preparation import Prepare
from prmflow.core.problem import Problem
from prmflow.core.tree import Label, Node
from prmflow.data.rows import Row
from prmflow.domains.domain import Domain
from prmflow.domains.math import reading
from prmflow.domains.math.grading.answers import extract_answer, has_balanced_braces
from prmflow.domains.math.grading.equivalence import compare, vote_together
from prmflow.domains.math.mutation import mutation_labels
from prmflow.domains.math.prompt import EXAMPLES, THOUGHT_EXAMPLES

ENDS_IN_AN_OPERATOR = re.compile(r"\d[-+/^]$")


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
        self, rows: Iterable[Row], params: Prepare, skipped: list[dict[str, str]]
    ) -> list[tuple[Problem, Row]]:
        found = super().read_problems(rows, params, skipped)
        reading.warn_of_unlikely_golds(found)
        return found

    def unchecked(self) -> Domain:
        return _UncheckedMath()

    def gold_in(self, text: str, column: str) -> str | None:
        return self.extract(text) or reading.last_line_of_solution(text, column) or super().gold_in(text, column)

    def is_gold(self, answer: str) -> bool:
        return has_balanced_braces(answer) and not ENDS_IN_AN_OPERATOR.search(answer) and super().is_gold(answer)


class _UncheckedMath(MathDomain):
    def grade(self, gold: str, answer: str) -> bool | None:
        return gold == answer or None

    def golds_agree(self, a: str, b: str) -> bool:
        return True
