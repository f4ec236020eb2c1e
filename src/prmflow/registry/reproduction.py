"""Rebuilding a registered version in a workspace of its own."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path, PurePath

from mlflow.entities.model_registry import ModelVersion

from prmflow.config.document import Document, assign, validate, write_document
from prmflow.config.hub import LOCK, pinned_version
from prmflow.config.params import Params
from prmflow.core.errors import InputError
from prmflow.core.files import Record, atomic_write, is_taken, read_json, write_json, write_text
from prmflow.core.progress import note
from prmflow.evaluation.figures import AnswerFigures
from prmflow.registry.connection import Registry
from prmflow.registry.lineage import PARAMS_TAG, WEIGHTS_TAG, weights_hash
from prmflow.registry.parents import fetch_parent
from prmflow.registry.provenance import fetch_data, stores_of
from prmflow.registry.registration import PLUGINS
from prmflow.training.parent import ANCESTRY, Ancestry
from prmflow.workspace.creation import DVC_CONFIG
from prmflow.workspace.dvc import repro, storage
from prmflow.workspace.dvc.dependencies import TEMPLATE
from prmflow.workspace.dvc.lock_file import STAGES, locked_stages, own_stages
from prmflow.workspace.folder import Workspace
from prmflow.workspace.inputs import restore_sources
from prmflow.workspace.migration import SPLITTER, migrate_locked
from prmflow.workspace.parents import INHERITED
from prmflow.workspace.preflight import update_params


@dataclass(frozen=True)
class StageResult:
    stage: str
    was_recomputed: bool
    differences: list[str]
    """The outputs that are not the recorded ones, byte for byte."""


@dataclass(frozen=True)
class Reproduction:
    stages: list[StageResult]
    weights_match: bool
    recorded_figures: dict[str, AnswerFigures]


def reproduce(
    registry: Registry,
    number: str,
    target: Workspace,
    home: Workspace | None,
    redo: Sequence[str],
    settings: Sequence[str],
) -> Reproduction:
    """Stages in `redo` are computed anew. The others are restored, where the cache of `home` or a remote has them."""
    version, marker = registry.own_version(number), target.state / "reproduction.json"
    plan = {"weights": version.tags[WEIGHTS_TAG], "redo": list(redo)}
    migrate_locked(recorded := own_stages(registry.text_of(version, "dvc.lock")))
    kept = {name: stage for name, stage in recorded.items() if name not in redo}
    _lock_as_recorded(kept, json.loads(version.tags[PARAMS_TAG]))
    if marker.exists() and read_json(marker) == plan:
        note(f"Going on with the reproduction in {target.root}")
    elif is_taken(target.root):
        raise InputError(f"{target.root} exists and is not an empty folder. Remove it, or name another with --into.")
    else:
        with atomic_write(target.root) as draft:
            _restore_inputs(registry, version, Workspace(draft), home, settings)
            write_document(draft / "dvc.lock", {"schema": "2.0", "stages": kept})
            write_json(draft / marker.relative_to(target.root), plan)

    with target.locked():
        repro.recover(target)
        update_params(target)
        for source in stores_of(registry, version, home) if kept else []:
            if missing := repro.stale_stages(target, *kept):
                storage.pull(target, source, missing)
        _restore_parent(target, home)
        stages, stale = [], repro.stale_stages(target)
        for name in STAGES:
            if is_stale := name in stale:
                repro.reproduce(target, name)
                stale = repro.stale_stages(target)
            stages.append(StageResult(name, is_stale or name in redo, _differences(target, name, recorded[name])))
    with registry.record(version, "metrics/evaluate.json") as file:
        return Reproduction(stages, weights_hash(target.model) == plan["weights"], AnswerFigures.read(file))


def _lock_as_recorded(stages: Record, document: Document) -> None:
    """Or DVC would take a restored stage for stale, and run it again.

    The record spells out the defaults that params.yaml left out, and earlier releases did not lock the splitter.
    """
    for name, stage in stages.items():
        locked = stage["params"]["params.yaml"]
        for key in (*locked, *(SPLITTER if name == "train" else ())):
            if not key.startswith("runtime"):  # Which a user may have added to a stage, and is never recorded.
                locked[key] = deepcopy(reduce(getitem, key.split("."), document))


def _restore_inputs(
    registry: Registry, version: ModelVersion, new: Workspace, home: Workspace | None, settings: Sequence[str]
) -> None:
    document: Document = json.loads(version.tags[PARAMS_TAG])
    document["runtime"] = home.params().runtime.model_dump() if home else {}
    for setting in settings:
        if not setting.strip().startswith("runtime."):
            raise InputError(f"--set {setting} would make another model. Here it takes only settings under runtime.")
        assign(document, setting)
    if not _is_inside(document["prepare"]["data"]):
        document["prepare"]["data"] = "data"
    params = validate(document)
    # As recorded: with the keys of a later release added, DVC would take the stages for stale.
    write_document(new.params_file, document)
    write_text(new.root / "dvc.yaml", TEMPLATE.read_text(encoding="utf-8"))
    write_text(new.root / ".dvcignore", "__pycache__/\n")
    write_text(new.root / ".dvc/config", f"{DVC_CONFIG}    no_scm = true\n")
    with tempfile.TemporaryDirectory(dir=new.root) as data:
        fetch_data(registry, version, Path(data), new, home)
        restore_sources(Path(data), new.root / params.prepare.data)
    for name in (LOCK.name, new.splits_lock.name):
        if registry.has_record(version, name):
            with registry.record(version, name) as file:
                shutil.copyfile(file, new.root / name)
    if registry.has_record(version, PLUGINS):
        with registry.record(version, PLUGINS) as plugins:
            shutil.copytree(plugins, new.root, dirs_exist_ok=True)
    _link_folders(_folder_names(params), new, home)


def _restore_parent(target: Workspace, home: Workspace | None) -> None:
    """The recorded version, wherever its alias points now. A model that is restored whole has no need of it."""
    params = target.params().train
    if not (pin := pinned_version(params)):
        return
    # A frozen model is evaluated on the features of the backbone that its parent names.
    evaluates_alone = params.mode != "frozen" and (target.weights / INHERITED).exists()
    if repro.stale_stages(target, "train", *([] if evaluates_alone else ["evaluate"])):
        fetch_parent(pin, target, home)
        _link_folders([Ancestry.load(target.root / pin.folder / ANCESTRY).params.backbone], target, home)


def _link_folders(names: Sequence[str], new: Workspace, home: Workspace | None) -> None:
    for name in names:
        if home and _is_inside(name) and (home.root / name).is_dir() and not (new.root / name).exists():
            (new.root / name).parent.mkdir(parents=True, exist_ok=True)
            (new.root / name).symlink_to(home.root / name)


def _folder_names(params: Params) -> list[str]:
    """The parameters that may name a folder in the workspace. models.lock tells whether a model's is still the same."""
    models = [params.policy.model, params.train.backbone, params.annotate.teacher.model, params.annotate.select.model]
    return [*filter(None, models), *params.code.packages]


def _is_inside(path: str) -> bool:
    return not PurePath(path).is_absolute() and ".." not in PurePath(path).parts


def _differences(workspace: Workspace, stage: str, recorded: Record) -> list[str]:
    found = {out["path"]: out["md5"] for out in locked_stages(workspace)[stage]["outs"]}
    return [out["path"] for out in recorded["outs"] if found.get(out["path"]) != out["md5"]]
