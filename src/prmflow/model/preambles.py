"""Reading once what many problems begin with, such as an agent's system prompt, however many calls they come in."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from prmflow.hardware.shape import ModelShape
from prmflow.model.attention import Past, Scaling, TreeAttention
from prmflow.model.prefixes import Tokens, forward, shared_length

MIN_TOKENS = 128
"""A shorter preamble saves less than it costs to give its problems forward passes of their own."""
STEP = 32
"""Lengths are rounded down to this, so that questions with the same first words still go through the model together."""
MAX_BYTES = 1 << 30
REMEMBERED = 32


class Preambles:
    """One model's. A preamble is found by comparing problems, and is kept until others need its memory."""

    def __init__(self) -> None:
        self._seen = deque[Tokens](maxlen=REMEMBERED)
        self._kept: dict[Tokens, Past] = {}
        """The one that was used last comes last."""

    def groups(self, model: Any, leads: Sequence[Tokens]) -> Iterator[tuple[int, Past | None, list[int]]]:
        """Sorts sequences by their preamble. Yields its length, its keys and values, and the numbers of its sequences.

        A lead is all of a sequence that comes before the first token whose output is wanted.
        """
        roots, root = {}, None
        for lead in sorted(set(leads)):  # A problem's shortest lead is its question, and stands for all its others.
            root = root if root and lead[: len(root)] == root else lead
            if len(root) >= MIN_TOKENS:
                roots[lead] = root
        room = MAX_BYTES // (ModelShape.of_model(model).slot_elements * model.dtype.itemsize) if roots else 0
        wanted = list(self._kept)
        for root in dict.fromkeys(roots.values()):
            shared = self._shared_with_others(root)[:room]
            if len(shared) >= max(MIN_TOKENS, 2 * _longest_among(wanted, root)[0]):
                wanted.append(shared)
        found = {root: _longest_among(wanted, root) for root in set(roots.values())}
        members = defaultdict[tuple[int, Tokens], list[int]](list)
        for number, lead in enumerate(leads):
            members[found[roots[lead]] if lead in roots else (0, ())].append(number)
        for (length, preamble), numbers in members.items():
            whole = self._past(model, preamble, room) if length else {}
            yield length, {layer: (k[:, :length], v[:, :length]) for layer, (k, v) in whole.items()}, numbers

    def _shared_with_others(self, lead: Tokens) -> Tokens:
        """Empty for a problem that was seen before, whose longer leads hold its own steps."""
        lengths = [shared_length(other, lead) for other in self._seen]
        if any(length == min(len(other), len(lead)) for length, other in zip(lengths, self._seen, strict=True)):
            return ()
        self._seen.append(lead)
        return lead[: max(lengths, default=0) // STEP * STEP]

    def _past(self, model: Any, preamble: Tokens, room: int) -> Past:
        past = self._kept.pop(preamble, None)
        while self._kept and sum(map(len, self._kept)) + len(preamble) > room:
            del self._kept[next(iter(self._kept))]
        self._kept[preamble] = past = past or _read(model, preamble)
        return past


def _longest_among(preambles: Sequence[Tokens], lead: Tokens) -> tuple[int, Tokens]:
    usable = ((shared_length(each, lead) // STEP * STEP, each) for each in preambles)
    return max((pair for pair in usable if pair[0] >= MIN_TOKENS), default=(0, ()))


def _read(model: Any, tokens: Tokens) -> Past:
    past, attention = Past(), TreeAttention(np.full(len(tokens), len(tokens)), model)

    def keeping(layer: int, q: Tensor, k: Tensor, v: Tensor, scaling: Scaling) -> Tensor:
        past[layer] = k.clone(), v.clone()  # A view would keep the queries in memory too.
        return attention(layer, q, k, v, scaling)

    forward(model, tokens, range(len(tokens)), keeping)
    return past
