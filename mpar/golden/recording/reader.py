"""A recording's steps in the judge's form, with every rank's pieces joined."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np

from mpar.arrays import SIGNIFICANT_BITS, Array, dtype_named
from mpar.errors import UsageError
from mpar.files.text import read_versioned
from mpar.golden import rules
from mpar.golden.form import Clip, Step
from mpar.golden.keys import kind_of
from mpar.golden.memory import CACHE_BYTES, Cache
from mpar.golden.pieces import Piece, Pieces
from mpar.golden.recording.ranks import islands, joined, name_the_weights, rename, samples_of, start_alike, teams
from mpar.golden.recording.store import FORMAT, FORMAT_VERSION, Json, Store
from mpar.golden.recording.terms import Terms
from mpar.golden.rules import Setting
from mpar.layout.blocks import Shape, TensorInfo
from mpar.layout.params import ParamSpec, Part
from mpar.optim.muon import COEFFICIENTS, ITERATIONS
from mpar.optim.zero import CLIP_EPSILON

SMALLEST_LOSS_SCALE = 128
STATES: dict[object, tuple[str, ...]] = {rules.adam: ("exp_avg", "exp_avg_sq")}
STATES |= dict.fromkeys((rules.sgd, rules.muon), ("momentum_buffer",))


def _setting(optimizer: Json, group: Json, name: str, shape: Shape) -> Setting:
    """By PyTorch's own formulas. A script's own optimizer that has Adam's settings is held to Adam's."""
    classes, rate, decay = optimizer["classes"], group.get("lr", 0.0), group.get("weight_decay", 0.0)
    no_rule = partial(rules.no_rule, f"mpar has no formula for {classes[0]}")
    setting = Setting(no_rule, rate, decay, int(optimizer["counts"][name]) + 1, group=group)
    is_like_adam = not classes[0].startswith("torch.optim.") and group.get("betas") and group.get("eps")
    if "torch.optim.adam.Adam" in classes or (is_like_adam and group.get("kind") != "muon"):
        is_adam_itself = "torch.optim.adam.Adam" in classes and "torch.optim.adamw.AdamW" not in classes
        is_coupled = is_adam_itself and not group.get("decoupled_weight_decay")
        beta1, beta2, *_ = group["betas"]
        return replace(setting, rule=rules.adam, beta1=beta1, beta2=beta2, epsilon=group["eps"], is_coupled=is_coupled)
    if "torch.optim.sgd.SGD" in classes:
        return replace(setting, rule=rules.sgd, beta1=group["momentum"], is_coupled=True)
    iteration = (tuple(group.get("ns_coefficients", ())), group.get("ns_steps"))
    if {"torch.optim.Muon", "torch.optim._muon.Muon"} & set(classes) and iteration == (COEFFICIENTS, ITERATIONS):
        part = Part.whole(name, shape)
        parts = [(ParamSpec((part,)), part)]
        return replace(setting, rule=rules.muon, beta1=group["momentum"], is_muon=True, parts=parts)
    return setting


class RecordedStep(Step):
    """`by_rank` has each rank's own record of it."""

    def __init__(self, recording: "Recording", number: int, by_rank: list[Json], pieces: Pieces) -> None:
        self.recording, self.by_rank, self.pieces = recording, by_rank, pieces
        shapes = recording.shapes
        self.passes = [each for record in by_rank for each in record["passes"]]
        self.tapes = [dict(record["tape"]) for record in by_rank]
        self.frozen = {name for record in by_rank for name in record["frozen"]}
        self.derived: dict[str, Array] = {}  # tensors that are worked out from what was recorded
        self.classes: dict[str, str] = {}  # of each weight's optimizer
        earlier = recording.steps[number - 1].owners if number > 1 else {}
        self.owners: dict[str, int | None] = dict(earlier)  # the number of the latest optimizer to update each weight
        settings = {}
        for optimizer in (optimizer for record in by_rank for optimizer in record["optimizers"]):
            self.owners |= dict.fromkeys(optimizer["counts"], optimizer.get("number"))
            for group in optimizer["groups"]:
                for name in group["names"]:
                    self.classes[name] = optimizer["classes"][0]
                    settings[name] = _setting(optimizer, group, name, shapes[name])
        # Last first, as backward meets them.
        self.trained = [name for name in reversed(shapes) if name in settings and name not in self.frozen]
        # A gradient that was not there is zeros, and an optimizer passes over its weight.
        zeros = {f"grad/{n}": TensorInfo(shapes[n], np.dtype("float32")) for n in self.trained}
        self.tensors = zeros | pieces.tensors
        settings = {name: setting for name, setting in settings.items() if self.has(f"used/{name}")}
        super().__init__(number, settings, self._clip(), tensors=self.tensors, read=self._read)
        self.handed_over = {name for name in earlier if self.owners[name] != earlier[name]}

        # An optimizer of its own may sum the gradients. Then they differ between the ranks, and the weights do not.
        is_own = not all(map(self.is_pytorchs, settings))
        self.is_reduced_late = is_own and not self.clip.calls and any(self.unlike("used"))
        self.is_reduced_late &= not any(self.unlike("param"))
        self._means = pieces.reduced(is_mean=True)

    @property
    def sent(self) -> str | None:
        """The 16-bit type in which its gradients were sent, if they were not computed in that."""
        sent = self.tapes[-1].get("sent")
        return None if sent in ("float32", self.recording.dtype) else sent

    @cached_property
    def carried(self) -> list[str]:
        """The weights that begin it with a gradient."""
        return [name for name in self.trained if self.has(key := f"carried/{name}") and self.read(key).any()]

    @cached_property
    def terms(self) -> Terms:
        """Of the last rank, which has the losses even in a pipeline."""
        return Terms(self.tapes[-1], self.recording.store)

    def _clip(self) -> Clip:
        """The ranks' calls for one optimizer must share a norm, as a pipeline's stages must.

        One rank's calls for the parts of a model need not. Those for each tensor must, unless that is waived.
        """
        calls, groups, self.has_split_clip = [], [], False
        for record, island in zip(self.by_rank, self.recording.island_of, strict=True):
            last = (call for call in record["clips"] if call["passes"] == len(record["passes"]))
            own = [call for call in last if call["limit"] < np.inf]
            may_split = "split_clip" in self.recording.allowed or any(len(call["names"]) > 1 for call in own)
            calls += own
            for number, optimizer in enumerate(record["optimizers"]):
                norms = []  # that its calls went by
                for call in own:
                    names = {name for name in call["names"] if f"clipped/{name}" in record["tensors"]}
                    if names & optimizer["counts"].keys():
                        norms.append(call["norm"])
                        groups.append({*names, (island, number, norms.index(call["norm"]) * may_split)})
                self.has_split_clip |= len(set(norms)) > 1 and len(joined(call["names"] for call in own)) > 1
        limits = {(call["limit"], call["norm_type"], call["scale"]) for call in calls}
        self.has_several_limits = len(limits) > 1
        limit, norm_type, scale = min(limits, key=str, default=(0.0, 2, 1.0))
        if limit >= SMALLEST_LOSS_SCALE and scale > 1:  # it has scaled the limit too
            limit /= scale
        order = list(dict.fromkeys(name for call in calls for name in call["names"]))
        sharing = [[name for name in order if name in group] for group in joined(groups)]
        return Clip(limit, CLIP_EPSILON, norm_type, sharing, [call["names"] for call in calls])

    def _read(self, key: str) -> Array:
        if key in self.derived:
            return self.derived[key]
        if key not in self.pieces.tensors:
            return np.zeros(self.tensors[key].shape)
        pieces = self._means if self.is_reduced_late and kind_of(key) in ("grad", "used") else self.pieces
        return self.recording.cache.get((self.number, key), partial(pieces.read, key))

    def keys_to_judge(self) -> list[str]:
        updates = (
            f"{kind}/{name}" for name, each in self.settings.items() for kind in (*STATES.get(each.rule, ()), "param")
        )
        clipped = (f"clipped/{name}" for names in self.clip.groups for name in names)
        return [*(f"grad/{name}" for name in self.trained), *clipped, *filter(self.has, updates)]

    def norm_ratio(self, name: str) -> float:
        """Of the norm that a weight is clipped by: the true one, to that which PyTorch adds up from the gradients.

        On a CPU a long sum in float32 swallows its small squares, so the two can be 0.1% apart.
        """
        names = next(group for group in self.clip.groups if name in group)
        shards = {
            (n, str(entry["cuts"])): entry.get("norm", np.inf) for n in names for entry in self.entries(f"grad/{n}")
        }
        return math.sqrt(sum(map(self.squares.__getitem__, names))) / (math.hypot(*shards.values()) or np.inf)

    def entries(self, key: str) -> list[Json]:
        return [entry for record in self.by_rank for entry in record["tensors"].get(key, ())]

    def is_pytorchs(self, name: str) -> bool:
        return self.classes[name].startswith("torch.optim.")

    def files(self, key: str) -> set[str]:
        """These are the same only for the same values."""
        return {entry["file"] for entry in self.entries(key)}

    def changed(self, first: str, then: str) -> list[str]:
        """The updated weights whose tensors of these two kinds are not the same."""
        kept = [name for name in self.classes if self.has(f"{first}/{name}")]
        return [name for name in kept if self.files(f"{first}/{name}") != self.files(f"{then}/{name}")]

    def unlike(self, kind: str) -> Iterator[str]:
        """The keys of that kind whose copies on the ranks, or whose shards' copies, are not the same bits."""
        for key, pieces in self.pieces.pieces.items():
            copies = {(str(piece.cuts), piece.read) for piece in pieces}
            if kind_of(key) == kind and len(copies) > len(dict(copies)):
                if key not in self.pieces.gaps:
                    self.pieces.read(key)
                yield key

    @property
    def replicas(self) -> list[int]:
        """Of ranks with the very same inputs, as under tensor parallelism, only the first."""
        samples = list(map(samples_of, self.by_rank))
        return [rank for rank, own in enumerate(samples) if samples.index(own) == rank]


