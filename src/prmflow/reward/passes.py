"""Batching packed rows, and running the forward pass that gives the logits at their marks."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from prmflow.inference.attention import attending
from prmflow.inference.hardware import to_device
from prmflow.inference.tree_attention import TreeAttention
from prmflow.reward.packing import Bundle, Row


def batches(bundles: Iterable[Bundle], capacity: int, branching: bool) -> Iterator[list[Row]]:
    """Groups bundles into batches of up to `capacity` tokens, of which at most a tenth is padding."""
    batch: list[Row] = []
    for bundle in sorted(bundles, key=lambda rows: max(map(len, rows)), reverse=True):
        sizes = [len(row) for row in (*batch, *bundle)]
        padded = sum(sizes) if branching else max(sizes) * len(sizes)
        if batch and (padded > capacity or sum(sizes) < 0.9 * padded):
            yield batch
            batch = []
        batch += bundle
    if batch:
        yield batch


def marked_logits(
    network: Any, rows: Sequence[Row], branching: bool, engine: Any = None
) -> tuple[Tensor, NDArray[np.int64]]:
    """The fp32 logits at the rows' marks, [marks, classes], and those marks' numbers. `engine` may wrap `network`."""
    inputs, positions, numbers = model_inputs(network, rows, branching)
    return (engine or network)(**inputs).logits.flatten(0, 1)[positions].float(), numbers


def model_inputs(
    network: Any, rows: Sequence[Row], branching: bool
) -> tuple[dict[str, Any], Tensor, NDArray[np.int64]]:
    """The inputs of one forward pass, the marks' positions among its tokens, and the marks' numbers."""
    inputs, starts = (_end_to_end if branching else _padded)(network, rows)
    positions = np.concatenate([start + row.marks[:, 0] for start, row in zip(starts, rows, strict=True)])
    return inputs, to_device(positions, network.device), np.concatenate([row.marks[:, 1] for row in rows])


def _end_to_end(network: Any, rows: Sequence[Row]) -> tuple[dict[str, Any], list[int]]:
    """The inputs of one sequence, and where in it each row starts."""
    starts = np.cumsum([0, *map(len, rows[:-1])]).tolist()
    parts = [(row.tokens, row.depths, start + row.reach) for start, row in zip(starts, rows, strict=True)]
    table = np.concatenate(parts, axis=1, dtype=np.int64)
    tokens, depths = to_device(table[:2, None], network.device)
    attend = TreeAttention(table[2], network.device, network.dtype)
    return {"input_ids": tokens, "position_ids": depths} | attending(network, attend), starts


def _padded(network: Any, rows: Sequence[Row]) -> tuple[dict[str, Any], list[int]]:
    """Pads the rows into a batch. Padding on the right needs no mask under causal attention."""
    width = max(map(len, rows))
    grid = np.zeros((len(rows), width), np.int64)
    for index, row in enumerate(rows):
        grid[index, : len(row)] = row.tokens
    inputs = {"input_ids": to_device(grid, network.device), "use_cache": False}
    return inputs, list(range(0, grid.size, width))
