"""Detecting this machine's GPUs, or describing others by a name such as 8x80GB."""

import os
import re
import shutil
import subprocess
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import psutil

from prmflow.core.errors import InputError

GB = 10**9
DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/dev/kfd"), Path("/dev/dxg"))
"""The device files of NVIDIA, AMD and WSL."""
MEMORY_LIMIT_FILES = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
NAMED = re.compile(r"(?i)([1-9]\d{0,2}) ?x ?([1-9]\d{0,3}(?:\.\d+)?) ?Gi?B?")


@dataclass(frozen=True)
class Gpus:
    count: int = 0
    memory: int = 0
    """The memory of the smallest GPU, in bytes."""
    host_memory: int | None = None
    """The machine's CPU memory in bytes, if known."""

    @classmethod
    def named(cls, name: str) -> Self:
        if not (parts := NAMED.fullmatch(name.strip())):
            raise InputError(f"--gpus is {name!r:.40}. Give the number of GPUs and the memory of each, as in 8x80GB.")
        # GPUs of "80 GB" have a little more than this, so a plan for them holds on the real ones.
        return cls(int(parts[1]), round(float(parts[2]) * GB))

    def __str__(self) -> str:
        return f"{self.count} x {self.memory / GB:.0f} GB" if self.count else "no GPU"


def has_gpu_driver() -> bool:
    return bool(shutil.which("nvidia-smi")) or any(map(Path.exists, DRIVER_FILES))


def present_gpus() -> Gpus:
    if not has_gpu_driver():
        return Gpus()  # Avoids importing torch, which takes seconds.
    import torch

    if cause := unusable_gpu():
        raise InputError(cause)
    devices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    sizes = [torch.cuda.get_device_properties(index).total_memory for index in devices]
    return Gpus(len(sizes), min(sizes, default=0), host_memory())


def visible_ids() -> list[str]:
    """The ids of this process's GPUs, as a child's CUDA_VISIBLE_DEVICES must give them."""
    import torch

    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [each.strip() for each in visible.split(",")]
    return [str(index) for index in range(torch.cuda.device_count())]


def host_memory() -> int:
    """The machine's memory in bytes, or its container's limit if that is less."""
    limits = (file.read_text().strip() for file in MEMORY_LIMIT_FILES if file.exists())
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdecimal())])


@cache
def unusable_gpu() -> str | None:
    """The cause and the remedy, if the driver shows a GPU on which torch cannot run."""
    import torch

    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (devices := _driver_gpus()):
        return None
    with warnings.catch_warnings(record=True) as caught:  # torch gives its reason only as a warning.
        warnings.simplefilter("always")
        is_usable = torch.cuda.is_available()
    if is_usable and _has_kernels(torch.cuda.get_arch_list(), torch.cuda.get_device_capability()):
        return None
    build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built for CPUs only"
    return (
        f"This machine has a GPU ({devices[0]}) that torch cannot use: torch {torch.__version__} {build}. "
        + "".join(f"{str(each.message).partition(' (Triggered')[0]} " for each in caught[:1])
        + "Install a torch that fits the GPU and its driver, or update the driver. To run on the CPU, set "
        'CUDA_VISIBLE_DEVICES="".'
    )


def _driver_gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True)
    # A cluster's image also has nvidia-smi on its nodes without a GPU.
    return [] if answer.returncode else [line.replace(", ", ", driver ") for line in answer.stdout.splitlines()]


def _has_kernels(architectures: list[str], capability: tuple[int, int]) -> bool:
    """A build runs on later GPUs of the same major version, and its `compute_` code on any later GPU."""
    built = [re.fullmatch(r"(sm|compute)_(\d+)(\d)\w?", each) for each in architectures]
    versions = [(each[1], (int(each[2]), int(each[3]))) for each in built if each]
    return not versions or any(
        version <= capability and (kind == "compute" or version[0] == capability[0]) for kind, version in versions
    )
