"""A recording's steps, with every rank's pieces joined."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpar.arrays import SIGNIFICANT_BITS, Array, dtype_named
from mpar.errors import UsageError
from mpar.files.text import read_versioned
from mpar.golden.candidates import Piece, Pieces
from mpar.golden.recording.store import FORMAT, FORMAT_VERSION, Store
from mpar.layout.blocks import Shape, TensorInfo

Json = dict[str, Any]


class Setting(NamedTuple):
    """How one tensor was updated."""

    classes: list[str]  # of its optimizer, and those that it derives from
    group: Json
    updates: float  # before this one, if the optimizer keeps that


class Step:
    """`by_rank` has each rank's own record of it."""

    def __init__(self, number: int, by_rank: list[Json], tensors: Pieces, shapes: dict[str, Shape]) -> None:
        self.number, self.by_rank, self.tensors, self.shapes = number, by_rank, tensors, shapes
        self.settings = {
            name: Setting(optimizer["classes"], group, optimizer["counts"][name])
            for record in by_rank
            for optimizer in record["optimizers"]
            for group in optimizer["groups"]
            for name in group["names"]
        }
        self.frozen = {name for record in by_rank for name in record["frozen"]}
        self.has_other_terms = any(record.get("has_other_terms") for record in by_rank)
        self.clips = [call for record in by_rank for call in record["clips"]]
        self.passes = [each for record in by_rank for each in record["passes"]]
        self.dtype = min((each["dtype"] for each in self.passes), key=SIGNIFICANT_BITS.__getitem__, default="float32")

    def has(self, key: str) -> bool:
        return key in self.tensors.tensors

    def read(self, key: str) -> Array:
        """In float64. A gradient or a state that was not there is zeros."""
        if not self.has(key):
            return np.zeros(self.shapes[key.partition("/")[2]])
        return self.tensors.read(key).astype(np.float64)

    def roundoff(self, key: str) -> float:
        """Of the type in which the script kept the tensor."""
        return 2.0 ** -SIGNIFICANT_BITS[self.tensors.tensors[key].dtype.name if self.has(key) else "float32"]

    def changed(self, first: str, then: str) -> list[str]:
        """The updated weights whose tensors of these two kinds are not the same."""
        kept = [name for name in self.settings if self.has(f"{first}/{name}")]
        return [name for name in kept if self.files(f"{first}/{name}") != self.files(f"{then}/{name}")]

    def files(self, key: str) -> set[str]:
        """These are the same only for the same values."""
        return {entry["file"] for record in self.by_rank for entry in record["tensors"].get(key, ())}


class Recording:
    def __init__(self, folder: Path) -> None:
        self.folder, self.store = folder, Store(folder)
        if not (folder / "rank-0.json").is_file():
            raise UsageError(f"{folder} is not a complete recording: it has no rank-0.json")
        try:
            self._read()
        except (KeyError, TypeError, ValueError, AttributeError, IndexError) as lack:
            raise UsageError(f"{folder} is damaged: a rank's record has no sound {lack}") from None

    def _read(self) -> None:
        self.first = first = self._document(0)
        documents = [first, *map(self._document, range(1, first["ranks"]))]
        self.ranks, self.config = len(documents), first["config"]
        self.has_order, self.skipped = bool(first["has_order"]), int(first["skipped"])
        self.weights: dict[str, Json] = {name: about for each in documents for name, about in each["weights"].items()}
        self.shapes = {name: tuple(about["shape"]) for name, about in self.weights.items()}
        self.has_one_model = all(
            len(each["roots"]) == 1 and each["weights"].keys() == self.weights.keys() for each in documents
        )

        @cache
        def reader(file: str) -> Callable[[], Array]:
            return partial(self.store.get, {"file": file})

        # Passes whose gradients are cleared are a warm-up or a skipped batch. In every step, they are a fault.
        records = [record for each in documents for record in each["steps"]]
        is_cleared = [any(each.get("is_cleared") for each in record["passes"]) for record in records]
        self.has_dropped_passes = any(is_cleared) and not all(is_cleared)
        for record in records if self.has_dropped_passes else ():
            dropped = sum(bool(each.get("is_cleared")) for each in record["passes"])
            record["passes"] = record["passes"][dropped:]
            record["clips"] = [c | {"passes": c["passes"] - dropped} for c in record["clips"] if c["passes"] > dropped]

        self.steps: dict[int, Step] = {}
        for number, by_rank in enumerate(zip(*(each["steps"] for each in documents), strict=False), start=1):
            pieces = defaultdict(list)
            for rank, record in enumerate(by_rank):
                for key, entries in record["tensors"].items():
                    for entry in entries:
                        info = TensorInfo(tuple(entry["shape"]), dtype_named(entry["dtype"]))
                        pieces[key].append(Piece(rank, entry["cuts"], False, info, reader(entry["file"])))
            self.steps[number] = Step(number, list(by_rank), Pieces(self.folder, pieces), self.shapes)
        self.dtype = min((step.dtype for step in self.steps.values()), key=SIGNIFICANT_BITS.__getitem__)

    def _document(self, rank: int) -> Json:
        path = self.folder / f"rank-{rank}.json"
        if not path.is_file():
            raise UsageError(f"{self.folder} lacks {path.name}; if the ranks had other disks, join their folders")
        return read_versioned(path, FORMAT, FORMAT_VERSION)


class Unjudged(Exception):
    """Something that mpar cannot see or reproduce, in words. It is never a fault."""
