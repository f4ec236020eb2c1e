"""A tiny random language model of each family, saved as that family's published checkpoints are."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from support.tiny import tiny_config

LAYERS = 4
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 4096}
GEMMA_4 = ALTERNATING | {"global_head_dim": 16, "vocab_size_per_layer_input": 800, "pad_token_id": 0}
LINEAR = {"layer_types": ["linear_attention", "full_attention"] * 2, "head_dim": 32}
LINEAR |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 4.0, 8.0]}
VISION = {"hidden_size": 16, "intermediate_size": 16}

TEXT = {
    "gemma3": ("gemma3_text", ALTERNATING),
    "gemma4": ("gemma4_text", GEMMA_4 | {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2}),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA_4
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "attention_k_eq_v": True}
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    ),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", ALTERNATING),
    "granite": ("granite", {"embedding_multiplier": 3.0, "logits_scaling": 4.0, "attention_multiplier": 0.2}),
    "granite_hybrid": (
        "granitemoehybrid",
        {"layer_types": ["mamba", "attention"] * 2, "num_local_experts": 4, "shared_intermediate_size": 16}
        | {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16},
    ),
    "phi3": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64}),
    "qwen3_5": ("qwen3_5_text", LINEAR),
    "qwen3_5_moe": ("qwen3_5_moe_text", LINEAR | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"num_experts": 4}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16}),
    "llama4": ("llama4_text", {"num_local_experts": 4, "intermediate_size_mlp": 32}),
    "mamba": ("mamba", {"state_size": 4}),
    "deepseek": (
        "deepseek_v3",
        EXPERTS
        | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}
        | {"kv_lora_rank": 8, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
    ),
}
WITH_VISION = {
    "gemma3_vision": ("gemma3", "gemma3", VISION | {"num_hidden_layers": 1, "num_attention_heads": 2}),
    "gemma4_vision": ("gemma4", "gemma4_moe", VISION | {"num_hidden_layers": 1, "head_dim": 8}),
    "qwen3_5_vision": ("qwen3_5", "qwen3_5", VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}),
    "qwen3_5_moe_vision": ("qwen3_5_moe", "qwen3_5_moe", VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}),
}
FAMILIES = [*TEXT, *WITH_VISION]


def family_config(family):
    if family in WITH_VISION:
        model_type, text, vision = WITH_VISION[family]
        return AutoConfig.for_model(model_type, text_config=family_config(text).to_dict(), vision_config=vision)
    model_type, changes = TEXT[family]
    return tiny_config(model_type, num_hidden_layers=LAYERS, max_position_embeddings=512, **changes)


def saved_family(family, folder, tokenizer):
    torch.manual_seed(0)
    auto_class = AutoModelForImageTextToText if family in WITH_VISION else AutoModelForCausalLM
    auto_class.from_config(family_config(family)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
