"""Models that `--model` knows by name. They start from random weights."""

from typing import Any

_BYTES = {"vocab_size": 256, "bos_token_id": None, "eos_token_id": None}
_TINY_LLAMA = {
    **_BYTES,
    "num_hidden_layers": 4,
    "hidden_size": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 1024,
}
_QWEN3 = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960, "rope_theta": 1e6}
_QWEN3_MOE = {"model_type": "qwen3_moe", **_QWEN3, "num_key_value_heads": 4, "norm_topk_prob": True}

# A key that is left out has transformers' default for the family.
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {"model_type": "gpt2", **_BYTES, "n_layer": 4, "n_embd": 128, "n_head": 4, "n_positions": 256},
    "tiny-llama": {"model_type": "llama", **_TINY_LLAMA, "intermediate_size": 352},
    "tiny-moe": {"model_type": "mixtral", **_TINY_LLAMA, "intermediate_size": 192, "num_local_experts": 4},
    "tiny-qwen3": {"model_type": "qwen3", **_TINY_LLAMA, "intermediate_size": 352, "head_dim": 32},
    "tiny-qwen3-moe": {
        "model_type": "qwen3_moe",
        **_TINY_LLAMA,
        "intermediate_size": 352,
        "moe_intermediate_size": 96,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
    },
    "tiny-deepseek-v3": {
        "model_type": "deepseek_v3",
        **_TINY_LLAMA,
        "num_key_value_heads": 8,
        "intermediate_size": 352,
        "q_lora_rank": 64,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 64,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 4,
        "topk_group": 2,
    },
    "gpt2-124m": {"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12, "vocab_size": 50257},
    "llama3-70b": {
        "model_type": "llama",
        "num_hidden_layers": 80,
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
    },
    "mistral-7b": {"model_type": "mistral", "max_position_embeddings": 32768, "rms_norm_eps": 1e-5},
    "mixtral-8x7b": {"model_type": "mixtral", "max_position_embeddings": 32768},
    "qwen3-8b": {"model_type": "qwen3", **_QWEN3, "num_hidden_layers": 36, "intermediate_size": 12288},
    "qwen3-32b": {
        "model_type": "qwen3",
        **_QWEN3,
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 25600,
        "num_attention_heads": 64,
    },
    "qwen3-30b-a3b": {**_QWEN3_MOE, "num_hidden_layers": 48},
    "qwen3-235b-a22b": {
        **_QWEN3_MOE,
        "num_hidden_layers": 94,
        "hidden_size": 4096,
        "num_attention_heads": 64,
        "moe_intermediate_size": 1536,
    },
    "deepseek-v3": {
        "model_type": "deepseek_v3",
        "max_position_embeddings": 163840,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 40.0,
            "original_max_position_embeddings": 4096,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
}
