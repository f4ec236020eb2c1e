"""A transformers model with its input layout: solutions in, step probabilities out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from prmflow.core.errors import InputError
from prmflow.core.steps import MAX_STEPS
from prmflow.model.encoder import Encoded, Layout, fitting_steps
from prmflow.model.packing import logits_at, span_means
from prmflow.model.preambles import Preambles
from prmflow.model.scores import ScoringConfig, Solution, StepProbabilities

ARITHMETIC_SIGNS = "0123456789+-*/x"
BATCH_TOKENS = 2048


class NotANumberError(InputError):
    """The model gave NaN. It compares false with any threshold, so the step would otherwise pass as correct."""


@dataclass(frozen=True)
class Network:
    module: Any
    """Its logits have one column (positive), two (negative, positive) or three (negative, neutral, positive).

    After those come any logits of next tokens, and then `finished` or a spare.
    """
    layout: Layout
    scoring: ScoringConfig
    preambles: Preambles = field(default_factory=Preambles, compare=False)

    @property
    def name(self) -> str:
        return str(self.module.name_or_path)

    @property
    def context(self) -> int | None:
        return context_length(self.module.config)

    @torch.inference_mode()
    def probabilities(self, solutions: Iterable[Solution]) -> list[StepProbabilities]:
        """Scores the solutions together, so that shared prefixes are computed once."""
        encoded = [self.encode(*solution) for solution in solutions]
        sequences = [each for own, _ in encoded for each in own]
        logits = torch.zeros(0, self.module.config.num_labels)
        if sequences:
            spans = [(each.tokens, [span for step in each.ends for span in each.spans(step)]) for each in sequences]
            means = span_means(self.module, spans, partial(logits_at, self.module), BATCH_TOKENS, self.preambles)
            counts = [len(each.spans(step)) for each in sequences for step in each.ends]
            logits = torch.stack([own.mean(0) for own in means.split(counts)])
        bounds = pairwise([0, *accumulate(sum(len(each.ends) for each in own) for own, _ in encoded)])
        return [
            to_probabilities(logits[start:end], *own, self.scoring, self.name)
            for (start, end), own in zip(bounds, encoded, strict=True)
        ]

    def encode(self, problem: str, steps: Sequence[str]) -> tuple[list[Encoded], int]:
        return within_context(self.layout, problem, steps, self.context)


def context_length(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def within_context(
    layout: Layout, problem: str, steps: Sequence[str], context: int | None
) -> tuple[list[Encoded], int]:
    """Encodes the longest prefix of `steps` that the model can read. Also returns its number of steps."""
    steps = steps[:MAX_STEPS]
    # Most solutions are far shorter than the context, and need no counting first.
    if not context or len(problem) + sum(map(len, steps)) <= context:
        sequences = layout.encode(problem, steps)
        if not context or all(len(each.tokens) <= context for each in sequences):
            return sequences, len(steps)
    fitting = fitting_steps(layout, problem, steps, context)
    return layout.encode(problem, steps[:fitting]) if fitting else [], fitting


def to_probabilities(
    logits: Tensor, sequences: Sequence[Encoded], steps: int, scoring: ScoringConfig, model: str
) -> StepProbabilities:
    """Converts logits, one row per scored part, to probabilities. A hidden step scores 1, and finishes nothing.

    Every backend calls this, so it is the one place that checks for NaN.
    """
    if not logits.isfinite().all():
        raise NotANumberError(
            f"The reward model {model} gives NaN or infinity in place of a score. Its weights are damaged, or its "
            "training diverged. Restore it, or train it again at lower learning rates."
        )
    scored, finished = [each.step_of(part) for each in sequences for part in each.ends], None
    if scoring.has_finished:
        finished = logits[-1, -1].sigmoid().item() if scored[-1:] == [steps - 1] else 0.0
    if scoring.has_finished or scoring.has_spare:
        logits = logits[:, :-1] if scored else logits.new_zeros(0, 1)
    if scoring.surprise:
        added = scoring.surprise.weight * surprise(logits[:, 1:], sequences, scoring.surprise.tokens) if scored else 0
        logits = (logits[:, 0] + added)[:, None]
    classes, places = logits.shape[1], torch.tensor(scored, dtype=torch.long)
    probabilities = logits.sigmoid() if classes == 1 else logits.softmax(1)
    positive = torch.ones(steps).scatter_reduce(0, places, probabilities[:, -1], "prod")
    neutral = torch.zeros(steps).index_add(0, places, probabilities[:, 1]).tolist() if classes == 3 else []
    return StepProbabilities(positive.tolist(), neutral, finished)


def surprise(next_logits: Tensor, sequences: Sequence[Encoded], tokens: Sequence[int]) -> Tensor:
    """For each scored token that is among `tokens`, minus the log of its chance among them. It is 0 for the others.

    A language model mostly knows the number or the operation that should come next. A linear head cannot use that,
    since it would have to compare one token's hidden state with the next token. So the checkpoint also outputs the
    language model's logits for these few tokens, and the comparison is made here.

    `next_logits` is [scored tokens, tokens]. Nothing predicts a part's first token, since parts are stored one by one.
    """
    columns = {token: column for column, token in enumerate(tokens)}
    written = torch.tensor(
        [-1 if at in each.starts else columns.get(each.tokens[at], -1) for each in sequences for at in each.ends],
        dtype=torch.long,
    )
    chances = next_logits.roll(1, 0).log_softmax(1)[torch.arange(len(written)), written]
    return torch.where(written >= 0, -chances, 0.0)


def arithmetic_tokens(tokenizer: Any) -> tuple[int, ...]:
    """The tokens that are one digit or operator, with or without a space before it."""
    texts = [space + sign for sign in ARITHMETIC_SIGNS for space in ("", " ")]
    found = {(sign.strip(), token) for sign in texts for token in tokenizer.encode(sign, add_special_tokens=False)}
    return tuple(sorted({token for sign, token in found if tokenizer.decode([token]).strip() == sign}))
