"""Choosing vLLM's tensor parallelism, data parallelism and memory share for the GPUs at hand."""

import argparse
import shlex
from dataclasses import dataclass, replace

from prmflow.config.runtime import Runtime
from prmflow.config.sampling import Policy
from prmflow.core.errors import InputError
from prmflow.inference.gpus import GB, Gpus
from prmflow.inference.shape import ModelShape
from prmflow.planning.memory import cached_tokens

SHARE = 0.9
"""The fraction of a GPU's memory that all its processes may use together."""
PROMPT_TOKENS = 1024
MIN_SEQUENCES, ENOUGH_SEQUENCES = 2, 32
"""Full-length sequences in a replica's KV cache. With fewer than enough, it gets more GPUs if there are any."""
PLACES_ITSELF = ("CUDA_VISIBLE_DEVICES=", "--config", "--pipeline-parallel-size", "-pp")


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
    def read(cls, command: str) -> "VllmFlags":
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


def plan_serving(shape: ModelShape | None, policy: Policy, runtime: Runtime, gpus: Gpus) -> VllmLayout | None:
    """The layout for vLLM when it has all the GPUs. None if there are none, or the command chooses its own."""
    stated = VllmFlags.read(runtime.vllm_command)
    if not gpus.count or stated.places_itself:
        return None
    if serving := fit_serving(shape, policy, stated, gpus):
        return serving
    if fit_serving(shape, policy, VllmFlags(), gpus):
        raise InputError(
            f"The flags in runtime.vllm_command do not fit {policy.model} on {gpus}. It would fit with "
            "`--set runtime.vllm_command='vllm serve'`, which leaves parallelism and memory to prmflow."
        )
    assert shape is not None
    remedies = ["Set policy.model to a smaller model, or give a server elsewhere in runtime.urls."]
    if fit_serving(shape, policy, VllmFlags(quantization="fp8"), gpus):
        remedies.insert(0, "It would fit with `--set runtime.vllm_command='vllm serve --quantization fp8'`.")
    if enough := next((n for n in (2, 4, 8) if fit_serving(shape, policy, VllmFlags(), replace(gpus, count=n))), None):
        remedies.append(f"As it is, it needs {enough} such GPUs.")
    raise InputError(
        f"{policy.model} has {shape.stored_bytes * shape.weights / GB:.0f} GB of weights, and with a cache it "
        f"does not fit on {gpus}. {' '.join(remedies)}"
    )


def fit_serving(
    shape: ModelShape | None, policy: Policy, stated: VllmFlags, gpus: Gpus, taken: int = 0
) -> VllmLayout | None:
    """A layout on the first GPUs, of which `taken` bytes each are in use. A model of unknown shape always fits."""
    free = int(100 * (SHARE - taken / gpus.memory) + 1e-6) / 100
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
