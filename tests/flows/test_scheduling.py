"""A schedule on the workspace's own Prefect server. tests/operations/test_schedule.py has the longer cases."""

import asyncio
import sqlite3
import sys
from contextlib import closing
from datetime import UTC, datetime

import pytest

from prmflow.core.errors import InputError
from prmflow.core.processes import free_port
from prmflow.workspace.folder import Workspace
from support import services
from support.first_run import versions
from support.server import serving
from support.small import PROBLEMS, running, small_workspace
from support.waiting import wait_for


@pytest.mark.flows
def test_a_schedule_fires_behind_a_proxy_and_after_a_downgrade_and_ends_with_its_server(tmp_path, backbone):
    api, log = f"http://127.0.0.1:{(port := free_port())}/api", tmp_path / "log"

    def until(condition):
        wait_for(lambda: schedule.poll() is not None or condition(), seconds=400, pause=1)
        assert schedule.poll() is None, log.read_text()

    with serving("simulated") as policy, serving("", services.Inbox) as inbox, services.proxy() as (proxy, asked):
        workspace = small_workspace(
            tmp_path / "w", backbone, policy, PROBLEMS[:60], runtime__notify=["custom-webhook/team"], train__epochs=1
        )
        workspace.state.mkdir(exist_ok=True)
        with services.prefect_server(workspace.state) as variables:
            services.save_block(variables["PREFECT_API_URL"], inbox, tmp_path)
        with closing(sqlite3.connect(workspace.state / "prefect/prefect.db")) as database:
            database.executescript(
                "update alembic_version set version_num = 'of_a_later_prefect';"
                "alter table block_document add column later text;"
                "alter table flow_run drop column job_variables;"
            )

        command = [sys.executable, "-m", "prmflow", "schedule", "--cron", "* * * * *", "--port", port]
        with services.running(command, log, lambda: True, proxy, workspace.root) as schedule:
            until(lambda: services.answers(f"{api}/health") and services.ended_runs(api))
            [run, *_] = services.ended_runs(api)
            assert (run["state_type"], run["auto_scheduled"]) == ("COMPLETED", True), log.read_text()
            [server] = running("server", schedule)
            server.kill()
            assert schedule.wait(120) == 1
    assert 1 in versions(workspace.root)
    assert "the schedule has stopped" in inbox.subjects()
    assert asked == []


def test_days_are_read_as_prefect_reads_them():
    """Debian's cron fires on odd days that are Mondays, and Prefect on both odd days and Mondays."""
    from prmflow.flows.schedule import read_cron

    times = asyncio.run(read_cron("0 3 */2 * 1", "UTC"))
    assert [date.day for date in asyncio.run(times.get_dates(4, datetime(2027, 1, 1, tzinfo=UTC)))] == [1, 3, 4, 5]


@pytest.mark.parametrize(
    ("cron", "zone"),
    [
        ("0 0 31 2 *", "UTC"),
        ("* * * * * *", "UTC"),
        ("H 2 * * *", "UTC"),
        ("", "UTC"),
        ("0 2 * * 1", "Europe"),
        ("0 2 * * 1", ""),
    ],
)
def test_a_bad_schedule_is_refused(cron, zone):
    from prmflow.flows.schedule import read_cron

    with pytest.raises(InputError):
        asyncio.run(read_cron(cron, zone))


def test_a_params_file_that_no_longer_parses_notifies_the_blocks_that_it_named(tmp_path):
    from prmflow.flows.retrain import block_names

    workspace = Workspace(tmp_path)
    for text, names in [("runtime: {notify: [a/b]}", ["a/b"]), ("runtime: {", ["a/b"]), ("seed: 1", []), ("{", [])]:
        workspace.params_file.write_text(text)
        assert block_names(workspace) == names
