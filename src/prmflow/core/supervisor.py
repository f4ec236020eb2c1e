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
from contextlib import suppress

import psutil

# Prefect gives a cancelled run 30 seconds.
GRACE_SECONDS = 10
PR_SET_CHILD_SUBREAPER = 36


def supervise(command: list[str]) -> int:
    if sys.platform == "linux":  # Orphans become this process's children, so that they can still be found.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    dismissed = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: dismissed.set())
    signal.signal(signal.SIGINT, lambda *_: None)  # The owner gets Ctrl-C too, and decides.
    threading.Thread(target=_await_end_of_input, args=(dismissed,), daemon=True).start()

    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    while (status := child.poll()) is None and not dismissed.is_set():
        time.sleep(0.05)
    _end_descendants()
    status = -signal.SIGTERM if status is None else status
    return 128 - status if status < 0 else status


def _await_end_of_input(dismissed: threading.Event) -> None:
    os.read(0, 1)
    dismissed.set()


def _end_descendants() -> None:
    deadline, warned = time.monotonic() + GRACE_SECONDS, set()
    while family := psutil.Process().children(recursive=True):
        for member in family:
            with suppress(psutil.NoSuchProcess):
                if time.monotonic() > deadline:
                    member.kill()
                elif member not in warned:
                    member.terminate()
                    warned.add(member)
        time.sleep(0.05)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1:]))
