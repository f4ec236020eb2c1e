"""A reward manager for verl. It reads a rollout's tokens, of which verl's own managers pass on only bare text."""

from contextlib import suppress
from typing import Any

import numpy as np
from transformers import GenerationConfig
from verl.experimental.reward_loop.reward_manager.naive import NaiveRewardManager
from verl.utils.fs import copy_to_local

from prmflow.core.errors import InputError
from prmflow.serving.process_reward import PolicyTokens
from prmflow.verl import ROLLOUT, VerlRollout


class RewardManager(NaiveRewardManager):  # type: ignore[misc]
    def __init__(self, config: Any, tokenizer: Any, compute_score: Any, **others: Any) -> None:
        if not config.reward.custom_reward_function.path:
            raise InputError("verl would train on its own reward. Set reward.custom_reward_function.path.")
        super().__init__(config, tokenizer, compute_score, **others)
        policy, declared = config.actor_rollout_ref.model, []
        if policy.get("custom_chat_template"):
            tokenizer.chat_template = policy.custom_chat_template
        with suppress(OSError):  # Not every model has the file.
            declared.append(GenerationConfig.from_pretrained(copy_to_local(policy.path)).eos_token_id)
        self._tokens = PolicyTokens(tokenizer, declared)

    async def run_single(self, data: Any) -> Any:
        sequences, data = len(data), data[-1:]
        if sequences > 1:  # As in verl, the last is judged. Its prompt holds the earlier turns.
            for name in ("raw_prompt", "__num_turns__"):
                data.non_tensor_batch.pop(name, None)
        batch, fields = data[0].batch, data[0].non_tensor_batch
        is_token, start = batch["attention_mask"].bool(), len(batch["prompts"])
        prompt, response = batch["prompts"][is_token[:start]].tolist(), batch["responses"][is_token[start:]].tolist()
        has_ended = bool(response) and response[-1] in self._tokens.ends
        pieces = self._tokens.pieces(response) if has_ended else None
        rollout = VerlRollout(fields.get("raw_prompt"), self.tokenizer.decode(prompt), pieces)
        # A copy, since the rollouts of one row may share its extra_info.
        data.non_tensor_batch["extra_info"] = np.array([{**(fields.get("extra_info") or {}), ROLLOUT: rollout}])
        return await super().run_single(data)
