"""A token trie as one sequence, so that a shared prefix is computed once, and the forward pass over such rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prmflow.hardware.devices import to_device
from prmflow.model.attention import Past, TreeAttention, attending, rope_switch, shares_prefixes, without_cudnn
from prmflow.model.classifier import blocks_of
from prmflow.model.preambles import Preambles
from prmflow.model.prefixes import Tokens, shared_length

Mark = tuple[int, int]
"""A token's position, and the caller's number for the score that is read there."""

MarkedPath = tuple[Tokens, Sequence[Mark]]

Outputs = Callable[[dict[str, Any], Tensor], Tensor]
"""Takes a forward pass's inputs and token positions, and returns one row per position."""


@dataclass(frozen=True, slots=True)
class PackedRow:
    """A trie in depth-first order. Token j attends to token i when i <= j < reach[i]."""

    tokens: NDArray[np.int32]
    depths: NDArray[np.int32]
    reach: NDArray[np.int32]
    marks: NDArray[np.int64]  # [marks, 2]

    def __len__(self) -> int:
        return len(self.tokens)


Bundle = Sequence[PackedRow]
"""Rows that must go through the model together."""


@dataclass
class _Trie:
    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    reach: list[int] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    branch: list[int] = field(default_factory=list)
    """The positions in `tokens` of the most recently added path."""

    def add(self, path: Tokens, shared: int, marks: Iterable[Mark]) -> None:
        self._close_branch(shared)
        self.branch += range(len(self.tokens), len(self.tokens) + len(path) - shared)
        self.tokens += path[shared:]
        self.depths += range(shared, len(path))
        self.reach += [0] * (len(path) - shared)
        self.marks += [(self.branch[depth], number) for depth, number in marks]

    def row(self) -> PackedRow:
        self._close_branch(0)
        tokens, depths, reach = np.array([self.tokens, self.depths, self.reach], np.int32)
        return PackedRow(tokens, depths, reach, np.array(self.marks, np.int64).reshape(-1, 2))

    def _close_branch(self, depth: int) -> None:
        while len(self.branch) > depth:
            self.reach[self.branch.pop()] = len(self.tokens)


def pack(paths: Iterable[MarkedPath], capacity: int, branching: bool) -> list[PackedRow]:
    """Lays paths into rows of up to `capacity` tokens. A longer path gets a row of its own, and is never cut.

    Without `branching`, a row holds one path and its prefixes, which any causal model can read.
    """
    rows, trie = [], _Trie()
    previous: Tokens = ()
    # Sorted paths are the trie's depth-first order: each shares the most with the one before it.
    for path, marks in sorted(paths, key=lambda entry: entry[0]):
        shared = shared_length(previous, path)
        is_one_path = shared == len(trie.tokens)
        if not is_one_path and (not branching or len(trie.tokens) + len(path) - shared > capacity):
            rows.append(trie.row())
            trie, shared = _Trie(), 0
        trie.add(path, shared, marks)
        previous = path
    return [*rows, trie.row()] if trie.tokens else rows


def batches(bundles: Iterable[Bundle], capacity: int, branching: bool) -> Iterator[list[PackedRow]]:
    """Groups bundles into batches of up to `capacity` tokens, of which at most a tenth is padding."""
    batch: list[PackedRow] = []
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
    network: Any, rows: Sequence[PackedRow], branching: bool, engine: Any = None
) -> tuple[Tensor, NDArray[np.int64]]:
    """The fp32 logits at the rows' marks, [marks, classes], and those marks' numbers. `engine` may wrap `network`."""
    inputs, positions, numbers = _model_inputs(network, rows, branching)
    return logits_at(engine or network, inputs, positions).float(), numbers


def logits_at(network: Any, inputs: dict[str, Any], positions: Tensor) -> Tensor:
    logits: Tensor = network(**inputs).logits
    return logits.flatten(0, 1)[positions]


