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
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    signal.signal(signal.SIGINT, lambda *_: None)  # The owner gets Ctrl-C too, and decides.
    threading.Thread(target=_await_end_of_input, args=(stopping,), daemon=True).start()

    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    while (status := child.poll()) is None and not stopping.is_set():
        time.sleep(0.05)
    _end_descendants()
    status = -signal.SIGTERM if status is None else status
    return 128 - status if status < 0 else status


def _await_end_of_input(stopping: threading.Event) -> None:
    os.read(0, 1)
    stopping.set()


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
        time.sleep(0.05)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1:]))
