"""Several workspaces on one registry."""

import shutil
from dataclasses import replace

import mlflow
import pytest

from prmflow.core.errors import InputError
from prmflow.evaluation.calibration import Calibration
from prmflow.evaluation.gate import Decision
from prmflow.registry.card import record_decision
from prmflow.registry.connection import FREED_TAG, Registry, artifact_root, open_registry
from prmflow.registry.garbage import old_weights
from prmflow.registry.registration import check_registry, register
from prmflow.registry.tracking import log_run
from prmflow.workspace.folder import Workspace
from support.commands import in_process
from support.small import configure
from support.unity_catalog import as_unity_catalog

pytestmark = pytest.mark.flows


@pytest.fixture
def workspaces(first_run, tmp_path, monkeypatch):
    (tmp_path / "team").mkdir()
    shutil.copy(first_run.snapshot / "mlflow.db", tmp_path / "team")  # Quicker than making its tables.
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/team/mlflow.db")
    own = [Workspace(shutil.copytree(first_run.snapshot, tmp_path / name)) for name in "ab"]
    for workspace in own:
        configure(workspace, registry__name="shared")
    return own


def register_anew(workspace, threshold):
    """Another threshold makes another version."""
    calibration = Calibration.load(workspace.calibration)
    replace(calibration, scoring=replace(calibration.scoring, threshold=threshold)).save(workspace.calibration)
    configure(workspace, evaluate__threshold=threshold)
    with open_registry(workspace, "shared") as registry:
        params = workspace.params()
        return register(registry, workspace, params, log_run(registry, workspace, params))[0]


@pytest.mark.parametrize("is_unity_catalog", [False, True])
def test_gc_frees_only_its_own_versions_and_no_workspace_holds_anothers(workspaces, is_unity_catalog, monkeypatch):
    if is_unity_catalog:
        as_unity_catalog(monkeypatch)
    a, b = workspaces
    assert [register_anew(own, number / 10) for number, own in enumerate([a, b, a, b, a], 1)] == list("12345")
    with open_registry(a, "shared") as registry:
        record_decision(registry, "3", Decision(False, "it waits.", awaits_approval=True), by="gate", champion=None)
        for garbage in old_weights(registry, a, rollbacks=None):
            garbage.free()
        assert [each.version for each in registry.versions() if FREED_TAG in each.tags] == [1]
    shutil.rmtree(a.root)
    with open_registry(b, "shared") as registry, registry.checkpoint("2") as folder:
        assert (folder / "model.safetensors").read_bytes() == (b.model / "model.safetensors").read_bytes()


def test_gc_is_refused_under_another_registry_than_the_last_runs(workspaces, monkeypatch):
    register_anew(workspace := workspaces[0], 0.1)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    with pytest.raises(InputError, match="team/mlflow"):
        in_process("gc", cwd=workspace.root)


def test_an_experiment_in_another_workspaces_folder_gets_no_more_runs(workspaces):
    a, b = workspaces
    first, second = (Registry("shared", artifact_root(own.root)) for own in (a, b))
    experiments = [registry.experiment() for registry in (first, second, first, second)]
    locations = [first.client.get_experiment(each).artifact_location for each in experiments]
    assert (locations, len(set(experiments))) == ([artifact_root(own.root) for own in (a, b, a, b)], 2)


def test_an_experiment_that_the_team_placed_is_used_and_a_deleted_one_is_refused(workspaces):
    client = mlflow.MlflowClient()
    placed = client.create_experiment("shared", "s3://bucket/prm")
    with open_registry(workspaces[0], "shared") as registry:
        assert registry.experiment() == placed
    client.delete_experiment(placed)
    with pytest.raises(InputError, match=f"restore --experiment-id {placed}"):
        check_registry(workspaces[0], "shared")
