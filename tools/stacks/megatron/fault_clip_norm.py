"""With perform_initialization=False, megatron-core 0.16.1 clips by the norm of tp rank 0's shards alone.

tensor_parallel/layers.py marks a weight as `tensor_model_parallel` only while it initializes it. The optimizer takes
an unmarked weight for a copy, which it counts on tp rank 0 only. Here the gradient is 16 ones, so its norm is 4.

Upstream has fixed this, in https://github.com/NVIDIA/Megatron-LM/pull/4084. With 0.21.0 both norms are 4. With 0.16.1:

    torchrun --standalone --nproc-per-node 2 fault_clip_norm.py

    perform_initialization=True: norm 4.000
    perform_initialization=False: norm 2.828
"""

import on_cpu  # before megatron

# isort: split
import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import TransformerConfig

torch.distributed.init_process_group("gloo")
parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
for initialize in (True, False):
    config = TransformerConfig(
        num_layers=1,
        hidden_size=4,
        num_attention_heads=2,
        tensor_model_parallel_size=2,
        use_cpu_initialization=True,
        perform_initialization=initialize,
    )
    linear = ColumnParallelLinear(4, 4, config=config, init_method=config.init_method, bias=False)
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), linear)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.1), [model])
    linear.weight.main_grad.fill_(1.0)
    _, norm, _ = optimizer.step()
    if torch.distributed.get_rank() == 0:
        print(f"perform_initialization={initialize}: norm {norm:.3f}")
on_cpu.leave()
