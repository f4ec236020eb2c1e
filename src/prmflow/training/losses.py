"""The losses. Each takes logits [terms, steps in a term, classes] and targets [terms], and gives one loss a term."""

from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

Loss = Callable[[Tensor, Tensor], Tensor]


def binary(logits: Tensor, targets: Tensor) -> Tensor:
    return binary_cross_entropy_with_logits(logits[:, 0, 0], targets, reduction="none")


def bradley_terry(logits: Tensor, targets: Tensor) -> Tensor:
    """The target is the chance that the first of two steps is preferred."""
    return binary_cross_entropy_with_logits(logits[:, 0, 0] - logits[:, 1, 0], targets, reduction="none")


def categorical(logits: Tensor, targets: Tensor) -> Tensor:
    """The target is a class, or the next token."""
    return cross_entropy(logits[:, 0], targets.long(), reduction="none")


def loss_named(name: str) -> Loss:
    return {"pairwise": bradley_terry, "three_class": categorical}.get(name, binary)
