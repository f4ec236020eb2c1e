"""`python -m prmflow.core.supervisor COMMAND...` runs a command, and leaves none of its descendants behind.

It ends them when the command ends, on SIGTERM, and when its own standard input closes. The last is how it learns that
its owner is gone, also after a SIGKILL that let the owner do nothing.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

# Prefect gives a cancelled run 30 seconds.
GRACE_SECONDS = 10
PR_SET_CHILD_SUBREAPER = 36
POLL_SECONDS = 0.02

_stopping = threading.Event()


def adopt_orphans() -> None:
    """They become this process's children, so that they can still be found."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def supervise(poll: Callable[[], int | None], owner: int) -> int:
    """`poll` gives the child's status once it has ended. `owner` is a file that closes when the owner is gone."""
    threading.Thread(target=_await_end_of_input, args=(owner,), daemon=True).start()
    while (status := poll()) is None and not _stopping.is_set():
        time.sleep(POLL_SECONDS)
    _end_descendants()
    status = -signal.SIGTERM if status is None else status
    return 128 - status if status < 0 else status


def _await_end_of_input(owner: int) -> None:
    with suppress(ConnectionError):
        os.read(owner, 1)
    _stopping.set()


def _end_descendants() -> None:
    deadline, terminated = time.monotonic() + GRACE_SECONDS, set()
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                if time.monotonic() > deadline:
                    process.kill()
                elif process not in terminated:
                    process.terminate()
                    terminated.add(process)
        time.sleep(POLL_SECONDS)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


if __name__ == "__main__":
    adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: _stopping.set())
    signal.signal(signal.SIGINT, lambda *_: None)  # The owner gets Ctrl-C too, and decides.
    sys.exit(supervise(subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL).poll, sys.stdin.fileno()))
