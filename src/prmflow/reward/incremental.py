"""Scoring solutions that grow step by step, with a prefix cache so that only new tokens are computed."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import islice

import numpy as np
import torch
from torch.nn.functional import embedding_bag

from prmflow.inference.attention import shares_prefixes
from prmflow.inference.classifier import head_of
from prmflow.inference.hardware import to_device
from prmflow.inference.limits import CACHE_BYTES
from prmflow.inference.prefixes import PrefixReader
from prmflow.inference.token_cache import CachedSequence
from prmflow.reward.encoder import Encoded
from prmflow.reward.network import Network, to_probabilities
from prmflow.reward.protocol import Solution
from prmflow.reward.scores import StepProbabilities

MAX_CACHED_SEQUENCES = 10_000


class IncrementalScorer:
    def __init__(self, network: Network, cache_bytes: int = CACHE_BYTES) -> None:
        self.network, self.scoring = network, network.scoring
        self.reader = PrefixReader(network.module, cache_bytes=cache_bytes)
        self._logits: dict[Hashable, torch.Tensor] = {}
        """Cached because, when each step has its own sequence, a search asks for the earlier ones repeatedly."""

    @torch.inference_mode()
    def probabilities(self, solutions: Iterable[Solution]) -> list[StepProbabilities]:
        network, solutions = self.network, list(solutions)
        encoded = [network.encode(*solution) for solution in solutions]
        asked = [(question, each) for (question, _), (own, _) in zip(solutions, encoded, strict=True) for each in own]
        if not asked or not shares_prefixes(network.module.config, max(len(each.tokens) for _, each in asked)):
            return network.probabilities(solutions)
        if len(self._logits) > MAX_CACHED_SEQUENCES:
            self._logits.clear()
        new = {_key(each): (question, each) for question, each in asked if _key(each) not in self._logits}
        passes = self.reader.read([(question, each.tokens) for question, each in new.values()])
        unread = (each for _, each in new.values())
        states = [self._step_states(list(islice(unread, len(cached))), cached) for cached in passes]
        if states:
            logits = head_of(network.module)(torch.cat(states)).float().cpu()
            self._logits.update(zip(new, logits.split([len(each.ends) for _, each in new.values()]), strict=True))
        return [
            to_probabilities(self._cached_logits(own), own, steps, self.scoring, network.name) for own, steps in encoded
        ]

    def _step_states(self, sequences: Sequence[Encoded], cached: Sequence[CachedSequence]) -> torch.Tensor:
        """One hidden state for each scored step. A whole pass is pooled at once, since a GPU is slow to launch."""
        steps = [
            [own.slots[span.start : span.stop] for span in each.spans(step)]
            for each, own in zip(sequences, cached, strict=True)
            for step in each.ends
        ]
        spans = [slots for step in steps for slots in step]
        hidden = self.reader.hidden(np.concatenate(spans))
        return _means(_means(hidden.float(), list(map(len, spans))), list(map(len, steps))).to(hidden.dtype)

    def _cached_logits(self, sequences: list[Encoded]) -> torch.Tensor:
        return torch.cat([self._logits[_key(each)] for each in sequences]) if sequences else torch.zeros(0, 1)


def _means(rows: torch.Tensor, counts: list[int]) -> torch.Tensor:
    """The mean of each group of consecutive rows."""
    starts = to_device(np.cumsum([0, *counts[:-1]]), rows.device)
    return embedding_bag(torch.arange(len(rows), device=rows.device), rows, starts, mode="mean")


def _key(sequence: Encoded) -> Hashable:
    return sequence.tokens, tuple(map(sequence.spans, sequence.ends))
