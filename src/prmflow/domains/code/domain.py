"""Python tasks, whose gold answer is a script of tests."""

import ast
from collections.abc import Sequence
from functools import lru_cache

from prmflow.domains.code.grading.demos import without_demo
from prmflow.domains.code.grading.sandbox import Sandbox, Verdict
from prmflow.domains.code.steps import parse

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


class CodeDomain:
    instruction = "Write it in Python, in one code block, with no tests and no examples."
    examples: Sequence[tuple[str, Sequence[str]]] = EXAMPLES
    thought_examples: Sequence[tuple[str, Sequence[tuple[str, str]]]] = ()

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self._run = lru_cache(maxsize=4096)(sandbox.run)

    def extract(self, text: str) -> str | None:
        return text.rstrip() + "\n" if text.strip() else None

    def grade(self, gold: str, answer: str) -> bool:
        """A program that runs out of time has failed, so there is always a verdict."""
        return self.verdict(answer, gold).passed

    def verdict(self, program: str, tests: str) -> Verdict:
        """The program is tried whole first, since what looks like a demonstration may set it up."""
        verdict = self._run(program, tests)
        if verdict.passed or (shorter := without_demo(program, tests)) is None:
            return verdict
        return self._run(shorter, tests)

    def same(self, a: str, b: str) -> bool:
        """Programs vote together if they differ only in layout and comments. Neither is run."""
        return _shape(a) == _shape(b)


@lru_cache(maxsize=4096)
def _shape(program: str) -> str:
    try:
        return ast.dump(module) if (module := parse(program)) else program
    except RecursionError:
        return program
