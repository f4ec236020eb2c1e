"""Retraining from the champion, generation after generation."""

import json
import shutil
import subprocess

import pytest

from prmflow.core.errors import InputError
from prmflow.core.files import read_json
from prmflow.core.problem import read_problems
from prmflow.core.tree import read_trees
from prmflow.evaluation.samples import read_samples
from prmflow.registry.connection import open_registry
from prmflow.registry.garbage import old_weights
from prmflow.registry.history import History
from prmflow.registry.lineage import weights_hash
from prmflow.registry.parents import fingerprints_of, pin_parent
from prmflow.workspace.dvc import storage
from prmflow.workspace.dvc.repro import stale_stages
from prmflow.workspace.folder import Workspace
from support.commands import dvc, in_process, prmflow, set_options
from support.first_run import versions
from support.small import configure

pytestmark = pytest.mark.operations


def trained_ids(registry, number):
    return fingerprints_of(registry, registry.version(number)).ids


def a_clone_retrains_and_scores_with_no_registry(root, summary, folder):
    [commit] = [line for line in summary.splitlines() if "git add" in line]
    dvc("remote", "add", "--default", "team", folder / "remote", cwd=root)
    storage.push(Workspace(root))
    steps = [
        "git config user.name A",
        "git config user.email a@localhost",
        "git add .dvc/config",
        commit,
        "git clone . ../new",
    ]
    subprocess.run(" && ".join(steps), shell=True, cwd=root, check=True, capture_output=True)
    dvc("pull", cwd=(clone := folder / "new"))

    (rows := folder / "rows.jsonl").write_text(json.dumps({"problem": "What is 2 + 3?", "response": "It is 5."}))
    assert in_process("score", rows, cwd=clone) == in_process("score", rows, cwd=root)
    dvc("repro", "--force", "--single-item", "train", cwd=clone)
    assert weights_hash(clone / "outputs/weights") == weights_hash(root / "outputs/weights")
    configure(Workspace(clone), train__epochs=3)
    assert pin_parent(Workspace(clone)).train.parent == Workspace(root).params().train.parent


def test_a_child_of_the_champion_is_trained_once_and_can_be_trained_again(first_run, tmp_path):
    root = shutil.copytree(first_run.snapshot, tmp_path / "clone")
    workspace = Workspace(root)
    first_run.point_at_server(root)
    # Some of the parent's problems move to validation, and new ones take their places.
    settings = {"train.backbone": "models:/prm@champion", "prepare.validation_share": 0.33, "search.method": "none"}
    settings["prepare.split_revision"] = 2
    run = prmflow("run", *set_options(settings), cwd=root)
    metrics = read_json(workspace.metrics("train"))
    assert 0 < metrics["new_problems"] + metrics["replayed_per_epoch"] < metrics["problems"]
    pin = workspace.params().train.parent
    assert [each["parent"] for each in json.loads(in_process("models", "list", "--json", cwd=root))] == [None, pin]

    with open_registry(workspace, "prm") as registry:
        own = {tree.problem.id for tree in read_trees(workspace.labels)}
        assert trained_ids(registry, "2") == own | (inherited := trained_ids(registry, "1")) != own
        held_out = {problem.id for problem in read_problems(workspace.problems("validation"))}
        scored = {each.id for each in read_samples(workspace.scores("validation"))}
        assert (bool(held_out & inherited), bool(scored), scored & inherited) == (True, True, set())
        History.settled(registry).move("promote", "2")
        assert old_weights(registry, workspace, rollbacks=0) == [], (
            "version 2 cannot be trained again without version 1"
        )
    assert versions(root) == {1: [], 2: ["challenger", "champion"]}
    assert (pin_parent(workspace).train.parent, stale_stages(workspace)) == (pin, []), "only the alias has moved"

    a_clone_retrains_and_scores_with_no_registry(root, run.stdout, tmp_path)

    shutil.rmtree(root / ".prmflow/parents")
    prmflow("reproduce", "2", "--retrain", cwd=root)
    rebuilt = Workspace(root / "reproduced/prm-2-retrained")
    assert (rebuilt.params().train.parent, weights_hash(rebuilt.model)) == (pin, weights_hash(workspace.model))

    configure(workspace, train__epochs=3)
    assert pin_parent(workspace).train.parent.startswith("prm/2@")
    configure(workspace, train__backbone="models:/prm@other")
    with pytest.raises(InputError, match="models:/prm@cha"):
        pin_parent(workspace)
