"""Registering the trained model once, with the records that let it be checked, compared and rebuilt anywhere."""

import asyncio
import json
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from importlib.metadata import version as installed
from itertools import islice
from pathlib import Path

import mlflow
from mlflow.entities.model_registry import ModelVersion
from mlflow.models import ModelSignature
from mlflow.types.schema import Array, ColSpec, DataType, Schema

from prmflow.config.params import Params
from prmflow.core.files import Record, write_json
from prmflow.core.tree import read_trees, read_trees_of
from prmflow.evaluation.calibration import Calibration
from prmflow.evaluation.samples import read_samples
from prmflow.evaluation.scoring import labelled_solutions, up_to_first_error
from prmflow.pipeline.dvc.plugin_code import local_sources, plugin_paths
from prmflow.pipeline.dvc.remote import default_remote, public_part
from prmflow.pipeline.scorer import workspace_scorer
from prmflow.pipeline.workspace import Workspace
from prmflow.registry.ancestry import CALIBRATION as CALIBRATION
from prmflow.registry.ancestry import write_records
from prmflow.registry.connection import CHECKPOINT, FREED_TAG, Registry
from prmflow.registry.history import History
from prmflow.registry.lineage import WEIGHTS_TAG, lineage_tags, weights_hash
from prmflow.reward.scores import ScoringConfig
from prmflow.training.ancestry import TRAINED_ON as TRAINED_ON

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
SCORING_PACKAGES = ("mlflow", "numpy", "pandas", "psutil", "pydantic", "torch", "transformers")
PROBE, REMOTE = "probe.json", "remote.json"
DATA, PLUGINS = "data", "plugins"
PROBE_SOLUTIONS = 8


def scoring_of(version: ModelVersion) -> ScoringConfig:
    return ScoringConfig.from_record(json.loads(version.tags[SCORING_TAG]))


def versions_of(registry: Registry, weights: str, scoring: ScoringConfig) -> list[ModelVersion]:
    """A model is its weights and how they are read: with another threshold, it gives other answers."""
    return [
        each
        for each in registry.versions()
        if each.tags.get(WEIGHTS_TAG) == weights and scoring.matches(scoring_of(each))
    ]


def register(registry: Registry, workspace: Workspace, params: Params, run_id: str) -> tuple[str, bool]:
    """Returns the version that holds this model, and whether it is new."""
    weights, calibration = weights_hash(workspace.model), Calibration.load(workspace.calibration)
    for known in versions_of(registry, weights, calibration.scoring):
        if FREED_TAG not in known.tags:
            return str(known.version), False

    _store_records(registry, workspace, params, run_id)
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
                code_paths=[str(Path(__file__).parents[1])],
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


def _store_records(registry: Registry, workspace: Workspace, params: Params, run_id: str) -> None:
    calibration = Calibration.load(workspace.calibration)
    probes = list(islice(_sampled_probes(workspace, calibration.scoring), PROBE_SOLUTIONS))
    probes = probes or asyncio.run(_labelled_probes(workspace, params, calibration.scoring))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_records(folder, workspace, params)
        write_json(folder / PROBE, {"solutions": probes})
        write_json(folder / REMOTE, public_part(default_remote(workspace)))
        registry.client.log_artifacts(run_id, scratch)
    registry.client.log_artifacts(run_id, str(workspace.sources), DATA)
    for _, path in plugin_paths(params):
        for file in local_sources(workspace.root, path):
            place = PLUGINS / file.parent.relative_to(workspace.root)
            registry.client.log_artifact(run_id, str(file), place.as_posix())


def _sampled_probes(workspace: Workspace, scoring: ScoringConfig) -> Iterator[Record]:
    """One solution for each validation problem, with the step scores that the evaluate stage gave it."""
    scored = {each.id: each for each in read_samples(workspace.scores("validation"))}
    for tree in read_trees_of(workspace.samples("validation"), scored):
        for rollout, sample in zip(tree.rollouts, scored[tree.problem.id].samples, strict=False):
            # A step past the model's context has a score of exactly 0, and the model as served would refuse it.
            if sample.scores and sample.scores[-1]:
                yield {"problem": tree.problem.question, "steps": rollout.path, "scores": sample.step_scores(scoring)}
                break


async def _labelled_probes(workspace: Workspace, params: Params, scoring: ScoringConfig) -> list[Record]:
    """Where nothing was sampled: solutions from validation's step labels."""
    labelled = labelled_solutions(read_trees(workspace.imported("validation")))
    solutions = [up_to_first_error(each) for each in labelled[:PROBE_SOLUTIONS]]
    async with workspace_scorer(workspace, params) as model:
        scored = await model.probabilities(solutions)
    return [
        {"problem": question, "steps": steps, "scores": scoring.step_scores(probabilities)}
        for (question, steps), probabilities in zip(solutions, scored, strict=True)
        if len(probabilities.positive) == len(steps)
    ]
