"""`prmflow schedule`."""

import asyncio

from filelock import FileLock, Timeout

from prmflow.core.errors import RunError
from prmflow.core.progress import note
from prmflow.pipeline.prefect_server import choose_server, require_answer
from prmflow.pipeline.preflight import check_models
from prmflow.pipeline.workspace import Workspace


def schedule(cron: str, timezone: str, port: int) -> None:
    workspace = Workspace.current()
    server = choose_server(workspace, port)
    from prmflow.flows.schedule import read_cron, serve

    times = asyncio.run(read_cron(cron, timezone))
    check_models(workspace, workspace.params())
    workspace.state.mkdir(exist_ok=True)
    try:  # A workspace has one deployment. A second command would replace its times, and pause it on leaving.
        lock = FileLock(workspace.state / "schedule.lock").acquire(timeout=0)
    except Timeout:
        raise RunError(f"`prmflow schedule` is already running in {workspace.root}. Stop that one first.") from None
    with lock:
        if server:
            server.start()
            server.wait()
            note(f"Prefect's server and its web page are at {server.url}")
        else:
            require_answer()
        serve(workspace, times, server)
