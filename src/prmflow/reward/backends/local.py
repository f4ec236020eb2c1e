"""The backend that runs transformers in this process."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from prmflow.inference.hardware import compute
from prmflow.inference.limits import CACHE_BYTES
from prmflow.inference.prepacking import prepack
from prmflow.inference.source import ModelSource
from prmflow.reward.incremental import IncrementalScorer
from prmflow.reward.loading import load_network
from prmflow.reward.protocol import Solution
from prmflow.reward.scores import ScoringConfig, StepProbabilities


class Model(Protocol):
    """A synchronous model: a network, a network with a KV cache, or a head on stored features."""

    @property
    def scoring(self) -> ScoringConfig: ...

    def probabilities(self, solutions: Iterable[Solution]) -> list[StepProbabilities]: ...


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
    prepack(network.module.base_model)
    scoring = replace(network.scoring, neutral=neutral or network.scoring.neutral)
    return IncrementalScorer(replace(network, scoring=scoring, stops_at_context=True), cache_bytes)
