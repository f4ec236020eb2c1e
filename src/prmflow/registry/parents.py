"""What a version and its ancestors learnt from, and pinning and fetching the one that `train.backbone` names."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion

from prmflow.config.hub import (
    LOCK,
    ModelSource,
    backbone_source,
    damaged_file,
    pinned_backbone,
    pinned_version,
    pins_of,
)
from prmflow.config.model_stages import TrainParams
from prmflow.config.params import Params
from prmflow.config.section import HASH_DIGITS, PinnedVersion, Registered
from prmflow.core.errors import InputError, RunError
from prmflow.core.files import atomic_write, copy_folder, write_json
from prmflow.core.labels import training_trees
from prmflow.core.progress import note
from prmflow.core.tree import read_trees
from prmflow.data.near_duplicates import FINGERPRINT_FILES, FINGERPRINTS, QUESTIONS, Fingerprints
from prmflow.evaluation.calibration import Calibration
from prmflow.evaluation.held_out import HeldOut
from prmflow.model.scores import SCORING_FILE
from prmflow.registry.choice import ModelChoice
from prmflow.registry.connection import FREED_TAG, Registry, open_registry
from prmflow.registry.lineage import FORMAT_TAG, RECORDS_TAG, SCORING_TAG, WEIGHTS_TAG, params_recorded_in, weights_hash
from prmflow.training.parent import ANCESTRY, REPORT, UNKNOWN, Ancestry, base_of, label_hashes, parent_of
from prmflow.workspace.dvc.storage import track_parents
from prmflow.workspace.folder import BusyError, Workspace
from prmflow.workspace.garbage import old_parents, parents_in_use
from prmflow.workspace.parents import last_trained_with, settled_pin, write_pin

CALIBRATION = "tuning.json"


def write_records(folder: Path, workspace: Workspace, params: Params) -> None:
    """The gate leaves out the problems in a version's records, so those hold its ancestors' problems too."""
    parent = parent_of(train := pinned_backbone(params.train))
    inherited = (parent and parent.ancestry) or Ancestry({}, [], {}, {})

    shutil.copyfile(workspace.model / FINGERPRINTS, folder / FINGERPRINTS)
    calibration = Calibration.load(workspace.calibration)
    calibrated = list(dict.fromkeys([*calibration.problem_ids, *inherited.calibrated]))
    replace(calibration, problem_ids=calibrated).save(folder / CALIBRATION)

    # The calibration lists only problems with samples. A child may set another share of the step labels aside.
    labelled = HeldOut(labelled=list(read_trees(workspace.imported("validation"))))
    calibrated = sorted({*calibrated, *labelled.calibration_part(params.evaluate.tuning_share).ids})
    labels = inherited.labels | label_hashes(training_trees(workspace.training_files))
    base = base_of(train)
    settings = train.model_dump() | base.model_dump(include={"backbone", "revision", "parent"})
    Ancestry(labels, calibrated, settings, pins_of(backbone_source(base))).save(folder)


def fingerprints_of(registry: Registry, version: ModelVersion) -> Fingerprints:
    with registry.record(version, FINGERPRINTS if RECORDS_TAG in version.tags else QUESTIONS) as file:
        return Fingerprints.load(file)


def trained_on(choice: ModelChoice) -> Fingerprints:
    """What any model has learnt from, as far as can be known."""
    if named := choice.registered():
        with open_registry(choice.workspace, named.name) as registry:
            version = registry.version(registry.number(named))
            return fingerprints_of(registry, version) if FORMAT_TAG in version.tags else Fingerprints()
    found, workspace = None, choice.workspace
    if not choice.is_url:
        (source := ModelSource(str(choice.model), "main", "--model")).check()
        if (found := Fingerprints.find(source.file)) is None and not source.file(SCORING_FILE):
            return Fingerprints()  # Someone else's.
    if found is None and workspace and workspace.labels.exists():
        note(f"{choice.model} does not say what it was trained on, so this workspace's training problems stand in.")
        return Fingerprints.of(tree.problem for tree in workspace.training_trees())
    if found is None:
        note(f"warning: {choice.model} does not say what it was trained on. Name it in the registry to leave that out.")
    return found or Fingerprints()


def ancestry_of(registry: Registry, version: ModelVersion) -> Ancestry:
    if registry.has_record(version, ANCESTRY):
        with registry.record(version, ANCESTRY) as file:
            return Ancestry.load(file)
    # A version without that record has no registered parent, and its other records hold all but its labels.
    train = params_recorded_in(version).train
    with registry.record(version, CALIBRATION) as calibration:
        return Ancestry(
            dict.fromkeys(sorted(fingerprints_of(registry, version).ids), UNKNOWN),
            Calibration.load(calibration).problem_ids,
            train.model_dump(),
            registry.json_of(version, LOCK.name).get(f"{train.backbone}@{train.revision}", {}),
        )


def pin_parent(workspace: Workspace) -> Params:
    """Writes the parent of the next run into params.yaml. The caller holds the workspace's lock."""
    before = workspace.params()
    if (params := with_next_parent(workspace, before)) != before:
        write_pin(workspace, params.train.parent)
    if params.train.is_warm or workspace.parent_pointer.exists():
        copies = sorted(pin.folder for pin in parents_in_use(params.train))
        track_parents(workspace, [folder for folder in copies if _is_whole(workspace.root / folder)])
        for garbage in old_parents(workspace, params.train):
            garbage.free()
    return params


def pin_parent_if_idle(workspace: Workspace, params: Params) -> Params:
    try:
        with workspace.locked():
            return pin_parent(workspace)
    except BusyError:  # params.yaml must not change under a run.
        return with_next_parent(workspace, params)


