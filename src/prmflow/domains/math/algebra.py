"""What the grader's worker processes run: math-verify, checked against the answers' values.

math-verify rounds to six places, under which all tiny numbers are equal, and takes some letters for units.
"""

import logging
import re
import resource
import zlib
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from prmflow.domains.math.quantities import is_unit

DIGITS = 60
EXACT, SHORT_DECIMAL, ROUNDED = map(sympy.Float, ("1e-45", "1e-14", "1e-5"))
SLOW = (sympy.Sum, sympy.Integral, sympy.Product, sympy.Limit, sympy.Derivative)

MEMORY_BYTES = 4 * 2**30
WORDS_AT_END = re.compile(r"(?<=[\d})a-z])(?: [a-z]{2,}(?:\s*\^\{?[23]\}?)?)+$")

_DEFAULT = LatexExtractionConfig()
CONFIG = [replace(_DEFAULT, normalization_config=replace(_DEFAULT.normalization_config, units=False))]


def warm_up() -> None:
    logging.disable(logging.WARNING)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    are_equal("x + 1", "1 + x")


def are_equal(gold: str, answer: str) -> bool:
    expected, given = _parse(gold), _parse(answer)
    if not expected or not given or _sides_differ(expected[0], given[0]):
        return False
    if all(isinstance(side[0], sympy.Expr) and not side[0].is_Matrix for side in (expected, given)):
        agreement = [_agree(expected[0], given[0], scale) for scale in _sample_scales(expected[0], given[0])]
        if agreement[0] is False or all(agreement):
            return all(agreement) and not _differ_slightly(expected[0], given[0])
    if not _verified(expected, given):
        return False
    return _agree(expected[0], given[0]) is not False or _is_relation(expected[0]) or _is_relation(given[0])


def fingerprint(text: str) -> list[complex] | None:
    """The numbers in an expression, tuple, set or interval, which any equal answer shares. Else None."""
    try:
        parsed = _parse(text)[0]
        parsed = parsed.rhs if isinstance(parsed, sympy.Equality) else parsed
        # Sums and integrals are slow to evaluate, so they vote together only if they are written alike.
        opaque = parsed.atoms(*SLOW, sympy.core.function.AppliedUndef)
        values = _values_of(parsed.xreplace({each: _point(str(each)) for each in opaque}))
        return values and [complex(value) for value in values]
    except Exception:
        return None


@lru_cache(maxsize=4096)
def _parse(text: str) -> Any:
    if len(cases := text.split(" or ")) > 1:
        with suppress(Exception):  # Each must be an inequality in one letter.
            return [sympy.Union(*(_parse(case)[0].as_set() for case in cases))]
    text = re.sub(r"^(-?[\d.]+)[eE]\+?(-?)0*(\d+)$", r"\1 \\times 10^{\2\3}", text)
    text = text.replace(" degrees", "").replace("%", r"\%")
    text = WORDS_AT_END.sub(lambda words: "" if is_unit(words[0].replace(" ^", "^")) else words[0], text)
    # Bare LaTeX parses to a fragment, or to nothing.
    parsed = parse(f"$\\boxed{{{text}}}$", CONFIG, parsing_timeout=None)
    return [_with_real_roots(each) for each in parsed if not isinstance(each, str)]


def _with_real_roots(parsed: Any) -> Any:
    """To sympy, the cube root of -8 is 1 + 1.73i."""
    for power in sorted(parsed.atoms(sympy.Pow), key=sympy.count_ops, reverse=True):
        if _is_root(power) and power.exp.q % 2 and _is_negated(power.base):
            parsed = parsed.xreplace({power: (-1) ** power.exp.p * (-power.base) ** power.exp})
    return parsed


def _is_negated(base: Any) -> bool:
    if base.is_number:
        return bool(base.evalf().is_negative)
    return not base.has(sympy.I) and bool(base.could_extract_minus_sign())


def _verified(expected: Any, given: Any) -> bool:
    try:
        return bool(verify(expected, given, timeout_seconds=None, allow_set_relation_comp=True, raise_on_error=True))
    except MemoryError:  # The caller treats this as a time-out.
        raise
    except Exception:
        return False


def _is_relation(parsed: Any) -> bool:
    return bool(parsed.is_Relational or parsed.is_Boolean) if isinstance(parsed, sympy.Basic) else False


