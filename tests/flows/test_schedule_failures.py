"""A schedule tells of each run that goes wrong, and does not outlive its use."""

import os
import sqlite3
from contextlib import closing
from datetime import datetime
from zoneinfo import ZoneInfo

import httpx
import pytest

from prmflow.core.processes import free_port
from prmflow.workspace.prefect_server import rebuild_if_refused
from support import services
from support.commands import prmflow
from support.server import serving
from support.services import Inbox, ended_runs, runs, save_block
from support.small import PROBLEMS, configure, running, small_workspace, started
from support.waiting import has_ended, wait_for

pytestmark = pytest.mark.flows


@pytest.fixture(scope="module")
def policy():
    with serving("simulated") as server:
        yield server


def test_a_skipped_run_a_killed_run_and_a_killed_server_notify(tmp_path, backbone, policy):
    workspace = small_workspace(
        tmp_path / "w", backbone, policy, PROBLEMS[:60], runtime__notify=["custom-webhook/team"]
    )
    api, log = f"http://127.0.0.1:{(port := free_port())}/api", tmp_path / "log"
    command = ("schedule", "--cron", "0 3 */2 * 1", "--timezone", "Asia/Tokyo", "--port", port)

    def start_a_run():
        [deployment] = httpx.post(f"{api}/deployments/filter").json()
        # Prefect answers 503 while its scheduler has the database locked.
        wait_for(lambda: httpx.post(f"{api}/deployments/{deployment['id']}/create_flow_run", json={}).is_success, 60, 1)

    def planned():
        assert schedule.poll() is None, log.read_text()
        return services.answers(f"{api}/health") and runs(api, "SCHEDULED")

    with serving("", Inbox) as inbox:
        with started(*command, cwd=workspace.root, log=log) as schedule:
            first = min(datetime.fromisoformat(run["expected_start_time"]) for run in wait_for(planned, pause=1))
            assert f"{first.astimezone(ZoneInfo('Asia/Tokyo')):%Y-%m-%d %H:%M}" in log.read_text()
            prmflow("schedule", "--cron", "* * * * *", "--port", free_port(), cwd=workspace.root, status=1)
            save_block(api, inbox, tmp_path)
            with workspace.locked():
                start_a_run()
                wait_for(lambda: ended_runs(api), pause=1)
        assert schedule.returncode == 0, log.read_text()
        with started(*command, cwd=workspace.root, log=log) as schedule:
            wait_for(planned, pause=1)
            start_a_run()
            wait_for(lambda: runs(api, "RUNNING"), pause=0.5)
            [flow] = running("--multiprocessing-fork", schedule)
            flow.kill()
            wait_for(lambda: len(inbox.requests) > 1, seconds=120)

            configure(workspace, train__epochs=10_000)
            start_a_run()
            [rank, *_] = wait_for(lambda: running("prmflow.training.rank", schedule), pause=1)
            [server] = running("server", schedule)
            server.kill()
            assert schedule.wait(120) == 1
            wait_for(lambda: has_ended(rank), seconds=60)
    assert inbox.subjects() == ["the run was skipped", "the run crashed", "the schedule has stopped"]


def test_a_schedule_that_gets_no_runs_exits(tmp_path, backbone, policy, monkeypatch):
    workspace = small_workspace(tmp_path / "w", backbone, policy, PROBLEMS[:60])
    monkeypatch.setenv("PREFECT_SERVER_SERVICES_SCHEDULER_ENABLED", "false")
    monkeypatch.setenv("PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS", "1")
    with services.prefect_server(tmp_path) as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        assert "scheduler" in prmflow("schedule", "--cron", "0 2 * * 1", cwd=workspace.root, status=1).stderr


def test_a_damaged_database_is_kept_and_replaced(tmp_path):
    (database := tmp_path / "prefect.db").write_bytes(damaged := b"not a database" * 100)
    assert rebuild_if_refused(database, os.environ | {"PREFECT_HOME": str(tmp_path)})
    assert [kept.read_bytes() for kept in tmp_path.glob("prefect-*.db")] == [damaged]
    with closing(sqlite3.connect(database)) as sql:
        assert sql.execute("select count(*) from flow_run").fetchone() == (0,)
