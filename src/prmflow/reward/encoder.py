"""Tokenising a solution's steps, in the same way for training and scoring."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Any, Protocol, TypeVar

from prmflow.core.context import context_in, own_text, without_mark
from prmflow.core.steps import strip_blank_lines, without_thinking
from prmflow.reward.scores import ScoringConfig
from prmflow.reward.views import shown

T = TypeVar("T")
MAX_CACHED_CHARACTERS = 2**14
"""The longest text to cache, in characters. A server would otherwise keep thousands of texts of any size."""


@dataclass(frozen=True, slots=True)
class Encoded:
    tokens: tuple[int, ...]
    ends: dict[int, int]
    """For each step that this sequence scores, the token at which its score is read."""
    pooled: Mapping[int, tuple[range, ...]] = field(default_factory=dict)
    """For steps that are pooled over several tokens: the spans whose mean logits are averaged."""

    def spans(self, step: int) -> tuple[range, ...]:
        return self.pooled.get(step) or (range(self.ends[step], self.ends[step] + 1),)

    def only(self, step: int) -> "Encoded":
        """The sequence truncated after `step`, scoring only that step."""
        return Encoded(self.tokens[: self.ends[step] + 1], {step: self.ends[step]}, {step: self.spans(step)})


class Layout(Protocol):
    def encode(self, question: str, steps: Sequence[str]) -> list[Encoded]:
        """The sequences that score a solution's steps. Most layouts need one."""

    def length(self, question: str, steps: Sequence[str]) -> int:
        """The tokens of the longest of those sequences."""

    def texts(self, question: str, steps: Sequence[str]) -> list[str]:
        """Texts that each appear whole in one of those sequences, for a cheap lower bound on its length."""

    def ids(self, text: str) -> list[int]:
        """Tokenises part of one of those texts."""


class Encoder:
    """prmflow's own layout: tokenises the question and each step separately, and records where each step ends.

    So no step tag is needed, no text can be mistaken for one, and a step's tokens never depend on the next step.
    """

    def __init__(self, tokenizer: Any, scoring: ScoringConfig) -> None:
        self._tokenizer, self._scoring = tokenizer, scoring
        texts = astuple(scoring.prompt) if scoring.prompt else ("", "", "")
        self._start, self._before_steps, self._asking = (
            tuple(tokenizer.encode(text, add_special_tokens=False)) for text in texts
        )
        if tokenizer.bos_token_id not in (None, *self._start[:1]):
            self._start = (tokenizer.bos_token_id, *self._start)
        self._line = _cached(lambda text: self.ids(self._trimmed(without_mark(text)) + "\n"))
        self._shown = _cached(lambda step: shown(step, scoring.view))

    def encode(self, question: str, steps: Sequence[str]) -> list[Encoded]:
        sequences = self._sequences(question, steps)
        if self._scoring.readout not in ("question", "both"):
            return sequences
        return [self._alone(sequence, step) for sequence in sequences for step in sequence.ends]

    def length(self, question: str, steps: Sequence[str]) -> int:
        """Without a sequence for each step, which together grow with the square of a long solution."""
        alone = (self._alone(each, max(each.ends)) for each in self._sequences(question, steps))
        return max((len(each.tokens) for each in alone), default=0)

    def texts(self, question: str, steps: Sequence[str]) -> list[str]:
        visible = self._visible(steps)
        lines = [line for step in visible.values() for line in self._shown(step)]
        # The last step's held-back line never enters the sequence.
        texts = [self._trimmed(line) for line in (question, *lines[:-1]) if line is not None] if lines else []
        texts += filter(None, map(context_in, steps[: max(visible, default=-1) + 1]))
        return texts if self._scoring.view == "last_expression" else ["\n".join(texts)]

    def ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))

    def question(self, question: str) -> tuple[int, ...]:
        return (*self._start, *self._line(question), *self._before_steps)

    def last_step(self, question: str, steps: Sequence[str]) -> Encoded | None:
        """The sequence that scores the last step alone. None if that step is hidden."""
        sequences, last = self._sequences(question, steps), len(steps) - 1
        return self._alone(sequences[-1], last) if sequences and last in sequences[-1].ends else None

    def up_to_last_step(self, question: str, steps: Sequence[str]) -> tuple[int, ...] | None:
        encoded = self.last_step(question, steps)
        return encoded.tokens if encoded else None

    def _visible(self, steps: Sequence[str]) -> dict[int, str]:
        """The text that is scored, by the step's index."""
        texts = [own_text(step) for step in steps]
        if self._scoring.thinking != "hidden":
            return dict(enumerate(texts))
        # Each of the assistant's turns has its own thinking.
        turns = pairwise([0, *(index for index, step in enumerate(steps) if context_in(step)), len(steps)])
        rests = enumerate(rest for start, end in turns for rest in without_thinking(texts[start:end]))
        return {index: rest for index, rest in rests if rest.strip() or rest == texts[index]}

    def _sequences(self, question: str, steps: Sequence[str]) -> list[Encoded]:
        visible = self._visible(steps)
        if self._scoring.view == "last_expression":
            return [self._sequence(question, steps, [index], visible) for index in visible]
        return [self._sequence(question, steps, range(max(visible) + 1), visible)] if visible else []

    def _sequence(self, question: str, steps: Sequence[str], read: Iterable[int], visible: dict[int, str]) -> Encoded:
        tokens, spans, held_back = list(self.question(question)), {}, None
        for index in read:
            if held_back is not None:
                tokens += self._line(held_back)
            if context := context_in(steps[index]):
                tokens += self._line(context)
            if index not in visible:
                held_back = None
                continue
            scored, held_back = self._shown(visible[index])
            start = len(tokens)
            tokens += self._line(scored)
            spans[index] = range(min(start, len(tokens) - 1), len(tokens))  # Some tokenisers drop a blank step.
        pooled = {} if self._scoring.readout in (None, "last") else {index: (span,) for index, span in spans.items()}
        return Encoded(tuple(tokens), {index: span[-1] for index, span in spans.items()}, pooled)

    def _alone(self, sequence: Encoded, step: int) -> Encoded:
        """The sequence for one step, then the prompt's question if the readout uses it. Packing merges them."""
        own = sequence.only(step)
        if self._scoring.readout not in ("question", "both"):
            return own
        asked = range(len(own.tokens), len(own.tokens) + len(self._asking))
        spans = (*own.spans(step), asked) if self._scoring.readout == "both" else (asked,)
        return Encoded(own.tokens + self._asking, {step: asked[-1]}, {step: spans})

    def _trimmed(self, text: str) -> str:
        return strip_blank_lines(text) if self._scoring.keeps_indentation else text.strip()


def _cached(work: Callable[[str], T]) -> Callable[[str], T]:
    cached = lru_cache(maxsize=4096)(work)
    return lambda text: cached(text) if len(text) <= MAX_CACHED_CHARACTERS else work(text)
