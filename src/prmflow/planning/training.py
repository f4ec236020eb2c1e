"""Choosing the ZeRO stage and offload that fit the GPUs."""

from collections.abc import Iterator
from dataclasses import dataclass

from prmflow.config.training import Train
from prmflow.core.errors import InputError
from prmflow.inference.gpus import GB, Gpus
from prmflow.inference.shape import ModelShape
from prmflow.planning.memory import CUDA_BYTES, MemoryNeed, ZeroConfig, training_bytes

COMFORTABLE_SHARE = 0.85
"""The fraction of a GPU to plan for. The rest covers fragmentation and errors in the estimate."""
LORA_RANK = 16
MIN_MICRO_BATCH_TOKENS = 512


@dataclass(frozen=True)
class TrainingPlan:
    """Plans fine-tuning on the given hardware. `ranks` may span several machines like this one."""

    shape: ModelShape
    params: Train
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
        device, host = training_bytes(self.shape, self.params, zero, self.ranks, tokens, 2 if self._in_bf16 else 4)
        return MemoryNeed(device + CUDA_BYTES, host)

    def host_bytes(self, need: MemoryNeed) -> int:
        """Rank 0 also gathers all the weights there, to save them."""
        return need.host * min(self.ranks, self.gpus.count) + (2 if self._in_bf16 else 4) * self.shape.body

    @property
    def _in_bf16(self) -> bool:
        return self.params.precision == "bf16" or (self.params.precision == "auto" and self.has_bf16)

    def _choices(self) -> list[ZeroConfig]:
        """The allowed configs, fastest first. Only ZeRO-3 offloads: the others would sum those gradients in bf16."""
        stated = self.params.zero_stage
        # DeepSpeed keeps fp32 gradients for bf16 weights only from stage 1 on, which computes the same as stage 0.
        stages = [2, 3] if stated == "auto" else [max(stated, int(self._in_bf16))]
        choices = [*map(ZeroConfig, stages), *(ZeroConfig(3, moved) for moved in ("optimizer", "all") if 3 in stages)]
        return [zero for zero in choices if self.offload in ("auto", zero.offload)]

    def _chosen(self) -> ZeroConfig | None:
        if not self.gpus.count:
            return self._choices()[0]
        possible = [zero for zero in self._choices() if self._fits(self.need(zero, self.params.micro_batch_tokens))]
        roomy = [zero for zero in possible if self.need(zero).device <= COMFORTABLE_SHARE * self.gpus.memory]
        return roomy[0] if roomy else min(possible, key=self.need, default=None)

    def _fits(self, need: MemoryNeed) -> bool:
        return need.device <= self.gpus.memory and self.host_bytes(need) <= (self.gpus.host_memory or float("inf"))

    def _remedy(self) -> str:
        for changes in self._savings():
            params = self.params.model_copy(update={key: value for key, value in changes.items() if key != "offload"})
            if TrainingPlan(self.shape, params, "auto", self.gpus, self.ranks, self.has_bf16)._chosen():
                names = {key: "runtime" if key == "offload" else "train" for key in changes}
                flags = (f"--set {names[key]}.{key}={str(value).lower()}" for key, value in changes.items())
                return f"It would fit with `{' '.join(flags)}`."
        return "Set train.backbone to a smaller model, or use larger GPUs."

    def _savings(self) -> Iterator[dict[str, object]]:
        """Parameter changes that save more and more memory, starting with those that do not affect the model."""
        now = self.params.model_dump() | {"offload": self.offload}
        harmless: dict[str, object] = {"zero_stage": "auto", "offload": "auto"}
        steps = [harmless, harmless := harmless | {"gradient_checkpointing": True}]
        steps += [harmless | {"micro_batch_tokens": min(MIN_MICRO_BATCH_TOKENS, self.params.micro_batch_tokens)}]
        steps += [each | {"lora_rank": self.params.lora_rank or LORA_RANK} for each in steps[1:]]
        return ({key: value for key, value in each.items() if now[key] != value} for each in steps)


def local_ranks(processes: int | None, gpus: Gpus) -> int:
    if processes and 0 < gpus.count < processes:
        raise InputError(
            f"runtime.processes is {processes}, and there are {gpus.count} GPUs. Lower it, or make it null."
        )
    return processes or max(gpus.count, 1)
