"""Fitting work onto the GPUs at hand: ZeRO's stage and offload, vLLM's parallelism, and where reward models go."""

import argparse
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from prmflow.config.data_stages import PolicyParams
from prmflow.config.model_stages import TrainParams
from prmflow.config.params import RuntimeParams
from prmflow.core.errors import InputError
from prmflow.hardware.gpus import GB, Gpus
from prmflow.hardware.memory import (
    CACHE_BYTES,
    CUDA_BYTES,
    MemoryNeed,
    ZeroConfig,
    cached_tokens,
    live_scoring_bytes,
    scoring_bytes,
    training_bytes,
)
from prmflow.hardware.shape import ModelShape

TRAINING_SHARE = 0.85
"""The fraction of a GPU that training plans for. The rest covers fragmentation and errors in the estimate."""
LORA_RANK = 16
MIN_MICRO_BATCH_TOKENS = 512

USABLE_SHARE = 0.9
"""The fraction of a GPU's memory that all its processes may use together."""
PROMPT_TOKENS = 1024
MIN_SEQUENCES, ENOUGH_SEQUENCES = 2, 32
"""Full-length sequences in a replica's KV cache. With fewer than enough, it gets more GPUs if there are any."""
PLACES_ITSELF = ("CUDA_VISIBLE_DEVICES=", "--config", "--pipeline-parallel-size", "-pp")

GPUS_PER_SCORER = 4
"""One GPU in this many scores. Scoring is prefill only, so it needs fewer than decoding."""
MIN_CACHE_BYTES = 1 * GB


@dataclass(frozen=True)
class TrainingPlan:
    """Plans fine-tuning on the given hardware. `ranks` may span several machines like this one."""

    shape: ModelShape
    params: TrainParams
    offload: str
    gpus: Gpus
    ranks: int
    has_bf16: bool = True

    def plan(self) -> ZeroConfig:
        """The fastest ZeRO config that the parameters allow and that fits. If none does, raises with a remedy."""
        if zero := self._chosen():
            return zero
        need = min(self.need(zero, self.params.micro_batch_tokens) for zero in self._choices())
        lacking = f"about {need.device / GB:.0f} GB on each GPU, and there are {self.gpus}"
        if need.device <= self.gpus.memory:
            host = self.gpus.host_memory or 0
            lacking = f"about {self.host_bytes(need) / GB:.0f} GB of this machine's memory, which has {host / GB:.0f}"
        raise InputError(f"Training {self.params.backbone} needs {lacking}. {self._remedy()}")

    def need(self, zero: ZeroConfig, tokens: int | None = None) -> MemoryNeed:
        """One rank's memory, by default for the largest forward pass: a solution can exceed a micro-batch."""
        tokens = tokens or max(self.params.micro_batch_tokens, self.params.max_length)
        device, host = training_bytes(self.shape, self.params, zero, self.ranks, tokens, self._dtype_bytes)
        return MemoryNeed(device + CUDA_BYTES, host)

    def host_bytes(self, need: MemoryNeed) -> int:
        """Rank 0 also gathers all the weights there, to save them."""
        return need.host * min(self.ranks, self.gpus.count) + self._dtype_bytes * self.shape.body

    @property
    def _dtype_bytes(self) -> int:
        return 2 if self.params.precision == "bf16" or (self.params.precision == "auto" and self.has_bf16) else 4

    def _choices(self) -> list[ZeroConfig]:
        """The allowed configs, fastest first. Only ZeRO-3 offloads: the others would sum those gradients in bf16."""
        stated = self.params.zero_stage
        # DeepSpeed keeps fp32 gradients for bf16 weights only from stage 1 on, which computes the same as stage 0.
        stages = [2, 3] if stated == "auto" else [max(stated, 1 if self._dtype_bytes == 2 else 0)]
        choices = [*map(ZeroConfig, stages), *(ZeroConfig(3, moved) for moved in ("optimizer", "all") if 3 in stages)]
        return [zero for zero in choices if self.offload in ("auto", zero.offload)]

    def _chosen(self) -> ZeroConfig | None:
        if not self.gpus.count:
            return self._choices()[0]
        possible = [zero for zero in self._choices() if self._fits(self.need(zero, self.params.micro_batch_tokens))]
        roomy = [zero for zero in possible if self.need(zero).device <= TRAINING_SHARE * self.gpus.memory]
        return roomy[0] if roomy else min(possible, key=self.need, default=None)

    def _fits(self, need: MemoryNeed) -> bool:
        return need.device <= self.gpus.memory and self.host_bytes(need) <= (self.gpus.host_memory or float("inf"))

    def _remedy(self) -> str:
        for changes in self._savings():
            params = self.params.model_copy(update={key: value for key, value in changes.items() if key != "offload"})
            if replace(self, params=params, offload="auto")._chosen():
                names = {key: "runtime" if key == "offload" else "train" for key in changes}
                flags = (f"--set {names[key]}.{key}={str(value).lower()}" for key, value in changes.items())
                return f"It would fit with `{' '.join(flags)}`."
        return "Set train.backbone to a smaller model, or use larger GPUs."

    def _savings(self) -> Iterator[dict[str, object]]:
        """Parameter changes that save more and more memory, starting with those that do not affect the model."""
        now = self.params.model_dump() | {"offload": self.offload}
        harmless: dict[str, object] = {"zero_stage": "auto", "offload": "auto"}
        slower = harmless | {"gradient_checkpointing": True}
        slowest = slower | {"micro_batch_tokens": min(MIN_MICRO_BATCH_TOKENS, self.params.micro_batch_tokens)}
        lora = {"lora_rank": self.params.lora_rank or LORA_RANK}
        steps = (harmless, slower, slowest, slower | lora, slowest | lora)
        return ({key: value for key, value in each.items() if now[key] != value} for each in steps)


