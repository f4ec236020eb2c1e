"""A head and its backbone as one stock checkpoint, cut at the head's layer."""

import json
from collections import defaultdict
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoConfig

from prmflow.config.training import Train
from prmflow.inference.classifier import stored_head
from prmflow.inference.source import BACKBONE_SHARDS, INDEX, ModelSource
from prmflow.reward.scores import SCORING_FILE, ScoringConfig
from prmflow.training.backbone import head_parameters, load_classifier, outputs_of
from prmflow.training.frozen.cutting import LAYER_NUMBER
from prmflow.training.frozen.scorer import Head
from prmflow.training.objective import get_objective

HEAD_SHARD = "head.safetensors"


def export(head: Head, params: Train, folder: Path) -> None:
    next_tokens = head.surprise.tokens if head.surprise else ()
    has_finished = len(head.weights) > get_objective(params).classes + len(next_tokens)
    network = load_classifier(params, "auto", outputs_of(params, has_finished, next_tokens), head.layer)
    head_parameters(network)[0].detach().copy_(head.weights)
    network.save_pretrained(folder)
    _shard_by_layer(folder)


def _shard_by_layer(folder: Path) -> None:
    """Heads on one backbone then differ in one small file, and DVC and the registry store the others once."""
    stored, shards = ModelSource(str(folder), "main", "the model").weight_files(), defaultdict(list)
    for name in sorted(stored):
        layer = LAYER_NUMBER.search(name)
        shard = BACKBONE_SHARDS.replace("*", layer[1] if layer else "rest")
        shards[HEAD_SHARD if name.startswith(("score.", "classifier.")) else shard].append(name)
    for shard, names in shards.items():
        weights = {}
        for name in names:
            with safe_open(folder / stored[name], "pt") as file:
                weights[name] = file.get_tensor(name)
        save_file(weights, folder / shard, {"format": "pt"})
    for file in set(stored.values()):
        (folder / file).unlink()
    index = {"metadata": {}, "weight_map": {name: shard for shard, names in shards.items() for name in names}}
    (folder / INDEX).write_text(json.dumps(index, indent=2))


def load_head(model: Path | ModelSource) -> Head:
    source = model if isinstance(model, ModelSource) else ModelSource(str(model), "main", "the model")
    folder = Path(str(source.file(SCORING_FILE))).parent
    layer, scoring = source.load(AutoConfig).get_text_config().num_hidden_layers, ScoringConfig.load(folder)
    return Head(layer, str(scoring.readout), stored_head(source)["weight"], scoring.surprise)
