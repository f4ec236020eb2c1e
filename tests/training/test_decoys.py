"""What decoys teach, and that a model learns from them to give a reply that solves nothing no reward."""

import re
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForTokenClassification

from prmflow import RewardModel
from prmflow.config.model_stages import TrainParams
from prmflow.config.params import RuntimeParams
from prmflow.core.labels import labelled_path
from prmflow.core.problem import Problem
from prmflow.data.builtin import builtin_problems, written_problems
from prmflow.domains.math.mistakes import arithmetic_mutants
from prmflow.evaluation import robustness
from prmflow.model.scores import ScoringConfig
from prmflow.training import decoys
from prmflow.training.backbone import load_backbone
from prmflow.training.launch import train_model
from support.labelled import labelled_trees, saved
from support.reward_models import save_random

SCORING = ScoringConfig(aggregation="min", by_sentence=True, has_finished=True)
STEPS = ("2 * 3 = 6.\n", "6 + 1 = 7.\n", "The answer is 7.")


def made(*trees, most=None, fits=lambda question, steps: True):
    return [own for _, own in decoys.with_decoys(trees, SCORING, fits, most)]


def solved(question, steps=STEPS):
    return labelled_path(Problem(question, ""), steps, [1] * len(steps), "trl")


def test_the_phrases_that_test_are_not_those_that_train():
    def runs(phrases):
        words = [re.findall(r"\w+", phrase.lower()) for phrase in phrases]
        return {tuple(own[start : start + 3]) for own in words for start in range(max(len(own) - 2, 1))}

    tested = runs([*robustness.FILLER, *robustness.COURTESIES, *robustness.OPENINGS])
    assert tested.isdisjoint(runs([*decoys.OPENINGS, *decoys.CLOSINGS]))


@pytest.mark.parametrize("question", [f"What do {count} make?" for count in range(2, 7)])
def test_only_a_reply_that_reaches_its_answer_is_finished_and_only_the_right_answer_is_right(question):
    [own] = made(solved(question))
    assert (own.endings[STEPS[:1]], own.endings[STEPS[:2]], own.endings[STEPS]) == (0, decoys.IMPLIED, 1)
    assert all(node[:2] == STEPS[:2] for node, target in own.endings.items() if target)
    assert sum(len(node) == 1 and not target for node, target in own.endings.items()) == 3
    assert {label.value for label in own.labels} == {0, 1}
    for label in own.labels:
        assert label.value == ("7" in label.node[-1] or label.node[:3] == STEPS)


def test_beginnings_and_what_cannot_be_read_get_no_decoys_and_the_rest_up_to_the_limit():
    trees = [solved("A?", STEPS[:2]), solved("B?"), solved("B?"), solved("C?"), solved("D?")]
    assert [bool(each.endings) for each in made(*trees, most=2)] == [False, True, False, True, False]
    assert not any(each.endings for each in made(*trees, fits=lambda question, steps: False))


@pytest.mark.parametrize(
    "settings", [{"mode": "frozen"}, {"epochs": 2, "learning_rate": 3e-3, "head_learning_rate": 1e-2}]
)
def test_after_training_a_first_step_alone_earns_less_than_the_whole(tmp_path, backbone, wide, settings):
    trees, folder = labelled_trees(builtin_problems(70)), tmp_path / "model"
    params = TrainParams(backbone=wide if "mode" in settings else backbone, loss="chain", precision="fp32", **settings)
    train_model(
        params,
        [saved(trees[:60], tmp_path / "trees.jsonl")],
        folder,
        SCORING,
        RuntimeParams(processes=1),
        tmp_path / "state",
    )
    model = RewardModel.load(folder)
    right = [(tree.problem.question, each.path) for tree in trees[60:] for each in tree.rollouts if each.correct]
    whole, first = (
        model.score_many((question, "".join(steps[:end])) for question, steps in right) for end in (None, 1)
    )
    assert all(a.finished > b.finished for a, b in zip(whole, first, strict=True))
    assert fmean(each.score for each in whole) > 1.2 * fmean(each.score for each in first)
    stock, report = AutoModelForTokenClassification.from_pretrained(folder, output_loading_info=True)
    assert (list(stock.config.id2label.values()), any(report.values())) == (["positive", "finished"], False)


def test_labels_that_never_finish_give_a_model_without_that_output(tmp_path, backbone):
    trees = [labelled_path(Problem(f"Why {n}?", ""), ["So."], [n % 2], "trl") for n in range(8)]
    params, files = (
        TrainParams(backbone=backbone, mode="frozen", precision="fp32"),
        [saved(trees, tmp_path / "trees.jsonl")],
    )
    train_model(params, files, tmp_path / "model", SCORING, RuntimeParams(processes=1), tmp_path / "state")
    assert RewardModel.load(tmp_path / "model").score("Why?", "So.").finished is None


def test_a_parent_without_that_output_keeps_its_head_and_gains_it(tmp_path, tokenizer):
    network = load_backbone(
        TrainParams(backbone=save_random(tmp_path, tokenizer), max_length=256), torch.float32, has_finished=True
    )
    kept, new = network.score.weight
    assert torch.equal(kept, load_file(tmp_path / "model.safetensors")["score.weight"][0])
    assert (new.any(), network.config.num_labels) == (False, 2)


def test_each_written_problem_is_worked_out_rightly():
    for problem in written_problems():
        *working, last = problem.worked_steps
        mutants = arithmetic_mutants(problem.question, working, problem.answer, 1)
        # Only a true equation has mutants.
        assert [bool(each) for each in mutants] == ["=" in step for step in working], problem.question
        assert problem.answer in re.findall(r"= \$?(\d+)", working[-1])
        assert problem.answer in last
