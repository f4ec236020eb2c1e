"""Connecting to or starting a Prefect server. Call this before importing Prefect, which reads its settings then."""

import atexit
import http.client
import logging
import os
import socket
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from prmflow.core.errors import InputError, RunError
from prmflow.core.processes import collect_garbage_rarely, free_port, supervised
from prmflow.core.progress import note
from prmflow.workspace.folder import Workspace

STARTUP_SECONDS = 180
CONSOLE_LEVEL = "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"
# What Prefect's own temporary server runs. Started here, it cannot outlive a run that is killed.
TEMPORARY = ("uvicorn", "--factory", f"{__name__}:temporary_app", "--log-level", "error")


class OwnServer:
    """A server on loopback, from `start` until this process ends, with its database in the workspace.

    Only one on a `lasting_port` fires schedules and has a web page.
    """

    def __init__(self, workspace: Workspace, lasting_port: int | None) -> None:
        home, self._port = workspace.state / "prefect", lasting_port or free_port()
        home.mkdir(parents=True, exist_ok=True)
        self.url = f"http://127.0.0.1:{self._port}"
        self._log, self._is_lasting = home / "server.log", bool(lasting_port)
        self._database = Path(os.environ.setdefault("PREFECT_HOME", str(home))).expanduser() / "prefect.db"
        os.environ["PREFECT_API_URL"] = f"{self.url}/api"
        self._resources = ExitStack()
        atexit.register(self._resources.close)  # After Prefect's own hooks, which send its last events.

    def start(self) -> None:
        _require_unused(self._port)
        program = ("prefect", "server", "start") if self._is_lasting else TEMPORARY
        own = {} if self._is_lasting else {"PREFECT__SERVER_EPHEMERAL": "1", "PREFECT_UI_ENABLED": "0"}
        command = [sys.executable, "-m", *program, "--host", "127.0.0.1", "--port", str(self._port)]
        env = os.environ | own | {CONSOLE_LEVEL: "NOTSET", "COLUMNS": "200"}
        with self._log.open("ab") as output:  # A schedule's server may be writing to it too.
            self._log_start = output.tell()
            # In a session of its own, so that after Ctrl-C it is still there to record the run's end.
            server = supervised(command, env=env, stdout=output, stderr=subprocess.STDOUT, start_new_session=True)
            self._process = self._resources.enter_context(server)

    def wait(self) -> None:
        """Until it answers."""
        if self._comes_up():
            return
        self._resources.close()
        try:
            if rebuild_if_refused(self._database, os.environ):
                self.start()
                if self._comes_up():
                    return
        except sqlite3.Error as error:
            raise RunError(f"Prefect cannot open {self._database}, and rebuilding it failed: {error}.") from None
        raise RunError(f"Prefect's server did not start. {self.last_words()}")

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def last_words(self) -> str:
        with self._log.open("rb") as log:
            log.seek(max(self._log_start, self._log.stat().st_size - 1000))
            return f"Its log, {self._log}, ends with:\n{log.read().decode(errors='replace').strip()}"

    def _comes_up(self) -> bool:
        deadline = time.monotonic() + STARTUP_SECONDS
        while not _is_healthy(self._port):
            if self.has_ended() or time.monotonic() > deadline:
                return False
            time.sleep(0.1)
        return True


def temporary_app() -> Any:
    collect_garbage_rarely()
    from prefect.server.api.server import create_app

    return create_app()


def connect_prefect(workspace: Workspace) -> Callable[[], None]:
    """Returns a function that waits until the server answers, so that the caller can import Prefect meanwhile."""
    if (server := choose_server(workspace)) is None:
        return require_answer
    server.start()
    return server.wait


def choose_server(workspace: Workspace, lasting_port: int | None = None) -> OwnServer | None:
    """Points Prefect at the configured server, or else returns the workspace's own, which is not started yet."""
    # The stages report their own progress and errors. Prefect's log still goes to its server.
    os.environ.setdefault(CONSOLE_LEVEL, "CRITICAL")
    logging.raiseExceptions = False  # Else each batch of its log that the server does not take is printed as an error.
    return None if is_configured() else OwnServer(workspace, lasting_port)


