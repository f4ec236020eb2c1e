"""A team's set-up through four models: MLflow on PostgreSQL, a DVC remote on S3, a Prefect server, and keys for all.

The tests share one registry, and each leaves version 2 as its champion.
"""

import json
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

import httpx
import mlflow
import pytest

from prmflow.core.processes import free_port
from prmflow.registry import promotion
from prmflow.registry.connection import open_registry
from prmflow.registry.history import History
from prmflow.workspace.folder import Workspace
from support import services
from support.commands import dvc, in_process, prmflow
from support.first_run import versions
from support.simulated import MISTAKE
from support.small import PROBLEMS, configure, small_workspace, started
from support.waiting import wait_for

KEY = "planted-key-7f3a9c1e5b"
RIGHT = {"problem": PROBLEMS[-1].question, "steps": [f"So, {step}" for step in PROBLEMS[-1].extra["steps"]]}
WRONG = RIGHT | {"steps": [step.replace("So", MISTAKE) for step in RIGHT["steps"]]}
MODELS = {
    "untrained": {"train__learning_rate": 1e-9, "train__epochs": 1, "registry__approval": "manual"},
    "better": {"train__learning_rate": 3e-3, "train__epochs": 2, "registry__approval": "automatic"},
    "equal": {"train__seed": 1},
    "worse": {"train__learning_rate": 1e-8, "train__epochs": 1},
}


@dataclass
class Team:
    workspace: Workspace
    outputs: dict
    """What the run of each model printed."""

    def models(self, *arguments):
        return in_process("models", *arguments, cwd=self.workspace.root)

    def moves(self):
        return [
            (each["action"], each["before"], each["after"]) for each in json.loads(self.models("history", "--json"))
        ]


@pytest.fixture(scope="module")
def team(tmp_path_factory, backbone, policy):
    folder = tmp_path_factory.mktemp("team")
    with (
        services.postgres(folder) as database,
        services.mlflow_server(folder, database) as tracking,
        services.s3_server(folder, "team", KEY) as s3,
        services.prefect_server(folder) as prefect,
        pytest.MonkeyPatch.context() as patch,
    ):
        keys = {
            "POLICY_KEY": KEY,
            "MLFLOW_TRACKING_TOKEN": KEY,
            "AWS_ACCESS_KEY_ID": "team",
            "AWS_SECRET_ACCESS_KEY": KEY,
        }
        for name, value in (
            prefect | keys | {"MLFLOW_TRACKING_URI": tracking, "AWS_EC2_METADATA_DISABLED": "true"}
        ).items():
            patch.setenv(name, value)
        workspace = small_workspace(folder / "w", backbone, policy, runtime__api_key_variable="POLICY_KEY")
        dvc("remote", "add", "--default", "team", "s3://outputs/prm", cwd=workspace.root)
        dvc("remote", "modify", "team", "endpointurl", s3, cwd=workspace.root)
        team = Team(workspace, {})
        for name, changes in MODELS.items():
            configure(workspace, **changes)
            policy.failures = [500] * (name == "untrained")  # Its reply quotes the key.
            result = prmflow("run", cwd=workspace.root)
            team.outputs[name] = result.stdout + result.stderr
            if name == "untrained":
                assert versions(workspace.root) == {1: ["challenger"]}
                team.models("promote", "--reason", "nothing else to serve")
        yield team


@pytest.fixture(autouse=True)
def champion_restored(team):
    yield
    team.models("promote", "2")


def test_a_better_model_is_promoted_and_an_equal_and_a_worse_one_are_refused(team):
    assert "Promoted to champion" in team.outputs["better"]
    for name in ("equal", "worse"):
        assert re.search("Not promoted: .* for the champion, which does not show it to be better", team.outputs[name])
    assert versions(team.workspace.root) == {1: [], 2: ["champion"], 3: [], 4: ["challenger"]}
    assert team.moves() == [("promote", None, 1), ("gate", 1, 2)]
    first, better, equal, worse = (each["decisions"] for each in json.loads(team.models("list", "--json")))
    assert [each["by"] for each in first] == ["gate", "hand"]
    assert better[0]["figures"]["lead_low"] > 0
    assert equal[0]["figures"]["ranking"] == pytest.approx(equal[0]["figures"]["ranking_to_beat"], abs=0.02)
    assert worse[0]["figures"]["ranking"] < worse[0]["figures"]["ranking_to_beat"] - 0.03
    assert better[0]["reason"] in mlflow.MlflowClient().get_model_version("prm", "2").description
    assert not (team.workspace.root / "mlflow.db").exists()


