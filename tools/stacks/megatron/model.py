"""A pack's model as Megatron's GPTModel, from the local spec, which needs neither Transformer Engine nor Apex."""

from argparse import Namespace
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import TransformerConfig


class SequenceParallelNorm(torch.nn.RMSNorm):
    """The local spec's norm refuses sequence parallelism, which experts need under tp.

    Like Transformer Engine's and Apex's norms, this one marks its gain, so that Megatron sums its gradient over tp.
    """

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps)
        self.weight.sequence_parallel = True


def transformer_config(model: dict[str, Any], options: dict[str, Any], flags: Namespace) -> TransformerConfig:
    """`model` is the pack's config.json, and `options` are those that it was written with."""
    dtype = getattr(torch, flags.dtype)
    return TransformerConfig(
        num_layers=model["num_hidden_layers"],
        hidden_size=model["hidden_size"],
        ffn_hidden_size=model["intermediate_size"],
        num_attention_heads=model["num_attention_heads"],
        num_query_groups=model["num_key_value_heads"],
        normalization="RMSNorm",
        layernorm_epsilon=model["rms_norm_eps"],
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        perform_initialization=not flags.no_initialization,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        tensor_model_parallel_size=flags.tp,
        sequence_parallel=flags.sequence_parallel,
        pipeline_model_parallel_size=flags.pp,
        virtual_pipeline_model_parallel_size=flags.virtual_pp,
        # Interleaved over two stages, a rank's neighbours are one rank, and a batch of sends could swap its tensors.
        batch_p2p_comm=not flags.virtual_pp,
        overlap_p2p_comm=bool(flags.virtual_pp),
        recompute_granularity="full" if flags.recompute else None,
        recompute_method="uniform" if flags.recompute else None,
        recompute_num_layers=1 if flags.recompute else None,
        calculate_per_token_loss=not flags.mean_of_means,
        finalize_model_grads_func=finalize_model_grads,
        **expert_settings(model, options, flags),
    )


def expert_settings(model: dict[str, Any], options: dict[str, Any], flags: Namespace) -> dict[str, Any]:
    if "num_local_experts" not in model:
        return {}
    top_k = model["num_experts_per_tok"]
    return {
        "num_moe_experts": model["num_local_experts"],
        "moe_router_topk": top_k,
        "expert_model_parallel_size": flags.ep,
        "expert_tensor_parallel_size": flags.expert_tp,
        "moe_token_dispatcher_type": flags.dispatcher,
        # Both sides take this balance loss for each sequence. Megatron's is divided by top-k and summed over
        # the layers, and the pack's is averaged over the layers.
        "moe_router_load_balancing_type": "seq_aux_loss",
        "moe_aux_loss_coeff": options["router_aux_loss_coef"] * top_k / model["num_hidden_layers"],
    }


def build_chunk(config: TransformerConfig, model: dict[str, Any], vocabulary: int, chunk: int | None) -> GPTModel:
    """This stage's layers. Under the interleaved schedule a stage has several chunks, and otherwise `chunk` is None."""
    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm", vp_stage=chunk)
    if config.sequence_parallel:
        spec.layer_norm = SequenceParallelNorm
        for layer in spec.layer_specs:
            layer.submodules.input_layernorm = SequenceParallelNorm
            layer.submodules.pre_mlp_layernorm = SequenceParallelNorm
    return GPTModel(
        config,
        spec,
        vocab_size=vocabulary,
        max_sequence_length=model["max_position_embeddings"],
        pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=chunk),
        post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=chunk),
        share_embeddings_and_output_weights=model["tie_word_embeddings"],
        position_embedding_type="rope",
        rotary_base=model["rope_theta"],
        vp_stage=chunk,
    )
