"""Plant lessons' silent errors in the engine, and take cases of the suite through it: SUITE OUT LESSON:CASE..."""

import runpy
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
from safetensors.numpy import load_file

import mpar
from mpar.data.datasets import Samples
from mpar.files.pack import MOMENTS_FILE, TOKEN_KEYS, Pack
from mpar.golden.rerun import start_of
from mpar.golden.suite.cases import CASES, OPTIONS, STEPS
from mpar.job.flags import typed
from mpar.job.make import make_job
from mpar.job.options import Options
from mpar.learn.catalogue import lessons
from mpar.models.loading import StoredWeights, find_model
from mpar.train.pack_writer import PackWriter
from mpar.trainer import Trainer

OF_THE_LESSONS_OWN_PACK = ("model", "dropout", "balance", "packed", "max_grad_norm")


def planted(lesson):
    """What the lesson's own file hands to `hunt`."""
    with patch("mpar.learn.hunt.hunt") as hunt:
        runpy.run_path(str(lessons()[lesson].path), run_name="__main__")
    layout = {key: value for key, value in hunt.call_args.kwargs.items() if key not in OF_THE_LESSONS_OWN_PACK}
    return (*hunt.call_args.args, nullcontext())[0], layout.pop("reload", None), layout


def reloaded(state, reload):
    """The lessons' loaders know GPT-2's names, and its fused QKV."""
    state = {key.replace(".layers.", ".h."): tensor for key, tensor in state.items()}
    fused = {key: [key.replace("q_proj", f"{p}_proj") for p in "qkv"] for key in state if "q_proj" in key}
    fused = {key: parts for key, parts in fused.items() if state[key].shape == state[parts[1]].shape}
    for key, parts in fused.items():
        state[f"{key} c_attn"] = np.concatenate([state.pop(part) for part in parts]).T
    state = reload(state)
    for key, parts in fused.items():
        state |= dict(zip(parts, np.split(state.pop(f"{key} c_attn").T, 3), strict=True))
    return {key.replace(".h.", ".layers."): tensor for key, tensor in state.items()}


def run(world, pack, folder, reload, layout):
    model, (start, updates) = find_model(str(pack.init)).model, start_of(pack)
    options = {"tp": 1, "golden": str(folder), "stop_after": start + STEPS, "shuffle": False, "fused_kernels": False}
    options = replace(Options(**typed(OPTIONS | options | layout)), **CASES[pack.folder.name].options)
    steps = range(1, STEPS + 1)
    inputs, labels, positions = (
        np.concatenate([pack.read(n, key) for n in steps]) if key in pack.keys else None for key in TOKEN_KEYS
    )
    data = Samples.from_rows(inputs, labels, np.full(len(inputs), inputs.shape[1]), "", positions)
    trainer = Trainer(world, make_job(options, model, world.size), data)
    trainer.optimizer.load_weights(StoredWeights(pack.init, model))
    trainer.progress.step, trainer.optimizer.updates = start, updates

    state = {f"param/{name}": tensor for name, tensor in load_file(pack.init / "model.safetensors").items()}
    state |= load_file(pack.folder / MOMENTS_FILE) if start else {}
    if reload:
        state = reloaded(state, reload)
    for shard in trainer.optimizer.state("param/"):
        if shard.name in state:
            shard.fill_from(state[shard.name])
    trainer.optimizer.publish()
    trainer.observers.append(PackWriter(trainer, folder))
    trainer.train()


with mpar.connect(device="cpu", hang_timeout=60) as world:
    suite, out = map(Path, sys.argv[1:3])
    for lesson, case in (pair.split(":") for pair in sys.argv[3:]):
        bug, reload, layout = planted(lesson)
        for name, context, loader in (("wrong", bug, reload), ("right", nullcontext(), None)):
            with context:
                run(world, Pack(suite / case), out / name / lesson / case, loader, layout)
