"""Work on a checkpoint by one process, without MPI and a tensor at a time."""

import math
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from mpar.arrays import cast
from mpar.checkpoint.files import BlockWriter, Reader
from mpar.checkpoint.index import METADATA, Index, complete_steps, find_checkpoint
from mpar.checkpoint.lock import LOCK_FILE, FolderLocks
from mpar.checkpoint.training import best_weights, holdings, saved_config, saved_model, saved_options, weight_shapes
from mpar.comm.group import Group
from mpar.errors import UsageError
from mpar.files.durable import sync_folder, write_files
from mpar.files.tensors import Tensors, write_tensors
from mpar.interop import open_tensors
from mpar.job.describe import zero_name
from mpar.job.fit import given_split
from mpar.job.flags import FIELDS
from mpar.job.job import Job, make_job
from mpar.job.options import NEWER_AXES, Options
from mpar.job.pipeline import own_schedule, with_sizes_of
from mpar.layout.blocks import Box, TensorInfo
from mpar.layout.params import tensor_shapes
from mpar.optim.bucket import MOMENTS
from mpar.sources.export import write_model
from mpar.sources.hub import COMPANIONS
from mpar.sources.models import find_model
from mpar.sources.user_model import is_users
from mpar.terminal.progress import progress
from mpar.terminal.tables import size_text


def open_checkpoint(path: Path) -> Reader:
    folder = find_checkpoint(path)
    return Reader(folder, Index.read(folder))


def open_any(path: Path, tp_map: Path | None = None) -> Tensors:
    """A checkpoint of mpar's, or another stack's files."""
    if not tp_map and ((path / METADATA).exists() or complete_steps(path)):
        return open_checkpoint(path)
    return open_tensors(path, tp_map)


def inspect(reader: Reader) -> str:
    index, run, by_name = reader.index, reader.index.run, reader.index.blocks_by_name()
    files: dict[str, int] = defaultdict(int)
    for block in index.blocks:
        files[block.file] += block.box.size * index.tensors[block.name].dtype.itemsize
    lines = [f"{reader.path}: {len(index.tensors)} tensors, {size_text(sum(files.values()))} in {len(files)} files"]
    if run:
        layout, options = run["layout"], run["options"]
        degrees = " x ".join(
            f"{axis} {layout[axis]}" for axis in ("tp", "cp", "pp", "sharding", "dp") if axis in layout
        )
        if "ep" in layout:
            degrees += f", ep {layout['ep']}"
        lines.append(
            f"step {run['step']} of {options['max_steps']}, after {run['samples']} samples of {options['data']}"
        )
        lines.append(f"model {options['model']} in {options['dtype']}; {degrees}, {zero_name(layout)}")
    lines += ["", *(f"{size_text(nbytes):>9}  {name}" for name, nbytes in sorted(files.items())), ""]
    width = max(map(len, index.tensors), default=0)
    for name, (shape, dtype) in index.tensors.items():
        lines.append(f"{name:{width}}  {dtype.name}{list(shape)} in {len(by_name[name])} block(s)")
    return "\n".join(lines + [f"{name} = {value!r}" for name, value in index.values.items()])


def verify(reader: Reader) -> str:
    total = sum(info.nbytes for info in reader.tensors.values())
    with progress("verifying", total) as advance:
        for block in reader.index.blocks:
            advance(reader.block(block).nbytes)
    return f"{reader.path} is whole: {len(reader.index.blocks)} blocks, {size_text(total)}, and every checksum matches"


@contextmanager
def _new_folder(folder: Path) -> Iterator[None]:
    """It is removed again if the work fails."""
    folder.mkdir(parents=True, exist_ok=True)
    with FolderLocks(Group()) as locks, ExitStack() as on_error:
        locks.take(folder)
        if any(path.name != LOCK_FILE for path in folder.iterdir()):
            raise UsageError(f"{folder} is not empty; name a new folder")
        on_error.callback(shutil.rmtree, folder, ignore_errors=True)
        yield
        on_error.pop_all()
    sync_folder(folder.absolute().parent)


def _tokenizer_files(reader: Reader) -> dict[str, bytes]:
    return {name: (reader.path / name).read_bytes() for name in COMPANIONS if (reader.path / name).exists()}


