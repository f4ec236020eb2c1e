"""Comparing answers by math-verify, in processes with a time limit. `python -m` on this module is one of them.

math-verify's own time limit fails off the main thread, and cannot stop a computation in C. `multiprocessing` is no way
out for a library: its workers run the user's script again, and a daemon, such as a data loader's, may not start any.
"""

import atexit
import cmath
import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from functools import lru_cache
from threading import Semaphore
from typing import Any

from prmflow.core.errors import RunError

ENDED = (EOFError, BrokenPipeError)
"""How one side learns that the other is gone."""

TIMEOUT_SECONDS = 5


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


class _Worker:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            process_group=0,  # Ctrl-C is for its owner.
        )
        try:
            self.ask(0, "warm_up")
        except ENDED:
            raise RunError("The math grader did not start, for the reason above. Install prmflow again.") from None

    def ask(self, *job: object) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        try:
            self._process.stdin.write(pickle.dumps(job))
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except BaseException:  # Also an interrupt, after which the next job would get this one's answer.
            self.close()
            raise

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()


class Workers:
    """They start when they are first needed. Threads may share them."""

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)  # Two processes on one pipe would swap their answers.
        atexit.register(self._close)

    def run(self, seconds: float, function: str, *texts: str) -> Any:
        """Calls a function of `algebra`. None means that it ran out of time or memory, not counting its wait."""
        with self._places:
            try:
                worker = self._idle.pop()
            except IndexError:
                worker = _Worker()
            try:
                result = worker.ask(seconds, function, *texts)
            except ENDED:
                return None
            self._idle.append(worker)
            return result

    def _forget(self) -> None:
        self._idle: list[_Worker] = []
        self._places = Semaphore(min(8, max(1, (os.cpu_count() or 1) // 2)))

    def _close(self) -> None:
        while self._idle:
            self._idle.pop().close()


def _serve() -> None:
    """Ends when its input closes, so it does not outlive an owner that was killed."""
    answers = os.dup(1)
    os.dup2(2, 1)  # What a library prints is no answer.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # With no handler, the kernel ends the process wherever it is.
    from prmflow.domains.math import algebra

    with suppress(*ENDED), os.fdopen(answers, "wb") as output:
        while True:
            seconds, function, *texts = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_REAL, seconds)
            try:
                result = getattr(algebra, function)(*texts)
            except (MemoryError, RecursionError):
                result = None
            signal.setitimer(signal.ITIMER_REAL, 0)
            output.write(pickle.dumps(result))
            output.flush()


_workers = Workers()


if __name__ == "__main__":
    _serve()
