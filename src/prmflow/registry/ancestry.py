"""The records of what a version and all its ancestors were trained and calibrated on."""

import json
from dataclasses import replace
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion

from prmflow.config.params import Params
from prmflow.config.training import Train
from prmflow.core.files import read_json
from prmflow.core.problem import Problem, read_problems, write_problems
from prmflow.core.tree import read_trees
from prmflow.data.labels.precedence import training_trees
from prmflow.evaluation.calibration import Calibration
from prmflow.evaluation.held_out import HeldOut
from prmflow.inference.pins import LOCK, pinned_backbone, pins_of
from prmflow.inference.source import backbone_source
from prmflow.pipeline.workspace import Workspace
from prmflow.registry.connection import Registry
from prmflow.training.ancestry import ANCESTRY, TRAINED_ON, UNKNOWN, Ancestry, label_hashes
from prmflow.training.parent import base_of, parent_of

CALIBRATION = "tuning.json"


def write_records(folder: Path, workspace: Workspace, params: Params) -> None:
    """The gate leaves out the problems in a version's records, so those hold its ancestors' problems too."""
    parent = parent_of(train := pinned_backbone(params.train))
    inherited = (parent and parent.ancestry) or Ancestry({}, [], {}, {})

    questions = [tree.problem.question for tree in workspace.training_trees()]
    if parent and (record := parent.record(TRAINED_ON)):
        questions += [problem.question for problem in read_problems(record)]
    write_problems(folder / TRAINED_ON, (Problem(question, "") for question in dict.fromkeys(questions)))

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


def ancestry_of(registry: Registry, version: ModelVersion) -> Ancestry:
    if any(each.path == ANCESTRY for each in registry.client.list_artifacts(str(version.run_id))):
        with registry.record(version, ANCESTRY) as file:
            return Ancestry.load(file)
    # A version without that record has no registered parent, and its other records hold all but its labels.
    train = Train(**json.loads(version.tags["prmflow.params"])["train"])
    with (
        registry.record(version, TRAINED_ON) as problems,
        registry.record(version, CALIBRATION) as calibration,
        registry.record(version, LOCK.name) as lock,
    ):
        return Ancestry(
            {problem.id: UNKNOWN for problem in read_problems(problems)},
            Calibration.load(calibration).problem_ids,
            train.model_dump(),
            read_json(lock).get(f"{train.backbone}@{train.revision}", {}),
        )
