"""Parents for a warm start, as a fetch from the registry leaves them."""

import torch

from prmflow.config.hub import backbone_source, pins_of
from prmflow.core.files import write_json
from prmflow.model.scores import ScoringConfig
from prmflow.training.backbone import load_classifier, outputs_of
from prmflow.training.parent import REPORT, Ancestry, label_hashes


def fine_tuned(folder, params, tokenizer):
    """A model with a head that is not zero, made without training."""
    network = load_classifier(params, torch.float32, outputs_of(params))
    network.score.weight.data[:] = torch.linspace(-1, 1, network.score.weight.shape[1])
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    ScoringConfig().save(folder)
    return folder


def with_records(folder, params, trees):
    Ancestry(label_hashes(trees), [], params.model_dump(), pins_of(backbone_source(params))).save(folder)
    write_json(folder / REPORT, {"metrics": {"problems": len(trees)}, "curve": []})
    return folder


def from_parent(params, folder, **changes):
    return params.model_copy(update={"backbone": str(folder)} | changes)
