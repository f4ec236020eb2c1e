"""Reading the model registry: on a server, or the one that a workspace holds when none is configured."""

import logging
import os
import sqlite3
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import cast

import mlflow
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import RunTag
from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException
from sqlalchemy import make_url
from sqlalchemy.exc import SQLAlchemyError

from prmflow.config.section import Registered
from prmflow.core.errors import InputError, RunError, without_credentials
from prmflow.core.files import Record, atomic_write, check_format, digest, read_json
from prmflow.model.scores import SCORING_FORMAT
from prmflow.registry.backbones import LISTING, SharedFiles, completed, fetched
from prmflow.registry.lineage import BACKBONE_TAG, FORMAT_TAG, RECORDS_FORMAT, RECORDS_TAG
from prmflow.registry.mlflow_internals import move_artifact_root
from prmflow.workspace.folder import Workspace

CHAMPION, CHALLENGER = "champion", "challenger"
FREED_TAG, PREFIX_TAG = "prmflow.freed", "prmflow_tags"
LONGEST_RUN_TAG = 8000
ARTIFACTS = "mlartifacts"
CHECKPOINT = "checkpoint"
"""The folder, among a logged model's artifacts, that holds the Hugging Face checkpoint."""
FOR_TRAINING = {"mlflow.experimentKind": "custom_model_development"}
"""Without this tag, MLflow opens an experiment on its pages for prompts and traces."""
REFUSALS = ("INVALID_PARAMETER_VALUE", "PERMISSION_DENIED")
"""The registry was reached, and another try would get the same answer."""


class Tags:
    """The tags of versions.

    Unity Catalog takes no dot in a tag's name, no long value and only 50 tags, and its searches return none. So there
    they are kept on the version's run, and the version has one tag that says how their names begin.
    """

    def __init__(self, client: MlflowClient, is_unity_catalog: bool) -> None:
        self._client, self._is_unity_catalog = client, is_unity_catalog

    def name(self, name: str) -> str:
        """For a short tag that has no run to go to."""
        return name.replace(".", "_") if self._is_unity_catalog else name

    def for_new_version(self, run_id: str, tags: Mapping[str, str]) -> dict[str, str]:
        if not self._is_unity_catalog:
            return dict(tags)
        prefix = f"version_{uuid.uuid4().hex}_"  # A run whose weights were freed may be registered again.
        self._set_on_run(run_id, {prefix + name: value for name, value in tags.items()})
        return {PREFIX_TAG: prefix}

    def completed(self, found: ModelVersion) -> ModelVersion:
        """A version that a search found, with its tags."""
        version = self._client.get_model_version(found.name, found.version) if self._is_unity_catalog else found
        if prefix := version.tags.get(PREFIX_TAG):
            stored = self._client.get_run(str(version.run_id)).data.tags
            version.tags.update({name.removeprefix(prefix): stored[name] for name in stored if name.startswith(prefix)})
        return version

    def set(self, version: ModelVersion, name: str, value: str) -> None:
        if prefix := version.tags.get(PREFIX_TAG):
            self._set_on_run(str(version.run_id), {prefix + name: value})
        else:
            self._client.set_model_version_tag(version.name, version.version, name, value)

    def delete(self, version: ModelVersion, name: str) -> None:
        if prefix := version.tags.get(PREFIX_TAG):
            self._client.delete_tag(str(version.run_id), prefix + name)
        else:
            self._client.delete_model_version_tag(version.name, version.version, name)

    def _set_on_run(self, run_id: str, tags: Mapping[str, str]) -> None:
        # MLflow would cut a longer value short, and the JSON in it could not be read again.
        if long := [name for name, value in tags.items() if len(value) > LONGEST_RUN_TAG]:
            raise InputError(
                f"The tag {long[0]} is over the {LONGEST_RUN_TAG} characters that it can have with Unity Catalog. "
                "Shorten the long texts in params.yaml, or use another registry."
            )
        self._client.log_batch(run_id, tags=[RunTag(name, value) for name, value in tags.items()])