def export(reader: Reader, out: Path, optimizer: bool) -> str:
    config = saved_config(reader.index, reader.path)
    model = None if is_users(config) else saved_model(reader.index, reader.path)  # a user's code is not needed here
    names = tensor_shapes(model.specs) if model else weight_shapes(reader.index)
    stored = {name: best_weights(reader.index, name) for name in names}
    weights = {name: reader.tensors[key] for name, key in stored.items()}
    if model:
        config = model.exported_config(next(iter(weights.values())).dtype.name, dropout=None)
    with _new_folder(out):
        if optimizer:
            moments = {f"{what}/{name}": info for what in MOMENTS for name, info in weights.items()}
            write_tensors(out / "optimizer.safetensors", moments, reader.read)
        write_model(out, config, weights, lambda name: reader.read(stored[name]), _tokenizer_files(reader))
    return f"wrote {out}"


def target_job(reader: Reader, given: Mapping[str, Any], ranks: int | None) -> Job:
    """The saved run on another layout. Only the layout matters here, so the batch is made to fit."""
    named = find_model(given["model"], weights=False).model if "model" in given else None
    model, saved = saved_model(reader.index, reader.path, named), saved_options(reader.index, reader.path)
    any_batch = {"global_batch_size": None, "loss_group_size": None}
    options = Options(**{**saved, **any_batch, "tensor_parallel_degree": 1, **given})
    if own := own_schedule(options):
        options = with_sizes_of(own, options)
    tp, pp = given_split(options)
    replicas = math.lcm(options.sharding_parallel_degree or 1, options.expert_parallel_degree or 1)
    ranks = ranks or tp * (options.context_parallel_degree or 1) * pp * replicas
    return make_job(
        replace(options, gradient_accumulation_steps=options.gradient_accumulation_steps or 2 * pp), model, ranks
    )


def planned_files(job: Job) -> dict[str, list[tuple[str, Box]]]:
    """The blocks of each file that the job's ranks would write."""
    files: dict[str, list[tuple[str, Box]]] = defaultdict(list)
    for rank in job.mesh.ranks:
        at = job.mesh.coords(rank)
        for layout in job.buckets(at):
            for file, what, prefix in holdings(layout, at, job):
                stretch = range(layout.size) if what == "data" else layout.owned(at)
                if stretch:
                    files[file] += [(prefix + piece.name, piece.box) for piece in layout.pieces(at, stretch)]
    return {file: blocks for file, blocks in files.items() if blocks}


def reshard(reader: Reader, out: Path, job: Job) -> str:
    files, wide = planned_files(job), reader.tensors[best_weights(reader.index, job.model.specs[0].name)].dtype
    shapes = tensor_shapes(job.model.specs)
    kept = {name: value for name, value in reader.index.run["options"].items() if name not in NEWER_AXES}
    layout_options = {k: v for k, v in job.options.recorded().items() if FIELDS[k].metadata["topic"] == "layout"}
    run = reader.index.run | {"layout": job.layout(), "options": kept | layout_options}
    index = Index(values=reader.index.values, run=run)
    places = defaultdict(list)
    for file, blocks in files.items():
        for name, box in blocks:
            index.tensors[name] = TensorInfo(
                shapes[name if name in shapes else name.partition("/")[2]], job.dtype if name in shapes else wide
            )
            places[name].append((file, box))
    with _new_folder(out), progress("resharding", sum(info.nbytes for info in index.tensors.values())) as advance:
        writers = {file: BlockWriter(out / file, blocks, index.tensors) for file, blocks in files.items()}
        for name, info in index.tensors.items():  # each tensor is read once, and dealt out to all its files
            whole = reader.read(name if name in reader.tensors else best_weights(reader.index, name))
            for file, box in places[name]:
                writers[file].write(name, box, cast(whole[box.slices], info.dtype, name))
            advance(info.nbytes)
            del whole
        index.blocks = [block for writer in writers.values() for block in writer.finish()]
        write_files(out, _tokenizer_files(reader))
        index.write(out)
    return f"wrote {out}: {job.degrees}, in {len(files)} files"