def _sides_differ(expected: Any, given: Any) -> bool:
    """math-verify compares an equation with a value by its right side, so that 2x + y = 0 would equal 0."""
    equations = [each for each in (expected, given) if isinstance(each, sympy.Equality)]
    if len(equations) != 1 or _is_relation(expected) == _is_relation(given):
        return False
    left, right = equations[0].args
    is_named = left.is_Symbol or left.is_Function or isinstance(left, sympy.Tuple | sympy.Set) or not left.free_symbols
    return not is_named and (equations[0] is expected or right == 0)


def _sample_scales(*expressions: Any) -> list[Any]:
    """Points that lie far apart tell |x - 5| from 5 - x. Where a root is not real, its forms differ in sign."""
    scales = [1, -1000, 1000]
    if any(each.has(sympy.Abs) for each in expressions):
        return scales
    radicands = [power.base for each in expressions for power in each.atoms(sympy.Pow) if _is_root(power)]

    def is_real_at(scale: Any) -> bool:
        values = (value for each in radicands if each.free_symbols for value in _values_of(each, scale) or ())
        return not any(value.is_negative for value in values)

    return list(filter(is_real_at, scales)) or list(filter(is_real_at, [sympy.Rational(1, 10)])) or scales


def _is_root(power: Any) -> bool:
    return bool(power.exp.is_Rational and not power.exp.is_Integer)


def _agree(expected: Any, given: Any, scale: Any = 1) -> bool | None:
    """None where either has no values to compare."""
    ours, theirs = _values_of(expected, scale), _values_of(given, scale)
    # A percentage is left unevaluated, and may stand for either of two numbers.
    if not ours or not theirs or len(ours) != len(theirs) or any(map(_has_percent, (expected, given))):
        return None
    decimals = [str(each).rstrip("0") for side in (expected, given) for each in side.atoms(sympy.Float)]
    is_rounded = any(len(each.partition(".")[2].lstrip("0")) >= 6 for each in decimals)
    tolerance = ROUNDED if is_rounded else SHORT_DECIMAL if decimals else EXACT

    def is_close(x: Any, y: Any) -> bool:
        return bool(x == y or (x.is_finite and y.is_finite and abs(x - y) <= tolerance * max(abs(x), abs(y))))

    return all(any(is_close(x, y) for y in theirs) for x in ours)


def _differ_slightly(expected: Any, given: Any) -> bool:
    """2^{2024} and 2^{2024} - 1 agree in their first 600 digits."""
    if any(side.free_symbols or side.has(sympy.Float) for side in (expected, given)):
        return False
    difference = expected.doit() - given.doit()
    try:
        return bool(difference.evalf(strict=True, maxn=5000) != 0)
    except sympy.PrecisionExhausted:  # It cannot be told from zero.
        return False


def _values_of(parsed: Any, scale: Any = 1) -> list[Any] | None:
    """Evaluates an expression, tuple, set, interval or matrix, with each variable between `scale` and twice that."""

    def letter(name: str) -> Any:
        return {"e": sympy.E, "i": sympy.I}.get(name) or scale * _point(name)

    def symbol(name: str) -> Any:
        """`pq` may be parsed as one symbol."""
        return sympy.prod(map(letter, name)) if name.isalpha() and len(name) <= 3 else letter(name)

    try:
        if any(part.has(*SLOW) for part in _parts(parsed)):
            return None
        letters = {each: symbol(str(each).lower()) for each in parsed.free_symbols}
        values = [part.xreplace(letters).evalf(DIGITS, strict=True) for part in _parts(parsed)]
    except Exception:  # sympy has no one type for what is not a number.
        return None
    return values if all(value.is_number and not value.has(sympy.nan, sympy.zoo) for value in values) else None


def _point(name: str) -> Any:
    return 1 + sympy.Rational(zlib.crc32(name.encode()), 2**32)


def _parts(parsed: Any) -> list[Any]:
    if isinstance(parsed, sympy.Interval):
        return [parsed.start, parsed.end]
    if isinstance(parsed, sympy.Tuple | sympy.FiniteSet):
        return list(parsed.args)
    return list(parsed) if parsed.is_Matrix else [parsed]


def _has_percent(parsed: Any) -> bool:
    return bool(parsed.has(sympy.UnevaluatedExpr))
