"""Answer equivalence: by exact comparison where that decides it, value by value in a list, and else symbolically."""

import re
from functools import lru_cache

from prmflow.domains.math.grading.exact import LETTER, compare_exactly
from prmflow.domains.math.grading.notation import listed_values, normalize
from prmflow.domains.math.grading.options import without_option
from prmflow.domains.math.grading.qualifiers import without_qualifiers
from prmflow.domains.math.grading.quantities import stated_quantity
from prmflow.domains.math.grading.symbolic import compare_symbolically, differ_numerically

MAX_COMPARED_LENGTH, MAX_VALUES = 2000, 100
"""Beyond these limits, answers are equal only as identical strings."""
RELATION = re.compile(r"[<>]|\\[gln]eq?\b|\\in\b")


def compare(gold: str, answer: str) -> bool | None:
    """Whether `answer` equals `gold`, or None if the comparison timed out."""
    if max(len(gold), len(answer)) > MAX_COMPARED_LENGTH:
        return gold == answer
    if gold.isdecimal() and answer.isdecimal() and (gold + answer).isascii():  # The common case: two integers.
        return gold.lstrip("0") == answer.lstrip("0")
    if not LETTER.fullmatch(normalize(gold)):
        gold, answer = without_option(gold), without_option(answer)
    ours, theirs = normalize(gold), normalize(answer)
    if compare_exactly(ours, theirs):
        return True
    if values := without_qualifiers(gold, answer):
        verdict = _compare(*values)
        return verdict or _compare(ours, theirs) or verdict  # Keeps None if the stripped values timed out.
    return _compare(ours, theirs)


def _compare(gold: str, answer: str) -> bool | None:
    if (verdict := compare_exactly(gold, answer)) is not None:
        return verdict
    # `1,250` is one number, unless the other side lists several.
    given = [answer] if stated_quantity(answer) else listed_values(answer)
    expected = [gold] if stated_quantity(gold) and not (len(given) > 1 and "," in gold) else listed_values(gold)
    # `x < 1 or x > 2` is one set, and `1, 2` may be the pair (1, 2).
    is_tuple = any(len(values) == 1 and re.fullmatch(r"\(.*,.*\)", values[0]) for values in (expected, given))
    if is_tuple or RELATION.search(gold + answer):
        return compare_symbolically(gold, answer)
    if len(expected) == 1 and 1 < len(set(given)) == len(given) <= MAX_VALUES:  # `1/2, or 0.5` says one thing twice.
        expected *= len(given)
    return _same_values(expected, given)


def vote_together(a: str, b: str) -> bool:
    """Whether two answers count as one in a majority vote."""
    if max(len(a), len(b)) > MAX_COMPARED_LENGTH:
        return a == b
    if (our_ratio := _exact_ratio(a)) and (their_ratio := _exact_ratio(b)):
        return our_ratio == their_ratio
    a, b = without_option(a), without_option(b)
    ours, theirs = normalize(a), normalize(b)
    if (our_number := stated_quantity(ours)) and (their_number := stated_quantity(theirs)):
        return our_number.equals(their_number)
    needs_algebra = "%" not in ours + theirs and compare_exactly(ours, theirs) is None
    if needs_algebra and not without_qualifiers(a, b) and differ_numerically(_listed(ours), _listed(theirs)):
        return False
    # The grader is not symmetric, so both directions must agree.
    return bool(compare(a, b) and compare(b, a))


@lru_cache(maxsize=4096)
def _exact_ratio(answer: str) -> tuple[int, int] | None:
    """The value of an exact number with no unit. It is a fast path, since a vote compares every pair of answers."""
    number = stated_quantity(normalize(answer))
    if number is None or number.tolerance or number.is_percent or number.measure:
        return None
    return number.value.as_integer_ratio()


@lru_cache(maxsize=4096)
def _listed(answer: str) -> str:
    return ", ".join(listed_values(answer))


def _same_values(expected: list[str], given: list[str]) -> bool | None:
    """Each value once, in any order. Part of an answer is not the answer."""
    if len(expected) != len(given) or not 0 < len(given) <= MAX_VALUES:
        return False
    left = list(given)
    for value in expected:
        verdicts = []
        for other in sorted(left, key=lambda other: not compare_exactly(value, other)):
            verdict = compare_exactly(value, other)
            verdicts.append(compare_symbolically(value, other) if verdict is None else verdict)
            if verdicts[-1] is not False:
                left.remove(other)
                break
        if not verdicts[-1]:
            return verdicts[-1]
    return True
