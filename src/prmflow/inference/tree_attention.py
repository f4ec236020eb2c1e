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
MAX_KEPT_PAIRS = 2**26
"""The masks grow with the square of a path's length. Past this many entries, each is made when a layer needs it."""


class TreeAttention:
    def __init__(self, reach: NDArray[Any], device: torch.device, dtype: torch.dtype) -> None:
        """Token j attends to token i when i <= j < reach[i]."""
        self._run = RUN_TOKENS[device.type]
        self._ends, self._dtype = to_device(reach, device), dtype
        seen = [np.flatnonzero(reach[: start + self._run] > start) for start in range(0, len(reach), self._run)]
        self._seen = to_device(np.concatenate(seen), device)
        self.widths = [len(keys) for keys in seen]
        """How many keys each run attends to."""
        self._kept = list(self._masks()) if sum(self.widths) * self._run <= MAX_KEPT_PAIRS else []

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scaling: Scaling) -> Tensor:
        masks = self._kept or self._masks()
        runs = zip(q[None].split(self._run, 2), self._gathered(k), self._gathered(v), masks, strict=True)
        return torch.cat([masked_attention(*run, scaling)[0] for run in runs], 1)

    def _masks(self) -> Iterable[Tensor]:
        places = torch.arange(len(self._ends), device=self._ends.device)[:, None]
        for queries, keys in zip(torch.split(places, self._run), torch.split(self._seen, self.widths), strict=True):
            yield blocking(((keys > queries) | (self._ends[keys] <= queries))[None, None], self._dtype)

    def _gathered(self, states: Tensor) -> Iterable[Tensor]:
        """The keys or values that each run sees."""
        # All at once, they grow with the square of a long log.
        if (states.is_cpu or not self._kept) and not states.requires_grad:
            return (states.index_select(1, seen)[None] for seen in torch.split(self._seen, self.widths))
        # One gather for all runs, since the backward pass of each gather fills a whole tensor.
        return torch.split(states.index_select(1, self._seen)[None], self.widths, 2)
