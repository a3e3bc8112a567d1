"""With ep 1 and an expert tp other than tp, megatron-core 0.16.1 reduces the experts' gradients over the wrong ranks.

tensor_parallel/layers.py sets `allreduce = not (is_expert and ep > 1)`, so with ep 1 DDP sums an expert's gradient over
the dense layers' replicas, not over the expert's own. The three layouts below have the same weights and tokens.
In the second, the two copies of an expert are never summed. In the third, its two halves are added to each other.

Upstream has fixed this, in https://github.com/NVIDIA/Megatron-LM/pull/5916. With 0.21.0 the layouts agree. With 0.16.1:

    torchrun --standalone --nproc-per-node 2 fault_expert_gradients.py

    tp 1, expert tp 1: rank 0 has [2.915 3.595], rank 1 has [2.915 3.595]
    tp 2, expert tp 1: rank 0 has [2.896 3.375], rank 1 has [0.02  0.221]
    tp 1, expert tp 2: rank 0 has [6.511], rank 1 has [6.511]
"""

import on_cpu  # before megatron

# isort: split
import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer import TransformerConfig

torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
for tp, expert_tp in ((1, 1), (2, 1), (1, 2)):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=tp, expert_tensor_parallel_size=expert_tp)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=4,
        ffn_hidden_size=2,
        num_attention_heads=2,
        num_moe_experts=2,
        add_bias_linear=False,
        init_method_std=1.0,
        use_cpu_initialization=True,
        calculate_per_token_loss=True,  # so that DDP sums, and does not average
        tensor_model_parallel_size=tp,
        sequence_parallel=tp > 1,
        expert_tensor_parallel_size=expert_tp,
    )
    torch.manual_seed(0)
    tokens = torch.randn(8, 1, 4).chunk(2)[rank]  # [seq/2, batch, hidden]
    layer = get_moe_module_spec(use_te=False, num_experts=2)(config=config, layer_number=1)
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), layer)
    output, _ = model(tokens)
    output.sum().backward()
    finalize_model_grads([model])
    row = layer.experts.local_experts[0].linear_fc2.weight.main_grad[0]  # [ffn/expert_tp]
    rows = [None, None]
    torch.distributed.all_gather_object(rows, row.numpy().round(3))
    if rank == 0:
        print(f"tp {tp}, expert tp {expert_tp}: rank 0 has {rows[0]}, rank 1 has {rows[1]}")
on_cpu.leave()
