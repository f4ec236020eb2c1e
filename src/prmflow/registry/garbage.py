"""The registered weights that no alias and no rollback needs."""

from functools import partial

from mlflow.entities.model_registry import ModelVersion
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from prmflow.core.errors import RunError
from prmflow.pipeline.garbage import Garbage
from prmflow.registry.connection import CHECKPOINT, FREED_TAG, Registry
from prmflow.registry.history import History, now
from prmflow.registry.lineage import FORMAT_TAG

WEIGHTS = f"artifacts/{CHECKPOINT}"


def spared_versions(registry: Registry, rollbacks: int | None) -> list[ModelVersion]:
    """Those with an alias, those that `rollbacks` rollbacks would restore, and the latest, which may await the gate."""
    versions, line = _own_versions(registry), History.read(registry).succession
    spared = {*registry.aliases().values(), *(line if rollbacks is None else line[-rollbacks - 1 :])}
    return [each for each in versions if str(each.version) in spared or each is versions[-1]]


def old_weights(registry: Registry, rollbacks: int | None) -> list[Garbage]:
    """A version keeps its tags, decisions and data, so it can still be reproduced."""
    spared, garbage = {each.version for each in spared_versions(registry, rollbacks)}, []
    for version in _own_versions(registry):
        if version.version not in spared:
            number = str(version.version)
            store = get_artifact_repository(registry.client.get_model_version_download_uri(registry.name, number))
            if size := sum(file.file_size or 0 for file in store.list_artifacts(WEIGHTS)):
                free = partial(_free, registry, number, store, rollbacks)
                garbage.append(Garbage(f"weights of {registry.name} version {number}", size, free))
    return garbage


def _own_versions(registry: Registry) -> list[ModelVersion]:
    return [version for version in registry.versions() if FORMAT_TAG in version.tags]


def _free(registry: Registry, number: str, store: ArtifactRepository, rollbacks: int | None) -> None:
    # Marked first, which bars any new promotion. One that got in before shows in the second look.
    registry.client.set_model_version_tag(registry.name, number, FREED_TAG, now())
    if number in {str(each.version) for each in spared_versions(registry, rollbacks)}:
        registry.client.delete_model_version_tag(registry.name, number, FREED_TAG)
        raise RunError(f"Version {number} was given an alias meanwhile, and is kept. Run `prmflow gc` again.")
    store.delete_artifacts(WEIGHTS)
