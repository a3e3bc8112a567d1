"""For another stack's script: read a pack's batches, and record that stack's tensors, each rank by itself.

It imports no framework. Tensors may be NumPy's, PyTorch's (DTensor too), JAX's or Paddle's.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

Cut = tuple[int, int, int]  # an axis, which part of it this is, and how many parts it has
SUITE = "suite.json"
MOMENTS = ("exp_avg", "exp_avg_sq")
# As set by torchrun, Open MPI, MPICH and Paddle's launcher.
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PADDLE_TRAINER_ID")
SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PADDLE_TRAINERS_NUM")


class PackStep(NamedTuple):
    """One step's batch and rate."""

    number: int
    learning_rate: float
    inputs: dict[str, Any]  # for the model: input_ids, and position_ids if documents are packed
    labels: Any  # already shifted, with -100 for no target


class Reference:
    """What another stack needs of a pack: `init` for from_pretrained, the `options`, and each step's batch."""

    def __init__(self, folder: str | Path) -> None:
        self.folder, self.init = Path(folder), Path(folder, "init")
        self.manifest = json.loads((self.folder / "manifest.json").read_bytes())
        self.name, self.options = self.folder.name, self.manifest["options"]

    def steps(self, convert: Any = np.asarray) -> Iterator[PackStep]:
        """`convert` makes the stack's own tensors, as torch.tensor does."""
        for number, entry in sorted(self.manifest["steps"].items(), key=lambda item: int(item[0])):
            with safe_open(self.folder / f"step-{number}.safetensors", "np") as file:
                keys = [key for key in ("input_ids", "position_ids", "labels") if key in self.manifest["keys"]]
                inputs = {key: convert(file.get_tensor(key)) for key in keys}
            labels = inputs.pop("labels")
            yield PackStep(int(number), entry["learning_rate"], inputs, labels)

    def rule_of(self, name: str) -> str | None:
        """What updates a weight: "AdamW", "Muon", or None if it is frozen."""
        groups = self.manifest.get("update", {}).get("groups", [])
        return next((group["rule"] for group in groups if name in group["tensors"]), "AdamW")

    def state_of(self, name: str, convert: Any = np.asarray) -> dict[str, Any]:
        """What a weight's rule starts from, under torch.optim's keys. It is empty unless the pack resumes a run."""
        if "start" not in self.manifest:
            return {}
        with safe_open(self.init / "optimizer.safetensors", "np") as file:
            keys = [key for key in file.keys() if key.partition("/")[2] == name]  # noqa: SIM118
            state = {key.partition("/")[0]: file.get_tensor(key) for key in keys}
        state["step"] = self.manifest["start"]["adam_updates"]
        return {kind: convert(np.asarray(values, np.float32)) for kind, values in state.items()}

    def masks(self, step: int, convert: Any = np.asarray) -> dict[str, Any]:
        """For the suite's case of dropout: the probabilities that each attention keeps, [batch, heads, query, key]."""
        masks = load_file(self.folder / f"step-{step}.masks.safetensors")
        return {module: convert(masks[module]) for module in sorted(masks)}

    def adamw_groups(self, parameters: Iterable[Any]) -> list[dict[str, Any]]:
        """For torch.optim.AdamW: matrices decay, and the rest only under `--decay_tensors all`."""
        options, parameters = self.options, list(parameters)
        if options.get("decay_tensors") == "linear":
            raise ValueError("this pack does not decay its embeddings, so make the groups by the weights' names")
        shared = {"betas": (options["adam_beta1"], options["adam_beta2"]), "eps": options["adam_epsilon"]}
        shared["lr"] = self.manifest["steps"]["1"]["learning_rate"]
        others_decay = options["weight_decay"] if options.get("decay_tensors") == "all" else 0.0
        return [
            {"params": [p for p in parameters if p.ndim >= 2], "weight_decay": options["weight_decay"], **shared},
            {"params": [p for p in parameters if p.ndim < 2], "weight_decay": others_decay, **shared},
        ]


