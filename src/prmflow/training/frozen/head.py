"""A linear head: scoring from stored features, and exporting it with its backbone as one stock checkpoint."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig

from prmflow.config.hub import BACKBONE_SHARDS, INDEX, ModelSource
from prmflow.config.model_stages import TrainParams
from prmflow.core.problem import Problem
from prmflow.model.classifier import stored_head
from prmflow.model.encoder import Encoded
from prmflow.model.network import to_probabilities, within_context
from prmflow.model.scores import ScoringConfig, Solution, StepProbabilities, Surprise
from prmflow.training.backbone import LAYER_NUMBER, head_parameters, load_classifier, outputs_of
from prmflow.training.frozen.features import FeatureStore
from prmflow.training.objective import get_objective

HEAD_SHARD = "head.safetensors"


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
        rows, found = {problem: self._logits(problem, own) for problem, own in by_problem.items()}, []
        for problem, parts, fitting in placed:
            logits, rows[problem] = rows[problem].tensor_split([sum(map(store.rows_of, parts))])
            scored = [each.by_token() for each in parts] if head.readout == "tokens" else parts
            found.append(to_probabilities(logits, scored, fitting, self.scoring, name))
        return found

    def _logits(self, problem: str, parts: list[Encoded]) -> Tensor:
        return self.store.features({problem: parts}, self.head.readout, self.head.layer) @ self.head.weights.T


def load_head(folder: Path) -> Head:
    source = ModelSource(str(folder), "main", "the model")
    layer, scoring = source.load(AutoConfig).get_text_config().num_hidden_layers, ScoringConfig.load(folder)
    return Head(layer, str(scoring.readout), stored_head(source)["weight"], scoring.surprise)


def export(head: Head, params: TrainParams, folder: Path) -> None:
    next_tokens = head.surprise.tokens if head.surprise else ()
    has_finished = len(head.weights) > get_objective(params).classes + len(next_tokens)
    network = load_classifier(params, "auto", outputs_of(params, has_finished, next_tokens), head.layer)
    head_parameters(network)[0].detach().copy_(head.weights)
    _save_by_layer(network, folder)


def _save_by_layer(network: Any, folder: Path) -> None:
    """Heads on one backbone then differ in one small file, and DVC and the registry store the others once."""
    shards, placed = defaultdict[str, dict[str, Tensor]](dict), dict[str, str]()
    for name, weight in network.state_dict().items():
        layer = LAYER_NUMBER.search(name)
        shard = BACKBONE_SHARDS.replace("*", layer[1] if layer else "rest")
        shards[HEAD_SHARD if name.startswith(("score.", "classifier.")) else shard][name] = weight
    for shard, weights in shards.items():
        network.save_pretrained(folder, state_dict=weights)  # It stores some families' weights under other names.
        with safe_open((folder / "model.safetensors").replace(folder / shard), "pt") as file:
            placed |= dict.fromkeys(file.keys(), shard)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": dict(sorted(placed.items()))}, indent=2))
