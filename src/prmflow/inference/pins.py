"""models.lock: pins each model's name and revision to the weights that this workspace first used.

Samples and DVC's stages know a model by name and revision alone. So a Hub branch keeps meaning the commit that it meant
at first, and a folder or a server that has come to hold another model is refused.
"""

import hashlib
from dataclasses import replace
from pathlib import Path

from prmflow.config.training import Train
from prmflow.core.errors import InputError
from prmflow.core.files import write_json
from prmflow.inference.models_lock import LOCK as LOCK
from prmflow.inference.models_lock import pin, recorded_pins
from prmflow.inference.source import ModelSource, backbone_source

MODEL_FILES = ("*.safetensors", "*.bin", "config.json", "tokenizer*", "chat_template*", "prmflow.json")
BLOCK, BLOCKS = 2**16, 256


def start_lock(root: Path) -> None:
    if not (root / LOCK).exists():
        write_json(root / LOCK, {})


def pinned(source: ModelSource) -> ModelSource:
    """The source at its pinned commit. Pins it on first use, and refuses a folder whose files have changed."""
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


def pinned_backbone(params: Train) -> Train:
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