def local_ranks(processes: int | None, gpus: Gpus) -> int:
    if processes and 0 < gpus.count < processes:
        raise InputError(
            f"runtime.processes is {processes}, and there are {gpus.count} GPUs. Lower it, or make it null."
        )
    return processes or max(gpus.count, 1)


@dataclass(frozen=True)
class VllmFlags:
    """The flags that the user has already set in runtime.vllm_command."""

    tensor: int | None = None
    replicas: int | None = None
    share: float | None = None
    length: str | None = None
    quantization: str | None = None
    offloaded_gb: float = 0
    places_itself: bool = False

    @classmethod
    def read(cls, command: str) -> Self:
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        parser.add_argument("--tensor-parallel-size", "-tp", dest="tensor", type=int)
        parser.add_argument("--data-parallel-size", "-dp", dest="replicas", type=int)
        parser.add_argument("--gpu-memory-utilization", dest="share", type=float)
        parser.add_argument("--max-model-len", dest="length")
        parser.add_argument("--quantization", "-q")
        parser.add_argument("--cpu-offload-gb", dest="offloaded_gb", type=float, default=0)
        try:
            # vLLM takes either spelling.
            words = [word.replace("_", "-") if word.startswith("--") else word for word in shlex.split(command)]
            stated = cls(**vars(parser.parse_known_args(words)[0]))
        except (argparse.ArgumentError, ValueError) as error:
            raise InputError(f"runtime.vllm_command cannot be read: {error}. Check its flags and quotes.") from None
        return replace(stated, places_itself=any(word.startswith(PLACES_ITSELF) for word in words))


@dataclass(frozen=True)
class VllmLayout:
    devices: range
    tensor: int
    share: float
    flags: tuple[str, ...]
    """The flags to add to runtime.vllm_command."""

    @property
    def replicas(self) -> int:
        return len(self.devices) // self.tensor

    def __str__(self) -> str:
        replicas = "1 replica" if self.replicas == 1 else f"{self.replicas} replicas"
        replicas += " of 1 GPU" if self.tensor == 1 else f" of {self.tensor} GPUs"
        return f"vLLM on {gpus_named(self.devices)} ({replicas}, {self.share:.0%} of the memory)"


def gpus_named(devices: range) -> str:
    return f"GPUs {devices[0]} to {devices[-1]}" if len(devices) > 1 else f"GPU {devices[0]}"


def plan_serving(
    shape: ModelShape | None, policy: PolicyParams, runtime: RuntimeParams, gpus: Gpus
) -> VllmLayout | None:
    """The layout for vLLM when it has all the GPUs. None if there are none, or the command chooses its own."""
    stated = VllmFlags.read(runtime.vllm_command)
    if not gpus.count or stated.places_itself:
        return None
    if serving := _fit_serving(shape, policy, stated, gpus):
        return serving
    if _fit_serving(shape, policy, VllmFlags(), gpus):
        raise InputError(
            f"The flags in runtime.vllm_command do not fit {policy.model} on {gpus}. It would fit with "
            "`--set runtime.vllm_command='vllm serve'`, which leaves parallelism and memory to prmflow."
        )
    assert shape is not None
    remedies = ["Set policy.model to a smaller model, or give a server elsewhere in runtime.urls."]
    if _fit_serving(shape, policy, VllmFlags(quantization="fp8"), gpus):
        remedies.insert(0, "It would fit with `--set runtime.vllm_command='vllm serve --quantization fp8'`.")
    if enough := [n for n in (2, 4, 8) if _fit_serving(shape, policy, VllmFlags(), replace(gpus, count=n))]:
        remedies.append(f"As it is, it needs {enough[0]} such GPUs.")
    raise InputError(
        f"{policy.model} has {shape.stored_bytes * shape.weights / GB:.0f} GB of weights, and with a cache it "
        f"does not fit on {gpus}. {' '.join(remedies)}"
    )