class Registry:
    def __init__(self, name: str, artifact_location: str | None = None, is_embedded: bool = False) -> None:
        self.name, self.artifact_location, self.is_embedded = name, artifact_location, is_embedded
        self.client = mlflow.MlflowClient()
        self.is_unity_catalog = mlflow.get_registry_uri().startswith("databricks-uc")
        self.tags = Tags(self.client, self.is_unity_catalog)

    @property
    def address(self) -> str:
        """Empty for the workspace's own, which moves with it."""
        return "" if self.is_embedded else without_credentials(str(self.client.tracking_uri)).partition("?")[0]

    def versions(self) -> list[ModelVersion]:
        return list(map(self.tags.completed, self._search()))

    def own_versions(self) -> list[ModelVersion]:
        """Those that prmflow registered."""
        return [version for version in self.versions() if FORMAT_TAG in version.tags]

    def _search(self) -> list[ModelVersion]:
        found: list[ModelVersion] = []
        token = None
        while True:
            page = self.client.search_model_versions(f"name = '{self.name}'", page_token=token)
            found += page
            if not (token := page.token):
                return sorted(found, key=lambda version: int(version.version))

    def model(self) -> RegisteredModel | None:
        """None only if it is missing, and never in an outage. It is got by name: Unity Catalog takes no filter."""
        try:
            return self.client.get_registered_model(self.name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None

    def aliases(self) -> dict[str, str]:
        model = self.model()
        return {alias: str(version) for alias, version in model.aliases.items()} if model else {}

    def number(self, named: Registered) -> str:
        return named.version or self.resolve(named.alias)

    def resolve(self, alias: str) -> str:
        aliases = self.aliases()
        if alias in aliases:
            return aliases[alias]
        others = " or ".join(f"--model models:/{self.name}@{other}" for other in aliases)
        remedy = f"Use {others}." if others else "Train one with `prmflow run`, or give a folder with --model."
        raise InputError(f"The registry has no {alias} of the model {self.name!r}. {remedy}")

    def version(self, number: str) -> ModelVersion:
        found = next((each for each in self._search() if str(each.version) == number), None)
        if found is None:
            raise InputError(f"The registry has no version {number} of {self.name!r}. See `prmflow models list`.")
        return self.tags.completed(found)

    def own_version(self, number: str) -> ModelVersion:
        """One that prmflow registered, in a format that this release reads."""
        found = self.version(number)
        if FORMAT_TAG not in found.tags:
            raise InputError(f"prmflow did not register version {number} of {self.name}. Choose another version.")
        check_format(f"Version {number} of {self.name}", found.tags[FORMAT_TAG], SCORING_FORMAT)
        check_format(f"Version {number} of {self.name}", found.tags.get(RECORDS_TAG, 1), RECORDS_FORMAT)
        return found

    def experiment(self) -> str:
        """An experiment decides where its runs' files lie. One that another workspace put in its folder is not used."""
        name, location = self.name, self.artifact_location
        found = self.client.get_experiment_by_name(name)
        place = found.artifact_location if found else ""
        is_placed_by_prmflow = place.startswith("file:") and place.endswith(f"/{ARTIFACTS}")
        if location and is_placed_by_prmflow and place != location:
            found = self.client.get_experiment_by_name(name := f"{name} ({digest(location)[:6]})")
        if found and found.lifecycle_stage != "active":
            raise InputError(
                f"MLflow's experiment {name!r} was deleted. Restore it with `MLFLOW_TRACKING_URI="
                f"{without_credentials(str(self.client.tracking_uri))} mlflow experiments restore --experiment-id "
                f"{found.experiment_id}`, or start afresh under another registry.name."
            )
        return str(found.experiment_id if found else self.client.create_experiment(name, location, FOR_TRAINING))

    @contextmanager
    def checkpoint(self, version: str) -> Iterator[Path]:
        """A version's checkpoint as a local folder. The code that was logged with it is not run."""
        if FREED_TAG in self.version(version).tags:
            raise InputError(
                f"`prmflow gc` has freed the weights of version {version}. `prmflow reproduce {version}` rebuilds them "
                "in a new workspace, whose outputs/model can be scored with and served."
            )
        with fetched(self._checkpoint_uri(version)) as own, completed(own) as folder:
            yield folder

    def shared_files(self, version: ModelVersion) -> SharedFiles | None:
        if BACKBONE_TAG not in version.tags or FREED_TAG in version.tags:
            return None
        with fetched(f"{self._checkpoint_uri(str(version.version))}/{LISTING}") as file:
            return SharedFiles.load(file)

    def _checkpoint_uri(self, version: str) -> str:
        return f"{self.client.get_model_version_download_uri(self.name, version)}/artifacts/{CHECKPOINT}"

    def has_record(self, version: ModelVersion, name: str) -> bool:
        return any(each.path == name for each in self.client.list_artifacts(str(version.run_id)))

    def record(self, version: ModelVersion, name: str) -> AbstractContextManager[Path]:
        """A file or folder that was stored beside a version, at a local path."""
        return fetched(f"{self.client.get_run(str(version.run_id)).info.artifact_uri}/{name}")

    def text_of(self, version: ModelVersion, name: str) -> str:
        with self.record(version, name) as file:
            return file.read_text(encoding="utf-8")

    def json_of(self, version: ModelVersion, name: str) -> Record:
        with self.record(version, name) as file:
            return read_json(file)


@contextmanager
def open_registry(workspace: Workspace | None, name: str) -> Iterator[Registry]:
    """The server or database in MLFLOW_TRACKING_URI, or else the workspace's own."""
    given = os.environ.get("MLFLOW_TRACKING_URI")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "4")  # Half a minute, where its default is four minutes.
    logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)  # It prints a traceback of what it raises.
    if not given and workspace is None:
        remedy = "Change to one, or name a registry in MLFLOW_TRACKING_URI."
        raise InputError(f"{Path.cwd()} is not in a workspace. {remedy}")
    try:
        uri = given or embedded_uri(cast(Workspace, workspace))
        # Set for the whole process: registering looks up the logged model there, whatever the client was given.
        mlflow.set_tracking_uri(uri)
        yield Registry(name, _artifact_location(uri, workspace), is_embedded=not given)
    except (MlflowException, SQLAlchemyError, sqlite3.Error) as error:
        cause = without_credentials(str(error))[:600]
        if isinstance(error, MlflowException) and error.error_code in REFUSALS:
            raise InputError(f"MLflow refused a request: {cause}") from None
        remedy = "Check the server or database in MLFLOW_TRACKING_URI" if given else "Check the workspace's mlflow.db"
        raise RunError(f"MLflow failed: {cause}\n{remedy}, and run again.") from None
    finally:
        # MLflow has kept and exported the URI, which would lead the next workspace to this registry.
        mlflow.set_tracking_uri(None)  # type: ignore[arg-type]
        if given:
            os.environ["MLFLOW_TRACKING_URI"] = given


