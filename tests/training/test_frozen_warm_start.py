"""A head on a frozen backbone, from a parent that was cut at its own head's layer."""

import shutil

import pytest
import torch
import torch.distributed as dist
from sklearn.metrics import roc_auc_score

from prmflow import RewardModel
from prmflow.config.model_stages import TrainParams
from prmflow.config.params import RuntimeParams
from prmflow.core.files import read_json
from prmflow.data.builtin import builtin_problems
from prmflow.model.scores import ScoringConfig
from prmflow.training import launch
from prmflow.training.frozen.features import FrozenBackbone
from prmflow.training.frozen.fitting import train_head
from prmflow.training.frozen.head import load_head
from prmflow.training.launch import train_from_backbone
from prmflow.training.parent import ANCESTRY, base_of
from support.labelled import labelled_trees, saved
from support.parents import from_parent, with_records
from support.simulated import MISTAKE
from support.tiny import tiny_language_model

TREES = labelled_trees(builtin_problems(60))
OLD, NEW, UNSEEN = TREES[:40], TREES[40:44], TREES[44:]


@pytest.fixture(scope="module", autouse=True)
def one_rank_in_this_process():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "_run", lambda job, _: train_head(job) or read_json(job.report))
        for name, result in {"get_rank": 0, "get_world_size": 1, "barrier": None}.items():
            patch.setattr(dist, name, lambda result=result: result)
        yield


@pytest.fixture(scope="module")
def first(tmp_path_factory, tokenizer):
    """The folder of a first training, and its settings."""
    root = tmp_path_factory.mktemp("first")
    tiny_language_model(hidden_size=128, num_hidden_layers=4, initializer_range=0.02).save_pretrained(root / "backbone")
    tokenizer.save_pretrained(root / "backbone")
    frozen = {"question": None, "depths": [0.5, 0.75]}
    params = TrainParams(backbone=str(root / "backbone"), mode="frozen", precision="fp32", loss="hard", frozen=frozen)
    with_records(trained(root, "parent", params, OLD), params, OLD)
    return root, params


@pytest.fixture
def root(first, tmp_path):
    return shutil.copytree(first[0], tmp_path / "root")


@pytest.fixture
def warm(first, root):
    return from_parent(first[1], root / "parent")


def trained(root, name, params, trees):
    files = [saved(trees, root / "trees.jsonl")]
    train_from_backbone(params, files, root / name, ScoringConfig(), RuntimeParams(), root / "state", root / "features")
    return root / name


def auc(folder):
    model, solutions = RewardModel.load(folder), [(t.problem.question, e.path) for t in UNSEEN for e in t.rollouts]
    scores = [min(model.score(*solution).scores) for solution in solutions]
    return roc_auc_score([MISTAKE not in "".join(steps) for _, steps in solutions], scores)


def test_a_child_reads_only_the_new_problems_and_keeps_the_depth(root, warm, monkeypatch, capsys):
    read, features = [], FrozenBackbone.features
    monkeypatch.setattr(FrozenBackbone, "features", lambda self, steps: read.extend(steps) or features(self, steps))
    child = trained(root, "child", warm, OLD + NEW)
    assert len(read) == sum(len(tree.labels) for tree in NEW)
    assert len(list((root / "features").iterdir())) == 1
    before, after = load_head(root / "parent"), load_head(child)
    assert (after.layer, after.readout) == (before.layer, before.readout)
    assert auc(child) > 0.9
    assert "Its head is fitted again on all problems\n" in capsys.readouterr().err


def test_what_the_parent_learnt_outlives_its_data(first, root, warm):
    child, cold = trained(root, "child", warm, NEW[:2]), trained(root, "cold", first[1], NEW[:2])
    before, after = load_head(root / "parent").weights, load_head(child).weights
    assert not torch.equal(before, after)
    assert auc(child) > max(auc(root / "parent") - 0.02, auc(cold))


def test_copies_keep_their_depth_and_head_for_generations(root, warm, capsys):
    (root / "parent" / ANCESTRY).unlink()
    child = trained(root, "child", warm, NEW[:2])
    grandchild = trained(root, "grandchild", from_parent(warm, child), NEW[2:])
    assert load_head(grandchild).layer == load_head(root / "parent").layer > 1
    assert auc(grandchild) > auc(root / "parent") - 0.02
    said = capsys.readouterr().err
    assert "has no record" in said
    assert "the backbone that it was cut from is unknown or gone" in said


def test_a_backbone_that_has_changed_is_not_taken_for_the_origin(first, root, warm):
    assert base_of(warm).backbone == first[1].backbone
    with_records(root / "parent", from_parent(warm, root / "backbone"), OLD)
    tiny_language_model(hidden_size=128, num_hidden_layers=4).save_pretrained(root / "backbone")
    assert (base_of(warm).backbone, base_of(warm).frozen.depths) == (warm.backbone, [1])


@pytest.mark.parametrize(
    ("changes", "cause"), [({"depths": [1]}, "it reads layer"), ({"question": "Is it?"}, "it was fitted under another")]
)
def test_a_head_that_the_settings_rule_out_is_replaced_with_a_warning(root, warm, capsys, changes, cause):
    params = warm.model_copy(update={"frozen": warm.frozen.model_copy(update={"depths": [0.5, 0.75]} | changes)})
    child = trained(root, "child", params, NEW)
    assert f"cannot be kept: {cause}" in capsys.readouterr().err
    assert load_head(child).layer == 4 or ScoringConfig.load(child).prompt


def test_fine_tuning_starts_from_the_whole_backbone_with_a_warning(first, root, warm, monkeypatch, capsys):
    started = []
    monkeypatch.setattr("prmflow.training.launch.train_model", lambda params, *_: started.append(params.backbone))
    trained(root, "child", warm.model_copy(update={"mode": "fine_tune"}), NEW)
    assert started == [first[1].backbone]
    assert "cannot be kept: it was fitted on a frozen backbone's pooled features" in capsys.readouterr().err
