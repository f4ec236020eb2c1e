"""`ProcessReward`, a reward function for TRL's trainers, and reading a policy's tokens back into what it wrote."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from jinja2 import TemplateError

from prmflow.core.errors import InputError
from prmflow.core.progress import note
from prmflow.core.steps import MAX_STEPS
from prmflow.data.chat.solutions import read_reply
from prmflow.data.chat.transcripts import MARK, read_rollout
from prmflow.data.rows import UnusableRowError
from prmflow.serving.reward_model import UNREADABLE, Messages, Reading, RewardModel
from prmflow.serving.shaping import Reward, RewardRule

REPLY = "Nobody at all"
PROBE = [{"role": "user", "content": "Who is there?"}, {"role": "assistant", "content": REPLY}]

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
        if completion_ids is not None:
            trainer = _Trainer(getattr(log_metric, "__self__", None), self._eos_token_ids)
            read = [trainer.read(*each) for each in zip(prompts, completions, completion_ids, strict=True)]
            prompts, completions = [prompt for prompt, _ in read], [completion for _, completion in read]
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
        probabilities = self.model.probabilities([each.solution for each in read])
        scoring = self.model.scoring
        return [
            self.rule.reward(each.steps, scoring.step_scores(own.after(each.first)), own.finished, gold, scoring.domain)
            for each, own, gold in zip(read, probabilities, golds or [None] * len(read), strict=True)
        ]

    def _read(self, prompt: Text, completion: Text) -> Reading:
        if (text := _only_text(completion)) is not None:
            prompt, completion, _ = read_rollout(prompt, [text], has_turns=False)
        with suppress(UnusableRowError):
            chat, first = read_reply(prompt, completion, self.model.scoring.split)
            if len(chat.steps) <= MAX_STEPS and not chat.ends_with_result:
                return Reading(chat, first)
        return UNREADABLE


def _only_text(completion: object) -> str | None:
    match completion:
        case str(text):
            return text
        case [{"role": "assistant", "content": str(text), **others}] if not any(others.values()):
            return text
    return None


class _Trainer:
    """TRL does not say which completions it cut off. It passes a method of its trainer, which has the tokenizer."""

    def __init__(self, trainer: Any, ends: Collection[int] | None) -> None:
        self._trainer = trainer
        self._processor: Any = getattr(trainer, "processing_class", None)
        self._tokenizer = getattr(self._processor, "tokenizer", self._processor)
        self._tokens = None if self._tokenizer is None else PolicyTokens(self._tokenizer, self._declared_ends())
        self._ends = ends or (self._tokens.ends if self._tokens else ())

    def read(self, prompt: Any, completion: Any, ids: Sequence[int]) -> tuple[Text, Text]:
        """Gives a completion back the marks that TRL took out, and the thinking that its template had opened."""
        ids = [int(each) for each in ids]
        if self._ends and not (ids and ids[-1] in self._ends):
            return prompt, []
        if not self._tokens or not self._is_only_decoded(completion, ids):
            return prompt, completion
        has_turns = bool(getattr(self._trainer, "rollout_func", None))  # TRL's own tools come as messages.
        exchange = read_rollout(self._rendered(prompt), self._tokens.pieces(ids), has_turns=has_turns)
        return exchange.prompt if isinstance(prompt, str) else prompt, exchange.reply

    def _is_only_decoded(self, completion: Any, ids: list[int]) -> bool:
        """Not if TRL has parsed it into thinking and calls, or the user has changed it."""
        decode = getattr(self._tokenizer, "decode", None)
        return decode is not None and _only_text(completion) == decode(ids, skip_special_tokens=True)

    def _rendered(self, prompt: Any) -> Any:
        template = getattr(self._trainer, "chat_template", None)
        if isinstance(prompt, str) or not (template or self._processor.chat_template):
            return prompt
        options = {"chat_template": template, **(getattr(self._trainer, "chat_template_kwargs", None) or {})}
        return self._processor.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True, **options)

    def _declared_ends(self) -> Iterator[Any]:
        yield getattr(self._trainer, "eos_token_ids", None)
        for owner in (self._trainer, getattr(self._trainer, "model", None)):
            yield getattr(getattr(owner, "generation_config", None), "eos_token_id", None)
        given = getattr(getattr(self._trainer, "args", None), "generation_kwargs", None) or {}
        yield given.get("stop_token_ids")


class PolicyTokens:
    def __init__(self, tokenizer: Any, declared: Iterable[int | Iterable[int] | None]) -> None:
        """`declared` are the end tokens of the model and of its trainer."""
        self._tokenizer = tokenizer
        added = getattr(tokenizer, "added_tokens_decoder", {}).items()
        # Some tokenizers keep their headers when they decode, and so do not call them special.
        self._marks = {token: own.content for token, own in added if own.special or MARK.fullmatch(own.content)}
        groups = [tokenizer.eos_token_id, tokenizer.pad_token_id, self._end_of_turn(), *declared]
        self.ends = {token for own in groups for token in ([own] if isinstance(own, int) else own or ())}

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Texts and marks by turns. A mark that the policy spelt out with other tokens stays text."""
        pieces = [""]
        for is_mark, own in groupby(ids, key=self._marks.__contains__):
            if is_mark:
                pieces += [piece for token in own for piece in (self._marks[token], "")]
            else:
                pieces[-1] = self._tokenizer.decode(list(own))
        return pieces

    def _end_of_turn(self) -> list[int]:
        if getattr(self._tokenizer, "chat_template", None):
            with suppress(TemplateError, TypeError):  # Some want a system prompt, or content in parts.
                _, found, after = self._tokenizer.apply_chat_template(PROBE, tokenize=False).partition(REPLY)
                ids = self._tokenizer.encode(after, add_special_tokens=False) if found else []
                return [token for token in ids if token in self._marks][:1]
        return []
