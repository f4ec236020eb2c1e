"""Running a transformers model with our own attention, such as over a trie of tokens.

The private attributes of transformers that say which attention a model supports, and which is in use, are read only
here, since there is no public way to ask. tests/hardware/test_torch_internals.py checks what they give.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import MODEL_MAPPING, AttentionInterface, AttentionMaskInterface

from prmflow.core.progress import note_once
from prmflow.hardware.devices import has_amx, has_bf16, is_int8, to_device

IMPLEMENTATION = "prmflow"
OWN_MASKS = ("doge", "nemotron")
"""These say that their attention can be replaced, and still need the stock mask."""
LONG_CONTEXT = 1024
"""From about this many keys on, attention takes much of a small model's time."""

# A longer run wastes more work on its own masked pairs, and launches fewer kernels.
TREE_RUN_TOKENS = {"cpu": 128, "cuda": 1024}
CACHED_LOGITS = 2**22
"""About as many as a CPU's cache holds between the two products."""
MAX_KEPT_PAIRS = 2**26
"""The masks grow with the square of a path's length. Past this many entries, each is made when a layer needs it."""


class Scaling(NamedTuple):
    """How a layer scales its attention logits."""

    factor: float
    cap: float | None = None
    """The soft cap on them, as in Gemma 2."""


Attend = Callable[[int, Tensor, Tensor, Tensor, Scaling], Tensor]
"""(layer, queries, keys, values, scaling) to outputs. Each tensor is [heads, tokens, head size]."""


Past = dict[int, tuple[Tensor, Tensor]]
"""For each layer, the keys and the values of tokens that were read earlier."""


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


def _fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scaling: Scaling) -> Tensor:
    """`masked_attention` for one sequence in bf16 on a CPU, whose queries are scaled already."""
    from prmflow.hardware.kernels import masked_softmax

    stacked, outputs = q.reshape(k.shape[1], -1, q.shape[3]), []
    heads = max(1, CACHED_LOGITS // (stacked.shape[1] * k.shape[2]))
    for queries, keys, values in zip(stacked.split(heads), k[0].split(heads), v[0].split(heads), strict=True):
        weights = torch.bmm(queries, keys.mT)
        masked_softmax(weights.flatten(0, 1).view(torch.uint16), mask[0, 0].view(torch.uint16))
        outputs.append(torch.bmm(weights, values))
    return torch.cat(outputs).view(*q.shape[:3], v.shape[3])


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
        slower = f"this {config.model_type} model reads each solution from its start, which is slower"
        note_once(f"warning: {slower}, because {obstacle}.")
    return obstacle is None


def attending(model: Any, attend: Attend) -> dict[str, Any]:
    """The keyword arguments that make `model` run one sequence with `attend`. Other calls use SDPA as usual.

    The model keeps the new implementation, since a checkpointed layer runs again in the backward pass.
    """
    if model.config._attn_implementation != IMPLEMENTATION:
        model.config._attn_implementation = IMPLEMENTATION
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


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, AttentionMaskInterface()["sdpa"])


class TreeAttention:
    """Attention over packed tries, whose cost grows with their size times their depth, and not with its square.

    A run of consecutive tokens sees only itself and the ancestors of its first token, so it gets those keys alone.
    """

    def __init__(self, reach: NDArray[Any], model: Any, past: Past | None = None) -> None:
        """Token j attends to token i when i <= j < reach[i]. All attend to `past`, which comes before them."""
        device, is_capped = model.device, getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
        self._is_fused = device.type == "cpu" and has_bf16(device) and not is_capped and is_int8(model)
        self._run, self._past = TREE_RUN_TOKENS[device.type], past
        self.first = first = next(iter(past.values()))[0].shape[1] if past else 0
        reach = np.concatenate([np.full(first, len(reach)), reach]) + first
        self._ends, self._dtype = to_device(reach, device), torch.bfloat16 if self._is_fused else model.dtype
        seen = [np.flatnonzero(reach[: start + self._run] > start) for start in range(first, len(reach), self._run)]
        self._seen = to_device(np.concatenate(seen), device)
        self.widths = [len(keys) for keys in seen]
        """How many keys each run attends to."""
        self._is_one_path = all(keys[-1] == len(keys) - 1 for keys in seen)
        self._kept = list(self._masks()) if sum(self.widths) * self._run <= MAX_KEPT_PAIRS else []
        self._wanted: dict[int, set[int]] = {}

    def only_at(self, layer: int, positions: NDArray[Any]) -> None:
        """Has that layer give zeros for the runs that hold none of these tokens."""
        self._wanted[layer] = set((positions // self._run).tolist())

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scaling: Scaling) -> Tensor:
        if self._past:
            k, v = (torch.cat(pair, 1) for pair in zip(self._past[layer], (k, v), strict=True))
        attend, dtype = masked_attention, q.dtype
        if self._is_fused:
            # A shift that all keys share changes no weight, and logits near 0 keep more of their precision in bf16.
            attend, (q, k, v) = _fused_attention, map(Tensor.bfloat16, (q * scaling.factor, k - k.mean(1, True), v))
        masks, wanted = self._kept or self._masks(), self._wanted.get(layer, range(len(self.widths)))
        runs = zip(q[None].split(self._run, 2), self._gathered(k), self._gathered(v), masks, strict=True)
        outputs = [
            attend(*run, scaling)[0] if number in wanted else v.new_zeros(*run[0].shape[1:3], v.shape[2])
            for number, run in enumerate(runs)
        ]
        return torch.cat(outputs, 1).to(dtype)

    def _masks(self) -> Iterable[Tensor]:
        places = torch.arange(self.first, len(self._ends), device=self._ends.device)[:, None]
        for queries, keys in zip(torch.split(places, self._run), torch.split(self._seen, self.widths), strict=True):
            yield blocking(((keys > queries) | (self._ends[keys] <= queries))[None, None], self._dtype)

    def _gathered(self, states: Tensor) -> Iterable[Tensor]:
        """The keys or values that each run sees."""
        states = states.contiguous()  # Or each gather would make such a copy.
        if self._is_one_path and not states.requires_grad:
            return (states[None, :, :width] for width in self.widths)
        # All at once, they grow with the square of a long log.
        if (states.is_cpu or not self._kept) and not states.requires_grad:
            return (states.index_select(1, seen)[None] for seen in torch.split(self._seen, self.widths))
        # One gather for all runs, since the backward pass of each gather fills a whole tensor.
        return torch.split(states.index_select(1, self._seen)[None], self.widths, 2)
