"""Slot allocation for the prefix cache. A token has one slot, however many sequences share it."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from operator import attrgetter, itemgetter

import numpy as np
from numpy.typing import NDArray

Tokens = tuple[int, ...]
SlotNumbers = NDArray[np.int64]

_BY_TOKENS = attrgetter("tokens")


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


@dataclass(frozen=True, eq=False)
class CachedSequence:
    tokens: Tokens
    slots: SlotNumbers


class TokenCache:
    """Allocates slots, and evicts the least recently used sequences. Prefixes are shared only within a family."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._ref_counts = np.zeros(size, np.int32)
        """For each slot: how many cached sequences hold it, and one more if it is pinned."""
        self._pinned, self._pinned_count = np.zeros(size, bool), 0
        # A stack, since a GPU's cache has up to a million slots, and searching them takes longer than scoring a step.
        self._free, self._free_count = np.arange(size)[::-1].copy(), size
        self._sorted: dict[Hashable, list[CachedSequence]] = {}
        self._families: OrderedDict[CachedSequence, Hashable] = OrderedDict()
        self.preamble = CachedSequence((), np.zeros(0, np.int64))
        """Any family may start from it, and it is never evicted."""

    def longest_prefix(self, family: Hashable, tokens: Tokens) -> SlotNumbers:
        """The slots of the longest prefix of `tokens` that is cached."""
        siblings = self._sorted.get(family, [])
        index = bisect_left(siblings, tokens, key=_BY_TOKENS)
        # In sorted order, a neighbour shares the most.
        nearest = [self.preamble, *siblings[max(index - 1, 0) : index + 1]]
        length, sequence = max(((shared_length(each.tokens, tokens), each) for each in nearest), key=itemgetter(0))
        if sequence in self._families:
            self._families.move_to_end(sequence)
        return sequence.slots[:length]

    def has_room(self, tokens: int) -> bool:
        return self._pinned_count + len(self.preamble.slots) + tokens <= self.size

    def allocate(self, family: Hashable, tokens: Tokens, cached: SlotNumbers) -> CachedSequence:
        """Allocates slots for the tokens after the `cached` ones, and pins all of the sequence's until `release`."""
        self._pin(cached)
        needed = len(tokens) - len(cached)
        if not needed:
            return CachedSequence(tokens, cached)
        while self._free_count < needed:
            self._evict(next(iter(self._families)))
        self._free_count -= needed
        self._pin(new := self._free[self._free_count : self._free_count + needed][::-1])
        sequence = CachedSequence(tokens, np.concatenate([cached, new]))
        self._insert(family, sequence)
        return sequence

    def release(self) -> None:
        self._drop(np.flatnonzero(self._pinned))
        self._pinned[:], self._pinned_count = False, 0

    def keep_as_preamble(self, sequence: CachedSequence) -> None:
        self.preamble = sequence
        self._ref_counts[sequence.slots] += 1

    def clear(self) -> None:
        for sequence in list(self._families):
            self._evict(sequence)

    def _pin(self, slots: SlotNumbers) -> None:
        slots = slots[~self._pinned[slots]]
        self._pinned[slots] = True
        self._ref_counts[slots] += 1
        self._pinned_count += len(slots)

    def _drop(self, slots: SlotNumbers) -> None:
        self._ref_counts[slots] -= 1
        freed = slots[self._ref_counts[slots] == 0]
        self._free[self._free_count : self._free_count + len(freed)] = freed[::-1]
        self._free_count += len(freed)

    def _insert(self, family: Hashable, sequence: CachedSequence) -> None:
        siblings = self._sorted.get(family, [])
        if (index := bisect_left(siblings, sequence.tokens, key=_BY_TOKENS)) and _extends(
            sequence, siblings[index - 1]
        ):
            self._evict(siblings[index - 1])
        insort(self._sorted.setdefault(family, []), sequence, key=_BY_TOKENS)
        self._families[sequence] = family
        self._ref_counts[sequence.slots] += 1

    def _evict(self, sequence: CachedSequence) -> None:
        family = self._families.pop(sequence)
        self._sorted[family].remove(sequence)
        self._drop(sequence.slots)
        if not self._sorted[family]:
            del self._sorted[family]


def _extends(sequence: CachedSequence, earlier: CachedSequence) -> bool:
    return sequence.tokens[: len(earlier.tokens)] == earlier.tokens
