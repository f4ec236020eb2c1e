"""The one rule for what is too long: a model reads as many whole steps as fit its context, up to `MAX_STEPS`.

Every backend scores those, and says nothing of the rest. Little more of a solution than that is ever tokenised.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

from prmflow.core.errors import InputError
from prmflow.core.steps import MAX_STEPS, is_thinking, thinking_length
from prmflow.reward.encoder import Layout

PIECE_CHARACTERS = 4096
MARGIN = 2
"""Tokenising in pieces overcounts a little, but never by this factor."""
CHARACTERS_PER_TOKEN = 8
"""More than nearly any text has."""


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


def fitting_steps(layout: Layout, question: str, steps: Sequence[str], limit: int) -> int:
    """How many of the steps fit. A log may be hundreds of times the limit, so ever longer beginnings are tried."""

    def is_too_long(count: int) -> bool:
        is_far_over = any(_is_far_over(layout, text, limit) for text in layout.texts(question, steps[:count]))
        return is_far_over or layout.length(question, steps[:count]) > limit

    steps = steps[:MAX_STEPS]
    ends, characters, fitting = list(accumulate(map(len, steps))), CHARACTERS_PER_TOKEN * limit, 0
    # Where a chat template wrote the `<think>`, only its end shows that the steps before it may be hidden.
    thinking = next((n for n, step in enumerate(steps, 1) if thinking_length(step) and not is_thinking(step)), 0)
    while fitting < len(steps):
        count = max(bisect_right(ends, characters), fitting + 1, thinking)
        if is_too_long(count):
            return fitting + bisect_left(range(fitting + 1, count), True, key=is_too_long)
        fitting, characters = count, 2 * characters
    return fitting


def _is_far_over(layout: Layout, text: str, limit: int) -> bool:
    if len(text) <= CHARACTERS_PER_TOKEN * limit:  # Cheap enough to count exactly.
        return False
    pieces = (text[start : start + PIECE_CHARACTERS] for start in range(0, len(text), PIECE_CHARACTERS))
    return any(tokens > MARGIN * limit for tokens in accumulate(len(layout.ids(piece)) for piece in pieces))
