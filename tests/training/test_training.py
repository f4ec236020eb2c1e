import sys
from itertools import permutations
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import AutoConfig, AutoModelForTokenClassification

from prmflow import InputError, RewardModel
from prmflow.config.model_stages import TrainParams
from prmflow.config.params import RuntimeParams
from prmflow.core.tree import Label, Tree
from prmflow.data.builtin import builtin_problems
from prmflow.hardware.gpus import Gpus
from prmflow.model.encoder import Encoder
from prmflow.model.scores import ScoringConfig
from prmflow.training import launch
from prmflow.training.examples import build_examples
from prmflow.training.launch import run_ranks, train_model
from support import TESTS
from support.labelled import labelled_trees, saved
from support.simulated import MISTAKE

RANK_PROGRAM = str(TESTS / "support/gradient_rank.py")
OFFLOADED = ["offload-optimizer", "offload-all"]
TREES = labelled_trees(builtin_problems(3))
LABELLED = [(tree.problem.question, label) for tree in TREES for label in tree.labels]


@pytest.fixture(scope="module")
def steps_taken(tmp_path_factory, backbone):
    """What one step did, by the number of ranks, under each ZeRO stage and precision."""
    folder = tmp_path_factory.mktemp("ranks")
    trees = saved(TREES, folder / "trees.jsonl")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr(launch, "present_gpus", Gpus)
        for ranks in (1, 2):
            assert run_ranks([sys.executable, RANK_PROGRAM, backbone, str(trees), str(folder / str(ranks))], ranks) == 0
    return folder


@pytest.fixture(scope="module")
def plain_step(backbone, tokenizer):
    """The loss and gradients by autograd alone, one label at a time. The embeddings are not trained."""
    config = AutoConfig.from_pretrained(backbone)
    config.update({"num_labels": 1, "classifier_dropout": 0.0, "token_classification_bias": False})
    network = AutoModelForTokenClassification.from_pretrained(backbone, config=config)
    network.score.weight.data[0] = torch.linspace(-0.2, 0.2, 32)
    paths = [Encoder(tokenizer, ScoringConfig()).up_to_last_step(question, label.node) for question, label in LABELLED]
    logits = torch.stack([network(torch.tensor([path])).logits[0, -1, 0] for path in paths])
    values, visits = torch.tensor([(label.value, label.visits) for _, label in LABELLED]).T
    each = binary_cross_entropy_with_logits(logits, values, reduction="none")
    prefixes = [(question, label.node[:-1]) for question, label in LABELLED]
    pairs = [
        (a, b) for a, b in permutations(range(len(paths)), 2) if prefixes[a] == prefixes[b] and values[a] > values[b]
    ]
    losses = {
        "soft": each.mean(),
        "visit_weighted": (each * visits).sum() / visits.sum(),
        "pairwise": torch.stack([-(logits[a] - logits[b]).sigmoid().log() for a, b in pairs]).mean(),
    }
    trained = [(name, each) for name, each in network.named_parameters() if "embed_tokens" not in name]
    names, parameters = zip(*trained, strict=True)
    return {
        name: (loss.item(), dict(zip(names, torch.autograd.grad(loss, parameters, retain_graph=True), strict=True)))
        for name, loss in losses.items()
    }


