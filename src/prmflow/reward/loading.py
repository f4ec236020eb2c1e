"""Loading a reward model from a folder or the Hub. No code that comes with a model is run."""

from pathlib import Path

import torch
from transformers import AutoTokenizer

from prmflow.core.errors import InputError
from prmflow.inference.classifier import head_of, open_classifier
from prmflow.inference.hardware import chosen_device, has_bf16
from prmflow.inference.precision import loading_dtype, resolved, speed_up
from prmflow.inference.source import ModelSource
from prmflow.reward.encoder import Encoder, Layout
from prmflow.reward.layouts import PublishedLayout
from prmflow.reward.network import Network
from prmflow.reward.published import open_published, published_layout
from prmflow.reward.scores import SCORING_FILE, ScoringConfig


def open_layout(source: ModelSource, name: str | None, step_tag: str | None) -> Layout:
    """How the model reads a solution, and how its outputs are read. No weights are loaded."""
    source.check()
    if (file := source.file(SCORING_FILE)) is None:
        return published_layout(source, name, step_tag)
    if name or step_tag:
        raise InputError(f"{source.name} was trained by prmflow, and knows its layout. Give no layout or step tag.")
    return Encoder(source.load(AutoTokenizer), ScoringConfig.load(file.parent))


def load_network(
    source: ModelSource,
    layout: str | None = None,
    step_tag: str | None = None,
    *,
    fast: bool = False,
    precision: str | None = None,
    device: str | None = None,
) -> Network:
    """`precision` defaults to the one saved with the model, if any."""
    on, own = chosen_device(device), open_layout(source, layout, step_tag)
    # In bf16, scores shift in the second decimal with the batch. That is accepted on a GPU, or if `fast`.
    default = "bf16" if (fast or on.type == "cuda") and has_bf16(on) else "fp32"
    dtype = loading_dtype(precision := resolved(precision or own.scoring.precision or default, on))
    module = open_published(source, own, dtype) if isinstance(own, PublishedLayout) else open_classifier(source, dtype)
    speed_up(module.to(on).base_model, precision)
    # Logits in bf16 are coarse enough to tie.
    head_of(module).float().register_forward_pre_hook(lambda _, inputs: inputs[0].to(torch.float32))
    return Network(module, own, own.scoring)


def load_folder(folder: Path, *, fast: bool = False) -> Network:
    return load_network(ModelSource(str(folder), "main", "the model"), fast=fast)
