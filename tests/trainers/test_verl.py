"""verl's own configuration, agent loops and reward worker, with a scripted policy in place of its servers."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hydra import compose, initialize_config_module
from transformers import GenerationConfig
from trl.chat_template_utils import gptoss_chat_template, qwen3_chat_template
from verl import DataProto
from verl.experimental.agent_loop import AgentLoopWorker
from verl.experimental.reward_loop import RewardLoopWorker
from verl.workers.rollout.replica import TokenOutput

from prmflow import InputError, ProcessReward
from support.agents import ARGUMENTS, ASKED, CALL, GIVES_UP, PROBLEM, RIGHT, STATED, barred, policy_tokenizer, with_tool
from support.tiny import tiny_config

TOOL = f'''
from verl.tools.function_tool import function_tool

@function_tool("calc")
def calc(sum: str) -> str:
    """Works out a sum.

    Args:
        sum: The sum.
    """
    return {STATED!r}
'''


@pytest.fixture(scope="module")
def with_calc(tmp_path_factory):
    (file := tmp_path_factory.mktemp("tools") / "calc.py").write_text(TOOL)
    rollout = "actor_rollout_ref.rollout"
    return [f"{rollout}.agent.default_agent_loop=tool_agent", f"{rollout}.multi_turn.function_tool_path={file}"]


@pytest.fixture
def configured(tmp_path):
    def make(flags, template=qwen3_chat_template, model_type="llama"):
        tokenizer = policy_tokenizer(template, [*barred(template), "<|other_end|>"])
        tokenizer.save_pretrained(tmp_path)
        tiny_config(model_type, architectures=["Scripted"]).save_pretrained(tmp_path)
        GenerationConfig(eos_token_id=tokenizer.encode("<|other_end|>")).save_pretrained(tmp_path)
        own = [f"actor_rollout_ref.model.path={tmp_path}", "actor_rollout_ref.rollout.name=vllm"]
        with initialize_config_module("verl.trainer.config", version_base=None):
            return compose("ppo_trainer", [*own, "data.max_prompt_length=2048", *flags]), tokenizer

    return make


@pytest.fixture
def rewarded(configured):
    def run(flags, *turns, gold="5", extra_info=None, **policy):
        """Rolls out one row, in which the policy says `turns`, and returns its reward and what verl logs of it."""
        (config, tokenizer), script = configured(flags, **policy), iter(turns)

        async def generate(**_):
            return TokenOutput(token_ids=tokenizer.encode(next(script)))

        async def roll_out():
            handle = SimpleNamespace(compute_score=SimpleNamespace(remote=RewardLoopWorker(config).compute_score))
            worker = AgentLoopWorker(config, SimpleNamespace(generate=generate), reward_loop_worker_handles=[handle])
            row = {"raw_prompt": ASKED, "data_source": "openai/gsm8k", "reward_model": {"ground_truth": gold}}
            columns = {name: np.empty(1, dtype=object) for name in [*row, "extra_info"]}
            for name, column in columns.items():
                column[0] = row.get(name, extra_info or {})
            return await worker.generate_sequences(DataProto(non_tensor_batch=columns))

        batch = asyncio.run(roll_out())
        logged = {name: batch.non_tensor_batch[name][0] for name in batch.meta_info["reward_extra_keys"]}
        return batch.batch["rm_scores"].sum().item(), logged

    return run


@pytest.fixture
def flags(flags_in_guide):
    return flags_in_guide("verl")


@pytest.mark.parametrize("end", ["<eos>", "<|im_end|>", "<|other_end|>"])
def test_the_guides_flags_give_prmflows_reward_after_any_end_token(rewarded, flags, expected, end):
    reward, logged = rewarded(flags, RIGHT + end, gold={"target": np.array(["five", "5"])})
    assert reward == expected(RIGHT)
    assert (logged["correct"], logged["floored"]) == (1, 0)


def test_verl_ignores_the_flags_without_their_prefix_as_the_guide_warns(rewarded, flags):
    unprefixed = [flag.replace("reward.", "", 1) for flag in flags if "custom_reward_function" in flag]
    assert "floored" not in rewarded(unprefixed, f"{RIGHT}<|im_end|>")[1]


def test_a_response_that_verl_cut_off_gets_zero(rewarded, flags):
    limit = f"data.max_response_length={len(RIGHT)}"
    reward, logged = rewarded([*flags, limit], f"{RIGHT} But wait.<|im_end|>")
    assert (reward, logged["floored"]) == (0, 1)


def test_what_the_template_writes_of_the_thinking_is_known(rewarded, flags, expected):
    without = [*flags, "+data.apply_chat_template_kwargs.enable_thinking=false"]
    assert rewarded(without, f"{RIGHT}<|im_end|>")[0] == expected(RIGHT)
    opens = qwen3_chat_template + "{{ '<think>' if add_generation_prompt }}"
    assert rewarded(flags, f"{RIGHT}<|im_end|>", template=opens)[0] == 0


@pytest.mark.parametrize("manager", [None, "naive", "dapo"])
def test_a_tools_result_is_neither_scored_nor_paid(rewarded, flags, with_calc, expected, manager):
    if manager:
        flags = [*(flag for flag in flags if "reward_manager" not in flag), f"reward.reward_manager.name={manager}"]
    for last, correct in ((RIGHT, 1), (GIVES_UP, 0)):
        turns = f"{CALL}<|im_end|>", f"{last}<|im_end|>"
        reward, logged = rewarded([*flags, *with_calc], *turns, extra_info={"question": PROBLEM})
        assert (reward, logged["correct"]) == (expected(with_tool(last)), correct)


def test_an_agent_with_channels(rewarded, flags, with_calc, expected):
    call = "<|channel|>analysis<|message|>Ask.<|end|><|start|>assistant<|channel|>commentary to=functions.calc "
    call += f"<|constrain|>json<|message|>{ARGUMENTS}<|call|>"
    flags = [*flags, *with_calc, "actor_rollout_ref.rollout.multi_turn.format=gpt-oss"]
    policy = {"template": gptoss_chat_template + "{# <|constrain|> #}", "model_type": "gpt_oss"}
    final, analysis = (f"<|channel|>{channel}<|message|>{RIGHT}<|return|>" for channel in ("final", "analysis"))
    calls, result, last = with_tool(RIGHT)
    messages = [calls | {"reasoning": "Ask."}, result | {"content": f'"{STATED}"'}, last]
    assert rewarded(flags, call, final, **policy)[0] == expected(messages)
    assert rewarded(flags, analysis, **policy)[0] == 0


def test_a_rollout_of_several_sequences_is_judged_by_its_last_after_the_turns_before(flags, configured, folder):
    config, tokenizer = configured(flags)
    history = [*ASKED, *with_tool(RIGHT)[:-1]]
    prompt = tokenizer.apply_chat_template(history, add_generation_prompt=True)["input_ids"]
    response = tokenizer.encode(f"{RIGHT}<|im_end|>")
    tensors = {"prompts": prompt, "responses": response, "attention_mask": [1] * len(prompt + response)}
    row = {"raw_prompt": ASKED, "data_source": "sums", "reward_model": {"ground_truth": "5"}, "__num_turns__": 4}
    data = DataProto.from_dict(
        {name: torch.tensor([ids] * 2) for name, ids in tensors.items()},
        {name: np.array([cell] * 2) for name, cell in row.items()},
    )

    async def score():
        return await RewardLoopWorker(config).compute_score(data)

    expected = ProcessReward(folder, answer_weight=0.5)([history], [RIGHT], answer=["5"])
    assert [asyncio.run(score())["reward_score"]] == pytest.approx(expected, abs=1e-5)


def test_the_manager_does_not_fall_back_on_verls_own_reward(rewarded, flags):
    with pytest.raises(InputError, match="custom_reward_function"):
        rewarded([flag for flag in flags if "reward_manager" in flag], RIGHT)
