"""Prepacking weights into the layout of the CPU's matrix kernels.

A plain linear layer does that on every call, which on the small batches of decoding costs as much as the product.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from prmflow.inference.torch_internals import has_bf16_kernels, pack_weight, packed_linear


class PrepackedLinear(nn.Module):
    """For inference only."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._weight, self._bias = pack_weight(linear.weight.detach()), linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return packed_linear(x, self._weight, self._bias)


def prepack(model: nn.Module) -> None:
    if _has_kernel(next(model.parameters())):
        replace_linear_layers(model, PrepackedLinear)


def _has_kernel(weight: Tensor) -> bool:
    """oneDNN has none for bf16 on a processor with only AVX2, where plain layers still run."""
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    return weight.dtype != torch.bfloat16 or has_bf16_kernels()


def replace_linear_layers(model: nn.Module, replacement: Callable[[Any], nn.Module]) -> None:
    """Replaces the layers one at a time, so that each old weight is freed before the next is copied."""
    for name in [name for name, module in model.named_modules() if type(module) is nn.Linear]:
        model.set_submodule(name, replacement(model.get_submodule(name)))
