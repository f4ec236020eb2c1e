"""A process that imports torch and DVC once for a whole run, and forks the run's other processes from itself.

The process that DVC or prmflow starts stays in place, and stands in for its fork: it lends its arguments, folder,
environment and streams, ends with the fork's status, and takes the fork with it if it is killed. Where there is no
server, or none that is ready, it does the work itself.
"""

import atexit
import gc
import hashlib
import io
import json
import os
import runpy
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from prmflow.core.processes import supervised

FOLDER_VARIABLE = "PRMFLOW_FORK_SERVER"
READ_AT_START = ("OMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "HF_", "TRANSFORMERS_", "CUDA_", "LD_", "PYTHON")
"""A fork cannot take on other values of these variables, so a process that has others is not forked."""
STREAMS = [0, 1, 2]
THIS = (sys.executable, "-P", "-m", "prmflow.core.fork_server")

_is_fork = False


@contextmanager
def fork_server(modules: Sequence[str]) -> Iterator[None]:
    """The modules must start no thread and touch no GPU when they are imported, since neither survives a fork."""
    with tempfile.TemporaryDirectory() as folder, supervised([*THIS, "--serve", folder, *modules]):
        os.environ[FOLDER_VARIABLE] = folder
        try:
            yield
        finally:
            del os.environ[FOLDER_VARIABLE]


def python_command(*arguments: str) -> list[str]:
    """For `-m MODULE ...`, or `-P SCRIPT ...`. A script finds nothing of prmflow imported."""
    return [*THIS, *arguments] if FOLDER_VARIABLE in os.environ else [sys.executable, *arguments]


def hand_over(arguments: Sequence[str]) -> None:
    """Has a fork run Python with these arguments, and exits. Returns if there is no server for this process."""
    if _is_fork or FOLDER_VARIABLE not in os.environ:
        return
    with socket.socket(socket.AF_UNIX) as server:
        try:
            server.connect(_address(os.environ[FOLDER_VARIABLE]))
        except OSError:
            return
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The fork gets Ctrl-C too.
        signal.signal(signal.SIGTERM, lambda *_: server.shutdown(socket.SHUT_WR))
        socket.send_fds(server, [b"\0"], STREAMS)
        server.sendall(json.dumps([arguments, str(Path.cwd()), dict(os.environ)]).encode() + b"\n")
        sys.exit((server.recv(1) or [128 + signal.SIGKILL])[0])


def _address(folder: str) -> str:
    """It differs for a stage whose command names another Python, other cores or other settings."""
    settings = sorted(each for each in os.environ.items() if each[0].startswith(READ_AT_START))
    start = sys.prefix, sorted(os.sched_getaffinity(0)), settings
    return str(Path(folder, hashlib.sha256(repr(start).encode()).hexdigest()[:12]))


def _serve(folder: str, modules: Sequence[str]) -> list[str]:
    """Returns only in a fork, with the arguments that it is to run."""
    from prmflow.core.supervisor import adopt_orphans, supervise

    address, listener = _address(folder), socket.socket(socket.AF_UNIX)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.disable()
    for name in modules:
        import_module(name)
    gc.freeze()  # Or each fork's collections would copy the memory that it shares.
    gc.enable()
    try:
        listener.bind(address)
    except OSError:  # The folder's path is too long for a socket.
        sys.exit()
    listener.listen()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        caller, _ = listener.accept()
        if not os.fork():
            break
        caller.close()
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    arguments = _take_place_of(caller)
    # Forked once more, so that a supervisor ends all that the work starts when the caller goes.
    adopt_orphans()
    if worker := os.fork():
        status = supervise(lambda: _status_of(worker), caller.fileno())
        with suppress(OSError):
            caller.sendall(bytes([status]))
        os._exit(0)
    caller.close()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return arguments


def _take_place_of(caller: socket.socket) -> list[str]:
    _, streams, _, _ = socket.recv_fds(caller, 1, len(STREAMS))
    with caller.makefile("rb") as request:
        arguments, folder, environment = json.loads(request.readline())
    for given, own in zip(streams, STREAMS, strict=True):
        os.dup2(given, own)
        os.close(given)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    return list(arguments)


def _status_of(child: int) -> int | None:
    ended, status = os.waitpid(child, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else None


def _run(option: str, target: str, *arguments: str) -> None:
    global _is_fork
    _is_fork, sys.argv = True, [target, *arguments]
    if option == "-m":
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        for name in [name for name in sys.modules if name.partition(".")[0] == "prmflow"]:
            del sys.modules[name]
        runpy.run_path(target, run_name="__main__")


def _serve_and_run(folder: str, modules: Sequence[str]) -> None:
    """A fork that succeeds ends without unloading torch, which takes longer than most stages do."""
    files: list[Any] = []

    @atexit.register  # Before all others, so it runs last.
    def end() -> None:
        for file in files:
            with suppress(ValueError):  # It is closed.
                file.flush()
        if files:
            os._exit(0)

    try:
        _run(*_serve(folder, modules))
    except SystemExit as stop:
        if stop.code:
            raise
    files += [each for each in gc.get_objects() if type(each) in (io.TextIOWrapper, io.BufferedWriter)]
    files += [sys.stdout, sys.stderr]


def main(arguments: Sequence[str]) -> None:
    if arguments[0] == "--serve":
        _serve_and_run(arguments[1], arguments[2:])
    else:
        hand_over(arguments)
        os.execv(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    import_module("prmflow.core.fork_server").main(sys.argv[1:])  # The copy that a stage imports.
