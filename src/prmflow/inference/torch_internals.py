"""torch's private oneDNN operators for linear layers on a CPU. tests/inference/test_torch_internals.py checks them.

The public way to them is torch.compile, which needs a C++ compiler at run time and compiles again for new shapes.
"""

from typing import Any

import torch
from torch import Tensor


def has_bf16_kernels() -> bool:
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def pack_weight(weight: Tensor) -> Any:
    return torch.ops.mkldnn._reorder_linear_weight(weight, 128)  # The batch size that the layout is chosen for.


def packed_linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return output


def pack_int8_weight(weight: Tensor, scales: Tensor) -> Any:
    """`weight` is int8, symmetric around zero, and has one of `scales` for each row."""
    return torch.ops.onednn.qlinear_prepack(weight, None), scales, torch.zeros(len(scales), dtype=torch.long)


def int8_linear(x: Tensor, zero_point: int, weight: Any, dtype: torch.dtype) -> Tensor:
    """`x` is uint8. The output has no bias, and is not requantised."""
    output: Tensor = torch.ops.onednn.qlinear_pointwise(
        x, 1.0, zero_point, *weight, None, 1.0, 0, dtype, "none", [], ""
    )
    return output
