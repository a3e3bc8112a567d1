"""Writing the suite. The runs are exact, and all that is drawn is a hash, so every machine gets the same bytes."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from mpar.arrays import Array, dtype_named
from mpar.comm.start.world import World
from mpar.data.datasets import Dataset, Samples, UnevenTargets
from mpar.errors import UsageError
from mpar.files.durable import write_bytes, write_text
from mpar.files.pack import Pack, write_manifest
from mpar.golden.dump import SUITE
from mpar.golden.suite import FORMAT, FORMAT_VERSION
from mpar.golden.suite.cases import CASES, MODEL, OPTIONS, STEPS, VERSION, Case
from mpar.job.job import Job
from mpar.job.make import make_job
from mpar.job.options import Options
from mpar.layout.blocks import Box
from mpar.models.families import model_from_config
from mpar.models.source import RandomWeights
from mpar.nn import IGNORE, MicroBatch
from mpar.ops import random
from mpar.train.pack_writer import PackWriter
from mpar.trainer import Observer, Trainer

GRADIENT = 3e-4  # about the size of a clipped gradient's elements


def write_suite(folder: Path) -> None:
    """It may be written over a suite, and over nothing else."""
    taken = [name for name in CASES if (folder / name).exists()]
    if taken and not (folder / SUITE).exists():
        raise UsageError(f"{folder} is not a suite, and already holds {taken[0]}; choose another folder")
    folder.mkdir(parents=True, exist_ok=True)
    cases = {
        name: {"fault": case.fault, "layouts": case.layouts, "report": case.report, "needs": case.needs}
        for name, case in CASES.items()
    }
    index = {"format": FORMAT, "format_version": FORMAT_VERSION, "version": VERSION, "cases": cases}
    write_text(folder / SUITE, json.dumps(index, indent=1) + "\n")
    for name, case in CASES.items():
        _write_case(folder / name, case)


def _write_case(folder: Path, case: Case) -> None:
    run = {"model": "init", "data": "the suite's", "golden": folder.name, "overwrite_output_dir": True}
    run |= {"exact": True, "device": "cpu", "fused_kernels": False, "shuffle": False}
    run |= {"stop_after": case.earlier_steps + STEPS, "per_device_train_batch_size": OPTIONS["global_batch_size"]}
    model = model_from_config(MODEL | dict(case.model), folder.name)
    job = make_job(Options(**{**OPTIONS, **run, **case.options}), model, ranks=1)
    trainer = Trainer(World(), job, _samples(job, case))

    # Gains of one and biases of zero would hide faults.
    specs = [replace(spec, std=spec.std or 0.1) for spec in model.specs]
    trainer.optimizer.load_weights(_Weights(specs, seed=0))
    if case.earlier_steps:
        _draw_a_past(trainer, case.earlier_steps)
    trainer.observers += [PackWriter(trainer, folder, stored=np.dtype(np.float32)), _MaskWriter(folder)]
    trainer.train()

    manifest = Pack(folder).manifest
    del manifest["mpar_version"]  # a release that changes no case changes no byte
    manifest["conventions"]["dropout"] = "If there is any, step-N.masks.safetensors has what each attention keeps."
    write_manifest(folder, manifest)


class _Weights(RandomWeights):
    """They are exact in bfloat16, so a stack that rounds them as it loads still starts from the same ones."""

    def read(self, name: str, shape: tuple[int, ...], box: Box) -> Array:
        return super().read(name, shape, box).astype(dtype_named("bfloat16")).astype(np.float32)


def _samples(job: Job, case: Case) -> Dataset:
    """Random tokens. Without prompts, every sample has equally many targets."""
    count, seq, vocab = STEPS * job.global_batch, job.seq_len, job.model.vocab
    draws = random.bits(random.key("suite"), np.arange(count * (seq + 1)))
    tokens = (draws % np.uint64(vocab)).astype(np.int64).reshape(count, seq + 1)
    cuts = [math.ceil(part * vocab / 4) for part in (1, 2, 3)]  # where a shard of the vocabulary starts
    tokens[::4, -9:-1] = [0, *cuts, *np.subtract(cuts, 1), vocab - 1]  # the ids that a wrong split loses first
    inputs, targets, positions = tokens[:, :-1], tokens[:, 1:].copy(), None

    if job.options.pack_documents:  # three in each sample
        places, rows = np.arange(seq), np.arange(count)[:, None]
        second, third = 2 + rows % 5, 8 + rows % 7  # where those start
        positions = places - np.select([places >= third, places >= second], [third, second])
        targets[(places + 1 == second) | (places + 1 == third)] = IGNORE  # no document predicts the next
    samples = Samples.from_rows(inputs, targets, np.full(count, seq), "", positions)
    return UnevenTargets(samples) if case.has_prompts else samples


def _draw_a_past(trainer: Trainer, steps: int) -> None:
    """Moments that those steps could have left. Real ones would not be exact in float32."""
    trainer.progress.step = trainer.optimizer.updates = steps
    for shard in trainer.optimizer.rule_state():
        kind, _, name = shard.name.partition("/")
        gradient = random.normal(random.key("suite", name), shard.shape, Box.whole(shard.shape), GRADIENT)
        shard.fill_from(gradient / 4 if kind == "exp_avg" else gradient * gradient / 256)


class _MaskWriter(Observer):
    """No other stack could draw mpar's masks, so a case with dropout brings them. A Llama drops only attention's."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def gradients_ready(self, trainer: Trainer, batches: Sequence[MicroBatch]) -> None:
        (batch,), masks = batches, {}
        config, seq = trainer.job.model.config, batch.length
        for layer in range(config["num_hidden_layers"]):
            name = f"model.layers.{layer}.self_attn"
            if noise := trainer.ctx.noise(name, batch, range(config["num_attention_heads"]), range(1), range(seq)):
                masks[name] = noise.mask(seq, np.dtype(np.float32))[:, :, 0] > 0  # [batch, heads, seq, seq]
        if masks:
            write_bytes(self.folder / f"step-{batch.step}.masks.safetensors", save(masks))
