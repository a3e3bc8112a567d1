"""From the paths that `compare` is given to a candidate's tensors for each step."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import safe_open

from mpar.arrays import Array
from mpar.checkpoint.index import step_folders
from mpar.checkpoint.offline import open_any
from mpar.errors import UsageError, some
from mpar.files.pack import MANIFEST, Pack
from mpar.files.tensors import TensorFile, Tensors
from mpar.golden.tolerance import distance
from mpar.golden.trainer_folder import TrainerFolder, is_trainers, read_state
from mpar.layout.blocks import TensorInfo

STEP_FILE = re.compile(r"step-(\d+)(?:\.rank-(\d+)-of-(\d+))?\.(?:safetensors|npz)")


def steps_in(path: Path, start: int) -> dict[int, Callable[[], Tensors]]:
    """For a candidate that numbers its own steps; otherwise empty. A Trainer counts from `start` steps earlier."""
    if not path.is_dir() or (path / MANIFEST).exists():
        return {}
    folders = [path] if is_trainers(path) else [folder for folder in step_folders(path).values() if is_trainers(folder)]
    if folders:
        return {read_state(f)["global_step"] - start: partial(TrainerFolder, f) for f in folders}
    files: dict[int, list[Path]] = defaultdict(list)
    for file in sorted(path.iterdir()):
        if match := STEP_FILE.fullmatch(file.name):
            files[int(match[1])].append(file)
    return {step: partial(_open_step, paths) for step, paths in files.items()}


def open_candidate(path: Path, step: int) -> Tensors:
    if (path / MANIFEST).exists():
        return Pack(path).step(step)
    return _open_step([path])


def _open_step(paths: Sequence[Path]) -> Tensors:
    matches = [STEP_FILE.fullmatch(path.name) for path in paths]
    counts = {match[3] if match else None for match in matches}
    if counts == {None} and len(paths) == 1:
        return open_any(paths[0])
    if len(counts) > 1 or None in counts:
        raise UsageError(f"{paths[0].parent} has files of different runs, such as {some((p.name for p in paths), 4)}")
    present = {int(match[2]) for match in matches if match}
    if len(present) < (ranks := int(str(counts.pop()))):
        missing = next(rank for rank in range(ranks) if rank not in present)
        raise UsageError(f"{paths[0].parent} lacks rank {missing}'s file beside {paths[0].name}")
    return RankFiles(paths)


class _Piece(NamedTuple):
    rank: int
    cuts: list[list[int]]
    partial: bool
    array: Array


class RankFiles:
    """The files that `Dump` wrote for one step, as whole tensors. `reduce` makes one array of a part's copies."""

    def __init__(self, paths: Sequence[Path], reduce: Callable[..., Array] | None = None) -> None:
        self.path = paths[0].parent
        self._paths = paths
        self._reduce = reduce
        self.gaps: dict[str, tuple[float, int, int]] = {}  # for copies that differ: the largest distance, and the ranks
        pieces: dict[str, list[_Piece]] = defaultdict(list)
        for path in paths:
            file, rank = TensorFile(path), int(path.name.split("-")[2])
            with safe_open(path, "np") as opened:
                listed = (opened.metadata() or {}).get("pieces")
            if not listed:
                raise UsageError(f"{path} was not written by mpar.golden.Dump")
            for number, entry in enumerate(json.loads(listed)):
                pieces[entry["key"]].append(_Piece(rank, entry["cuts"], entry["partial"], file.read(str(number))))
        self._arrays = {key: self._joined(key, parts) for key, parts in pieces.items()}
        self.tensors = {key: TensorInfo(array.shape, array.dtype) for key, array in self._arrays.items()}

    def read(self, key: str) -> Array:
        return self._arrays[key]

    def reduced(self, is_mean: bool) -> "RankFiles":
        """As they would be after an all-reduce of every tensor."""
        return RankFiles(self._paths, np.mean if is_mean else np.sum)

    def _joined(self, key: str, pieces: Sequence[_Piece]) -> Array:
        ways = {(piece.cuts[0][0], piece.cuts[0][2]) if piece.cuts else piece.partial for piece in pieces}
        if len(ways) > 1:
            raise UsageError(f"{self.path}: the ranks disagree on how {key} is split")
        if not pieces[0].cuts:
            return self._one_part(key, pieces)
        axis, _, count = pieces[0].cuts[0]
        parts: dict[int, list[_Piece]] = defaultdict(list)
        for piece in pieces:
            parts[piece.cuts[0][1]].append(piece._replace(cuts=piece.cuts[1:]))
        if len(parts) != count or sorted(parts) != list(range(count)):
            raise UsageError(
                f"{self.path}: {key} has {count} parts along axis {axis}, and these came: {some(sorted(parts))}"
            )
        arrays = [self._joined(key, parts[part]) for part in range(count)]
        try:
            return np.concatenate([array for array in arrays if array.size] or arrays, axis)
        except ValueError:
            raise UsageError(f"{self.path}: the parts of {key} do not join along axis {axis}") from None

    def _one_part(self, key: str, pieces: Sequence[_Piece]) -> Array:
        first = pieces[0]
        if any(piece.array.shape != first.array.shape for piece in pieces):
            raise UsageError(f"{self.path}: the copies of {key} have different shapes; if it is split, give `split`")
        if first.partial:
            return np.asarray(sum(piece.array.astype(np.float64) for piece in pieces))
        if self._reduce:
            return self._reduce([piece.array.astype(np.float64) for piece in pieces], axis=0)
        for piece in pieces[1:]:
            if piece.array.tobytes() != first.array.tobytes():
                gap = float(np.nan_to_num(distance(piece.array, first.array), nan=np.inf))
                self.gaps[key] = max(self.gaps.get(key, (0.0, 0, 0)), (gap, first.rank, piece.rank))
        return first.array
