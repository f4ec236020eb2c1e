"""The model that a benchmark times: the 135M backbone, or random weights in the shape of a larger one.

Speed and memory depend on a model's shape and not on its weights, so a GPU can be measured with no large download.
"""

import argparse
from pathlib import Path
from typing import Any

import harness
import torch
from transformers import AutoTokenizer

from prmflow.config.hub import backbone_source
from prmflow.config.model_stages import TrainParams
from prmflow.hardware.devices import device
from prmflow.hardware.shape import MODELS, published_config


def add_shape_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape", choices=MODELS, metavar="NAME", help="Random weights of this model's sizes. One of: %(choices)s."
    )


def save_random_model(shape: str, auto_class: Any, folder: Path) -> None:
    """It has the 135M backbone's tokenizer, so every shape reads the same tokens."""
    config = published_config(shape)
    config.update({"num_labels": 1, "token_classification_bias": False})
    torch.manual_seed(0)
    with device():
        auto_class.from_config(config, dtype=harness.precision()).save_pretrained(folder)
    backbone_source(TrainParams()).load(AutoTokenizer).save_pretrained(folder)