@pytest.mark.parametrize(
    "run", [*(f"zero{stage}-fp32" for stage in range(4)), *OFFLOADED, "pairwise", "visit_weighted"]
)
def test_one_and_two_ranks_give_the_gradients_of_plain_autograd(steps_taken, plain_step, run):
    loss, gradients = plain_step.get(run, plain_step["soft"])
    one, two = (torch.load(steps_taken / ranks / run / "step.pt") for ranks in "12")
    assert [one["loss"], two["loss"]] == pytest.approx([loss, loss], rel=1e-5)
    assert all(gradient.abs().max() > 1e-5 for gradient in gradients.values())
    torch.testing.assert_close(one["gradients"], two["gradients"], atol=1e-6, rtol=1e-4)
    torch.testing.assert_close(two["gradients"], gradients, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("run", ["zero0-none", "zero1-none", "zero2-none", "zero3-none", "zero3-optimizer"])
def test_bf16_gradients_are_added_up_in_fp32(steps_taken, run):
    once, repeated = torch.load(steps_taken / "1" / f"sums-{run}.pt")
    assert once.abs().max() > 1e-2
    torch.testing.assert_close(repeated, once, rtol=1e-4, atol=0)


@pytest.mark.parametrize("stage", range(4))
def test_bf16_gradients_of_two_ranks_are_those_of_plain_autograd(steps_taken, plain_step, stage):
    found = torch.load(steps_taken / f"2/zero{stage}-bf16/step.pt")["gradients"]
    ours, plain = (torch.cat([each[name].flatten() for name in found]) for each in (found, plain_step["soft"][1]))
    assert (ours - plain).norm() < 0.05 * plain.norm()


@pytest.mark.gpu
def test_a_gpu_gives_the_gradients_of_plain_autograd(tmp_path, backbone, plain_step):
    trees = saved(TREES, tmp_path / "trees.jsonl")
    assert run_ranks([sys.executable, RANK_PROGRAM, backbone, str(trees), str(tmp_path)], 1) == 0
    stages = [f"zero{stage}-{precision}" for stage in range(4) for precision in ("fp32", "bf16")]
    for run in (*stages, *OFFLOADED, "pairwise", "visit_weighted"):
        found = torch.load(tmp_path / run / "step.pt", map_location="cpu")["gradients"]
        _, expected = plain_step.get(run, plain_step["soft"])
        ours, plain = (torch.cat([each[name].flatten() for name in found]) for each in (found, expected))
        assert (ours - plain).norm() < (0.05 if run.endswith("bf16") else 1e-4) * plain.norm(), run
    for run in ("zero1-none", "zero2-none", "zero3-none", "zero3-optimizer"):
        once, repeated = torch.load(tmp_path / f"sums-{run}.pt")
        torch.testing.assert_close(repeated, once, rtol=1e-4, atol=0)


def test_under_zero3_a_rank_loads_only_its_share(steps_taken):
    one, two = (torch.load(steps_taken / ranks / "zero3-fp32/step.pt")["loaded"] for ranks in "12")
    assert two == one / 2


@pytest.mark.parametrize(
    "run", [*(f"zero{stage}-{kind}" for stage in range(4) for kind in ("fp32", "bf16")), *OFFLOADED, "lora"]
)
def test_a_model_saved_from_two_ranks_reloads_to_the_same_scores(steps_taken, run):
    folder, tolerance = steps_taken / "2" / run, 0.02 if run.endswith("bf16") else 1e-5
    reloaded = RewardModel.load(folder).score_many((question, label.node) for question, label in LABELLED)
    in_training = torch.load(folder / "step.pt")["scores"].tolist()
    assert [each.scores[-1] for each in reloaded] == pytest.approx(in_training, abs=tolerance)


def test_lora_is_merged_into_a_stock_checkpoint(steps_taken, backbone):
    before, after = (load_file(Path(folder) / "model.safetensors") for folder in (backbone, steps_taken / "2/lora"))
    assert after.keys() == before.keys() - {"lm_head.weight"} | {"score.weight"}
    changes = {name: after[name] - before[name] for name in after.keys() & before.keys()}
    ranks = {name: int(torch.linalg.matrix_rank(each, atol=1e-5)) for name, each in changes.items() if each.any()}
    assert ranks == {name: 4 for name in changes if name.endswith("_proj.weight")}


@pytest.mark.parametrize(
    "options", [{"precision": "fp32"}, pytest.param({"precision": "bf16", "zero_stage": 2}, marks=pytest.mark.gpu)]
)
def test_a_tiny_model_learns_a_planted_signal(tmp_path, backbone, options):
    trees = labelled_trees(builtin_problems(120))
    params = TrainParams(backbone=backbone, epochs=3, learning_rate=3e-3, head_learning_rate=1e-2, **options)
    files = [saved(trees[:100], tmp_path / "trees.jsonl")]
    report = train_model(params, files, tmp_path / "model", ScoringConfig(), RuntimeParams(), tmp_path / "checkpoints")

    unseen = [(tree.problem.question, each.path) for tree in trees[100:] for each in tree.rollouts]
    scored = RewardModel.load(tmp_path / "model").score_many(unseen)
    planted = [next((i for i, step in enumerate(steps) if MISTAKE in step), -1) for _, steps in unseen]
    assert sum(each.first_error == error for each, error in zip(scored, planted, strict=True)) >= 0.9 * len(unseen)
    assert len(report["curve"]) == report["metrics"]["steps"] == 150

    _, loading = AutoModelForTokenClassification.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(loading.values())


def test_labels_left_out_are_counted_and_hard_labels_ask_for_any_success(tokenizer):
    labels = [
        Label(("a",), 0.25, 4, "x"),
        Label(("b",), 0, 4, "x"),
        Label(("c",), 1, 1, "x"),
        Label(("d " * 99,), 1, 4, "x"),
    ]
    tree = Tree(TREES[0].problem, labels=labels)
    soft, hard = (
        build_examples(
            [tree],
            Encoder(tokenizer, ScoringConfig()),
            TrainParams(loss=loss, min_visits=2, max_length=80),
            branching=True,
        )
        for loss in ("soft", "hard")
    )
    assert (soft.targets.tolist(), hard.targets.tolist()) == ([0.25, 0], [1, 0])
    assert (soft.counts["labels_past_max_length"], soft.counts["labels_under_min_visits"]) == (1, 1)
    with pytest.raises(InputError, match=r"\b4\D+train\.max_length \(2\)"):
        build_examples([tree], Encoder(tokenizer, ScoringConfig()), TrainParams(max_length=2), branching=True)


def test_a_failing_rank_ends_the_others():
    program = "import os, time; exit(3) if os.environ['RANK'] == '1' else time.sleep(600)"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "present_gpus", Gpus)
        assert run_ranks([sys.executable, "-c", program], 2) == 3
