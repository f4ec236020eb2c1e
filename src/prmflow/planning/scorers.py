"""Placing reward models on GPUs, alone or beside a policy that samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from prmflow.config.runtime import Runtime
from prmflow.config.sampling import Policy
from prmflow.core.errors import InputError
from prmflow.inference.gpus import GB, Gpus
from prmflow.inference.limits import CACHE_BYTES
from prmflow.inference.shape import ModelShape
from prmflow.planning.memory import CUDA_BYTES, live_scoring_bytes, scoring_bytes
from prmflow.planning.serving import SHARE, VllmFlags, VllmLayout, fit_serving, gpus_named, plan_serving
from prmflow.planning.training import local_ranks

GPUS_PER_SCORER = 4
"""One GPU in this many scores. Scoring is prefill only, so it needs fewer than decoding."""
MIN_CACHE_BYTES = 1 * GB


@dataclass(frozen=True)
class Placement:
    devices: Sequence[int | None]
    """The GPU of each scoring process, or None for the CPU."""
    cache_bytes: int = CACHE_BYTES
    """The size of each model's prefix cache."""
    is_this_process: bool = False

    @property
    def is_on_cpu(self) -> bool:
        return self.devices[0] is None

    def __str__(self) -> str:
        return gpus_named(self.devices) if isinstance(self.devices, range) else "the CPU"


ON_CPU = Placement([None])


@dataclass(frozen=True)
class Colocation:
    serving: VllmLayout | None
    """None if prmflow does not choose the server's layout."""
    placement: Placement
    device: str = "cuda"
    """The device that the policy samples on."""


def on_every_gpu(runtime: Runtime, gpus: Gpus) -> Placement:
    count = local_ranks(runtime.processes, gpus)
    return Placement(range(count)) if gpus.count else Placement([None] * count, is_this_process=count == 1)


def plan_scoring(shape: ModelShape, dtype_bytes: int, runtime: Runtime, gpus: Gpus) -> Placement:
    """For evaluation, the gate and a frozen backbone's features: a whole model on each GPU."""
    # Assumes the smallest forward pass, so that nothing is refused that might run.
    if gpus.count and (need := scoring_bytes(shape, dtype_bytes, 1024) + CUDA_BYTES) > gpus.memory:
        raise InputError(
            f"Scoring holds the whole reward model on one GPU, which needs about {need / GB:.0f} GB, and there are "
            f"{gpus}. Set train.backbone to a model of at most {0.8 * gpus.memory / dtype_bytes / 1e9:.0f} billion "
            "weights."
        )
    return on_every_gpu(runtime, gpus)


def plan_colocation(
    scorers: Sequence[ModelShape],
    dtype_bytes: int,
    shape: ModelShape | None,
    policy: Policy,
    runtime: Runtime,
    gpus: Gpus,
    samples: bool,
) -> Colocation:
    """`samples` says whether the policy, which has `shape`, samples meanwhile on this machine.

    The scorers get GPUs of their own if there are enough, else a part of each GPU, else the CPU.
    """
    placement = on_every_gpu(runtime, gpus)
    if not gpus.count:
        return Colocation(None, placement, "cpu")
    need, models = sum(live_scoring_bytes(each, dtype_bytes) + CUDA_BYTES for each in scorers), len(scorers) or 1
    spare = int(SHARE * gpus.memory - need) // models

    def on(devices: range, cache_bytes: int) -> Placement:
        return Placement(devices[: len(placement.devices)], cache_bytes) if cache_bytes >= MIN_CACHE_BYTES else ON_CPU

    if not samples:
        return Colocation(None, on(range(gpus.count), spare))
    if runtime.engine == "embedded":  # It samples on the first GPU.
        its_own = CACHE_BYTES + (live_scoring_bytes(shape, dtype_bytes) if shape else 0)
        beside = on(range(1), min(spare - its_own, CACHE_BYTES))
        return Colocation(None, on(range(1, gpus.count), spare) if gpus.count > 1 else beside)

    stated, alone = VllmFlags.read(runtime.vllm_command), plan_serving(shape, policy, runtime, gpus)
    if alone is None:
        return Colocation(None, on(range(1), min(spare, CACHE_BYTES)))
    others = replace(gpus, count=gpus.count - max(1, gpus.count // GPUS_PER_SCORER))
    if spare >= MIN_CACHE_BYTES and (serving := fit_serving(shape, policy, stated, others)):
        first = gpus.count - len(serving.devices)
        return Colocation(replace(serving, devices=range(first, gpus.count)), on(range(first), spare))
    cache_bytes = max(MIN_CACHE_BYTES, gpus.memory // 10 // models)
    if serving := fit_serving(shape, policy, stated, gpus, need + cache_bytes * models):
        return Colocation(serving, on(range(gpus.count), cache_bytes))
    return Colocation(alone, ON_CPU)
