"""PaddleNLP's rank-local files: model_state.tp00_pp01.pdparams and optimizer.tp00_pp01_shard02.pdopt.

They are joined in three rounds: sharding, then tp, then pp. Weights keep their names. Optimizer state is
filed under Paddle's internal names, which repeat from stage to stage, so with several stages it takes the
weight's name instead. Tensors of `moeNN` files after the first are put under `moeNN/`.
"""

import math
import re
import sys
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpar.arrays import Array
from mpar.errors import UsageError
from mpar.files.text import read_json
from mpar.interop.paddle import expecting, read_saved
from mpar.layout.buckets import ALIGNMENT
from mpar.layout.fused import Split

FILE_NAME = re.compile(r"(?:model_state|model|optimizer)(?:\.((?:(?:tp|pp|shard|moe)\d+_?)+))?\.pd(?:params|opt)")
STATE_KEY = re.compile(
    r"(?:master_weights/)?(.*?)(?:_fp32_master_0)?(?:_(moment1|moment2(?:_max)?|beta[12]_pow_acc)_0)?"
)


class Entry(NamedTuple):
    array: Array
    weight: str | None  # the weight whose shape and split it has, if any


def coordinates(path: Path) -> dict[str, int] | None:
    name = FILE_NAME.fullmatch(path.name)
    return None if name is None else {axis: int(number) for axis, number in re.findall(r"([a-z]+)(\d+)", name[1] or "")}


def rank_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if coordinates(path) is not None)


def read_folder(folder: Path, tp_map: Path | None) -> dict[str, Array]:
    meta = read_json(folder / "model_meta.json") if (folder / "model_meta.json").exists() else {}
    groups: dict[tuple[int, ...], list[Path]] = defaultdict(list)
    for path in rank_files(folder):
        groups[tuple((coordinates(path) or {}).get(axis, 0) for axis in ("moe", "pp", "tp"))].append(path)
    stated = meta.get("parallel_config", {})
    moes, pps, tps = (max(key[axis] for key in groups) + 1 for axis in range(3))
    pps, tps = max(pps, stated.get("pp_degree", 1)), max(tps, stated.get("mp_degree", 1))
    if tps > 1 and not tp_map:
        raise UsageError(f"the files in {folder} are split over tp and do not record along which axes; give a --tp_map")
    splits = _read_map(tp_map) if tp_map else {}
    tensors: dict[str, Array] = {}
    for moe, pp in np.ndindex(moes, pps):
        ranks = []
        for tp in range(tps):
            if (moe, pp, tp) not in groups:
                raise UsageError(f"{folder} lacks the files of tp{tp:02}_pp{pp:02}" + f"_moe{moe:02}" * (moes > 1))
            with expecting(folder):
                described = meta.get("sharding_metas", {}).get(f"tp{tp:02}_pp{pp:02}", {})
                beside = [path for path in groups[0, pp, tp] if moe and path.suffix == ".pdparams"]
                ranks.append(_join_sharding(folder, groups[moe, pp, tp], beside, described, rename=pps > 1))
        for key in ranks[0]:
            array, name = _join_tp(folder, key, ranks, splits), f"moe{moe:02}/{key}" if moe else key
            if not np.array_equal(
                np.asarray(tensors.setdefault(name, array)), array, equal_nan=True
            ):  # a tied weight may repeat
                raise UsageError(f"{folder}: two stages hold different tensors named {key}")
    return tensors


