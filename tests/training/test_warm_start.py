"""Fine-tuning from a model that prmflow has trained."""

import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from prmflow import InputError
from prmflow.config.hub import backbone_source
from prmflow.config.model_stages import TrainParams
from prmflow.config.params import RuntimeParams
from prmflow.core.tree import REVIEW, Tree
from prmflow.data.builtin import builtin_problems
from prmflow.model.scores import ScoringConfig
from prmflow.training import launch
from prmflow.training.backbone import load_backbone
from prmflow.training.fine_tuning import REPLAY, plan_steps
from prmflow.training.parent import ANCESTRY, UNKNOWN, Ancestry, parent_of
from support.labelled import labelled_trees, saved
from support.parents import fine_tuned, from_parent, with_records

TREES = labelled_trees(builtin_problems(22))
OLD = TREES[:20]


@pytest.fixture
def cold(backbone):
    return TrainParams(backbone=backbone, precision="fp32", max_length=512)


@pytest.fixture
def parent(tmp_path, cold, tokenizer):
    return with_records(fine_tuned(tmp_path / "parent", cold, tokenizer), cold, OLD)


@pytest.fixture
def train(tmp_path):
    def run(params, trees):
        files = [saved(trees, tmp_path / "trees.jsonl")]
        return launch.train_model(
            params, files, tmp_path / "child", ScoringConfig(), RuntimeParams(processes=1), tmp_path / "state"
        )

    return run


@pytest.fixture
def launched(monkeypatch):
    """The settings of each training, of which none runs."""
    settings = []
    monkeypatch.setattr(launch, "_run", lambda job, _: settings.append(job.params) or {"metrics": {}})
    return settings


def warning_in(capsys):
    """The last one. A parent without fingerprints always earns one before it."""
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning: ")][-1]


def relabelled(tree, **changes):
    return Tree(tree.problem, tree.rollouts, [replace(tree.labels[0], **changes), *tree.labels[1:]])


def new_in(trees, params, tmp_path):
    return parent_of(params).new_problems(params, [saved(trees, tmp_path / "trees.jsonl")], ScoringConfig())


@pytest.mark.flows
def test_a_child_keeps_the_head_and_trains_on_the_new_problems_and_a_replay(cold, parent, train, tmp_path, capfd):
    metrics = train(from_parent(cold, parent), TREES)["metrics"]
    assert (metrics["new_problems"], metrics["replayed_per_epoch"]) == (2, 2 * REPLAY)
    assert metrics["tokens_trained"] < metrics["tokens_per_epoch"] * cold.epochs / 2
    before, after = (load_file(each / "model.safetensors")["score.weight"] for each in (parent, tmp_path / "child"))
    assert 0 < (after - before).abs().max() < 1.5 * cold.head_learning_rate, "six steps at lowered rates"
    assert str(parent) in capfd.readouterr().err


def test_a_copy_keeps_its_head_and_is_said_to_have_no_record(cold, parent, train, launched, capsys):
    (parent / ANCESTRY).unlink()
    params = from_parent(cold, parent)
    head = load_backbone(params, torch.float32).score.weight
    assert torch.equal(head, load_file(parent / "model.safetensors")["score.weight"])
    train(params, OLD)
    assert len(launched) == 1
    assert "prmflow models export" in warning_in(capsys)


@pytest.mark.parametrize(("before", "after", "size"), [("soft", "three_class", 3), ("three_class", "hard", 1)])
def test_a_head_of_another_size_is_replaced_with_a_warning(
    cold, tokenizer, train, launched, tmp_path, capsys, before, after, size
):
    own = cold.model_copy(update={"loss": before})
    params = from_parent(cold, with_records(fine_tuned(tmp_path / "parent", own, tokenizer), own, OLD), loss=after)
    assert torch.equal(load_backbone(params, torch.float32).score.weight, torch.zeros(size, 32))
    train(params, TREES)
    assert re.search(rf"\b{4 - size}\b.*train\.loss {after}\b.*\b{size}\b", warning_in(capsys))
    assert new_in(TREES, params, tmp_path) is None


def test_the_head_of_a_classifier_from_elsewhere_is_replaced_with_a_warning(cold, parent, train, launched, capsys):
    (parent / "prmflow.json").unlink()
    train(params := from_parent(cold, parent), OLD)
    assert "prmflow.json" in warning_in(capsys)
    assert not load_backbone(params, torch.float32).score.weight.any()


def test_sft_is_passed_over_with_a_warning(cold, parent, train, launched, capsys):
    train(from_parent(cold, parent, tune_epochs=1), TREES)
    assert [each.tune_epochs for each in launched] == [0]
    assert "train.tune_epochs" in warning_in(capsys)


def test_with_nothing_new_the_weights_stay_and_a_new_setting_trains(cold, parent, train, launched, tmp_path):
    assert train(from_parent(cold, parent), OLD[:15])["metrics"] == {"problems": 20}
    child = tmp_path / "child"
    assert (child / "model.safetensors").read_bytes() == (parent / "model.safetensors").read_bytes()
    assert not launched
    assert not (child / ANCESTRY).exists(), "a model's folder gets published, and the records name its problems"
    train(from_parent(cold, parent, epochs=3), OLD)
    assert len(launched) == 1


def test_new_problems_changed_labels_and_reviews_are_new(cold, parent, tmp_path):
    trees = [relabelled(TREES[0], value=0.123), relabelled(TREES[1], source=REVIEW), *TREES[2:]]
    expected = {tree.problem.id for tree in (*TREES[:2], *TREES[20:])}
    assert new_in(trees, from_parent(cold, parent), tmp_path) == expected
    assert new_in(trees, from_parent(cold, parent, learning_rate=1e-6), tmp_path) == expected
    assert new_in(trees, from_parent(cold, parent, loss="hard"), tmp_path) is None, "every target is another"


def test_to_a_version_that_recorded_only_questions_new_problems_and_reviews_are_new(cold, parent, tmp_path):
    Ancestry({tree.problem.id: UNKNOWN for tree in OLD}, [], cold.model_dump(), {}).save(parent)
    trees = [relabelled(TREES[0], source=REVIEW), *TREES[1:]]
    assert new_in(trees, from_parent(cold, parent), tmp_path) == {each.problem.id for each in (TREES[0], *TREES[20:])}


def test_every_epoch_has_all_new_problems_and_other_old_ones():
    problems, an_epoch_a_step = [[number] for number in range(500)], TrainParams(batch_size=100)
    first, second = map(set, plan_steps(problems[:5], problems[5:], an_epoch_a_step))
    assert first & second >= set(range(5))
    assert first != second
    assert len(first) == 5 + 5 * REPLAY
    assert [sorted(each) for each in plan_steps(problems[:5], problems[5:6], an_epoch_a_step)] == [list(range(6))] * 2


@pytest.mark.parametrize(
    ("backbone", "pin", "message"),
    [
        ("models:/prm@champion", None, "models:/prm@champion.*`prmflow run`"),
        ("models:/prm/4", "prm/3@0123456789ab", "models:/prm/4(?!.*version 3).*`prmflow run`"),
        ("models:/other@champion", "prm/3@0123456789ab", "models:/other@champion(?!.*version 3).*`prmflow run`"),
        ("models:/prm@champion", "prm/3@0123456789ab", "prm version 3"),
        ("models:/prm", None, "models:/NAME@ALIAS"),
    ],
)
def test_a_stage_says_what_to_run_for_a_version_that_it_cannot_read(backbone, pin, message):
    with pytest.raises(InputError, match=message):
        backbone_source(TrainParams(backbone=backbone, parent=pin))
