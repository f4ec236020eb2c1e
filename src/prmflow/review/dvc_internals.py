"""Whether DVC is using a file. It has no public way to ask; tests/review/test_runs.py checks this against DVC."""

import json
from pathlib import Path

import psutil


def is_in_use(root: Path, path: Path) -> bool:
    """Whether a running stage reads or writes `path`, or a folder that holds it."""
    try:
        locks = json.loads((root / ".dvc" / "tmp" / "rwlock").read_bytes())
    except (OSError, ValueError):  # DVC rewrites the file in place, just before a stage and just after it.
        return False
    holders = [(name, holder) for name, holders in locks.get("read", {}).items() for holder in holders]
    holders += locks.get("write", {}).items()
    path = path.parent.resolve() / path.name
    return any(
        path.is_relative_to((root / name).resolve()) and psutil.pid_exists(holder["pid"]) for name, holder in holders
    )
