"""Child processes that do not outlive their purpose, and the environment that they start in."""

import atexit
import gc
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prmflow.core.errors import InputError

QUIET = {
    "DO_NOT_TRACK": "true",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "VLLM_NO_USAGE_STATS": "1",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "TRANSFORMERS_VERBOSITY": "error",
}
LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
LOOPBACK_HOST = re.compile(r"(?<=[/@])127(?:\.\d+){3}")
SERVER_VARIABLES = ("PREFECT_API_URL", "MLFLOW_TRACKING_URI")


@contextmanager
def supervised(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Starts a process. It and all its descendants end when the block is left, or this process is killed."""
    with subprocess.Popen(
        [sys.executable, "-m", "prmflow.core.supervisor", *command], stdin=subprocess.PIPE, **options
    ) as supervisor:
        try:
            yield supervisor
        finally:
            supervisor.terminate()
            supervisor.wait()


def clean_up_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def command_words(command: str, parameter: str, remedy: str, workspace: Path | None) -> list[str]:
    """Splits a command from the parameters, and checks that its program exists when run in `workspace`."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"{parameter} cannot be read: {error}. Check its quotes.") from None
    program = words[0] if words else ""
    path = workspace / program if workspace and "/" in program else program
    if shutil.which(path, path=child_environment()["PATH"]) is None:
        raise InputError(f"The program in {parameter} ({program!r}) was not found. {remedy}")
    return words


def own_command() -> str:
    """How to call this prmflow from the user's shell, where its environment may not be active."""
    script = Path(sys.executable).with_name("prmflow")
    if shutil.which("prmflow") == str(script):
        return "prmflow"
    return shlex.quote(str(script)) if script.exists() else f"{shlex.quote(sys.executable)} -m prmflow"


def child_environment() -> dict[str, str]:
    """An environment in which `python` is this interpreter, whether or not its virtual environment is active."""
    return os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def quiet_tools() -> None:
    """Turns off telemetry, verbose logs and the proxy for loopback, here and in child processes.

    Call it before importing the tools.
    """
    for name, value in QUIET.items():
        os.environ.setdefault(name, value)
    proxies = [name for name in os.environ if name.lower().endswith("_proxy")]
    for name in proxies:  # GNOME writes this scheme, with which httpx makes no client at all.
        os.environ[name] = re.sub("^socks://", "socks5://", os.environ[name])
    if proxies:
        _exempt_loopback()


def _exempt_loopback() -> None:
    """A proxy cannot reach this machine's loopback, yet HTTP and websocket clients send it that traffic too."""
    # Most clients take no range such as 127.0.0.0/8, so any other address of it has to be named.
    named = LOOPBACK_HOST.findall(" ".join(os.environ.get(name, "") for name in SERVER_VARIABLES))
    for name in ("no_proxy", "NO_PROXY"):
        given = os.environ.get(name) or os.environ.get(name.swapcase(), "")
        hosts = [host.strip() for host in given.split(",") if host.strip()]
        # urllib takes `*` for all hosts only where it stands alone.
        os.environ[name] = "*" if "*" in hosts else ",".join(dict.fromkeys([*hosts, *LOOPBACK, *named]))


def collect_garbage_rarely() -> None:
    """For prmflow's own processes. By default, a quarter of the time that torch's import takes is spent collecting."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)  # Otherwise Python searches all its objects several times more on the way out.
