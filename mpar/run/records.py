"""What a run leaves for programs to read: metrics.jsonl, summary.json and TensorBoard's events."""

import importlib.util
import json
import os
import platform
import resource
import sys
import time
from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np

from mpar import __version__
from mpar.checkpoint.training import digest
from mpar.errors import UsageError
from mpar.files.durable import write_text
from mpar.files.text import user_path
from mpar.launch import mpi_library
from mpar.run.console import summary_text
from mpar.run.saver import Saver
from mpar.run.timers import Timers
from mpar.trainer import Observer, Trainer


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def versions(trainer: Trainer) -> dict[str, str]:
    found = {"mpar": __version__, "python": platform.python_version(), "numpy": np.__version__}
    if "mpi4py.MPI" in sys.modules:
        found |= {"mpi4py": sys.modules["mpi4py"].__version__, "mpi": mpi_library()}
    if trainer.world.device.is_gpu:
        found["cupy"] = trainer.ops.xp.__version__
    if trainer.world.device.transport == "nccl":
        found["nccl"] = str(sys.modules["cupy.cuda.nccl"].get_version())
    return found


class Records(Observer):
    """Rank 0 writes. The summary is there from the start, with `finished` false."""

    def __init__(self, saver: Saver, timers: Timers | None) -> None:
        self.saver, self.timers, self.folder = saver, timers, saver.output_dir
        self._losses: list[float] = []  # the first and the latest
        self._totals: Counter[str] = Counter()
        self._timers: Counter[str] = Counter()
        self._eval_loss: float | None = None

    def run_started(self, trainer: Trainer) -> None:
        self._began, job = time.perf_counter(), trainer.job
        if trainer.world.rank:
            return
        path = self.folder / "metrics.jsonl"
        lines = path.read_text(errors="replace").splitlines(keepends=True) if path.exists() else []
        write_text(path, "".join(line for line in lines if _step_of(line) <= trainer.progress.step), sync=False)
        self._metrics = path.open("a", buffering=1)
        self._summary = {
            "finished": False,
            "started": time.time(),
            "options": asdict(job.options) | {"output_dir": str(self.folder)},
            "layout": job.layout(),
            "device": trainer.world.device.description,
            "blas_threads": os.environ.get("OPENBLAS_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS"),
            "versions": versions(trainer),
            "data_fingerprint": trainer.data.fingerprint,
            "parameters": job.size,
        }
        write_text(self.folder / "summary.json", json.dumps(self._summary, indent=2) + "\n", sync=False)

    def step_finished(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        self._losses[1:] = [metrics["loss"]]
        self._eval_loss = metrics.get("eval_loss", self._eval_loss)
        self._totals.update(steps=1, tokens=metrics["tokens"], seconds=metrics["seconds"])
        self._timers.update(metrics.get("timers", {}))
        if trainer.world.rank == 0:
            self._metrics.write(json.dumps(metrics) + "\n")

    def run_finished(self, trainer: Trainer) -> None:
        job, world, totals = trainer.job, trainer.world, self._totals
        self._timers.update(self.timers.take() if self.timers else {})  # the last save
        memory = (
            trainer.ops.xp.get_default_memory_pool().total_bytes() if world.device.is_gpu else peak_resident_bytes()
        )
        peak = world.host.all_reduce(np.array([memory]), op="max", why="find the peak memory")[0]
        sha = digest(trainer.optimizer) if job.options.exact else None
        if world.rank:
            return
        self._metrics.close()
        rate = totals["tokens"] / totals["seconds"]
        measured = {
            "finished": trainer.progress.step >= job.options.max_steps,
            "step": trainer.progress.step,
            "first_loss": self._losses[0],
            "loss": self._losses[-1],
            "eval_loss": self._eval_loss,
            "seconds": time.perf_counter() - self._began,
            "tokens_per_second": rate,
            "samples_per_second": totals["steps"] * job.global_batch / totals["seconds"],
            "flops_per_second": rate * job.flops_per_token,
            "peak_memory_bytes": int(peak),
            "checkpoint": self.saver.saved and str(self.saver.saved),
        }
        optional = {"timers": {name: t / totals["steps"] for name, t in self._timers.most_common()}, "digest": sha}
        summary = self._summary | measured | {key: value for key, value in optional.items() if value}
        write_text(self.folder / "summary.json", json.dumps(summary, indent=2) + "\n", sync=False)
        world.say(summary_text(summary, self.folder))


def _step_of(line: str) -> float:
    """A line that a crash cut short is dropped like one from after the checkpoint."""
    try:
        return float(json.loads(line)["step"]) if line.endswith("\n") else float("inf")
    except (ValueError, KeyError, TypeError):
        return float("inf")


class TensorBoard(Observer):
    """For rank 0."""

    def __init__(self, folder: str) -> None:
        if not importlib.util.find_spec("tensorboardX"):
            raise UsageError("--logging_dir needs `pip install tensorboardX`")
        self.folder = user_path(folder)

    def run_started(self, trainer: Trainer) -> None:
        from tensorboardX import SummaryWriter

        self._writer = SummaryWriter(str(self.folder), purge_step=trainer.progress.step + 1)

    def step_finished(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        scalars = {f"train/{key}": value for key, value in metrics.items() if key not in ("step", "timers")}
        scalars |= {f"timers/{name.replace(' ', '_')}": seconds for name, seconds in metrics.get("timers", {}).items()}
        for tag, value in scalars.items():
            if value is not None:
                self._writer.add_scalar(tag, float(value), metrics["step"])

    def run_finished(self, trainer: Trainer) -> None:
        self._writer.close()
