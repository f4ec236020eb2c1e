"""Refusing or cutting a solution that is too long, without tokenising much more of it than the limit."""

from bisect import bisect_left

from prmflow.core.errors import InputError
from prmflow.reward.encoder import Layout
from prmflow.reward.protocol import Solution

PIECE_CHARACTERS = 4096
MARGIN = 2
"""Tokenising in pieces overcounts a little, but never by this factor."""


def check_length(layout: Layout, solution: Solution, limit: int) -> None:
    """May run beside the scoring thread, since both call the tokenizer with the same settings."""
    if any(_is_far_over(layout, text, limit) for text in layout.texts(*solution)):
        raise _too_long("far too many", limit)
    if (length := layout.length(*solution)) > limit:
        raise _too_long(str(length), limit)


def fitting_steps(layout: Layout, solution: Solution, limit: int) -> Solution:
    """The solution up to the last step that fits."""
    question, steps = solution

    def is_too_long(count: int) -> bool:
        try:
            check_length(layout, (question, steps[:count]), limit)
        except InputError:
            return True
        return False

    if not is_too_long(len(steps)):
        return solution
    return question, steps[: bisect_left(range(1, len(steps)), True, key=is_too_long)]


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
