"""This machine's device, the number formats that it computes in, and the thread that models run on.

Only this module and int8.py use torch's private oneDNN operators, which tests/hardware/test_torch_internals.py checks.
The public way to them is torch.compile, which needs a C++ compiler at run time and compiles again for new shapes.
"""

import asyncio
import ctypes
import inspect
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
        from prmflow.hardware.int8 import quantize_model  # No other precision waits for numba.

        quantize_model(body, _replaceable_layers(body))
    else:
        prepack(body)


def is_int8(model: nn.Module) -> bool:
    return any(getattr(each, "is_int8", False) for each in model.modules())


def prepack(model: nn.Module) -> None:
    weight = next(model.parameters())
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return
    # oneDNN has no kernel for bf16 on a processor with only AVX2, where plain layers still run.
    if weight.dtype != torch.bfloat16 or torch.ops.mkldnn._is_mkldnn_bf16_supported():
        for name in _replaceable_layers(model):  # One at a time, so that each old weight is freed first.
            model.set_submodule(name, PrepackedLinear(model.get_submodule(name)))


def _replaceable_layers(model: nn.Module) -> list[str]:
    """The names of the linear layers that the model only calls."""
    kept = {name for code in {type(each).__module__ for each in model.modules()} for name in _read_directly(code)}
    linear = (name for name, module in model.named_modules() if type(module) is nn.Linear)
    return [name for name in linear if name.rpartition(".")[2] not in kept]


@cache
def _read_directly(code: str) -> list[str]:
    """The layers whose weights a model's code reads without calling the layer, as Mamba's and some routers' does."""
    source = inspect.getsource(sys.modules[code]) if code.startswith("transformers.models.") else ""
    return re.findall(
        r"\.(\w+)\.(?:weight|bias)\b", re.sub(r"(?s)def _init_weights.*?(?=\n    def |\n\n\n)", "", source)
    )


class PrepackedLinear(nn.Module):
    """Lays its weight out once. A plain layer does so on every call, which in decoding costs as much as the product."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        # The layout is chosen for a batch of 128.
        self._weight, self._bias = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), 128), linear.bias

    def forward(self, x: Tensor) -> Any:
        return torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
