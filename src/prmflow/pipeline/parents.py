"""The parent of a warm start in a workspace: when its pin stays, and which held-out problems it has seen."""

from prmflow.config.document import assign, read_document, write_document
from prmflow.config.params import Params
from prmflow.config.training import Train
from prmflow.config.versions import PinnedVersion
from prmflow.core.problem import read_problems
from prmflow.core.tree import read_trees
from prmflow.data.near_duplicates import without_near_duplicates
from prmflow.inference.pins import pinned_backbone
from prmflow.inference.source import pinned_version
from prmflow.pipeline.dvc import repro
from prmflow.pipeline.workspace import Workspace
from prmflow.training.ancestry import TRAINED_ON
from prmflow.training.parent import parent_of
from prmflow.training.warm_start import warnings_about

UP_TO_TRAINING = repro.STAGES[: repro.STAGES.index("train") + 1]


def last_trained_with(workspace: Workspace) -> Train | None:
    """The settings in dvc.lock."""
    locked = repro.locked_stages(workspace).get("train", {}).get("params", {}).get("params.yaml", {}).get("train")
    return Train(**locked) if locked else None


def settled_pin(workspace: Workspace, params: Train) -> PinnedVersion | None:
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


def parent_lines(workspace: Workspace, params: Params) -> list[str]:
    """What a run's summary says of the model's parent."""
    if not (parent := parent_of(pinned_backbone(params.train))):
        return []
    lines = [f"Its parent is {parent.name}.", *(f"warning: {each}" for each in warnings_about(parent, params.train))]
    if not (record := parent.record(TRAINED_ON)):
        return lines
    seen = read_problems(record)
    for split in ("validation", "test", "extra"):
        labelled = (tree.problem for tree in read_trees(workspace.imported(split)))
        own = list({each.id: each for each in (*read_problems(workspace.problems(split)), *labelled)}.values())
        if overlap := len(own) - len(without_near_duplicates(own, seen, params.prepare.near_duplicate)):
            lines.append(
                f"warning: {parent.name} or its ancestors trained on {overlap} of the {len(own)} problems in {split}, "
                "or on near-duplicates. The gate leaves those out, but the figures on that split include them."
            )
    return lines
