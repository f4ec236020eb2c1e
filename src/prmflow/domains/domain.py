"""The base class of a domain, which owns prompts, grading, mutation and reading data, and loading the one in use."""

import ast
import inspect
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, is_dataclass, replace
from typing import Self

from prmflow.config.data_stages import Mutation, PolicyParams, PrepareParams
from prmflow.config.params import Params
from prmflow.config.plugins import DOMAINS, load_method
from prmflow.core.completions import Completion, Request
from prmflow.core.errors import InputError
from prmflow.core.files import Record, digest
from prmflow.core.problem import Problem
from prmflow.core.tree import ROOT, Label, Node, Rollout
from prmflow.data.collection import Collection, add_problems_to_sample, read_sources
from prmflow.data.problems import stated_gold, usable_problems
from prmflow.data.rows import Row
from prmflow.domains.grading import as_letter, response_check, stated_answer
from prmflow.domains.prompt import Prompt

QUESTION, START = "<question>", ("<step>\n",)


class Domain(ABC):
    """A subclass needs `extract` and `grade`. The defaults suit any problem that ends in a short answer.

    Its methods may block, and are called from any thread.
    """

    name = ""
    """The domain's name in params.yaml. Stored samples are keyed by it, and a plugin's also by its prompt."""
    instruction = "Reason step by step, and end with your final answer."
    """Follows the question in a chat prompt."""
    examples: Sequence[tuple[str, Sequence[str]]] = ()
    """Questions with their worked steps, for a few-shot prompt."""
    thought_examples: Sequence[tuple[str, Sequence[tuple[str, str]]]] = ()
    """The same, with each step as a thought and an expression. Only `thought_expression` steps need them."""
    example_question = "Your question"
    """Shown in the `prmflow solve` command that a run suggests at its end."""
    is_preformatted = False
    """The solution itself is the answer, and its white space is kept for the model and in the report."""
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

    def prompt(self, policy: PolicyParams) -> Prompt:
        return Prompt(policy, self)

    # Grading

    @abstractmethod
    def extract(self, text: str) -> str | None:
        """The final answer that `text` states, or None if it states none."""

    @abstractmethod
    def grade(self, gold: str, answer: str) -> bool | None:
        """Whether `answer` is right, or None if the check timed out."""

    def same(self, a: str, b: str) -> bool:
        """Whether two answers count as one in a vote. Called for every pair of a problem's distinct answers."""
        return bool(self.grade(a, b))

    def answer_of(self, problem: Problem, steps: Node) -> str | None:
        """The part of a finished solution that is graded."""
        answer, choices = stated_answer(steps, self), problem.extra.get("choices")
        return as_letter(answer, choices, self) if answer and choices else answer

    def row_check(self, row: Row) -> Callable[[], Record]:
        """For `prmflow grade`: validates a row at once, and returns a function that grades it."""
        return response_check(row, self)

    # Mutation

    def mutate(self, problem: Problem, steps: Node, params: Mutation) -> list[Label]:
        """Labels for a right solution's steps, and for wrong versions of them. Empty if none can be made."""
        return []

    def reference_steps(self, problem: Problem) -> Node:
        return problem.worked_steps

    # Reading data

    def read_problems(
        self, rows: Iterable[Row], params: PrepareParams, skipped: list[dict[str, str]]
    ) -> list[tuple[Problem, Row]]:
        """Each row gives a problem, or is added to `skipped` with the reason."""
        return usable_problems(rows, params, self, skipped)

    def try_reading(self, rows: Iterator[Row], params: PrepareParams, name: object) -> None:
        """For `prmflow init`: raises if these rows cannot be used. It must be quick, and run nothing."""
        read_sources([rows], params, self, name)

    def unchecked(self) -> "Domain":
        """For `prmflow init`: a domain that reads the same rows, and leaves out the checks that take time."""
        return self

    def gold_in(self, text: str, column: str) -> str | None:
        """Extracts the final answer if the answer column holds a worked solution. None if `text` is already one."""
        return stated_gold(text, column, self)

    def is_gold(self, answer: str) -> bool:
        return bool(self.grade(answer, answer))

    def golds_agree(self, a: str, b: str) -> bool:
        """Whether two rows that ask one question can both be right."""
        return bool(self.grade(a, b))

    def complete(self, collection: Collection, params: PrepareParams) -> None:
        """Adjusts the collected problems in place, after all files are read."""
        add_problems_to_sample(collection, params)


def get_domain(params: Params) -> Domain:
    found = load_method(params.domain, DOMAINS, "domain", params.workspace)
    if not (isinstance(found, type) and issubclass(found, Domain)):
        raise InputError(
            f"domain is {params.domain}, which is no subclass of prmflow.Domain. Write `class "
            f"{params.domain.rpartition(':')[2]}(Domain):`. See docs/extending.md."
        )
    if missing := sorted(found.__abstractmethods__):
        raise InputError(f"domain is {params.domain}, which lacks {' and '.join(missing)}. See docs/extending.md.")
    domain: Domain = found.from_params(params)
    domain.name = params.domain
    return domain


def graded(problem: Problem, rollout: Rollout, domain: Domain) -> Rollout:
    """The rollout with its answer and verdict filled in. May block."""
    if rollout.end != "finished":
        return rollout
    answer = domain.answer_of(problem, rollout.path)
    correct = answer is not None and domain.grade(problem.answer, answer) if problem.answer else None
    return replace(rollout, answer=answer, correct=correct)


def domain_of_model(name: str, params: Params) -> Domain | None:
    """None for a plugin that `params` do not name too, since no code is run on the word of a model's file."""
    if name not in (*DOMAINS, params.domain):
        return None
    return get_domain(params.model_copy(update={"domain": name}))


def prompt_digest(domain: Domain, policy: PolicyParams) -> str:
    """Hashes the text that the policy gets, so an instruction that it never sees may change at no cost."""
    prompt = domain.prompt(policy)
    # The chat template is the model's, and loading it may need the Hub.
    plain = domain.prompt(policy.model_copy(update={"prompt": "chat_api"})) if prompt.is_chat else prompt
    splitter = prompt.splitter
    return digest(
        [plain.render(QUESTION, start) for start in (ROOT, START)],
        prompt.stop,
        prompt.separator,
        astuple(splitter) if is_dataclass(splitter) else None,
        [_own_code(part) for part in (prompt, prompt.generator(_no_completions), splitter)],
    )


def _own_code(part: object) -> list[str]:
    """The plugin's own source of a function, or of an object's classes, without comments and layout."""
    sources = []
    for each in [part] if inspect.isroutine(part) else type(part).__mro__:
        if not str(each.__module__).startswith("prmflow."):
            with suppress(OSError, TypeError, SyntaxError):  # Python's own classes have no source.
                sources.append(ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(each)))))
    return sources


async def _no_completions(request: Request) -> list[Completion]:
    return []
