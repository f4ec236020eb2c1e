"""Built-in problems' worked solutions, with one result too large, which the later steps go on from."""

import operator
import random
import re

from prmflow.core.problem import Problem
from prmflow.core.tree import Node
from prmflow.data.builtin import builtin_problems

EQUATION = re.compile(r"(\d+) ([-+*]) (\d+) = (\d+)")
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def plantable_problems(count: int) -> list[Problem]:
    return list(filter(is_plantable, builtin_problems(2 * count)))[:count]


def is_plantable(problem: Problem) -> bool:
    """A wrong total would not divide evenly, which is a second error."""
    return " / " not in problem.worked_solution


def plant(problem: Problem) -> tuple[Node, int, str]:
    """The steps, the wrong one's place, and the answer that they come to."""
    rng, worked = random.Random(problem.id), problem.extra["steps"][:-1]
    place, steps, total = rng.randrange(len(worked)), [], 0
    for index, step in enumerate(worked):
        [(first, sign, second, _)] = EQUATION.findall(step)
        first, second = total if index > place else int(first), int(second)
        total = OPERATIONS[sign](first, second) + (index == place) * rng.randint(1, 9)
        steps.append(EQUATION.sub(f"{first} {sign} {second} = {total}", step) + "\n")
    return (*steps, f"The answer is {total}.\n"), place, str(total)
