"""LoRA on every linear layer of a model's body, and on the experts of a mixture. peft is slow to import."""

from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from prmflow.inference.shape import expert_weights


def add_lora(network: Any, rank: int, alpha: int) -> None:
    """Freezes the body. The head is trained in full."""
    from peft import LoraConfig, inject_adapter_in_model

    body = network.base_model
    # A subclass, such as a router, has a forward pass of its own that an adapter cannot wrap.
    layers = [name for name, module in body.named_modules() if type(module) in (nn.Linear, Conv1D)]
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=layers, target_parameters=list(expert_weights(body)))
    inject_adapter_in_model(config, body)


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