def test_a_second_clone_pulls_from_s3_and_has_nothing_to_do(team, tmp_path, policy):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@localhost"]
    for command in (["add", "."], [*identity, "commit", "-m", "Retrain"], ["clone", ".", tmp_path / "clone"]):
        subprocess.run(["git", *command], cwd=team.workspace.root, check=True, capture_output=True)
    requests = len(policy.requests)
    dvc("pull", cwd=tmp_path / "clone")
    output = dvc("repro", cwd=tmp_path / "clone").stdout
    assert ("Data and pipelines are up to date" in output, "Running" in output) == (True, False)
    assert len(policy.requests) == requests
    assert (tmp_path / "clone/outputs/model/model.safetensors").exists()


def test_a_version_is_reproduced_from_the_registry_and_the_remote_alone(team, tmp_path, policy):
    requests, server = len(policy.requests), ["--set", f"runtime.urls=[{policy.url}]"]
    for options, recomputed in (([], 1), (["--retrain"], 4), (["--recompute"], 9)):
        assert len(policy.requests) == requests
        output = prmflow("reproduce", "models:/prm/2", *options, *server, cwd=tmp_path).stdout
        assert "It matches prm version 2" in output
        assert (len(re.findall(r"recomputed +identical", output)), "differs" in output) == (recomputed, False)
    data = "data/problems.jsonl"
    assert (tmp_path / "reproduced/prm-2" / data).read_bytes() == (team.workspace.root / data).read_bytes()


def test_a_reproduction_on_other_samples_says_that_it_does_not_match(team, tmp_path, policy, monkeypatch):
    monkeypatch.setattr(policy, "error_rate", 0.4)
    result = prmflow("reproduce", "2", "--recompute", "--into", tmp_path / "r", cwd=team.workspace.root, status=1)
    assert "the first stage to differ is generate@train" in result.stderr
    assert "test, reproduced" in result.stdout


def test_a_rollback_restores_the_champion_before_and_no_run_undoes_it(team):
    assert "version 1 is the champion again" in team.models("rollback", "--reason", "users complain")
    configure(team.workspace, **MODELS["better"], train__seed=0)
    assert "rolled back" in prmflow("run", cwd=team.workspace.root).stdout
    assert versions(team.workspace.root) == {1: ["champion"], 2: [], 3: [], 4: ["challenger"]}
    assert "Rolled back: by hand: users complain" in team.models("list")
    assert team.models("history").endswith("2 -> 1  rollback: users complain\n")
    assert "no champion before" in prmflow("models", "rollback", cwd=team.workspace.root, status=2).stderr


def test_promotions_at_once_leave_one_champion_and_a_true_history(team):
    before, barrier = len(team.moves()), threading.Barrier(4)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda number: prmflow("models", "promote", number, cwd=team.workspace.root), "34"))
    assert sorted(after for _, _, after in team.moves()[before:]) == [3, 4]

    def race(number):
        history = History.read(registry)
        barrier.wait()
        return history.move("promote", number)

    with open_registry(team.workspace, "prm") as registry, ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            won = list(pool.map(race, "1234"))
            assert won.count(True) == 1
            assert registry.aliases()["champion"] == "1234"[won.index(True)]
    assert len(moves := team.moves()) == before + 12
    assert all(earlier[2] == later[1] for earlier, later in pairwise(moves))


