"""Linear layers in int8 on a CPU, with oneDNN's kernels as torch ships them.

Weights have a scale for each row, and inputs one for each token, so the rest of a batch moves a score only by rounding.
"""

import math
from functools import cache

import torch
from torch import Tensor, nn

from prmflow.inference.hardware import has_vnni
from prmflow.inference.prepacking import replace_linear_layers
from prmflow.inference.torch_internals import int8_linear, pack_int8_weight

ROTATION_WIDTH = 64
INT8_MAX, ZERO_POINT = 127, 128
MAX_WEIGHT_WITHOUT_VNNI = 64
"""A CPU without VNNI adds two products in 16 bits, and clips a sum that does not fit. 2 * 255 * 64 fits."""


class Int8Linear(nn.Module):
    """For inference only."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = _rotated(linear.weight.detach().float())
        scales = _scales(weight, INT8_MAX if has_vnni() else MAX_WEIGHT_WITHOUT_VNNI)
        self._weight = pack_int8_weight(weight.div_(scales).round_().to(torch.int8), scales[:, 0])
        self._bias = None if linear.bias is None else linear.bias.detach().float()

    def forward(self, x: Tensor) -> Tensor:
        rotated = _rotated(x)
        scales = _scales(rotated, INT8_MAX)
        # Unsigned, since oneDNN has no fast kernel for signed inputs on most processors. The cast rounds down.
        quantized = rotated.div_(scales).add_(ZERO_POINT + 0.5).to(torch.uint8)
        output = int8_linear(quantized, ZERO_POINT, self._weight, x.dtype).mul_(scales)
        return output if self._bias is None else output.add_(self._bias)


def quantize(model: nn.Module) -> None:
    """Linear layers become int8, and everything else fp32."""
    replace_linear_layers(model, Int8Linear)
    model.float()


def _rotated(x: Tensor) -> Tensor:
    """A Hadamard rotation, which spreads outliers. Inputs and weights both get it, so their product is unchanged."""
    width = math.gcd(x.shape[-1], ROTATION_WIDTH)
    return (x.reshape(-1, width) @ _hadamard(width)).view(x.shape)


def _scales(x: Tensor, largest: int) -> Tensor:
    return torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True)).clamp_(min=1e-12) / largest


@cache
def _hadamard(width: int) -> Tensor:
    if width == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), _hadamard(width // 2)) / math.sqrt(2)
