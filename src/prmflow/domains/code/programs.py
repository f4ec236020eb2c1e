"""The code domain: how a program is asked for, sampled statement by statement, and judged by its task's tests."""

import ast
import asyncio
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Self

from prmflow.config.data_stages import CodeParams, Mutation, PolicyParams, PrepareParams
from prmflow.config.hub import policy_source
from prmflow.config.params import Params
from prmflow.core.completions import Complete, Completion, Request
from prmflow.core.files import Record
from prmflow.core.problem import Problem
from prmflow.core.splitter import FENCE, Splitter, parse, starter, statement_ends, statements, whole_program
from prmflow.core.steps import after_thinking
from prmflow.core.tree import Label, Node, Rollout
from prmflow.data.collection import Collection
from prmflow.data.problems import read_rows
from prmflow.data.rows import Row
from prmflow.domains.code import tasks
from prmflow.domains.code.mutants import mutation_labels
from prmflow.domains.code.sandbox import Sandbox, Verdict
from prmflow.domains.domain import Domain
from prmflow.domains.prompt import NEXT_PROBLEM, Generation, Prompt, Role, StepGenerator, seed_of

OPENING = f"{FENCE}python\n"
# A program is over where its block is, or where the model goes on to try it out.
ENDINGS = (f"\n{FENCE}", "\nprint(", "\nassert ", "\nif __name__", "\n# Test", "\n# Example", NEXT_PROBLEM)
ENDING = re.compile("|".join(map(re.escape, ENDINGS)))

# Short and bare, so that a small policy spends no tokens on comments. None is a task of MBPP or HumanEval.
EXAMPLES = [
    (
        "Write a function to tell how many full crates a number of bottles fills, and how many are left over.\n"
        "Signature: pack_bottles(bottles, crate_size)",
        ["def pack_bottles(bottles, crate_size):", "    return bottles // crate_size, bottles % crate_size"],
    ),
    (
        "Write a function to find the longest streak of rainy days in a list of rainfall readings.\n"
        "Signature: rainy_streak(readings)",
        [
            "def rainy_streak(readings):",
            "    best = streak = 0",
            "    for reading in readings:",
            "        streak = streak + 1 if reading > 0 else 0",
            "        best = max(best, streak)",
            "    return best",
        ],
    ),
]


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

    def prompt(self, policy: PolicyParams) -> Prompt:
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
        program, tests = tasks.program_and_tests(row)

        def check() -> Record:
            verdict = self.verdict(program, tests)
            return {"correct": verdict.passed, "reason": verdict.reason or None}

        return check

    def mutate(self, problem: Problem, steps: Node, params: Mutation) -> list[Label]:
        return mutation_labels(problem, steps, self.sandbox, params)

    def reference_steps(self, problem: Problem) -> Node:
        return tuple(statements(problem.worked_solution + "\n"))

    def read_problems(
        self, rows: Iterable[Row], params: PrepareParams, skipped: list[dict[str, str]]
    ) -> list[tuple[Problem, Row]]:
        sandbox = self.sandbox  # A machine that has none is told so before any row is read.
        found = self.unchecked().read_problems(rows, params, skipped)
        faults = tasks.faults_of_tests([task for task, _ in found], sandbox)
        checked = list(zip(found, faults, strict=True))
        skipped += [{"where": row.where, "reason": fault} for (_, row), fault in checked if fault]
        return [each for each, fault in checked if not fault]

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


