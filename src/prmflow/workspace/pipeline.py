"""Running DVC, which alone decides what is stale."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from prmflow.errors import FAILURE_FILE_VARIABLE, InputError, RunError
from prmflow.processes import supervised, with_own_python
from prmflow.workspace.layout import Workspace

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


def is_stale(workspace: Workspace) -> bool:
    # Stopped while it rewrites this file, DVC leaves it empty, and then refuses every command.
    if (locks := workspace.root / ".dvc/tmp/rwlock").exists() and not locks.stat().st_size:
        locks.unlink()
    status = subprocess.run([*DVC, "status", "--json"], cwd=workspace.root, capture_output=True, text=True)
    if status.returncode:
        raise InputError(
            f"DVC cannot read the pipeline in {workspace.root}. Compare its params.yaml and dvc.yaml with those of a "
            f"new workspace (`prmflow init DIR`). {status.stderr.strip()}"
        )
    return status.stdout.strip() != "{}"


def reproduce(workspace: Workspace, *stages: str) -> bool:
    """Brings the stages up to date in their order, and says whether that changed anything."""
    before = locked_stages(workspace)
    with tempfile.TemporaryDirectory() as scratch:
        # DVC turns every failure into status 255, so the stage leaves word of bad input in a file.
        failure = Path(scratch) / "failure"
        env = with_own_python() | {FAILURE_FILE_VARIABLE: str(failure)}
        command = [*DVC, "repro", "--single-item", *stages]
        with supervised(command, cwd=workspace.root, env=env, stdout=subprocess.DEVNULL) as process:
            status = process.wait()
        if status:
            # DVC deleted the stage's last results before it started. They are still in its cache.
            subprocess.run([*DVC, "checkout", "--force", *stages], cwd=workspace.root, capture_output=True)
            if failure.exists():
                raise InputError(failure.read_text(encoding="utf-8"))
            raise RunError("A stage failed, for the reason above. Earlier results and samples are kept.")
    return locked_stages(workspace) != before


def locked_stages(workspace: Workspace) -> dict[str, Any]:
    """dvc.lock: the hashes of what each stage last read and wrote."""
    lock = workspace.root / "dvc.lock"
    return dict(YAML(typ="safe").load(lock).get("stages", {})) if lock.exists() else {}
