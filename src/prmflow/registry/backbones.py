"""Frozen backbones, which the registry stores once for all the versions that are heads on them.

A logged model holds each such file under its hash, and a version's checkpoint lists those that it lacks. A version
loads through this module where only its scoring packages are installed.
"""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import mlflow
from mlflow.exceptions import MlflowException

from prmflow.config.hub import BACKBONE_SHARDS
from prmflow.core.errors import RunError, without_credentials
from prmflow.core.files import file_digest, read_json, write_json
from prmflow.registry.mlflow_internals import file_sizes, upload_file

LISTING = "shared.json"
SHARED_FILES = (BACKBONE_SHARDS, "tokenizer.json")
STORE_NAME = "backbone (shared by versions - do not delete)"


@dataclass(frozen=True)
class SharedFiles:
    model_id: str
    """Of the logged model that holds them."""
    hashes: dict[str, str]
    """By each file's name in the checkpoint."""

    @classmethod
    def of(cls, checkpoint: Path, experiment: str) -> Self | None:
        """None for a model that has no frozen backbone."""
        if not any(checkpoint.glob(BACKBONE_SHARDS)):
            return None
        client = mlflow.MlflowClient()
        found = client.search_logged_models([experiment], f"name = '{STORE_NAME}'")
        store = found[-1] if found else client.create_logged_model(experiment, STORE_NAME)
        client.finalize_logged_model(store.model_id, "READY")
        files = sorted(file for pattern in SHARED_FILES for file in checkpoint.glob(pattern))
        return cls(store.model_id, {file.name: file_digest(file) for file in files})

    @classmethod
    def load(cls, file: Path) -> Self:
        return cls(**read_json(file))

    def save(self, folder: Path) -> None:
        write_json(folder / LISTING, asdict(self))

    def upload(self, checkpoint: Path) -> None:
        """Those that are missing, or were cut short."""
        stored = stored_sizes(self.model_id)
        for name, digest in self.hashes.items():
            if stored.get(digest) != (checkpoint / name).stat().st_size:
                with tempfile.TemporaryDirectory() as scratch:
                    (named := Path(scratch) / digest).symlink_to((checkpoint / name).resolve())
                    upload_file(store_uri(self.model_id), named)


def store_uri(model_id: str) -> str:
    return str(mlflow.MlflowClient().get_logged_model(model_id).artifact_location)


def stored_sizes(model_id: str) -> dict[str, int]:
    return file_sizes(store_uri(model_id))


@contextmanager
def completed(checkpoint: Path) -> Iterator[Path]:
    """A version's checkpoint with the files that it shares, which makes it a stock one."""
    if not (checkpoint / LISTING).exists():
        yield checkpoint
        return
    shared = SharedFiles.load(checkpoint / LISTING)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns(LISTING), dirs_exist_ok=True)
        try:
            store = store_uri(shared.model_id)
            for name, digest in shared.hashes.items():
                (folder / name).symlink_to(stack.enter_context(fetched(f"{store}/{digest}")))
        except (MlflowException, OSError) as error:
            raise RunError(
                f"This version's backbone is in MLflow's logged model {shared.model_id}, and could not be fetched. "
                "Name its registry in MLFLOW_TRACKING_URI. If files are missing there, `prmflow run` in its workspace "
                f"stores them again. Cause: {without_credentials(str(error))[:300]}"
            ) from None
        yield folder


@contextmanager
def fetched(source: str) -> Iterator[Path]:
    """An artifact at a local path. One that has such a path already is not copied."""
    with tempfile.TemporaryDirectory() as scratch:
        is_local = source.startswith(("file:", "/"))
        yield Path(mlflow.artifacts.download_artifacts(source, dst_path=None if is_local else scratch))
