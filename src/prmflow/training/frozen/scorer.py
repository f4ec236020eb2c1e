"""Scoring from stored features. It matches the exported checkpoint, without a second forward pass."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from prmflow.core.problem import Problem
from prmflow.reward.encoder import Encoded
from prmflow.reward.network import to_probabilities, within_context
from prmflow.reward.protocol import Solution
from prmflow.reward.scores import ScoringConfig, StepProbabilities
from prmflow.training.frozen.store import FeatureStore, read_out


@dataclass(frozen=True)
class Head:
    layer: int
    readout: str
    weights: Tensor  # [classes, hidden size]


@dataclass(frozen=True)
class StoredScorer:
    store: FeatureStore
    head: Head

    @property
    def scoring(self) -> ScoringConfig:
        return self.store.scoring

    def probabilities(self, solutions: Iterable[Solution]) -> list[StepProbabilities]:
        steps: dict[str, list[Encoded]] = defaultdict(list)
        placed = []
        for question, own in solutions:
            sequences, fitting = within_context(self.store.encoder, question, own, self.store.context)
            problem = Problem(question, "").id
            start = len(steps[problem])
            steps[problem] += [each.only(step) for each in sequences for step in each.ends]
            placed.append((problem, slice(start, len(steps[problem])), sequences, fitting))
        logits = dict(zip(steps, self._logits(steps).split([len(own) for own in steps.values()]), strict=False))
        name = f"on {self.store.backbone_name}"
        return [to_probabilities(logits[problem][rows], own, count, name) for problem, rows, own, count in placed]

    def _logits(self, steps: dict[str, list[Encoded]]) -> Tensor:
        if not any(steps.values()):
            return torch.zeros(0, len(self.head.weights))
        layer = self.store.layers.index(self.head.layer)
        return read_out(self.store.features(steps), self.head.readout, layer) @ self.head.weights.T
