"""`RewardModel`, the public Python interface for scoring."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from prmflow.inference.source import ModelSource
from prmflow.reward.loading import load_network
from prmflow.reward.network import Network
from prmflow.reward.scores import Scored


class RewardModel:
    """Scores each step of a solution. Make one with `load`."""

    def __init__(self, network: Network) -> None:
        self._network = network

    @classmethod
    def load(
        cls,
        model: str | Path,
        *,
        revision: str = "main",
        layout: str | None = None,
        step_tag: str | None = None,
        precision: str | None = None,
    ) -> Self:
        """Loads a folder or a Hub name. `layout` and `step_tag` are for models that prmflow did not train.

        `precision` is fp32, bf16, int8, or auto for the fastest on this machine. The default is the model's own.
        """
        return cls(load_network(ModelSource(str(model), revision, "the model"), layout, step_tag, precision=precision))

    def score(self, problem: str, steps: Sequence[str]) -> Scored:
        return self.score_many([(problem, steps)])[0]

    def score_many(self, solutions: Iterable[tuple[str, Sequence[str]]]) -> list[Scored]:
        """Scores (problem, steps) pairs. Shared prefixes are computed once."""
        return [self._network.scoring.read(probabilities) for probabilities in self._network.probabilities(solutions)]
