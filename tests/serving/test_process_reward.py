"""The reward for RL: its rule, real TRL, and verl's call."""

import importlib.util
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

import prmflow
from prmflow import InputError, ProcessReward, RewardModel
from support.logs import chat
from support.reward_models import save_disliking, save_random
from support.tiny import tiny_language_model

PROBLEM, RIGHT, WRONG = "What is 2 + 3?", "2 + 3 = 5.\nThe answer is 5.", "2 + 3 = 6.\nThe answer is 6."
EXAMPLE = Path(__file__).parents[2] / "examples/grpo_by_step.py"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    return save_random(tmp_path_factory.mktemp("model"), tokenizer, aggregation="last")


@pytest.fixture(scope="module")
def model(folder):
    return RewardModel.load(folder)


def test_the_default_is_the_weakest_step_whatever_the_model_saved_and_padding_cannot_raise_it(model):
    padded = [RIGHT + "\nSo 5." * count for count in range(6)]
    rewards = ProcessReward(model)([PROBLEM] * 6, padded)
    assert rewards[0] == pytest.approx(min(model.score(PROBLEM, RIGHT).scores), abs=1e-5)
    assert max(rewards) <= rewards[0] + 1e-5


def test_only_the_completion_of_a_chat_counts(model):
    *prompt, reply = chat()
    [reward] = ProcessReward(model, aggregation="mean")([prompt], [[reply]])
    assert reward == pytest.approx(fmean(model.score_messages(chat()).scores[1:]), abs=1e-5)


def test_a_checked_answer_is_mixed_in(model):
    completions = [RIGHT, WRONG, "2 + 3 is a sum.", RIGHT]
    alone = ProcessReward(model)([PROBLEM] * 4, completions)
    mixed = ProcessReward(model, answer_weight=0.75, answer_column="gold")
    rewards = mixed([PROBLEM] * 4, completions, gold=["2 + 3 = 5\n#### 5", 5, "5", None])
    assert rewards == pytest.approx([alone[0] / 4 + 0.75, alone[1] / 4, 0, alone[3]], abs=1e-5)
    with pytest.raises(InputError, match="'gold'"):
        mixed([PROBLEM], [RIGHT])


@pytest.mark.parametrize(
    "completion",
    [
        "",
        " \n",
        None,
        [],
        [{"role": "assistant", "content": ""}],
        "\ud800",
        "<think>So 5.",
        "5 + " * 500,
        "So 5.\n" * 5000,
    ],
    ids=lambda completion: ascii(completion)[:20],
)
@pytest.mark.parametrize("prompt", [PROBLEM, chat()[:-1]], ids=["text", "chat"])
def test_what_is_empty_overlong_or_unfinished_gets_the_lowest_reward(model, prompt, completion):
    bad, good = ProcessReward(model)([prompt] * 2, [completion, RIGHT])
    assert bad == 0 < good


def test_a_completion_without_an_end_token_is_unfinished(model):
    cut, finished = ProcessReward(model, eos_token_ids=[1])([PROBLEM] * 2, [RIGHT] * 2, [[5, 6], [5, 1]])
    assert cut == 0 < finished


@pytest.mark.parametrize(
    ("options", "message"), [({"aggregation": "sum"}, "'sum'.*product"), ({"answer_weight": 2}, "answer_weight.*2")]
)
def test_a_bad_rule_is_refused(model, options, message):
    with pytest.raises(InputError, match=message):
        ProcessReward(model, **options)


def trainer_of(kind, reward, folder, steps):
    """The policy has six tokens, and the reward model dislikes one of them."""
    vocabulary = {token: number for number, token in enumerate(["<pad>", "</s>", "1", "2", "7", "\n"])}
    characters = Tokenizer(models.WordLevel(vocabulary, unk_token="<pad>"))
    characters.pre_tokenizer, characters.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    policy = tiny_language_model(vocab_size=6, num_hidden_layers=1, initializer_range=0.02, pad_token_id=0)
    settings = {"per_device_train_batch_size": 32, "num_generations": 16, "max_completion_length": 8}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    plain = {"bf16": False, "use_cpu": True, "gradient_checkpointing": False}
    return kind(
        model=policy,
        reward_funcs=reward,
        args=GRPOConfig(str(folder), max_steps=steps, learning_rate=0.004, **settings, **quiet, **plain),
        train_dataset=Dataset.from_list([{"prompt": prompt} for prompt in ("12", "21")]),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="</s>", pad_token="<pad>"),
    )


