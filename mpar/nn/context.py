"""What a layer is handed: its arithmetic, its groups, and the means to declare parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mpar.arrays import Array
from mpar.comm.group import Group
from mpar.errors import UsageError
from mpar.layout.blocks import Shape
from mpar.layout.params import ParamSpec, Part
from mpar.layout.sequence import Runs, part_of, positions_in, sequence_runs
from mpar.nn.batch import MicroBatch
from mpar.nn.parameter import Parameter, check_tie, check_unclaimed, spec_of
from mpar.ops import Ops, random


@dataclass
class Context:
    """The arithmetic, the groups and the settings that a model's layers share."""

    ops: Ops = field(default_factory=Ops)
    tp: Group = field(default_factory=Group)
    ep: Group = field(default_factory=Group)  # the ranks that share out the experts
    sequence_parallel: bool = False
    dropout: float = 0.0
    seed: int = 0
    parameters: dict[str, Parameter] = field(default_factory=dict)
    balance: float = 0.0  # the weight of the experts' balance loss
    cp: Group = field(default_factory=Group)  # the ranks that share out each sequence
    cp_mode: str = "ring"  # or "ulysses"
    may_fuse: bool = True  # false while a family makes blocks whose layers are to be edited
    _parts: dict[str, list[Part]] = field(default_factory=dict, init=False, repr=False)  # by checkpoint tensor

    def __post_init__(self) -> None:
        if self.cp_mode not in ("ring", "ulysses"):
            raise UsageError(f"cp_mode is 'ring' or 'ulysses', not {self.cp_mode!r}")

    @property
    def degrees(self) -> dict[str, int]:
        """Of the mesh axes over which a layer may split its parameters."""
        return {"tp": self.tp.size}

    @property
    def at(self) -> dict[str, int]:
        """This rank's coordinates on those axes."""
        return {"tp": self.tp.rank}

    # Declaring parameters. nn/parameter.py has the rules.

    def parameter(
        self,
        name: str,
        shape: Shape,
        *,
        split: Mapping[str, int] | None = None,
        partial: Sequence[str] = (),
        mean: float = 0.0,
        std: float = 0.0,
    ) -> Parameter:
        """Declare a tensor of this whole shape, with initial values around `mean`.

        `split={"tp": 0}` gives each tp rank a share of axis 0. `partial=["tp"]` is for a tensor that every tp rank
        holds but uses on only some of the data, such as its own heads, so that the gradients must be summed.
        """
        spec = spec_of(name, shape, split or {}, partial, self.degrees)
        return self.declare(replace(spec, mean=mean, std=std))

    def replicated(self, name: str, shape: Shape, mean: float = 0.0, std: float = 0.0) -> Parameter:
        """A parameter applied to [batch, seq/sp, hidden], so that a rank may see only some of its tokens."""
        return self.parameter(name, shape, partial=["tp"] if self.sequence_parallel else [], mean=mean, std=std)

    def declare(self, spec: ParamSpec) -> Parameter:
        """Declaring a name again gives the same parameter, which is how weights are tied. The first sets its values."""
        if tied := self.parameters.get(spec.name):
            check_tie(tied.spec, spec)
            return tied
        for part in spec.parts:
            others = self._parts.setdefault(part.name, [])
            check_unclaimed(part, others)
            others.append(part)
        self.parameters[spec.name] = Parameter(spec, spec.local_shape(self.degrees, self.at), context=self)
        return self.parameters[spec.name]

    # Which of a micro-batch's tokens this rank has.

    def cut(self, batch: MicroBatch) -> MicroBatch:
        """This cp rank's part of a micro-batch. The targets are already shifted, so none is lost at a cut."""
        if self.cp.size == 1:
            return batch
        runs = sequence_runs(batch.length, self.cp.size, self.cp.rank, zigzag=self.cp_mode == "ring")
        own = positions_in(runs)
        part = replace(batch, inputs=batch.inputs[:, own], targets=batch.targets[:, own], whole=batch, cut_runs=runs)
        if batch.position_ids is not None:
            part.position_ids = batch.position_ids[:, own]
        return part

    def sp_share(self, batch: MicroBatch) -> range:
        """Which of the micro-batch's tokens this rank has in a [batch, seq/sp, hidden] array."""
        return self.tp.share(batch.length) if self.sequence_parallel else range(batch.length)

    def positions(self, batch: MicroBatch) -> "range | Array":
        """Where those tokens stand in their sequences: one range; or, in a ring's zigzag order, an array."""
        if batch.whole is None:
            return self.sp_share(batch)
        runs = self.runs(batch)
        return runs[0] if len(runs) == 1 else positions_in(runs)

    def runs(self, batch: MicroBatch) -> Runs:
        """The same as runs of consecutive positions."""
        return part_of(batch.runs, self.sp_share(batch))

    def noise(self, name: str, batch: MicroBatch, *axes: "range | Array") -> random.Noise | None:
        """Dropout for rows [batch, *axes], where `axes` gives their global indices. None when it is off."""
        if not (self.dropout and batch.training):
            return None
        seeds = np.array(random.key(self.seed, "dropout", name, batch.step))
        for axis in (batch.rows, *axes):
            indices = np.arange(axis.start, axis.stop) if isinstance(axis, range) else axis
            seeds = random.bits(seeds[..., None], indices)
        return random.Noise(self.ops.xp.asarray(seeds[..., None]), self.dropout)