def is_configured() -> bool:
    return bool(os.environ.get("PREFECT_API_URL") or os.environ.get("PREFECT_PROFILE"))


def require_answer() -> None:
    """Of the configured server."""
    from prefect.client.orchestration import get_client
    from prefect.settings import get_current_settings

    if not get_current_settings().api.url:
        raise InputError("The profile in PREFECT_PROFILE names no server. Give it a PREFECT_API_URL, or unset it.")
    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise RunError(f"Prefect's server does not answer ({type(error).__name__}). Check PREFECT_API_URL.")


def _require_unused(port: int) -> None:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        raise InputError(
            f"Port {port} is in use. Choose another with --port, or set PREFECT_API_URL to use a server that runs."
        ) from None


def _is_healthy(port: int) -> bool:
    with suppress(OSError, http.client.HTTPException), closing(http.client.HTTPConnection("127.0.0.1", port, 5)) as api:
        api.request("GET", "/api/health")
        return api.getresponse().status == 200
    return False


def rebuild_if_refused(database: Path, env: Mapping[str, str]) -> bool:
    """Gives it the installed Prefect's tables, with the same rows. Returns False if the database is not at fault.

    Prefect migrates forward only, so it refuses a newer release's database, and one whose migration was interrupted.
    """
    if not database.exists() or _migrate(database, env):
        return False
    with TemporaryDirectory(dir=database.parent) as folder:
        if not _migrate(fresh := Path(folder) / database.name, env):
            return False
        kept = database.with_name(f"prefect-{datetime.now():%Y%m%d-%H%M%S}.db")
        try:
            _copy(database, kept)
            lost = _fill(fresh, kept)
        except sqlite3.OperationalError:  # A lock or a full disk, which is no reason to give up the rows.
            raise
        except sqlite3.DatabaseError:
            for part in database.parent.glob(f"{database.name}*"):
                part.replace(kept.with_name(part.name.replace(database.name, kept.name)))
            lost = ["its runs or its notification blocks, because it is damaged"]
        _copy(fresh, database)
    note(f"The installed Prefect could not open {database}, so it was rebuilt. The old one is {kept.name}, beside it.")
    if lost:
        note(f"warning: Prefect's new database does not have {', '.join(lost)}. `prmflow doctor` checks the blocks.")
    return True


def _migrate(database: Path, env: Mapping[str, str]) -> bool:
    # The setting has two names, and the user's environment may hold either.
    names = ("PREFECT_SERVER_DATABASE_CONNECTION_URL", "PREFECT_API_DATABASE_CONNECTION_URL")
    env = {**env, **dict.fromkeys(names, f"sqlite+aiosqlite:///{database}")}
    command = [sys.executable, "-m", "prefect", "server", "database", "upgrade", "--yes"]
    return subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0


def _copy(source: Path, target: Path) -> None:
    """Through SQLite, which does it in one transaction, and safely while another server has the file open."""
    target.touch(0o600)  # It holds the blocks' secrets and their key.
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


def _fill(fresh: Path, old: Path) -> list[str]:
    """Copies the columns that both have. Returns the tables whose rows do not fit."""
    lost = []
    with closing(sqlite3.connect(fresh)) as sql:
        sql.execute("attach ? as old", [os.fspath(old)])
        tables = sql.execute("select name from sqlite_master where type = 'table' and name != 'alembic_version'")
        for (table,) in tables.fetchall():
            shared = sql.execute(
                "select name from pragma_table_info(?, 'main') intersect select name from pragma_table_info(?, 'old')",
                [table, table],
            )
            if columns := ", ".join(f'"{name}"' for (name,) in shared):
                try:
                    with sql:
                        sql.execute(f'delete from main."{table}"')
                        sql.execute(f'insert into main."{table}" ({columns}) select {columns} from old."{table}"')
                except sqlite3.IntegrityError:
                    lost.append(f"the rows of {table}")
    return lost
