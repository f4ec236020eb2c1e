"""Running DVC, which alone decides what is stale, and repairing a workspace after a kill or a full disk."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import psutil
from ruamel.yaml.error import YAMLError

from prmflow.config.document import make_readable_for_dvc
from prmflow.core.errors import FAILURE_FILE_VARIABLE, InputError, RunError, reported_error
from prmflow.core.files import Record, remove, write_text
from prmflow.core.fork_server import fork_server, python_command
from prmflow.core.processes import child_environment, supervised
from prmflow.core.progress import HEARTBEAT_VARIABLE, clock
from prmflow.hardware.gpus import has_gpu_driver
from prmflow.workspace.dvc.dependencies import declare_dependencies
from prmflow.workspace.dvc.internals import process_using, remove_damaged_rwlock
from prmflow.workspace.dvc.lock_file import STAGES, all_stages, locked_stages, read_lock_file
from prmflow.workspace.folder import BusyError, Workspace, git
from prmflow.workspace.inputs import was_all_read

DVC = ("-m", "dvc", "--wait-for-lock")
BACKUP = "dvc.lock.before"
PRELOADED = (
    "dvc.cli.parser",
    "dvc.ignore",
    "dvc.repo.plots",
    "dvc.repo.reproduce",
    "dvc.stage.run",
    "dvc_data.index",
    "scmrepo.git.backend.dulwich",
    "scmrepo.git.backend.pygit2",
    "numba",
    "prmflow.stages.entry",
    "prmflow.workspace.results",
    "prmflow.sampling.embedded",
    "prmflow.sampling.remote",
    "prmflow.model.local",
    "prmflow.training.frozen.fitting",
    "transformers.models.llama.modeling_llama",
)


def run_dvc(workspace: Workspace, *arguments: str, **options: Any) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, *DVC, *arguments], cwd=workspace.root, capture_output=True, text=True, **options
    )


def forking_stages() -> AbstractContextManager[None]:
    """Inside it, no stage waits for its imports. CUDA does not survive a fork, so this is for machines with no GPU."""
    return fork_server(PRELOADED) if sys.platform == "linux" and not has_gpu_driver() else nullcontext()


def reproduce(workspace: Workspace, *stages: str) -> bool:
    """Brings stages of prmflow's up to date in their order, and says whether that changed anything."""
    declare_dependencies(workspace, params := workspace.params())
    before = locked_stages(workspace)
    try:
        with guarding_lock_file(workspace):
            _repro(workspace, stages, params.runtime.stall_seconds)
            if stages == ("prepare",) and not was_all_read(workspace, params.prepare.data):
                _repro(workspace, stages, params.runtime.stall_seconds, "--force")
    except BaseException:  # Also Ctrl-C, and a run that is cancelled.
        with suppress(OSError):
            recover(workspace)
        # DVC deleted the stage's last results before it started. They are still in its cache. In a session of its
        # own, a second Ctrl-C does not cut the copying short.
        run_dvc(workspace, "checkout", "--force", *stages, start_new_session=True)
        raise
    return locked_stages(workspace) != before


def _repro(workspace: Workspace, stages: tuple[str, ...], stall_seconds: int | None, *options: str) -> None:
    # In the workspace, where a launcher's other nodes can reach it.
    (heartbeat := workspace.state / "heartbeat").touch()
    with tempfile.TemporaryDirectory() as scratch:
        # DVC turns every failure into status 255, so the stage writes its own status and message to a file.
        failure = Path(scratch) / "failure"
        env = child_environment() | {FAILURE_FILE_VARIABLE: str(failure), HEARTBEAT_VARIABLE: str(heartbeat)}
        command = python_command(*DVC, "repro", "--single-item", *options, *stages)
        with supervised(command, cwd=workspace.root, env=env, stdout=subprocess.DEVNULL) as process:
            status = _wait(process, workspace, heartbeat, stall_seconds, stages)
        if status:
            raise reported_error(failure) or RunError(
                f"{' or '.join(stages)} failed, for the reason above. Earlier results and samples are kept."
            )


