"""The KV cache for decoding. The shared preamble is stored once, and each rollout has a slot for the rest."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from prmflow.inference.attention import Scaling
from prmflow.inference.prefixes import forward

# Lengths are rounded up to this, since the CPU's matrix kernels are compiled anew for each shape.
LENGTH_STEP = 16
SLOTS_STEP = 16


class KVCache:
    def __init__(self, model: Any, preamble: Tensor) -> None:
        """`preamble` is its keys and values: [layers, 2, key heads, tokens, head size]."""
        self._model, self._preamble = model, preamble
        layers, _, heads, _, head_size = preamble.shape
        self._kv = [preamble.new_zeros(2, 0, heads, 0, head_size) for _ in range(layers)]
        self._buffers = [kv.flatten() for kv in self._kv]
        self._starts: list[int] = []
        """How many of the preamble's tokens each rollout begins with."""
        self._lengths: list[int] = []

    def add(self, start: int, prompt: Tensor) -> None:
        """`prompt` is the keys and values of what follows the preamble's first `start` tokens."""
        length = prompt.shape[3]
        self._resize(max([length, *self._lengths]))
        for kv, known in zip(self._kv, prompt, strict=True):
            kv[:, len(self._lengths), :, :length] = known
        self._starts.append(start)
        self._lengths.append(length)

    def remove(self, slot: int) -> None:
        """Moves the last rollout into the gap, so that the slots in use stay one slice."""
        start, length = self._starts.pop(), self._lengths.pop()
        if slot < len(self._lengths):
            for kv in self._kv:
                kv[:, slot, :, :length] = kv[:, len(self._lengths), :, :length]
            self._starts[slot], self._lengths[slot] = start, length

    def advance(self, tokens: Sequence[int]) -> Tensor:
        """Runs one more token of each rollout, and returns the hidden states, [rollouts, hidden size]."""
        rows, shared = len(tokens), self._preamble.shape[3]
        width, device = self._resize(max(self._lengths)), self._preamble.device
        starts, lengths, slots = torch.tensor([self._starts, self._lengths, range(rows)], device=device)
        positions = torch.arange(max(shared, width), device=device)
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

        hidden = forward(self._model, tokens, (starts + lengths).tolist(), attend)
        self._lengths = [length + 1 for length in self._lengths]
        return hidden

    def _resize(self, length: int) -> int:
        """Resizes the slots to just over `length`, since a slice of wider ones would be copied for each matmul.

        The memory itself is kept, since touching fresh pages costs more than the copy.
        """
        _, count, heads, old, size = self._kv[0].shape
        width, rows = (length // LENGTH_STEP + 1) * LENGTH_STEP, len(self._lengths)
        if width != old or rows >= count:
            # Only for the rollouts there are: a whole batch as wide as one long straggler would fill the memory.
            count = (rows // SLOTS_STEP + 1) * SLOTS_STEP
            elements, kept = 2 * count * heads * width * size, min(width, old)
            for layer, kv in enumerate(self._kv):
                in_use = kv[:, :rows, :, :kept].clone()
                if len(self._buffers[layer]) < elements:
                    self._buffers[layer] = kv.new_zeros(3 * elements // 2)
                self._kv[layer] = self._buffers[layer][:elements].view(2, count, heads, width, size)
                self._kv[layer][:, :rows, :, :kept] = in_use
        return width
