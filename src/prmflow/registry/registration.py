"""Registering the trained model once, with the records that let it be checked, compared and rebuilt anywhere."""

import asyncio
import json
import shutil
import tempfile
import warnings
from collections.abc import Callable
from importlib.metadata import version as installed
from pathlib import Path

import mlflow
import pandas as pd
from mlflow.entities import LoggedModel, LoggedModelOutput
from mlflow.entities.model_registry import ModelVersion
from mlflow.models import Model, ModelSignature
from mlflow.types.schema import AnyType, Array, ColSpec, DataType, Schema

from prmflow.config.params import Params
from prmflow.config.plugins import local_sources
from prmflow.core.errors import InputError, RunError
from prmflow.core.files import Record, write_json, write_text
from prmflow.core.progress import note
from prmflow.data.rows import CHAT_NAMES, QUESTION_NAMES, REPLY_NAMES, SYSTEM_NAMES, TOOL_NAMES
from prmflow.evaluation.calibration import Calibration
from prmflow.model.scores import ScoringConfig
from prmflow.registry.backbones import SharedFiles
from prmflow.registry.connection import CHECKPOINT, FREED_TAG, Registry, open_registry
from prmflow.registry.history import History
from prmflow.registry.lineage import (
    BACKBONE_TAG,
    RECORDS_FORMAT,
    RECORDS_TAG,
    SCORING_TAG,
    SELECTION_TAG,
    WEIGHTS_TAG,
    lineage_tags,
    scoring_of,
    weights_hash,
)
from prmflow.registry.parents import write_records
from prmflow.registry.provenance import COPY, write_data_records
from prmflow.workspace.dvc.dependencies import plugin_paths
from prmflow.workspace.folder import Workspace
from prmflow.workspace.models import workspace_scorer
from prmflow.workspace.results import PROBES

# MLflow drops a column that the signature lacks, and a chat would then be scored without its system prompt or tools.
COLUMNS = ("problem", "response", "steps", *CHAT_NAMES, *SYSTEM_NAMES, *TOOL_NAMES, *QUESTION_NAMES, *REPLY_NAMES)
SIGNATURE = ModelSignature(
    Schema([ColSpec(AnyType(), name, required=False) for name in dict.fromkeys(COLUMNS)]),
    Schema(
        [
            ColSpec(Array(DataType.string), "steps"),
            ColSpec(Array(DataType.double), "scores"),
            ColSpec(DataType.double, "score", required=False),
            ColSpec(DataType.long, "first_error"),
            ColSpec(Array(DataType.long), "ratings"),
            ColSpec(DataType.double, "finished", required=False),
            ColSpec(Array(DataType.string), "unscored"),
            ColSpec(AnyType(), "turns", required=False),
        ]
    ),
)
EXAMPLE = {"problem": "A crate holds 6 jars. How many jars are in 7 crates?", "response": "6 * 7 = 42.\nIt is 42."}
SCRATCH = "registering-"
SCORING_PACKAGES = ("mlflow", "numba", "numpy", "pandas", "psutil", "pydantic", "torch", "transformers")

DESCRIPTION = """\
A process reward model, trained by prmflow: it scores each step of a solution.

`@champion` is the version to use, and `@challenger` the latest. Each version's description has its results, and why it
was or was not promoted. Load one with `prmflow.RewardModel.load("models:/{name}@champion")`, or as a pyfunc.
"""
PROBE, PLUGINS = "probe.json", "plugins"


def register(registry: Registry, workspace: Workspace, params: Params, run_id: str) -> tuple[str, bool]:
    """Returns the version that holds this model, and whether it is new."""
    write_text(workspace.last_registry, registry.address)
    weights, calibration = weights_hash(workspace.model), Calibration.load(workspace.calibration)
    for known in versions_of(registry, weights, calibration.scoring):
        if FREED_TAG not in known.tags:
            if shared := registry.shared_files(known):
                shared.upload(workspace.model)  # Any that were lost.
            return str(known.version), False

    _store_records(registry, workspace, params, run_id)
    # Unity Catalog serves a version from a copy of its own, where the tracking server is out of reach.
    shared = None if registry.is_unity_catalog else SharedFiles.of(workspace.model, registry.experiment())
    if shared:
        shared.upload(workspace.model)
    logged = _log_model(registry, workspace, run_id, shared)
    tags = {
        WEIGHTS_TAG: weights,
        RECORDS_TAG: RECORDS_FORMAT,
        SCORING_TAG: json.dumps(calibration.scoring.to_record()),
        SELECTION_TAG: calibration.selection,
    }
    # The tags go into the creating call, so that no crash can leave a version that the search above would miss.
    tags |= lineage_tags(workspace, params) | ({BACKBONE_TAG: shared.model_id} if shared else {})
    History.start(registry)
    if (model := registry.model()) and not model.description:
        registry.client.update_registered_model(registry.name, DESCRIPTION.format(name=registry.name))
    write_text(workspace.registered / logged.model_id, "")
    created = registry.client.create_model_version(
        registry.name,
        logged.model_uri,
        run_id,
        tags=registry.tags.for_new_version(run_id, tags),
        model_id=logged.model_id,
    )
    if shared:
        shared.upload(workspace.model)  # Until now no version needed them, so a `gc` elsewhere may have freed some.
    return str(created.version), True


