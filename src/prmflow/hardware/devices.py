"""This machine's device, the number formats that it computes in, and the thread that models run on.

Only this module uses torch's private oneDNN operators, which tests/hardware/test_torch_internals.py checks. The public
way to them is torch.compile, which needs a C++ compiler at run time and compiles again for new shapes.
"""

import asyncio
import ctypes
import inspect
import math
import os
import platform
import re
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, Literal, TypeVar, get_args

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from prmflow.core.errors import InputError
from prmflow.core.progress import note, note_once
from prmflow.hardware.gpus import unusable_gpu

T = TypeVar("T")

# One thread for all models, their loading included. torch already uses every core, and once a second thread has
# a team of OpenMP workers, all of them sleep between operations and are slow to wake.
_compute_thread = ThreadPoolExecutor(1, thread_name_prefix="compute")

ROTATION_WIDTH = 64
INT8_MAX, ZERO_POINT = 127, 128
MAX_WEIGHT_WITHOUT_VNNI = 64
"""A CPU without VNNI adds two products in 16 bits, and clips a sum that does not fit. 2 * 255 * 64 fits."""

Precision = Literal["auto", "bf16", "fp32", "int8"]


def device() -> torch.device:
    if cause := unusable_gpu():  # A warning is enough for scoring. A pipeline run has stopped with it as an error.
        note_once(f"warning: {cause}")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def chosen_device(name: str | None) -> torch.device:
    """Under torchrun or accelerate, until the trainer is built, every process's current GPU is the first."""
    if name is None:
        rank = os.environ.get("LOCAL_RANK", "")
        has_own = rank.isdecimal() and int(rank) < torch.cuda.device_count()
        return torch.device("cuda", int(rank)) if has_own else device()
    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    if str(name) not in (offered := ["cpu", "cuda", *gpus] if gpus else ["cpu"]):
        raise InputError(f"There is no device {name!r} here. Choose one of: {', '.join(offered)}.")
    return torch.device(name)


def to_device(array: NDArray[Any], target: torch.device) -> Tensor:
    """A plain copy would wait for all the work that is queued on a GPU, which then idles until more is launched."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(target, non_blocking=True) if target.type == "cuda" else tensor


async def compute(work: Callable[[], T]) -> T:
    """Runs model code off the event loop, which goes on collecting requests for the next batch."""
    return await asyncio.get_running_loop().run_in_executor(_compute_thread, torch.inference_mode()(work))


def keep_freed_memory() -> None:
    """Has glibc reuse freed memory. By default each large tensor gets fresh pages, which are slow to touch."""
    if platform.libc_ver()[0] == "glibc" and not torch.cuda.is_available():
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8
        for option, value in ((trim_threshold, 2**31 - 1), (mmap_threshold, 2**30), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def has_bf16(on: torch.device | None = None) -> bool:
    """Whether bf16 is native. Emulated, it is slower than fp32."""
    if on.type == "cuda" if on else torch.cuda.is_available():
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return _cpu_has("avx512_bf16", "amx_bf16", "bf16")


def has_amx() -> bool:
    return _cpu_has("amx_bf16")


def _cpu_has(*features: str) -> bool:
    """Whether the processor has any of them."""
    return any(map(torch.cpu.get_capabilities().get, features))


def fastest_dtype(work: str) -> torch.dtype:
    if has_bf16():
        return torch.bfloat16
    note(f"This processor has no BF16, so {work} runs in fp32 and takes several times as long.")
    return torch.float32


def resolved(precision: str, on: torch.device | None = None) -> str:
    """Validates `precision`, and replaces `auto` with the fastest on this machine."""
    if precision not in get_args(Precision):
        raise InputError(f"There is no precision {precision!r}. Choose one of: {', '.join(get_args(Precision))}.")
    on = on or device()
    has_int8 = on.type == "cpu" and platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
    if precision == "int8" and not has_int8:
        raise InputError("The precision int8 is for x86 processors, with no GPU. Choose auto.")
    if precision != "auto":
        return precision
    # With AMX, bf16 is fast already, and more exact.
    if has_int8 and not has_amx():
        return "int8"
    return "bf16" if has_bf16(on) else "fp32"


def loading_dtype(precision: str) -> Any:
    """For int8 the weights load as stored and are quantised layer by layer, which avoids a full fp32 copy."""
    return {"bf16": torch.bfloat16, "fp32": torch.float32, "int8": "auto"}[precision]


def speed_up(body: nn.Module, precision: str) -> None:
    """Quantises or prepacks the linear layers in place. Afterwards the model can be neither trained nor saved."""
    if precision == "int8":
        _replace_linear_layers(body, Int8Linear)
        body.float()
    else:
        prepack(body)


def prepack(model: nn.Module) -> None:
    weight = next(model.parameters())
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return
    # oneDNN has no kernel for bf16 on a processor with only AVX2, where plain layers still run.
    if weight.dtype != torch.bfloat16 or torch.ops.mkldnn._is_mkldnn_bf16_supported():
        _replace_linear_layers(model, PrepackedLinear)


def _replace_linear_layers(model: nn.Module, replacement: Callable[[Any], nn.Module]) -> None:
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


class PrepackedLinear(nn.Module):
    """Lays its weight out once. A plain layer does so on every call, which in decoding costs as much as the product."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        # The layout is chosen for a batch of 128.
        self._weight, self._bias = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), 128), linear.bias

    def forward(self, x: Tensor) -> Any:
        return torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")


class Int8Linear(nn.Module):
    """Each row of weights has its own scale, and so has each token, so a batch moves a score only by rounding."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = _rotated(linear.weight.detach().float())
        scales = _scales(weight, INT8_MAX if _cpu_has("avx512_vnni", "avx_vnni") else MAX_WEIGHT_WITHOUT_VNNI)
        packed = torch.ops.onednn.qlinear_prepack(weight.div_(scales).round_().to(torch.int8), None)
        self._weight = packed, scales[:, 0], torch.zeros(len(scales), dtype=torch.long)  # The last is its zero points.
        self._bias = None if linear.bias is None else linear.bias.detach().float()

    def forward(self, x: Tensor) -> Tensor:
        rotated = _rotated(x)
        scales = _scales(rotated, INT8_MAX)
        # Unsigned, since oneDNN has no fast kernel for signed inputs on most processors. The cast rounds down.
        quantized = rotated.div_(scales).add_(ZERO_POINT + 0.5).to(torch.uint8)
        # The product has no bias, and is not requantised.
        output: Tensor = torch.ops.onednn.qlinear_pointwise(
            quantized, 1.0, ZERO_POINT, *self._weight, None, 1.0, 0, x.dtype, "none", [], ""
        ).mul_(scales)
        return output if self._bias is None else output.add_(self._bias)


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
