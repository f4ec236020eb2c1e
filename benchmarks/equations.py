"""Step labels from MAWPS: the lines of each problem's own equation are right, and their mutants are wrong."""

import csv
import operator
import re
from collections.abc import Iterator
from fractions import Fraction

from public import public_file

from prmflow.config.data_stages import Mutation
from prmflow.core.problem import Problem
from prmflow.core.tree import Tree
from prmflow.domains.math.mistakes import mutation_labels

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def labelled_equations() -> list[Tree]:
    """One problem of each wording, in an order that a hash sets. Only equations in whole numbers are used."""
    trees: dict[str, Tree] = {}
    for fold in range(5):
        with public_file(f"mawps/cv_fold{fold}_dev.csv").open(encoding="utf-8") as file:
            for tree in filter(None, map(_labelled, csv.DictReader(file))):
                trees.setdefault(tree.problem.family, tree)
    return sorted(trees.values(), key=lambda tree: tree.problem.place("equations"))


def _labelled(row: dict[str, str]) -> Tree | None:
    numbers = {f"number{index}": Fraction(text) for index, text in enumerate(row["Numbers"].split())}
    lines: list[str] = []

    def value(words: Iterator[str]) -> Fraction:
        """The equation is in prefix notation."""
        if (word := next(words)) not in OPERATIONS:
            return numbers[word] if word in numbers else Fraction(word)
        left, right = value(words), value(words)
        lines.append(f"{left} {word} {right} = {(result := OPERATIONS[word](left, right))}\n")
        return Fraction(result)

    answer = value(iter(row["Equation"].split()))
    question = re.sub(r"number\d+", lambda name: str(numbers[name[0]]), row["Question"])
    if re.search(r"\d/\d|-\d", "".join([question, *lines])):
        return None
    problem = Problem(re.sub(r" ([.,?])", r"\1", question), str(answer))
    labels = mutation_labels(problem, tuple(lines), Mutation(mutants_per_line=2))
    return Tree(problem, labels=labels) if labels else None
