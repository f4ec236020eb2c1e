"""The records of what a version and all its ancestors were trained and calibrated on."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion

from prmflow.config.hub import LOCK, ModelSource, backbone_source, pinned_backbone, pins_of
from prmflow.config.model_stages import TrainParams
from prmflow.config.params import Params
from prmflow.core.files import read_json
from prmflow.core.labels import training_trees
from prmflow.core.progress import note
from prmflow.core.tree import read_trees
from prmflow.data.near_duplicates import FINGERPRINTS, QUESTIONS, Fingerprints
from prmflow.evaluation.calibration import Calibration
from prmflow.evaluation.held_out import HeldOut
from prmflow.model.scores import SCORING_FILE
from prmflow.registry.choice import ModelChoice
from prmflow.registry.connection import Registry, open_registry
from prmflow.registry.lineage import FORMAT_TAG, RECORDS_TAG
from prmflow.training.parent import ANCESTRY, UNKNOWN, Ancestry, base_of, label_hashes, parent_of
from prmflow.workspace.folder import Workspace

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
            version = registry.version(named.version or registry.resolve(named.alias))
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
    train = TrainParams(**json.loads(version.tags["prmflow.params"])["train"])
    with registry.record(version, CALIBRATION) as calibration, registry.record(version, LOCK.name) as lock:
        return Ancestry(
            dict.fromkeys(sorted(fingerprints_of(registry, version).ids), UNKNOWN),
            Calibration.load(calibration).problem_ids,
            train.model_dump(),
            read_json(lock).get(f"{train.backbone}@{train.revision}", {}),
        )
