"""The nodes of a tape, and which of them last wrote to each piece of memory.

It follows memory, not tensors. A view, a `detach` or FSDP's swapped weight is only another way to read a storage, and
needs no node. For each storage the graph knows the node that last wrote to it, if that depends on a weight. All else
is a constant and is kept by value: the batch, a dropout mask, a frozen weight, a choice of experts. Nodes hold those
that they need, so whatever leads to no loss, such as an evaluation, is freed with its tensors.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from typing import Any

import torch

from mpar.arrays import Array
from mpar.golden.dump import as_numpy
from mpar.golden.recorder.operators import has_slope, is_in_function, is_plain, local
from mpar.golden.recording.store import Json, entry_of
from mpar.terminal import size_text
from mpar.train.memory import host_limits

SHARE_OF_MEMORY = 1 / 16  # of the host's, for one rank's constants


@dataclass(eq=False)
class Node:
    """recording/store.py describes the first three."""

    op: str
    arguments: Json = field(default_factory=dict)
    writes: list[Json | None] = field(default_factory=list)
    needs: set["Node"] = field(default_factory=set)
    constants: list[Array] = field(default_factory=list)
    is_activation: bool = False  # more than weights that were moved or cast
    number: int = field(default_factory=count().__next__)


@cache
def gradient_mark(factor: float | None) -> Node:
    """Stands for all that backward makes, times what the script has scaled it by. None: it was otherwise edited."""
    return Node("gradient", {"factor": factor})


def is_gradient(node: Node | None) -> bool:
    return node is not None and node.op == "gradient"


def with_their_needs(ends: Iterable[Node]) -> list[Node]:
    """However indirect, in the order in which they ran."""
    found, waiting = set(), list(ends)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.needs
    return sorted(found, key=lambda node: node.number)


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor


def place_of(tensor: torch.Tensor) -> Json:
    real = as_real(tensor)
    return {"view": [real.shape, real.stride(), real.storage_offset()], "is_complex": tensor.is_complex()}


class Graph:
    """One rank's."""

    def __init__(self) -> None:
        self.weights: dict[Any, list[torch.Tensor]] = {}  # by their storage
        self.contents = weakref.WeakKeyDictionary[Any, tuple[Node, int]]()  # a node, and which of its writes
        self.cut_off = weakref.WeakSet[Any]()  # the storages of constants that may yet have come from the weights
        self.strangers = set[torch.Tensor]()  # Parameters that were read, and are none of those weights
        self._arrays = weakref.WeakValueDictionary[str, Array]()
        self._room = self._limit = int(SHARE_OF_MEMORY * min(host_limits().values()))

    def follow(self, weights: Iterable[torch.Tensor]) -> None:
        """From now on, until they move to other memory."""
        known, self.weights = self.weights, {}
        for weight in weights:
            if weight.requires_grad and is_plain(local(weight)):
                self.weights.setdefault(local(weight).untyped_storage(), []).append(weight)
        for storage in self.weights.keys() ^ known.keys():
            self.contents.pop(storage, None)

    def forget(self, updated: Iterable[torch.Tensor]) -> None:
        """All but the activations that owe nothing to these weights. A GAN's fakes outlive its critic's update."""
        stale, changed = set[Node](), {*updated, None}  # None for another rank's values, and an update's inputs
        for node in with_their_needs(node for node, _ in self.contents.values()):
            if (node.op in ("source", "take") and node.arguments.get("weight") in changed) or node.needs & stale:
                stale.add(node)
        for storage, (node, _) in list(self.contents.items()):
            if node in stale or not node.is_activation:
                del self.contents[storage]

    def mark(self, tensors: Iterable[torch.Tensor], mark: Node | None) -> None:
        """As gradients, or with None as constants."""
        plain = filter(is_plain, map(local, tensors))
        for storage in {tensor.untyped_storage() for tensor in plain}:
            self.contents.pop(storage, None)
            if mark and storage not in self.weights:
                self.contents[storage] = (mark, 0)

    # Reading memory.

    def writer_of(self, tensor: torch.Tensor) -> Node | None:
        return self.contents.get(tensor.untyped_storage(), (None,))[0] if has_slope(tensor) else None

    def meet(self, tensor: torch.Tensor, is_evaluating: bool = False) -> None:
        """Before it is read. The tape starts at the weights, and at whatever else autograd starts at."""
        writer = self.writer_of(tensor)
        if writer and writer.arguments.get("may_be_data") and not (tensor.requires_grad or is_in_function()):
            del self.contents[tensor.untyped_storage()]  # C++ or NumPy has filled it, as with CTC's lengths
        if writer or not has_slope(tensor):
            return
        for weight in self.weights.get(tensor.untyped_storage(), ()):
            node = Node("source", {"weight": weight})
            node.arguments["value"] = self.constant(node, local(weight))
            if hasattr(weight, "placements"):  # a DTensor: where each of this rank's elements is in the whole
                from torch.distributed.tensor import distribute_tensor

                places = torch.arange(weight.numel(), dtype=torch.int32).view(weight.shape)
                places = distribute_tensor(places, weight.device_mesh, weight.placements, src_data_rank=None)  # type: ignore[attr-defined]
                node.arguments["places"] = self.constant(node, local(places))
            self.write(node, local(weight))
        if tensor.requires_grad and not (is_evaluating or self.writer_of(tensor)):
            self.strangers |= {tensor} if isinstance(tensor, torch.nn.Parameter) else set()
            self.write(self.as_it_is(tensor) if tensor.is_leaf else Node("unseen"), tensor)

    def as_it_is(self, tensor: torch.Tensor) -> Node:
        node = Node("constant")
        node.arguments["value"] = self.constant(node, tensor)
        return node

    def constant(self, node: Node, tensor: torch.Tensor) -> Json:
        if tensor.nbytes > self._room:
            limit = size_text(self._limit)
            raise MemoryError(f"its weights, inputs and masks take more than the {limit} that the recorder may use")
        entry = entry_of(array := as_numpy(tensor))
        if self._arrays.setdefault(entry["file"], array) is array:
            self._make_room(-array.nbytes)
            weakref.finalize(array, self._make_room, array.nbytes)
        node.constants.append(self._arrays[entry["file"]])
        return entry

    def _make_room(self, nbytes: int) -> None:
        self._room += nbytes

    def encoded(self, node: Node, value: Any, stopped: Iterable[torch.Tensor] = ()) -> Any:
        if isinstance(value, list | tuple):
            return [self.encoded(node, item, stopped) for item in value]
        if not isinstance(value, torch.Tensor):
            return value if isinstance(value, int | float | str | None) else {"named": str(value)}
        if not self.writer_of(value := local(value)):
            return self.constant(node, value) | {"is_cut_off": value.untyped_storage() in self.cut_off}
        writer, index = self.contents[value.untyped_storage()]
        node.needs.add(writer)
        node.is_activation |= writer.is_activation
        return {"from": [writer.number, index], "is_stopped": any(value is each for each in stopped), **place_of(value)}

    # Writing memory.

    def write(self, node: Node, tensor: torch.Tensor) -> None:
        real, storage = as_real(tensor), tensor.untyped_storage()
        size, rest = storage.nbytes() // real.element_size(), None
        if real.numel() < size and node.op not in ("empty", "unseen"):
            is_known = self.writer_of(tensor) and not is_gradient(self.writer_of(tensor))
            whole = real.detach().as_strided((size,), (1,), 0)
            if is_known or node.op != "source":  # which is followed by the other weights in its storage
                rest = self.encoded(node, whole) if is_known else self.constant(node, whole)
            node.needs.discard(node)
        node.writes.append({"size": size, "dtype": str(real.dtype), "rest": rest, **place_of(tensor)})
        self.contents[storage] = (node, len(node.writes) - 1)
