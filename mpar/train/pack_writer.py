"""Writing what a `Recorder` sees as a golden pack."""

import math
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mpar import __version__
from mpar.arrays import Array, DType, checksum, to_host, widened
from mpar.comm.move import Collection
from mpar.comm.values import together
from mpar.errors import UsageError
from mpar.files.pack import (
    CONVENTIONS,
    FORMAT,
    FORMAT_VERSION,
    MANIFEST,
    MOMENTS_FILE,
    PACKED_CONVENTIONS,
    step_file,
    write_manifest,
)
from mpar.files.tensors import write_tensors
from mpar.job.dry.costs import one_sequence
from mpar.job.job import Job
from mpar.layout.blocks import TensorInfo
from mpar.layout.params import tensor_shapes
from mpar.models.export import write_model
from mpar.terminal import size_text
from mpar.train.recorder import Recorder
from mpar.trainer import Trainer


def pack_bytes(job: Job, steps: int) -> int:
    """In each step, each weight with its gradient and state, and two tensors for each observed layer; and init/."""
    per_sequence = 0
    with suppress(Exception):  # a user's layer that needs values cannot be run dry
        per_sequence = sum(math.prod(shape) for unit in one_sequence(job) for shape in unit.observed)
    values = 2 * job.global_batch * per_sequence
    for name, shape in tensor_shapes(job.model.specs).items():
        values += math.prod(shape) * (1 if job.groups.is_frozen(name) else 2 + len(job.groups.state_of(name)))
    return steps * values * widened(job.dtype).itemsize + 4 * job.model.size


