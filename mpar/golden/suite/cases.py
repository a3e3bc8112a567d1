"""The cases. Each is the same small run with one thing changed, so that a case which fails alone names its fault."""

from collections.abc import Mapping
from typing import Any, NamedTuple

VERSION = 1  # of the cases' bytes, which the tests pin

# These sizes divide over tp 2, pp 4 or 2 x 2 chunks, cp 4, and 8 replicas or micro-batches. Megatron pads a vocabulary
# to a multiple of 128 x tp. The weights are large, or every query would attend to all its keys alike.
MODEL = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
}
STEPS = 2  # the second shows what the first has left behind
OPTIONS = {
    "global_batch_size": 8,
    "seq_len": 16,
    "max_steps": 8,  # the length of the rate's linear decay
    "learning_rate": 0.003,
    "weight_decay": 0.1,
    "max_grad_norm": 0.1,  # which clips every step
}


class Case(NamedTuple):
    """The first four fields are for the reader, and go into suite.json."""

    fault: str
    layouts: str  # that show it
    report: str
    needs: tuple[str, ...] = ("grad",)  # the kinds of tensor without which a candidate could hide it

    model: Mapping[str, Any] = {}
    options: Mapping[str, Any] = {}
    has_prompts: bool = False
    earlier_steps: int = 0


CASES = {
    "tied_clip": Case(
        "A tied weight's gradient is not summed over its two stages, or the clip's norm counts it on both.",
        "pp 2 or more",
        "https://github.com/PaddlePaddle/Paddle/pull/78680",
        needs=("grad", "exp_avg"),
        model={"tie_word_embeddings": True},
    ),
    "unequal_targets": Case(
        "Each micro-batch or rank takes its own mean loss, over another number of targets.",
        "accumulation, dp or cp",
        "https://github.com/huggingface/transformers/pull/34191",
        has_prompts=True,
    ),
    "row_biases": Case(
        "A row-parallel bias is added before the all-reduce, and so once for each rank.",
        "tp 2 or more",
        "https://github.com/PaddlePaddle/Paddle/pull/35186",
        model={"attention_bias": True, "mlp_bias": True},
    ),
    "odd_vocabulary": Case(
        "A vocabulary that does not divide loses its last rows, or its padding takes part in the softmax.",
        "tp 2 or more, or any padding",
        "https://github.com/NVIDIA/Megatron-LM/issues/1754",
        model={"vocab_size": 251},
    ),
    "shared_key_heads": Case(
        "Queries get the wrong key head, or the gradient of a key head that ranks share is not summed over them.",
        "one rank for the order; tp 4 or Ulysses 4 for the sum",
        "https://github.com/bigcode-project/Megatron-LM/pull/37",
        model={"num_key_value_heads": 2},
    ),
    "sliding_window": Case(
        "Attention that is split over ranks ignores the window.",
        "cp 2 or more",
        "https://github.com/huggingface/accelerate/pull/4177",
        model={"model_type": "mistral", "sliding_window": 5},
    ),
    "packed_documents": Case(
        "The documents that share a sample see each other.",
        "any, and again with cp",
        "https://github.com/axolotl-ai-cloud/axolotl/pull/3796",
        options={"pack_documents": True},
    ),
    "experts": Case(
        "The experts' gradients are reduced over the wrong ranks, or the balance loss has the layout's factors in it.",
        "ep, tp, dp or accumulation",
        "https://github.com/NVIDIA/Megatron-LM/pull/5916",
        model={"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
        options={"router_aux_loss_coef": 0.1},
    ),
    "frozen_weights": Case(
        "A frozen weight is trained or decays, as when sharding it forgets that it was frozen.",
        "any, and again with sharding or tp",
        "https://github.com/pytorch/torchtitan/issues/3885",
        needs=("grad", "param"),
        options={"freeze": ("*.embed_tokens.*", "*.layers.1.*", "*.k_proj.*")},
    ),
    "muon": Case(
        "Muon orthogonalises each rank's shard, and not the whole matrix.",
        "tp or sharding",
        "https://github.com/deepspeedai/DeepSpeed/issues/8437",
        needs=("grad", "param"),
        options={"optim": "muon"},
    ),
    "resume": Case(
        "Adam's moments or its count are lost or misplaced in loading.",
        "any, if the state goes through the stack's own checkpoint",
        "https://github.com/KempnerInstitute/KempnerForge/pull/115",
        needs=("grad", "param"),
        earlier_steps=4,
    ),
    "dropout": Case(
        "Recomputation draws other masks than the forward pass did.",
        "any that recomputes",
        "https://github.com/allenai/OLMo-core/pull/828",
        options={"dropout": 0.25},
    ),
    "adam_epsilon": Case(
        "Adam's epsilon is lost or misplaced, or the clip scales a small gradient up.",
        "any",
        "https://github.com/karpathy/nanochat/issues/304",
        needs=("grad", "param"),
        options={"adam_epsilon": 1e-3, "max_grad_norm": 10.0},  # the one case that is not clipped
    ),
}
