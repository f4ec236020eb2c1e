"""The device and number formats of this machine, and the thread that models run on."""

import asyncio
import ctypes
import os
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray

from prmflow.core.errors import InputError
from prmflow.core.progress import note
from prmflow.hardware.gpus import unusable_gpu

T = TypeVar("T")

# One thread for all models, their loading included. torch already uses every core, and once a second thread has
# a team of OpenMP workers, all of them sleep between operations and are slow to wake.
_compute_thread = ThreadPoolExecutor(1, thread_name_prefix="compute")


def device() -> torch.device:
    _warn_of_an_unusable_gpu()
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


def to_device(array: NDArray[Any], target: torch.device) -> torch.Tensor:
    """A plain copy would wait for all the work that is queued on a GPU, which then idles until more is launched."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(target, non_blocking=True) if target.type == "cuda" else tensor


@cache
def _warn_of_an_unusable_gpu() -> None:
    """A warning is enough for scoring. A pipeline run has already stopped with this as an error."""
    if cause := unusable_gpu():
        note(f"warning: {cause}")


def has_bf16(on: torch.device | None = None) -> bool:
    """Whether bf16 is native. Emulated, it is slower than fp32."""
    if on.type == "cuda" if on else torch.cuda.is_available():
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def has_amx() -> bool:
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


def has_vnni() -> bool:
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_vnni", "avx_vnni"))


def fastest_dtype(work: str) -> torch.dtype:
    if has_bf16():
        return torch.bfloat16
    note(f"This processor has no BF16, so {work} runs in fp32 and takes several times as long.")
    return torch.float32


def keep_freed_memory() -> None:
    """Has glibc reuse freed memory. By default each large tensor gets fresh pages, which are slow to touch."""
    if platform.libc_ver()[0] == "glibc" and not torch.cuda.is_available():
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8
        for option, value in ((trim_threshold, 2**31 - 1), (mmap_threshold, 2**30), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


async def compute(work: Callable[[], T]) -> T:
    """Runs model code off the event loop, which goes on collecting requests for the next batch."""
    return await asyncio.get_running_loop().run_in_executor(_compute_thread, torch.inference_mode()(work))