def _join_sharding(
    folder: Path, paths: list[Path], beside: list[Path], described: dict[str, Any], rename: bool
) -> dict[str, Entry]:
    """One (pp, tp) place's tensors. `beside` are further weight files that only lend their names and shapes."""
    weight_of = {str(internal): name for name, internal in described.get("structure_name_mapping", {}).items()}
    shapes = {name: tuple(entry[0]) for name, entry in described.get("param_meta", {}).items()}
    entries: dict[str, Entry] = {}
    for path in [*beside, *(path for path in paths if path.suffix == ".pdparams")]:
        saved = read_saved(path)
        weight_of |= {internal: name for name, internal in saved.internal_names.items()}
        shapes |= {name: array.shape for name, array in saved.tensors.items()}
        entries |= {name: Entry(array, name) for name, array in saved.tensors.items() if path in paths}

    shards = {(coordinates(path) or {}).get("shard", 0): path for path in paths if path.suffix == ".pdopt"}
    if absent := set(range(max(shards, default=-1))) - shards.keys():
        raise UsageError(f"{folder} lacks the optimizer file of shard{min(absent):02}")
    pieces = defaultdict(list)
    for _, path in sorted(shards.items()):
        for key, array in read_saved(path).tensors.items():
            pieces[key].append(array)
    itemsize = 2 if any(key.startswith("master_weights/") for key in pieces) else 4
    is_sharded, stateful = any("shard" in path.name for path in shards.values()), set()
    for key, found in pieces.items():
        parsed = STATE_KEY.fullmatch(key)
        assert parsed
        weight, is_power = weight_of.get(parsed[1]), "pow" in (parsed[2] or "")
        if weight not in shapes and (is_sharded or rename):
            raise UsageError(f"{folder}: {key} belongs to no weight in the files beside it, so its shape is unknown")
        if is_power and any(not np.array_equal(piece, found[0]) for piece in found):
            raise UsageError(f"{folder}: the shards disagree on {key}, so they come from different steps")
        array = found[0]
        if weight in shapes and not is_power and (len(found) > 1 or array.shape != shapes[weight]):
            array = _unflattened(f"{folder}: {key}", found, shapes[weight], [itemsize, 4], len(shards))
        name = key.replace(parsed[1], weight, 1) if rename and weight else key
        entries[name] = Entry(array, None if is_power else weight)
        stateful.add(weight)
        if key.startswith("master_weights/") and weight and weight not in entries and not beside:
            entries[weight] = Entry(array, weight)  # `save_sharded_model` leaves out what the master can rebuild
    if (
        is_sharded
        and not beside
        and (lost := [n for n, entry in entries.items() if entry.weight == n and n not in stateful])
    ):
        last = f"shard{len(shards):02}"
        if described.get("param2rank") or len(shards) == 1:
            raise UsageError(f"{folder} has no optimizer state for {lost[0]}; is the file of {last} missing?")
        print(
            f"note: {folder} has no optimizer state for {lost[0]}: it is frozen, or the file of {last} is missing",
            file=sys.stderr,
        )
    return entries


def _unflattened(what: str, pieces: list[Array], shape: tuple[int, ...], itemsizes: list[int], ranks: int) -> Array:
    """ZeRO-1 V2's pieces. Their total must be the padded size exactly: padding could hide a lost piece."""
    flat, size = np.concatenate([piece.reshape(-1) for piece in pieces]), math.prod(shape)
    padded = {-(-size // unit) * unit for unit in (ALIGNMENT // itemsize * ranks for itemsize in itemsizes)}
    if flat.size not in padded or flat[size:].any():
        raise UsageError(
            f"{what}: {flat.size} elements are not {list(shape)} padded for {ranks} shards; is a file missing?"
        )
    return flat[:size].reshape(shape)


def _read_map(path: Path) -> dict[str, Split | None]:
    """{"*.qkv_proj.weight": {"axis": 1, "fused": 3}, "*.o_proj.weight": 0, "*": null}; the first match counts."""
    splits: dict[str, Split | None] = {}
    for pattern, how in read_json(path).items():
        try:
            settings = (
                {"axis": how}
                if type(how) is int
                else how and {k: tuple(v) if isinstance(v, list) else v for k, v in how.items()}
            )
            splits[pattern] = None if how is None else Split(**settings)
        except (TypeError, AttributeError):
            raise UsageError(
                f"{path}: {pattern}: expected an axis, null, or an object with axis, fused and heads"
            ) from None
    return splits


def _join_tp(folder: Path, key: str, ranks: list[dict[str, Entry]], splits: dict[str, Split | None]) -> Array:
    if any(entries.keys() != ranks[0].keys() for entries in ranks):
        raise UsageError(f"{folder}: the tp ranks hold different tensors")
    arrays, weight = [entries[key].array for entries in ranks], ranks[0][key].weight
    pattern = next((pattern for pattern in splits if weight and fnmatchcase(weight, pattern)), None)
    if len(ranks) > 1 and weight and pattern is None:
        raise UsageError(f"--tp_map says nothing of {weight}; give its axis, or null if every rank holds it all")
    if pattern and (split := splits[pattern]):
        try:
            return split.merge(arrays)
        except (UsageError, TypeError) as error:
            raise UsageError(f"{folder}: {key}: {error}") from None
    if any(not np.array_equal(array, arrays[0], equal_nan=True) for array in arrays[1:]):
        raise UsageError(f"{folder}: {key} differs between the tp ranks, but --tp_map gives it no axis")
    return arrays[0]