class PackWriter(Recorder):
    """Rank 0 writes. The manifest comes last, so a folder that has one is a complete pack.

    With `stored`, the steps' numbers are rounded to that type.
    """

    def __init__(
        self,
        trainer: Trainer,
        folder: Path,
        tokenizer_files: Mapping[str, bytes] | None = None,
        stored: DType | None = None,
    ) -> None:
        super().__init__(trainer)
        self.folder, self.tokenizer_files, self.stored = folder, tokenizer_files or {}, stored
        self.start = trainer.progress.step  # the pack counts its steps from here
        self.updates = trainer.optimizer.updates
        self.nbytes = pack_bytes(self.job, trainer.last_step - self.start)
        self.steps: dict[str, Any] = {}
        with together(trainer.world.host, "make the pack's folder"):
            if trainer.world.rank == 0:
                self._make_folder(self.nbytes)

    def _old_files(self) -> list[Path]:
        found = (self.folder / MANIFEST, *self.folder.glob("step-*.safetensors"), *self.folder.glob("init/*"))
        return [path for path in found if path.is_file()]

    def _make_folder(self, nbytes: int) -> None:
        if (old := self._old_files()) and not self.job.options.overwrite_output_dir:
            what = "a pack" if old[0].name == MANIFEST else old[0].relative_to(self.folder)
            raise UsageError(
                f"{self.folder} already holds {what}; choose another folder, or add --overwrite_output_dir"
            )
        self.folder.mkdir(parents=True, exist_ok=True)
        if nbytes > (free := shutil.disk_usage(self.folder).free):
            raise UsageError(
                f"the pack needs {size_text(nbytes)}, and the disk has {size_text(free)}; lower --max_steps"
            )

    def run_started(self, trainer: Trainer) -> None:
        if trainer.world.rank == 0:
            for old in self._old_files():
                if old.parent == self.folder:  # init/ may be this run's --model, so its files are replaced one by one
                    old.unlink()
        shards = [s._replace(data=trainer.ops.wide(s.data)) for s in trainer.optimizer.shards("master", once=True)]
        lossy = any(not np.array_equal(values := to_host(s.data), values.astype(np.float32)) for s in shards)
        lossy = trainer.world.host.all_reduce(np.array([lossy], np.int32), op="max", why="choose the type of init/")[0]
        dtype = np.dtype(np.float64 if lossy else np.float32)
        weights, dropout = Collection(trainer.world.host, shards), self.job.options.dropout
        infos = {name: TensorInfo(shape, dtype) for name, shape in tensor_shapes(self.job.model.specs).items()}

        def write(read: Callable[[str], Array]) -> None:
            config = self.job.model.exported_config(dtype.name, dropout)
            folder, files = self.folder / "init", self.tokenizer_files
            write_model(folder, config, infos, lambda name: read(name).astype(dtype, copy=False), files)

        _on_rank_0(weights, infos, write)
        if self.start:
            self._write_moments(trainer)
        elif trainer.world.rank == 0:
            (self.folder / MOMENTS_FILE).unlink(missing_ok=True)

    def _write_moments(self, trainer: Trainer) -> None:
        moments = Collection(trainer.world.host, trainer.optimizer.rule_state(once=True))
        infos = dict(sorted(moments.tensors.items()))
        _on_rank_0(moments, infos, lambda read: write_tensors(self.folder / MOMENTS_FILE, infos, read))

    def _as_stored(self, info: TensorInfo) -> TensorInfo:
        return info._replace(dtype=self.stored) if self.stored and info.dtype.kind == "f" else info

    def take(self, trainer: Trainer, metrics: dict[str, Any], tensors: Collection) -> None:
        infos, lengths = {key: self._as_stored(tensors.tensors[key]) for key in self.keys}, tensors.whole("lengths")
        checksums: dict[str, str] = {}

        def write(read: Callable[[str], Array]) -> None:
            def checked(key: str) -> Array:
                checksums[key] = checksum(array := read(key).astype(infos[key].dtype, copy=False))
                return array

            write_tensors(step_file(self.folder, metrics["step"] - self.start), infos, checked)
            entry = {"learning_rate": metrics["learning_rate"], "lengths": lengths.tolist(), "checksums": checksums}
            self.steps[str(metrics["step"] - self.start)] = entry

        _on_rank_0(tensors, infos, write)

    def run_finished(self, trainer: Trainer) -> None:
        if trainer.world.rank == 0:
            head = {"format": FORMAT, "format_version": FORMAT_VERSION, "mpar_version": __version__}
            conventions = CONVENTIONS | (PACKED_CONVENTIONS if trainer.data.is_packed else {}) | _chosen(self.job)
            run: dict[str, Any] = {
                "options": vars(self.job.options),
                "layout": self.job.layout(),
                "conventions": conventions,
                **self.job.groups.record(),
            }
            if self.start:
                run["start"] = {"step": self.start, "adam_updates": self.updates}
            write_manifest(self.folder, head | run | {"keys": self.keys, "steps": self.steps, "tolerances": {}})


def _chosen(job: Job) -> dict[str, str]:
    """The conventions that options have changed."""
    options, found = job.options, {}
    if size := options.loss_group_size:
        found["loss"] = f"The mean, over groups of {size} consecutive samples, of each group's mean cross-entropy."
    if options.clip_epsilon != 1e-6:
        found["grad_norm"] = CONVENTIONS["grad_norm"].replace("1e-6", f"{options.clip_epsilon:g}")
    if options.decay_tensors in ("linear", "all"):
        which = "all tensors" if options.decay_tensors == "all" else "matrices other than the embeddings"
        found["param"] = f"The weights after the step. Weight decay applies to {which}."
    if job.groups.by_name:
        found["update"] = (
            "The manifest's `update` gives each tensor's rule. Its state is recorded after the step, from clipped "
            "gradients. A frozen tensor has only `param`, and is no part of grad_norm. A rule for matrices takes each "
            "projection by itself, as [outputs, inputs], even where a checkpoint fuses or transposes them."
        )
    return found


def _on_rank_0(tensors: Collection, keys: Mapping[str, Any], write: Callable[[Callable[[str], Array]], None]) -> None:
    """Rank 0 runs `write`, which reads each of `keys` in order. The others supply their shards."""
    if tensors.group.rank == 0:
        write(tensors.whole)
    else:
        for key in keys:
            tensors.whole(key)
