"""A model's layers in int8, for x86 processors. Each row of weights has its own scale, and so has each token.

The products are torch's private oneDNN operators, which tests/hardware/test_torch_internals.py checks.
"""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from prmflow.hardware.kernels import ZERO_POINT, quantize, rms_norm

INT8_MAX = 127
MAX_WEIGHT_WITHOUT_VNNI = 64
"""A CPU without VNNI adds two products in 16 bits, and clips a sum that does not fit. 2 * 255 * 64 fits."""
MLP_TOKENS = 256
"""Enough for a product's full rate, and few enough that the wide activations stay in the processor's cache."""
PROJECTIONS = ("q_proj", "k_proj", "v_proj")
MLP_LAYERS = {"gate_proj", "up_proj", "down_proj"}


def quantize_model(model: nn.Module, layers: Sequence[str]) -> None:
    """Replaces these linear layers one at a time, so that each old weight is freed before the next is copied."""
    owned = defaultdict[str, set[str]](set)
    for owner, _, name in (each.rpartition(".") for each in layers):
        owned[owner].add(name)
    for owner, names in owned.items():
        module = model.get_submodule(owner)
        if owner and names == MLP_LAYERS and _is_swiglu(module):
            model.set_submodule(owner, Int8Mlp(module))
            continue
        if names >= set(PROJECTIONS):
            _join_projections(module)
        for name in names:
            if isinstance(layer := getattr(module, name), nn.Linear):
                setattr(module, name, Int8Linear(layer))
    for name, module in list(model.named_modules()):
        if _is_copy_of(module, LlamaRMSNorm) and module.get_parameter("weight").dim() == 1:
            model.set_submodule(name, FusedRmsNorm(module))
    model.float()


class Int8Linear(nn.Module):
    """One or more layers on the same input, whose outputs lie side by side."""

    is_int8 = True

    def __init__(self, *layers: Any) -> None:
        super().__init__()
        has_vnni = any(map(torch.cpu.get_capabilities().get, ("avx512_vnni", "avx_vnni")))
        largest = INT8_MAX if has_vnni else MAX_WEIGHT_WITHOUT_VNNI
        parts = [_quantized(rows, largest) for layer in layers for rows in layer.weight.detach().split(MLP_TOKENS)]
        weight, scales = map(torch.cat, zip(*parts, strict=True))
        packed = torch.ops.onednn.qlinear_prepack(weight.bitwise_xor_(ZERO_POINT).view(torch.int8), None)
        self._weight = packed, scales[:, 0], torch.zeros(len(scales), dtype=torch.long)  # The last is its zero points.
        biases = [torch.zeros(len(each.weight)) if each.bias is None else each.bias.detach().float() for each in layers]
        self._bias = torch.cat(biases) if any(each.bias is not None for each in layers) else None

    def forward(self, x: Tensor) -> Tensor:
        return self.rescaled(*_quantized(x)).view(*x.shape[:-1], len(self._weight[1]))

    def rescaled(self, quantized: Tensor, scales: Tensor) -> Tensor:
        output = self.product(quantized).mul_(scales)
        return output if self._bias is None else output.add_(self._bias)

    def product(self, quantized: Tensor) -> Tensor:
        """Without the tokens' scales and the bias. Unsigned inputs, since oneDNN is slow on signed ones."""
        product: Tensor = torch.ops.onednn.qlinear_pointwise.default(
            quantized, 1.0, ZERO_POINT, *self._weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return product


class Int8Mlp(nn.Module):
    """Llama's MLP, as two products with one loop between them."""

    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj = Int8Linear(mlp.gate_proj, mlp.up_proj), Int8Linear(mlp.down_proj)

    def forward(self, x: Tensor) -> Tensor:
        outputs = [self._of_rows(rows) for rows in x.flatten(0, -2).tensor_split(x[..., 0].numel() // MLP_TOKENS or 1)]
        return (torch.cat(outputs) if outputs[1:] else outputs[0]).view(*x.shape[:-1], -1)

    def _of_rows(self, rows: Tensor) -> Tensor:
        quantized, scales = _quantized(rows)
        halves = self.gate_up_proj.product(quantized)
        activated = torch.empty(len(rows), halves.shape[1] // 2, dtype=torch.uint8)
        quantize(halves, INT8_MAX, True, activated, scales)
        return self.down_proj.rescaled(activated, scales)


class FusedRmsNorm(nn.Module):
    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight, self._epsilon = norm.weight.detach().float(), float(norm.variance_epsilon)

    def forward(self, x: Tensor) -> Tensor:
        rows = _rows(x)
        rms_norm(rows, self.weight, self._epsilon, output := torch.empty_like(rows))
        return output.view(x.shape)


def _is_copy_of(module: nn.Module, original: type[nn.Module]) -> bool:
    """Most families have a copy of Llama's code. One that clamps, shifts or scales anything has other code."""
    parts = attrgetter("co_code", "co_names", "co_consts")
    own, other = (parts(inspect.unwrap(each.forward).__code__) for each in (type(module), original))
    return bool(own == other)


def _is_swiglu(mlp: Any) -> bool:
    is_silu = _is_copy_of(mlp, LlamaMLP) and type(mlp.act_fn) in (nn.SiLU, SiLUActivation)
    return is_silu and mlp.gate_proj.bias is mlp.up_proj.bias is None


def _join_projections(attention: Any) -> None:
    layers = [getattr(attention, name) for name in PROJECTIONS]
    if len({layer.in_features for layer in layers}) == 1:
        joint = _JointProduct(layers)
        for part, name in enumerate(PROJECTIONS):
            setattr(attention, name, _Projection(joint, part))


class _JointProduct:
    """Queries, keys and values from one product. The first layer that is called computes it for all three."""

    def __init__(self, layers: list[nn.Linear]) -> None:
        self._linear, self._sizes = Int8Linear(*layers), [layer.out_features for layer in layers]
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}

    def take(self, x: Tensor, part: int) -> Tensor:
        if part not in self._waiting or self._waiting[part][0] is not x:
            parts = self._linear.forward(x).split_with_sizes(self._sizes, -1)
            self._waiting = {number: (x, output) for number, output in enumerate(parts)}
        return self._waiting.pop(part)[1]


class _Projection(nn.Module):
    def __init__(self, joint: _JointProduct, part: int) -> None:
        super().__init__()
        self._joint, self._part = joint, part

    def forward(self, x: Tensor) -> Tensor:
        return self._joint.take(x, self._part)


def _quantized(x: Tensor, largest: int = INT8_MAX) -> tuple[Tensor, Tensor]:
    rows = _rows(x)
    quantized, scales = torch.empty_like(rows, dtype=torch.uint8), rows.new_empty(len(rows), 1)
    quantize(rows, largest, False, quantized, scales)
    return quantized, scales


def _rows(x: Tensor) -> Tensor:
    return x.detach().reshape(-1, x.shape[-1]).float().contiguous()
