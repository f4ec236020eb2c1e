"""Forward passes with prefix caching: a token has one slot, however many sequences share it, and is computed once.

The model is transformers' own. Only its attention is replaced, so that sequences with different prefixes go through
the linear layers as one batch with no padding, and through attention in one call a layer.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag

from prmflow.hardware.devices import to_device
from prmflow.hardware.memory import CACHE_BYTES, KEYS_PER_PASS, RUN_TOKENS, TOKENS_PER_PASS
from prmflow.hardware.shape import ModelShape
from prmflow.model.attention import Attend, Scaling, attending, blocking, masked_attention, without_cudnn

Tokens = tuple[int, ...]
SlotNumbers = NDArray[np.int64]

MAX_SLOTS = 1 << 20
_BY_TOKENS = attrgetter("tokens")


@dataclass(frozen=True, eq=False)
class CachedSequence:
    tokens: Tokens
    slots: SlotNumbers


class Run(NamedTuple):
    """Consecutive new tokens of a sequence."""

    sequence: CachedSequence
    start: int
    end: int


class PrefixReader:
    def __init__(self, model: Any, preamble: Tokens = (), cache_bytes: int = CACHE_BYTES) -> None:
        """`preamble` is the prefix that most sequences share, such as the system prompt. It is never evicted."""
        self.model, self.tokens_read, self._preamble = model, 0, preamble
        slot_bytes = ModelShape.of_model(model).slot_elements * model.dtype.itemsize
        self._allocate(max(min(cache_bytes // slot_bytes, MAX_SLOTS), len(preamble)))

    @property
    def preamble(self) -> CachedSequence:
        return self._cache.preamble

    def read(self, sequences: Sequence[tuple[Hashable, Tokens]]) -> Iterator[list[CachedSequence]]:
        """Runs (family, tokens) pairs. Each reuses the longest prefix that is cached for its family.

        Yields them in order, one forward pass at a time. Use each pass before the next, which may overwrite its slots.
        """
        longest = max((len(tokens) for _, tokens in sequences), default=0) + len(self._preamble)
        if longest > self._cache.size:
            self._allocate(longest)
        self._cache.release()
        pending, runs = list[CachedSequence](), list[Run]()
        for family, tokens in sequences:
            cached = self._cache.longest_prefix(family, tokens)
            if pending and not (self._cache.has_room(len(tokens)) and _fits_in_pass(runs, len(cached), len(tokens))):
                self._compute(runs)
                yield pending
                self._cache.release()
                pending, runs = [], []
            pending.append(sequence := self._cache.allocate(family, tokens, cached))
            starts = range(len(cached), len(tokens), RUN_TOKENS)
            runs += [Run(sequence, start, min(start + RUN_TOKENS, len(tokens))) for start in starts]
        if pending:
            self._compute(runs)
            yield pending

    def hidden(self, slots: SlotNumbers) -> Tensor:
        """The last hidden states of the tokens in `slots`: [tokens, hidden size]."""
        return self._hidden[to_device(slots, self.model.device)]

    def span_means(self, spans: Sequence[SlotNumbers]) -> Tensor:
        """Each span's mean hidden state, in fp32."""
        return group_means(self.hidden(np.concatenate(spans)).float(), list(map(len, spans)))

    def kv(self, sequence: CachedSequence, start: int = 0) -> Tensor:
        """The keys and values from token `start` on: [layers, 2, key heads, tokens, head size]."""
        slots = to_device(sequence.slots[start:], self.model.device)
        return torch.stack([layer[slots].unflatten(2, (2, -1)).permute(2, 1, 0, 3) for layer in self._kv.values()])

    def _allocate(self, slots: int) -> None:
        self._cache = TokenCache(slots)
        self._kv: dict[int, Tensor] = {}
        """For each layer: [slots, key heads, key and value]. In DeepSeek's attention the two differ in size."""
        self._hidden = torch.empty(0)
        if self._preamble:
            sequence = self._cache.allocate(None, self._preamble, self._cache.longest_prefix(None, ()))
            self._compute([Run(sequence, 0, len(self._preamble))])
            self._cache.keep_as_preamble(sequence)

    def _compute(self, runs: Sequence[Run]) -> None:
        if not runs:
            return
        device, size = self.model.device, self._cache.size
        new = to_device(np.concatenate([sequence.slots[start:end] for sequence, start, end in runs]), device)
        queries, is_real, keys, blocked = _padded(runs, device)
        mask = blocking(blocked[:, None], self.model.dtype)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scaling: Scaling) -> Tensor:
            if layer not in self._kv:
                self._kv[layer] = k.new_empty(size, k.shape[0], k.shape[2] + v.shape[2])
            # Stored before any is read, so that sequences of the same pass can share a prefix too.
            self._kv[layer][new] = torch.cat([k, v], 2).transpose(0, 1)
            own_keys, own_values = self._kv[layer][keys].transpose(1, 2).split([k.shape[2], v.shape[2]], 3)
            output = masked_attention(q[:, queries].transpose(0, 1), own_keys, own_values, mask, scaling)
            return output.transpose(0, 1).flatten(1, 2)[:, is_real]

        tokens = [token for sequence, start, end in runs for token in sequence.tokens[start:end]]
        try:
            hidden = forward(self.model, tokens, [position for _, *span in runs for position in range(*span)], attend)
        except BaseException:
            self._cache.clear()  # It lists these tokens, whose keys and values were not all stored.
            raise
        if not len(self._hidden):
            self._hidden = hidden.new_empty(size, hidden.shape[1])
        self._hidden[new] = hidden
        self.tokens_read += len(tokens)


