"""What prmflow needs of MLflow and its public API does not offer.

test_mlflow_internals.py and test_backbones.py in tests/registry check it against the installed MLflow.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

LOCATION_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}


def delete_artifacts(root_uri: str, path: str) -> None:
    """The public API deletes a whole model or run, and never some of its files."""
    get_artifact_repository(root_uri).delete_artifacts(path)


def file_sizes(root_uri: str) -> dict[str, int]:
    """The public API keeps the location that a model had when it was first asked, though its workspace may move."""
    return {each.path: each.file_size or 0 for each in get_artifact_repository(root_uri).list_artifacts()}


def upload_file(root_uri: str, file: Path) -> None:
    """By location, for the same reason."""
    get_artifact_repository(root_uri).log_artifact(str(file))


def move_artifact_root(database: Path, root_uri: str) -> None:
    """Points all that was stored under another local folder of the same name at `root_uri`.

    No call of MLflow's changes an artifact location once it is stored, so this is SQL on its tables.
    """
    name = root_uri.rpartition("/")[2]
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        roots = {root for (root,) in connection.execute("SELECT artifact_location FROM experiments")}
        for old in (root for root in roots - {root_uri} if root.startswith("file:") and root.endswith(name)):
            for table, column in LOCATION_COLUMNS.items():
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column}, 1, length(:old)) = :old",
                    {"new": root_uri, "old": old},
                )
