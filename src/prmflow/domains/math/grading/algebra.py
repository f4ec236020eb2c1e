"""What the grader's worker processes run: math-verify, checked against the answers' values.

math-verify rounds to six places, under which all tiny numbers are equal, and takes some letters for units.
"""

import logging
import re
import resource
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from prmflow.domains.math.grading.numeric import SLOW, agree, differ_slightly, is_root, point, sample_scales, values_of
from prmflow.domains.math.grading.quantities import is_unit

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
        agreement = [agree(expected[0], given[0], scale) for scale in sample_scales(expected[0], given[0])]
        if agreement[0] is False or all(agreement):
            return all(agreement) and not differ_slightly(expected[0], given[0])
    if not _verified(expected, given):
        return False
    return agree(expected[0], given[0]) is not False or _is_relation(expected[0]) or _is_relation(given[0])


def fingerprint(text: str) -> list[complex] | None:
    """The numbers in an expression, tuple, set or interval, which any equal answer shares. Else None."""
    try:
        parsed = _parse(text)[0]
        parsed = parsed.rhs if isinstance(parsed, sympy.Equality) else parsed
        # Sums and integrals are slow to evaluate, so they vote together only if they are written alike.
        opaque = parsed.atoms(*SLOW, sympy.core.function.AppliedUndef)
        values = values_of(parsed.xreplace({each: point(str(each)) for each in opaque}))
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
        if is_root(power) and power.exp.q % 2 and _is_negated(power.base):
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
