"""What a model made of the tokens that it has read. A token has one slot, however many sequences it is part of."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from operator import attrgetter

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
    """Hands out slots, and takes back those of the sequences that were used longest ago."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._users = np.zeros(size, np.int32)
        self._held = np.zeros(size, bool)
        self._sorted: dict[Hashable, list[CachedSequence]] = {}
        self._families: OrderedDict[CachedSequence, Hashable] = OrderedDict()
        self.preamble = CachedSequence((), np.zeros(0, np.int64))
        """Any family may start from it, and it is never forgotten."""

    def known(self, family: Hashable, tokens: Tokens) -> SlotNumbers:
        """The slots of the longest prefix that was read."""
        own = self._sorted.get(family, [])
        place = bisect_left(own, tokens, key=_BY_TOKENS)
        # In sorted order, a neighbour shares the most.
        nearest = [self.preamble, *own[max(place - 1, 0) : place + 1]]
        length, reading = max(
            ((shared_length(each.tokens, tokens), each) for each in nearest), key=lambda pair: pair[0]
        )
        if reading in self._families:
            self._families.move_to_end(reading)
        return reading.slots[:length]

    def has_room(self, tokens: int) -> bool:
        return bool(np.count_nonzero(self._held) + len(self.preamble.slots) + tokens <= self.size)

    def hold(self, family: Hashable, tokens: Tokens, known: SlotNumbers) -> CachedSequence:
        """Gives slots to the tokens after the `known` ones. None of the sequence's is reused before `release`."""
        self._held[known] = True
        needed = len(tokens) - len(known)
        if not needed:
            return CachedSequence(tokens, known)
        while len(free := np.flatnonzero((self._users == 0) & ~self._held)) < needed:
            self._forget(next(iter(self._families)))
        reading = CachedSequence(tokens, np.concatenate([known, free[:needed]]))
        self._held[reading.slots] = True
        self._remember(family, reading)
        return reading

    def release(self) -> None:
        self._held[:] = False

    def keep_as_preamble(self, reading: CachedSequence) -> None:
        self.preamble = reading
        self._users[reading.slots] += 1

    def clear(self) -> None:
        for reading in list(self._families):
            self._forget(reading)

    def _remember(self, family: Hashable, reading: CachedSequence) -> None:
        own = self._sorted.get(family, [])
        if (place := bisect_left(own, reading.tokens, key=_BY_TOKENS)) and _continues(reading, own[place - 1]):
            self._forget(own[place - 1])
        insort(self._sorted.setdefault(family, []), reading, key=_BY_TOKENS)
        self._families[reading] = family
        self._users[reading.slots] += 1

    def _forget(self, reading: CachedSequence) -> None:
        family = self._families.pop(reading)
        self._sorted[family].remove(reading)
        self._users[reading.slots] -= 1
        if not self._sorted[family]:
            del self._sorted[family]


def _continues(reading: CachedSequence, earlier: CachedSequence) -> bool:
    return reading.tokens[: len(earlier.tokens)] == earlier.tokens
