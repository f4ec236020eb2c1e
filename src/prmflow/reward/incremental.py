"""Scoring solutions that grow step by step, with a prefix cache so that only new tokens are computed."""

from collections.abc import Hashable, Iterable

import torch

from prmflow.inference.attention import shares_prefixes
from prmflow.inference.limits import CACHE_BYTES
from prmflow.inference.prefixes import PrefixReader
from prmflow.reward.encoder import Encoded
from prmflow.reward.network import Network, to_probabilities
from prmflow.reward.pooling import at_steps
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
        cached = self.reader.read([(question, each.tokens) for question, each in new.values()])
        states = [at_steps(each, self.reader.hidden(own)) for (_, each), own in zip(new.values(), cached, strict=True)]
        if states:
            logits = network.head_logits(torch.cat(states)).float().cpu()
            self._logits.update(zip(new, logits.split([len(each) for each in states]), strict=True))
        return [to_probabilities(self._cached_logits(own), own, steps, network.name) for own, steps in encoded]

    def _cached_logits(self, sequences: list[Encoded]) -> torch.Tensor:
        return torch.cat([self._logits[_key(each)] for each in sequences]) if sequences else torch.zeros(0, 1)


def _key(sequence: Encoded) -> Hashable:
    return sequence.tokens, tuple(map(sequence.spans, sequence.ends))
