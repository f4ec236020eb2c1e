"""The parent of a warm start in a workspace: when its pin stays, and which held-out problems it has seen."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from prmflow.config.document import assign, read_document, write_document
from prmflow.config.hub import pinned_backbone, pinned_version
from prmflow.config.model_stages import TrainParams
from prmflow.config.params import Params
from prmflow.config.section import PinnedVersion
from prmflow.core.tree import Tree
from prmflow.data.near_duplicates import FINGERPRINTS, Fingerprints
from prmflow.training.launch import warnings_about
from prmflow.training.parent import parent_of
from prmflow.workspace.dvc import repro
from prmflow.workspace.dvc.lock_file import STAGES, locked_stages
from prmflow.workspace.folder import HELD_OUT_SPLITS, Workspace

INHERITED = "inherited"
UP_TO_TRAINING = STAGES[: STAGES.index("train") + 1]


def last_trained_with(workspace: Workspace) -> TrainParams | None:
    """The settings in dvc.lock."""
    locked = locked_stages(workspace).get("train", {}).get("params", {}).get("params.yaml", {}).get("train")
    return TrainParams.model_validate(locked, extra="ignore") if locked else None


def settled_pin(workspace: Workspace, params: TrainParams) -> PinnedVersion | None:
    """The parent of the last training, if nothing else that leads to training has changed since.

    An alias that has moved is no reason to train. If it were, each promoted model would be trained again on itself.
    """
    if not (last := last_trained_with(workspace)) or last != params.model_copy(update={"parent": last.parent}):
        return None
    changes = repro.changed_inputs(workspace, *UP_TO_TRAINING)
    return None if changes - {"params.yaml:train"} else pinned_version(last)


def write_pin(workspace: Workspace, pin: str | None) -> None:
    """In params.yaml, where DVC, the lineage and a reproduction all find it."""
    document = read_document(workspace.params_file)
    assign(document, f"train.parent={pin or 'null'}")
    write_document(workspace.params_file, document)


def save_inherited(workspace: Workspace, params: TrainParams) -> None:
    """Beside the weights, so that they can be evaluated where the parent is not at hand."""
    if (parent := parent_of(pinned_backbone(params))) and parent.trained_on:
        parent.trained_on.save(workspace.weights / INHERITED)


def inherited(workspace: Workspace, params: TrainParams) -> Fingerprints:
    """What the ancestors of the workspace's model have learnt from."""
    if (file := workspace.weights / INHERITED / FINGERPRINTS).exists():
        return Fingerprints.load(file)
    # Weights from an earlier release have no such file.
    parent = parent_of(pinned_backbone(params)) if pinned_version(params) else None
    return (parent and parent.trained_on) or Fingerprints()


def new_to_parent(workspace: Workspace, params: Params) -> Callable[[Path], Iterator[Tree]]:
    """Reads held-out trees, less those that the parent has seen. The splits keep them from the model's own data."""
    return partial(inherited(workspace, params.train).unseen_trees, similarity=params.prepare.near_duplicate)


def parent_lines(workspace: Workspace, params: Params) -> list[str]:
    """What a run's summary says of the model's parent."""
    if not (parent := parent_of(pinned_backbone(params.train))):
        return []
    lines = [f"Its parent is {parent.name}.", *(f"warning: {each}" for each in warnings_about(parent, params.train))]
    for split in HELD_OUT_SPLITS:
        own = list(workspace.all_problems(split))
        if parent.trained_on and (seen := parent.trained_on.seen(own, params.prepare.near_duplicate)):
            lines.append(
                f"The figures and the gate leave out {len(seen)} of the {len({each.id for each in own})} problems in "
                f"{split}: {parent.name} or its ancestors trained on them, or on near-duplicates."
            )
    return lines
