"""GRPO in TRL with credit for each turn of an agent: `python grpo_by_turn.py REWARD_MODEL POLICY PROMPTS.jsonl`.

GRPO gives all of a rollout's tokens one advantage. Here the tokens of its weaker turns get less than that, and those of
its stronger turns more. Their mean stays the same, so padding with easy turns earns nothing. Each prompt is a chat.
"""

import sys
from itertools import groupby
from typing import Any

import torch
from datasets import load_dataset
from trl import GRPOConfig, GRPOTrainer

from prmflow import InputError, ProcessReward


class TurnGRPOTrainer(GRPOTrainer):
    """It needs `tools`, and its first reward function must be a `ProcessReward`."""

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> Any:
        self.rollouts = list(zip(prompts, completions, strict=True))  # TRL's batch keeps only their tokens.
        return super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        is_own = (batch["completion_mask"] * batch["tool_mask"]).bool()
        credit = torch.zeros_like(is_own, dtype=torch.float32)
        for row, (prompt, completion) in enumerate(self.rollouts):
            # The results of tools divide the policy's tokens into its turns.
            lengths = [len(list(tokens)) for own, tokens in groupby(is_own[row].tolist()) if own]
            if lengths and len(scores := self.turn_scores(prompt, completion)) == len(lengths):
                rewards = torch.tensor(scores).repeat_interleave(torch.tensor(lengths)).to(credit)
                credit[row, is_own[row]] = rewards - rewards.mean()
        return batch | {"advantages": batch["advantages"][:, None] + credit}

    def turn_scores(self, prompt: list[Any], completion: list[Any]) -> list[float]:
        """One for each message of the assistant. A turn that is empty, or was not read, gets 0."""
        try:
            turns = self.reward_funcs[0].model.score_messages([*prompt, *completion]).turns
        except InputError:  # It has the lowest reward already.
            return []
        scores, own = {turn["message"]: turn["score"] for turn in turns}, enumerate(completion, start=len(prompt))
        return [scores.get(index) or 0.0 for index, message in own if message["role"] == "assistant"]


def multiply(a: float, b: float) -> float:
    """Multiplies two numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return a * b


if __name__ == "__main__":
    reward_model, policy, prompts = sys.argv[1:]
    TurnGRPOTrainer(
        model=policy,
        reward_funcs=ProcessReward(reward_model),
        tools=[multiply],
        args=GRPOConfig("grpo-by-turn", bf16=torch.cuda.is_available()),
        train_dataset=load_dataset("json", data_files=prompts, split="train"),
    ).train()
