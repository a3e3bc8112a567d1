"""Saving and loading, and what goes wrong with files."""

from collections import defaultdict
from contextlib import suppress
from itertools import combinations, product
from resource import RLIMIT_FSIZE, getrlimit, setrlimit
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from safetensors.numpy import save_file

from mpar.layout.blocks import Box, tiling_fault
from mpar.learn.course.bench import Bench, normal, pass_results, with_peak
from mpar.learn.course.package import COUNTED
from mpar.learn.course.trials.training import build, see_state, step

FULL_DISK = 2**16  # bytes, which is room for an index, and not for a rank's arrays
FILES = 11  # which no number of readers divides
SHAPE = (201, 99)
PIECES = [((40, 30), (161, 69)), ((0, 0), (201, 30)), ((0, 30), (40, 69))]  # their offsets and shapes


def _see_calls(bench: Bench) -> None:
    """Each file is written once and read once, by the functions that flush it and check it."""
    for name in COUNTED:
        calls = getattr(bench.course.checkpoint, name).cache_info().misses
        bench.see(f"the ranks' count of calls of {name}", bench.world.allreduce(calls), "files")


def rectangles(bench: Bench) -> None:
    for shape in ((4, 3), (5,)):
        for start, stop in combinations(range(np.prod(shape) + 1), 2):
            found = bench.course.checkpoint.rectangles(shape, start, stop)
            covered = np.zeros(shape, int)
            for offset, size in found:
                covered[tuple(map(slice, offset, np.add(offset, size)))] += 1
            bench.see(f"how often rectangles{shape, start, stop} cover each element", covered)
            bench.count(f"the number of rectangles{shape, start, stop}", len(found))


def resume(bench: Bench) -> None:
    checkpoint, folder = bench.course.checkpoint, bench.folder
    grid, new_grid = bench.grid, bench.other_grid
    if bench.exercise.name == "resharding":  # a mark names bench.grid, so that is where the answer must run
        grid, new_grid = new_grid, grid
    stage, optimizer = build(bench, grid)
    step(bench, grid, stage, optimizer)
    checkpoint.make_folder(folder)
    bench.call(checkpoint, "save", grid, optimizer, folder)
    bench.world.Barrier()

    tensors, keys = checkpoint.read_index(folder)["tensors"], []
    for name, tensor in tensors.items():
        keys += [entry["key"] for entry in tensor["blocks"]]
        boxes = [Box(tuple(entry["offset"]), tuple(entry["shape"])) for entry in tensor["blocks"]]
        if fault := tiling_fault(tuple(tensor["shape"]), boxes):
            bench.find("files", f"the pieces of {name} must have each element once: {fault}")
    if len(set(keys)) < len(keys):
        bench.find("files", "two pieces have the same key")
    bench.count("the number of pieces", len(keys))
    bench.hold("the checkpoint", sum(path.stat().st_size for path in folder.iterdir()))

    before = bench.held()
    stage, optimizer = build(bench, new_grid)
    checkpoint.read_file.cache_clear()
    bench.call(bench.course.reshard, "load", new_grid, optimizer, folder)
    bench.hold("what the weights and the optimizer keep after a load", bench.held() - before)
    _see_calls(bench)
    see_state(bench, optimizer)
    step(bench, new_grid, stage, optimizer)


def _must_stop(bench: Bench, function: Any, optimizer: Any) -> None:
    with suppress(SystemExit):
        function(bench.grid, optimizer, bench.folder)
        bench.find("files", "it returns as if all had gone well")


def save_cut_short(bench: Bench) -> None:
    """The system really refuses the last rank's write, part of the way through."""
    checkpoint, limits = bench.course.checkpoint, getrlimit(RLIMIT_FSIZE)
    _, optimizer = build(bench, bench.grid)
    checkpoint.make_folder(bench.folder)
    if bench.world.rank == bench.world.size - 1:
        setrlimit(RLIMIT_FSIZE, (FULL_DISK, limits[1]))
    _must_stop(bench, checkpoint.save, optimizer)
    setrlimit(RLIMIT_FSIZE, limits)
    if (bench.folder / checkpoint.INDEX).exists():
        bench.find("files", "there is an index, so a checkpoint that was cut short looks complete")
    _see_calls(bench)  # or an index may have been written, and then deleted


