"""Tokenising a solution's steps, in the same way for training and scoring, with one rule for what is too long.

A model reads as many whole steps as fit its context, up to `MAX_STEPS`. Every backend scores those, and says nothing of
the rest. Little more of a solution than that is ever tokenised.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, Protocol, TypeVar

from prmflow.core.errors import InputError
from prmflow.core.splitter import split_sentences
from prmflow.core.steps import (
    CALCULATOR_NOTE,
    EXPRESSION,
    MAX_STEPS,
    THOUGHT,
    context_in,
    is_thinking,
    own_text,
    strip_blank_lines,
    thinking_length,
    without_mark,
    without_thinking,
)
from prmflow.model.scores import ScoringConfig

OPERAND = r"[($]*+-?(?:\d++(?:,\d{3})*+(?:\.\d+)?+[a-z]?\b|\b[b-z]\b)[%)]*+"
UNIT = r"(?: [a-z]{2,}+){0,2}"
OPERATOR = r" ?(?:[-+*/^=<>\N{MULTIPLICATION SIGN}\N{DIVISION SIGN}]|x(?= ))=? ?"
ARITHMETIC = rf"(?<![\w.,($]){OPERAND}(?:{UNIT}{OPERATOR}{OPERAND})+"
MATH = re.compile(
    "|".join(
        [
            r"\$\$[^$]+\$\$",
            r"\\\[.{1,2000}?\\\]",
            r"\\\(.{1,2000}?\\\)",
            # A dollar sign opens a formula only if another closes it: "$5 and $6" are prices.
            r"\$(?!\s)[^$\n]+(?<![\s(=])\$(?!\d)",
            r"\\boxed\{[^\n]*\}",
            r"(?:(?i:the answer is)|####)[^\n]*",
            f"(?P<arithmetic>{ARITHMETIC})",
        ]
    ),
    re.DOTALL,
)
TWO_ROLES = re.compile(rf"\s*{THOUGHT}(?P<thought>[^\n]*)(?:\n{EXPRESSION}(?P<expression>.*))?\s*", re.DOTALL)

T = TypeVar("T")
MAX_CACHED_CHARACTERS = 2**14
"""The longest text to cache, in characters. A server would otherwise keep thousands of texts of any size."""

PIECE_CHARACTERS = 4096
MARGIN = 2
"""Tokenising in pieces overcounts a little, but never by this factor."""
MAX_CHARACTERS_PER_TOKEN = 8
"""More than nearly any text has."""


@dataclass(frozen=True, slots=True)
class Encoded:
    """A sequence, and the parts of it that are scored. A part is a step, or one of its sentences or tokens."""

    tokens: tuple[int, ...]
    ends: dict[int, int]
    """For each part, by its number: the token at which its score is read."""
    pooled: Mapping[int, tuple[range, ...]] = field(default_factory=dict)
    """For parts that are pooled over several tokens: the spans whose mean logits are averaged."""
    steps: Mapping[int, int] = field(default_factory=dict)
    """Each part's step, where that is not its own number."""
    starts: frozenset[int] = frozenset()
    """Where parts are tokens: those that begin a step or a sentence."""

    def spans(self, part: int) -> tuple[range, ...]:
        return self.pooled.get(part) or (range(self.ends[part], self.ends[part] + 1),)

    def step_of(self, part: int) -> int:
        return self.steps.get(part, part)

    def only(self, part: int) -> "Encoded":
        """The sequence truncated after `part`, scoring only that."""
        end = self.ends[part]
        return Encoded(self.tokens[: end + 1], {part: end}, {part: self.spans(part)}, {part: self.step_of(part)})

    def by_token(self) -> "Encoded":
        """The same sequence, with each token of a part as a part of its own."""
        steps = {token: self.step_of(part) for part in self.ends for token in self.spans(part)[0]}
        starts = frozenset(self.spans(part)[0].start for part in self.ends)
        return Encoded(self.tokens, {token: token for token in steps}, steps=steps, starts=starts)


class Layout(Protocol):
    """How a model reads a solution."""

    tokenizer: Any
    scoring: ScoringConfig

    def encode(self, question: str, steps: Sequence[str]) -> list[Encoded]:
        """The sequences that score a solution's steps. Most layouts need one."""

    def length(self, question: str, steps: Sequence[str]) -> int:
        """The tokens of the longest of those sequences."""

    def texts(self, question: str, steps: Sequence[str]) -> list[str]:
        """Texts that each appear whole in one of those sequences, for a cheap lower bound on its length."""

    def ids(self, text: str) -> list[int]:
        """Tokenises part of one of those texts. Nothing in it is taken for a special token."""
        return list(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))


