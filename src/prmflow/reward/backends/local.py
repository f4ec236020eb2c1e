"""The backend that runs transformers in this process."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from prmflow.inference.hardware import compute
from prmflow.inference.limits import CACHE_BYTES
from prmflow.inference.source import ModelSource
from prmflow.reward.incremental import IncrementalScorer
from prmflow.reward.loading import load_network
from prmflow.reward.protocol import Solution
from prmflow.reward.scores import ScoringConfig, StepProbabilities


class Model(Protocol):
    """A synchronous model: a network, a network with a KV cache, a head on stored features, or a server."""

    @property
    def scoring(self) -> ScoringConfig: ...

    def probabilities(self, solutions: Sequence[Solution]) -> list[StepProbabilities]: ...


@dataclass(frozen=True)
class LocalBackend:
    model: Model

    @property
    def scoring(self) -> ScoringConfig:
        return self.model.scoring

    async def probabilities(self, solutions: Sequence[Solution]) -> list[StepProbabilities]:
        return await compute(partial(self.model.probabilities, solutions))


def load_incremental(
    source: ModelSource,
    layout: str | None = None,
    step_tag: str | None = None,
    *,
    neutral: str | None = None,
    fast: bool = False,
    cache_bytes: int = CACHE_BYTES,
) -> IncrementalScorer:
    """Loads a scorer with a prefix cache, for searches and annotators. `neutral` overrides the model's setting."""
    network = load_network(source, layout, step_tag, fast=fast)
    scoring = replace(network.scoring, neutral=neutral or network.scoring.neutral)
    return IncrementalScorer(replace(network, scoring=scoring), cache_bytes)
