"""The tags and hashes that say where a model came from."""

import json
from importlib.metadata import version
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion
from mlflow.tracking.context.default_context import DefaultRunContext
from mlflow.utils import mlflow_tags

from prmflow.config.hub import pinned_version
from prmflow.config.model_stages import TrainParams
from prmflow.config.params import Params
from prmflow.core.errors import without_credentials
from prmflow.core.files import Record, digest, file_digest
from prmflow.model.scores import SCORING_FORMAT, ScoringConfig
from prmflow.training.parent import base_of
from prmflow.workspace.dvc.lock_file import locked_stages
from prmflow.workspace.folder import Workspace, blob_hash, git

FORMAT_TAG, WEIGHTS_TAG, COMMIT_TAG = "prmflow.format", "prmflow.weights_sha256", "prmflow.commit"
SCORING_TAG, SELECTION_TAG = "prmflow.card", "prmflow.picker"
PARAMS_TAG = "prmflow.params"

RECORDS_TAG, RECORDS_FORMAT = "prmflow.records", "3"
"""The format of what is stored beside a version. Format 1 has no tag, and holds the data's text in place of hashes."""
BACKBONE_TAG = "prmflow.backbone"
"""The logged model that holds the files which a version shares. Format 3 added it."""
LOCK_BLOB_TAG = "prmflow.lock_blob"
"""Git's name for the content of dvc.lock, whenever that is committed."""
PARENT_TAG, ORIGIN_TAG = "prmflow.parent", "prmflow.origin"
"""The version that training started from, and another that a frozen model was cut from, each as `train.parent`."""


def recorded_params(params: Params) -> Record:
    """Run-time settings do not shape the model, and a URL or a command may hold a secret."""
    return params.model_dump(exclude={"runtime"})


def params_recorded_in(version: ModelVersion) -> Params:
    """Less any that have become constants since."""
    return Params.model_validate_json(version.tags[PARAMS_TAG], extra="ignore")


def scoring_of(version: ModelVersion) -> ScoringConfig:
    return ScoringConfig.from_record(json.loads(version.tags[SCORING_TAG]))


def weights_hash(checkpoint: Path) -> str:
    return file_digest(*sorted(checkpoint.glob("*.safetensors")))


def results_hash(workspace: Workspace, params: Params) -> str:
    """Changes when any stage's output or any recorded parameter does."""
    outputs = {name: stage.get("outs") for name, stage in locked_stages(workspace).items()}
    return digest(outputs, recorded_params(params))


def locked_hashes(workspace: Workspace) -> dict[str, str]:
    entries = [entry for stage in locked_stages(workspace).values() for entry in (*stage["deps"], *stage["outs"])]
    return {entry["path"]: entry["md5"] for entry in entries if "md5" in entry}  # A URL that a user added has none.


def source_tags(workspace: Workspace, command: str) -> dict[str, str]:
    """MLflow's own, which its pages show and link."""
    origin = git(workspace.root, "remote", "get-url", "origin")
    tags = {
        mlflow_tags.MLFLOW_USER: DefaultRunContext().tags().get(mlflow_tags.MLFLOW_USER),
        mlflow_tags.MLFLOW_SOURCE_NAME: f"{command} in {workspace.root.name}",
        mlflow_tags.MLFLOW_SOURCE_TYPE: "LOCAL",
        mlflow_tags.MLFLOW_GIT_COMMIT: git(workspace.root, "rev-parse", "HEAD"),
        mlflow_tags.MLFLOW_GIT_BRANCH: git(workspace.root, "branch", "--show-current"),
        mlflow_tags.MLFLOW_GIT_REPO_URL: origin and without_credentials(origin).partition("?")[0],
    }
    return {name: value for name, value in tags.items() if value}


def lineage_tags(workspace: Workspace, params: Params) -> dict[str, str]:
    hashes = locked_hashes(workspace)
    data = {path: md5 for path, md5 in hashes.items() if path.endswith(".jsonl") or path == params.prepare.data}
    return _parent_tags(params.train) | {
        FORMAT_TAG: str(SCORING_FORMAT),
        "prmflow.release": version("prmflow"),
        COMMIT_TAG: git(workspace.root, "rev-parse", "HEAD") or "none",
        "prmflow.uncommitted_changes": json.dumps(bool(git(workspace.root, "diff", "--name-only", "HEAD", "--", "."))),
        LOCK_BLOB_TAG: blob_hash(workspace.lock_file),
        PARAMS_TAG: json.dumps(recorded_params(params)),
        "prmflow.data_md5": json.dumps(data),
    }


def _parent_tags(params: TrainParams) -> dict[str, str]:
    if not (parent := pinned_version(params)):
        return {}
    origin = pinned_version(base_of(params))
    return {PARENT_TAG: parent.text} | ({ORIGIN_TAG: origin.text} if origin and origin != parent else {})
