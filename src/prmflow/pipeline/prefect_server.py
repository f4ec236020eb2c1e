"""Connecting to or starting a Prefect server. Call this before importing Prefect, which reads its settings then."""

import atexit
import http.client
import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from prmflow.core.errors import InputError, RunError
from prmflow.core.files import remove
from prmflow.core.processes import free_port, supervised
from prmflow.pipeline.workspace import Workspace

STARTUP_SECONDS = 180
# What Prefect's own temporary server runs. Started here, it cannot outlive a run that is killed.
TEMPORARY = ("uvicorn", "--factory", "prefect.server.api.server:create_app", "--log-level", "error")


def is_configured() -> bool:
    return bool(os.environ.get("PREFECT_API_URL") or os.environ.get("PREFECT_PROFILE"))


def connect_prefect(workspace: Workspace, lasting_port: int | None = None) -> Callable[[], None]:
    """With no server configured, starts one on loopback until this process ends, with its database in the workspace.

    Only one on a `lasting_port` fires schedules and has a web page. Returns a function that waits until it answers.
    """
    # The stages report their own progress and errors. Prefect's log still goes to its server.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    logging.raiseExceptions = False  # Else each batch of its log that the server does not take is printed as an error.
    if is_configured():
        return _require_answer
    home, port = workspace.state / "prefect", _unused(lasting_port) if lasting_port else free_port()
    home.mkdir(parents=True, exist_ok=True)
    if not (made := home / "database-is-whole").exists():  # Making it takes many transactions.
        for part in home.glob("prefect.db*"):
            remove(part)
    os.environ.setdefault("PREFECT_HOME", str(home))
    os.environ["PREFECT_API_URL"] = f"http://127.0.0.1:{port}/api"

    program = ("prefect", "server", "start") if lasting_port else TEMPORARY
    own = {} if lasting_port else {"PREFECT__SERVER_EPHEMERAL": "1", "PREFECT_UI_ENABLED": "0"}
    command, log = [sys.executable, "-m", *program, "--host", "127.0.0.1", "--port", str(port)], home / "server.log"
    resources = ExitStack()
    atexit.register(resources.close)  # After Prefect's own hooks, which send its last events.
    with log.open("wb") as output:
        # In a session of its own, so that after Ctrl-C it is still there to record the run's end.
        options = {"stdout": output, "stderr": subprocess.STDOUT, "start_new_session": True}
        server = resources.enter_context(supervised(command, env=os.environ | own, **options))

    def wait() -> None:
        deadline = time.monotonic() + STARTUP_SECONDS
        while not _is_healthy(port):
            if server.poll() is not None or time.monotonic() > deadline:
                ending = log.read_text(errors="replace")[-600:]
                raise RunError(f"Prefect's server did not start. Its log, {log}, ends with:\n{ending}")
            time.sleep(0.1)
        made.touch()

    return wait


def _require_answer() -> None:
    from prefect.client.orchestration import get_client
    from prefect.settings import get_current_settings

    if not get_current_settings().api.url:
        raise InputError("The profile in PREFECT_PROFILE names no server. Give it a PREFECT_API_URL, or unset it.")
    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise RunError(f"Prefect's server does not answer ({type(error).__name__}). Check PREFECT_API_URL.")


def _unused(port: int) -> int:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        raise InputError(
            f"Port {port} is in use. Choose another with --port, or set PREFECT_API_URL to use a server that runs."
        ) from None
    return port


def _is_healthy(port: int) -> bool:
    with suppress(OSError, http.client.HTTPException), closing(http.client.HTTPConnection("127.0.0.1", port, 5)) as api:
        api.request("GET", "/api/health")
        return api.getresponse().status == 200
    return False
