"""Changing one operator of a program.

The syntax tree says where an operator is, and the change is made in the text. Printing a changed tree would also
change the formatting, and a model would learn to tell mutants by that.
"""

import ast
import random
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, islice, pairwise, zip_longest
from typing import NamedTuple, TypeVar

from prmflow.config.data_stages import Mutation
from prmflow.core.problem import Problem
from prmflow.core.splitter import parse, whole_program
from prmflow.core.tree import MUTATION, Label, Node, labels_up_to
from prmflow.domains.code.sandbox import Sandbox

LEAST_SECONDS = 1.0
"""The CPU time that a mutant gets, however fast its original is."""
SLOWDOWN_ALLOWED = 3
"""A mutant may take this many times its original's time, so that a slow program's mutants do not all fail."""

ARITHMETIC = {"+": "- *", "-": "+ *", "*": "+ /", "/": "* //", "//": "/ %", "%": "// *", "**": "*"}
BITWISE = {"&": "| ^", "|": "& ^", "^": "& |", "<<": ">>", ">>": "<<"}
COMPARISON = {"<": "<= >", "<=": "< >=", ">": ">= <", ">=": "> <=", "==": "!=", "!=": "=="}
SWAPS = {old: new.split() for old, new in (ARITHMETIC | BITWISE | COMPARISON).items()}
SWAPS |= {f"{old}=": [f"{new}=" for new in SWAPS[old]] for old in (*ARITHMETIC, *BITWISE)}
SWAPS |= {"and": ["or"], "or": ["and"], "in": ["not in"], "not in": ["in"], "is": ["is not"], "is not": ["is"]}
SWAPS |= {"True": ["False"], "False": ["True"]}

# Between two operands there is only their operator, amid brackets, white space and comments.
OPERATOR = re.compile(r"(?:[\s()\\]|#[^\n]*)*+(is\s+not\b|not\s+in\b|[^\s()\\#]+)")
UNARY = re.compile(r"(?:not\b|[-+~]) *")
NUMBER = re.compile(r"(0|[1-9]\d{0,30})(\.\d*)?")

T = TypeVar("T")


class Site(NamedTuple):
    start: int
    end: int
    replacements: Sequence[str]


def mutation_labels(problem: Problem, steps: Node, sandbox: Sandbox, params: Mutation) -> list[Label]:
    """A passing program's statements are positive. A mutant is neutral if the tests still pass, and else negative."""
    program = whole_program(problem.question, "".join(steps))
    head, original = program.removesuffix("".join(steps)), sandbox.run(program, problem.answer)
    if not original.passed:
        return []
    seconds, labels = max(LEAST_SECONDS, SLOWDOWN_ALLOWED * original.seconds), labels_up_to(steps, -1, MUTATION)
    for index, own in enumerate(mutants(head, steps, params.mutants_per_line, problem.id)):
        for node in ((*steps[:index], mutant) for mutant in own):
            passed = sandbox.run(head + "".join(node + steps[index + 1 :]), problem.answer, seconds).passed
            labels.append(Label(node, float(passed), 0, MUTATION, neutral=passed))
    return labels


def mutants(head: str, steps: Sequence[str], per_step: int, seed: str) -> list[list[str]]:
    """Up to `per_step` mutants of each step of the program `head` + `steps`, at as many different places as it has."""
    source, starts = head + "".join(steps), list(accumulate(map(len, steps), initial=len(head)))
    sites = defaultdict(list)
    for site in sorted(_Finder(source).sites(parse(source) or ast.Pass())):
        sites[bisect_right(starts, site.start) - 1].append(site)

    found = []
    for index, step in enumerate(steps):
        rng, (start, end) = random.Random(f"{seed} {index}"), starts[index : index + 2]
        by_site = [
            [source[start : site.start] + new + source[site.end : end] for new in _shuffled(site.replacements, rng)]
            for site in _shuffled(sites[index], rng)
        ]
        in_turn = dict.fromkeys(each for each in chain(*zip_longest(*by_site)) if each not in (None, step))
        valid = (each for each in in_turn if parse(source[:start] + each + source[end:]))
        found.append(list(islice(valid, per_step)))
    return found


def _shuffled(items: Sequence[T], rng: random.Random) -> list[T]:
    return rng.sample(items, len(items))


class _Finder:
    def __init__(self, source: str) -> None:
        self._source, self._lines = source, source.split("\n")
        self._line_starts = list(accumulate((len(line) + 1 for line in self._lines), initial=0))

    def sites(self, root: ast.AST) -> Iterator[Site]:
        waiting = [root]
        while waiting:
            yield from self._own_sites(node := waiting.pop())
            # Skips annotations, which have no effect, and f-strings, whose offsets are unreliable before Python 3.12.
            idle = [getattr(node, name, None) for name in ("annotation", "returns")]
            waiting += [
                child
                for child in ast.iter_child_nodes(node)
                if child not in idle and not isinstance(child, ast.JoinedStr)
            ]

    def _own_sites(self, node: ast.AST) -> Iterator[Site]:
        match node:
            case ast.BinOp(left=left, right=right) | ast.AugAssign(target=left, value=right):
                yield from self._between([left, right])
            case ast.BoolOp(values=operands):
                yield from self._between(operands)
            case ast.Compare(left=left, comparators=others):
                yield from self._between([left, *others])
            case ast.UnaryOp():
                start, _ = self._span(node)
                # Without its sign, `return-1` would be a name.
                if (sign := UNARY.match(self._source, start)) and not self._source[start - 1 : start].isalnum():
                    yield Site(start, sign.end(), ["-" if isinstance(node.op, ast.UAdd) else ""])
            case ast.If(test=test) | ast.While(test=test) | ast.IfExp(test=test):
                if isinstance(test, ast.Name | ast.Call | ast.Attribute | ast.Subscript):
                    start, _ = self._span(test)
                    yield Site(start, start, ["not "])
            case ast.Constant(value=bool() | int() | float()):
                start, end = self._span(node)
                if number := NUMBER.fullmatch(text := self._source[start:end]):
                    near = (int(number[1]) + 1, int(number[1]) - 1)
                    yield Site(start, end, [f"{each}{number[2] or ''}" for each in near if each >= 0])
                else:
                    yield Site(start, end, SWAPS.get(text, []))

    def _between(self, operands: Sequence[ast.expr]) -> Iterator[Site]:
        for left, right in pairwise(operands):
            if operator := OPERATOR.match(self._source, self._span(left)[1], self._span(right)[0]):
                yield Site(*operator.span(1), SWAPS.get(" ".join(operator[1].split()), []))

    def _span(self, node: ast.expr) -> tuple[int, int]:
        assert node.end_lineno is not None
        assert node.end_col_offset is not None
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def _offset(self, line: int, column: int) -> int:
        """The offset in the source of an AST position, whose column counts bytes."""
        return self._line_starts[line - 1] + len(self._lines[line - 1].encode()[:column].decode())
