"""Loading the backbone that training starts from, and exporting the trained checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from prmflow.config.training import Train
from prmflow.core.errors import InputError
from prmflow.inference.classifier import empty_body, head_of, is_causal, open_body, stored_head, with_head
from prmflow.inference.source import backbone_source
from prmflow.training.frozen.cutting import cut
from prmflow.training.lora import add_lora, merge_lora
from prmflow.training.objective import get_objective
from prmflow.training.parent import parent_of

OUTPUTS = {1: ["positive"], 3: ["negative", "neutral", "positive"]}
"""The names of a head's outputs, by its number of classes."""


def check_backbone(params: Train) -> None:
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


def backbone_config(params: Train) -> Any:
    """LongRoPE changes all positions once a batch is long. As in vLLM, its long scale is used at every length."""
    config = backbone_source(params).load(AutoConfig)
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    rope |= {name: rope[name.replace("short", "long")] for name in ("short_factor", "short_mscale") if name in rope}
    return config


def load_backbone(
    params: Train, dtype: torch.dtype, as_language_model: bool = False, has_finished: bool = False
) -> Any:
    """Loads the backbone for fine-tuning, with its language-model head or a classification head."""
    torch.manual_seed(params.seed)
    if as_language_model:
        network = backbone_source(params).load(AutoModelForCausalLM, dtype=dtype)
    else:
        network = load_classifier(params, dtype, outputs_of(params, has_finished))
        if (parent := parent_of(params)) and not parent.head_obstacle(params):
            kept = parent.classes + min(has_finished, parent.scoring.has_finished)
            for name, weights in stored_head(parent.source).items():
                if name in (own := head_of(network).state_dict()):
                    own[name][:kept] = weights[:kept]
    network.get_input_embeddings().requires_grad_(not params.freeze_embeddings)
    if params.lora_rank:
        add_lora(network, params.lora_rank, params.lora_alpha)
    if params.gradient_checkpointing:
        network.gradient_checkpointing_enable({"use_reentrant": False})
    return network.train()


def load_classifier(params: Train, dtype: Any, outputs: list[str], layers: int | None = None) -> Any:
    """The backbone, or its first `layers`, under a head of zeros.

    A random head on a trained backbone starts out confidently wrong, and a short run is spent unlearning that.
    """
    config = backbone_config(params)
    return with_head(open_body(backbone_source(params), cut(config, layers) if layers else config, dtype), outputs)


def outputs_of(params: Train, has_finished: bool = False, next_tokens: Sequence[int] = ()) -> list[str]:
    classes = OUTPUTS[get_objective(params).classes]
    return classes + [f"next_{token}" for token in next_tokens] + ["finished"] * has_finished


def head_parameters(network: Any) -> list[torch.nn.Parameter]:
    body = set(network.base_model.parameters())
    return [parameter for parameter in network.parameters() if parameter not in body]


def export(network: Any, weights: dict[str, Tensor], params: Train, folder: Path) -> None:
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
