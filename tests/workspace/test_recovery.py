"""What a stopped process leaves behind."""

import json
import re
import subprocess
import sys

import psutil
import pytest

from prmflow.core.errors import RunError
from prmflow.core.files import write_text
from prmflow.core.processes import supervised
from prmflow.workspace.dvc.internals import RWLOCK
from prmflow.workspace.dvc.repro import guarding_lock_file, recover
from prmflow.workspace.folder import BusyError, Workspace
from prmflow.workspace.inputs import copying_sources
from support.waiting import has_ended, wait_for

# The shell ends at once, and leaves its child an orphan in another session.
ORPHAN = "sh -c 'setsid sleep 600 & echo $!'"


def lock_file(*stages):
    entry = "  {}:\n    cmd: run\n    outs:\n    - path: out\n      md5: abc\n      size: 7\n"
    return "schema: '2.0'\nstages:\n" + "".join(map(entry.format, stages))


def test_a_command_that_ends_takes_its_orphans_along():
    with supervised(["sh", "-c", f"{ORPHAN}; exit 3"], stdout=subprocess.PIPE) as process:
        pid = int(process.stdout.readline())
        assert process.wait() == 3
        assert not psutil.pid_exists(pid)


def test_no_process_outlives_an_owner_that_is_killed():
    program = (
        "import time; from prmflow.core.processes import supervised\n"
        f"with supervised(['sh', '-c', {ORPHAN + '; sleep 600'!r}]): time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as owner:
        orphan = psutil.Process(int(owner.stdout.readline()))
        family = [orphan, *psutil.Process(owner.pid).children(recursive=True)]
        owner.kill()
    assert wait_for(lambda: all(map(has_ended, family)))


def test_a_lock_file_that_was_cut_anywhere_loses_no_stage(tmp_path):
    workspace, before, after = (
        Workspace(tmp_path),
        lock_file("prepare", "train"),
        lock_file("prepare", "train", "search"),
    )
    for length in range(len(after) + 1):
        workspace.lock_file.write_text(before)
        with pytest.raises(KeyboardInterrupt), guarding_lock_file(workspace):  # noqa: PT012
            workspace.lock_file.write_text(after[:length])
            raise KeyboardInterrupt
        recover(workspace)
        assert workspace.lock_file.read_text().rstrip() in (before.rstrip(), after.rstrip())
    assert workspace.lock_file.read_text() == after


@pytest.mark.parametrize(
    "own", ["", "    deps:\n    - path: in\n      etag: abc\n", "    outs:\n    - path: s3://b/out\n"]
)
def test_a_failure_keeps_a_lock_file_with_any_stage_of_the_users(tmp_path, own):
    workspace, before = Workspace(tmp_path), lock_file("prepare") + f"  mine:\n    cmd: run\n{own}"
    workspace.lock_file.write_text(before)
    with pytest.raises(RunError), guarding_lock_file(workspace):
        raise RunError
    recover(workspace)
    assert workspace.lock_file.read_text() == before


def test_a_stage_that_was_killed_and_not_yet_reaped_keeps_no_workspace_busy(tmp_path):
    workspace = Workspace(tmp_path)
    with subprocess.Popen(["sleep", "600"]) as stage:
        write_text(tmp_path / RWLOCK, json.dumps({"write": {"outputs/weights": {"pid": stage.pid, "cmd": "dvc"}}}))
        try:
            with pytest.raises(BusyError), workspace.locked():
                pass
        finally:
            stage.kill()
        wait_for(lambda: psutil.Process(stage.pid).status() == psutil.STATUS_ZOMBIE)
        with workspace.locked():
            pass


def test_drafts_of_dead_processes_are_removed(tmp_path):
    workspace = Workspace(tmp_path)
    with subprocess.Popen(["true"]) as ended:
        pass
    dead, alive = (workspace.outputs / f".model.{pid}.draft" for pid in (ended.pid, psutil.Process().pid))
    for draft in (dead, alive):
        draft.mkdir(parents=True)
    recover(workspace)
    assert (dead.exists(), alive.exists()) == (False, True)


def test_a_file_that_arrives_while_the_data_is_read_is_not_taken_for_read(tmp_path):
    (tmp_path / "data").mkdir()
    with pytest.raises(RunError, match=re.escape(str(tmp_path / "data"))), copying_sources(Workspace(tmp_path), "data"):
        (tmp_path / "data/new.jsonl").write_text("{}")
    assert not Workspace(tmp_path).sources.exists()
