"""Tree attention over tries of tokens in depth-first order. It never computes a fully masked block.

A run of consecutive tokens sees only itself and the ancestors of its first token. So each run attends to those keys
alone, and the cost grows with the tries' size times their depth, where a full mask would cost its square.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prmflow.inference.attention import Scaling, blocking, masked_attention
from prmflow.inference.hardware import to_device

# A longer run wastes more work on its own masked pairs, and launches fewer kernels.
RUN_TOKENS = {"cpu": 128, "cuda": 1024}


class TreeAttention:
    def __init__(self, reach: NDArray[Any], device: torch.device, dtype: torch.dtype) -> None:
        """Token j attends to token i when i <= j < reach[i]."""
        self._run = RUN_TOKENS[device.type]
        self._masks, seen = [], []
        ends = to_device(reach, device)
        for start in range(0, len(reach), self._run):
            end = min(start + self._run, len(reach))
            seen.append(keys := to_device(np.flatnonzero(reach[:end] > start), device))
            queries = torch.arange(start, end, device=device)[:, None]
            blocked = (keys > queries) | (ends[keys] <= queries)
            self._masks.append(blocking(blocked[None, None], dtype))
        self._seen = torch.cat(seen)
        self.widths = [len(keys) for keys in seen]
        """How many keys each run attends to."""

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scaling: Scaling) -> Tensor:
        runs = zip(q[None].split(self._run, 2), self._gathered(k), self._gathered(v), self._masks, strict=True)
        return torch.cat([masked_attention(*run, scaling)[0] for run in runs], 1)

    def _gathered(self, states: Tensor) -> Iterable[Tensor]:
        """The keys or values that each run sees."""
        if states.is_cpu and not states.requires_grad:  # All at once, they grow with the square of a long log.
            return (states.index_select(1, seen)[None] for seen in torch.split(self._seen, self.widths))
        # One gather for all runs, since the backward pass of each gather fills a whole tensor.
        return torch.split(states.index_select(1, self._seen)[None], self.widths, 2)
