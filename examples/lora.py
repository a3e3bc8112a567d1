"""LoRA (Hu et al., 2021) on a built-in family: y = x W^T + SCALE * x A^T B^T, with W frozen and A and B thin.

mpirun -n 3 python -m mpar.train --model examples/lora.py --weights HuggingFaceTB/SmolLM2-135M --output_dir run
python -m mpar.checkpoint export run exported
python examples/lora.py exported adapter     # for peft.PeftModel.from_pretrained(base, "adapter")
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.numpy import save_file

import mpar
from mpar import nn

RANK, ALPHA = 8, 16
SCALE = ALPHA / RANK
TARGETS = ("q_proj", "v_proj")  # any of the column-parallel projections, which k_proj, gate_proj and up_proj are too


class LowRank(nn.Layer):
    """x A^T B^T: [batch, seq/sp, in] -> [batch, seq, out/tp]. tp splits the outputs of both A and B."""

    def __init__(self, ctx: nn.Context, name: str, inputs: int, outputs: int) -> None:
        self.tp = ctx.tp
        self.a = nn.ColumnParallelLinear(ctx, inputs, [(f"{name}.lora_A", RANK)], bias=False, std=1 / RANK)
        gathered = replace(ctx, sequence_parallel=False)  # A has already gathered the sequence
        self.b = nn.ColumnParallelLinear(gathered, RANK, [(f"{name}.lora_B", outputs)], bias=False, std=0.0)

    def forward(self, x: Any, batch: nn.MicroBatch) -> tuple[Any, Any]:
        thin, for_a = self.a.forward(x, batch)  # [batch, seq, RANK/tp]
        thin = self.tp.all_gather(thin, axis=-1, length=RANK, why="gather the low-rank activations")
        y, for_b = self.b.forward(thin, batch)
        return y, (for_a, for_b)

    def backward(self, saved: Any, dy: Any, batch: nn.MicroBatch) -> Any:
        for_a, for_b = saved
        dthin = self.b.backward(for_b, dy, batch)  # B has summed it over tp, so a rank only takes its share
        own = self.tp.share(RANK)
        return self.a.backward(for_a, dthin[..., own.start : own.stop].copy(), batch)


class Adapted(nn.Layer):
    """A column-parallel layer, with a `LowRank` beside each of its projections that is a target."""

    def __init__(self, ctx: nn.Context, base: nn.ColumnParallelLinear) -> None:
        self.base, self.ops = base, ctx.ops
        self.adapters: list[tuple[slice, LowRank]] = []
        start = 0
        for name, width in base.outputs:
            stop = start + len(ctx.tp.share(width))  # this rank has its share of each projection, side by side
            if name.endswith(TARGETS):
                self.adapters.append((slice(start, stop), LowRank(ctx, name, base.in_features, width)))
            start = stop

    def forward(self, x: Any, batch: nn.MicroBatch) -> tuple[Any, Any]:
        y, for_base = self.base.forward(x, batch)
        for_adapters = []
        for columns, adapter in self.adapters:
            change, saved = adapter.forward(x, batch)
            y[..., columns] += self.ops.narrow(SCALE * change)
            for_adapters.append(saved)
        return y, (for_base, for_adapters)

    def backward(self, saved: Any, dy: Any, batch: nn.MicroBatch) -> Any:
        for_base, for_adapters = saved
        dx = self.base.backward(for_base, dy, batch)
        for (columns, adapter), for_adapter in zip(self.adapters, for_adapters, strict=True):
            dx = dx + adapter.backward(for_adapter, self.ops.narrow(SCALE * dy[..., columns]), batch)
        return dx


def edit(ctx: nn.Context, layer: nn.Layer) -> nn.Layer:
    if isinstance(layer, nn.ColumnParallelLinear) and any(name.endswith(TARGETS) for name, _ in layer.outputs):
        return Adapted(ctx, layer)
    return layer


def model(config: dict[str, Any] | None) -> nn.Model:
    """`config` is that of --weights, if it is given."""
    return nn.edited(mpar.family(config or "tiny-llama"), edit, train_only=["*.lora_A.*", "*.lora_B.*"])


def write_adapter(exported: Path, out: Path) -> None:
    """PEFT's two files, from the folder that `mpar checkpoint export` has written."""
    with safe_open(exported / "model.safetensors", "np") as file:
        names = [name for name in list(file.keys()) if ".lora_" in name]
        tensors = {f"base_model.model.{name}": file.get_tensor(name) for name in names}
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": RANK,
        "lora_alpha": ALPHA,
        "target_modules": TARGETS,
    }
    out.mkdir()
    save_file(tensors, out / "adapter_model.safetensors")
    (out / "adapter_config.json").write_text(json.dumps(settings, indent=2))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    write_adapter(Path(sys.argv[1]), Path(sys.argv[2]))
