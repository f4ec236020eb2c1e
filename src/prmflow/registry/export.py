"""Copying a model out of the registry, with its card."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import ModelCardData, snapshot_download

from prmflow.config.hub import INDEX, ModelSource
from prmflow.core.errors import InputError
from prmflow.core.files import atomic_write, copy_folder, is_taken, write_text
from prmflow.data.near_duplicates import FINGERPRINTS, QUESTIONS, Fingerprints
from prmflow.model.scores import SCORING_FILE, ScoringConfig
from prmflow.registry.card import folder_card, version_card
from prmflow.registry.choice import ModelChoice
from prmflow.registry.connection import open_registry
from prmflow.registry.lineage import WEIGHTS_TAG, params_recorded_in, weights_hash
from prmflow.registry.parents import fingerprints_of
from prmflow.workspace.folder import Workspace

CARD = "README.md"
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


class _Found(NamedTuple):
    title: str
    checkpoint: Path
    card: str
    backbone: str = ""
    trained_on: Fingerprints | None = None
    """The checkpoint of an earlier release lacks these."""


def export(choice: ModelChoice, target: Path) -> str:
    """Returns the model's title."""
    if is_taken(target):
        raise InputError(f"{target} exists and is not an empty folder. Remove it, or name another.")
    with _found(choice) as model:
        if (target := target.resolve()).is_relative_to(model.checkpoint.resolve()) or target == Path.cwd():
            raise InputError(f"{target} is the current folder, or inside the model's own. Name a new folder elsewhere.")
        with atomic_write(target) as draft:
            copy_folder(model.checkpoint, draft, without=[".*", QUESTIONS])
            _keep_from_loading_as_an_outcome_model(draft)
            if model.trained_on:
                model.trained_on.save(draft)
            if not (draft / CARD).exists():
                (draft / CARD).write_text(f"---\n{_header(model.backbone)}\n---\n\n{model.card}", encoding="utf-8")
    return model.title


def _keep_from_loading_as_an_outcome_model(folder: Path) -> None:
    """TRL loads a folder as a sequence classifier with one output. Only a `score` of another size makes that fail."""
    from safetensors.torch import load_file, save_file
    from torch.nn.functional import pad

    source = ModelSource(str(folder), "main", "--model")
    config, files = source.config(), source.weight_files()
    name = "classifier" if "classifier.weight" in files else "score"
    is_single = len(config.get("id2label", range(2))) == 1
    if "score.weight" in files and not is_single:
        return
    weights = load_file(file := folder / files[f"{name}.weight"])
    if is_single:
        for key in weights.keys() & {f"{name}.weight", f"{name}.bias"}:
            weights[key] = pad(weights[key], (0, 0) * (weights[key].ndim - 1) + (0, 1))
        config |= {"id2label": {0: "positive", 1: "spare"}, "label2id": {"positive": 0, "spare": 1}}
        config["problem_type"] = "multi_label_classification"
        with atomic_write(folder / "config.json") as draft:
            draft.write_text(json.dumps(config, indent=2))
        replace(ScoringConfig.load(folder), has_spare=True).save(folder)
    with atomic_write(file) as draft:
        save_file(weights | {"score.weight": weights[f"{name}.weight"].clone()}, draft, {"format": "pt"})
    if (folder / INDEX).exists():
        write_text(folder / INDEX, json.dumps({"metadata": {}, "weight_map": files | {"score.weight": file.name}}))


def _header(backbone: str) -> str:
    """The Hub refuses a card whose base model is not one of its own."""
    is_on_hub = HUB_NAME.fullmatch(backbone) and not Path(backbone).exists()
    return ModelCardData(
        library_name="transformers",
        pipeline_tag="token-classification",
        base_model=backbone if is_on_hub else None,
        tags=["process-reward-model", "prmflow"],
    ).to_yaml()


@contextmanager
def _found(choice: ModelChoice) -> Iterator[_Found]:
    if choice.is_url:
        raise InputError("A server does not give out its weights. Give --model a registered version or a folder.")
    if (named := choice.registered()) is None:
        yield _unregistered(ModelSource(str(choice.model), "main", "--model"))
        return
    with open_registry(choice.workspace, named.name) as registry:
        version = registry.own_version(number := registry.number(named))
        with registry.checkpoint(number) as folder:
            if weights_hash(folder) != version.tags[WEIGHTS_TAG]:
                raise InputError(f"Version {number} has damaged weights. `prmflow reproduce {number}` rebuilds them.")
            card, backbone = version_card(registry, version), params_recorded_in(version).train.backbone
            yield _Found(f"{named.name} version {number}", folder, card, backbone, fingerprints_of(registry, version))


def _unregistered(source: ModelSource) -> _Found:
    source.check()
    if source.file(SCORING_FILE) is None:
        raise InputError(f"prmflow did not train {source.name}, so it has no calibration. Give another model.")
    with source.loading():
        folder = (source.folder or Path(snapshot_download(source.name))).resolve()
    scoring, workspace = ScoringConfig.load(folder), Workspace(folder.parent.parent)
    # It may be from an earlier release, which wrote that folder before the threshold was chosen.
    if folder == workspace.model and workspace.params_file.exists() and not (folder / FINGERPRINTS).exists():
        raise InputError(f"{source.name} is not calibrated yet. Run `prmflow run`, and export again.")
    return _Found(source.name, folder, folder_card(Path(source.name).name, scoring))
