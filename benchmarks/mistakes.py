"""Built-in problems' worked solutions, with one planted wrong step that the later steps go on from."""

import operator
import random
import re

from prmflow.config.preparation import Prepare
from prmflow.data.builtin import builtin_problems
from prmflow.data.twins import without_twins
from prmflow.problem import Problem
from prmflow.tree import Node

KINDS = ("result", "operation")
"""The step's result is too large, or the step rightly works out the wrong operation."""

EQUATION = re.compile(r"(\d+) ([-+*]) (\d+) = (\d+)")
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def plantable_problems(count: int) -> list[Problem]:
    return list(filter(is_plantable, builtin_problems(2 * count)))[:count]


def unseen_problems(count: int) -> list[Problem]:
    """None of them is, or nearly repeats, a problem that a workspace with no data has by default."""
    defaults = Prepare()
    problems = builtin_problems(defaults.builtin + 4 * count)
    seen, later = problems[: defaults.builtin], problems[defaults.builtin :]
    return without_twins(list(filter(is_plantable, later)), seen, defaults.near_duplicate)[:count]


def is_plantable(problem: Problem) -> bool:
    """A wrong total would not divide evenly, which is a second error."""
    return " / " not in problem.worked_solution


def plant(problem: Problem, kind: str) -> tuple[Node, int, str]:
    """The steps, the wrong one's place, and the answer that they come to."""
    rng, worked = random.Random(problem.id), problem.extra["steps"][:-1]
    place, steps, total = rng.randrange(len(worked)), [], 0
    for index, step in enumerate(worked):
        [(first, sign, second, _)] = EQUATION.findall(step)
        first, second = total if index > place else int(first), int(second)
        if index == place and kind == "operation":
            sign = _other_sign(first, sign, second)
        total = OPERATIONS[sign](first, second) + (index == place and kind == "result") * rng.randint(1, 9)
        steps.append(EQUATION.sub(f"{first} {sign} {second} = {total}", step) + "\n")
    return (*steps, f"The answer is {total}.\n"), place, str(total)


def _other_sign(first: int, sign: str, second: int) -> str:
    """One that changes the result, and keeps it above 0 if any does: a negative count would give the step away."""
    results = {other: operation(first, second) for other, operation in OPERATIONS.items()}
    return max((other for other in results if results[other] != results[sign]), key=lambda other: results[other] > 0)
