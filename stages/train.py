"""Trains the reward model on annotated and imported labels, and writes a Hugging Face checkpoint."""

from itertools import chain, islice
from pathlib import Path

from prmflow.config.hub import damaged_file, pinned_backbone
from prmflow.config.params import Params
from prmflow.core.files import copy_folder, read_json, remove, write_json
from prmflow.core.progress import note
from prmflow.core.tree import Tree, tree_writer
from prmflow.training.launch import HELD_OUT, MOST_PROBLEMS, train_model, training_key
from prmflow.training.parent import REPORT
from prmflow.training.terms import warn_of_unknown_sources
from prmflow.workspace.dvc.dependencies import code_digest
from prmflow.workspace.folder import Workspace
from prmflow.workspace.models import initial_scoring
from prmflow.workspace.parents import new_to_parent, save_inherited

from .entry import run_stage


def train(workspace: Workspace, params: Params) -> None:
    if unused := params.train.unused:
        note(f"warning: a frozen backbone has no use for {', '.join(unused)}. Set train.mode to fine_tune to use that.")
    warn_of_unknown_sources(workspace.training_trees(), params.train)
    scoring = initial_scoring(params)
    trees, code = workspace.training_files, code_digest(workspace, "train")
    # DVC caches the weights only after this stage has ended. Should that fail, the next try takes them from here.
    result = workspace.trained / training_key(pinned_backbone(params.train), trees, scoring, code)
    if result.exists() and not damaged_file(result):
        note("train: the last try had finished training, and its model is used")
    else:
        remove(workspace.trained)
        stores, watched = (workspace.checkpoints, workspace.features), _watched(workspace, params)
        train_model(params.train, trees, result, scoring, params.runtime, *stores, code, watched)
    copy_folder(result, workspace.weights, without=[REPORT])
    save_inherited(workspace, params.train)
    report = read_json(result / REPORT)
    write_json(workspace.metrics("train"), report["metrics"])
    write_json(workspace.plot("loss"), {"points": report["curve"]})


def _watched(workspace: Workspace, params: Params) -> Path | None:
    """Validation is no dependency of this stage, since only the figures of a run that is watched come from it."""
    if params.train.mode == "frozen" or not workspace.watched.is_dir():
        return None
    files = filter(Path.exists, (workspace.imported("validation"), workspace.samples("validation")))
    trees = chain.from_iterable(map(new_to_parent(workspace, params), files))
    labelled = (tree if tree.labels else Tree(tree.problem, tree.rollouts, tree.rollout_labels()) for tree in trees)
    with tree_writer(workspace.watched / HELD_OUT) as write:
        for tree in islice(labelled, MOST_PROBLEMS):
            write(tree)
    return workspace.watched


if __name__ == "__main__":
    run_stage(train)
