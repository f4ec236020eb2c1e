"""Gold answers in the shapes of trainers' data sets."""

import json
import re
import sys
from decimal import Decimal

import numpy as np
import pytest

from prmflow import InputError
from prmflow.serving.shaping import RewardRule
from support.commands import in_process

RULE = RewardRule(answer_weight=0.5)


def reward(answer, gold):
    return RULE.reward([f"The answer is \\boxed{{{answer}}}."], [0.5], None, gold)


@pytest.mark.parametrize(
    "gold",
    [
        12.0,
        np.int64(12),
        Decimal(12),
        ["12"],
        ("a dozen", None, 12),
        np.array(["a dozen", "12"], dtype=object),
        ["3 * 4 = 12\n#### 12"],
        {"target": np.array(["a dozen", "12"]), "other": None},
        {"style": "rule", "ground_truth": {"answer": "12"}},
        {"value": "a dozen", "aliases": ["12"]},
        '["a dozen", "12"]',
        "['a dozen', '12']",
        '{"target": ["12"]}',
    ],
    ids=repr,
)
def test_any_of_the_answers_is_right_and_no_other(gold):
    assert (reward("12", gold).correct, reward("13", gold).correct) == (1, 0)


@pytest.mark.parametrize("gold", ["[1, 2]", "{1, 2}", "1, 2"])
def test_a_text_of_several_values_is_one_answer(gold):
    assert (reward(gold, gold).correct, reward("1", gold).correct) == (1, 0)


@pytest.mark.parametrize("gold", [None, " ", float("nan"), [], [None], {"target": []}], ids=repr)
def test_an_empty_cell_leaves_the_process_reward_alone(gold):
    assert reward("12", gold).value == 0.5


@pytest.mark.parametrize(
    "gold",
    [{"inputs": ["3"]}, {"target": 12, "numbers": [3, 4]}, [[1, 2], [3, 4]], [{"a": 1}], b"12", '{"inputs": [3]}'],
    ids=repr,
)
def test_another_shape_is_an_error_whatever_the_completion_unless_the_answer_is_not_checked(gold):
    with pytest.raises(InputError, match=re.escape(repr(gold))):
        RULE.reward([], [], None, gold)
    assert RewardRule().reward(["So 12."], [0.5], None, gold).value == 0.5


def test_the_command_reads_a_list(tmp_path):
    rows = [{"gold": ["a dozen", "12"], "response": f"The answer is {answer}."} for answer in (12, 13)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    verdicts = in_process("grade", "rows.jsonl", cwd=tmp_path).splitlines()
    assert [json.loads(line)["correct"] for line in verdicts] == [True, False]


def test_an_answer_is_graded_in_the_domain_that_the_model_was_trained_in(tmp_path, monkeypatch):
    (tmp_path / "shouting.py").write_text(
        "from prmflow import Domain\n"
        "class Shouting(Domain):\n"
        "    def extract(self, text): return text.split()[-1]\n"
        "    def grade(self, gold, answer): return gold.upper() == answer\n"
    )
    monkeypatch.chdir(tmp_path)
    reply = (["It is PARIS"], [0.5], None, "paris")
    for name in ("code", "shouting:Shouting"):  # A model's file alone makes no plugin run.
        with pytest.raises(InputError, match=name):
            RULE.reward(*reply, name)
    assert "shouting" not in sys.modules
    (tmp_path / "params.yaml").write_text("domain: shouting:Shouting")
    (tmp_path / "dvc.yaml").touch()
    assert [RULE.reward(*reply, name).correct for name in ("shouting:Shouting", "math", None)] == [1, 0, 0]
