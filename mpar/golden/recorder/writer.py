"""Putting a recording on the disk from inside a running script, and ending that script."""

import json
import os
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from safetensors import SafetensorError

from mpar.errors import UsageError, printable
from mpar.files.durable import write_text
from mpar.golden.dump import local_parts
from mpar.golden.recording.store import FORMAT, FORMAT_VERSION, Store
from mpar.terminal import size_text

ARRAYS_IN_A_STEP = 5  # of each trained weight: its gradient before and after the clip, two moments, and itself
WAIT_FOR_THE_OTHERS = timedelta(minutes=1)


def place() -> tuple[int, int]:
    """This rank, and how many there are."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def end(words: str, status: int = UsageError.status) -> NoReturn:
    """At once. An exception could be caught, or could have the script save a checkpoint on its way out."""
    if words:
        print(printable(f"mpar: {words}"), file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def wait_for_the_others() -> None:
    """Through the store, as a collective could meet one of the script's own."""
    rank, ranks = place()
    if ranks > 1:
        store = dist.distributed_c10d._get_default_store()
        with suppress(RuntimeError):  # one that never comes must not keep the rest
            for state in ("recorded", "leaving"):
                store.set(f"mpar/{state}/{rank}", "")
                if state == "recorded" or rank == 0:  # which may hold the store, and so goes last
                    store.wait([f"mpar/{state}/{other}" for other in range(ranks)], WAIT_FOR_THE_OTHERS)


class Writer:
    """One rank's side of a recording's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.store = Store(folder)

    def check_disk(self, weights: Iterable[torch.Tensor], steps: int) -> None:
        """The ranks' copies are stored once, so this is the whole job's need."""
        arrays = {True: 1 + ARRAYS_IN_A_STEP * steps, False: 1}
        needed = sum(weight.numel() * weight.element_size() * arrays[weight.requires_grad] for weight in weights)
        free = shutil.disk_usage(next(path for path in (self.folder, *self.folder.parents) if path.exists())).free
        if needed > free:
            end(f"the recording needs {size_text(needed)}, and the disk has {size_text(free)}; lower --steps")

    def put_array(self, array: Any) -> dict[str, Any]:
        try:
            self.store.folder.mkdir(parents=True, exist_ok=True)
            return self.store.put(array)
        except (OSError, SafetensorError) as error:
            end(f"{self.store.folder} cannot be written: {error}")

    def put(self, tensor: torch.Tensor, with_norm: bool = False) -> dict[str, Any]:
        """This rank's piece of it. Its norm is as PyTorch adds it up on this machine."""
        with torch.no_grad():
            ((array, cuts),) = local_parts(tensor if tensor.layout == torch.strided else tensor.to_dense())
        entry = self.put_array(array) | {"cuts": cuts}
        if with_norm and array.dtype == "float32":
            entry["norm"] = float(torch.linalg.vector_norm(torch.from_numpy(array)))
        return entry

    def write(self, record: dict[str, Any]) -> None:
        rank, ranks = place()
        head = {"format": FORMAT, "format_version": FORMAT_VERSION, "torch_version": torch.__version__}
        text = json.dumps(head | {"rank": rank, "ranks": ranks} | record)
        try:
            write_text(self.folder / f"rank-{rank}.json", text, sync=False)
        except OSError as error:
            end(f"{self.folder} cannot be written: {error}")
