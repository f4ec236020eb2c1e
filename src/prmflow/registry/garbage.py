"""What `prmflow gc` frees: all that the workspace, the aliases and the rollbacks can do without."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

from mlflow.artifacts import list_artifacts
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from prmflow.config.params import Params
from prmflow.config.section import PinnedVersion
from prmflow.core.errors import InputError, RunError
from prmflow.registry.backbones import store_uri, stored_sizes
from prmflow.registry.card import decisions_on
from prmflow.registry.connection import CHAMPION, CHECKPOINT, FREED_TAG, Registry
from prmflow.registry.history import History, now
from prmflow.registry.lineage import (
    BACKBONE_TAG,
    COMMIT_TAG,
    ORIGIN_TAG,
    PARENT_TAG,
    RECORDS_TAG,
    params_recorded_in,
)
from prmflow.registry.mlflow_internals import delete_artifacts
from prmflow.registry.parents import pin_of
from prmflow.registry.registration import other_registry
from prmflow.workspace.dvc.lock_file import all_stages
from prmflow.workspace.folder import Workspace, git
from prmflow.workspace.garbage import (
    Garbage,
    old_checkpoints,
    old_features,
    old_outputs,
    old_parents,
    old_samples,
    parents_in_use,
)

WEIGHTS = f"artifacts/{CHECKPOINT}"


def find_garbage(
    registry: Registry, workspace: Workspace, params: Params, rollbacks: int | None
) -> tuple[list[Garbage], list[ModelVersion]]:
    """Also returns the versions that are kept, with their samples and labels."""
    if change := other_registry(registry, workspace):
        raise InputError(
            f"{change} That one does not know which versions' results to keep. Set the variable as it was, or move to "
            "the new registry with `prmflow run`."
        )
    spared = spared_versions(registry, workspace, rollbacks)
    locks = [all_stages(registry.text_of(version, "dvc.lock")) for version in spared]
    in_use = [params, *(params_recorded_in(version) for version in spared)]
    garbage = [
        *old_checkpoints(workspace),
        *old_samples(workspace, in_use),
        *old_features(workspace, params.train),
        *old_outputs(workspace, locks),
        *old_parents(workspace, params.train),
        *old_weights(registry, workspace, rollbacks, parents_in_use(params.train)),
    ]
    return garbage, spared


def spared_versions(registry: Registry, workspace: Workspace, rollbacks: int | None) -> list[ModelVersion]:
    """Those with an alias, those that `rollbacks` rollbacks would restore, and those that may yet be promoted."""
    champions, aliases = History.read(registry).succession, registry.aliases()
    spared = {*aliases.values(), *(champions if rollbacks is None else champions[-rollbacks - 1 :])}
    spared.update(str(latest.version) for latest in _registered_here(registry, workspace)[-1:])
    versions, champion = registry.own_versions(), aliases.get(CHAMPION)
    return [each for each in versions if str(each.version) in spared or _awaits_approval(each, champion)]


def old_weights(
    registry: Registry, workspace: Workspace, rollbacks: int | None, in_use: Iterable[PinnedVersion] = ()
) -> list[Garbage]:
    """Of the versions that this workspace registered. Each keeps its tags and records, so it can still be reproduced.

    The parent of a version that is kept keeps its weights, since that version cannot be trained again without them.
    """
    own, garbage, freed = _registered_here(registry, workspace), [], []
    foreign = [each for each in registry.own_versions() if FREED_TAG not in each.tags and each not in own]
    kept = [*spared_versions(registry, workspace, rollbacks), *foreign]
    needed = {*map(pin_of, kept), *in_use, *(pin for each in kept for pin in _parents(each))}
    others = _children_of_any_name(registry)
    for version in own:
        if (pin := pin_of(version)) not in needed:
            number = str(version.version)
            uri = registry.client.get_model_version_download_uri(registry.name, number)
            if size := sum(file.file_size or 0 for file in list_artifacts(f"{uri}/{WEIGHTS}")):
                free = partial(_free, registry, workspace, number, uri, rollbacks)
                what = f"weights of {pin}"
                if children := ", ".join(sorted({str(pin_of(each)) for each in others if pin in _parents(each)})):
                    what += f"; training {children} again will need `prmflow reproduce {number}` first"
                garbage.append(Garbage(what, size, free))
                freed.append(number)
    for store in sorted({each.tags[BACKBONE_TAG] for each in own if BACKBONE_TAG in each.tags}):
        if unused := _unused_files(registry, store, freed):
            free = partial(_prune, registry, store)
            garbage.append(Garbage("backbones of no kept version", sum(unused.values()), free))
    return garbage


def _free(registry: Registry, workspace: Workspace, number: str, uri: str, rollbacks: int | None) -> None:
    # The tag bars any new promotion. One that happened just before is caught by checking again.
    registry.tags.set(version := registry.version(number), FREED_TAG, now())
    if number in {str(each.version) for each in spared_versions(registry, workspace, rollbacks)}:
        registry.tags.delete(version, FREED_TAG)
        raise RunError(f"Version {number} was given an alias meanwhile, and is kept. Run `prmflow gc` again.")
    delete_artifacts(uri, WEIGHTS)


def _unused_files(registry: Registry, store: str, freed: Sequence[str] = ()) -> dict[str, int]:
    """The sizes of the shared files that no version needs, once those in `freed` are."""
    listings = (registry.shared_files(each) for each in registry.own_versions() if str(each.version) not in freed)
    needed = {digest for shared in listings if shared for digest in shared.hashes.values()}
    return {digest: size for digest, size in stored_sizes(store).items() if digest not in needed}


def _prune(registry: Registry, store: str) -> None:
    """Looks again, since a version may have been kept or registered meanwhile."""
    for digest in _unused_files(registry, store):
        delete_artifacts(store_uri(store), digest)


def _registered_here(registry: Registry, workspace: Workspace) -> list[ModelVersion]:
    noted = {f"models:/{file.name}" for file in workspace.registered.glob("*")}

    def is_own(version: ModelVersion) -> bool:
        if RECORDS_TAG in version.tags:
            return version.source in noted
        # An earlier release noted nothing. Others may have used the workspace's registry, but from other commits.
        commit = version.tags.get(COMMIT_TAG, "none")
        return registry.is_embedded and (commit == "none" or git(workspace.root, "cat-file", "-t", commit) == "commit")

    return list(filter(is_own, registry.own_versions()))


def _awaits_approval(version: ModelVersion, champion: str | None) -> bool:
    """It passed the gate against the champion of today."""
    return any(each.get("awaits_approval") and each["champion"] == champion for each in decisions_on(version)[-1:])


def _parents(version: ModelVersion) -> list[PinnedVersion]:
    return [PinnedVersion.parse(version.tags[tag]) for tag in (PARENT_TAG, ORIGIN_TAG) if tag in version.tags]


def _children_of_any_name(registry: Registry) -> list[ModelVersion]:
    """The versions that may have a parent under this registry's name."""
    found = registry.own_versions()
    with suppress(MlflowException):  # Unity Catalog takes no such filter.
        found += registry.client.search_model_versions(f"tags.`{PARENT_TAG}` LIKE '{registry.name}/%'")
    return found