class Encoder(Layout):
    """prmflow's own layout: tokenises the question and each step separately, and records where each step ends.

    So no step tag is needed, no text can be mistaken for one, and a step's tokens never depend on the next step.
    """

    def __init__(self, tokenizer: Any, scoring: ScoringConfig) -> None:
        self.tokenizer, self.scoring = tokenizer, scoring
        texts = astuple(scoring.prompt) if scoring.prompt else ("", "", "")
        self._start, self._before_steps, self._asking = (
            tuple(tokenizer.encode(text, add_special_tokens=False)) for text in texts
        )
        if tokenizer.bos_token_id not in (None, *self._start[:1]):
            self._start = (tokenizer.bos_token_id, *self._start)
        self._line = _cached(lambda text: self.ids(self._trimmed(without_mark(text)) + "\n"))
        self._shown = _cached(self._lines_of)

    def encode(self, question: str, steps: Sequence[str]) -> list[Encoded]:
        sequences = self._sequences(question, steps)
        if self.scoring.readout == "tokens":
            return [sequence.by_token() for sequence in sequences]
        if self.scoring.readout not in ("question", "both"):
            return sequences
        return [self._alone(sequence, part) for sequence in sequences for part in sequence.ends]

    def length(self, question: str, steps: Sequence[str]) -> int:
        """Without a sequence for each step, which together grow with the square of a long solution."""
        alone = (self._alone(each, max(each.ends)) for each in self._sequences(question, steps))
        return max((len(each.tokens) for each in alone), default=0)

    def texts(self, question: str, steps: Sequence[str]) -> list[str]:
        visible = self._visible(steps)
        # Not by sentence: that changes only white space, and takes long on a text that is about to be refused.
        tidied = (" ".join(step.split()) if self.scoring.by_sentence else step for step in visible.values())
        lines = [line for step in tidied for line in _in_view(step, self.scoring.view)]
        # The last step's held-back line never enters the sequence.
        texts = [self._trimmed(line) for line in (question, *lines[:-1]) if line is not None] if lines else []
        texts += filter(None, map(context_in, steps[: max(visible, default=-1) + 1]))
        return texts if self.scoring.view == "last_expression" else ["\n".join(texts)]

    def question(self, question: str) -> tuple[int, ...]:
        return (*self._start, *self._line(question), *self._before_steps)

    def last_step(self, question: str, steps: Sequence[str]) -> list[Encoded]:
        """A sequence for each part of the last step, which scores that part alone. Empty if the step is hidden."""
        return [
            self._alone(sequence, part)
            for sequence in self._sequences(question, steps)[-1:]
            for part in sequence.ends
            if sequence.step_of(part) == len(steps) - 1
        ]

    def up_to_last_step(self, question: str, steps: Sequence[str]) -> tuple[int, ...] | None:
        encoded = self.last_step(question, steps)
        return encoded[-1].tokens if encoded else None

    def _visible(self, steps: Sequence[str]) -> dict[int, str]:
        """The text that is scored, by the step's index."""
        texts = [own_text(step) for step in steps]
        if self.scoring.thinking != "hidden":
            return dict(enumerate(texts))
        # Each of the assistant's turns has its own thinking.
        turns = pairwise([0, *(index for index, step in enumerate(steps) if context_in(step)), len(steps)])
        rests = enumerate(rest for start, end in turns for rest in without_thinking(texts[start:end]))
        return {index: rest for index, rest in rests if rest.strip() or rest == texts[index]}

    def _sequences(self, question: str, steps: Sequence[str]) -> list[Encoded]:
        visible = self._visible(steps)
        if self.scoring.view == "last_expression":
            return [self._sequence(question, steps, [index], visible) for index in visible]
        return [self._sequence(question, steps, range(max(visible) + 1), visible)] if visible else []

    def _sequence(self, question: str, steps: Sequence[str], read: Iterable[int], visible: dict[int, str]) -> Encoded:
        tokens, spans, owners, held_back = list(self.question(question)), dict[int, range](), {}, None
        for index in read:
            if held_back is not None:
                tokens += self._line(held_back)
            if context := context_in(steps[index]):
                tokens += self._line(context)
            if index not in visible:
                held_back = None
                continue
            lines, held_back = self._shown(visible[index])
            for line in lines:
                start, part = len(tokens), len(spans) if self.scoring.by_sentence else index
                tokens += self._line(line)
                # Some tokenisers drop a blank step.
                spans[part], owners[part] = range(min(start, len(tokens) - 1), len(tokens)), index
        pooled = {} if self.scoring.readout in (None, "last") else {part: (span,) for part, span in spans.items()}
        return Encoded(tuple(tokens), {part: span[-1] for part, span in spans.items()}, pooled, owners)

    def _lines_of(self, step: str) -> tuple[list[str], str | None]:
        """`_in_view`, with the scored line cut into sentences for a model that reads them."""
        scored, held_back = _in_view(step, self.scoring.view)
        sentences = split_sentences(scored) if self.scoring.by_sentence else []
        return [" ".join(each.split()) for each in sentences] or [scored], held_back

    def _alone(self, sequence: Encoded, part: int) -> Encoded:
        """The sequence for one part, then the prompt's question if the readout uses it. Packing merges them."""
        own = sequence.only(part)
        if self.scoring.readout not in ("question", "both"):
            return own
        asked = range(len(own.tokens), len(own.tokens) + len(self._asking))
        spans = (*own.spans(part), asked) if self.scoring.readout == "both" else (asked,)
        return Encoded(own.tokens + self._asking, {part: asked[-1]}, {part: spans}, own.steps)

    def _trimmed(self, text: str) -> str:
        return strip_blank_lines(text) if self.scoring.keeps_indentation else text.strip()


