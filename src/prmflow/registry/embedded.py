"""The registry that a workspace holds when no server is configured."""

from pathlib import Path

import mlflow
from filelock import FileLock

from prmflow.core.files import atomic_write
from prmflow.pipeline.workspace import Workspace
from prmflow.registry.mlflow_internals import move_artifact_root

ARTIFACTS = "mlartifacts"


def artifact_root(folder: Path) -> str:
    return (folder / ARTIFACTS).as_uri()


def is_artifact_root(location: str) -> bool:
    """Whether prmflow chose it, and not the person who made the experiment."""
    return location.startswith("file:") and location.endswith(f"/{ARTIFACTS}")


def embedded_uri(workspace: Workspace) -> str:
    """The file is where MLflow looks by default, so its own commands work in the workspace with no set-up."""
    database = workspace.root / "mlflow.db"
    workspace.state.mkdir(exist_ok=True)
    with FileLock(workspace.state / "registry.lock"):
        if database.exists():
            # MLflow stores absolute paths, so a copy of a workspace would write and delete the original's files.
            move_artifact_root(database, artifact_root(workspace.root))
        else:
            # MLflow makes its tables in many transactions, and cannot recover if it is interrupted between them.
            with atomic_write(database) as draft:
                mlflow.MlflowClient(f"sqlite:///{draft}").search_experiments()
    return f"sqlite:///{database}"
