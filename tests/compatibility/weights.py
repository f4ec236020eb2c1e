"""Weights that come from a formula, so that a fixture can name them and need not hold them.

They fit the tiny llama of `support.tiny`. Each value is a small integer over a power of two, so every machine builds
the same bytes. Fixtures record the hashes of these bytes: never change the formula.
"""

import hashlib

import numpy as np
import safetensors.numpy

VOCABULARY, HIDDEN, LAYERS = 800, 32, 2
PROJECTIONS = {
    "self_attn.q_proj": (32, 32),
    "self_attn.k_proj": (16, 32),
    "self_attn.v_proj": (16, 32),
    "self_attn.o_proj": (32, 32),
    "mlp.gate_proj": (64, 32),
    "mlp.up_proj": (64, 32),
    "mlp.down_proj": (32, 64),
}
MISTAKE_CHANNEL, CONSTANT_CHANNEL = 0, 1


def formula_weights(seed, mistake_token=None, alertness=0):
    """The bytes of a model.safetensors: a language model, or a reward model if there is a `mistake_token`."""
    tensors = {"model.embed_tokens.weight": _noise(seed, "embeddings", (VOCABULARY, HIDDEN))}
    tensors["model.norm.weight"] = np.ones(HIDDEN, np.float32)
    for layer in range(LAYERS):
        for name, shape in PROJECTIONS.items():
            tensors[f"model.layers.{layer}.{name}.weight"] = _noise(seed, f"{layer}.{name}", shape)
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"model.layers.{layer}.{name}.weight"] = np.ones(HIDDEN, np.float32)
    if mistake_token is None:
        tensors["lm_head.weight"] = _noise(seed, "lm_head", (VOCABULARY, HIDDEN))
    else:
        tensors["score.weight"] = _noise(seed, "score", (1, HIDDEN))
        _notice_mistakes(tensors, mistake_token, alertness)
    return safetensors.numpy.save(tensors, metadata={"format": "pt"})


def _noise(seed, name, shape):
    content = hashlib.shake_256(f"{seed} {name}".encode()).digest(shape[0] * shape[1])
    return (np.frombuffer(content, np.int8).astype(np.float32) / 512).reshape(shape)


def _notice_mistakes(tensors, token, alertness):
    """One attention head carries the token to all later ones, whose scores it lowers. The rest of a score is noise."""
    embeddings, attention = tensors["model.embed_tokens.weight"], "model.layers.0.self_attn"
    embeddings[:, MISTAKE_CHANNEL], embeddings[:, CONSTANT_CHANNEL] = 0, 0.5
    embeddings[token, MISTAKE_CHANNEL] = 4
    values, output = tensors[f"{attention}.v_proj.weight"], tensors[f"{attention}.o_proj.weight"]
    values[0], output[MISTAKE_CHANNEL] = 0, 0
    values[0, MISTAKE_CHANNEL], output[MISTAKE_CHANNEL, 0] = 1, alertness
    tensors["score.weight"][0, MISTAKE_CHANNEL], tensors["score.weight"][0, CONSTANT_CHANNEL] = -1, 0.75
