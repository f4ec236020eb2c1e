"""Cutting a backbone after one of its layers, so that the layers above a head are neither stored nor run."""

import re
from collections.abc import Iterable
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from torch import nn

from prmflow.inference.classifier import empty_body

LAYER_NUMBER = re.compile(r"\.(\d+)\.")


def cut(config: Any, layers: int) -> Any:
    """A new config, as it is read back from a checkpoint."""
    fields = config.to_dict()
    text, whole = fields.get("text_config") or fields, config.get_text_config().num_hidden_layers
    if layers == whole:
        return config
    for name, value in text.items():
        if isinstance(value, list) and len(value) == whole and "layer" in name:  # Such as `layer_types`.
            text[name] = value[:layers]
    if changes := text.get("per_layer_config"):
        text["per_layer_config"] = {layer: own for layer, own in changes.items() if int(layer) < layers}
    text[config.get_text_config().attribute_map.get("num_hidden_layers", "num_hidden_layers")] = layers
    return type(config).from_dict(fields)


def layers_at(config: Any, depths: Iterable[float]) -> list[int]:
    """For each share of the layers, the first layer from there on after which the model can be cut."""
    whole = config.get_text_config().num_hidden_layers
    wanted = {max(1, round(depth * whole)) for depth in depths}
    return sorted({next((each for each in range(first, whole) if _can_cut(config, each)), whole) for first in wanted})


def final_norm(body: Any) -> Any:
    decoder = body.get_decoder()
    norms = [each for each in decoder.children() if type(each).__name__.endswith("Norm")]
    return getattr(decoder, "norm", norms[-1] if norms else None)


def blocks_of(body: Any) -> Any:
    """The list of the decoder's layers, whatever its name."""
    count = body.config.get_text_config().num_hidden_layers
    lists = (each for each in body.get_decoder().children() if isinstance(each, nn.ModuleList))
    return next((each for each in lists if len(each) == count), None)


def _can_cut(config: Any, layers: int) -> bool:
    """Gemma 4 must end with full attention, and its small models size an embedding by their number of layers."""
    try:
        whole, part = empty_body(config), empty_body(cut(config, layers))
    except (StrictDataclassError, ValueError):  # The config's own check, such as for at least one layer of attention.
        return False
    if not (part and final_norm(part) and blocks_of(part)):
        return False
    kinds = [getattr(each.config.get_text_config(), "layer_types", None) or [] for each in (whole, part)]
    return kinds[0][:layers] == kinds[1] and _shapes(whole, layers) == _shapes(part, layers)


def _shapes(body: Any, layers: int) -> dict[str, Any]:
    return {
        name: weights.shape
        for name, weights in body.get_decoder().named_parameters()
        if not (number := LAYER_NUMBER.search(name)) or int(number[1]) < layers
    }
