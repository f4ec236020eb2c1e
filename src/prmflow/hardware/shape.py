"""A model's sizes, read from its weights or its config. Those of the presets' models are known without the Hub."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from prmflow.config.hub import ModelSource

SIZE_FIELDS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
    *("vocab_size", "max_position_embeddings", "tie_word_embeddings"),
)
MODELS = {
    "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", 28, 1536, 8960, 12, 2, 151936, 32768, True),
    "Qwen/Qwen2.5-Math-1.5B-Instruct": ("qwen2", 28, 1536, 8960, 12, 2, 151936, 4096, True),
    "Qwen/Qwen2.5-7B-Instruct": ("qwen2", 28, 3584, 18944, 28, 4, 152064, 32768, False),
    "Qwen/Qwen2.5-7B": ("qwen2", 28, 3584, 18944, 28, 4, 152064, 131072, False),
    "Qwen/Qwen2.5-Math-7B-Instruct": ("qwen2", 28, 3584, 18944, 28, 4, 152064, 4096, False),
    "Qwen/Qwen2.5-Math-PRM-7B": ("qwen2", 28, 3584, 18944, 28, 4, 152064, 4096, False),
    "google/gemma-2-27b-it": ("gemma2", 46, 4608, 36864, 32, 16, 256000, 8192, True),
    "meta-llama/Meta-Llama-3-8B-Instruct": ("llama", 32, 4096, 14336, 32, 8, 128256, 8192, False),
    "deepseek-ai/deepseek-math-7b-base": ("llama", 30, 4096, 11008, 32, 32, 102400, 4096, False),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", 30, 576, 1536, 9, 3, 49152, 8192, True),
    "HuggingFaceTB/SmolLM2-360M-Instruct": ("llama", 32, 960, 2560, 15, 5, 49152, 8192, True),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": ("llama", 24, 2048, 8192, 32, 32, 49152, 8192, True),
    "HuggingFaceTB/SmolLM3-3B": ("smollm3", 36, 2048, 11008, 16, 4, 128256, 65536, True),
}
"""Each model's type, and then its `SIZE_FIELDS`."""


@dataclass(frozen=True)
class ModelShape:
    body: int
    """The number of parameters without the language-model head, which a reward model drops."""
    embeddings: int
    head: int
    """The parameters of the language-model head, or 0 if it is tied to the embeddings."""
    linear_widths: int
    """The sum of input and output widths over the body's linear layers: LoRA's parameters per unit of rank."""
    layers: int
    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    context: int | None
    stored_bytes: float = 2
    """Bytes per weight when served."""
    has_softcap: bool = False

    @classmethod
    def of_model(cls, model: Any) -> Self:
        from torch.nn import Linear
        from transformers.pytorch_utils import Conv1D

        config, body = model.config.get_text_config(), model.base_model.num_parameters()
        # Gemma 4's layers differ in their heads. The widest count, so that the plan errs on the safe side.
        own = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
        linear = [each for each in model.base_model.modules() if isinstance(each, Linear | Conv1D)]
        experts, hidden = expert_weights(model.base_model).values(), config.hidden_size

        def largest(name: str) -> int:
            return int(max(np.max(getattr(each, name, None) or 0) for each in own))

        heads = largest("num_attention_heads") or 1
        return cls(
            body=body,
            embeddings=config.vocab_size * hidden,
            head=model.num_parameters() - body,
            linear_widths=sum(sum(each.weight.shape) for each in linear) + sum(n * (a + b) for n, a, b in experts),
            layers=config.num_hidden_layers,
            hidden=hidden,
            intermediate=largest("intermediate_size") or 4 * hidden,
            heads=heads,
            key_heads=largest("num_key_value_heads") or heads,
            head_size=largest("qk_head_dim") or largest("head_dim") or hidden // heads,
            vocabulary=config.vocab_size,
            context=getattr(config, "max_position_embeddings", None),
            has_softcap=bool(getattr(config, "attn_logit_softcapping", None)),
        )

    @classmethod
    def of_config(cls, config: Any) -> Self:
        import torch
        from transformers import AutoModelForCausalLM

        with torch.device("meta"):
            shape = cls.of_model(AutoModelForCausalLM.from_config(config))
        if not (quantized := getattr(config, "quantization_config", None)):
            return shape
        # Quantisation schemes state their bits in many ways. If unsure, guess low, so that nothing is refused.
        return replace(
            shape, stored_bytes=1 if quantized.get("quant_method") == "fp8" else quantized.get("bits", 4) / 8
        )

    @classmethod
    def of_source(cls, source: ModelSource) -> Self | None:
        """None for an architecture that transformers does not have, which vLLM may."""
        from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

        with source.loading():
            fields, _ = PreTrainedConfig.get_config_dict(source.location, revision=source.revision)
        # Qwen's reward models name a config class of their own, and run as the stock one.
        if fields.get("model_type") not in CONFIG_MAPPING:
            return None
        config = CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
        known = [each for each in (config, config.get_text_config()) if type(each) in MODEL_FOR_CAUSAL_LM_MAPPING]
        return cls.of_config(known[-1]) if known else None

    @property
    def weights(self) -> int:
        return self.body + self.head

    @property
    def kv_elements(self) -> int:
        """The size of one token's keys and values in one layer."""
        return 2 * self.key_heads * self.head_size

    @property
    def slot_elements(self) -> int:
        """The size of one token in the prefix cache: its keys and values, and its last hidden state."""
        return self.layers * self.kv_elements + self.hidden

    def as_reward_model(self) -> Self:
        return replace(self, head=0)

    def cut(self, share: float) -> Self:
        """The shape with only that fraction of the layers."""
        body = self.embeddings + round((self.body - self.embeddings) * share)
        return replace(self, body=body, layers=max(1, round(self.layers * share)))


def expert_weights(model: Any) -> dict[str, tuple[int, ...]]:
    """The shapes, by name, of a mixture's experts. transformers stacks them in one tensor, and not in linear layers."""
    shapes = {name: getattr(each, "ds_shape", each.shape) for name, each in model.named_parameters()}
    return {name: tuple(shape) for name, shape in shapes.items() if len(shape) == 3 and "conv" not in name}


def published_sizes(name: str) -> dict[str, Any]:
    return dict(zip(SIZE_FIELDS, MODELS[name][1:], strict=True))


def published_weights(name: str) -> int:
    """The number of parameters, less norms and biases. It needs no import of transformers, which takes seconds."""
    layers, hidden, intermediate, heads, key_heads, vocabulary, _, is_tied = published_sizes(name).values()
    attention = 2 * hidden * hidden * (heads + key_heads) // heads
    return int(layers * (attention + 3 * hidden * intermediate) + vocabulary * hidden * (1 if is_tied else 2))


def published_config(name: str) -> Any:
    """A config with the model's real sizes, and defaults for everything else."""
    from transformers import AutoConfig

    model_type = MODELS[name][0]
    own = {"head_dim": 128} if model_type == "gemma2" else {}
    return AutoConfig.for_model(model_type, **published_sizes(name), **own)
