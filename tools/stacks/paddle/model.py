"""A Llama as a list of layers, with fleet's tensor-parallel linears in its blocks.

The embedding and the head are whole on every tp rank, because the vocabulary-parallel loss has no CPU kernel.
"""

import json
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear, LayerDesc, RowParallelLinear, SharedLayerDesc
from safetensors.numpy import load_file

EMBEDDING = "model.embed_tokens.weight"


class Source:
    """A Hugging Face folder to build layers from. It keeps this rank's parameters under their names there."""

    def __init__(self, folder: Path) -> None:
        self.config = json.loads((folder / "config.json").read_text())
        self.arrays = load_file(folder / "model.safetensors")
        self.parameters: dict[str, Tensor] = {}

    def load(self, name: str, parameter: Tensor) -> None:
        array = self.arrays[name]
        if is_transposed(name):
            array = array.T
        if parameter.is_distributed:
            tp_group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
            array = np.split(array, tp_group.nranks, parameter.split_axis)[tp_group.rank]
        parameter.set_value(np.ascontiguousarray(array, np.float32))
        self.parameters[name] = parameter

    def column_parallel(self, module: str) -> nn.Layer:
        outputs, inputs = self.arrays[f"{module}.weight"].shape
        layer = ColumnParallelLinear(inputs, outputs, has_bias=False, gather_output=False)
        self.load(f"{module}.weight", layer.weight)
        return layer

    def row_parallel(self, module: str) -> nn.Layer:
        outputs, inputs = self.arrays[f"{module}.weight"].shape
        layer = RowParallelLinear(inputs, outputs, has_bias=False, input_is_parallel=True)
        self.load(f"{module}.weight", layer.weight)
        return layer


def is_transposed(name: str) -> bool:
    """Paddle's linear layers hold [in, out], and transformers' hold [out, in]."""
    return name.endswith("_proj.weight")


class Table(nn.Embedding):
    """[vocab, hidden]: the embedding, or through `logits` the head."""

    def __init__(self, source: Source, name: str) -> None:
        super().__init__(*source.arrays[name].shape)
        source.load(name, self.weight)


def logits(table: Table, x: Tensor) -> Tensor:
    return paddle.matmul(x, table.weight, transpose_y=True)  # [batch, seq, vocab]


class Head(Table):
    def forward(self, x: Tensor) -> Tensor:
        return logits(self, x)


class RMSNorm(nn.Layer):
    def __init__(self, source: Source, module: str) -> None:
        super().__init__()
        self.epsilon = source.config["rms_norm_eps"]
        self.weight = self.create_parameter([source.config["hidden_size"]])
        source.load(f"{module}.weight", self.weight)

    def forward(self, x: Tensor) -> Tensor:
        mean_square = (x * x).mean(-1, keepdim=True)
        return x * paddle.rsqrt(mean_square + self.epsilon) * self.weight


class Attention(nn.Layer):
    def __init__(self, source: Source, module: str) -> None:
        super().__init__()
        config = source.config
        self.head_size = config["hidden_size"] // config["num_attention_heads"]
        self.queries_per_key = config["num_attention_heads"] // config["num_key_value_heads"]
        self.rope_theta = config["rope_theta"]
        self.q_proj = source.column_parallel(f"{module}.q_proj")
        self.k_proj = source.column_parallel(f"{module}.k_proj")
        self.v_proj = source.column_parallel(f"{module}.v_proj")
        self.o_proj = source.row_parallel(f"{module}.o_proj")

    def forward(self, x: Tensor) -> Tensor:
        seq = x.shape[1]
        q = self.rotated(self.by_head(self.q_proj(x)))  # [batch, heads/tp, seq, head_size]
        k = self.rotated(self.by_head(self.k_proj(x)))  # [batch, kv_heads/tp, seq, head_size]
        v = self.by_head(self.v_proj(x))
        k = k.repeat_interleave(self.queries_per_key, axis=1)
        v = v.repeat_interleave(self.queries_per_key, axis=1)
        scores = paddle.matmul(q, k, transpose_y=True) * self.head_size**-0.5  # [batch, heads/tp, seq, seq]
        future = paddle.triu(paddle.full([seq, seq], float("-inf")), diagonal=1)
        mixed = F.softmax(scores + future) @ v
        return self.o_proj(mixed.transpose([0, 2, 1, 3]).flatten(2))

    def by_head(self, x: Tensor) -> Tensor:
        batch, seq, _ = x.shape
        return x.reshape([batch, seq, -1, self.head_size]).transpose([0, 2, 1, 3])

    def rotated(self, x: Tensor) -> Tensor:
        frequencies = self.rope_theta ** -(np.arange(0, self.head_size, 2) / self.head_size)
        angles = paddle.to_tensor(np.outer(np.arange(x.shape[2]), frequencies), "float32")  # [seq, head_size/2]
        cos, sin = angles.cos(), angles.sin()
        first, second = x.chunk(2, axis=-1)
        return paddle.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Block(nn.Layer):
    def __init__(self, source: Source, module: str) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(source, f"{module}.input_layernorm")
        self.attention = Attention(source, f"{module}.self_attn")
        self.mlp_norm = RMSNorm(source, f"{module}.post_attention_layernorm")
        self.gate_proj = source.column_parallel(f"{module}.mlp.gate_proj")
        self.up_proj = source.column_parallel(f"{module}.mlp.up_proj")
        self.down_proj = source.row_parallel(f"{module}.mlp.down_proj")

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        normed = self.mlp_norm(x)
        inner = F.silu(self.gate_proj(normed)) * self.up_proj(normed)  # [batch, seq, inner/tp]
        return x + self.down_proj(inner)


def describe_layers(source: Source) -> list[LayerDesc]:
    """Descriptions, so that a pipeline stage builds only its own layers."""
    if source.config["tie_word_embeddings"]:
        embedding = SharedLayerDesc("table", Table, source=source, name=EMBEDDING)
        head = SharedLayerDesc("table", Table, forward_func=logits, source=source, name=EMBEDDING)
    else:
        embedding = LayerDesc(Table, source, EMBEDDING)
        head = LayerDesc(Head, source, "lm_head.weight")
    blocks = [LayerDesc(Block, source, f"model.layers.{n}") for n in range(source.config["num_hidden_layers"])]
    return [embedding, *blocks, LayerDesc(RMSNorm, source, "model.norm"), head]
