"""The registry that a workspace holds when no server is configured."""

import sqlite3
from contextlib import closing
from pathlib import Path

import mlflow
from filelock import FileLock

from prmflow.core.files import staged
from prmflow.pipeline.workspace import Workspace

ARTIFACTS = "mlartifacts"
LOCATIONS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}


def artifact_root(workspace: Workspace) -> str:
    return (workspace.root / ARTIFACTS).as_uri()


def embedded_uri(workspace: Workspace) -> str:
    """The file is where MLflow looks by default, so its own commands work in the workspace with no set-up."""
    database = workspace.root / "mlflow.db"
    workspace.state.mkdir(exist_ok=True)
    with FileLock(workspace.state / "registry.lock"):
        if database.exists():
            _follow_move(database, artifact_root(workspace))
        else:
            # MLflow makes its tables in many transactions, and cannot go on from half of them.
            with staged(database) as draft:
                mlflow.MlflowClient(f"sqlite:///{draft}").search_experiments()
    return f"sqlite:///{database}"


def _follow_move(database: Path, here: str) -> None:
    """MLflow stores absolute paths. Left so, a copy of a workspace would write and delete the original's files."""
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        places = {place for (place,) in connection.execute("SELECT artifact_location FROM experiments")}
        for old in (place for place in places - {here} if place.startswith("file:") and place.endswith(ARTIFACTS)):
            for table, column in LOCATIONS.items():
                connection.execute(
                    f"UPDATE {table} SET {column} = :here || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column}, 1, length(:old)) = :old",
                    {"here": here, "old": old},
                )
