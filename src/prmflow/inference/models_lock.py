"""The entries of models.lock, which pins models and Hub data sets. Outside a workspace, nothing is pinned."""

from pathlib import Path

from prmflow.core.files import read_json, write_json

LOCK = Path("models.lock")
"""The lock file's path within a workspace."""


def recorded_pins(workspace: Path | None, key: str) -> dict[str, str]:
    return dict(read_json(lock).get(key, {})) if (lock := _lock(workspace)) else {}


def pin(workspace: Path | None, key: str, kind: str, found: str) -> str:
    """The recorded pin of this `kind`. If there is none, `found` becomes it."""
    pins = recorded_pins(workspace, key)
    if kind not in pins and (lock := _lock(workspace)):
        write_json(lock, read_json(lock) | {key: pins | {kind: found}})
    return pins.get(kind, found)


def _lock(workspace: Path | None) -> Path | None:
    """Resolves symlinks, since a sweep's workspace links to its parent's lock and must write through the link."""
    return (workspace / LOCK).resolve() if workspace and (workspace / LOCK).exists() else None
