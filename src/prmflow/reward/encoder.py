"""Steps to tokens, for training and scoring alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

from prmflow.reward.card import Card
from prmflow.reward.views import shown
from prmflow.steps import bare, without_thinking


@dataclass(frozen=True, slots=True)
class Encoded:
    tokens: tuple[int, ...]
    ends: dict[int, int]
    """For each step that this sequence scores, the token at which its score is read."""


class Layout(Protocol):
    def encode(self, question: str, steps: Sequence[str]) -> list[Encoded]:
        """The sequences that score a solution's steps. Most layouts need one."""


class Encoder:
    """Tokenises the question and each step apart, and notes where each ends.

    So no tag is searched for, no text can pass for one, and a step's tokens never depend on the step after it.
    """

    def __init__(self, tokenizer: Any, card: Card) -> None:
        self._tokenizer, self._card = tokenizer, card
        self._start = () if tokenizer.bos_token_id is None else (tokenizer.bos_token_id,)
        self._line = lru_cache(maxsize=4096)(self._encode_line)
        self._shown = lru_cache(maxsize=4096)(shown)

    def encode(self, question: str, steps: Sequence[str]) -> list[Encoded]:
        visible = dict(enumerate(steps))
        if self._card.thinking == "hidden":
            rests = enumerate(without_thinking(steps))
            visible = {index: rest for index, rest in rests if rest.strip() or rest == steps[index]}
        if self._card.view == "last_expression":
            return [self._sequence(question, {index: step}) for index, step in visible.items()]
        return [self._sequence(question, visible)] if visible else []

    def question(self, question: str) -> tuple[int, ...]:
        return (*self._start, *self._line(question))

    def up_to_last_step(self, question: str, steps: Sequence[str]) -> tuple[int, ...] | None:
        """The tokens at whose end the last step is scored. None if that step is hidden."""
        sequences, last = self.encode(question, steps), len(steps) - 1
        return sequences[-1].tokens if sequences and last in sequences[-1].ends else None

    def _sequence(self, question: str, steps: dict[int, str]) -> Encoded:
        tokens, ends, held_back = list(self.question(question)), {}, None
        for index, step in steps.items():
            if held_back is not None:
                tokens += self._line(held_back)
            scored, held_back = self._shown(step, self._card.view)
            tokens += self._line(scored)
            ends[index] = len(tokens) - 1
        return Encoded(tuple(tokens), ends)

    def _encode_line(self, text: str) -> list[int]:
        line = bare(text) if self._card.keeps_indentation else text.strip()
        return list(self._tokenizer.encode(line + "\n", add_special_tokens=False, split_special_tokens=True))
