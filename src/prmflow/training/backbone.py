"""Loading the backbone that training starts from, and exporting the trained checkpoint."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForTokenClassification
from transformers.utils import logging

from prmflow.config.training import Train
from prmflow.core.errors import InputError
from prmflow.inference.hardware import is_causal
from prmflow.inference.source import backbone_source, check_backbone
from prmflow.training.objective import get_objective
from prmflow.training.parent import config_of, is_classifier, parent_of
from prmflow.training.zero import gathered

OUTPUTS = {1: ["positive"], 3: ["negative", "neutral", "positive"]}
"""The names of a head's outputs, by its number of classes."""


def load_backbone(
    params: Train, dtype: torch.dtype, as_language_model: bool = False, has_finished: bool = False
) -> Any:
    """Loads the backbone for fine-tuning, with its language-model head or a classification head."""
    check_backbone(params)
    torch.manual_seed(params.seed)
    if as_language_model:
        network = _require_causal(backbone_source(params).load(AutoModelForCausalLM, dtype=dtype), params)
    else:
        parent = parent_of(params)
        if parent and not parent.head_obstacle(params):
            network = load_classifier(params, dtype, outputs_of(params, parent.scoring.has_finished), keeps_head=True)
            if parent.scoring.has_finished != has_finished:
                _resize_head(network, outputs_of(params, has_finished))
        else:
            network = load_classifier(params, dtype, outputs_of(params, has_finished))
    network.get_input_embeddings().requires_grad_(not params.freeze_embeddings)
    if params.lora_rank:
        _add_lora(network, params.lora_rank, params.lora_alpha)
    if params.gradient_checkpointing:
        network.gradient_checkpointing_enable({"use_reentrant": False})
    return network.train()


def load_classifier(
    params: Train, dtype: Any, outputs: list[str], layers: int | None = None, keeps_head: bool = False
) -> Any:
    """The backbone, or its first `layers`, as a stock token classifier. Its head is zero unless it is kept."""
    source = backbone_source(params)
    config = source.load(AutoConfig)
    # With no bias the head also loads as a sequence classifier, and in vLLM.
    config.update({"classifier_dropout": 0.0, "token_classification_bias": False})
    _name_outputs(config, outputs)
    if layers:
        _cut(config.get_text_config(), layers)
    # The head that is replaced may have another size.
    options = {"ignore_mismatched_sizes": is_classifier(config_of(source)) and not keeps_head}
    with without_load_report():
        network, report = source.load(
            AutoModelForTokenClassification, config=config, dtype=dtype, output_loading_info=True, **options
        )
    needed = "" if keeps_head else network.base_model_prefix
    unloaded = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    if missing := sorted(name for name in unloaded if name.startswith(needed)):
        raise InputError(f"{params.backbone} lacks the weights {', '.join(missing[:3])}. Check train.backbone.")
    if not keeps_head:
        # A random head on a trained backbone starts out confidently wrong, and a short run is spent unlearning that.
        with gathered(head := head_parameters(network)):
            for parameter in head:
                parameter.detach().zero_()
    return _require_causal(network, params)


def outputs_of(params: Train, has_finished: bool = False, next_tokens: Sequence[int] = ()) -> list[str]:
    classes = OUTPUTS[get_objective(params).classes]
    return classes + [f"next_{token}" for token in next_tokens] + ["finished"] * has_finished


def _name_outputs(config: Any, names: list[str]) -> None:
    config.update({"id2label": dict(enumerate(names)), "label2id": {name: names.index(name) for name in names}})
    # These are no rivals, so a server that applies the activation must not take a softmax over them.
    config.problem_type = "multi_label_classification" if names[0] == "positive" and names[1:] else None


def _resize_head(network: Any, names: list[str]) -> None:
    """Adds `finished` to a parent's head, or drops it, and keeps the other outputs."""
    [(name, old)] = [each for each in network.named_children() if isinstance(each[1], torch.nn.Linear)]
    new = torch.nn.Linear(old.in_features, len(names), old.bias is not None, old.weight.device, old.weight.dtype)
    kept = min(old.out_features, new.out_features)
    with gathered([*old.parameters(), *new.parameters()]):
        for before, after in zip(old.parameters(), new.parameters(), strict=True):
            after.detach().zero_()[:kept] = before.detach()[:kept]
    network.set_submodule(name, new)
    _name_outputs(network.config, names)


def _cut(config: Any, layers: int) -> None:
    whole = config.num_hidden_layers
    for name, value in config.to_dict().items():
        if isinstance(value, list) and len(value) == whole and "layer" in name:  # Such as `layer_types`.
            setattr(config, name, value[:layers])
    config.num_hidden_layers = layers


@contextmanager
def without_load_report() -> Iterator[None]:
    """Hides transformers' warnings about the new head and the dropped layers, which are both intended."""
    before = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(before)


def _require_causal(network: Any, params: Train) -> Any:
    if not is_causal(network):
        raise InputError(f"{params.backbone} would see the steps ahead. Set train.backbone to a decoder-only model.")
    return network


def head_parameters(network: Any) -> list[torch.nn.Parameter]:
    body = set(network.base_model.parameters())
    return [parameter for parameter in network.parameters() if parameter not in body]


def export(network: Any, weights: dict[str, Tensor], params: Train, folder: Path) -> None:
    """Writes a stock checkpoint. `network` may be sharded, so only `weights` is read."""
    # ZeRO makes the parameters views of one buffer, which safetensors would take for tied weights.
    weights = {name: each.to("cpu", copy=True) for name, each in weights.items()}
    # The loss checks miss the last update, and any weights that no label reaches.
    if non_finite := next((name for name, each in weights.items() if not each.isfinite().all()), None):
        raise InputError(
            f"After training, {non_finite} holds NaN or infinity. Lower the learning rates under train, or check the "
            "weights of train.backbone."
        )
    network.save_pretrained(folder, state_dict=_merge_lora(network, weights) if params.lora_rank else weights)


def _merge_lora(network: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Merges LoRA into the state dict. peft needs a whole network, which under ZeRO-3 means a second copy."""
    from peft.tuners.lora import Linear

    for name, layer in network.named_modules():
        if isinstance(layer, Linear):
            down, up = (weights.pop(f"{name}.lora_{part}.default.weight").float() for part in "AB")
            change, base = layer.scaling["default"] * up @ down, weights[f"{name}.base_layer.weight"]
            base.copy_(base + (change.T if layer.fan_in_fan_out else change))
    return {name.replace(".base_layer.", "."): each for name, each in weights.items()}


def _add_lora(network: Any, rank: int, alpha: int) -> None:
    from peft import LoraConfig, inject_adapter_in_model
    from transformers.pytorch_utils import Conv1D

    # Applied to the body only, which it freezes. The head is trained in full.
    body = network.base_model
    layers = [name for name, module in body.named_modules() if isinstance(module, torch.nn.Linear | Conv1D)]
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=alpha, target_modules=layers), body)
