"""`paddle.save` files, and the folders of `paddle.distributed.save_state_dict`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpar.arrays import Array, dtype_named
from mpar.errors import UsageError, some
from mpar.files.text import MAX_NESTING
from mpar.interop.pickles import PickledArray, read_pickle
from mpar.layout.blocks import Box, Shard, flat_boxes, tiling_fault

NAME_TABLE, BIG_TENSORS = "StructuredToParameterName@@", "UnpackBigParamInfor@@"
MAX_LEAVES = 10**6


class Saved(NamedTuple):
    tensors: dict[str, Array]  # nested keys are joined by "/"
    internal_names: dict[str, str]  # Paddle's own name for each, such as linear_0.w_0


@contextmanager
def expecting(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise UsageError(
            f"{path} does not have the structure that Paddle writes ({type(error).__name__}: {error})"
        ) from None


def read_saved(path: Path) -> Saved:
    """Values that are not tensors, such as a scheduler's numbers, are left out."""
    top, saved, leaves = read_pickle(path), Saved({}, {}), 0

    def visit(key: str, value: Any, depth: int) -> None:
        nonlocal leaves
        leaves += 1
        if depth > MAX_NESTING or leaves > MAX_LEAVES:
            raise UsageError(f"{path} is nested more than {MAX_NESTING} deep, or has more than {MAX_LEAVES:,} values")
        if (
            isinstance(value, tuple)
            and len(value) == 2
            and isinstance(value[0], str)
            and isinstance(value[1], PickledArray)
        ):
            saved.internal_names[key], value = value
        if isinstance(value, PickledArray):
            if key in saved.tensors:
                raise UsageError(f"{path} has two tensors that would both be named {key}")
            saved.tensors[key] = (
                value.array.view(dtype_named("bfloat16")) if value.array.dtype == np.uint16 else value.array
            )
        elif isinstance(value, dict | list | tuple):
            for inner, item in value.items() if isinstance(value, dict) else enumerate(value):
                visit(f"{key}/{inner}" if depth else str(inner), item, depth + 1)

    with expecting(path):
        visit(path.stem, top, 0)
        if isinstance(top, dict):
            saved.internal_names.update(top.get(NAME_TABLE, {}))
            for key, info in top.get(BIG_TENSORS, {}).items():
                saved.tensors[key] = np.concatenate([saved.tensors.pop(part) for part in info["slices"]]).reshape(
                    info["OriginShape"]
                )
    if not saved.tensors and path.suffix not in (".distcp", ".pdopt", ".pdparams"):
        raise UsageError(f"{path} holds no tensors")
    return saved


def read_state_dict_folder(folder: Path) -> dict[str, Array]:
    """Of several saves to one folder, the last."""
    path = max(folder.glob("*.metadata"), key=lambda p: (len(p.stem), p.stem))
    metadata, files, tensors = read_pickle(path), {}, {}
    with expecting(path):
        homes = {
            _identity(index.fields["tensor_key"], index.fields): name
            for index, name in metadata.fields["storage_metadata"].items()
        }
        for key, records in metadata.fields["state_dict_metadata"].items():
            blocks = list({_identity(key, record.fields): record.fields for record in records}.items())
            # Older formats record no global shape, so a lost last block cannot be told from a smaller tensor.
            ends = (np.add(block["global_offset"], block["local_shape"]).astype(int).tolist() for _, block in blocks)
            shape = tuple(blocks[0][1].get("global_shape") or map(max, zip(*ends, strict=True)))
            shards = []
            for identity, block in blocks:
                name = homes[identity]
                if Path(name).name != name or not (folder / name).is_file():
                    raise UsageError(f"{folder / name} is missing, or lies outside the folder")
                if name not in files:
                    files[name] = read_saved(folder / name).tensors
                shards += _shards(key, shape, block, files[name][key])
            if fault := tiling_fault(shape, [shard.box for shard in shards]):
                raise UsageError(f"{path}: {key}: {fault}")
            tensors[key] = np.empty(shape, shards[0].data.dtype)
            for shard in shards:
                tensors[key][shard.box.within(Box.whole(shape))] = shard.data
    if stale := {key for held in files.values() for key in held} - tensors.keys():
        raise UsageError(
            f"{path} does not list {some(sorted(stale))}: a later save overwrote the data and left this index"
        )
    return tensors


def _identity(key: str, fields: dict[str, Any]) -> tuple[Any, ...]:
    span = fields.get("flattened_range") if fields.get("is_flattened") else None
    return (
        key,
        tuple(fields["global_offset"]),
        span and ((span.start, span.stop) if isinstance(span, slice) else tuple(span)),
    )


def _shards(key: str, shape: tuple[int, ...], block: dict[str, Any], data: Array) -> list[Shard]:
    """A stored block is a box, or a flat range of one."""
    _, offset, span = _identity(key, block)
    local = tuple(block["local_shape"])
    start, stop = span or (0, math.prod(local))
    if data.size != stop - start:
        raise ValueError(f"{key} has {data.size} elements where the index expects {stop - start}")
    boxes, flat = flat_boxes(local, start, stop), data.reshape(-1)
    pieces = np.split(flat, np.cumsum([box.size for box in boxes])[:-1])
    origin = (0,) * len(local)
    return [
        Shard(key, shape, box.moved(origin, offset).offset, p.reshape(box.shape))
        for box, p in zip(boxes, pieces, strict=False)
    ]