def test_a_challenger_whose_rival_changes_meanwhile_faces_the_new_one(team, monkeypatch):
    team.models("promote", "1")
    configure(team.workspace, **MODELS["better"] | {"train__seed": 2, "registry__approval": "manual"})
    assert "waits for `prmflow models promote 5`" in prmflow("run", cwd=team.workspace.root).stdout
    assert versions(team.workspace.root)[1] == ["champion"]

    configure(team.workspace, registry__approval="automatic")
    with open_registry(team.workspace, "prm") as registry:
        monkeypatch.setattr(
            promotion, "check_loading", lambda *_: History.settled(registry).move("promote", "2") and 1.0
        )
        decision, _ = promotion.promote(registry, team.workspace, team.workspace.params(), "5")
        assert (decision.promoted, registry.aliases()["champion"]) == (False, "2")
    assert decision.figures["ranking_to_beat"] > 0.95


def test_the_server_holds_32_clients_through_a_change_of_champion(team, tmp_path):
    url, over = f"http://127.0.0.1:{(port := free_port())}", threading.Event()

    def client(number):
        with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {KEY}"}, timeout=300) as http:
            while not over.is_set():
                replies[number].append(http.post("/v1/score", json=WRONG if number % 2 else RIGHT))
                over.wait(0.1)

    replies = [[] for _ in range(32)]
    options = ["--port", port, "--poll", 0.5, "--api-key-variable", "POLICY_KEY"]
    with started("serve", *options, cwd=team.workspace.root, log=team.workspace.root.parent / "serve.log"):
        wait_for(lambda: services.answers(f"{url}/health"))
        with ThreadPoolExecutor(32) as pool:
            clients = [pool.submit(client, number) for number in range(32)]
            try:
                wait_for(lambda: all(replies))
                prmflow("models", "promote", "3", cwd=team.workspace.root)
                wait_for(
                    lambda: (
                        any(each.done() for each in clients)
                        or all(own[-1].json().get("version") == 3 for own in replies)
                    )
                )
            finally:
                over.set()
        batches = httpx.get(f"{url}/health").json()["batches"]
    assert [each.exception() for each in clients] == [None] * 32
    assert {reply.status_code for own in replies for reply in own} == {200}
    assert batches < sum(map(len, replies))
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(RIGHT)}\n{json.dumps(WRONG)}")
    for version in (2, 3):
        rows = in_process(
            "score", tmp_path / "rows.jsonl", "--model", f"models:/prm/{version}", cwd=tmp_path
        ).splitlines()
        for number, own in enumerate(replies):
            scores = [reply.json()["scores"] for reply in own if reply.json()["version"] == version]
            assert scores == [pytest.approx(json.loads(rows[number % 2])["scores"], abs=1e-5)] * max(len(scores), 1)


def test_mlflow_serves_the_champion(team, tmp_path):
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = ["mlflow", "models", "serve", "-m", "models:/prm@champion", "--env-manager", "local", "-p", port]
    with services.running([*command, "-h", "127.0.0.1"], tmp_path / "log", lambda: services.answers(f"{url}/ping")):
        reply = httpx.post(f"{url}/invocations", json={"dataframe_records": [RIGHT, WRONG]}, timeout=60)
    assert [row["first_error"] for row in reply.json()["predictions"]] == [-1, 0]


def test_the_doctor_finds_each_server_and_names_one_that_is_missing(team, monkeypatch):
    output = prmflow("doctor", cwd=team.workspace.root).stdout
    assert [line.split()[0] for line in output.splitlines()[:7]] == ["ok"] * 7
    assert "s3://outputs/prm" in output
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "FAIL  remote" in prmflow("doctor", cwd=team.workspace.root, status=1).stdout


def test_the_planted_key_is_in_no_file_log_or_artifact(team, policy):
    assert f"Bearer {KEY}" in policy.keys
    assert not [name for name, output in team.outputs.items() if KEY in output]
    folder = team.workspace.root.parent
    files = [file for file in folder.rglob("*") if file.is_file() and ".minio.sys" not in file.parts]
    assert {file.relative_to(folder).parts[0] for file in files} >= {"w", "postgres", "artifacts", "prefect", "s3"}
    assert [file for file in files if KEY.encode() in file.read_bytes()] == []
