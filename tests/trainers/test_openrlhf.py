"""OpenRLHF's own flags, prompts, executor and samples, with a scripted policy in place of vLLM."""

import asyncio
import runpy
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import trl.chat_template_utils as templates
from openrlhf.datasets.prompts_dataset import PromptDataset
from openrlhf.utils.agent import SingleTurnAgentExecutor

from support.agents import PROBLEM, RIGHT, barred, policy_tokenizer

NEED_A_GPU = ("vllm", "openrlhf.trainer.ray")
ACTORS = ("launcher", "ppo_actor", "ppo_critic", "vllm_engine")


class Parsed(Exception):
    """Holds the arguments with which training would have begun."""


@pytest.fixture
def rewarded(flags_in_guide, monkeypatch):
    for name in (*NEED_A_GPU, *(f"openrlhf.trainer.ray.{actor}" for actor in ACTORS)):
        monkeypatch.setitem(sys.modules, name, MagicMock(__spec__=ModuleSpec(name, None)))
    from openrlhf.trainer.ppo_utils.samples_generator import SamplesGenerator

    def stop(args):
        raise Parsed(args)

    monkeypatch.setattr("ray.is_initialized", lambda: True)
    monkeypatch.setattr("openrlhf.utils.get_strategy", stop)

    def run(template, response, gold="5"):
        """The sample that OpenRLHF would train on."""
        own = ["--data.input_key", "prompt", *["--data.apply_chat_template"] * bool(template)]
        monkeypatch.setattr(sys, "argv", ["train_ppo_ray", *own, *flags_in_guide("OpenRLHF")])
        with pytest.raises(Parsed) as parsed:
            runpy.run_module("openrlhf.cli.train_ppo_ray", run_name="__main__")
        [args], tokenizer = parsed.value.args, policy_tokenizer(template, barred(template or ""))
        strategy = SimpleNamespace(args=args, is_rank_0=lambda: False)
        _, prompt, label, _ = PromptDataset([{"prompt": PROBLEM, "answer": gold}], tokenizer, strategy)[0]

        async def generate(*_, **__):
            return SimpleNamespace(
                outputs=[SimpleNamespace(token_ids=tokenizer.encode(response), finish_reason="stop")]
            )

        executor, sampling = (
            SingleTurnAgentExecutor(args.reward.remote_url),
            SimpleNamespace(max_tokens=99, logprobs=None),
        )
        output = asyncio.run(
            executor.execute(prompt, label, sampling, 2048, tokenizer, SimpleNamespace(generate=generate))
        )
        return SamplesGenerator._process_response_into_experience(None, output)

    return run


@pytest.mark.parametrize(
    ("template", "end"),
    [(None, "<eos>"), (templates.qwen3_chat_template, "<|im_end|>"), (templates.gemma4_chat_template, "<turn|>")],
    ids=["plain", "qwen3", "gemma4"],
)
def test_the_guides_flags_give_prmflows_reward_and_none_if_cut_off(rewarded, expected, template, end):
    sample, cut = rewarded(template, RIGHT + end, gold=["five", "5"]), rewarded(template, RIGHT)
    assert (sample.rewards.item(), sample.info["correct"].item()) == (expected(RIGHT), 1)
    assert (cut.rewards.item(), cut.info["floored"].item()) == (0, 1)


def test_only_the_final_channel_is_paid(rewarded):
    for channel, correct in (("final", 1), ("analysis", 0)):
        sample = rewarded(templates.gptoss_chat_template, f"<|channel|>{channel}<|message|>{RIGHT}<|return|>")
        assert (sample.info["correct"].item(), sample.info["floored"].item()) == (correct, 1 - correct)
