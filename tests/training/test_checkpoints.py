"""A training whose stored state was damaged. tests/operations has those that are killed."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from prmflow.config.model_stages import TrainParams
from prmflow.config.params import RuntimeParams
from prmflow.data.builtin import builtin_problems
from prmflow.model.scores import ScoringConfig
from prmflow.training import launch
from support.labelled import labelled_trees, saved


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    return file


def zero_a_block(file):
    """As a power cut can leave it: of the right size."""
    with file.open("r+b") as opened:
        opened.seek(file.stat().st_size // 2)
        opened.write(bytes(4096))
    return file


@pytest.fixture
def train(tmp_path, backbone, monkeypatch):
    """Four steps, whose checkpoints are left behind as those of a run that was killed at its very end."""
    files, remove = [saved(labelled_trees(builtin_problems(8)), tmp_path / "trees.jsonl")], launch.remove
    monkeypatch.setattr(launch, "remove", lambda path: path.parent == tmp_path / "state" or remove(path))

    def run(processes, **options):
        params = TrainParams(backbone=backbone, precision="fp32", epochs=1, learning_rate=1e-3, **options)
        runtime = RuntimeParams(processes=processes, checkpoint_seconds=0)
        report = launch.train_model(params, files, tmp_path / "model", ScoringConfig(), runtime, tmp_path / "state")
        return report["curve"], load_file(tmp_path / "model/model.safetensors")

    return run


def resumed(said):
    """Each training that went on from a checkpoint, with the number of steps that it had done."""
    return re.findall(r"^(tune|train): .*\b(\d) of 4\b", said, re.MULTILINE)


def assert_same(found, expected):
    assert found[0] == expected[0]
    torch.testing.assert_close(found[1], expected[1], atol=0, rtol=0)


@pytest.mark.operations
def test_one_ranks_damaged_file_is_named_and_costs_the_steps_since_the_checkpoint_before(train, tmp_path, capfd):
    expected = train(2, zero_stage=3)
    [folder] = tmp_path.glob("state/*/2-ranks-*")
    assert sorted(each.name for each in folder.glob("step-*")) == ["step-3", "step-4"]
    file = zero_a_block(folder / "step-4/zero_pp_rank_1_mp_rank_00_optim_states.pt")
    (missing := folder / "step-4/zero_pp_rank_0_mp_rank_00_model_states.pt").unlink()
    state = cut(folder / "step-3/state.json")
    capfd.readouterr()
    assert_same(train(2, zero_stage=3), expected)
    said = capfd.readouterr().err
    assert [said.count(str(each)) for each in (file, missing, state)] == [1, 1, 1]
    assert resumed(said) == [("train", "3")]


def test_a_cut_tuned_backbone_comes_back_from_its_checkpoint_and_with_no_whole_one_training_starts_over(
    train, tmp_path, capfd
):
    expected = train(1, tune_epochs=1)
    [tuned] = tmp_path.glob("state/*/tuning/model/model.safetensors")
    older, newer = sorted(tmp_path.glob("state/*/1-ranks-*/step-*"))
    files = [cut(tuned), cut(newer / "mp_rank_00_model_states.pt")]
    shutil.rmtree(older)
    capfd.readouterr()
    assert_same(train(1, tune_epochs=1), expected)
    said = capfd.readouterr().err
    assert all(str(file) in said for file in files)
    assert resumed(said) == [("tune", "4")]
