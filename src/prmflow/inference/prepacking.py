"""Weights laid out once for the CPU's matrix kernels.

A plain linear layer does that on every call, which on the small batches of decoding costs as much as the product.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class PrepackedLinear(nn.Module):
    """For inference only. These are the operators that torch.compile itself emits for frozen weights."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._weight, self._bias = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), 128), linear.bias

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
        return output


def prepack(model: nn.Module) -> None:
    if _has_kernel(next(model.parameters())):
        replace_linear_layers(model, PrepackedLinear)


def _has_kernel(weight: Tensor) -> bool:
    """oneDNN has none for bf16 on a processor with only AVX2, where plain layers still run."""
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    return weight.dtype != torch.bfloat16 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def replace_linear_layers(model: nn.Module, replacement: Callable[[Any], nn.Module]) -> None:
    """One at a time, so that each old weight is freed before the next is copied."""
    for name in [name for name, module in model.named_modules() if type(module) is nn.Linear]:
        model.set_submodule(name, replacement(model.get_submodule(name)))
