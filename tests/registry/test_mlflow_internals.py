"""What prmflow assumes of MLflow's tables and artifact stores, checked against the installed MLflow."""

import shutil
import sqlite3
from contextlib import closing

import pytest
from mlflow import MlflowClient
from mlflow.artifacts import list_artifacts

from prmflow.registry.connection import artifact_root, embedded_uri
from prmflow.registry.mlflow_internals import delete_artifacts
from prmflow.workspace.folder import Workspace


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A workspace with one of each thing that has an artifact location."""
    workspace, files = Workspace(tmp_path_factory.mktemp("original")), tmp_path_factory.mktemp("files")
    (files / "weights").mkdir()
    for name in ("weights/model.safetensors", "MLmodel"):
        (files / name).write_text("1234")
    client = MlflowClient(uri := embedded_uri(workspace), uri)
    experiment = client.create_experiment("prm", artifact_root(workspace.root))
    run_id = client.create_run(experiment).info.run_id
    model = client.create_logged_model(experiment, source_run_id=run_id)
    client.log_model_artifacts(model.model_id, str(files))
    client.create_registered_model("prm")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", uri)
        client.create_model_version("prm", model.model_uri, run_id, model_id=model.model_id)
    return workspace


def rows_that_name(folder, workspace):
    with closing(sqlite3.connect(workspace.root / "mlflow.db")) as connection:
        return [row for row in connection.iterdump() if folder in row]


def test_no_table_of_a_copied_workspace_points_at_the_original(original, tmp_path):
    copy = Workspace(shutil.copytree(original.root, tmp_path / "copy"))
    before = rows_that_name(artifact_root(original.root), copy)
    embedded_uri(copy)
    assert rows_that_name(artifact_root(original.root), copy) == []
    assert len(rows_that_name(artifact_root(copy.root), copy)) == len(before) >= 4


def test_deleting_a_versions_weights_keeps_its_other_files_and_the_originals(original, tmp_path):
    copy = Workspace(shutil.copytree(original.root, tmp_path / "café copy"))
    root = MlflowClient(uri := embedded_uri(copy), uri).get_model_version_download_uri("prm", "1")
    assert [file.file_size for file in list_artifacts(f"{root}/weights")] == [4]
    delete_artifacts(root, "weights")
    assert list_artifacts(f"{root}/weights") == []
    assert [file.path.rpartition("/")[2] for file in list_artifacts(root)] == ["MLmodel"]
    assert len(list(original.root.rglob("model.safetensors"))) == 1
