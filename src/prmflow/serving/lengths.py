"""Refusing a solution that is too long, at a cost that follows the limit and not the size of what was sent."""

from prmflow.core.errors import InputError
from prmflow.reward.encoder import Layout
from prmflow.reward.protocol import Solution

PIECE_CHARACTERS = 4096
MARGIN = 2
"""Text that is tokenised in pieces has a few more tokens than the model would read, and never this many times."""


def check_length(layout: Layout, solution: Solution, limit: int) -> None:
    """May run beside the scoring thread, since both call the tokenizer with the same settings."""
    if any(_is_far_over(layout, text, limit) for text in layout.texts(*solution)):
        raise _too_long("far too many", limit)
    length = max((len(each.tokens) for each in layout.encode(*solution)), default=0)
    if length > limit:
        raise _too_long(str(length), limit)


def _is_far_over(layout: Layout, text: str, limit: int) -> bool:
    if len(text) <= MARGIN * limit:  # Cheap enough to count exactly.
        return False
    tokens = 0
    for start in range(0, len(text), PIECE_CHARACTERS):
        tokens += len(layout.ids(text[start : start + PIECE_CHARACTERS]))
        if tokens > MARGIN * limit:
            return True
    return False


def _too_long(length: str, limit: int) -> InputError:
    return InputError(f"The solution has {length} tokens with its problem, and the limit is {limit}. Shorten it.")
