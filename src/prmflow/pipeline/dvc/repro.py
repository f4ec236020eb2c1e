"""Running DVC, which alone decides what is stale."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from prmflow.config.document import make_readable_for_dvc
from prmflow.core.errors import FAILURE_FILE_VARIABLE, InputError, RunError, reported_error
from prmflow.core.processes import child_environment, supervised
from prmflow.core.progress import HEARTBEAT_VARIABLE, clock
from prmflow.pipeline.dvc.dependencies import declare_dependencies
from prmflow.pipeline.dvc.recovery import guarding_lock_file, recover
from prmflow.pipeline.workspace import Workspace

STAGES = (
    "prepare",
    "generate@train",
    "annotate",
    "train",
    "generate@validation",
    "generate@test",
    "generate@extra",
    "evaluate",
    "search",
)
"""Training comes before the held-out samples, so that a run which cannot train wastes none."""

DVC = (sys.executable, "-m", "dvc", "--wait-for-lock")


def stale_stages(workspace: Workspace, *stages: str) -> list[str]:
    """The stale stages among those given, or among all. One that only follows a stale stage is not listed."""
    return list(_status(workspace, stages))


def changed_inputs(workspace: Workspace, *stages: str) -> set[str]:
    """The files, and the parameters as FILE:NAME, that are not as these stages last read them.

    A file that is only missing does not count, since `dvc pull` or its stage brings it back as it was.
    """
    changed = set[str]()
    for reason in (each for own in _status(workspace, stages).values() for each in own if isinstance(each, dict)):
        for path, state in reason.get("changed deps", {}).items():
            if isinstance(state, dict):
                changed.update(f"{path}:{name}" for name in state)
            elif state != "deleted":
                changed.add(path)
    return changed


def _status(workspace: Workspace, stages: tuple[str, ...]) -> dict[str, Any]:
    make_readable_for_dvc(workspace.params_file)
    declare_dependencies(workspace, workspace.params())
    command = [*DVC, "status", "--json", *(stages or STAGES)]
    status = subprocess.run(command, cwd=workspace.root, capture_output=True, text=True)
    if status.returncode:
        raise InputError(
            f"DVC cannot read the pipeline in {workspace.root}. Compare its params.yaml and dvc.yaml with those of a "
            f"new workspace (`prmflow init DIR`). {status.stderr.strip()}"
        )
    return dict(json.loads(status.stdout))


def reproduce(workspace: Workspace, *stages: str) -> bool:
    """Brings the stages up to date in their order, and says whether that changed anything."""
    declare_dependencies(workspace, workspace.params())
    before = locked_stages(workspace)
    try:
        with guarding_lock_file(workspace):
            _repro(workspace, stages)
    except RunError:
        with suppress(OSError):
            recover(workspace)
        # DVC deleted the stage's last results before it started. They are still in its cache.
        subprocess.run([*DVC, "checkout", "--force", *stages], cwd=workspace.root, capture_output=True)
        raise
    return locked_stages(workspace) != before


def locked_stages(workspace: Workspace) -> dict[str, Any]:
    """dvc.lock: the hashes of what each stage last read and wrote."""
    return stages_in(workspace.lock_file.read_text(encoding="utf-8")) if workspace.lock_file.exists() else {}


def stages_in(lock_file: str) -> dict[str, Any]:
    return dict((YAML(typ="safe").load(lock_file) or {}).get("stages", {}))


def _repro(workspace: Workspace, stages: tuple[str, ...]) -> None:
    # In the workspace, where a launcher's other nodes can reach it.
    (heartbeat := workspace.state / "heartbeat").touch()
    with tempfile.TemporaryDirectory() as scratch:
        # DVC turns every failure into status 255, so the stage writes its own status and message to a file.
        failure = Path(scratch) / "failure"
        env = child_environment() | {FAILURE_FILE_VARIABLE: str(failure), HEARTBEAT_VARIABLE: str(heartbeat)}
        command = [*DVC, "repro", "--single-item", *stages]
        with supervised(command, cwd=workspace.root, env=env, stdout=subprocess.DEVNULL) as process:
            status = _wait(process, heartbeat, workspace.params().runtime.stall_seconds, stages)
        if status:
            raise reported_error(failure) or RunError(
                f"{' or '.join(stages)} failed, for the reason above. Earlier results and samples are kept."
            )


def _wait(process: subprocess.Popen[bytes], heartbeat: Path, timeout: int | None, stages: tuple[str, ...]) -> int:
    """Waits for DVC, and raises on a stall. The heartbeat's time may be another node's, so only changes count."""
    last_beat, seen_at = heartbeat.stat().st_mtime_ns, time.monotonic()
    while True:
        with suppress(subprocess.TimeoutExpired):
            return process.wait(1)
        if (beat := heartbeat.stat().st_mtime_ns) != last_beat:
            last_beat, seen_at = beat, time.monotonic()
        elif timeout and time.monotonic() - seen_at > timeout:
            raise RunError(
                f"{' or '.join(stages)} made no progress for {clock(timeout)}, and was stopped. Its finished work is "
                "kept. If it was only slow, raise runtime.stall_seconds."
            )