class Dump:
    """One rank's tensors, for `mpar golden compare PACK FOLDER`. The rank and their count default to the launcher's."""

    def __init__(self, folder: str | Path, rank: int | None = None, ranks: int | None = None) -> None:
        self.folder = Path(folder)
        self.rank = from_launcher(RANK_VARIABLES, 0) if rank is None else rank
        self.ranks = ranks or from_launcher(SIZE_VARIABLES, 1)
        self._arrays: dict[str, Any] = {}
        self._pieces: list[dict[str, Any]] = []

    def add(self, key: str, tensor: Any, split: Cut | Sequence[Cut] = (), partial: bool = False) -> None:
        """Copy a tensor now. `split=(axis, part, parts)`, or a list of those, says which part of the whole this is.

        With `partial`, it is a term of a sum over all that add it. Otherwise copies of one part are expected to agree.
        """
        cuts = [split] if split and isinstance(split[0], int | np.integer) else list(split)
        for array, own_cuts in local_parts(tensor):
            self._arrays[str(len(self._pieces))] = array
            every_cut = [list(map(int, cut)) for cut in (*cuts, *own_cuts)]
            self._pieces.append({"key": key, "cuts": every_cut, "partial": partial})

    def add_all(self, kind: str, tensors: Mapping[str, Any]) -> None:
        """Such as `add_all("grad", gradients)`, by the weights' names. None is passed over."""
        for name, tensor in tensors.items():
            if tensor is not None:
                self.add(f"{kind}/{name}", tensor)

    def add_gradients(self, model: Any) -> None:
        """Of a PyTorch module, before clipping."""
        self.add_all("grad", {name: parameter.grad for name, parameter in model.named_parameters()})

    def add_state(self, model: Any, optimizer: Any, *others: Any) -> None:
        """The weights of a PyTorch module, and the state of its AdamW and any Muon, after the update."""
        parameters = dict(model.named_parameters())
        self.add_all("param", parameters)
        for each in (optimizer, *others):
            for what in (*MOMENTS, "momentum_buffer"):
                self.add_all(what, {name: each.state.get(p, {}).get(what) for name, p in parameters.items()})

    def save(self, step: int) -> None:
        """Write what has been added as that step of the pack, and start afresh."""
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / f"step-{step}.rank-{self.rank}-of-{self.ranks}.safetensors"
        save_file(self._arrays, path, {"pieces": json.dumps(self._pieces)})
        self._arrays, self._pieces = {}, []


def cases(folder: str | Path, dumps: str | Path) -> Iterator[tuple[Reference, Dump]]:
    """Each pack of a suite, with the dump of its name. A lone pack is a suite of one."""
    index = Path(folder, SUITE)
    for name in json.loads(index.read_bytes())["cases"] if index.exists() else [""]:
        yield Reference(Path(folder, name)), Dump(Path(dumps, name))


def from_launcher(names: Sequence[str], default: int) -> int:
    return next((int(os.environ[name]) for name in names if name in os.environ), default)


def local_parts(tensor: Any) -> Iterator[tuple[Any, list[Cut]]]:
    """What this process holds of a tensor that may know its own split."""
    if hasattr(tensor, "addressable_shards"):  # JAX
        for shard in tensor.addressable_shards:
            sizes = zip(shard.index, shard.data.shape, tensor.shape, strict=True)
            cuts = [(axis, (at.start or 0) // n, whole // n) for axis, (at, n, whole) in enumerate(sizes) if n != whole]
            yield as_numpy(shard.data), cuts
    elif hasattr(tensor, "full_tensor"):  # DTensor
        mesh, placements = tensor.device_mesh, tensor.placements
        if all(type(placement).__name__ in ("Shard", "Replicate") for placement in placements):
            places = zip(placements, mesh.get_coordinate(), mesh.shape, strict=True)
            yield as_numpy(tensor.to_local()), [(p.dim, part, parts) for p, part, parts in places if p.is_shard()]
        else:  # a partial sum or a strided shard, which only a collective can make whole
            yield as_numpy(tensor.full_tensor()), []
    else:
        yield as_numpy(tensor), []


def as_numpy(tensor: Any) -> Any:
    if hasattr(tensor, "detach"):  # PyTorch or Paddle
        tensor = tensor.detach().cpu()
        if "bfloat16" in str(tensor.dtype):  # which they cannot hand to NumPy
            from ml_dtypes import bfloat16

            return tensor.float().numpy().astype(bfloat16, order="C")
        return np.asarray(tensor.clone().numpy(), order="C")  # memory that NumPy has seen, FSDP can no longer free
    return np.array(tensor, order="C")