def with_next_parent(workspace: Workspace, params: Params) -> Params:
    """As `pin_parent`, and leaves params.yaml as it is."""
    pin = _next_parent(workspace, params.train)
    return params.model_copy(update={"train": params.train.model_copy(update={"parent": pin.text if pin else None})})


def _next_parent(workspace: Workspace, params: TrainParams) -> PinnedVersion | None:
    """The version that the next run's model comes from, which is also fetched. None if train.backbone names none."""
    if not params.is_warm:
        return None
    if not (pin := settled_pin(workspace, params) or _parent_from_elsewhere(workspace, params)):
        return current_parent(workspace, params.backbone)
    with open_registry(workspace, pin.name):
        fetch_parent(pin, workspace, workspace)
    return pin


def _parent_from_elsewhere(workspace: Workspace, params: TrainParams) -> PinnedVersion | None:
    """The copy that `dvc pull` brought a clone, as long as the clone's registry has no parent to put in its place."""
    if not (pin := pinned_version(params)) or not _is_whole(workspace.root / pin.folder):
        return None
    with open_registry(workspace, pin.name) as registry:
        if _version_at(pin, registry) or Registered.parse(params.backbone).alias in registry.aliases():
            return None
    note(f"{params.backbone} is not in this registry, so the parent stays {pin}, of which the workspace has a copy.")
    return pin


def current_parent(workspace: Workspace, backbone: str) -> PinnedVersion:
    """The version that `backbone` names at this moment, which is also fetched."""
    named = Registered.parse(backbone)
    with open_registry(workspace, named.name) as registry:
        if not (number := named.version or registry.aliases().get(named.alias)):
            raise InputError(f"train.backbone is {backbone}, and {_without_alias(registry, named.alias, workspace)}")
        pin = pin_of(registry.own_version(number))
        fetch_parent(pin, workspace, workspace)
    return pin


def _without_alias(registry: Registry, alias: str, workspace: Workspace) -> str:
    lacks = f"{registry.name} has no {alias}"
    if others := " or ".join(f"models:/{registry.name}@{other}" for other in registry.aliases()):
        return f"{lacks}. Set it to {others}, or to a language model."
    last = last_trained_with(workspace)
    example = last if last and not last.is_warm else TrainParams()
    return (
        f"{lacks} to start from. Train the first one from a language model, as with `prmflow run --set "
        f"train.backbone={example.backbone}`, and then set train.backbone back. If it is in another registry, name "
        "that in MLFLOW_TRACKING_URI."
    )


def pin_of(version: ModelVersion) -> PinnedVersion:
    return PinnedVersion(version.name, str(version.version), version.tags[WEIGHTS_TAG][:HASH_DIGITS])


def _version_at(pin: PinnedVersion, registry: Registry) -> ModelVersion | None:
    return next((each for each in registry.versions() if WEIGHTS_TAG in each.tags and pin_of(each) == pin), None)


def fetch_parent(pin: PinnedVersion, workspace: Workspace, home: Workspace | None) -> None:
    """Copies the version and its records into `workspace`, unless they are there. A registry must be open."""
    folder = workspace.root / pin.folder
    if not _is_whole(folder):
        _fetch(pin, folder, home)
    # A frozen model may have been cut from another version. Training can do without that one, and then says so.
    own = Ancestry.load(folder / ANCESTRY).params
    if own.mode == "frozen" and (origin := pinned_version(own)) and not _is_whole(workspace.root / origin.folder):
        with suppress(InputError):
            _fetch(origin, workspace.root / origin.folder, home)


def _is_whole(folder: Path) -> bool:
    names = {file.name for file in folder.glob("*")}
    return names >= {ANCESTRY, REPORT} and not names.isdisjoint(FINGERPRINT_FILES) and not damaged_file(folder)


def _fetch(pin: PinnedVersion, folder: Path, home: Workspace | None) -> None:
    registry = Registry(pin.name)
    if (version := _version_at(pin, registry)) is None:
        raise InputError(
            f"The model was trained from {pin} with the weights {pin.weights}, which this registry does not have. "
            "Name the registry that does in MLFLOW_TRACKING_URI."
        )
    note(f"Fetching {pin} to train from")
    with atomic_write(folder) as draft:
        with _weights(registry, version, home) as checkpoint:
            copy_folder(checkpoint, draft)
        if weights_hash(draft) != version.tags[WEIGHTS_TAG]:
            raise RunError(f"The stored weights of {pin} are damaged. Set train.backbone to another version.")
        # In the format that it was registered in, since models.lock has pinned the copy's bytes.
        write_json(draft / SCORING_FILE, json.loads(version.tags[SCORING_TAG]), int(version.tags[FORMAT_TAG]))
        ancestry_of(registry, version).save(draft)
        fingerprints_of(registry, version).save(draft)
        curve = registry.json_of(version, "metrics/plots/loss.json")["points"]
        write_json(draft / REPORT, {"metrics": registry.json_of(version, "metrics/train.json"), "curve": curve})


@contextmanager
def _weights(registry: Registry, version: ModelVersion, home: Workspace | None) -> Iterator[Path]:
    """From the registry, or if they were freed there, from a reproduction of the version."""
    pin = pin_of(version)
    if FREED_TAG not in version.tags:
        with registry.checkpoint(pin.version) as folder:
            yield folder
        return
    reproductions = (home.root if home else Path()).glob("reproduced/*/outputs/model")
    if not (rebuilt := next((each for each in reproductions if weights_hash(each) == version.tags[WEIGHTS_TAG]), None)):
        raise InputError(
            f"Training starts from {pin}, whose weights `prmflow gc` has freed. Rebuild them with `prmflow reproduce "
            f"models:/{pin.name}/{pin.version}`, and run this again."
        )
    yield rebuilt
