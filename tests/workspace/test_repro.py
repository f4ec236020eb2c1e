"""Running DVC beside the user's data and commands. Shell commands stand in for the stages."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from prmflow.core.errors import InputError, RunError
from prmflow.workspace.creation import create_workspace
from prmflow.workspace.dvc import repro, storage
from prmflow.workspace.folder import BusyError, Workspace
from support.commands import dvc, prmflow
from support.small import configure, started
from support.waiting import wait_for

pytestmark = pytest.mark.flows

WAIT = "touch started; while [ -e hold ]; do sleep 0.05; done"
TRAIN = {"cmd": f"{WAIT}; mkdir -p outputs; cp seed outputs/weights", "deps": ["seed"], "outs": ["outputs/weights"]}


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    create_workspace(root := tmp_path / "w", "demo", [])
    (root / "seed").write_text("first")
    (root / "dvc.yaml").write_text(json.dumps({"stages": {"train": TRAIN, "mine": {"cmd": WAIT, "deps": ["data"]}}}))
    monkeypatch.setattr(repro, "declare_dependencies", lambda *_: False)
    return Workspace(root)


@contextmanager
def dvc_in(stage, root):
    """Another DVC command, in the middle of a stage."""
    (root / "hold").touch()
    with subprocess.Popen([sys.executable, "-m", "dvc", "repro", "--quiet", "--single-item", stage], cwd=root):
        try:
            wait_for((root / "started").exists)
            yield
        finally:
            (root / "hold").unlink()


def test_a_push_records_new_data_and_leaves_it_alone_when_it_fails(workspace, tmp_path, monkeypatch):
    root, data = workspace.root, workspace.root / "data"
    monkeypatch.setattr(storage, "STAGES", ())
    subprocess.run(["git", "rm", "--quiet", "data/.gitkeep"], cwd=root, check=True)
    data.mkdir(exist_ok=True)
    (data / "old.jsonl").write_text("old")
    dvc("add", "data", cwd=root)
    dvc("remote", "add", "--default", "team", tmp_path / "remote", cwd=root)
    (data / "old.jsonl").write_text("corrected")
    (data / "new.jsonl").write_text("new")

    with dvc_in("mine", root), pytest.raises(RunError):
        storage.push(workspace)
    assert {file.name: file.read_text() for file in data.iterdir()} == {"old.jsonl": "corrected", "new.jsonl": "new"}
    storage.push(workspace)
    assert {"corrected", "new"} < {file.read_text() for file in (tmp_path / "remote").rglob("*") if file.is_file()}


def test_ctrl_c_brings_back_what_the_stage_had_last_written(workspace):
    root = workspace.root
    repro.reproduce(workspace, "train")
    (root / "started").unlink()
    (root / "seed").write_text("second")
    (root / "hold").touch()

    def interrupt():
        wait_for((root / "started").exists)
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        repro.reproduce(workspace, "train")
    signal.signal(signal.SIGINT, before)
    assert workspace.weights.read_text() == "first"


def test_a_workspace_in_which_dvc_runs_a_stage_is_busy_and_keeps_its_parameters(workspace):
    before = workspace.params_file.read_text()
    with dvc_in("train", workspace.root):
        with pytest.raises(BusyError):
            repro.stale_stages(workspace, "train")
        prmflow("run", "--set", "registry.margin=-0.5", cwd=workspace.root, status=1)
    assert workspace.params_file.read_text() == before


def test_a_run_holds_the_workspace_from_its_settings_on(workspace, backbone, tmp_path):
    configure(workspace, train__backbone=backbone, policy__model=backbone)
    with started("run", "--set", "registry.margin=0.125", cwd=workspace.root, log=tmp_path / "log") as run:
        wait_for(lambda: run.poll() is not None or str(workspace.root) in (tmp_path / "log").read_text(), pause=0.02)
        with pytest.raises(BusyError), workspace.locked():
            pass
    assert workspace.params().registry.margin == 0.125


def test_an_ignored_lock_file_is_traced_to_its_rule(workspace):
    repro.reproduce(workspace, "train")
    (workspace.root / ".gitignore").write_text("*.lock\n")
    with pytest.raises(InputError, match=r"\.gitignore:1:\*\.lock"):
        repro.stale_stages(workspace, "train")


def test_only_a_stage_can_stall(workspace, monkeypatch):
    configure(workspace, runtime__stall_seconds=1)
    with monkeypatch.context() as slowed:
        slowed.setattr(repro, "DVC", ("-c", "import time; time.sleep(3.5)"))
        assert not repro.reproduce(workspace, "train")
    stages = {"train": {"cmd": "sleep 60", "outs": ["outputs/weights"]}}
    (workspace.root / "dvc.yaml").write_text(json.dumps({"stages": stages}))
    with pytest.raises(RunError, match="stall_seconds"):
        repro.reproduce(workspace, "train")


def test_a_file_that_arrives_before_dvc_has_hashed_the_data_is_still_read(workspace):
    root = workspace.root
    (root / "data/first.jsonl").write_text("{}")
    command = "mkdir -p outputs/sources; cp data/*.jsonl outputs/sources; echo {} > data/late.jsonl"
    stage = {"cmd": command, "deps": ["data"], "outs": ["outputs/sources"]}
    (root / "dvc.yaml").write_text(json.dumps({"stages": {"prepare": stage}}))
    repro.reproduce(workspace, "prepare")
    assert sorted(file.name for file in workspace.sources.iterdir()) == ["first.jsonl", "late.jsonl"]
