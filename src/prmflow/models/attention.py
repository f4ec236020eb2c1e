"""Lending a transformers model another attention for one call, through the library's attention interface."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

Attend = Callable[[int, Tensor, Tensor, Tensor, float | None], Tensor]
"""(layer, queries, keys, values, scale) to outputs. Each tensor is [heads, tokens, head size]."""

NAME = "prmflow"


def attending(model: Any, attend: Attend) -> dict[str, Any]:
    """The arguments under which `model` reads one sequence with `attend`. A call without them is as before.

    The model keeps the new implementation, since a checkpointed layer runs again in the backward pass.
    """
    if model.config._attn_implementation != NAME:
        model.config._attn_implementation = NAME
    # transformers builds no mask where it is given one, and with an empty one no stock attention can run by mistake.
    return {"attend": attend, "attention_mask": torch.empty(1, 1, 0, 0, device=model.device), "use_cache": False}


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, attend: Attend | None = None, **options: Any
) -> Any:
    if attend is None:
        return AttentionInterface()["sdpa"](module, q, k, v, *rest, **options)
    return attend(module.layer_idx, q[0], k[0], v[0], options.get("scaling")).transpose(0, 1)[None], None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
