"""Memory estimates for training, scoring and serving. `tests/hardware/test_memory.py` has measured peaks."""

from typing import Literal, NamedTuple

from prmflow.config.model_stages import TrainParams
from prmflow.hardware.gpus import GB
from prmflow.hardware.shape import ModelShape

CACHE_BYTES = 2 << 30
"""The size of the prefix cache, unless the memory plan gives another."""
TOKENS_PER_PASS = 8192
RUN_TOKENS = 128
"""New tokens attend in runs of at most this many, so that one long sequence does not pad all the others."""
KEYS_PER_PASS = 1 << 17
"""Each run gets a copy of its keys and values, for one layer at a time."""

FP32 = 4
CUDA_BYTES = 1 * GB
"""What a process takes on a GPU before its first tensor: the context, kernels and NCCL's buffers."""

# DeepSpeed's defaults for these are 5e8 to 1e9 elements, and are allocated in full, whatever the model's size.
BUCKET_ELEMENTS = 20_000_000
GATHERED_ELEMENTS = 200_000_000
"""Under ZeRO-3: the most weights that are gathered at once, and that one optimizer call updates."""
ALL_REDUCED_ELEMENTS = 500_000_000
"""Below ZeRO-2, DeepSpeed copies this many gradients at a time, and has no setting for it."""


class ZeroConfig(NamedTuple):
    stage: int
    offload: Literal["none", "optimizer", "all"] = "none"

    def __str__(self) -> str:
        moved = {"none": "", "optimizer": ", with the optimizer offloaded", "all": ", with all weights offloaded"}
        return f"ZeRO-{self.stage}{moved[self.offload]}"


class MemoryNeed(NamedTuple):
    """The bytes that one rank needs on its GPU and in CPU memory."""

    device: int
    host: int = 0


def training_bytes(
    shape: ModelShape, params: TrainParams, zero: ZeroConfig, ranks: int, tokens: int, dtype_bytes: int
) -> MemoryNeed:
    """One rank's peak memory with `tokens` per forward pass. `dtype_bytes` is 2 in bf16 and 4 in fp32."""
    head = shape.head if params.tune_epochs else 0  # Only supervised fine-tuning loads the language model's own.
    held = shape.body + head
    trained = held - shape.embeddings
    if params.lora_rank:
        trained = params.lora_rank * shape.linear_widths + head
    weights, gradients = dtype_bytes * held, FP32 * trained
    # Adam's two moments, and an fp32 copy of the weights, which only plain fp32 training does without.
    optimizer = FP32 * trained * (2 if zero.stage == 0 else 3)
    temporary = _activation_bytes(shape, params, tokens, dtype_bytes)
    all_reduced = FP32 * min(trained, ALL_REDUCED_ELEMENTS)
    if zero.stage == 0:
        return MemoryNeed(weights + gradients + optimizer + temporary + (all_reduced if ranks > 1 else 0))
    if zero.stage == 1:
        temporary += dtype_bytes * trained + all_reduced
        return MemoryNeed(weights + gradients + optimizer // ranks + temporary)
    if zero.stage == 2:
        return MemoryNeed(weights + (gradients + optimizer) // ranks + temporary)

    temporary += dtype_bytes * min(held, max(GATHERED_ELEMENTS, shape.embeddings))
    state = (gradients + optimizer) // ranks
    if zero.offload == "none":
        return MemoryNeed(weights // ranks + state + FP32 * min(trained // ranks, GATHERED_ELEMENTS) + temporary)
    # Beside Adam's moments lie the summed gradients in one buffer, and the weights and their gradients in groups.
    own, group = gradients // ranks, FP32 * min(trained // ranks, GATHERED_ELEMENTS)
    host = 2 * own + _pinned(own) + 2 * own * _pinned(group) // max(group, 1)
    if zero.offload == "optimizer":
        return MemoryNeed(weights // ranks + temporary, host)
    return MemoryNeed(temporary, host + _pinned(weights // ranks))


def _activation_bytes(shape: ModelShape, params: TrainParams, tokens: int, dtype_bytes: int) -> int:
    """The activations stored for the backward pass, plus its working memory."""
    norms = 2 * (FP32 + 2 * dtype_bytes) * shape.hidden
    attention = dtype_bytes * (2 * shape.heads * shape.head_size + 2 * shape.kv_elements)
    if shape.has_softcap:  # Soft-capping has no fused kernel, so attention logits are kept too.
        attention += (FP32 + 2 * dtype_bytes) * shape.heads * min(tokens, params.max_length)
    layer = norms + attention + dtype_bytes * 4 * shape.intermediate
    kept = shape.layers * dtype_bytes * shape.hidden + layer if params.gradient_checkpointing else shape.layers * layer
    logits = (dtype_bytes + 3 * FP32) * shape.vocabulary if params.tune_epochs else 0
    return tokens * (kept + layer // 2 + logits)


def _pinned(size: int) -> int:
    """DeepSpeed pins what it offloads, and torch rounds each pinned buffer up to a power of two."""
    return 1 << (size - 1).bit_length()


def scoring_bytes(shape: ModelShape, dtype_bytes: int, tokens: int = TOKENS_PER_PASS) -> int:
    """Peak memory of scoring whole trees. Only one layer's activations are alive at a time."""
    return dtype_bytes * (shape.weights + tokens * (6 * shape.hidden + 3 * shape.intermediate))


def live_scoring_bytes(shape: ModelShape, dtype_bytes: int) -> int:
    """Peak memory of incremental scoring, less its cache. Each key has a copy, a mask, and logits if capped."""
    masks = RUN_TOKENS * (2 + shape.heads // shape.key_heads)
    products = RUN_TOKENS * shape.heads * 4 if shape.has_softcap else 0
    return scoring_bytes(shape, dtype_bytes) + dtype_bytes * KEYS_PER_PASS * (shape.kv_elements + masks + products)


def cached_tokens(shape: ModelShape, devices: int, bytes_per_gpu: float) -> int:
    """How many tokens' keys and values a server has room for beside its weights. Negative if those do not fit."""
    copies = max(1, devices / shape.key_heads)
    return int(
        (devices * bytes_per_gpu - shape.stored_bytes * shape.weights) / (2 * shape.layers * shape.kv_elements * copies)
    )
