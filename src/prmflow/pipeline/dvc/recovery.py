"""Repairing a workspace after a run was killed, or ran out of disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from ruamel.yaml.error import YAMLError

from prmflow.core.files import Record, remove, write_text
from prmflow.pipeline.dvc.internals import remove_damaged_rwlock
from prmflow.pipeline.dvc.lock_file import STAGES, all_stages, read_lock_file
from prmflow.pipeline.workspace import Workspace


@contextmanager
def guarding_lock_file(workspace: Workspace) -> Iterator[None]:
    """DVC rewrites dvc.lock in place, so a copy is kept until it has done so."""
    workspace.state.mkdir(exist_ok=True)
    write_text(_backup(workspace), read_lock_file(workspace))
    yield
    _backup(workspace).unlink()


def recover(workspace: Workspace) -> None:
    _restore_lock_file(workspace)
    remove_damaged_rwlock(workspace.root)
    _remove_abandoned_drafts(workspace)


def _restore_lock_file(workspace: Workspace) -> None:
    if (backup := _backup(workspace)).exists():
        after, before = _complete_stages(workspace.lock_file), _complete_stages(backup)
        if not after or before - after:
            backup.replace(workspace.lock_file)
            if not before:
                workspace.lock_file.unlink()
        backup.unlink(missing_ok=True)


def _remove_abandoned_drafts(workspace: Workspace) -> None:
    """An atomic write goes to `.NAME.PID.draft` first, which stays behind if its process is killed."""
    drafts = [*workspace.root.glob(".*.draft"), *workspace.state.glob(".*.draft")]
    drafts += [*workspace.outputs.rglob(".*.draft"), *(workspace.root / "metrics").rglob(".*.draft")]
    for draft in drafts:
        pid = draft.with_suffix("").suffix.lstrip(".")
        if pid.isdigit() and not psutil.pid_exists(int(pid)):
            remove(draft)


def _backup(workspace: Workspace) -> Path:
    return workspace.state / "dvc.lock.before"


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
