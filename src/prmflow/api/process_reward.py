"""`ProcessReward`, a reward function for TRL's trainers."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from prmflow.api.model import Messages, RewardModel
from prmflow.core.errors import InputError
from prmflow.core.progress import note
from prmflow.core.steps import MAX_STEPS
from prmflow.data.chat.solutions import read_reply
from prmflow.data.rows import UnusableRowError
from prmflow.reward.protocol import Solution
from prmflow.reward.shaping import Reward, RewardRule

Text = str | Messages


class ProcessReward:
    """Gives each completion a reward from 0 to 1. An empty, overlong or unfinished one gets 0."""

    def __init__(
        self,
        model: str | Path | RewardModel,
        *,
        aggregation: str = "min",
        answer_weight: float = 0.0,
        answer_column: str = "answer",
        eos_token_ids: Collection[int] | None = None,
    ) -> None:
        """`model` is a loaded model, or any name that `RewardModel.load` takes.

        `answer_weight` is the share of the reward that is paid for matching the gold answer in `answer_column`.
        A completion is unfinished unless its last token is in `eos_token_ids`. The default is the TRL trainer's own.
        """
        self.__name__ = "process_reward"  # TRL logs the reward under it.
        self.rule, self._answer_column = RewardRule(aggregation, answer_weight), answer_column
        self._eos_token_ids, self._has_warned = eos_token_ids, False
        self.model = model if isinstance(model, RewardModel) else RewardModel.load(model)

    def __call__(
        self,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        completion_ids: Sequence[Sequence[int]] | None = None,
        log_metric: Callable[[str, float], None] | None = None,
        **columns: Any,
    ) -> list[float]:
        if self.rule.answer_weight and self._answer_column not in columns:
            raise InputError(f"The data has no column {self._answer_column!r}. Name the gold answers in answer_column.")
        if completion_ids is not None and (ends := self._eos_token_ids or _end_tokens_of_trainer(log_metric)):
            pairs = zip(completions, completion_ids, strict=True)
            completions = [completion if len(ids) and ids[-1] in ends else "" for completion, ids in pairs]
        rewards = self.rewards(prompts, completions, columns.get(self._answer_column))
        if log_metric and rewards:
            for name in self.rule.parts:
                log_metric(f"{self.__name__}/{name}", fmean(getattr(each, name) for each in rewards))
        if len(rewards) > 1 and all(each.floored for each in rewards) and not self._has_warned:
            self._has_warned = True
            note(
                "warning: every completion of a batch got the lowest reward, as empty, overlong or unfinished. If "
                "that goes on, nothing is learnt. Check max_completion_length, and the reward model's context."
            )
        return [each.value for each in rewards]

    def rewards(
        self, prompts: Sequence[Text], completions: Sequence[Text], golds: Sequence[object] | None = None
    ) -> list[Reward]:
        """Each reward with its parts."""
        read = [self._read(*pair) for pair in zip(prompts, completions, strict=True)]
        probabilities = self.model.probabilities([solution for solution, _ in read])
        return [
            self.rule.reward(steps[first:], self.model.scoring.step_scores(own.after(first)), own.finished, gold)
            for ((_, steps), first), own, gold in zip(read, probabilities, golds or [None] * len(read), strict=True)
        ]

    def _read(self, prompt: Text, completion: Text) -> tuple[Solution, int]:
        """The whole chat, and the first step that is the completion's. What cannot be read has no steps."""
        try:
            chat, first = read_reply(prompt, completion, self.model.scoring.split)
        except UnusableRowError:
            return ("", ()), 0
        return ((chat.question, chat.steps), first) if len(chat.steps) <= MAX_STEPS else (("", ()), 0)


def _end_tokens_of_trainer(log_metric: object) -> set[int]:
    """TRL does not say which completions it cut off. It passes a method of its trainer, which has the tokenizer."""
    processor = getattr(getattr(log_metric, "__self__", None), "processing_class", None)
    if (tokenizer := getattr(processor, "tokenizer", processor)) is None:
        return set()
    return {tokenizer.eos_token_id, tokenizer.pad_token_id}
