"""A Llama as a function of its weights, which keep transformers' names and its [out, in] orientation."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

Weights = dict[str, Array]
NO_TARGET = -100


@dataclass
class Llama:
    config: dict[str, Any]
    weights: Weights

    def loss(self, input_ids: Array, labels: Array) -> Array:
        """The mean over the whole batch's targets. The compiler adds the collectives that this takes."""
        logits = self.logits(input_ids).astype(jnp.float32)
        is_target = labels != NO_TARGET
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.where(is_target, labels, 0))
        return losses.mean(where=is_target)

    def logits(self, input_ids: Array) -> Array:
        x = self.weights["model.embed_tokens.weight"][input_ids]  # [batch, seq, hidden]
        for number in range(self.config["num_hidden_layers"]):
            block = f"model.layers.{number}"
            x = x + self.attention(f"{block}.self_attn", self.norm(f"{block}.input_layernorm", x))
            x = x + self.mlp(f"{block}.mlp", self.norm(f"{block}.post_attention_layernorm", x))
        head = "model.embed_tokens" if self.config["tie_word_embeddings"] else "lm_head"
        return self.linear(head, self.norm("model.norm", x))  # [batch, seq, vocab]

    def attention(self, module: str, x: Array) -> Array:
        batch, seq, hidden = x.shape
        by_head = (batch, seq, -1, hidden // self.config["num_attention_heads"])
        q = self.linear(f"{module}.q_proj", x).reshape(by_head)  # [batch, seq, heads, head_size]
        k = self.linear(f"{module}.k_proj", x).reshape(by_head)  # [batch, seq, kv_heads, head_size]
        v = self.linear(f"{module}.v_proj", x).reshape(by_head)
        mixed = jax.nn.dot_product_attention(self.rotated(q), self.rotated(k), v, is_causal=True)
        return self.linear(f"{module}.o_proj", mixed.reshape(batch, seq, hidden))

    def rotated(self, x: Array) -> Array:
        _, seq, _, head_size = x.shape
        frequencies = self.config["rope_theta"] ** -(jnp.arange(0, head_size, 2) / head_size)
        angles = jnp.outer(jnp.arange(seq), frequencies)[:, None]  # [seq, 1, head_size/2]
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)

    def mlp(self, module: str, x: Array) -> Array:
        gate = jax.nn.silu(self.linear(f"{module}.gate_proj", x))  # [batch, seq, inner]
        return self.linear(f"{module}.down_proj", gate * self.linear(f"{module}.up_proj", x))

    def norm(self, module: str, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        mean_square = jnp.mean(wide * wide, axis=-1, keepdims=True)
        normed = wide * jax.lax.rsqrt(mean_square + self.config["rms_norm_eps"])
        return normed.astype(x.dtype) * self.weights[f"{module}.weight"]

    def linear(self, module: str, x: Array) -> Array:
        return x @ self.weights[f"{module}.weight"].T
