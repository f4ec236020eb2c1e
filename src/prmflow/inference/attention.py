"""Runs a transformers model with a custom attention function, through the library's AttentionInterface.

The private attributes of transformers that prmflow uses are all here. It has no public way to ask a model's class
what attention it supports, or which is in use. tests/inference/test_torch_internals.py checks what they give.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import MODEL_MAPPING, AttentionInterface, AttentionMaskInterface

from prmflow.core.progress import note
from prmflow.inference.hardware import has_amx

NAME = "prmflow"
OWN_MASKS = ("doge", "nemotron")
"""These say that their attention can be replaced, and still need the stock mask."""
LONG_CONTEXT = 1024
"""From about this many keys on, attention takes much of a small model's time."""


class Scaling(NamedTuple):
    """How a layer scales its attention logits."""

    factor: float
    cap: float | None = None
    """The soft cap on them, as in Gemma 2."""


Attend = Callable[[int, Tensor, Tensor, Tensor, Scaling], Tensor]
"""(layer, queries, keys, values, scaling) to outputs. Each tensor is [heads, tokens, head size]."""


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Turns off cuDNN attention, torch's default from Hopper on, which compiles a plan for each new shape."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


def masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scaling: Scaling) -> Tensor:
    """Each is [batch, heads, tokens, head size], and `mask`, which is added, is [batch, 1, queries, keys]."""
    # Query heads are grouped by their KV head. No key is repeated, and the fused kernels can take the mask.
    stacked, mask = q.reshape(*k.shape[:2], -1, q.shape[3]), mask.repeat(1, 1, q.shape[1] // k.shape[1], 1)
    if scaling.cap:  # No fused kernel has a soft cap.
        products = (stacked @ k.mT * (scaling.factor / scaling.cap)).tanh() * scaling.cap
        output = (products + mask).softmax(3, dtype=torch.float32).to(v.dtype) @ v
    elif q.is_cpu and len(q) == 1 and _is_faster_unfused(q, k):
        output = torch.baddbmm(mask[0], stacked[0], k[0].mT, alpha=scaling.factor).softmax(2) @ v[0]
    else:
        output = scaled_dot_product_attention(stacked, k, v, mask, scale=scaling.factor)
    return output.reshape(*q.shape[:3], v.shape[3])


def _is_faster_unfused(q: Tensor, k: Tensor) -> bool:
    """On a CPU the fused kernel has a slow backward pass, and without AMX it gains nothing from bf16."""
    return q.requires_grad or (q.dtype == torch.bfloat16 and k.shape[2] > LONG_CONTEXT and not has_amx())


def blocking(blocked: Tensor, dtype: torch.dtype) -> Tensor:
    """The additive attention mask that hides the pairs which are true in `blocked`."""
    return torch.zeros_like(blocked, dtype=dtype).masked_fill_(blocked, torch.finfo(dtype).min)


def obstacle_to_sharing(config: Any, length: int) -> str | None:
    """Why branches of `length` tokens cannot share a sequence, or None if they can.

    Every layer must attend to all the tokens, and know their order from `position_ids` alone. Recurrent layers would
    mix the branches, and ALiBi takes distances from the place in the row.
    """
    config = config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or ["sliding_attention"])
    window, model_class = getattr(config, "sliding_window", None), MODEL_MAPPING.get(type(config), None)
    # Earlier releases of transformers mark a recurrent model as stateful, and later ones list its layer types.
    if getattr(model_class, "_is_stateful", False) or not layers <= {"full_attention", "sliding_attention"}:
        return "it has layers other than full attention"
    is_plain = getattr(model_class, "_supports_sdpa", False) or getattr(config, "attn_logit_softcapping", None)
    if not (is_plain and getattr(model_class, "_supports_attention_backend", False)) or config.model_type in OWN_MASKS:
        return "its attention cannot be replaced"
    if length > (switch := rope_switch(config)):
        return f"its positions change their scale after {switch} tokens"
    if window and "sliding_attention" in layers and length > window:
        return f"its window ends at {window} tokens"
    return None


def rope_switch(config: Any) -> float:
    """The length past which LongRoPE gives all tokens of a forward pass other positions. Infinite for other models."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return math.inf if rope.get("short_factor") == rope.get("long_factor") else rope["original_max_position_embeddings"]


def shares_prefixes(config: Any, length: int, quietly: bool = False) -> bool:
    """Whether the model can share prefixes between sequences. If not, this warns once."""
    if (obstacle := obstacle_to_sharing(config, length)) and not quietly:
        _warn(config.model_type, obstacle)
    return obstacle is None


@cache
def _warn(model_type: str, obstacle: str) -> None:
    note(f"warning: this {model_type} model reads each solution from its start, which is slower, because {obstacle}.")


def attending(model: Any, attend: Attend) -> dict[str, Any]:
    """The keyword arguments that make `model` run one sequence with `attend`. Other calls use SDPA as usual.

    The model keeps the new implementation, since a checkpointed layer runs again in the backward pass.
    """
    if model.config._attn_implementation != NAME:
        model.config._attn_implementation = NAME
    # transformers builds no mask where it is given one, and with an empty one no stock attention can run by mistake.
    return {"attend": attend, "attention_mask": torch.empty(1, 1, 0, 0, device=model.device), "use_cache": False}


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, attend: Attend | None = None, **options: Any
) -> Any:
    scaling = Scaling(options.get("scaling") or q.shape[3] ** -0.5, options.get("softcap"))
    if attend is not None:
        return attend(module.layer_idx, q[0], k[0], v[0], scaling).transpose(0, 1).contiguous()[None], None
    if not scaling.cap:
        return AttentionInterface()["sdpa"](module, q, k, v, attention_mask, **options)
    if (mask := attention_mask) is None:  # transformers leaves out a mask that is only causal.
        mask = q.new_ones(1, 1, q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    return masked_attention(q, k, v, blocking(~mask, q.dtype), scaling).transpose(1, 2), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
