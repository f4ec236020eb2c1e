"""Where a model comes from: a folder or the Hub."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prmflow.config.annotation import Judge, PinnedModel
from prmflow.config.sampling import Policy
from prmflow.config.section import path_from
from prmflow.config.training import Train
from prmflow.config.versions import PinnedVersion, Registered
from prmflow.core.errors import InputError
from prmflow.inference.load_errors import cause_of, damaged_file

INDEX = "model.safetensors.index.json"
BACKBONE_SHARDS = "backbone-*.safetensors"
"""Of a head on a frozen backbone: the files that every head on that backbone has."""


@dataclass(frozen=True)
class ModelSource:
    name: str
    revision: str
    parameter: str
    """The parameter that names this model, for error messages."""
    workspace: Path | None = None
    """Where a relative folder is looked for, and whose models.lock pins the model."""

    @property
    def folder(self) -> Path | None:
        """None for a Hub name."""
        path = path_from(self.workspace, self.name)
        return path if path.is_dir() else None

    @property
    def location(self) -> str:
        """What `from_pretrained` is given."""
        return str(self.folder or self.name)

    def check(self) -> None:
        """Fails in a moment, before any long work, if there is no such model."""
        with self.loading():
            if self.file("config.json") is None:
                raise FileNotFoundError("it has no config.json.")

    def config(self) -> dict[str, Any]:
        """Its config.json, with no import of transformers."""
        self.check()
        with self.loading():
            return dict(json.loads(Path(str(self.file("config.json"))).read_bytes()))

    def file(self, name: str) -> Path | None:
        """One of the model's files, or None if it has no such file."""
        from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
        from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError

        if folder := self.folder:
            return folder / name if (folder / name).is_file() else None
        with self.loading():
            if self.name.startswith((".", "/")) or self.name.endswith("/") or self.name.count("/") > 1:
                raise FileNotFoundError("there is no such folder.")
            # The cache also remembers which files a model lacks.
            if (cached := try_to_load_from_cache(self.name, name, revision=self.revision)) is not None:
                return Path(cached) if isinstance(cached, str) else None
            try:
                return Path(hf_hub_download(self.name, name, revision=self.revision))
            except RemoteEntryNotFoundError:
                return None
            except LocalEntryNotFoundError as error:
                # Offline, a model that was downloaded whole has no files but those in the cache. A mirror's 404 does
                # not say whether it lacks the file or the model.
                status = error.__cause__.response.status_code if isinstance(error.__cause__, HfHubHTTPError) else None
                if (is_offline_mode() or status == 404) and name != "config.json" and self.file("config.json"):
                    return None
                raise

    def load(self, auto_class: Any, **options: Any) -> Any:
        from transformers.utils import logging

        if not sys.stderr.isatty():  # On a terminal, a long download should show.
            logging.disable_progress_bar()
        if auto_class.__name__ not in ("AutoConfig", "AutoTokenizer"):
            self._fetch_shards()
        with self.loading():
            return auto_class.from_pretrained(self.location, revision=self.revision, trust_remote_code=False, **options)

    def weight_files(self) -> dict[str, str]:
        """The name of the file that holds each weight."""
        from transformers.modeling_utils import load_state_dict

        with self.loading():
            for name in ("model.safetensors", "pytorch_model.bin"):
                if index := self.file(f"{name}.index.json"):
                    return dict(json.loads(index.read_bytes())["weight_map"])
                if file := self.file(name):
                    return dict.fromkeys(load_state_dict(str(file), map_location="meta"), name)
            raise FileNotFoundError("it has no weights.")

    def _fetch_shards(self) -> None:
        """Downloads shards by name. transformers would list the repository, which some Hub mirrors cannot do."""
        with suppress(InputError, ValueError):  # Loading will say what is wrong, if anything is.
            if index := self.file(INDEX):
                for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
                    self.file(shard)

    @contextmanager
    def loading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # safetensors and tokenizers raise nothing narrower.
            self.refuse_if_damaged()
            if not isinstance(error, OSError | ValueError):
                raise
            raise InputError(
                f"The model {self.name!r} (revision {self.revision}) could not be loaded. Set {self.parameter} to a "
                f"model folder or a Hub name, and HF_TOKEN if the model is private. Cause: {cause_of(error)}"
            ) from error

    def refuse_if_damaged(self) -> None:
        from huggingface_hub import try_to_load_from_cache

        if folder := self.folder:
            if file := damaged_file(folder):
                raise InputError(f"{file} is cut short or damaged. Restore it from where the model came from.")
            return
        with suppress(ValueError):  # It is no Hub name either.
            config = try_to_load_from_cache(self.name, "config.json", revision=self.revision)
            if isinstance(config, str) and (file := damaged_file(Path(config).parent)):
                raise InputError(
                    f"{file} is cut short or damaged. Fetch it again with `hf download {self.name} {file.name} "
                    f"--revision {self.revision} --force-download`."
                )


def policy_source(params: Policy) -> ModelSource:
    return ModelSource(params.model, params.revision, "policy.model", params.workspace)


def backbone_source(params: Train) -> ModelSource:
    """A version is read from the workspace's copy of it, since the stages do not open the registry."""
    if not params.is_warm:
        return ModelSource(params.backbone, params.revision, "train.backbone", params.workspace)
    remedy = "`prmflow run` does that, and so does `prmflow doctor`, which trains nothing."
    if (pin := pinned_version(params)) is None:
        raise InputError(f"train.backbone is {params.backbone}, which is not pinned to a version yet. {remedy}")
    source = ModelSource(pin.folder, "main", "train.backbone", params.workspace)
    if not source.folder:
        raise InputError(f"train.backbone is pinned to {pin}, which must be fetched from the registry. {remedy}")
    return source


def awaits_parent(params: Train) -> bool:
    """Whether the backbone is a version that has yet to be pinned or fetched."""
    pin = pinned_version(params)
    return params.is_warm and not (pin and params.path(pin.folder).is_dir())


def pinned_version(params: Train) -> PinnedVersion | None:
    """None also if train.parent is left from another train.backbone."""
    if not params.is_warm:
        return None
    named, pin = Registered.parse(params.backbone), PinnedVersion.parse(params.parent) if params.parent else None
    return pin if pin and named.name == pin.name and named.version in ("", pin.version) else None


def labeller_source(params: PinnedModel | Judge, role: str) -> ModelSource:
    return ModelSource(str(params.model), params.revision, f"annotate.{role}.model", params.workspace)
