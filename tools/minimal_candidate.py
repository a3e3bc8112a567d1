"""Take mpar.minimal through a golden pack's steps, and dump what each step leaves, for `mpar golden compare`.

    mpirun -n 8 python tools/minimal_candidate.py PACK DUMP [flags of mpar.minimal]

The pack must be of minimal's model, with 24 samples of 16 tokens. With --resume it goes on from a checkpoint that it
has saved itself, so that the later steps also judge the reshard.
"""

import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from mpar.golden import Dump, Reference
from mpar.minimal import checkpoint, reshard, zero
from mpar.minimal.__main__ import read_flags, train_step
from mpar.minimal.comm import Array, Grid, to_host
from mpar.minimal.model import Stage


def record(dump: Dump, grid: Grid, optimizer: zero.ZeroAdamW, kind: str, flat: Array) -> None:
    """`flat` is laid out as the optimizer's buffers are."""
    for parameter, place in optimizer.places.items():
        split = () if parameter.split_axis is None else (parameter.split_axis, grid.tp.rank, grid.tp.size)
        dump.add(f"{kind}/{parameter.name}", to_host(flat[place]).reshape(parameter.data.shape), split=split)


def gathered(grid: Grid, stretch: Array) -> Array:
    flat = grid.xp.empty(grid.dp.size * stretch.size, np.float32)
    grid.dp.Allgather(stretch, flat)
    return flat


def main(pack: Reference, dump: Dump, argv: list[str]) -> None:
    flags = read_flags(argv)
    zero.MAX_GRAD_NORM = pack.options["max_grad_norm"]
    grid = Grid(flags.tp, flags.pp, flags.device)
    stage = Stage(grid)
    optimizer = zero.ZeroAdamW(grid, stage.parameters)
    if flags.resume:
        reshard.load(grid, optimizer, flags.resume)
    else:
        initial = load_file(pack.init / "model.safetensors")
        for parameter in stage.parameters:
            parameter.data[...] = grid.xp.asarray(initial[parameter.name][parameter.box], np.float32)

    for step in list(pack.steps())[optimizer.updates : flags.steps]:
        loss, norm = train_step(grid, stage, optimizer, step.inputs["input_ids"], step.labels, step.learning_rate)
        dump.add("loss", loss)
        dump.add("grad_norm", norm)
        record(dump, grid, optimizer, "grad", gathered(grid, optimizer.own_grad))
        record(dump, grid, optimizer, "exp_avg", gathered(grid, optimizer.exp_avg))
        record(dump, grid, optimizer, "exp_avg_sq", gathered(grid, optimizer.exp_avg_sq))
        record(dump, grid, optimizer, "param", optimizer.data)
        dump.save(step.number)

    if flags.save:
        checkpoint.make_folder(flags.save)
        checkpoint.save(grid, optimizer, flags.save)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(Reference(Path(sys.argv[1])), Dump(Path(sys.argv[2])), sys.argv[3:])
