"""Scoring for live search: calls from all problems share a batch, and only the newest step is computed."""

import asyncio
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import torch

from prmflow.models.hardware import compute, has_plain_attention
from prmflow.models.prefixes import PrefixReader, Reading, shared_length
from prmflow.models.prepacking import prepack
from prmflow.models.source import ModelSource
from prmflow.reward.card import Chances, Scored
from prmflow.reward.encoder import Encoded
from prmflow.reward.loading import load_network
from prmflow.reward.network import Network, to_chances
from prmflow.reward.pooling import at_steps
from prmflow.reward.protocol import Solution

# The keys and values of a whole batch are in memory at once.
SOLUTIONS_AT_ONCE = 128
REMEMBERED_SEQUENCES = 10_000


class LiveScorer:
    def __init__(self, network: Network) -> None:
        self._network = network
        self.reader = PrefixReader(network.module)
        self._logits: dict[Hashable, torch.Tensor] = {}
        """Where each step has a sequence of its own, a search asks for the earlier ones again and again."""
        self._waiting: list[tuple[Solution, asyncio.Future[Chances]]] = []
        self._loop: asyncio.Task[None] | None = None

    @classmethod
    async def start(cls, source: ModelSource, neutral: str | None = None, *, fast: bool = False) -> Self:
        network = await compute(lambda: load_network(source, fast=fast))
        await compute(lambda: prepack(network.module.base_model))
        return cls(replace(network, card=replace(network.card, neutral=neutral or network.card.neutral)))

    async def score(self, question: str, steps: Sequence[str]) -> Scored:
        result: asyncio.Future[Chances] = asyncio.get_running_loop().create_future()
        self._waiting.append(((question, steps), result))
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._drain())
        return self._network.card.read(await asyncio.shield(result))

    async def _drain(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting[:SOLUTIONS_AT_ONCE], self._waiting[SOLUTIONS_AT_ONCE:]
            try:
                chances = await compute(partial(self._chances, [solution for solution, _ in batch]))
            except Exception as error:
                for _, result in batch:
                    result.set_exception(error)
            else:
                for (_, result), own in zip(batch, chances, strict=True):
                    result.set_result(own)

    def _chances(self, solutions: list[Solution]) -> list[Chances]:
        encoded = [self._network.encode(*solution) for solution in solutions]
        sequences = [(question, each) for (question, _), own in zip(solutions, encoded, strict=True) for each in own]
        if not sequences or not has_plain_attention(
            self._network.module.config, max(len(each.tokens) for _, each in sequences)
        ):
            return self._network.chances(solutions)
        if len(self._logits) > REMEMBERED_SEQUENCES:
            self._logits.clear()
        new = {_key(each): (question, each) for question, each in sequences if _key(each) not in self._logits}
        for (key, (_, each)), reading in zip(new.items(), self._read(list(new.values())), strict=True):
            self._logits[key] = self._network.head(at_steps(each, reading.hidden)).float().cpu()
        return [
            to_chances(
                torch.cat([self._logits[_key(each)] for each in own]) if own else torch.zeros(0, 1), own, len(steps)
            )
            for (_, steps), own in zip(solutions, encoded, strict=True)
        ]

    def _read(self, sequences: list[tuple[str, Encoded]]) -> list[Reading]:
        # Sequences of one pass cannot share with each other, so what they have in common gets a pass of its own.
        common: dict[str, tuple[int, ...]] = {}
        for question, each in sequences:
            common[question] = each.tokens[: shared_length(common.get(question, each.tokens), each.tokens)]
        counts = Counter(question for question, _ in sequences)
        self.reader.read([(question, tokens) for question, tokens in common.items() if tokens and counts[question] > 1])
        return self.reader.read([(question, each.tokens) for question, each in sequences])


def _key(sequence: Encoded) -> Hashable:
    return sequence.tokens, tuple(map(sequence.spans, sequence.ends))
