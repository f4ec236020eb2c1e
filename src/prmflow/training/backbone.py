"""The backbone that training starts from: checking and loading it, cutting it after a layer, LoRA, and exporting it."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from prmflow.config.hub import backbone_source
from prmflow.config.model_stages import TrainParams
from prmflow.core.errors import InputError
from prmflow.hardware.shape import expert_weights
from prmflow.model.classifier import blocks_of, empty_body, head_of, is_causal, open_body, stored_head, with_head
from prmflow.training.objective import get_objective
from prmflow.training.parent import continued_parent

LAYER_NUMBER = re.compile(r"\.(\d+)\.")

OUTPUTS = {1: ["positive"], 3: ["negative", "neutral", "positive"]}
"""The names of a head's outputs, by its number of classes."""


def check_backbone(params: TrainParams) -> None:
    """Refuses what cannot be trained, from its config and tokenizer alone."""
    (source := backbone_source(params)).check()
    config, other = source.load(AutoConfig), "Set train.backbone to"
    if (body := empty_body(config)) is None or not is_causal(body):
        raise InputError(f"{params.backbone} is no decoder-only language model. {other} one, such as Qwen or Gemma.")
    if getattr(config, "quantization_config", None):
        raise InputError(f"{params.backbone} is quantised, and cannot be saved with a head. {other} its bf16 weights.")
    if not source.load(AutoTokenizer).encode("2 + 3", add_special_tokens=False):
        raise InputError(f"{params.backbone} has no tokenizer. Save one in its folder.")
    context = getattr(config.get_text_config(), "max_position_embeddings", None) or params.max_length
    if 0 < context < params.max_length and params.mode == "fine_tune":  # A frozen backbone is read as far as it goes.
        raise InputError(f"{params.backbone} reads at most {context} tokens. Lower train.max_length to that.")


def backbone_config(params: TrainParams) -> Any:
    """LongRoPE changes all positions once a batch is long. As in vLLM, its long scale is used at every length."""
    config = backbone_source(params).load(AutoConfig)
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    rope |= {name: rope[name.replace("short", "long")] for name in ("short_factor", "short_mscale") if name in rope}
    return config


def load_backbone(
    params: TrainParams, dtype: torch.dtype, as_language_model: bool = False, has_finished: bool = False
) -> Any:
    """Loads the backbone for fine-tuning, with its language-model head or a classification head."""
    torch.manual_seed(params.seed)
    if as_language_model:
        network = backbone_source(params).load(AutoModelForCausalLM, dtype=dtype)
    else:
        network = load_classifier(params, dtype, outputs_of(params, has_finished))
        if parent := continued_parent(params):
            kept = parent.classes + min(has_finished, parent.scoring.has_finished)
            for name, weights in stored_head(parent.source).items():
                if name in (own := head_of(network).state_dict()):
                    own[name][:kept] = weights[:kept]
    network.get_input_embeddings().requires_grad_(False)
    if params.lora_rank:
        add_lora(network, params.lora_rank, params.lora_alpha)
    if params.gradient_checkpointing:
        network.gradient_checkpointing_enable({"use_reentrant": False})
    return network.train()


def load_classifier(params: TrainParams, dtype: Any, outputs: list[str], layers: int | None = None) -> Any:
    """The backbone, or its first `layers`, under a head of zeros.

    A random head on a trained backbone starts out confidently wrong, and a short run is spent unlearning that.
    """
    config = backbone_config(params)
    return with_head(open_body(backbone_source(params), _cut(config, layers) if layers else config, dtype), outputs)


def outputs_of(params: TrainParams, has_finished: bool = False, next_tokens: Sequence[int] = ()) -> list[str]:
    classes = OUTPUTS[get_objective(params).classes]
    return classes + [f"next_{token}" for token in next_tokens] + ["finished"] * has_finished


def head_parameters(network: Any) -> list[torch.nn.Parameter]:
    body = set(network.base_model.parameters())
    return [parameter for parameter in network.parameters() if parameter not in body]


def layers_at(config: Any, depths: Iterable[float]) -> list[int]:
    """For each share of the layers, the first layer from there on after which the model can be cut."""
    whole = config.get_text_config().num_hidden_layers
    wanted = {max(1, round(depth * whole)) for depth in depths}
    return sorted({next((each for each in range(first, whole) if _can_cut(config, each)), whole) for first in wanted})


def final_norm(body: Any) -> Any:
    decoder = body.get_decoder()
    norms = [each for each in decoder.children() if type(each).__name__.endswith("Norm")]
    return getattr(decoder, "norm", norms[-1] if norms else None)


def _cut(config: Any, layers: int) -> Any:
    """The config of the first `layers`, as it is read back from a checkpoint."""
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


def _can_cut(config: Any, layers: int) -> bool:
    """Gemma 4 must end with full attention, and its small models size an embedding by their number of layers."""
    try:
        whole, part = empty_body(config), empty_body(_cut(config, layers))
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


def add_lora(network: Any, rank: int, alpha: int) -> None:
    """Freezes the body. The head is trained in full."""
    from peft import LoraConfig, inject_adapter_in_model

    body = network.base_model
    # A subclass, such as a router, has a forward pass of its own that an adapter cannot wrap.
    layers = [name for name, module in body.named_modules() if type(module) in (nn.Linear, Conv1D)]
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=layers, target_parameters=list(expert_weights(body)))
    inject_adapter_in_model(config, body)


def export(network: Any, weights: dict[str, Tensor], params: TrainParams, folder: Path) -> None:
    """Writes a stock checkpoint. `network` may be sharded, so only `weights` is read, and it is changed."""
    # ZeRO makes the parameters views of one buffer, which safetensors would take for tied weights.
    for name in weights:
        weights[name] = weights[name].to("cpu", copy=True)
    # The loss checks miss the last update, and any weights that no label reaches.
    if non_finite := next((name for name, each in weights.items() if not each.isfinite().all()), None):
        raise InputError(
            f"After training, {non_finite} holds NaN or infinity. Lower the learning rates under train, or check the "
            "weights of train.backbone."
        )
    network.save_pretrained(folder, state_dict=merge_lora(network, weights) if params.lora_rank else weights)


def merge_lora(network: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Merges LoRA into the state dict. peft needs a whole network, which under ZeRO-3 means a second copy."""
    from peft.tuners.lora import LoraLayer, ParamWrapper

    adapters: dict[str, Any] = {name: each for name, each in network.named_modules() if isinstance(each, LoraLayer)}
    merged = {_unwrapped(name): each for name, each in weights.items() if ".lora_" not in name}
    for name, layer in adapters.items():
        down, up = (weights[f"{name}.lora_{part}.default.weight"].float() for part in "AB")
        own, is_transposed = "weight", layer.fan_in_fan_out
        if isinstance(layer, ParamWrapper):
            own, is_transposed = layer.parameter_name, getattr(layer.get_base_layer(), "is_transposed", False)
            down, up = down.unflatten(0, (layer.num_experts, -1)), up.unflatten(1, (-1, layer.num_experts))
            up = up.permute(2, 0, 1)
        change, base = layer.scaling["default"] * up @ down, merged[_unwrapped(f"{name}.{own}")]
        base.copy_(base + (change.mT if is_transposed else change))
    return merged


def _unwrapped(name: str) -> str:
    return name.replace(".base_layer", "")
