"""A frozen model as the backbone. It was cut at its head's layer, and a new head is fitted as if it had never been."""

import re
import shutil

import pytest
import torch
import torch.distributed as dist

from prmflow.config.model_stages import TrainParams
from prmflow.config.params import RuntimeParams
from prmflow.core.files import read_json
from prmflow.data.builtin import builtin_problems
from prmflow.model.scores import ScoringConfig
from prmflow.training import launch
from prmflow.training.frozen.features import FrozenBackbone
from prmflow.training.frozen.fitting import train_head
from prmflow.training.frozen.head import load_head
from prmflow.training.launch import train_model
from prmflow.training.parent import ANCESTRY, base_of
from support.labelled import labelled_trees, saved
from support.parents import from_parent, with_records
from support.tiny import tiny_language_model

TREES = labelled_trees(builtin_problems(24))
OLD, NEW = TREES[:20], TREES[20:]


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
    train_model(params, files, root / name, ScoringConfig(), RuntimeParams(), root / "state", root / "features")
    return root / name


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_child_reads_only_the_new_problems(root, warm, monkeypatch):
    read, features = [], FrozenBackbone.features
    monkeypatch.setattr(FrozenBackbone, "features", lambda self, steps: read.extend(steps) or features(self, steps))
    trained(root, "child", warm, OLD + NEW)
    assert len(read) == sum(len(tree.labels) for tree in NEW)
    assert len(list((root / "features").iterdir())) == 1


@pytest.mark.parametrize(
    ("trees", "changes"),
    [(OLD + NEW, {}), (NEW, {}), (OLD, {}), (NEW, {"depths": [1]}), (NEW, {"question": "Is it?"})],
    ids=["more data", "other data", "nothing new", "past the parent's layer", "another prompt"],
)
def test_a_child_is_the_model_of_a_cold_start_on_the_parents_backbone(first, root, trees, changes):
    cold = first[1].model_copy(update={"frozen": first[1].frozen.model_copy(update=changes)})
    child = trained(root, "child", from_parent(cold, root / "parent"), trees)
    assert files_of(child) == files_of(trained(root, "cold", cold, trees))


def test_copies_keep_their_depth_for_generations(root, warm, capsys):
    (root / "parent" / ANCESTRY).unlink()
    child = trained(root, "child", warm, NEW)
    # One for the problems that it may have seen, and one for its backbone.
    assert capsys.readouterr().err.count(f"warning: {root / 'parent'}") == 2
    grandchild = trained(root, "grandchild", from_parent(warm, child), NEW)
    assert load_head(grandchild).layer == load_head(root / "parent").layer > 1
    assert torch.equal(load_head(grandchild).weights, load_head(child).weights)


def test_a_backbone_that_has_changed_is_not_taken_for_the_origin(first, root, warm):
    assert base_of(warm).backbone == first[1].backbone
    with_records(root / "parent", from_parent(warm, root / "backbone"), OLD)
    tiny_language_model(hidden_size=128, num_hidden_layers=4).save_pretrained(root / "backbone")
    assert (base_of(warm).backbone, base_of(warm).frozen.depths) == (warm.backbone, [1])


def test_fine_tuning_starts_from_the_whole_backbone_with_a_warning(first, root, warm, monkeypatch, capsys):
    started = []
    monkeypatch.setattr(launch, "_run", lambda job, _: started.append(job.params.backbone) or {"metrics": {}})
    trained(root, "child", warm.model_copy(update={"mode": "fine_tune"}), NEW)
    assert started == [first[1].backbone]
    assert re.search(rf"warning: .*{re.escape(warm.backbone)}.*train\.mode", capsys.readouterr().err)
