"""Scoring from stored features. It matches the exported checkpoint, without a second forward pass."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import Tensor

from prmflow.core.problem import Problem
from prmflow.reward.encoder import Encoded
from prmflow.reward.network import to_probabilities, within_context
from prmflow.reward.protocol import Solution
from prmflow.reward.scores import ScoringConfig, StepProbabilities, Surprise
from prmflow.training.frozen.store import FeatureStore


@dataclass(frozen=True)
class Head:
    layer: int
    readout: str
    weights: Tensor  # [outputs, hidden size]
    surprise: Surprise | None = None


@dataclass(frozen=True)
class StoredScorer:
    store: FeatureStore
    head: Head

    @property
    def scoring(self) -> ScoringConfig:
        return replace(self.store.scoring, surprise=self.head.surprise)

    def probabilities(self, solutions: Iterable[Solution]) -> list[StepProbabilities]:
        store, head, name = self.store, self.head, f"on {self.store.backbone_name}"
        by_problem, placed = defaultdict[str, list[Encoded]](list), []
        for question, steps in solutions:
            sequences, fitting = within_context(store.encoder, question, steps, store.context)
            problem, parts = Problem(question, "").id, [each.only(part) for each in sequences for part in each.ends]
            placed.append((problem, parts, fitting))
            by_problem[problem] += parts
        store.fill(by_problem)  # Together, so that they share forward passes.
        found = []
        for problem, parts, fitting in placed:
            logits = store.features({problem: parts}, head.readout, head.layer) @ head.weights.T
            scored = [each.by_token() for each in parts] if head.readout == "tokens" else parts
            found.append(to_probabilities(logits, scored, fitting, self.scoring, name))
        return found
