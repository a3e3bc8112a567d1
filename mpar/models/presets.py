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

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {"model_type": "gpt2", **_BYTES, "n_layer": 4, "n_embd": 128, "n_head": 4, "n_positions": 256},
    "tiny-llama": {"model_type": "llama", **_TINY_LLAMA, "intermediate_size": 352},
    "tiny-moe": {"model_type": "mixtral", **_TINY_LLAMA, "intermediate_size": 192, "num_local_experts": 4},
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
}
