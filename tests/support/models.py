"""The test models are awkward on purpose: a prime vocabulary, widths that split unevenly, no zero bias."""

import json

import numpy as np
from safetensors.numpy import save_file

from mpar.layout.params import tensor_shapes
from mpar.models.families import model_from_config

_TOKENS = {"vocab_size": 61, "bos_token_id": None, "eos_token_id": None}
_GPT2 = {"model_type": "gpt2", **_TOKENS, "n_layer": 4, "n_embd": 48, "n_head": 12, "n_inner": 50, "n_positions": 80}
_LLAMA = {
    **_TOKENS,
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 24,
    "num_attention_heads": 12,
    "num_key_value_heads": 6,
    "head_dim": 4,
    "intermediate_size": 37,
    "max_position_embeddings": 80,
    "rope_theta": 100.0,
}
_WINDOW = {"use_sliding_window": True, "sliding_window": 6}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 20}
_EXPERTS = {"moe_intermediate_size": 7, "num_experts_per_tok": 2}
_QWEN3_MOE = {**_LLAMA, **_EXPERTS, "model_type": "qwen3_moe", "num_experts": 5}
_NEOX = {
    **_TOKENS,
    "model_type": "gpt_neox",
    "num_hidden_layers": 4,
    "hidden_size": 36,
    "num_attention_heads": 6,
    "intermediate_size": 29,
    "max_position_embeddings": 80,
    "rotary_pct": 0.7,
    "rotary_emb_base": 100,
}
_DEEPSEEK = {
    **{key: value for key, value in _LLAMA.items() if key != "head_dim"},
    **_EXPERTS,
    "model_type": "deepseek_v3",
    "num_attention_heads": 6,
    "q_lora_rank": 10,
    "kv_lora_rank": 7,
    "qk_nope_head_dim": 3,
    "qk_rope_head_dim": 4,
    "v_head_dim": 5,
    "first_k_dense_replace": 1,
    "n_routed_experts": 6,
    "n_shared_experts": 2,
    "n_group": 3,
    "topk_group": 2,
}
CONFIGS = {
    "gpt2": _GPT2,
    "gpt2-untied": {**_GPT2, "tie_word_embeddings": False, "scale_attn_by_inverse_layer_idx": True},
    "gpt2-deep": {**_GPT2, "n_layer": 12, "n_embd": 12, "n_head": 2, "n_inner": 13},
    "llama": {**_LLAMA, "attention_bias": True, "mlp_bias": True, "pad_token_id": 3},
    "llama-tied": {
        **_LLAMA,
        "tie_word_embeddings": True,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 16,
        },
    },
    "llama-two-keys": {**_LLAMA, "num_key_value_heads": 2, "attention_bias": True},
    "mixtral": {**_LLAMA, "model_type": "mixtral", "num_local_experts": 4, "intermediate_size": 11},
    "mistral": {**_LLAMA, "model_type": "mistral", "sliding_window": 5},
    "qwen2": {**_LLAMA, "model_type": "qwen2", **_WINDOW, "max_window_layers": 2, "rope_scaling": _YARN},
    "qwen3": {**_LLAMA, "model_type": "qwen3", "num_key_value_heads": 2, "head_dim": 6, "tie_word_embeddings": True},
    "qwen3-moe": {**_QWEN3_MOE, **_WINDOW, "mlp_only_layers": [1]},
    "qwen3-moe-normalised": {**_QWEN3_MOE, "norm_topk_prob": True, "decoder_sparse_step": 2, "attention_bias": True},
    "neox": _NEOX,
    "neox-serial": {**_NEOX, "use_parallel_residual": False, "hidden_act": "gelu_fast", "tie_word_embeddings": True},
    "gpt2-erf": {**_GPT2, "activation_function": "gelu"},
    "deepseek": {**_DEEPSEEK, "rope_scaling": {**_YARN, "mscale": 1.0, "mscale_all_dim": 0.7}, "attention_bias": True},
    "deepseek-plain": {**_DEEPSEEK, "q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
}

# Clipping bites, and the decay and the warm-up show.
TRAINING = {
    "seq_len": 9,
    "global_batch_size": 24,
    "max_steps": 5,
    "learning_rate": 0.01,
    "lr_scheduler_type": "cosine",
    "weight_decay": 0.1,
    "adam_epsilon": 1e-4,
    "max_grad_norm": 0.05,
    "dtype": "float64",
    "device": "cpu",
    "fused_kernels": False,  # through the doubles they are slow and need a C++ compiler
}


def random_weights(config, seed=0):
    rng, weights = np.random.default_rng(seed), {}
    for name, shape in tensor_shapes(model_from_config(config, "test").specs).items():
        is_gain = len(shape) == 1 and name.endswith("weight")
        weights[name] = ((rng.integers(-256, 257, shape) / 1024) + is_gain).astype(np.float32)
    return weights


def write_model(folder, config, weights=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(random_weights(config) if weights is None else weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_samples(path, samples):
    path.write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    return path


def ragged_samples(count=50, longest=9, seed=1):
    """Of every length, with a third of the labels masked, and some with no target at all."""
    rng, samples = np.random.default_rng(seed), []
    for _ in range(count):
        ids = rng.integers(0, 61, rng.integers(1, longest + 1))
        samples.append({"input_ids": ids.tolist(), "labels": np.where(rng.random(ids.size) < 0.3, -100, ids).tolist()})
    return samples