def versions_of(registry: Registry, weights: str, scoring: ScoringConfig) -> list[ModelVersion]:
    """A model is its weights and how they are read: with another threshold, it gives other answers."""
    return [
        each
        for each in registry.versions()
        if each.tags.get(WEIGHTS_TAG) == weights and scoring.matches(scoring_of(each))
    ]


def _store_records(registry: Registry, workspace: Workspace, params: Params, run_id: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_records(folder, workspace, params)
        write_data_records(folder, workspace)
        write_json(folder / PROBE, {"solutions": asyncio.run(_scored_probes(workspace, params))})
        registry.client.log_artifacts(run_id, scratch)
    if params.registry.copy_data:
        registry.client.log_artifacts(run_id, str(workspace.sources), COPY)
    for _, path in plugin_paths(params):
        for file in local_sources(workspace.root, path):
            place = PLUGINS / file.parent.relative_to(workspace.root)
            registry.client.log_artifact(run_id, str(file), place.as_posix())


async def _scored_probes(workspace: Workspace, params: Params) -> list[Record]:
    scoring = ScoringConfig.load(workspace.model)
    async with workspace_scorer(workspace, params) as model:
        scored = await model.probabilities(PROBES)
    return [
        {"problem": question, "steps": steps, "scores": scoring.step_scores(probabilities)}
        for (question, steps), probabilities in zip(PROBES, scored, strict=True)
        if len(probabilities.positive) == len(steps)
    ]


def _log_model(registry: Registry, workspace: Workspace, run_id: str, shared: SharedFiles | None) -> LoggedModel:
    """MLflow's own `log_model` would end the run, and load the whole model once more to try the example."""
    client = registry.client
    for old in workspace.state.glob(f"{SCRATCH}*"):  # From a registration that was killed.
        shutil.rmtree(old)
    logged = client.create_logged_model(registry.experiment(), registry.name.replace(".", "_"), run_id)
    with tempfile.TemporaryDirectory(prefix=SCRATCH, dir=workspace.state) as scratch:
        # MLflow stores a folder under its own name, and follows no link.
        without = shutil.ignore_patterns(*(shared.hashes if shared else ()))
        checkpoint = shutil.copytree(workspace.model, Path(scratch) / CHECKPOINT, ignore=without)
        if shared:
            shared.save(checkpoint)
        with warnings.catch_warnings(action="ignore"):  # Of missing type hints, and of MLflow's own use of pandas.
            mlflow.pyfunc.save_model(
                folder := Path(scratch) / "model",
                mlflow_model=Model(logged.artifact_location, run_id, model_id=logged.model_id),
                python_model=str(Path(__file__).with_name("version_script.py")),
                artifacts={CHECKPOINT: str(checkpoint)},
                signature=SIGNATURE,
                input_example=pd.DataFrame([EXAMPLE]),
                # With its own copy of the scoring code, a version loads where prmflow is not installed.
                code_paths=[str(Path(__file__).parents[1])],
                pip_requirements=[f"{name}=={installed(name).partition('+')[0]}" for name in SCORING_PACKAGES],
            )
        client.log_model_artifacts(logged.model_id, str(folder))
    client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, step=0)])
    return client.finalize_logged_model(logged.model_id, "READY")


def check_registry(workspace: Workspace, name: str, if_reached: Callable[[Registry], None] = lambda _: None) -> None:
    """Before the stages. An outage may be over by the time that they are, and their results keep until it is."""
    try:
        with open_registry(workspace, name) as registry:
            registry.experiment()
            History.read(registry)
            if change := other_registry(registry, workspace):
                note(f"warning: {change}")
            if_reached(registry)
    except InputError:
        raise
    except RunError as error:
        note(f"warning: the stages run, but their model cannot be registered while this lasts. {error}")


def other_registry(registry: Registry, workspace: Workspace) -> str | None:
    """Says so if the last run used another registry, as when a shell or a service lacks MLFLOW_TRACKING_URI."""
    file = workspace.last_registry
    if not file.exists() or (last := file.read_text(encoding="utf-8")) == registry.address:
        return None
    then, now = (address or "the workspace's own registry" for address in (last, registry.address))
    return f"The last run registered in {then}, and MLFLOW_TRACKING_URI now leads to {now}."
