"""From step scores to a reward for each of a policy's tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from prmflow.api.model import ScoredText
from prmflow.core.errors import InputError
from prmflow.data.chat.spans import locate
from prmflow.reward.scores import veto


def token_rewards(scored: ScoredText, token_ids: Sequence[int], tokenizer: Any) -> list[float]:
    """Gives each token the score of its step, less if the text is unfinished, and 0 if it was not read to its end.

    `scored` is of the text that `token_ids` decode to. A token between two steps belongs to the earlier one.
    Only the tokenizer's `decode` is used: a policy may sample other tokens than encoding their text would give.
    """
    if not isinstance(scored, ScoredText):
        raise InputError("These are the scores of a list of steps. Score the completion as one text.")
    ids = [int(each) for each in token_ids]

    def decoded(count: int) -> str:
        return str(tokenizer.decode(ids[:count], skip_special_tokens=True, clean_up_tokenization_spaces=False))

    text = decoded(len(ids))
    spans = locate(scored.steps, text)
    if missing := [step for step, (start, end) in zip(scored.steps, spans, strict=False) if start == end]:
        raise InputError(f"The tokens do not spell the step {missing[0]!r:.60}. Score the text that they decode to.")
    if len(text[: spans[0][0]].strip()) > scored.spans[0][0]:
        raise InputError("The tokens begin with text that was not scored. Leave out those of the prompt.")
    if scored.score is None:
        return [0.0] * len(ids)

    rewards: list[float] = []
    for score, (following, _) in zip(scored.scores, spans[1:], strict=False):
        # The next step begins with the first token that reaches into its text, be it with one byte of a character.
        end = bisect_left(range(len(ids)), following + 1, len(rewards), key=lambda last: len(decoded(last + 1)))
        rewards += [score] * (end - len(rewards))
    rewards += [scored.scores[-1]] * (len(ids) - len(rewards))
    return rewards if scored.finished is None else [each * veto(scored.finished) for each in rewards]
