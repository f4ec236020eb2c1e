"""How unexpected each digit and operator is to the backbone, as one more feature of a token.

A language model mostly knows the number or the operation that should come next. A linear head cannot use that, since it
would have to compare one token's hidden state with the next token. So the checkpoint also outputs the language model's
logits for these few tokens, and the comparison is made here.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from prmflow.reward.encoder import Encoded

SIGNS = "0123456789+-*/x"


def arithmetic_tokens(tokenizer: Any) -> tuple[int, ...]:
    """The tokens that are one digit or operator, with or without a space before it."""
    texts = [space + sign for sign in SIGNS for space in ("", " ")]
    found = {(sign.strip(), token) for sign in texts for token in tokenizer.encode(sign, add_special_tokens=False)}
    return tuple(sorted({token for sign, token in found if tokenizer.decode([token]).strip() == sign}))


def surprise(next_logits: Tensor, sequences: Sequence[Encoded], tokens: Sequence[int]) -> Tensor:
    """For each scored token that is among `tokens`, minus the log of its chance among them. It is 0 for the others.

    `next_logits` is [scored tokens, tokens]. Nothing predicts a part's first token, since parts are stored one by one.
    """
    columns = {token: column for column, token in enumerate(tokens)}
    written = torch.tensor(
        [-1 if at in each.starts else columns.get(each.tokens[at], -1) for each in sequences for at in each.ends],
        dtype=torch.long,
    )
    chances = next_logits.roll(1, 0).log_softmax(1)[torch.arange(len(written)), written]
    return torch.where(written >= 0, -chances, 0.0)
