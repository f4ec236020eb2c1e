"""The losses. Each takes logits [terms, steps in a term, classes] and targets [terms], and gives one loss a term.

Every stage reads the objective to check the parameters, so torch is imported only once a loss is computed.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

Loss = Callable[["Tensor", "Tensor"], "Tensor"]


def binary(logits: "Tensor", targets: "Tensor") -> "Tensor":
    from torch.nn.functional import binary_cross_entropy_with_logits

    return binary_cross_entropy_with_logits(logits[:, 0, 0], targets, reduction="none")


def all_right(logits: "Tensor", groups: "Tensor", count: int) -> "Tensor":
    """For each of `count` groups of rows, the logit of the chance that all of them are right.

    `groups` has each row's group. A row that is alone in its group is returned as it is, whatever its logits mean.
    """
    import torch

    def summed(values: "Tensor") -> "Tensor":
        return values.new_zeros(count, *values.shape[1:]).index_add(0, groups, values)

    if len(groups) == count:
        return summed(logits)
    log_chance = summed(torch.nn.functional.logsigmoid(logits)).clamp(max=-1e-20)
    return torch.where(summed(torch.ones_like(logits)) == 1, summed(logits), log_chance - (-log_chance.expm1()).log())


def bradley_terry(logits: "Tensor", targets: "Tensor") -> "Tensor":
    """The target is the probability that the first of two steps is preferred."""
    return binary(logits[:, :1] - logits[:, 1:], targets)


def categorical(logits: "Tensor", targets: "Tensor") -> "Tensor":
    """The target is a class, or the next token."""
    from torch.nn.functional import cross_entropy

    return cross_entropy(logits[:, 0], targets.long(), reduction="none")
