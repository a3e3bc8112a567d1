"""TRL 1.20.0 and 1.21.0: with packing, the SFTTrainer counts padding in the balance loss.

Its collator gives packed rows no attention mask, and `add_fused_lm_head` has nothing else to tell padding by.
Rows are padded to the longest in their micro-batch. With SDPA on an H100 or a B200, they are also padded to a
multiple of 128 by default. Here the one sample is always the same, so the four losses should be equal.
The effect is small: 112 tokens of padding in 128 move the balance loss by 0.8%.

$ python fault_sft_padding.py
packing False, padded to None: balance loss 2.0133
packing False, padded to 128: balance loss 2.0133
packing True, padded to None: balance loss 2.0133
packing True, padded to 128: balance loss 1.9980
"""

import tempfile

import torch
from datasets import Dataset, disable_progress_bars
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import MixtralConfig, MixtralForCausalLM, PreTrainedTokenizerFast, PrinterCallback
from trl import SFTConfig, SFTTrainer

disable_progress_bars()
config = MixtralConfig(vocab_size=32, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=8)
tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel({"<pad>": 0})), pad_token="<pad>")
rows = Dataset.from_list([{"input_ids": list(range(1, 17))}])
settings = {"max_steps": 1, "logging_steps": 1, "use_cpu": True, "bf16": False, "disable_tqdm": True}

for packing in (False, True):
    for multiple in (None, 128):
        torch.manual_seed(0)
        model = MixtralForCausalLM(config)
        arguments = SFTConfig(tempfile.mkdtemp(), packing=packing, pad_to_multiple_of=multiple, **settings)
        trainer = SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        print(f"packing {packing}, padded to {multiple}: balance loss {trainer.state.log_history[0]['aux_loss']:.4f}")