def _wait(
    process: subprocess.Popen[bytes],
    workspace: Workspace,
    heartbeat: Path,
    timeout: int | None,
    stages: tuple[str, ...],
) -> int:
    """Waits for DVC, and raises on a stall. The heartbeat's time may be another node's, so only changes count."""
    last_beat, seen_at = heartbeat.stat().st_mtime_ns, time.monotonic()
    while True:
        with suppress(subprocess.TimeoutExpired):
            return process.wait(1)
        # With no stage under it, DVC is hashing or copying a large output, which sends no heartbeat.
        if (beat := heartbeat.stat().st_mtime_ns) != last_beat or not _has_stage(workspace):
            last_beat, seen_at = beat, time.monotonic()
        elif timeout and time.monotonic() - seen_at > timeout:
            raise RunError(
                f"{' or '.join(stages)} made no progress for {clock(timeout)}, and was stopped. Its finished work is "
                "kept. If it was only slow, raise runtime.stall_seconds."
            )


def _has_stage(workspace: Workspace) -> bool:
    with suppress(psutil.NoSuchProcess):
        return (dvc := process_using(workspace.root, workspace.root)) is not None and bool(
            psutil.Process(dvc).children()
        )
    return False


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
    if (status := run_dvc(workspace, "status", "--json", *(stages or STAGES))).returncode:
        raise _unreadable(workspace, status.stderr)
    return dict(json.loads(status.stdout))


def _unreadable(workspace: Workspace, output: str) -> RunError:
    """DVC's exit status tells no causes apart, so its words have to."""
    cause = output.strip().removeprefix("ERROR: ")
    if "is busy" in cause:
        return BusyError(f"Another DVC command is working in {workspace.root}. Wait for it, or stop it. {cause}")
    if "git-ignored" in cause:
        rules = git(workspace.root, "check-ignore", "--verbose", "dvc.yaml", "dvc.lock") or "see .gitignore"
        return InputError(
            f"DVC refuses a file that Git ignores: {cause} Remove the rule ({rules}), or exempt the file with a line "
            f"such as `!dvc.lock` in {workspace.root / '.gitignore'}."
        )
    return InputError(
        f"DVC cannot read the pipeline in {workspace.root}: {cause}\nMend what that names. A new workspace (`prmflow "
        "init DIR`) has a params.yaml and a dvc.yaml to compare with."
    )


@contextmanager
def guarding_lock_file(workspace: Workspace) -> Iterator[None]:
    """DVC rewrites dvc.lock in place, so a copy is kept until it has done so."""
    write_text(workspace.state / BACKUP, read_lock_file(workspace))
    yield
    (workspace.state / BACKUP).unlink()


def recover(workspace: Workspace) -> None:
    _restore_lock_file(workspace)
    remove_damaged_rwlock(workspace.root)
    _remove_abandoned_drafts(workspace)


def _restore_lock_file(workspace: Workspace) -> None:
    if (backup := workspace.state / BACKUP).exists():
        after, before = _complete_stages(workspace.lock_file), _complete_stages(backup)
        if not after or before - after:
            backup.replace(workspace.lock_file)
            if not before:
                workspace.lock_file.unlink()
        backup.unlink(missing_ok=True)


def _complete_stages(lock_file: Path) -> set[str]:
    """The names of the stages in a lock file, or none if it is truncated."""
    try:
        stages = all_stages(lock_file.read_text(encoding="utf-8"))
        return set(stages) if all(_is_complete(name, stage) for name, stage in stages.items()) else set()
    except (OSError, YAMLError, KeyError, TypeError, ValueError, AttributeError):
        return set()


def _is_complete(name: str, stage: Record) -> bool:
    """prmflow's stages end with their outputs' sizes. A user's may have a command and nothing else."""
    return all(isinstance(out["size"], int) for out in stage["outs"]) if name in STAGES else bool(stage["cmd"])


def _remove_abandoned_drafts(workspace: Workspace) -> None:
    """An atomic write goes to `.NAME.PID.draft` first, which stays behind if its process is killed."""
    drafts = [*workspace.root.glob(".*.draft"), *workspace.state.glob(".*.draft")]
    drafts += [*workspace.outputs.rglob(".*.draft"), *(workspace.root / "metrics").rglob(".*.draft")]
    for draft in drafts:
        pid = draft.with_suffix("").suffix.lstrip(".")
        if pid.isdigit() and not psutil.pid_exists(int(pid)):
            remove(draft)