class Recording:
    """A folder that `golden record` wrote. `allowed` names the habits that are meant. A pair's ranks `must_agree`."""

    def __init__(self, folder: Path, allowed: Collection[str] = (), must_agree: bool = False) -> None:
        self.folder, self.allowed, self.must_agree = folder, allowed, must_agree
        self.store, self.cache = Store(folder), Cache(CACHE_BYTES)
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
        self.partners = teams(documents, "activations", "stages")  # the ranks that compute one forward pass together
        self.islands = self._islands(documents)
        self.island_of = [[rank in each for each in self.islands].index(True) for rank in range(self.ranks)]
        self.names, self.unsure_shards = name_the_weights(documents, self.store, self.island_of)
        for document, names in zip(documents, self.names, strict=True):
            rename(document, names)
        self.weights: dict[str, Json] = {name: about for each in documents for name, about in each["weights"].items()}
        self.shapes = {name: tuple(about["shape"]) for name, about in self.weights.items()}
        self.has_one_model = all(
            len(each["roots"]) == 1 and each["weights"].keys() == self.weights.keys() for each in documents
        )

        # Passes whose gradients are cleared are a warm-up or a skipped batch. In every step, they are a fault, unless
        # they have served to move the weights for the passes after them.
        records = [record for each in documents for record in each["steps"]]
        cleared = [sum(bool(each.get("is_cleared")) for each in record["passes"]) for record in records]
        self.loses_passes = all(cleared) and not any(record.get("has_rewritten") for record in records)
        self.has_dropped_passes = any(cleared) and not self.loses_passes
        for record, dropped in zip(records, cleared, strict=True) if self.has_dropped_passes else ():
            record["passes"] = record["passes"][dropped:]
            record["clips"] = [c | {"passes": c["passes"] - dropped} for c in record["clips"] if c["passes"] > dropped]

        @cache
        def reader(file: str) -> Callable[[], Array]:
            return partial(self.store.get, {"file": file})

        self.steps: dict[int, RecordedStep] = {}
        for number, by_rank in enumerate(zip(*(each["steps"] for each in documents), strict=False), start=1):
            pieces = defaultdict(list)
            for rank, record in enumerate(by_rank):
                for key, entries in record["tensors"].items():
                    for entry in entries:
                        info = TensorInfo(tuple(entry["shape"]), dtype_named(entry["dtype"]))
                        pieces[key].append(Piece(rank, entry["cuts"], False, info, reader(entry["file"])))
            self.steps[number] = RecordedStep(self, number, list(by_rank), Pieces(self.folder, pieces))
        # Even in float64, most scripts have some float32 in them.
        dtypes = (each["dtype"] for step in self.steps.values() for each in step.passes)
        self.dtype = min(["float32", *dtypes], key=SIGNIFICANT_BITS.__getitem__)

    def _islands(self, documents: list[Json]) -> list[set[int]]:
        """The groups of ranks that may be meant to train apart for a while, as in local SGD. Most jobs are one.

        A script that has DDP is taken to mean it, unless its weights are seen to be averaged.
        """
        steps = range(min(len(each["steps"]) for each in documents))
        by_step = [islands(documents, self.store, step) for step in steps]
        apart = max(by_step, key=len)
        is_averaged = any(start_alike(documents, apart, step) for step in steps[by_step.index(apart) + 1 :])
        may_be_meant = is_averaged or not self.first.get("has_ddp") or "unreduced_gradient" in self.allowed
        self.may_train_apart = len(apart) > 1 and start_alike(documents, apart, 0) and not self.must_agree
        if not (self.may_train_apart and may_be_meant):
            return [set(range(self.ranks))]
        for step, groups in zip(documents[0]["steps"], by_step, strict=False):
            if len(groups) < len(apart):
                step["tape"]["excuse"] = "its ranks reduce their gradients in some steps, and not in others"
        return apart

    def _document(self, rank: int) -> Json:
        path = self.folder / f"rank-{rank}.json"
        if not path.is_file():
            raise UsageError(f"{self.folder} lacks {path.name}; if the ranks had other disks, join their folders")
        document = read_versioned(path, FORMAT, FORMAT_VERSION)
        if document["format_version"] == 1:  # which cannot tell who sent what, so any rank may have sent weights
            document["peers"] = {"weights": range(document["ranks"])}
            for step in document["steps"]:
                step["tape"] = {"obstacle": "it was recorded by an earlier release; record it again"}
        return document
