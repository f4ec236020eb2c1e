"""Retraining that nobody starts."""

import os
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta

import httpx
from aiohttp import web

from prmflow.core.problem import SPLITS, Problem, read_problems
from prmflow.core.processes import free_port
from prmflow.core.tree import read_trees
from prmflow.pipeline.workspace import BusyError
from support import services
from support.commands import run_module
from support.first_run import versions
from support.server import StandIn, serving
from support.small import PROBLEMS, configure, family, running, small_workspace, started, write_problems
from support.waiting import has_ended, wait_for

OLD, NEW = PROBLEMS[:300], PROBLEMS[300:]
SAVE_BLOCK = """\
import sys
from prefect.blocks.notifications import CustomWebhookNotificationBlock

body = {"subject": "{{subject}}", "body": "{{body}}"}
CustomWebhookNotificationBlock(name="team", url=sys.argv[1], json_data=body).save("team")
"""


class Inbox(StandIn):
    def app(self):
        async def receive(request):
            self.requests.append(await request.json())
            return web.Response()

        app = web.Application()
        app.router.add_post("/", receive)
        return app


def ended_runs(api):
    states = {"state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED", "CANCELLED"]}}}
    return httpx.post(
        f"{api}/flow_runs/filter", json={"flow_runs": states, "sort": "START_TIME_ASC"}, timeout=60
    ).json()


def artifact(api, run):
    wanted = {"flow_run_id": {"any_": [run["id"]]}, "type": {"any_": ["markdown"]}}
    [only] = httpx.post(f"{api}/artifacts/filter", json={"artifacts": wanted}).json()
    return only["data"]


def splits(workspace):
    return {problem.id: split for split in SPLITS for problem in read_problems(workspace.problems(split))}


def test_a_schedule_picks_up_changes_at_their_own_cost(tmp_path, backbone, policy, monkeypatch):
    api = f"http://127.0.0.1:{(port := free_port())}/api"
    workspace = small_workspace(
        tmp_path / "my workspace", backbone, policy, OLD, runtime__notify=["custom-webhook/team"]
    )
    data, log = workspace.root / "data", tmp_path / "log"

    def next_run(change):
        """Makes a change between two runs, and returns the one after it with its rollouts."""
        wait_for(lambda: schedule.poll() is not None or ended_runs(api), pause=1)
        while True:
            try:
                with workspace.locked():
                    change()
                    changed_at, requests = datetime.now(UTC), len(policy.requests)
                break
            except BusyError:
                time.sleep(0.1)

        def later():
            assert schedule.poll() is None, log.read_text()
            return [
                run
                for run in ended_runs(api)
                if datetime.fromisoformat(run["end_time"]) > changed_at + timedelta(seconds=3)
                and "Another run" not in (run["state"]["message"] or "")
            ]

        return wait_for(later, pause=1)[0], sum(request["n"] for request in policy.requests[requests:])

    with (
        serving("", Inbox) as inbox,
        started("schedule", "--cron", "* * * * *", "--port", port, cwd=workspace.root, log=log) as schedule,
    ):
        wait_for(lambda: schedule.poll() is not None or services.answers(f"{api}/health"))
        env = os.environ | {"PREFECT_API_URL": api, "PREFECT_HOME": str(tmp_path / "home")}
        subprocess.run([sys.executable, "-c", SAVE_BLOCK, inbox.url], env=env, check=True)
        [first, *_] = wait_for(lambda: ended_runs(api), pause=1)
        assert (first["state_type"], first["auto_scheduled"]) == ("COMPLETED", True), log.read_text()
        assert "Promoted to champion" in artifact(api, first)
        assert "Reranking on test" in artifact(api, first)
        assert [message["subject"] for message in inbox.requests] == [
            "prmflow in my workspace: prm version 1 is the champion"
        ]
        before, first_cost = splits(workspace), sum(request["n"] for request in policy.requests)

        second, cost = next_run(lambda: write_problems(data / "more.jsonl", NEW))
        assert "Registered prm version 2" in artifact(api, second)
        print(f"{len(OLD)} problems cost {first_cost} rollouts, and {len(NEW)} more cost {cost}")
        assert 0 < cost <= 1.2 * len(NEW) / len(PROBLEMS) * (first_cost + cost)
        assert cost <= 1.2 * len(NEW) / len(OLD) * first_cost
        assert before.items() <= splits(workspace).items()

        idle, cost = next_run(lambda: None)
        assert (artifact(api, idle).startswith("Nothing is new"), cost) == (True, 0)

        deleted = next(each for each in OLD if before.get(each.id) == "train")
        wrong = next(each for each in OLD if before.get(each.id) == "test")
        edited = [Problem(each.question, str(int(each.answer) + (each == wrong))) for each in OLD if each != deleted]
        assert next_run(lambda: write_problems(data / "problems.jsonl", edited))[1] == 0
        assert deleted.id not in {tree.problem.id for tree in read_trees(workspace.labels)}
        [regraded] = (tree for tree in read_trees(workspace.samples("test")) if tree.problem.id == wrong.id)
        assert [each.correct for each in regraded.rollouts] == [
            each.answer == str(int(wrong.answer) + 1) for each in regraded.rollouts
        ]

        failed, _ = next_run(lambda: (data / "broken.jsonl").write_text("{"))
        assert (failed["state_type"], "broken.jsonl" in artifact(api, failed)) == ("FAILED", True)
        assert inbox.requests[-1]["subject"].endswith("the run failed")

        (data / "broken.jsonl").unlink()
        configure(workspace, train__epochs=1000)
        wait_for(lambda: "steps after" in log.read_text().rpartition("broken.jsonl")[2], pause=1)
        [training] = httpx.post(
            f"{api}/flow_runs/filter", json={"flow_runs": {"state": {"type": {"any_": ["RUNNING"]}}}}
        ).json()
        ranks = running("prmflow.training.rank", schedule)
        httpx.post(f"{api}/flow_runs/{training['id']}/set_state", json={"state": {"type": "CANCELLING"}})
        wait_for(lambda: ranks and all(map(has_ended, ranks)))
        others = family(schedule)
    wait_for(lambda: all(map(has_ended, others)), seconds=60)
    assert not services.answers(f"{api}/health")


def test_prefect_yaml_deploys_to_a_work_pool(tmp_path, backbone, policy, monkeypatch):
    workspace = small_workspace(tmp_path / "w", backbone, policy, OLD[:60])
    with services.prefect_server(tmp_path) as variables:
        for name, value in (variables | {"PWD": str(workspace.root)}).items():
            monkeypatch.setenv(name, value)
        for command in (
            "work-pool create prmflow --type process",
            "deploy --all",
            "deployment run prmflow-retrain/retrain",
            "worker start --pool prmflow --run-once",
        ):
            run_module(
                "prefect", "--no-prompt", *command.split(), cwd=tmp_path if "worker" in command else workspace.root
            )
        assert [run["state_type"] for run in ended_runs(variables["PREFECT_API_URL"])] == ["COMPLETED"]
    assert 1 in versions(workspace.root)