def describe_registry(workspace: Workspace, name: str) -> str:
    with open_registry(workspace, name) as registry:
        champion = registry.aliases().get(CHAMPION)
    location = without_credentials(os.environ.get("MLFLOW_TRACKING_URI") or "in the workspace")
    return f"{location}; {name} has {f'version {champion} as its' if champion else 'no'} champion"


def embedded_uri(workspace: Workspace) -> str:
    """The file is where MLflow looks by default, so its own commands work in the workspace with no set-up."""
    database = workspace.root / "mlflow.db"
    workspace.state.mkdir(exist_ok=True)
    with FileLock(workspace.state / "registry.lock"):
        if database.exists():
            # MLflow stores absolute paths, so a copy of a workspace would write and delete the original's files.
            move_artifact_root(database, artifact_root(workspace.root))
        else:
            # MLflow makes its tables in many transactions, and cannot recover if it is interrupted between them.
            with atomic_write(database) as draft:
                mlflow.MlflowClient(f"sqlite:///{draft}").search_experiments()
    return f"sqlite:///{database}"


def artifact_root(folder: Path) -> str:
    return (folder / ARTIFACTS).as_uri()


def _artifact_location(uri: str, workspace: Workspace | None) -> str | None:
    """A server chooses its own. With a bare database, MLflow would choose the current folder."""
    if uri.startswith("sqlite:"):
        # Beside the file, where all who share it can reach, and no workspace takes them along.
        return artifact_root(Path(str(make_url(uri).database)).resolve().parent)
    return artifact_root(workspace.root) if workspace and not uri.startswith(("http", "databricks")) else None
