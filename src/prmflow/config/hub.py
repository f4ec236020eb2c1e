"""Where a model comes from, a folder or the Hub, and models.lock, which pins it to the weights first used."""

import hashlib
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from prmflow.config.data_stages import JudgeParams, PinnedModel, PolicyParams
from prmflow.config.model_stages import TrainParams
from prmflow.config.section import PinnedVersion, Registered, path_from
from prmflow.core.errors import InputError
from prmflow.core.files import read_json, write_json

JSON_FILES = ("config.json", "tokenizer*.json", "vocab.json", "special_tokens_map.json", "*.index.json")
INDEX = "model.safetensors.index.json"
BACKBONE_SHARDS = "backbone-*.safetensors"
"""Of a head on a frozen backbone: the files that every head on that backbone has."""
LOCK = Path("models.lock")
"""The lock file's path within a workspace."""
MODEL_FILES = ("*.safetensors", "*.bin", "config.json", "tokenizer*", "chat_template*", "prmflow.json")
BLOCK, BLOCKS = 2**16, 256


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
            # Anyone could publish a model under the name of a workspace's own, which a new clone does not have yet.
            if self.name.startswith((".", "/", "outputs/")) or self.name.endswith("/") or self.name.count("/") > 1:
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
        with self.loading():
            for name in ("model.safetensors", "pytorch_model.bin"):
                if index := self.file(f"{name}.index.json"):
                    return dict(json.loads(index.read_bytes())["weight_map"])
                if file := self.file(name):
                    return dict.fromkeys(_weight_names(file), name)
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


def damaged_file(folder: Path) -> Path | None:
    """The first of a model's files that was cut short, or is not of its format."""
    for file in sorted(file for pattern in (*JSON_FILES, "*.safetensors") for file in folder.glob(pattern)):
        try:
            if file.suffix == ".json":
                json.loads(file.read_bytes())
            else:
                safe_open(file, "numpy")  # It compares the header with the file's size, and reads no weights.
        except (ValueError, SafetensorError):
            return file
        except OSError:  # Loading names a file that it cannot open.
            continue
    return None


def cause_of(error: BaseException, kind: str = "model") -> str:
    """Why a download failed. The Hub's client blames the network even if the Hub answered, or was never asked."""
    from huggingface_hub import errors

    link: BaseException | None = error
    while link is not None:
        if isinstance(link, errors.OfflineModeIsEnabled):
            return "HF_HUB_OFFLINE is set, and it is not in this machine's cache. Check its spelling, or unset that."
        if isinstance(link, errors.RevisionNotFoundError):
            return f"the Hub has the {kind}, and no such revision of it. Check the revision's spelling."
        if isinstance(link, errors.GatedRepoError):
            return "it is gated. Ask for access on its page on the Hub."
        if isinstance(link, errors.HfHubHTTPError) and link.response.status_code in (401, 403, 404):
            return (
                f"there is no such folder, and the Hub has no such {kind} that you may read (status "
                f"{link.response.status_code}). Check its spelling."
            )
        link = link.__cause__ or link.__context__
    # After its first line, transformers gives general advice, while datasets lists the configs to choose from.
    return str(error).strip().partition("\n")[0] if kind == "model" else str(error)


def policy_source(params: PolicyParams) -> ModelSource:
    return ModelSource(params.model, params.revision, "policy.model", params.workspace)


def labeller_source(params: PinnedModel | JudgeParams, role: str) -> ModelSource:
    return ModelSource(str(params.model), params.revision, f"annotate.{role}.model", params.workspace)


def backbone_source(params: TrainParams) -> ModelSource:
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


def pinned_version(params: TrainParams) -> PinnedVersion | None:
    """None also if train.parent is left from another train.backbone."""
    if not params.is_warm:
        return None
    named, pin = Registered.parse(params.backbone), PinnedVersion.parse(params.parent) if params.parent else None
    return pin if pin and named.name == pin.name and named.version in ("", pin.version) else None


def awaits_parent(params: TrainParams) -> bool:
    """Whether the backbone is a version that has yet to be pinned or fetched."""
    pin = pinned_version(params)
    return params.is_warm and not (pin and params.path(pin.folder).is_dir())


def pinned(source: ModelSource) -> ModelSource:
    """The source at its pinned commit. Pins it on first use, and refuses a folder whose files have changed.

    Samples and DVC's stages know a model by name and revision alone, so a Hub branch keeps meaning its first commit.
    """
    if folder := source.folder:
        check_pin(source, "files", fingerprint(folder))
        return source
    commit = recorded_pins(source.workspace, _key(source)).get("commit")
    source_at_commit = replace(source, revision=commit or source.revision)
    source_at_commit.check()
    # The Hub's cache keeps each file in a folder that is named after its commit.
    commit = Path(str(source_at_commit.file("config.json"))).parent.name
    check_pin(source, "commit", commit)
    return replace(source, revision=commit)


def pinned_backbone(params: TrainParams) -> TrainParams:
    return params.model_copy(update={"revision": pinned(backbone_source(params)).revision})


def pins_of(source: ModelSource) -> dict[str, str]:
    """What identifies the weights of a source that is pinned, as models.lock has it."""
    return {"files": fingerprint(source.folder)} if source.folder else {"commit": source.revision}


def check_pin(source: ModelSource, kind: str, found: str) -> None:
    """Records `found` as the model's pin of this `kind`, or raises if it differs from the recorded one."""
    if (known := pin(source.workspace, _key(source), kind, found)) != found:
        source.refuse_if_damaged()
        revision = f"{source.parameter.rpartition('.')[0]}.revision"
        raise InputError(
            f"{source.parameter} is {source.name}, which is not the model that it was ({kind}: {known}, now "
            f"{found}). To start afresh with the new one, give {revision} a new value. If it is the same model, "
            f"remove {_key(source)} from {LOCK}."
        )


def pin(workspace: Path | None, key: str, kind: str, found: str) -> str:
    """The recorded pin of this `kind`. If there is none, `found` becomes it."""
    pins = recorded_pins(workspace, key)
    if kind not in pins and (lock := _lock(workspace)):
        write_json(lock, read_json(lock) | {key: pins | {kind: found}})
    return pins.get(kind, found)


def recorded_pins(workspace: Path | None, key: str) -> dict[str, str]:
    return dict(read_json(lock).get(key, {})) if (lock := _lock(workspace)) else {}


def start_lock(root: Path) -> None:
    if not (root / LOCK).exists():
        write_json(root / LOCK, {})


def _lock(workspace: Path | None) -> Path | None:
    """Resolves symlinks, since a sweep's workspace links to its parent's lock and must write through the link."""
    return (workspace / LOCK).resolve() if workspace and (workspace / LOCK).exists() else None


def _key(source: ModelSource) -> str:
    return f"{source.name}@{source.revision}"


def fingerprint(folder: Path) -> str:
    """Hashes a model, sampling blocks of files over 16 MiB: every run does this, and training moves most weights."""
    total = hashlib.sha256()
    for path in sorted(file for pattern in MODEL_FILES for file in folder.glob(pattern) if file.is_file()):
        size = path.stat().st_size
        total.update(f"{path.name} {size}".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(BLOCK, size // BLOCKS)):
                file.seek(offset)
                total.update(file.read(BLOCK))
    return total.hexdigest()[:16]


def _weight_names(file: Path) -> list[str]:
    if file.suffix == ".safetensors":
        with safe_open(file, "numpy") as weights:
            return list(weights.keys())
    from transformers.modeling_utils import load_state_dict  # It takes seconds to import.

    return list(load_state_dict(str(file), map_location="meta"))
