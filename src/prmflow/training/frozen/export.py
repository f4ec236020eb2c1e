"""A head and its backbone as one stock checkpoint, cut at the head's layer."""

from pathlib import Path

from transformers import AutoModelForTokenClassification

from prmflow.config.training import Train
from prmflow.inference.source import ModelSource
from prmflow.reward.scores import SCORING_FILE, ScoringConfig
from prmflow.training.backbone import head_parameters, load_classifier
from prmflow.training.frozen.scorer import Head
from prmflow.training.objective import get_objective


def export(head: Head, params: Train, folder: Path) -> None:
    has_finished = len(head.weights) > get_objective(params).classes
    network = load_classifier(params, "auto", head.layer, has_finished=has_finished)
    head_parameters(network)[0].detach().copy_(head.weights)
    network.save_pretrained(folder)


def load_head(model: Path | ModelSource) -> Head:
    source = model if isinstance(model, ModelSource) else ModelSource(str(model), "main", "the model")
    network = source.load(AutoModelForTokenClassification, dtype="auto")
    folder = Path(str(source.file(SCORING_FILE))).parent
    layer, readout = network.config.get_text_config().num_hidden_layers, str(ScoringConfig.load(folder).readout)
    return Head(layer, readout, head_parameters(network)[0].detach().float().clone())
