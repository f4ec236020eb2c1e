"""A token trie laid out as one sequence, so that a prefix shared by many solutions is computed once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from prmflow.inference.prefixes import Tokens, shared_length

Mark = tuple[int, int]
"""A token's position, and the caller's number for the score that is read there."""


@dataclass(frozen=True, slots=True)
class Row:
    """A trie in depth-first order. Token j attends to token i when i <= j < reach[i]."""

    tokens: NDArray[np.int32]
    depths: NDArray[np.int32]
    reach: NDArray[np.int32]
    marks: NDArray[np.int64]  # [marks, 2]

    def __len__(self) -> int:
        return len(self.tokens)


Bundle = Sequence[Row]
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

    def row(self) -> Row:
        self._close_branch(0)
        tokens, depths, reach = np.array([self.tokens, self.depths, self.reach], np.int32)
        return Row(tokens, depths, reach, np.array(self.marks, np.int64).reshape(-1, 2))

    def _close_branch(self, depth: int) -> None:
        while len(self.branch) > depth:
            self.reach[self.branch.pop()] = len(self.tokens)


def pack(paths: Iterable[tuple[Tokens, Sequence[Mark]]], capacity: int, branching: bool) -> list[Row]:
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
