"""A language model with random weights, made on the spot so that nothing is downloaded."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils import logging

# vLLM's kernels need heads of 64 or more, and eight of them can be split over eight GPUs.
SIZES = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
LAYERS, CONTEXT = 2, 131_072
"""The context is long enough for any --max-model-len that a user's command may state."""


def save_tiny_model(folder: Path) -> None:
    """Saves a tiny random Llama with a byte-level tokenizer."""
    names = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)

    lengths = {"num_hidden_layers": LAYERS, "max_position_embeddings": CONTEXT, "vocab_size": len(names)}
    config = AutoConfig.for_model("llama", **SIZES, **lengths, bos_token_id=None, eos_token_id=0)
    torch.manual_seed(0)
    logging.disable_progress_bar()
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