def save_without_index(bench: Bench) -> None:
    _, optimizer = build(bench, bench.grid)
    (bench.folder / bench.course.checkpoint.INDEX).mkdir(parents=True, exist_ok=True)
    _must_stop(bench, bench.course.checkpoint.save, optimizer)


def load_damaged(bench: Bench) -> None:
    """One bit is wrong, in one of a file's many pieces."""
    checkpoint = bench.course.checkpoint
    _, optimizer = build(bench, bench.grid)
    checkpoint.make_folder(bench.folder)
    checkpoint.save(bench.grid, optimizer, bench.folder)
    if bench.world.rank == 0:
        path = max(bench.folder.glob("*.safetensors"))
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
    bench.world.Barrier()
    _must_stop(bench, bench.course.reshard.load, optimizer)


def _write_any_pieces(bench: Bench, names: list[str]) -> None:
    """Matrices that are cut as no layout would cut them. So only the index tells what lies where."""
    checkpoint = bench.course.checkpoint
    entries: Any = []
    arrays_by_file: Any = defaultdict(dict)
    for number, (name, (offset, shape)) in enumerate(product(names, PIECES)):
        file, key = str(number % FILES), f"piece {number}"
        values = arrays_by_file[file][key] = normal(bench.own, *shape)
        entry = {"file": file, "key": key, "offset": offset, "shape": shape, "checksum": checkpoint.hash_of(values)}
        entries.append((name, SHAPE, entry))
    for file, arrays in arrays_by_file.items():
        save_file(arrays, bench.folder / file)
    checkpoint.write_index(bench.folder, [entries], 7)


def load_any_pieces(bench: Bench, missing: str = "", is_used: bool = False, is_measured: bool = False) -> None:
    course, checkpoint = bench.course, bench.course.checkpoint
    grid, folder = bench.grid, bench.folder
    parameters = [course.layers.Parameter(grid, f"w{number}", SHAPE, number % 2) for number in range(8)]
    optimizer = course.zero.ZeroAdamW(grid, parameters[grid.pp.rank :: grid.pp.size])
    if is_used:
        for stretch in optimizer.state().values():
            stretch += 1
        optimizer.updates = 9
    checkpoint.make_folder(folder)
    if bench.world.rank == 0:
        _write_any_pieces(bench, [prefix + parameter.name for prefix in optimizer.state() for parameter in parameters])
        if missing:
            (folder / missing).unlink()
    bench.world.Barrier()

    if missing:
        return _must_stop(bench, course.reshard.load, optimizer)
    if is_measured:
        _measure_a_load(bench, optimizer)
    else:
        course.reshard.load(grid, optimizer, folder)
    see_state(bench, optimizer)


def _measure_a_load(bench: Bench, optimizer: Any) -> None:
    course, checkpoint = bench.course, bench.course.checkpoint
    alive: Any = WeakValueDictionary()  # a view keeps a whole tensor alive too
    kept = [0]

    def count(whole: Any) -> None:
        if isinstance(whole, np.ndarray):
            alive[id(whole)] = whole
            kept.append(len(alive) * whole.nbytes)

    pass_results(course.reshard, "gather_whole", count)
    checkpoint.read_file.cache_clear()
    _, peak = with_peak(course.reshard.load, bench.grid, optimizer, bench.folder)
    reads = bench.world.allgather(checkpoint.read_file.cache_info().misses)
    bench.count("the most files that any rank reads", max(reads), spare=2)
    if bench.grid.tp.size > 1:  # or else a rank's share is the whole
        bench.hold("the most that is kept at once of gather_whole's results", max(kept), spare=2)
    bench.hold("the mean of the ranks' peaks of memory", bench.world.allreduce(peak) // bench.world.size, spare=2)
