"""What runs inside the sandbox: it limits itself, runs one program and its tests, and reports how that went.

It is passed as source and starts thousands of times a run, so it imports nothing of prmflow and little else.
"""

import marshal
import os
import resource
import sys
import time

TYPE_CHECKING = False  # Importing typing for it would slow every start.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

STARTED = "started\n"
LONGEST_REASON = 300
OPEN_FILES = 64
PR_SET_PDEATHSIG, PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER, SIGKILL = 1, 22, 38, 2, 9


def main() -> None:
    program, tests, token, seconds, memory, output, tasks, syscall_filter = marshal.loads(sys.stdin.buffer.read())
    report, write, leave, clock = os.dup(1), os.write, os._exit, time.process_time
    os.dup2(2, 1)

    def end(message: str) -> None:
        write(report, message[:LONGEST_REASON].encode(errors="replace"))
        leave(0)

    import signal

    forbid(syscall_filter)
    signal.signal(signal.SIGPROF, lambda *_: end("ran past its time limit"))
    signal.signal(signal.SIGXFSZ, lambda *_: end("wrote past its output limit"))
    limits = {
        resource.RLIMIT_CPU: int(seconds) + 2,  # The timer below is exact, and this one cannot be turned off.
        resource.RLIMIT_AS: memory,
        resource.RLIMIT_FSIZE: output,
        resource.RLIMIT_NPROC: tasks,
        resource.RLIMIT_NOFILE: OPEN_FILES,
        resource.RLIMIT_CORE: 0,
    }
    for name, limit in limits.items():
        _, allowed = resource.getrlimit(name)
        resource.setrlimit(name, (limit if allowed == resource.RLIM_INFINITY else min(limit, allowed),) * 2)
    write(report, STARTED.encode())

    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        run(program, tests)
    except SystemExit:
        end("exited before its tests were through")
    except MemoryError:
        end("ran past its memory limit")
    except BaseException as error:
        end(explain(error, tests))
    end(f"{token} {clock()}")


def explain(error: BaseException, tests: str) -> str:
    reason, trace, line = f"{type(error).__name__}: {error}".removesuffix(": "), error.__traceback__, 0
    if isinstance(error, ModuleNotFoundError):
        return f"{reason}; code.packages adds to the standard library"
    while trace:
        line = trace.tb_lineno if trace.tb_frame.f_code.co_filename == "tests.py" else line
        trace = trace.tb_next
    return f"{reason}, at: " + tests.split("\n")[line - 1].strip() if line else reason


def forbid(syscall_filter: bytes) -> None:
    import ctypes

    class Filter(ctypes.Structure):
        _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))

    program, prctl = Filter(len(syscall_filter) // 8, syscall_filter), ctypes.CDLL(None, use_errno=True).prctl
    for call in (
        (PR_SET_PDEATHSIG, SIGKILL, 0),
        (PR_SET_NO_NEW_PRIVS, 1, 0),
        (PR_SET_SECCOMP, SECCOMP_MODE_FILTER, ctypes.addressof(program)),
    ):
        if prctl(*map(ctypes.c_ulong, (*call, 0, 0))):
            raise OSError(ctypes.get_errno(), "the kernel refused the filter of system calls")


def run(program: str, tests: str) -> None:
    if "random" in program or "random" in tests:
        import random

        random.seed(0)
    # The program runs as an imported module, so its `__main__` block does not. The tests run as the script.
    module = sys.modules["solution"] = type(sys)("solution")
    names = vars(module)
    exec(compile(program, "solution.py", "exec"), names)
    sys.modules["__main__"], names["__name__"], before = module, "__main__", dict(names)
    if "unittest" in tests:
        import unittest

        vars(unittest)["main"] = lambda *_, **__: None  # It would exit, which never counts as passing.
    exec(compile(tests, "tests.py", "exec"), names)

    for name, value in [(name, value) for name, value in names.items() if before.get(name) is not value]:
        if isinstance(value, type):
            if value.__module__ == "__main__":
                run_class(value)
        elif name.startswith("test") and takes_no_argument(value):  # Any other is a helper that the script calls.
            call(value)


def takes_no_argument(value: "Any") -> bool:
    return hasattr(value, "__code__") and value.__code__.co_argcount == len(value.__defaults__ or ())


def call(test: "Callable[[], Any]") -> None:
    if hasattr(result := test(), "__await__"):
        import asyncio

        asyncio.run(result)


def run_class(cases: type) -> None:
    unittest = sys.modules.get("unittest")
    if unittest and issubclass(cases, unittest.TestCase):
        result = unittest.TestResult()
        unittest.defaultTestLoader.loadTestsFromTestCase(cases).run(result)
        for case, trace in (*result.errors, *result.failures):
            raise AssertionError(f"{case}: {trace.strip().splitlines()[-1]}")
    elif cases.__name__.startswith("Test"):
        for name in dir(cases):
            if name.startswith("test"):
                test = getattr(instance := cases(), name)
                if set_up := getattr(instance, "setup_method", None):
                    set_up(*[test] * (set_up.__code__.co_argcount - 1))
                call(test)


if __name__ == "__main__":
    main()
