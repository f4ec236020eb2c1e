"""The sizes of the presets' models, so that GPUs can be planned without access to the Hub."""

from typing import Any

FIELDS = (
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


def published_sizes(name: str) -> dict[str, Any]:
    return dict(zip(FIELDS, MODELS[name][1:], strict=True))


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
