"""What `prmflow gc` frees: all that the workspace, the aliases and the rollbacks can do without."""

import json
from functools import partial

from mlflow.artifacts import list_artifacts
from mlflow.entities.model_registry import ModelVersion

from prmflow.config.params import Params
from prmflow.core.errors import RunError
from prmflow.pipeline.dvc.repro import stages_in
from prmflow.pipeline.garbage import Garbage, old_checkpoints, old_features, old_outputs, old_samples
from prmflow.pipeline.workspace import Workspace
from prmflow.registry.connection import CHECKPOINT, FREED_TAG, Registry
from prmflow.registry.history import History, now
from prmflow.registry.lineage import FORMAT_TAG
from prmflow.registry.mlflow_internals import delete_artifacts

WEIGHTS = f"artifacts/{CHECKPOINT}"


def find_garbage(
    registry: Registry, workspace: Workspace, params: Params, rollbacks: int | None
) -> tuple[list[Garbage], list[ModelVersion]]:
    """Also returns the versions that are kept, with their samples and labels."""
    spared, locks = spared_versions(registry, rollbacks), []
    for version in spared:
        with registry.record(version, "dvc.lock") as file:
            locks.append(stages_in(file.read_text(encoding="utf-8")))
    in_use = [params, *(Params(**json.loads(version.tags["prmflow.params"])) for version in spared)]
    garbage = [
        *old_checkpoints(workspace),
        *old_samples(workspace, in_use),
        *old_features(workspace, params),
        *old_outputs(workspace, locks),
        *old_weights(registry, rollbacks),
    ]
    return garbage, spared


def spared_versions(registry: Registry, rollbacks: int | None) -> list[ModelVersion]:
    """Those with an alias, those that `rollbacks` rollbacks would restore, and the latest, which may await the gate."""
    versions, champions = _own_versions(registry), History.read(registry).succession
    spared = {*registry.aliases().values(), *(champions if rollbacks is None else champions[-rollbacks - 1 :])}
    return [each for each in versions if str(each.version) in spared or each is versions[-1]]


def old_weights(registry: Registry, rollbacks: int | None) -> list[Garbage]:
    """A version keeps its tags, decisions and data, so it can still be reproduced."""
    spared, garbage = {each.version for each in spared_versions(registry, rollbacks)}, []
    for version in _own_versions(registry):
        if version.version not in spared:
            number = str(version.version)
            uri = registry.client.get_model_version_download_uri(registry.name, number)
            if size := sum(file.file_size or 0 for file in list_artifacts(f"{uri}/{WEIGHTS}")):
                free = partial(_free, registry, number, uri, rollbacks)
                garbage.append(Garbage(f"weights of {registry.name} version {number}", size, free))
    return garbage


def _own_versions(registry: Registry) -> list[ModelVersion]:
    return [version for version in registry.versions() if FORMAT_TAG in version.tags]


def _free(registry: Registry, number: str, uri: str, rollbacks: int | None) -> None:
    # The tag bars any new promotion. One that happened just before is caught by checking again.
    registry.client.set_model_version_tag(registry.name, number, FREED_TAG, now())
    if number in {str(each.version) for each in spared_versions(registry, rollbacks)}:
        registry.client.delete_model_version_tag(registry.name, number, FREED_TAG)
        raise RunError(f"Version {number} was given an alias meanwhile, and is kept. Run `prmflow gc` again.")
    delete_artifacts(uri, WEIGHTS)
