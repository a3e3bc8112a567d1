"""With calculate_per_token_loss, megatron-core 0.16.1 divides the balance loss's gradient by tp.

It divides that of `seq_aux_loss` by the micro-batch size as well. transformer/moe/router.py multiplies the loss by
`local_num_tokens`, and finalize_model_grads divides by all the tokens. But the first count is of one tp rank's tokens,
and for `seq_aux_loss` of one sequence's. The logged loss is right.

Upstream has fixed both, in https://github.com/NVIDIA/Megatron-LM/pull/5047 and
https://github.com/NVIDIA/Megatron-LM/pull/5798. With 0.21.0 every ratio is 1, as it should be. With 0.16.1:

    torchrun --standalone --nproc-per-node 2 fault_balance_loss.py

    tp 1, micro-batch 1, aux_loss: 1.000 times the default's gradient
    tp 1, micro-batch 4, aux_loss: 1.000 times the default's gradient
    tp 1, micro-batch 1, seq_aux_loss: 1.000 times the default's gradient
    tp 1, micro-batch 4, seq_aux_loss: 0.250 times the default's gradient
    tp 2, micro-batch 1, aux_loss: 0.500 times the default's gradient
    tp 2, micro-batch 4, aux_loss: 0.500 times the default's gradient
    tp 2, micro-batch 1, seq_aux_loss: 0.500 times the default's gradient
    tp 2, micro-batch 4, seq_aux_loss: 0.125 times the default's gradient
"""

import itertools

import on_cpu  # before megatron

# isort: split
import torch
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.router import TopKRouter

SEQ = 16


def gradient_norm(kind: str, tp: int, micro_batch: int, per_token: bool) -> float:
    """Of a router's weight, from its balance loss alone."""
    config = TransformerConfig(
        num_layers=1,
        hidden_size=8,
        num_attention_heads=2,
        num_moe_experts=4,
        add_bias_linear=False,
        moe_router_load_balancing_type=kind,
        moe_aux_loss_coeff=0.1,
        tensor_model_parallel_size=tp,
        sequence_parallel=tp > 1,
        calculate_per_token_loss=per_token,
    )
    torch.manual_seed(0)
    router = TopKRouter(config, ProcessGroupCollection.use_mpu_process_groups())
    tokens = torch.randn(SEQ, micro_batch, 8).chunk(tp)[parallel_state.get_tensor_model_parallel_rank()]
    probabilities, _ = router(tokens)
    probabilities.backward(torch.zeros_like(probabilities))
    divisor = SEQ * micro_batch if per_token else 1  # as in finalize_model_grads
    return router.weight.grad.norm().item() / divisor


torch.distributed.init_process_group("gloo")
for tp in (1, 2):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=tp)
    for kind, micro_batch in itertools.product(("aux_loss", "seq_aux_loss"), (1, 4)):
        per_token = gradient_norm(kind, tp, micro_batch, per_token=True)
        default = gradient_norm(kind, tp, micro_batch, per_token=False)
        if torch.distributed.get_rank() == 0:
            print(f"tp {tp}, micro-batch {micro_batch}, {kind}: {per_token / default:.3f} times the default's gradient")
on_cpu.leave()
