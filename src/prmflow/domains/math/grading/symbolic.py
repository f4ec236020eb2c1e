"""math-verify, in worker processes.

Its own time limit is a signal, which fails off the main thread and cannot stop a computation in C. A worker can be
killed, and its clock starts when it takes the job, so waiting in the queue never counts as a time-out.
"""

import atexit
import cmath
import multiprocessing
import os
import threading
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

from pebble import ProcessExpired, ProcessPool

TIMEOUT_SECONDS = 5
_starting = threading.Lock()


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
    with _starting:
        pool = _pool()
    try:
        return pool.schedule(_run, [work, *texts], timeout=TIMEOUT_SECONDS).result()
    except (TimeoutError, ProcessExpired, MemoryError, RecursionError):
        return None


@cache
def _pool() -> ProcessPool:
    workers = min(8, max(1, (os.cpu_count() or 1) // 2))
    pool = ProcessPool(workers, initializer=_run, initargs=["warm_up"], context=multiprocessing.get_context("spawn"))
    atexit.register(pool.join)
    atexit.register(pool.stop)
    return pool


def _run(name: str, *texts: str) -> Any:
    """Looks the function up by name, so that only the workers import sympy."""
    return getattr(import_module("prmflow.domains.math.grading.algebra"), name)(*texts)
