"""GRPO in TRL with credit by step: `python grpo_by_step.py REWARD_MODEL POLICY PROMPTS.jsonl`.

GRPO gives all of a completion's tokens one advantage. Here the tokens of its weaker steps get less than that, and
those of its stronger steps more. Their mean stays the same, so padding with easy steps earns nothing.
"""

import sys
from typing import Any

import torch
from datasets import load_dataset
from trl import GRPOConfig, GRPOTrainer

from prmflow import InputError, ProcessReward, token_rewards


class StepGRPOTrainer(GRPOTrainer):
    """Its first reward function must be a `ProcessReward`."""

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        credit = torch.zeros_like(batch["completion_ids"], dtype=torch.float32)
        for row, example in enumerate(inputs):
            ids = batch["completion_ids"][row][batch["completion_mask"][row].bool()].tolist()
            if rewards := self.rewards_by_token(example["prompt"], ids):
                credit[row, : len(ids)] = torch.tensor(rewards) - sum(rewards) / len(rewards)
        return batch | {"advantages": batch["advantages"][:, None] + credit}

    def rewards_by_token(self, prompt: Any, ids: list[int]) -> list[float]:
        text = self.processing_class.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        try:
            return token_rewards(self.reward_funcs[0].model.score(prompt, text), ids, self.processing_class)
        except InputError:  # It is empty or too long, and has the lowest reward already.
            return []


if __name__ == "__main__":
    reward_model, policy, prompts = sys.argv[1:]
    StepGRPOTrainer(
        model=policy,
        reward_funcs=ProcessReward(reward_model),
        args=GRPOConfig("grpo-by-step", bf16=torch.cuda.is_available()),
        train_dataset=load_dataset("json", data_files=prompts, split="train"),
    ).train()