class CodePrompt(Prompt):
    """The prompt ends inside a code block, and a step is a statement."""

    begins_reply = True
    stop = ENDINGS
    splitter = Splitter("statement")

    def generator(self, complete: Complete) -> StepGenerator:
        return CodeGenerator(self._policy, self, complete)

    def render(self, question: str, start: Node, role: Role = "thought") -> str:
        before, after, _ = self._frame
        if self._policy.prompt == "chat_api":
            return before + question + after
        head = starter(question)
        return before + ("Complete the function." if head else question) + after + OPENING + head + "".join(start)

    @cached_property
    def joins_indentation(self) -> bool:
        """Whether a line break and the indentation after it are one token. After a line break by itself, such a
        model has only ever seen unindented lines, and would end the function."""
        from transformers import AutoTokenizer

        tokenizer = policy_source(self._policy).load(AutoTokenizer)
        line, both = (tokenizer.encode(text, add_special_tokens=False) for text in ("if a:\n", "if a:\n    b"))
        return bool(both[: len(line)] != line)

    def _examples(self) -> str:
        return "".join(
            f"Problem: {question}\nSolution:\n{OPENING}" + "\n".join([*steps, FENCE, "\n"])
            for question, steps in self._domain.examples
        )


class CodeGenerator(StepGenerator):
    _prompt: CodePrompt

    async def generate(self, problem: Problem, start: Node, visits: range, one_step: bool) -> list[Generation]:
        request = self._request(problem, start, visits, one_step)
        if request.is_message:
            replies = await self._complete(request)
            return [self._program(after_thinking(each.text), each) for each in replies]
        if one_step:
            return await asyncio.gather(*map(self._statement, request.one_by_one()))
        if self._prompt.joins_indentation:
            request = replace(request, prompt=request.prompt.rstrip("\n"))
        return [self._program(self._new_lines(request, each.text), each) for each in await self._complete(request)]

    def as_it_ends_now(self, stored: Rollout) -> Rollout:
        """Where a program ends does not depend on `extract`."""
        return stored

    def _program(self, text: str, completion: Completion) -> Generation:
        code, *rest = [text] if self._policy.prompt == "chat_api" else _up_to_ending(text)
        is_cut = completion.finish == "length" and not rest
        return Generation(self._prompt.steps_of(code), "cut" if is_cut else "finished", completion.tokens)

    async def _statement(self, request: Request) -> Generation:
        """Samples line by line until a statement is complete. At the program's end there is no step."""
        text, tokens = "", 0
        while True:
            left = replace(request, max_tokens=request.max_tokens - tokens, seed=seed_of(request.seed, tokens))
            line = await self._line(replace(left, prompt=request.prompt + text))
            text, tokens = text + line.text, tokens + line.tokens
            code, *rest = _up_to_ending(text)
            if ends := statement_ends(code):
                return Generation((code[: ends[0]],), "step", tokens)
            if rest or line.finish != "stop_string" or tokens >= request.max_tokens:
                finish = "length" if line.finish == "stop_string" else line.finish
                return self._program(text, Completion(text, tokens, finish))

    async def _line(self, request: Request) -> Completion:
        request = replace(request, stop=("\n",))
        if not self._prompt.joins_indentation:
            [line] = await self._complete(request)
            return line
        # The token that holds the line break would be taken for the stop, and cut. So it is drawn by itself.
        request = replace(request, prompt=request.prompt.rstrip("\n"))
        [first] = await self._complete(replace(request, max_tokens=1, stop=()))
        if first.finish != "length" or request.max_tokens == 1:
            return replace(first, text="")
        prompt, seed = request.prompt + first.text, seed_of(request.seed)
        [rest] = await self._complete(replace(request, prompt=prompt, max_tokens=request.max_tokens - 1, seed=seed))
        return Completion(self._new_lines(request, first.text + rest.text), 1 + rest.tokens, rest.finish)

    def _new_lines(self, request: Request, text: str) -> str:
        """If the prompt's last line break was stripped, drops the text up to the first one: that step was whole."""
        return text if request.prompt.endswith("\n") else text.partition("\n")[2]


def _up_to_ending(text: str) -> list[str]:
    """The code, and then what follows its end if that was reached."""
    ending = ENDING.search("\n" + text)
    return [text[: ending.start()], text[ending.start() :]] if ending else [text]
