"""Comparing answers by math-verify, within a time limit."""

import cmath
from functools import lru_cache
from typing import Any

from prmflow.domains.math.grading.workers import Workers

TIMEOUT_SECONDS = 5
_workers = Workers()


def compare_symbolically(gold: str, answer: str) -> bool | None:
    """None means a time-out. The order matters: math-verify is not symmetric."""
    verdict: bool | None = _in_worker("are_equal", gold, answer)
    return verdict


def differ_numerically(a: str, b: str) -> bool:
    """Whether their values differ at one point. That takes one parse per answer, and not one proof per pair."""
    ours, theirs = _in_worker("fingerprint", a), _in_worker("fingerprint", b)
    if not ours or not theirs:
        return False
    return any(
        not any(cmath.isclose(x, y, rel_tol=1e-4, abs_tol=1e-5) for y in others)
        for own, others in ((ours, theirs), (theirs, ours))
        for x in own
    )


@lru_cache(maxsize=200_000)
def _in_worker(work: str, *texts: str) -> Any:
    return _workers.run(TIMEOUT_SECONDS, work, *texts)
