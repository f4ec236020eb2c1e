"""Retraining that nobody starts."""

import shutil
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta

import httpx

from prmflow.core.problem import SPLITS, Problem, read_problems
from prmflow.core.processes import free_port
from prmflow.core.tree import read_trees
from prmflow.workspace.folder import BusyError
from support import services
from support.first_run import versions
from support.server import serving
from support.services import Inbox, ended_runs, runs, save_block
from support.small import PROBLEMS, configure, family, running, small_workspace, started, write_problems
from support.waiting import has_ended, wait_for

OLD, NEW = PROBLEMS[:300], PROBLEMS[300:]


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
        save_block(api, inbox, tmp_path)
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
        [training] = runs(api, "RUNNING")
        ranks = running("prmflow.training.rank", schedule)
        httpx.post(f"{api}/flow_runs/{training['id']}/set_state", json={"state": {"type": "CANCELLING"}})
        wait_for(lambda: ranks and all(map(has_ended, ranks)))
        others = family(schedule)
    wait_for(lambda: all(map(has_ended, others)), seconds=60)
    assert not services.answers(f"{api}/health")


def test_prefect_yaml_deploys_each_copy_of_a_workspace_to_a_work_pool(tmp_path, backbone, policy, monkeypatch):
    workspace = small_workspace(tmp_path / "w", backbone, policy, OLD[:60], runtime__notify=["custom-webhook/team"])
    copy = shutil.copytree(workspace.root, tmp_path / "elsewhere/w")
    (copy / "data/broken.jsonl").write_text("{")

    def prefect(command, cwd=tmp_path):
        subprocess.run([sys.executable, "-m", "prefect", "--no-prompt", *command.split()], cwd=cwd, check=True)

    with services.prefect_server(tmp_path) as variables, serving("", Inbox) as inbox:
        api = variables["PREFECT_API_URL"]
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        save_block(api, inbox, tmp_path)
        prefect("work-pool create prmflow --type process")
        for root in (workspace.root, copy):
            prefect("deploy --all", root)
        deployments = {each["parameters"]["root"]: each for each in httpx.post(f"{api}/deployments/filter").json()}
        assert set(deployments) == {str(workspace.root), str(copy)}
        for root in (workspace.root, workspace.root, copy):
            httpx.post(f"{api}/deployments/{deployments[str(root)]['id']}/create_flow_run", json={})
        with services.proxy() as (env, asked):
            # The worker is Prefect's own command, so only the user can keep its requests from the proxy.
            env |= {"PREFECT_API_URL": api.replace("127.0.0.1", "localhost"), "no_proxy": "localhost"}
            worker = [sys.executable, "-m", "prefect", "--no-prompt", "worker", "start", "--pool", "prmflow"]
            with services.running(worker, tmp_path / "worker.log", lambda: True, env, tmp_path) as started_worker:
                [train, *_] = wait_for(lambda: running("prmflow.training.rank", started_worker), pause=0.3)
                lock = str(workspace.state / "run.lock")
                flow = next(each for each in train.parents() if lock in [file.path for file in each.open_files()])
                flow.kill()
                wait_for(lambda: len(ended_runs(api)) == 3, pause=1)
        assert sorted(run["state_type"] for run in ended_runs(api)) == ["COMPLETED", "CRASHED", "FAILED"]
    assert sorted(each for each in inbox.subjects() if "the run" in each) == ["the run crashed", "the run failed"]
    assert asked == []
    assert 1 in versions(workspace.root)
