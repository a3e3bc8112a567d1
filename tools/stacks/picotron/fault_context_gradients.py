"""picotron at 59714b1: with cp above 1 and dp 1, the gradients are never reduced, so the ranks' weights drift apart.

`DataParallelBucket` reduces over dp and cp, but `train.py` applies it only when dp is above 1. This runs your
checkout's `train.py` unchanged, for three steps on CPUs at a rate of 0.0003. Its own log is left out here.

$ for axis in dp cp; do torchrun --standalone --nproc-per-node 2 fault_context_gradients.py CHECKOUT $axis; done
dp 2: the ranks' weights differ by up to 0
cp 2: the ranks' weights differ by up to 0.0018
"""

import json
import os
import runpy
import sys
import tempfile
from pathlib import Path
from unittest.mock import Mock

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

checkout, axis = Path(sys.argv[1]).resolve(), sys.argv[2]
os.chdir(tempfile.mkdtemp())
torch.manual_seed(0)
tiny = LlamaConfig(vocab_size=32, hidden_size=64, intermediate_size=32, num_hidden_layers=1, num_attention_heads=4)
LlamaForCausalLM(tiny).save_pretrained("hf_model_safetensors")  # where train.py would download a model to
config = json.loads((checkout / "template/base_config.json").read_text())
config["distributed"] |= {f"{axis}_size": 2, "use_cpu": True}
config["model"] = {"name": os.path.abspath("hf_model_safetensors"), "use_fused_adam": False}
config["training"] |= {"total_train_steps": 3, "seq_length": 16, "micro_batch_size": 2, "num_samples": None}
config["environment"] |= {"FLASH_ATTEN": "0", "HF_TOKEN": "unused"}
Path("config.json").write_text(json.dumps(config))

# Stand-ins for the downloads, CUDA, and libraries that are imported but not called. None replaces picotron's code.
rows = [{"input_ids": row} for row in torch.randint(32, (12, 17)).tolist()]
sys.modules["datasets"] = Mock(**{"load_dataset.return_value.map.return_value": rows})
AutoTokenizer.from_pretrained = lambda name: None
for name in ("flash_attn_interface", "layers.rotary", "ops.triton.layer_norm"):
    sys.modules[f"flash_attn.{name}"] = Mock()
sys.modules["wandb"] = Mock()
torch.tensor = lambda data, dtype=None, device=None: torch.as_tensor(data, dtype=dtype)
torch.cuda.synchronize = torch.distributed.destroy_process_group = Mock()  # the group is needed below
LlamaConfig.rope_theta = 10000.0  # where transformers 4 kept it
os.environ["DTYPE"] = "float32"

sys.path.insert(0, str(checkout))
sys.argv = ["train.py", "--config", "config.json"]
model = runpy.run_path(str(checkout / "train.py"), run_name="__main__")["model"]
weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
both = [torch.empty_like(weights), torch.empty_like(weights)]
torch.distributed.all_gather(both, weights)
if torch.distributed.get_rank() == 0:
    print(f"{axis} 2: the ranks' weights differ by up to {(both[0] - both[1]).abs().max():.2g}", flush=True)
torch.distributed.barrier()
os._exit(0)  # gloo's threads can abort a process during Python's own shutdown
