"""Prepacking weights into the layout of the CPU's matrix kernels.

A plain linear layer does that on every call, which on the small batches of decoding costs as much as the product.
"""

import inspect
import re
import sys
from collections.abc import Callable
from functools import cache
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
    kept = {name for code in {type(each).__module__ for each in model.modules()} for name in _read_directly(code)}
    for name in [name for name, module in model.named_modules() if type(module) is nn.Linear]:
        if name.rpartition(".")[2] not in kept:
            model.set_submodule(name, replacement(model.get_submodule(name)))


@cache
def _read_directly(code: str) -> list[str]:
    """The layers whose weights a model's code reads without calling the layer, as Mamba's and some routers' does."""
    source = inspect.getsource(sys.modules[code]) if code.startswith("transformers.models.") else ""
    return re.findall(
        r"\.(\w+)\.(?:weight|bias)\b", re.sub(r"(?s)def _init_weights.*?(?=\n    def |\n\n\n)", "", source)
    )