def _cached(work: Callable[[str], T]) -> Callable[[str], T]:
    cached = lru_cache(maxsize=4096)(work)
    return lambda text: cached(text) if len(text) <= MAX_CACHED_CHARACTERS else work(text)


def _in_view(step: str, view: str) -> tuple[str, str | None]:
    """The line that is scored, and one that the model sees only afterwards. The views are Ma et al.'s (2024)."""
    if view == "full":
        return step, None
    thought, expression = thought_and_expression(step)
    return (thought, expression) if view == "next_thought" else (expression, None)


def thought_and_expression(step: str) -> tuple[str, str]:
    """A step that was sampled in two parts has them marked. From any other, the math is extracted."""
    if marked := TWO_ROLES.fullmatch(step):
        return marked["thought"].strip(), (marked["expression"] or "").strip()
    step = CALCULATOR_NOTE.sub("", step)
    expressions = [
        re.sub(r" [a-z]{2,}", "", match[0]) if match["arithmetic"] else match[0] for match in MATH.finditer(step)
    ]
    return " ".join(MATH.sub("...", step).split()), "; ".join(expressions)


def fitting_steps(layout: Layout, question: str, steps: Sequence[str], limit: int) -> int:
    """How many of the steps fit. A log may be hundreds of times the limit, so ever longer beginnings are tried."""

    def is_too_long(count: int) -> bool:
        is_far_over = any(_is_far_over(layout, text, limit) for text in layout.texts(question, steps[:count]))
        return is_far_over or layout.length(question, steps[:count]) > limit

    steps = steps[:MAX_STEPS]
    ends, characters, fitting = list(accumulate(map(len, steps))), MAX_CHARACTERS_PER_TOKEN * limit, 0
    # Where a chat template wrote the `<think>`, only its end shows that the steps before it may be hidden.
    thinking = next((n for n, step in enumerate(steps, 1) if thinking_length(step) and not is_thinking(step)), 0)
    while fitting < len(steps):
        count = max(bisect_right(ends, characters), fitting + 1, thinking)
        if is_too_long(count):
            return fitting + bisect_left(range(fitting + 1, count), True, key=is_too_long)
        fitting, characters = count, 2 * characters
    return fitting


def _is_far_over(layout: Layout, text: str, limit: int) -> bool:
    if len(text) <= MAX_CHARACTERS_PER_TOKEN * limit:  # Cheap enough to count exactly.
        return False
    pieces = (text[start : start + PIECE_CHARACTERS] for start in range(0, len(text), PIECE_CHARACTERS))
    return any(tokens > MARGIN * limit for tokens in accumulate(len(layout.ids(piece)) for piece in pieces))


def fits(layout: Layout, question: str, steps: Sequence[str], limit: int) -> bool:
    """May run beside the scoring thread, since both call the tokenizer with the same settings."""
    return fitting_steps(layout, question, steps, limit) == len(steps)


def require_fit(layout: Layout, question: str, steps: Sequence[str], limit: int) -> None:
    if not fits(layout, question, steps, limit):
        raise too_long(limit)


def too_long(limit: int | None) -> InputError:
    return InputError(
        f"The solution has too many tokens with its problem, or too many steps: the model reads {limit or 'fewer'} "
        f"tokens, in up to {MAX_STEPS} steps. Shorten it, or give it as one text, which is scored as far as it fits."
    )
