"""Reading token sequences without reading any prefix twice.

The model is transformers' own. Only its attention is replaced, so that sequences with different pasts go through
the linear layers as one batch with no padding.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from prmflow.models.attention import Attend, attending

Tokens = tuple[int, ...]

CACHE_BYTES = 2 << 30
TOKENS_PER_PASS = 1024


def forward(model: Any, tokens: Sequence[int], positions: Sequence[int], attend: Attend) -> Tensor:
    """The last hidden states, [tokens, hidden size], under the given attention."""
    ids, position_ids = torch.tensor([[tokens], [positions]], device=model.device)
    output = model.base_model(input_ids=ids, position_ids=position_ids, **attending(model, attend))
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def trie_size(sequences: Iterable[Tokens]) -> int:
    """The tokens of all sequences, with each shared prefix counted once."""
    ordered = sorted(set(sequences))
    return sum(len(path) - shared_length(before, path) for before, path in zip([(), *ordered], ordered, strict=False))


@dataclass(frozen=True, eq=False)
class Reading:
    """What the model made of a sequence. The tensors begin at token `start`; the preamble holds those before."""

    tokens: Tokens
    start: int
    kv: Tensor  # [layers, 2, key heads, tokens, head size]
    hidden: Tensor  # [tokens, hidden size]


class Plan(NamedTuple):
    """Of `tokens`, the preamble covers the first `start`, and `past` goes on to cover the first `known`."""

    tokens: Tokens
    start: int
    past: Reading | None
    known: int


class PrefixReader:
    def __init__(self, model: Any, preamble: Tokens = ()) -> None:
        """`preamble` is how most sequences begin. It is held once, and not in each reading."""
        self.model = model
        self.tokens_read = 0
        self.preamble: Reading | None = None
        self._recent: dict[Hashable, list[Reading]] = {}
        self._families: OrderedDict[Reading, Hashable] = OrderedDict()
        self._bytes = 0
        if preamble:
            [self.preamble] = self._extend([Plan(preamble, 0, None, 0)])

    def read(self, sequences: Sequence[tuple[Hashable, Tokens]]) -> list[Reading]:
        """Reads (family, tokens) pairs. A sequence starts from the most that an earlier one of its family shares."""
        readings: list[Reading] = []
        batch: list[Plan] = []
        for index, (family, tokens) in enumerate(sequences):
            batch.append(self._plan(family, tokens))
            if index == len(sequences) - 1 or sum(len(plan.tokens) - plan.known for plan in batch) >= TOKENS_PER_PASS:
                readings += self._extend(batch)
                batch = []
        for (family, _), reading in zip(sequences, readings, strict=True):
            self._remember(family, reading)
        return readings

    def _plan(self, family: Hashable, tokens: Tokens) -> Plan:
        # The last token is always read, which spares the case of a sequence with nothing new.
        start = shared_length(self.preamble.tokens, tokens[:-1]) if self.preamble else 0
        earlier = [reading for reading in self._recent.get(family, []) if reading.start == start]
        past = max(earlier, key=lambda reading: shared_length(reading.tokens, tokens), default=None)
        return Plan(tokens, start, past, shared_length(past.tokens, tokens[:-1]) if past else start)

    def _extend(self, batch: Sequence[Plan]) -> list[Reading]:
        sizes = [len(tokens) - known for tokens, _, _, known in batch]
        masks = [
            torch.ones(size, len(tokens), dtype=torch.bool, device=self.model.device).tril(known)
            for size, (tokens, _, _, known) in zip(sizes, batch, strict=True)
        ]
        layers: list[list[Tensor]] = [[] for _ in batch]

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
            outputs = []
            parts = zip(batch, q.split(sizes, 1), torch.stack([k, v]).split(sizes, 2), masks, layers, strict=True)
            for (_, start, past, known), queries, kv, mask, kept in parts:
                if past:
                    kv = torch.cat([past.kv[layer, :, :, : known - start], kv], 2)
                kept.append(kv)
                if self.preamble:
                    kv = torch.cat([self.preamble.kv[layer, :, :, :start], kv], 2)
                outputs.append(
                    scaled_dot_product_attention(queries[None], kv[:1], kv[1:], mask, scale=scale, enable_gqa=True)[0]
                )
            return torch.cat(outputs, 1)

        new = [(token, place) for tokens, _, _, known in batch for place, token in enumerate(tokens[known:], known)]
        hidden = forward(self.model, [token for token, _ in new], [place for _, place in new], attend)
        self.tokens_read += len(new)
        return [
            Reading(tokens, start, torch.stack(kept), torch.cat([past.hidden[: known - start], own] if past else [own]))
            for (tokens, start, past, known), kept, own in zip(batch, layers, hidden.split(sizes), strict=True)
        ]

    def _remember(self, family: Hashable, reading: Reading) -> None:
        """The oldest readings go first, and not the oldest family: a deep search leaves many dropped steps behind."""
        for earlier in list(self._recent.get(family, [])):
            if reading.tokens[: len(earlier.tokens)] == earlier.tokens:
                self._forget(earlier)
        self._recent.setdefault(family, []).append(reading)
        self._families[reading] = family
        self._bytes += reading.kv.nbytes
        while self._bytes > CACHE_BYTES:
            self._forget(next(iter(self._families)))

    def _forget(self, reading: Reading) -> None:
        family = self._families.pop(reading)
        self._recent[family].remove(reading)
        self._bytes -= reading.kv.nbytes
        if not self._recent[family]:
            del self._recent[family]
