"""Numeric comparison of parsed answers, with a fixed number in place of each variable."""

import zlib
from typing import Any

import sympy

DIGITS = 60
EXACT, SHORT_DECIMAL, ROUNDED = map(sympy.Float, ("1e-45", "1e-14", "1e-5"))
SLOW = (sympy.Sum, sympy.Integral, sympy.Product, sympy.Limit, sympy.Derivative)


def sample_scales(*expressions: Any) -> list[Any]:
    """Points that lie far apart tell |x - 5| from 5 - x. Where a root is not real, its forms differ in sign."""
    scales = [1, -1000, 1000]
    if any(each.has(sympy.Abs) for each in expressions):
        return scales
    radicands = [power.base for each in expressions for power in each.atoms(sympy.Pow) if is_root(power)]

    def is_real_at(scale: Any) -> bool:
        values = (value for each in radicands if each.free_symbols for value in values_of(each, scale) or ())
        return not any(value.is_negative for value in values)

    return list(filter(is_real_at, scales)) or list(filter(is_real_at, [sympy.Rational(1, 10)])) or scales


def is_root(power: Any) -> bool:
    return bool(power.exp.is_Rational and not power.exp.is_Integer)


def agree(expected: Any, given: Any, scale: Any = 1) -> bool | None:
    """None where either has no values to compare."""
    ours, theirs = values_of(expected, scale), values_of(given, scale)
    # A percentage is left unevaluated, and may stand for either of two numbers.
    if not ours or not theirs or len(ours) != len(theirs) or any(map(_has_percent, (expected, given))):
        return None
    decimals = [str(each).rstrip("0") for side in (expected, given) for each in side.atoms(sympy.Float)]
    is_rounded = any(len(each.partition(".")[2].lstrip("0")) >= 6 for each in decimals)
    tolerance = ROUNDED if is_rounded else SHORT_DECIMAL if decimals else EXACT

    def is_close(x: Any, y: Any) -> bool:
        return bool(x == y or (x.is_finite and y.is_finite and abs(x - y) <= tolerance * max(abs(x), abs(y))))

    return all(any(is_close(x, y) for y in theirs) for x in ours)


def differ_slightly(expected: Any, given: Any) -> bool:
    """2^{2024} and 2^{2024} - 1 agree in their first 600 digits."""
    if any(side.free_symbols or side.has(sympy.Float) for side in (expected, given)):
        return False
    difference = expected.doit() - given.doit()
    try:
        return bool(difference.evalf(strict=True, maxn=5000) != 0)
    except sympy.PrecisionExhausted:  # It cannot be told from zero.
        return False


def values_of(parsed: Any, scale: Any = 1) -> list[Any] | None:
    """Evaluates an expression, tuple, set, interval or matrix, with each variable between `scale` and twice that."""

    def letter(name: str) -> Any:
        return {"e": sympy.E, "i": sympy.I}.get(name) or scale * point(name)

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


def point(name: str) -> Any:
    return 1 + sympy.Rational(zlib.crc32(name.encode()), 2**32)


def _parts(parsed: Any) -> list[Any]:
    if isinstance(parsed, sympy.Interval):
        return [parsed.start, parsed.end]
    if isinstance(parsed, sympy.Tuple | sympy.FiniteSet):
        return list(parsed.args)
    return list(parsed) if parsed.is_Matrix else [parsed]


def _has_percent(parsed: Any) -> bool:
    return bool(parsed.has(sympy.UnevaluatedExpr))
