"""Putting a workspace in order after a run was killed, or ran out of disk."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from prmflow.core.files import remove, write_text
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
    if (backup := _backup(workspace)).exists():
        after, before = _whole_stages(workspace.lock_file), _whole_stages(backup)
        if not after or before - after:
            backup.replace(workspace.lock_file)
            if not before:
                workspace.lock_file.unlink()
        backup.unlink(missing_ok=True)
    # With half of this file, DVC refuses every command.
    if (locks := workspace.root / ".dvc/tmp/rwlock").exists():
        try:
            json.loads(locks.read_bytes())
        except ValueError:
            locks.unlink()
    for folder in (workspace.root, workspace.state, workspace.outputs, workspace.root / "metrics"):
        for draft in list((folder.glob if folder in (workspace.root, workspace.state) else folder.rglob)(".*.draft")):
            writer = draft.suffixes[-2].lstrip(".") if len(draft.suffixes) > 1 else ""
            if writer.isdigit() and not psutil.pid_exists(int(writer)):
                remove(draft)


def _backup(workspace: Workspace) -> Path:
    return workspace.state / "dvc.lock.before"


def _whole_stages(lock_file: Path) -> set[str]:
    """The names in a lock file, or none if it was cut short."""
    try:
        stages = YAML(typ="safe").load(lock_file)["stages"]
        is_whole = all(isinstance(out["size"], int) for stage in stages.values() for out in stage.get("outs", [{}]))
    except (OSError, YAMLError, KeyError, TypeError, AttributeError):
        return set()
    return set(stages) if is_whole else set()