def _model_inputs(
    network: Any, rows: Sequence[PackedRow], branching: bool, past: Past | None = None
) -> tuple[dict[str, Any], Tensor, NDArray[np.int64]]:
    """The inputs of one forward pass, the marks' positions among its tokens, and the marks' numbers."""
    device = network.device
    if branching:  # The rows lie end to end, in one sequence.
        starts = np.cumsum([0, *map(len, rows[:-1])]).tolist()
        parts = [(row.tokens, row.depths, start + row.reach) for start, row in zip(starts, rows, strict=True)]
        table = np.concatenate(parts, axis=1, dtype=np.int64)
        tokens, depths = to_device(table[:2, None], device)
        attend = TreeAttention(table[2], network, past)
        inputs = {"input_ids": tokens, "position_ids": depths + attend.first} | attending(network, attend)
    else:  # Padding on the right needs no mask under causal attention.
        grid = np.zeros((len(rows), max(map(len, rows))), np.int64)
        for index, row in enumerate(rows):
            grid[index, : len(row)] = row.tokens
        starts = range(0, grid.size, grid.shape[1])
        inputs = {"input_ids": to_device(grid, device), "use_cache": False}
    positions = np.concatenate([start + row.marks[:, 0] for start, row in zip(starts, rows, strict=True)])
    return inputs, to_device(positions, device), np.concatenate([row.marks[:, 1] for row in rows])


def span_means(
    network: Any,
    sequences: Sequence[tuple[Tokens, Sequence[range]]],
    outputs: Outputs,
    batch_tokens: int,
    preambles: Preambles,
) -> Tensor:
    """One fp32 row for each span of each sequence, in order. Shared prefixes are computed once."""
    numbers = count()
    paths = [
        (tokens, [(position, number) for span, number in zip(spans, numbers, strict=False) for position in span])
        for tokens, spans in sequences
    ]
    sizes = torch.tensor([len(span) for _, spans in sequences for span in spans])
    sums = None
    for batch, branching, past in _passes(network, paths, batch_tokens, preambles):
        inputs, positions, marks = _model_inputs(network, batch, branching, past)
        with without_cudnn(), _last_layer_only_at(network, inputs, positions):
            own = outputs(inputs, positions).float().cpu()
        if sums is None:
            sums = torch.zeros(len(sizes), own.shape[1])
        sums.index_add_(0, torch.from_numpy(marks), own)
    assert sums is not None
    return sums / sizes[:, None]


def _passes(
    network: Any, paths: Sequence[MarkedPath], batch_tokens: int, preambles: Preambles
) -> Iterator[tuple[list[PackedRow], bool, Past | None]]:
    """The rows of each forward pass, whether they may branch, and the preamble that they follow."""
    switch = rope_switch(network.config)
    # Paths on the two sides of LongRoPE's switch never share a forward pass.
    sides = [path for path in paths if len(path[0]) <= switch], [path for path in paths if len(path[0]) > switch]
    for side in filter(None, sides):
        branching = shares_prefixes(network.config, max(len(tokens) for tokens, _ in side))
        leads = [tokens[: min(marks)[0]] if branching and marks else () for tokens, marks in side]
        for known, past, members in preambles.groups(network, leads):
            own = [(side[each][0][known:], [(at - known, mark) for at, mark in side[each][1]]) for each in members]
            rows = pack(own, max(batch_tokens, 2 * max(len(tokens) for tokens, _ in own)), branching)
            yield from ((batch, branching, past) for batch in batches([[row] for row in rows], batch_tokens, branching))


@contextmanager
def _last_layer_only_at(network: Any, inputs: dict[str, Any], positions: Tensor) -> Iterator[None]:
    """No later layer reads the last one's outputs, so its attention and its MLP leave out the tokens with no mark."""
    blocks = blocks_of(network.base_model) if "attend" in inputs and positions.is_cpu else None
    mlp: Any = getattr(blocks[-1], "mlp", None) if blocks else None
    if not blocks or not hasattr(mlp, "down_proj"):
        yield
        return
    read, length = positions.unique(), inputs["input_ids"].shape[1]
    inputs["attend"].only_at(len(blocks) - 1, read.numpy())

    def spread(_: Any, __: Any, output: Tensor) -> Tensor:
        return output.new_zeros(1, length, output.shape[2]).index_copy_(1, read, output)

    with mlp.register_forward_pre_hook(lambda _, given: given[0][:, read]), mlp.register_forward_hook(spread):
        yield
