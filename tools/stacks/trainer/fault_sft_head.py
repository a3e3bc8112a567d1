"""TRL 1.20.0 and 1.21.0: the SFTTrainer never reduces the gradient of a head that is an FSDP2 unit of its own.

`add_fused_lm_head` does not call the head, so FSDP's hooks do not run. It gathers the weight with `full_tensor()`,
whose backward takes the gradient to be the same on all ranks. So each shard learns from its own rank's samples only.

accelerate 1.16.0 usually puts the head in one unit with the final norm, which hides this. It looks for that norm only
among the base model's children, so LLaVA's untied head is on its own with the default settings.

$ torchrun --standalone --nproc-per-node 2 fault_sft_head.py
Trainer: the head's gradient is off by 0.0000 of its norm
SFTTrainer: the head's gradient is off by 1.0071 of its norm
"""

import os
import tempfile

import torch
from accelerate import DistributedType, PartialState
from datasets import Dataset, disable_progress_bars
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import LlavaConfig, LlavaForConditionalGeneration, PreTrainedTokenizerFast, PrinterCallback, Trainer
from trl import SFTConfig, SFTTrainer

disable_progress_bars()
sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel({"<pad>": 0})), pad_token="<pad>")
samples = [list(range(16, 32)), list(range(1, 17))]  # one for each rank
rows = Dataset.from_list([{"input_ids": sample, "labels": sample} for sample in samples])
settings = {"max_steps": 1, "use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no"}
# With these, the update is minus the gradient.
settings |= {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0}


def new_model() -> LlavaForConditionalGeneration:
    torch.manual_seed(0)
    config = LlavaConfig(vision_config=dict(sizes), text_config={"vocab_size": 32, **sizes}, tie_word_embeddings=False)
    return LlavaForConditionalGeneration(config)


whole = new_model()
whole(input_ids=torch.tensor(samples), labels=torch.tensor(samples)).loss.backward()
expected = whole.lm_head.weight.grad

for trainer_class in (Trainer, SFTTrainer):
    model = new_model()
    arguments = SFTConfig(tempfile.mkdtemp(), fsdp=True, per_device_train_batch_size=1, **settings)
    PartialState().distributed_type = DistributedType.MULTI_GPU  # or accelerate would pass over FSDP on CPU ranks
    trainer = trainer_class(model, arguments, train_dataset=rows, processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    gradient = whole.lm_head.weight - model.lm_head.weight.full_tensor()
    error = (gradient - expected).norm() / expected.norm()
    if trainer.is_world_process_zero():
        print(f"{trainer_class.__name__}: the head's gradient is off by {error:.4f} of its norm", flush=True)

torch.distributed.barrier()
os._exit(0)  # gloo's threads can abort a process during Python's own shutdown
