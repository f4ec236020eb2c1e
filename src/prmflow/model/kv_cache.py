"""The keys and values of the rollouts that are being sampled, and their attention for one more token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from prmflow.model.attention import Attend, Scaling
from prmflow.model.prefixes import forward

SLOTS_STEP = 16


class KVCache:
    """Stores the shared preamble once, and has a slot for the rest of each rollout."""

    length_step = 16
    """Lengths are rounded up to this, since the CPU's matrix kernels are compiled anew for each shape."""
    dtype: torch.dtype | None = None

    def __init__(self, model: Any, preamble: Tensor) -> None:
        """`preamble` is its keys and values: [layers, 2, key heads, tokens, head size]."""
        self._model, self._preamble = model, preamble
        layers, _, heads, _, head_size = preamble.shape
        self._kv = [preamble.new_zeros(2, 0, heads, 0, head_size, dtype=self.dtype) for _ in range(layers)]
        self._buffers = [kv.flatten() for kv in self._kv]
        self._starts: list[int] = []
        """How many of the preamble's tokens each rollout begins with."""
        self._lengths: list[int] = []

    def add(self, start: int, prompt: Tensor) -> int:
        """`prompt` is the keys and values of what follows the preamble's first `start` tokens. Returns its slot."""
        slot, length = len(self._lengths), prompt.shape[3]
        self._resize(slot + 1, max([length, *self._lengths]))
        for kv, known in zip(self._kv, prompt, strict=True):
            kv[:, slot, :, :length] = known
        self._starts.append(start)
        self._lengths.append(length)
        return slot

    def branch(self, parents: Sequence[int]) -> list[int]:
        """Gives each entry a slot with the content of that slot, and drops all others. Those in use stay one slice."""
        heirs = {parent: entry for entry, parent in enumerate(parents) if parent < len(parents)}
        free = (slot for slot in range(len(parents)) if slot not in heirs)
        slots = [parent if heirs.get(parent) == entry else next(free) for entry, parent in enumerate(parents)]
        if moves := [(parent, slot) for parent, slot in zip(parents, slots, strict=True) if parent != slot]:
            self._resize(max(len(parents), len(self._lengths)), max(self._lengths))
            sources, targets = torch.tensor(moves, device=self._preamble.device).T
            for kv in self._kv:
                kv.index_copy_(1, targets, kv.index_select(1, sources))
        by_slot = [parent for _, parent in sorted(zip(slots, parents, strict=True))]
        self._starts, self._lengths = ([each[parent] for parent in by_slot] for each in (self._starts, self._lengths))
        return slots

    def advance(self, tokens: Sequence[int]) -> Tensor:
        """Runs one more token in each slot, and returns the hidden states, [slots, hidden size]."""
        self._resize(len(tokens), max(self._lengths))
        spans = torch.tensor([self._starts, self._lengths], device=self._preamble.device)
        positions = [start + length for start, length in zip(self._starts, self._lengths, strict=True)]
        hidden = forward(self._model, tokens, positions, self._attention(spans))
        self._lengths = [length + 1 for length in self._lengths]
        return hidden

    def _attention(self, spans: Tensor) -> Attend:
        starts, lengths = spans
        rows, shared, width = len(starts), self._preamble.shape[3], self._kv[0].shape[3]
        slots, positions = (torch.arange(count, device=starts.device) for count in (rows, max(shared, width)))
        masked = torch.cat([positions[:shared] >= starts[:, None], positions[:width] > lengths[:, None]], 1)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scaling: Scaling) -> Tensor:
            keys, values = self._kv[layer][:, :rows]
            keys[slots, :, lengths], values[slots, :, lengths] = k.transpose(0, 1), v.transpose(0, 1)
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

    def _resize(self, rows: int, length: int) -> None:
        """Resizes the slots to just over `length`, since a slice of wider ones would be copied for each matmul.

        The memory itself is kept, since touching fresh pages costs more than the copy.
        """
        _, count, heads, old, size = self._kv[0].shape
        width, used = (length // self.length_step + 1) * self.length_step, len(self._lengths)
        if width != old or rows > count:
            # Only for the rollouts there are: a whole batch as wide as one long straggler would fill the memory.
            count = (rows // SLOTS_STEP + 1) * SLOTS_STEP
            elements, kept = 2 * count * heads * width * size, min(width, old)
            for layer, kv in enumerate(self._kv):
                in_use = kv[:, :used, :, :kept].clone()
                if len(self._buffers[layer]) < elements:
                    self._buffers[layer] = kv.new_zeros(3 * elements // 2)
                self._kv[layer] = self._buffers[layer][:elements].view(2, count, heads, width, size)
                self._kv[layer][:, :used, :, :kept] = in_use


class FusedKVCache(KVCache):
    """For a model in int8. One loop reads each rollout's keys where they lie, with no padding, mask or copy."""

    length_step, dtype = 64, torch.bfloat16

    def _attention(self, spans: Tensor) -> Attend:
        from prmflow.hardware.kernels import attend_own

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scaling: Scaling) -> Tensor:
            common_keys, common_values = self._preamble[layer].unbind()
            queries = (q * scaling.factor).contiguous().view(len(k), -1, q.shape[2])
            shared, outputs = torch.bmm(queries, common_keys.mT), torch.empty_like(queries)
            attend_own(
                queries, torch.stack([k, v]), self._kv[layer].view(torch.uint16), spans, shared, outputs
            )
            return outputs.baddbmm_(shared, common_values).view(q.shape)

        return attend
