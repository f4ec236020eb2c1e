"""Runs that are cancelled, stalled or out of disk."""

import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import server as stand_in
from support.commands import prmflow
from support.server import serving
from support.small import PROBLEMS, configure, family, running, small_workspace, started
from support.waiting import has_ended, wait_for

pytestmark = pytest.mark.flows


@pytest.fixture(scope="module")
def policy():
    with serving("simulated") as server:
        yield server


@pytest.mark.parametrize(
    ("program", "stop"), [(stand_in.__file__, signal.SIGTERM), ("prmflow.training.rank", signal.SIGINT)]
)
def test_a_cancelled_run_leaves_no_process(tmp_path, backbone, policy, program, stop):
    command = f"{shlex.quote(sys.executable)} {shlex.quote(stand_in.__file__)} serve"
    own_server = {
        "policy__model": backbone,
        "runtime__urls": [],
        "runtime__engine": "vllm",
        "runtime__vllm_command": command,
    }
    workspace = small_workspace(tmp_path / "w", backbone, policy, PROBLEMS[:40], runtime__processes=2, **own_server)

    with started("run", cwd=workspace.root, log=tmp_path / "log") as run:
        wait_for(lambda: running(program, run))
        others = family(run)
        run.send_signal(stop)
        assert run.wait() != 0
    assert [each for each in others if not has_ended(each)] == []
    assert "Traceback" not in (printed := (tmp_path / "log").read_text())
    assert stop == signal.SIGTERM or "prmflow run" in printed.splitlines()[-1]


def test_a_stage_that_makes_no_progress_is_stopped_and_tried_once_more(tmp_path, backbone):
    with serving("simulated") as policy:
        policy.delay = 50
        workspace = small_workspace(tmp_path / "w", backbone, policy, PROBLEMS[:40], runtime__stall_seconds=15)
        result = prmflow("run", cwd=workspace.root, status=1)
    assert result.stderr.count("runtime.stall_seconds") == 2


@pytest.mark.usefixtures("bubblewrap")
def test_a_full_disk_is_named_and_harms_nothing(tmp_path, backbone, policy):
    workspace = small_workspace(tmp_path / "w", backbone, policy)
    prmflow("run", cwd=workspace.root)
    configure(workspace, train__seed=1, generate__samples__train=5, runtime__checkpoint_seconds=1)
    (disk := tmp_path / "disk").mkdir()
    mount = ["bwrap", "--dev-bind", "/", "/", "--size", str(2**27), "--tmpfs", disk]
    program = Path(__file__).parents[1] / "support/full_disk.py"
    result = subprocess.run([*mount, sys.executable, program, workspace.root, disk], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    *failures, last = map(json.loads, result.stdout.splitlines())
    for each in failures:
        assert (each["status"], each["lost"]) == (1, []), each
        assert "disk" in each["stderr"].splitlines()[-1], each
        assert "Traceback" not in each["stderr"], each
    assert (last["status"], last["lost"], last["versions"]) == (0, [], [1, 2]), last