def _fit_serving(
    shape: ModelShape | None, policy: PolicyParams, stated: VllmFlags, gpus: Gpus, taken: int = 0
) -> VllmLayout | None:
    """A layout on the first GPUs, of which `taken` bytes each are in use. A model of unknown shape always fits."""
    free = int(100 * (USABLE_SHARE - taken / gpus.memory) + 1e-6) / 100
    if free <= 0 or (taken and stated.share and stated.share > free):
        return None
    share = stated.share or free
    widths = [stated.tensor] if stated.tensor else [n for n in (1, 2, 4, 8, 16) if not shape or shape.heads % n == 0]
    room = {n: _room(shape, stated, n, share, gpus) for n in widths if n * (stated.replicas or 1) <= gpus.count}
    length = policy.max_tokens + PROMPT_TOKENS
    enough = [n for n in room if room[n] >= ENOUGH_SEQUENCES * length]
    tensor = enough[0] if enough else max(room, key=room.__getitem__, default=0)
    if not tensor or room[tensor] < MIN_SEQUENCES * length:
        return None
    replicas = stated.replicas or gpus.count // tensor
    # vLLM does not start unless one sequence of the model's whole context fits.
    is_short = shape is not None and room[tensor] < 2 * (shape.context or 0)
    flags = {
        f"--tensor-parallel-size={tensor}": tensor > 1 and not stated.tensor,
        f"--data-parallel-size={replicas}": replicas > 1 and not stated.replicas,
        f"--gpu-memory-utilization={share}": not stated.share,
        "--max-model-len=auto": is_short and not stated.length,
    }
    return VllmLayout(range(tensor * replicas), tensor, share, tuple(flag for flag in flags if flags[flag]))


def _room(shape: ModelShape | None, stated: VllmFlags, devices: int, share: float, gpus: Gpus) -> float:
    if shape is None:
        return float("inf")
    if stated.quantization:
        shape = replace(shape, stored_bytes=min(shape.stored_bytes, 1 if stated.quantization == "fp8" else 0.5))
    # vLLM's activations and CUDA graphs. On larger GPUs it runs more sequences at once.
    working = 1.5 * GB + 0.05 * gpus.memory
    return cached_tokens(shape, devices, share * gpus.memory - working + stated.offloaded_gb * GB)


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


@dataclass(frozen=True)
class Colocation:
    serving: VllmLayout | None
    """None if prmflow does not choose the server's layout."""
    placement: Placement
    device: str = "cuda"
    """The device that the policy samples on."""


def on_every_gpu(runtime: RuntimeParams, gpus: Gpus) -> Placement:
    count = local_ranks(runtime.processes, gpus)
    return Placement(range(count)) if gpus.count else Placement([None] * count, is_this_process=count == 1)


def plan_scoring(shape: ModelShape, dtype_bytes: int, runtime: RuntimeParams, gpus: Gpus) -> Placement:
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
    policy: PolicyParams,
    runtime: RuntimeParams,
    gpus: Gpus,
    samples: bool,
) -> Colocation:
    """`samples` says whether the policy, which has `shape`, samples meanwhile on this machine.

    The scorers get GPUs of their own if there are enough, else a part of each GPU, else the CPU.
    """
    placement, on_cpu = on_every_gpu(runtime, gpus), Placement([None])
    if not gpus.count:
        return Colocation(None, placement, "cpu")
    need, models = sum(live_scoring_bytes(each, dtype_bytes) + CUDA_BYTES for each in scorers), len(scorers) or 1
    spare = int(USABLE_SHARE * gpus.memory - need) // models

    def on(devices: range, cache_bytes: int) -> Placement:
        return Placement(devices[: len(placement.devices)], cache_bytes) if cache_bytes >= MIN_CACHE_BYTES else on_cpu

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
    if spare >= MIN_CACHE_BYTES and (serving := _fit_serving(shape, policy, stated, others)):
        first = gpus.count - len(serving.devices)
        return Colocation(replace(serving, devices=range(first, gpus.count)), on(range(first), spare))
    cache_bytes = max(MIN_CACHE_BYTES, gpus.memory // 10 // models)
    if serving := _fit_serving(shape, policy, stated, gpus, need + cache_bytes * models):
        return Colocation(serving, on(range(gpus.count), cache_bytes))
    return Colocation(alone, on_cpu)
