"""What a domain is. `domain` in params.yaml names one."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

from prmflow.config.annotation import Mutation
from prmflow.config.params import Params
from prmflow.config.preparation import Prepare
from prmflow.config.sampling import Policy
from prmflow.core.files import Record
from prmflow.core.problem import Problem
from prmflow.core.tree import Label, Node
from prmflow.data.collection import Collection, add_problems_to_sample, read_sources
from prmflow.data.golds import stated_gold
from prmflow.data.problems import usable_problems
from prmflow.data.rows import Row
from prmflow.domains.grading import answer_or_choice, response_check
from prmflow.domains.prompt import Prompt


class Domain(ABC):
    """A new one needs `extract` and `grade`. The rest suits any problem that ends in a short answer.

    Its methods may block, and are called from any thread.
    """

    name = ""
    """As params.yaml gives it. Stored samples are kept under it."""
    instruction = "Reason step by step, and end with your final answer."
    """Follows the question in a chat prompt."""
    examples: Sequence[tuple[str, Sequence[str]]] = ()
    """Questions with their worked steps, for a few-shot prompt."""
    thought_examples: Sequence[tuple[str, Sequence[tuple[str, str]]]] = ()
    """The same, with each step as a thought and an expression. Only `thought_expression` steps need them."""
    example_question = "Your question"
    """For the `prmflow solve` that a run suggests."""
    is_preformatted = False
    """The solution is itself the answer, and its white space matters: the model reads it, and the report keeps it."""
    grades_mutants = False
    """Mutants are run and not presumed wrong. One that passes is neutral, and held-out references are mutated too."""

    @classmethod
    def from_params(cls, params: Params) -> Self:
        return cls()

    def conflicts(self, params: Params) -> Iterable[str]:
        """Reasons why it cannot work with these parameters, each with its remedy."""
        return ()

    def check_machine(self) -> None:  # noqa: B027
        """Raises before a run if this machine lacks something that grading needs."""

    # Prompting, and splitting into steps

    def prompt(self, policy: Policy) -> Prompt:
        return Prompt(policy, self)

    # Grading

    @abstractmethod
    def extract(self, text: str) -> str | None:
        """The final answer that `text` states, or None if it states none."""

    @abstractmethod
    def grade(self, gold: str, answer: str) -> bool | None:
        """Whether `answer` is right, or None if the check timed out."""

    def same(self, a: str, b: str) -> bool:
        """Whether two answers vote together. It is asked of every pair of a problem's distinct answers."""
        return bool(self.grade(a, b))

    def answer_of(self, problem: Problem, steps: Node) -> str | None:
        """What is graded of a finished solution."""
        return answer_or_choice(problem, steps, self)

    def row_check(self, row: Row) -> Callable[[], Record]:
        """For `prmflow grade`: refuses a bad row at once, and returns the work of grading a good one."""
        return response_check(row, self)

    # Mutation

    def mutate(self, problem: Problem, steps: Node, params: Mutation) -> list[Label]:
        """Labels for a right solution's steps, and for wrong versions of them. Empty if none can be made."""
        return []

    async def mutate_reference(self, problem: Problem, params: Mutation, counts: Counter[str]) -> list[Label]:
        labels = self.mutate(problem, problem.worked_steps, params)
        kinds = ["positive" if label.value else "negative" for label in labels]
        counts.update(kinds or ["references_without_arithmetic"])
        return labels

    # Reading data

    def read_problems(
        self, rows: Iterable[Row], params: Prepare, skipped: list[dict[str, str]]
    ) -> list[tuple[Problem, Row]]:
        """Each row gives a problem, or is added to `skipped` with the reason."""
        return usable_problems(rows, params, self, skipped)

    def try_reading(self, rows: Iterator[Row], params: Prepare, name: object) -> None:
        """For `prmflow init`: raises if these rows cannot be used. It must be quick, and run nothing."""
        read_sources([rows], params, self, name)

    def gold_in(self, text: str, column: str) -> str | None:
        """The final answer of a worked solution in the answer's column. None if `text` is an answer as it stands."""
        return stated_gold(text, column, self)

    def is_gold(self, answer: str) -> bool:
        return bool(self.grade(answer, answer))

    def golds_agree(self, a: str, b: str) -> bool:
        """Whether two rows that ask one question can both be right."""
        return bool(self.grade(a, b))

    def complete(self, collection: Collection, params: Prepare) -> None:
        """Has the last word on the problems, once all files are read."""
        add_problems_to_sample(collection, params)
