"""The keys and values of the rollouts that are being sampled, and their attention for one more token."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prmflow.hardware.devices import is_int8, to_device
from prmflow.model.attention import Attend, Scaling
from prmflow.model.prefixes import SlotNumbers, forward

LENGTH_STEP = 16
"""Lengths are rounded up to this, since the CPU's matrix kernels are compiled anew for each shape."""


class KVCache:
    """Stores the preamble once. Every later token has a slot, which all the rollouts that pass through it share."""

    def __init__(self, model: Any, preamble: Tensor) -> None:
        """`preamble` is its keys and values: [layers, 2, key heads, tokens, head size]."""
        self._model, self._preamble = model, preamble
        self._is_fused = preamble.is_cpu and (preamble.dtype == torch.bfloat16 or is_int8(model))
        layers, _, heads, _, size = preamble.shape
        dtype = torch.bfloat16 if self._is_fused else preamble.dtype
        self._kv = [preamble.new_empty(0, 2, heads, size, dtype=dtype) for _ in range(layers)]
        self._rows: list[tuple[int, SlotNumbers]] = []
        """For each rollout: how many of the preamble's tokens it begins with, and the slots of its others."""

    def add(self, start: int, prompt: Tensor) -> int:
        """`prompt` is the keys and values of what follows the preamble's first `start` tokens. Returns its row."""
        self._rows.append((start, slots := self._free_slots(prompt.shape[3])))
        places = to_device(slots, prompt.device)
        for kv, known in zip(self._kv, prompt, strict=True):
            kv.index_copy_(0, places, known.permute(2, 0, 1, 3).to(kv.dtype))
        return len(self._rows) - 1

    def advance(self, branches: Sequence[tuple[int, int]]) -> Tensor:
        """Each is a row and its next token. They become the rows, and their hidden states are returned."""
        self._rows = [self._rows[row] for row, _ in branches]
        if not branches:
            return self._preamble.new_empty(0)
        new = self._free_slots(len(branches))
        self._rows = [(start, np.append(own, slot)) for (start, own), slot in zip(self._rows, new, strict=True)]
        spans = np.array([(start, len(own)) for start, own in self._rows])
        # Padded with a slot that holds numbers, since NaN would survive a weight of 0.
        table = np.repeat(new[:, None], -(-spans[:, 1].max() // LENGTH_STEP) * LENGTH_STEP, 1)
        for row, (_, own) in enumerate(self._rows):
            table[row, : len(own)] = own
        attention = self._fused_attention if self._is_fused else self._padded_attention
        attend = attention(*(to_device(each, self._preamble.device) for each in (table, spans, new)))
        return forward(self._model, [token for _, token in branches], (spans.sum(1) - 1).tolist(), attend)

    def _free_slots(self, count: int) -> SlotNumbers:
        """The first that no row holds, so that no more memory is touched than the rollouts need at once."""
        size = len(self._kv[0])
        is_free = np.ones(size + count, bool)
        for _, own in self._rows:
            is_free[own] = False
        slots = np.flatnonzero(is_free)[:count]
        if count and slots[-1] >= size:
            for layer, kv in enumerate(self._kv):
                self._kv[layer] = kv.new_empty(3 * (size + count) // 2, *kv.shape[1:])
                self._kv[layer][:size] = kv
        return slots

    def _padded_attention(self, table: Tensor, spans: Tensor, new: Tensor) -> Attend:
        (rows, width), shared = table.shape, self._preamble.shape[3]
        positions = torch.arange(max(shared, width), device=table.device)
        masked = torch.cat([positions[:shared] >= spans[:, :1], positions[:width] >= spans[:, 1:]], 1)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scaling: Scaling) -> Tensor:
            self._kv[layer][new] = torch.stack([k, v]).permute(2, 0, 1, 3)
            keys, values = self._kv[layer][table].permute(2, 0, 3, 1, 4)
            common_keys, common_values = self._preamble[layer]
            heads, size = k.shape[0], q.shape[2]
            # Query heads are grouped by their KV head, so keys are never repeated: [heads, group, rows, size].
            q = (q * scaling.factor).reshape(heads, -1, rows, size)
            common = (q.flatten(1, 2) @ common_keys.mT).view(heads, -1, rows, shared).permute(2, 0, 1, 3)
            own = q.permute(2, 0, 1, 3) @ keys.mT
            weights = torch.cat([common, own], 3).masked_fill_(masked[:, None, None], -torch.inf).softmax(3)
            from_common = weights[..., :shared].permute(1, 2, 0, 3).flatten(1, 2) @ common_values
            from_own = (weights[..., shared:] @ values).permute(1, 2, 0, 3)
            return torch.add(from_common.view(-1, rows, size), from_own.flatten(0, 1))

        return attend

    def _fused_attention(self, table: Tensor, spans: Tensor, _: Tensor) -> Attend:
        """One loop reads each rollout's keys where they lie. On a CPU, gathering them takes longer than using them."""
        from prmflow.hardware.kernels import attend_own

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scaling: Scaling) -> Tensor:
            common_keys, common_values = self._preamble[layer].unbind()
            queries = (q * scaling.factor).contiguous().view(len(k), -1, q.shape[2])
            shared, cache = torch.bmm(queries, common_keys.mT).float(), self._kv[layer].view(torch.uint16)
            outputs = shared.new_empty(queries.shape)
            attend_own(queries.float(), torch.stack([k, v]).float(), cache, table, spans, shared, outputs)
            return outputs.to(q.dtype).baddbmm_(shared.to(q.dtype), common_values).view(q.shape)

        return attend
