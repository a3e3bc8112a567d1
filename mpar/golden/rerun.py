"""A pack's run again, on one rank: its batches, its options, and the state that it starts from."""

from dataclasses import replace
from typing import Any

import numpy as np

from mpar.comm.start.world import World
from mpar.data.datasets import Samples
from mpar.errors import UsageError
from mpar.files.pack import MANIFEST, MOMENTS_FILE, TOKEN_KEYS, Pack
from mpar.files.tensors import TensorFile
from mpar.job.flags import resumed
from mpar.job.make import make_job
from mpar.job.options import Options
from mpar.job.rules import choose_groups
from mpar.layout.params import tensor_shapes
from mpar.models.loading import StoredWeights
from mpar.nn import Model
from mpar.optim.groups import Groups
from mpar.trainer import Trainer


def start_of(pack: Pack) -> tuple[int, int]:
    """The steps, and Adam's updates, that came before the pack's first."""
    start = pack.manifest.get("start", {})
    return start.get("step", 0), start.get("adam_updates", 0)


def pack_options(pack: Pack) -> Options:
    return Options(**resumed(pack.options, str(pack.folder / MANIFEST)))


def recorded_groups(pack: Pack) -> Groups:
    """A user's rules are only names in these."""
    try:
        return Groups.recorded_in(pack.manifest)
    except (KeyError, TypeError, AttributeError) as lack:
        raise UsageError(f"{pack.folder / MANIFEST} is damaged: its `update` lacks {lack}") from None


def runnable_groups(pack: Pack, model: Model) -> Groups:
    recorded = recorded_groups(pack)
    if not pack.optim:
        if recorded.file:
            raise UsageError(
                f"{pack.folder} is of the rules in {recorded.file}. mpar runs only code that you name: "
                f"if you trust it, add --optim {recorded.file}"
            )
        return recorded
    groups = choose_groups(replace(pack_options(pack), optim=pack.optim), model)
    if change := groups.first_change(recorded, tensor_shapes(model.specs)):
        raise UsageError(f"--optim {pack.optim} is not the pack's: {change}")
    return groups


def trainer_for(pack: Pack, model: Model, dtype: str, micro_batch: int, **changes: Any) -> Trainer:
    """Ready for the pack's first step, with the plain ops. `changes` are to its options."""
    steps, (step, updates) = range(1, len(pack.manifest["steps"]) + 1), start_of(pack)
    changes |= {"dtype": dtype, "exact": False, "fused_kernels": False, "shuffle": False, "golden": str(pack.folder)}
    changes |= {"dataloader_drop_last": None}  # the pack has every row, those of padding too
    changes |= {"stop_after": step + len(steps), "per_device_train_batch_size": micro_batch}
    job = make_job(replace(pack_options(pack), **changes), model, ranks=1, groups=runnable_groups(pack, model))
    inputs, labels, positions = (
        np.concatenate([pack.read(n, key) for n in steps]) if key in pack.keys else None for key in TOKEN_KEYS
    )
    lengths = np.concatenate([pack.manifest["steps"][str(n)]["lengths"] for n in steps])
    trainer = Trainer(World(), job, Samples.from_rows(inputs, labels, lengths, "", positions))
    trainer.optimizer.load_weights(StoredWeights(pack.init, model))
    trainer.progress.step, trainer.optimizer.updates = step, updates
    for shard in trainer.optimizer.rule_state() if "start" in pack.manifest else ():
        shard.fill_from(TensorFile(pack.folder / MOMENTS_FILE).read(shard.name))
    return trainer