def _fits_in_pass(runs: Sequence[Run], cached: int, length: int) -> bool:
    tokens = length - cached + sum(run.end - run.start for run in runs)
    count, width = len(runs) + len(range(cached, length, RUN_TOKENS)), max([length, *(run.end for run in runs)])
    return tokens <= TOKENS_PER_PASS and count * width <= KEYS_PER_PASS


def _padded(runs: Sequence[Run], device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Pads the runs to one length, each by repeating its last entry.

    Returns the indices of each run's queries among the new tokens, the flat indices of those that are not padding,
    the slots of each run's keys, and which keys each query must not see.
    """
    starts, ends = np.array([(run.start, run.end) for run in runs]).T
    sizes = ends - starts
    offsets = np.minimum(np.arange(sizes.max()), sizes[:, None] - 1)
    queries = offsets + (sizes.cumsum() - sizes)[:, None]
    real = np.flatnonzero(np.arange(sizes.max()) < sizes[:, None])
    positions = np.arange(ends.max())
    keys = np.stack([run.sequence.slots[np.minimum(positions, run.end - 1)] for run in runs])
    blocked = to_device(positions, device) > to_device(offsets + starts[:, None], device)[..., None]
    return to_device(queries, device), to_device(real, device), to_device(keys, device), blocked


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
        if index := bisect_left(siblings, sequence.tokens, key=_BY_TOKENS):
            earlier = siblings[index - 1]
            if sequence.tokens[: len(earlier.tokens)] == earlier.tokens:  # The new one extends it.
                self._evict(earlier)
        insort(self._sorted.setdefault(family, []), sequence, key=_BY_TOKENS)
        self._families[sequence] = family
        self._ref_counts[sequence.slots] += 1

    def _evict(self, sequence: CachedSequence) -> None:
        family = self._families.pop(sequence)
        self._sorted[family].remove(sequence)
        self._drop(sequence.slots)
        if not self._sorted[family]:
            del self._sorted[family]


def forward(model: Any, tokens: Sequence[int], positions: Sequence[int], attend: Attend) -> Tensor:
    """The last hidden states, [tokens, hidden size], under the given attention."""
    ids, position_ids = to_device(np.array([[tokens], [positions]], np.int64), model.device)
    with without_cudnn():
        output = model.base_model(input_ids=ids, position_ids=position_ids, **attending(model, attend))
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


def group_means(rows: Tensor, counts: list[int]) -> Tensor:
    """The mean of each group of consecutive rows."""
    starts = to_device(np.cumsum([0, *counts[:-1]]), rows.device)
    return embedding_bag(torch.arange(len(rows), device=rows.device), rows, starts, mode="mean")


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def trie_size(sequences: Iterable[Tokens]) -> int:
    """The tokens of all sequences, with each shared prefix counted once."""
    ordered = sorted(set(sequences))
    return sum(len(path) - shared_length(before, path) for before, path in zip([(), *ordered], ordered, strict=False))
