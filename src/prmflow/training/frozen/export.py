"""A head and its backbone as one stock checkpoint, cut at the head's layer."""

from pathlib import Path

from transformers import AutoConfig

from prmflow.config.training import Train
from prmflow.inference.classifier import stored_head
from prmflow.inference.source import ModelSource
from prmflow.reward.scores import SCORING_FILE, ScoringConfig
from prmflow.training.backbone import head_parameters, load_classifier, outputs_of
from prmflow.training.frozen.scorer import Head
from prmflow.training.objective import get_objective


def export(head: Head, params: Train, folder: Path) -> None:
    next_tokens = head.surprise.tokens if head.surprise else ()
    has_finished = len(head.weights) > get_objective(params).classes + len(next_tokens)
    network = load_classifier(params, "auto", outputs_of(params, has_finished, next_tokens), head.layer)
    head_parameters(network)[0].detach().copy_(head.weights)
    network.save_pretrained(folder)


def load_head(model: Path | ModelSource) -> Head:
    source = model if isinstance(model, ModelSource) else ModelSource(str(model), "main", "the model")
    folder = Path(str(source.file(SCORING_FILE))).parent
    layer, scoring = source.load(AutoConfig).get_text_config().num_hidden_layers, ScoringConfig.load(folder)
    return Head(layer, str(scoring.readout), stored_head(source)["weight"], scoring.surprise)
