"""Registering the trained model, once."""

import json
import shutil
import tempfile
import warnings
from importlib.metadata import version as installed
from pathlib import Path

import mlflow
from mlflow.entities.model_registry import ModelVersion
from mlflow.models import ModelSignature
from mlflow.types.schema import Array, ColSpec, DataType, Schema

import prmflow
from prmflow.config.params import Params
from prmflow.evaluation.calibration import Calibration
from prmflow.pipeline.workspace import Workspace
from prmflow.registry.connection import CHECKPOINT, FREED_TAG, Registry
from prmflow.registry.history import History
from prmflow.registry.lineage import WEIGHTS_TAG, lineage_tags, weights_hash
from prmflow.registry.records import store_records
from prmflow.reward.scores import ScoringConfig

SCORING_TAG, SELECTION_TAG = "prmflow.card", "prmflow.picker"

SIGNATURE = ModelSignature(
    Schema([ColSpec(DataType.string, "problem"), ColSpec(Array(DataType.string), "steps")]),
    Schema(
        [
            ColSpec(Array(DataType.double), "scores"),
            ColSpec(DataType.double, "score"),
            ColSpec(DataType.long, "first_error"),
            ColSpec(Array(DataType.long), "ratings"),
        ]
    ),
)
SCRATCH = "registering-"
SCORING_PACKAGES = ("mlflow", "numpy", "pandas", "pydantic", "torch", "transformers")


def scoring_of(version: ModelVersion) -> ScoringConfig:
    return ScoringConfig.from_record(json.loads(version.tags[SCORING_TAG]))


def versions_of(registry: Registry, weights: str, scoring: ScoringConfig) -> list[ModelVersion]:
    """A model is its weights and how they are read: with another threshold, it gives other answers."""
    return [
        each for each in registry.versions() if each.tags.get(WEIGHTS_TAG) == weights and scoring_of(each) == scoring
    ]


def register(registry: Registry, workspace: Workspace, params: Params, run_id: str) -> tuple[str, bool]:
    """Returns the version that holds this model, and whether it is new."""
    weights, calibration = weights_hash(workspace.model), Calibration.load(workspace.calibration)
    for known in versions_of(registry, weights, calibration.scoring):
        if FREED_TAG not in known.tags:
            return str(known.version), False

    store_records(registry, workspace, params, run_id)
    for old in workspace.state.glob(f"{SCRATCH}*"):  # From a registration that was killed.
        shutil.rmtree(old)
    with tempfile.TemporaryDirectory(prefix=SCRATCH, dir=workspace.state) as scratch:
        # The trained checkpoint, with the aggregation and threshold that validation chose.
        checkpoint = shutil.copytree(workspace.model, Path(scratch) / CHECKPOINT)
        calibration.scoring.save(checkpoint)
        # MLflow warns that there are no type hints and no example to infer a signature from. One is given.
        with mlflow.start_run(run_id), warnings.catch_warnings(action="ignore", category=UserWarning):
            logged = mlflow.pyfunc.log_model(
                name="model",
                python_model=str(Path(__file__).with_name("pyfunc.py")),
                artifacts={CHECKPOINT: str(checkpoint)},
                signature=SIGNATURE,
                # With its own copy of the scoring code, a version loads where prmflow is not installed.
                code_paths=[str(Path(prmflow.__file__).parent)],
                pip_requirements=[f"{name}=={installed(name).partition('+')[0]}" for name in SCORING_PACKAGES],
            )
    tags = {
        WEIGHTS_TAG: weights,
        SCORING_TAG: json.dumps(calibration.scoring.to_record()),
        SELECTION_TAG: calibration.selection,
    }
    # The tags go into the creating call, so that no crash can leave a version that the search above would miss.
    tags |= lineage_tags(workspace, params)
    History.start(registry)
    created = registry.client.create_model_version(
        registry.name, logged.model_uri, run_id, tags=tags, model_id=logged.model_id
    )
    return str(created.version), True
