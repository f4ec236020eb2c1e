"""The workspace's model as an MLflow model: its signature, its example, its code and its checkpoint."""

import shutil
import tempfile
import warnings
from importlib.metadata import version as installed
from pathlib import Path

import mlflow
import pandas as pd
from mlflow.entities import LoggedModel, LoggedModelOutput
from mlflow.models import Model, ModelSignature
from mlflow.types.schema import AnyType, Array, ColSpec, DataType, Schema

from prmflow.data.rows import CHAT_NAMES, QUESTION_NAMES, REPLY_NAMES, SYSTEM_NAMES, TOOL_NAMES
from prmflow.pipeline.workspace import Workspace
from prmflow.registry.backbones import SharedFiles
from prmflow.registry.connection import CHECKPOINT, Registry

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
SCORING_PACKAGES = ("mlflow", "numpy", "pandas", "psutil", "pydantic", "torch", "transformers")


def log_model(registry: Registry, workspace: Workspace, run_id: str, shared: SharedFiles | None) -> LoggedModel:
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
                python_model=str(Path(__file__).with_name("pyfunc.py")),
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
