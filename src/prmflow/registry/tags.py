"""Where a version's tags are kept.

Unity Catalog takes no dot in a tag's name, no long value and only 50 tags, and its searches return none. So there they
are kept on the version's run, and the version has one tag that says how their names begin.
"""

import uuid
from collections.abc import Mapping

from mlflow import MlflowClient
from mlflow.entities import RunTag
from mlflow.entities.model_registry import ModelVersion

from prmflow.core.errors import InputError

PREFIX_TAG = "prmflow_tags"
LONGEST_RUN_TAG = 8000


class Tags:
    def __init__(self, client: MlflowClient) -> None:
        self._client = client

    def name(self, name: str) -> str:
        """For a short tag that has no run to go to."""
        return name

    def for_new_version(self, run_id: str, tags: Mapping[str, str]) -> dict[str, str]:
        return dict(tags)

    def completed(self, found: ModelVersion) -> ModelVersion:
        """A version that a search found, with its tags."""
        return found

    def set(self, version: ModelVersion, name: str, value: str) -> None:
        self._client.set_model_version_tag(version.name, version.version, name, value)

    def delete(self, version: ModelVersion, name: str) -> None:
        self._client.delete_model_version_tag(version.name, version.version, name)


class UnityCatalogTags(Tags):
    def name(self, name: str) -> str:
        return name.replace(".", "_")

    def for_new_version(self, run_id: str, tags: Mapping[str, str]) -> dict[str, str]:
        prefix = f"version_{uuid.uuid4().hex}_"  # A run whose weights were freed may be registered again.
        self._set_on_run(run_id, {prefix + name: value for name, value in tags.items()})
        return {PREFIX_TAG: prefix}

    def completed(self, found: ModelVersion) -> ModelVersion:
        version = self._client.get_model_version(found.name, found.version)
        if prefix := version.tags.get(PREFIX_TAG):
            stored = self._client.get_run(str(version.run_id)).data.tags
            version.tags.update({name.removeprefix(prefix): stored[name] for name in stored if name.startswith(prefix)})
        return version

    def set(self, version: ModelVersion, name: str, value: str) -> None:
        if prefix := version.tags.get(PREFIX_TAG):
            self._set_on_run(str(version.run_id), {prefix + name: value})
        else:
            super().set(version, name, value)

    def delete(self, version: ModelVersion, name: str) -> None:
        if prefix := version.tags.get(PREFIX_TAG):
            self._client.delete_tag(str(version.run_id), prefix + name)
        else:
            super().delete(version, name)

    def _set_on_run(self, run_id: str, tags: Mapping[str, str]) -> None:
        # MLflow would cut a longer value short, and the JSON in it could not be read again.
        if long := [name for name, value in tags.items() if len(value) > LONGEST_RUN_TAG]:
            raise InputError(
                f"The tag {long[0]} is over the {LONGEST_RUN_TAG} characters that it can have with Unity Catalog. "
                "Shorten the long texts in params.yaml, or use another registry."
            )
        self._client.log_batch(run_id, tags=[RunTag(name, value) for name, value in tags.items()])
