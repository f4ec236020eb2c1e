"""Wrong versions of a worked solution's lines: a wrong result, operation, operand or stated answer.

A mutant keeps its line's wording and the form of its numbers, so that only the mathematics gives it away.
"""

import random
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import zip_longest

from prmflow.config.data_stages import Mutation
from prmflow.core.problem import Problem
from prmflow.core.tree import MUTATION, Label, Node, labels_up_to

NUMBER = re.compile(r"(?<![\d.,])(?:\d{1,15}+(?:,\d{3}){0,4}+(?:\.\d{1,9}+)?+|\.\d{1,9}+)(?!\d)")
SIGNS = {"+": "+", "-": "-", "\N{EN DASH}": "-", "\N{MINUS SIGN}": "-", "/": "/", "\N{DIVISION SIGN}": "/"}
SIGNS |= dict.fromkeys(("*", "x", "\N{MULTIPLICATION SIGN}", r"\times", r"\cdot"), "*") | {r"\div": "/"}
UNIT = r"(?: [a-z]{2,}+(?:/[a-z]++)?){0,2}"
TERM = re.compile(rf"{UNIT} ?(?P<sign>{'|'.join(map(re.escape, SIGNS))}) ?\$?(?P<operand>{NUMBER.pattern})")
RESULT = re.compile(rf"{UNIT} ?= ?\$?(?P<result>{NUMBER.pattern})")
MAX_TERMS = 12
SLIPS = (-10, -4, -2, -1, 1, 2, 4, 10)
"""By how much a wrong number is off, in its last digit. Most are near misses, which are the hardest to see."""


def mutation_labels(problem: Problem, steps: Node, params: Mutation) -> list[Label]:
    """Each step is positive, and its mutants are its negative siblings. Empty if no line can be made wrong."""
    changed = enumerate(arithmetic_mutants(problem.question, steps, problem.answer, params.mutants_per_line))
    wrong = [Label((*steps[:index], mutant), 0.0, 0, MUTATION) for index, own in changed for mutant in own]
    return labels_up_to(steps, -1, MUTATION) + wrong if wrong else []


def arithmetic_mutants(question: str, steps: Sequence[str], answer: str, most: int) -> list[list[str]]:
    """For each step, up to `most` wrong versions, of different kinds before any kind comes twice."""
    rng, known, found = random.Random(question), NUMBER.findall(question), list[list[str]]()
    for index, step in enumerate(steps):
        equations = list(_equations(step))
        kinds = [
            [line for each in equations for line in each.wrong_results()],
            [line for each in equations for line in each.wrong_operations()],
            [line for each in equations for line in each.wrong_operands(known)],
        ]
        # With no wrong working step beside it, a wrong answer would teach nothing about steps.
        if not equations and index == len(steps) - 1 and any(found):
            kinds = _wrong_answers(step, answer, known)
        rng.shuffle(order := kinds.copy())
        for lines in kinds:
            rng.shuffle(lines)
        in_turns = (line for turn in zip_longest(*order) for line in turn if line)
        found.append(list(dict.fromkeys(in_turns))[:most])
        known = list(dict.fromkeys([*known, *NUMBER.findall(step)]))
    return found


class Equation:
    """A true equation in a line, such as `4 bags * $3 + 1 = $13`."""

    def __init__(self, line: str, operands: list[slice], signs: list[slice], result: slice) -> None:
        self._line, self._operands, self._signs, self._result = line, operands, signs, result

    def value(self, changed: slice | None = None, text: str = "") -> Fraction | None:
        """Of its left side, with one part replaced. None where that divides by zero."""
        first, *operands = (_number(text if each == changed else self._line[each]) for each in self._operands)
        signs = (SIGNS[text if each == changed else self._line[each]] for each in self._signs)
        summands = [first]
        for sign, operand in zip(signs, operands, strict=True):
            if sign == "/" and not operand:
                return None
            if sign in "+-":
                summands.append(operand if sign == "+" else -operand)
            else:
                summands[-1] *= operand if sign == "*" else 1 / operand
        return sum(summands, Fraction())

    def wrong_results(self) -> list[str]:
        return [_replaced(self._line, self._result, text) for text in _near(self._line[self._result])]

    def wrong_operations(self) -> list[str]:
        return [line for span in self._signs for sign in "+-*/" for line in self._reworked(span, sign)]

    def wrong_operands(self, known: Sequence[str]) -> list[str]:
        """Prefers operands from `known`, since a solver is likelier to pick the wrong number than to invent one."""
        taken = [line for span in self._operands for text in known for line in self._reworked(span, text)]
        near = ((span, text) for span in self._operands for text in _near(self._line[span]))
        return taken or [line for span, text in near for line in self._reworked(span, text)]

    def _reworked(self, span: slice, text: str) -> Iterator[str]:
        """The line with one part replaced and the result recomputed, if that gives another result of the same form."""
        value, stated = self.value(span, text), self._line[self._result]
        if value is not None and value != _number(stated) and (result := _written(value, stated)):
            yield _replaced(_replaced(self._line, self._result, result), span, text)


def _equations(line: str) -> Iterator[Equation]:
    """The line's true equations. One that evaluates as false was misparsed, like `20% * 5 = 1`, and is skipped."""
    end = 0
    for first in NUMBER.finditer(line):
        operands, signs = [slice(*first.span())], list[slice]()
        while len(signs) < MAX_TERMS and (term := TERM.match(line, operands[-1].stop)):
            operands.append(slice(*term.span("operand")))
            signs.append(slice(*term.span("sign")))
        if signs and first.start() >= end and (result := RESULT.match(line, operands[-1].stop)):
            equation, end = Equation(line, operands, signs, slice(*result.span("result"))), result.start("result")
            if equation.value() == _number(result["result"]):
                yield equation


def _wrong_answers(line: str, answer: str, known: Sequence[str]) -> list[list[str]]:
    stated = [each for each in NUMBER.finditer(line) if NUMBER.fullmatch(answer) and _equal(each[0], answer)]
    if not stated:
        return []
    kinds = _near(stated[-1][0]), [text for text in known if not _equal(text, answer)]
    return [[_replaced(line, slice(*stated[-1].span()), text) for text in texts] for texts in kinds]


def _near(number: str) -> list[str]:
    unit = Fraction(1, 10 ** _decimals(number))
    return [text for off in SLIPS if (text := _written(_number(number) + off * unit, number))]


def _written(value: Fraction, like: str) -> str | None:
    """Formats `value` like `like`. None if it would stand out, by being negative or needing more decimals."""
    whole, rest = divmod(value * 10 ** _decimals(like), 10 ** _decimals(like))
    if value <= 0 or rest.denominator != 1:
        return None
    digits = f"{whole:,}" if "," in like else "" if like.startswith(".") and not whole else str(whole)
    return f"{digits}.{int(rest):0{_decimals(like)}}" if "." in like else digits


def _decimals(number: str) -> int:
    return len(number.partition(".")[2])


def _number(text: str) -> Fraction:
    return Fraction(text.replace(",", ""))


def _equal(a: str, b: str) -> bool:
    return _number(a) == _number(b)


def _replaced(line: str, span: slice, text: str) -> str:
    return line[: span.start] + text + line[span.stop :]
