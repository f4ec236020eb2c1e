"""The code domain. Demo code that a model appends to its program is removed, so that only the task's tests judge it."""

import ast
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import Self

from prmflow.config.data_stages import CodeParams, Mutation, PolicyParams, PrepareParams
from prmflow.config.params import Params
from prmflow.core.files import Record
from prmflow.core.problem import Problem
from prmflow.core.splitter import parse, whole_program
from prmflow.core.tree import Label, Node
from prmflow.data.collection import Collection
from prmflow.data.problems import read_rows
from prmflow.data.rows import Row
from prmflow.domains.code import tasks
from prmflow.domains.code.drafting import EXAMPLES, CodePrompt
from prmflow.domains.code.mutants import mutation_labels
from prmflow.domains.code.sandbox import Sandbox, Verdict
from prmflow.domains.domain import Domain

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
READS_INPUT = re.compile(r"(?<![\w.])input\(|\b(?:stdin|argv)\b|\b(?:unittest\.main|doctest\.testmod)\(")


def without_demo(program: str, tests: str) -> str | None:
    """The program without statements that read input or call it, unless they are needed. None if there are none."""
    shown = program if parse(program) else program.partition("\n>>> ")[0]
    if (module := parse(shown)) is None:
        return None
    definitions = [each for each in module.body if isinstance(each, DEFINITIONS)]
    needed = set[str]().union(*map(_free_names, [*definitions, parse(tests) or ast.Pass()]))
    tried, kept = {each.name for each in definitions}, []
    try:
        for statement in module.body:
            if not isinstance(statement, DEFINITIONS) and _is_demo(statement, tried, needed):
                tried |= _set_names(statement)
            else:
                kept.append(statement)
        return ast.unparse(ast.Module(kept, [])) if len(kept) < len(module.body) or shown != program else None
    except RecursionError:
        return None


def _is_demo(statement: ast.stmt, tried: set[str], needed: set[str]) -> bool:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return False
    if READS_INPUT.search(ast.unparse(statement)):
        return True
    called = {ast.unparse(node.func) for node in ast.walk(statement) if isinstance(node, ast.Call)}
    # `total = total([1, 2])` is a demonstration, and `total = cache(total)` is part of the program.
    return not _names(statement, ast.Load).isdisjoint(tried) and needed.isdisjoint(_set_names(statement) - called)


def _names(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, use)}


def _free_names(node: ast.AST) -> set[str]:
    arguments = {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
    return _names(node, ast.Load) - _names(node, ast.Store) - arguments


def _set_names(statement: ast.stmt) -> set[str]:
    """The names that a statement assigns to, including through an item or an attribute."""
    parts = [
        each.value
        for each in ast.walk(statement)
        if isinstance(each, ast.Subscript | ast.Attribute) and isinstance(each.ctx, ast.Store)
    ]
    return _names(statement, ast.Store).union(*(_names(each, ast.Load) for each in parts))


class CodeDomain(Domain):
    name = "code"
    instruction = "Write it in Python, in one code block, with no tests and no examples."
    examples: Sequence[tuple[str, Sequence[str]]] = EXAMPLES
    example_question = "Write a function count_vowels(text) that counts the vowels in a string."
    is_preformatted = True
    grades_mutants = True

    def __init__(self, limits: CodeParams, sandbox: str = "bubblewrap") -> None:
        self._limits, self._kind = limits, sandbox
        self._run = lru_cache(maxsize=4096)(lambda program, tests: self.sandbox.run(program, tests))

    @classmethod
    def from_params(cls, params: Params) -> Self:
        return cls(params.code, params.runtime.sandbox)

    @cached_property
    def sandbox(self) -> Sandbox:
        """Created on first use, so that a node which only trains needs no sandbox."""
        return Sandbox(self._limits, self._kind)

    def check_machine(self) -> None:
        Sandbox(self._limits, self._kind)

    def conflicts(self, params: Params) -> Iterator[str]:
        if params.policy.steps != "line" or params.annotate.spans:
            yield "A step of code is a statement. Set policy.steps to line, and annotate.spans to null."
        if params.train.view != "full":
            yield f"train.view is {params.train.view}, which shows only a step's math. Set it to full for code."

    def prompt(self, policy: PolicyParams) -> CodePrompt:
        return CodePrompt(policy, self)

    def extract(self, text: str) -> str | None:
        return text.rstrip() + "\n" if text.strip() else None

    def grade(self, gold: str, answer: str) -> bool:
        """A program that runs out of time has failed, so there is always a verdict."""
        return self.verdict(answer, gold).passed

    def verdict(self, program: str, tests: str) -> Verdict:
        """Runs the whole program first, then without its demo code, since an apparent demo may be needed set-up."""
        verdict = self._run(program, tests)
        if verdict.passed or (shorter := without_demo(program, tests)) is None:
            return verdict
        return self._run(shorter, tests)

    def same(self, a: str, b: str) -> bool:
        """Programs vote together if they differ only in layout and comments. Neither is run."""
        return _syntax_tree(a) == _syntax_tree(b)

    def answer_of(self, problem: Problem, steps: Node) -> str | None:
        code = self.extract("".join(steps))
        return whole_program(problem.question, code) if code else None

    def row_check(self, row: Row) -> Callable[[], Record]:
        return partial(self._verdict_record, *tasks.program_and_tests(row))

    def _verdict_record(self, program: str, tests: str) -> Record:
        verdict = self.verdict(program, tests)
        return {"correct": verdict.passed, "reason": verdict.reason or None}

    async def mutate_reference(self, problem: Problem, params: Mutation, counts: Counter[str]) -> list[Label]:
        return await mutation_labels(problem, self.sandbox, params, counts)

    def read_problems(
        self, rows: Iterable[Row], params: PrepareParams, skipped: list[dict[str, str]]
    ) -> list[tuple[Problem, Row]]:
        return tasks.read_tasks(rows, params, self.sandbox, skipped)

    def try_reading(self, rows: Iterator[Row], params: PrepareParams, name: object) -> None:
        tasks.find_task_columns(next(rows), params)

    def unchecked(self) -> Domain:
        return _UncheckedCode(self._limits)

    def golds_agree(self, a: str, b: str) -> bool:
        """Two sets of tests for one task can both be right."""
        return True

    def complete(self, collection: Collection, params: PrepareParams) -> None:
        tasks.set_humaneval_aside(collection, params)


class _UncheckedCode(CodeDomain):
    def read_problems(
        self, rows: Iterable[Row], params: PrepareParams, skipped: list[dict[str, str]]
    ) -> list[tuple[Problem, Row]]:
        return read_rows(list(rows), partial(tasks.to_task, params=params), skipped)

    def grade(self, gold: str, answer: str) -> bool:
        """Only a log's outcome asks for it, which is not counted."""
        return False


@lru_cache(maxsize=4096)
def _syntax_tree(program: str) -> str:
    try:
        return ast.dump(module) if (module := parse(program)) else program
    except RecursionError:
        return program
