"""Repairing a workspace after a run was killed, or ran out of disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from prmflow.core.files import remove, write_text
from prmflow.pipeline.dvc.internals import remove_damaged_rwlock
from prmflow.pipeline.workspace import Workspace


@contextmanager
def guarding_lock_file(workspace: Workspace) -> Iterator[None]:
    """DVC rewrites dvc.lock in place, so a copy is kept until it has done so."""
    workspace.state.mkdir(exist_ok=True)
    before = workspace.lock_file.read_text(encoding="utf-8") if workspace.lock_file.exists() else ""
    write_text(_backup(workspace), before)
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
        stages = YAML(typ="safe").load(lock_file)["stages"]
        complete = all(isinstance(out["size"], int) for stage in stages.values() for out in stage.get("outs", [{}]))
    except (OSError, YAMLError, KeyError, TypeError, AttributeError):
        return set()
    return set(stages) if complete else set()