@pytest.mark.parametrize("by_step", [False, True])
def test_the_reward_rises_in_trl(tmp_path, tokenizer, by_step):
    kind = runpy.run_path(str(EXAMPLE))["StepGRPOTrainer"] if by_step else GRPOTrainer
    trainer = trainer_of(kind, ProcessReward(save_disliking(tmp_path / "prm", tokenizer, "7")), tmp_path, steps=50)
    trainer.train()
    logs = [each for each in trainer.state.log_history if "reward" in each]
    rewards = [each["rewards/process_reward/mean"] for each in logs]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.3
    # It has learnt the reward model's taste, and not only to finish.
    *_, liked, disliked, _ = trainer.model(torch.tensor([[2, 3]])).logits[0, -1].softmax(0).tolist()
    assert disliked < liked / 3
    assert all(each["process_reward/floored"] >= each["completions/clipped_ratio"] for each in logs)


def test_what_trl_cut_off_gets_the_lowest_reward(tmp_path, model):
    trainer, reward = trainer_of(GRPOTrainer, ProcessReward(model), tmp_path, steps=1), ProcessReward(model)
    cut, finished = reward(["12"] * 2, ["21"] * 2, [[3, 2], [3, 2, 1]], log_metric=trainer._log_metric)
    assert cut == 0 < finished


def test_the_example_moves_credit_from_weak_steps_to_strong_ones(tmp_path, tokenizer):
    kind = runpy.run_path(str(EXAMPLE))["StepGRPOTrainer"]
    trainer = trainer_of(kind, ProcessReward(save_disliking(tmp_path / "prm", tokenizer, "7")), tmp_path, steps=1)
    strong, _, weak, _ = trainer.rewards_by_token("12", [2, 5, 4, 1])
    assert strong > 0.5 > weak


def test_verl_loads_the_file_by_its_path_and_calls_it_from_threads(model, folder):
    specification = importlib.util.spec_from_file_location("custom_module", Path(prmflow.__file__).with_name("verl.py"))
    specification.loader.exec_module(module := importlib.util.module_from_spec(specification))
    settings = {"model": folder, "answer_weight": 0.5, "reward_router_address": None}

    def call(solution, extra_info):
        row = {"data_source": "openai/gsm8k", "solution_str": solution, "ground_truth": "5", "extra_info": extra_info}
        return module.compute_score(**row, **settings)

    as_chat = {"prompt": np.array([{"role": "user", "content": PROBLEM}])}
    with ThreadPoolExecutor(3) as pool:
        right, wrong, empty = pool.map(call, [RIGHT, WRONG, ""], [{"question": PROBLEM}, as_chat, as_chat])
    expected = ProcessReward(model, answer_weight=0.5)([PROBLEM] * 2, [RIGHT, WRONG], answer=["5"] * 2)
    assert [right["score"], wrong["score"], empty["score"]] == pytest.approx([*expected, 0], abs=1e-5)
    assert (right["correct"], wrong["correct"], empty.keys()) == (1, 0, right.keys())
    with pytest.raises(InputError, match="extra_info"):
        call(RIGHT, {"index": 3})
    with pytest.raises(InputError, match=r"'answer_wieght'.*'answer_weight'"):
        module.compute_score("gsm8k", RIGHT, "5", {"question": PROBLEM}, model=folder, answer_wieght=0.5)


def test_a_chat_that_stops_at_a_tools_result_earns_nothing(model):
    call = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": "{}"}}]}
    result, reply = {"role": "tool", "content": "The answer is 5."}, {"role": "assistant", "content": "So it is 5."}
    completions = [[call, result], [call, result, reply | {"content": ""}], [call, result, reply], [call]]
    rewards = ProcessReward(model)([[{"role": "user", "content": "2 + 3?"}]] * 4, completions)
    assert [each > 0 for each in rewards] == [False, False, True, True]
