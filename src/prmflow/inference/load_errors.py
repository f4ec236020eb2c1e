"""Explaining why a model does not load, when the libraries name no file or the wrong cause."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

JSON_FILES = ("config.json", "tokenizer*.json", "vocab.json", "special_tokens_map.json", "*.index.json")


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
