"""litgpt's own `pretrain`, on random ids. It does not import mpar; `golden record` runs it."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from litgpt import Config, pretrain
from litgpt.args import EvalArgs, TrainArgs
from litgpt.data import DataModule
from torch.utils.data import DataLoader

SEQ = 16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("case", type=Path, help="one of the suite's, of which only the model's sizes are used")
parser.add_argument("--precision", default="32-true")
flags = parser.parse_args()
llama = json.loads((flags.case / "init/config.json").read_text())


class RandomIds(DataModule):
    def connect(self, batch_size: int, **_: Any) -> None:
        rows = torch.randint(llama["vocab_size"], (64, SEQ + 1), generator=torch.Generator().manual_seed(0))
        self.loader = DataLoader(rows, batch_size)

    def train_dataloader(self) -> DataLoader:
        return self.loader

    def val_dataloader(self) -> DataLoader:
        return self.loader


config = Config(
    block_size=SEQ,
    padded_vocab_size=llama["vocab_size"],
    n_layer=llama["num_hidden_layers"],
    n_embd=llama["hidden_size"],
    n_head=llama["num_attention_heads"],
    n_query_groups=llama["num_key_value_heads"],
    intermediate_size=llama["intermediate_size"],
    norm_eps=llama["rms_norm_eps"],
    norm_class_name="RMSNorm",
    mlp_class_name="LLaMAMLP",
    rotary_percentage=1.0,
    parallel_residual=False,
    bias=False,
)
train = TrainArgs(
    global_batch_size=8,
    micro_batch_size=4,
    max_tokens=10_000,
    max_norm=1.0,
    lr_warmup_steps=1,
    tie_embeddings=llama["tie_word_embeddings"],
)
pretrain.setup(
    "llama",
    config,
    precision=flags.precision,
    data=RandomIds(),
    train=train,
    eval=EvalArgs(max_iters=1),
    devices=1,
    logger_name="csv",
)
