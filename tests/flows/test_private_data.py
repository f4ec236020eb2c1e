"""A team's logs with a marker in every field, a DVC remote, and stages of its own."""

import asyncio
import shutil

import mlflow
import pytest

from prmflow.core.errors import InputError
from prmflow.core.tree import read_trees
from prmflow.registry.comparison import typical_solutions
from prmflow.registry.connection import open_registry
from prmflow.registry.promotion import check_loading
from prmflow.registry.provenance import fetch_data
from prmflow.workspace.dvc import repro
from prmflow.workspace.folder import Workspace, git
from support.commands import dvc, in_process, prmflow, set_options
from support.logs import agent_logs, call, write_rows
from support.small import configure

pytestmark = pytest.mark.flows

MARKER = b"zebrafish"
OWN_STAGES = "stages:\n  hello:\n    cmd: echo hello\n  note:\n    cmd: touch note\n    outs: [note]\n"


def rows():
    for number, row in enumerate(agent_logs(120)):
        row["messages"][2]["tool_calls"] = [call("zebrafish_tool", '{"item": "zebrafish"}')]
        for message in (each for each in row["messages"] if each["content"]):
            message["content"] = f"zebrafish {message['content']}"
        own = {"id": f"zebrafish{number}", "group": f"zebrafish{number}", "email": "ann@zebrafish.example"}
        yield row | own | {"source": "agent@v2 (a+b)"}


def marked(*paths):
    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
    return sorted(file.name for file in files if MARKER in file.read_bytes().lower())


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, backbone):
    folder = tmp_path_factory.mktemp("private")
    write_rows(folder / "logs.jsonl", rows())
    in_process("init", "w", "--data", "logs.jsonl", cwd=folder)
    root = folder / "w"
    (root / "dvc.yaml").write_text((root / "dvc.yaml").read_text().replace("stages:\n", OWN_STAGES))
    dvc("repro", "hello", "note", cwd=root)
    dvc("remote", "add", "--default", "team", folder / "remote", cwd=root)
    settings = {"train.backbone": backbone, "train.source_weights": "{'agent@v2 (a+b)': 2}"}
    prmflow("run", *set_options(settings | {"prepare.near_duplicate": 1, "evaluate.slices": "[id]"}), cwd=root)
    return Workspace(root)


@pytest.fixture
def copy(workspace, tmp_path):
    return Workspace(shutil.copytree(workspace.root, tmp_path / "copy"))


def test_the_registry_and_prefect_hold_none_of_the_text(workspace):
    assert marked(workspace.report) == ["report.html"]
    assert len(list((workspace.root / "mlartifacts").glob("*/artifacts/report.html"))) == 1
    assert marked(workspace.root / "mlartifacts", workspace.root / "mlflow.db", workspace.state / "prefect") == []


def test_a_frozen_version_gives_the_probes_their_scores_and_is_timed_on_logs(workspace):
    timed = asyncio.run(typical_solutions(workspace, workspace.params()))
    assert len(timed) == 8
    with open_registry(workspace, "prm") as registry:
        assert check_loading(registry, "1", timed) > 0


def test_any_name_of_a_source_is_logged(workspace):
    client = mlflow.MlflowClient(f"sqlite:///{workspace.root / 'mlflow.db'}")
    params = client.get_run(client.get_model_version("prm", 1).run_id).data.params
    assert [float(value) for name, value in params.items() if name.startswith("train.source_weights.agent")] == [2]


def test_a_version_is_reproduced_from_the_remote_by_its_hashes(workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{workspace.root / 'mlflow.db'}")
    prmflow("reproduce", "models:/prm/1", "--into", "again", cwd=tmp_path)
    for name in ("data/logs.jsonl", "splits.lock", "outputs/model/prmflow.json"):
        assert (tmp_path / "again" / name).read_bytes() == (workspace.root / name).read_bytes()


def test_data_that_has_changed_is_found_in_the_cache_after_gc_or_else_in_git(copy, tmp_path, monkeypatch):
    file = copy.root / "data/logs.jsonl"
    original = file.read_bytes()
    monkeypatch.setattr("prmflow.registry.provenance.stores_of", lambda *_: [{"url": str(copy.root / ".dvc/cache")}])

    def fetched(name):
        with open_registry(copy, "prm") as registry:
            fetch_data(registry, registry.version("1"), tmp_path / name, copy, copy)
        return (tmp_path / name / file.name).read_bytes()

    write_rows(file, list(rows())[:100])
    repro.reproduce(copy, "prepare")
    in_process("gc", "--rollbacks", 0, cwd=copy.root)
    assert fetched("cache") == original

    shutil.rmtree(copy.root / ".dvc/cache")
    with pytest.raises(InputError, match=r"logs\.jsonl"):
        fetched("nowhere")
    (copy.root / "kept.jsonl").write_bytes(original)
    git(copy.root, "add", "kept.jsonl")
    assert fetched("git") == original


def test_evaluate_refuses_a_file_that_the_model_was_trained_on(workspace, tmp_path):
    trained = {tree.problem.extra["id"] for tree in read_trees(workspace.imported("train"))}
    file = write_rows(tmp_path / "seen.jsonl", (row for row in rows() if row["id"] in trained))
    exported = shutil.copytree(workspace.model, tmp_path / "exported")
    for model, cwd in (("models:/prm/1", workspace.root), (exported, tmp_path)):
        with pytest.raises(InputError, match="trained on"):
            in_process("evaluate", file, "--model", model, cwd=cwd)


def test_a_model_that_dvc_failed_to_cache_is_not_trained_again_and_data_is_copied_by_choice(copy):
    configure(copy, train__seed=5, train__frozen__depths=[0.5], registry__copy_data="true", runtime__stage_retries=0)
    before = (copy.model / "head.safetensors").read_bytes()
    pipeline = (copy.root / "dvc.yaml").read_text()
    (copy.root / "dvc.yaml").write_text(pipeline.replace("stages.train\n", "stages.train && false\n"))
    with pytest.raises(Exception, match="train failed"):
        repro.reproduce(copy, "train")
    assert (copy.model / "head.safetensors").read_bytes() == before

    (copy.root / "dvc.yaml").write_text(pipeline)
    configure(copy, runtime__launcher="'false'", evaluate__threshold=0.25)  # Any training would fail.
    prmflow("run", cwd=copy.root)
    assert not copy.trained.exists()
    assert marked(copy.root / "mlartifacts") == ["logs.jsonl", "report.html"]
