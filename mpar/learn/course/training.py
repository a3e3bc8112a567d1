"""The trials that train: the golden pack's steps on one layout, with every tensor dumped for the grader to compare."""

import gc
import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from mpi4py import MPI
from safetensors.numpy import load_file

from mpar.arrays import Array
from mpar.golden.dump import Dump, PackStep, Reference
from mpar.layout.blocks import Box, tiling_fault
from mpar.learn.course.exercises import Exercise, Layout
from mpar.learn.course.ledger import FLOAT, Ledger

STEP_PARTS = ("one_forward_one_backward", "ZeroAdamW.reduce", "ZeroAdamW.grad_norm", "ZeroAdamW.update")
# Arrays of a stretch's size that an optimizer may keep, with one to spare; and a stage's masks and tables, in bytes.
ZERO1_STRETCHES, ZERO3_STRETCHES, TABLE_BYTES = 6, 8, 2**14


class Training:
    """One rank's model and optimizer on one layout, made by the course's `package`."""

    def __init__(self, package: Any, exercise: Exercise, layout: Layout, pack: Reference, ledger: Ledger) -> None:
        self.package, self.exercise, self.ledger = package, exercise, ledger
        self.grid = package.comm.Grid(layout.tp, layout.pp, "cpu")
        for axis in ("tp", "pp", "dp", "replica"):
            getattr(self.grid, axis).Set_name(axis)
        self.stage = package.model.Stage(self.grid)
        self.buffer_bytes = FLOAT * sum(parameter.largest_size for parameter in self.stage.parameters)

        initial = load_file(pack.init / "model.safetensors")
        for parameter in self.stage.parameters:
            parameter.data[...] = initial[parameter.name][parameter.box]
        samples = pack.options["global_batch_size"] // layout.replicas
        micro_size = package.__main__.MICRO_BATCH if samples % package.__main__.MICRO_BATCH == 0 else 1
        self.micro_batches = samples // micro_size
        self._tell_sizes(micro_size, initial)

        self.activations: dict[str, list[Array]] = defaultdict(list)
        if exercise.module == "layers":
            self._show_activations()
        if exercise.name == "zero3":
            self.optimizer = package.zero3.shard(self.grid, self.stage)
        else:
            self.optimizer = package.zero.ZeroAdamW(self.grid, self.stage.parameters)
        if exercise.name == "zero-buffer":
            self._check_places()
        self.in_flight = self.most_in_flight = 0
        _observe(self.stage, "forward", lambda *_: self._after_a_pass(1))
        _observe(self.stage, "backward", lambda *_: self._after_a_pass(-1))

    def _tell_sizes(self, micro_size: int, weights: dict[str, Array]) -> None:
        sizes, model, kinds = self.ledger.sizes, self.package.model, 3  # the weights, and Adam's two moments
        sizes.grid, sizes.micro_batches = self.grid, self.micro_batches
        sizes.tokens, sizes.hidden = micro_size * model.SEQ, model.HIDDEN
        sizes.tensors = kinds * len(weights)
        sizes.checkpoint_bytes = kinds * FLOAT * sum(weight.size for weight in weights.values())

    def _check_places(self) -> None:
        places = self.optimizer.places
        if not isinstance(places, dict) or places.keys() != set(self.stage.parameters):
            raise WrongForm("self.places must be a dict, with each Parameter as a key")
        for parameter, place in places.items():
            if place.stop - place.start != parameter.data.size:
                raise WrongForm(f"the place of {parameter.name} must have just its {parameter.data.size} elements")
        if len(set(self.grid.tp.allgather(tuple(place.start for place in places.values())))) > 1:
            raise WrongForm("a parameter starts at different places on different tp ranks; give each its largest_size")

    def step(self, step: PackStep, dump: Dump) -> None:
        self.ledger.uses.clear()
        arguments = (step.inputs["input_ids"], step.labels, step.learning_rate)
        loss, norm = self.package.__main__.train_step(self.grid, self.stage, self.optimizer, *arguments)
        dump.add("loss", float(loss))
        dump.add("grad_norm", float(norm))
        self._dump_stretch(dump, "grad", self.optimizer.own_grad)
        self._dump_activations(dump)
        self._check_schedule()
        self._check_memory()
        if repeated := [name for name in STEP_PARTS if self.ledger.uses[name] > 1]:
            self.ledger.find("messages", f"a step needs {repeated[0]} once, so calling it again is needless")

    # The numbers.

    def dump_state(self, dump: Dump) -> None:
        self._dump_stretch(dump, "exp_avg", self.optimizer.exp_avg)
        self._dump_stretch(dump, "exp_avg_sq", self.optimizer.exp_avg_sq)
        if self.exercise.name == "zero3":
            self._dump_stretch(dump, "param", self.optimizer.own_data)
            return
        for parameter in self.stage.parameters:  # what the layers will really use, on every replica
            self._dump_parameter(dump, "param", parameter, parameter.data)

    def _dump_stretch(self, dump: Dump, kind: str, stretch: Array) -> None:
        """ZeRO-3 has a flat buffer for each layer, and ZeRO-1 one for all."""
        spans = getattr(self.optimizer, "spans", {self.optimizer: slice(None)})
        for buffer, span in spans.items():
            flat = np.concatenate(self.grid.dp.allgather(stretch[span]))
            for parameter, place in buffer.places.items():
                self._dump_parameter(dump, kind, parameter, flat[place])

    def _dump_parameter(self, dump: Dump, kind: str, parameter: Any, values: Array) -> None:
        shape = [axis.stop - axis.start for axis in parameter.box]
        split = () if parameter.split_axis is None else (parameter.split_axis, self.grid.tp.rank, self.grid.tp.size)
        dump.add(f"{kind}/{parameter.name}", np.reshape(values, shape).astype(np.float32), split=split)

    def _show_activations(self) -> None:
        """So that the first wrong tensor is one of the layer that is wrong, and not just the loss."""

        def show(layer: Any, name: str) -> None:
            _observe(layer, "forward", lambda _, y: self.activations[f"act/{name}"].append(np.array(y)))
            _observe(layer, "backward", lambda dy, _: self.activations[f"dact/{name}"].append(np.array(dy)))

        if self.stage.is_first:
            show(self.stage.embedding, "model.embed_tokens")
        for residual in self.stage.layers:
            show(residual.branch, residual.branch.parameters[0].name.rsplit(".", 2)[0])
        if self.stage.is_last:
            show(self.stage.head.norm, "model.norm")
            show(self.stage.head.linear, "lm_head")

    def _dump_activations(self, dump: Dump) -> None:
        dp, tp = self.grid.dp, self.grid.tp
        for key, arrays in self.activations.items():
            values = np.stack(arrays).astype(np.float32)
            splits = [(0, dp.rank, dp.size)]
            if key.endswith("lm_head"):
                splits.append((2, tp.rank, tp.size))
            dump.add(key, values.reshape(-1, self.package.model.SEQ, values.shape[-1]), split=splits)
        self.activations.clear()

    # The memory.

    def _after_a_pass(self, change: int) -> None:
        self.in_flight += change
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        if self.exercise.name == "zero3":
            self._check_memory()

    def _check_schedule(self) -> None:
        pp = self.grid.pp
        right = min(pp.size - pp.rank, self.micro_batches)
        if self.exercise.name != "1f1b" or self.most_in_flight == right:
            return
        held = f"stage {pp.rank} holds {self.most_in_flight} micro-batch(es) at once, where 1F1B holds {right}"
        if self.most_in_flight > right:
            self.ledger.find("memory", f"{held}. GPipe does that, by running its forwards before any backward")
        else:
            self.ledger.find("memory", f"{held}. So the later stages stand idle: fill the pipeline first")

    def _check_memory(self) -> None:
        stretch = self.buffer_bytes / self.grid.dp.size
        if self.exercise.name == "zero3":
            most = ZERO3_STRETCHES * stretch + TABLE_BYTES
            fault = "Whole weights or gradients outlast their layer's pass, as they do under ZeRO-1"
        elif self.exercise.name == "zero-buffer":
            most = 2 * self.buffer_bytes + ZERO1_STRETCHES * stretch + TABLE_BYTES
            fault = "Only data and grad may be whole, and the parameters' arrays must be views of them"
        else:
            return
        held = sum(array.nbytes for array in _arrays_held_by([self.stage, self.optimizer]))
        if held > most:
            self.ledger.find("memory", f"a rank keeps {held:,} bytes, where {most:,.0f} are enough. {fault}")

    # Checkpoints.

    def save(self, folder: Path) -> None:
        checkpoint = self.package.checkpoint
        checkpoint.make_folder(folder)
        checkpoint.save(self.grid, self.optimizer, folder)
        MPI.COMM_WORLD.Barrier()
        tensors = json.loads((folder / checkpoint.INDEX).read_bytes())["tensors"]
        if len(tensors) != self.ledger.sizes.tensors:
            raise WrongForm(f"the index has {len(tensors)} tensors, and the state {self.ledger.sizes.tensors}")
        for name, tensor in tensors.items():
            boxes = [Box(tuple(entry["offset"]), tuple(entry["shape"])) for entry in tensor["blocks"]]
            if fault := tiling_fault(tuple(tensor["shape"]), boxes):
                raise WrongForm(f"the pieces of {name} must have each element once: {fault}")

    def load(self, folder: Path) -> None:
        self.ledger.sizes.index_bytes = (folder / self.package.checkpoint.INDEX).stat().st_size
        self.ledger.uses.clear()
        self.package.reshard.load(self.grid, self.optimizer, folder)
        reads, files = MPI.COMM_WORLD.allreduce(self.ledger.uses["read_file"]), len(list(folder.iterdir())) - 1
        if self.exercise.name == "resharding" and reads != files:
            self.ledger.find("messages", f"the ranks call read_file {reads} times, for {files} files; read each once")


class WrongForm(Exception):
    """A result that the rest of the program cannot go on from."""


def _observe(layer: Any, method: str, see: Callable[[Any, Any], None]) -> None:
    """`see` gets the first argument of each call, and its result."""
    original = getattr(layer, method)

    def observed(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        see(args[0] if args else None, result)
        return result

    setattr(layer, method, observed)


def _arrays_held_by(roots: list[Any]) -> Iterator[Array]:
    """Each array that owns its memory, once. The queues of saved activations are left out."""
    seen, waiting = set(), list(roots)
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, deque | ModuleType | FunctionType | type | MPI.Comm):
            continue
        seen.add(id(value))
        if not isinstance(value, np.ndarray):
            waiting += gc.get_referents(value)
        elif isinstance(value.base, np.ndarray):
            waiting.append(value.base)
        else:
            yield value
