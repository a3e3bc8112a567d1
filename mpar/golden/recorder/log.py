"""What one rank has seen of a script's steps. A step is the forward passes up to an optimizer's update.

The script is ended as soon as its last step is whole, which is at the same line on every rank, so that no stage of a
pipeline is left waiting for another. Under DDP's `join`, the recording ends with that context, and only the steps that
every rank has taken are judged. If a rank runs out of batches with no `join`, the others wait a minute for it and then
leave.
"""

import inspect
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from mpar.golden.recorder.operators import is_freed
from mpar.golden.recorder.tape import Tape
from mpar.golden.recorder.weights import Weights, weights_of
from mpar.golden.recorder.writer import Writer, end, place, wait_for_the_others
from mpar.golden.recording.store import Json

Function = Callable[..., Any]  # of PyTorch's, for which one of the recorder's stands in


@dataclass(eq=False)
class Pass:
    """One call of an outermost module. recording/store.py describes the fields of this and of `Step`."""

    inputs: Json
    numbers: Json
    module: int
    role: str
    losses: list[Json] = field(default_factory=list)
    used_outputs: list[str] = field(default_factory=list)
    dtype: str = "float32"
    is_random: bool = False
    has_loss: bool = False
    has_backward: bool = False
    backward: int = 0
    is_cleared: bool = False


@dataclass
class Step:
    """The passes up to an update, with the tensors that were kept."""

    tensors: dict[str, list[Json]] = field(default_factory=dict)
    passes: list[Pass] = field(default_factory=list)
    backwards: int = 0
    loss: float = 0.0
    loss_scale: float = 1.0
    frozen: list[str] = field(default_factory=list)
    has_rewritten: bool = False
    has_idle_clip: bool = False
    clips: list[Json] = field(default_factory=list)
    optimizers: list[Json] = field(default_factory=list)
    tape: Json | None = None

    @property
    def trained_passes(self) -> list[Pass]:
        """The others are an evaluation's, or are lost."""
        return [each for each in self.passes if each.has_backward]

    def described(self) -> Json:
        trained = self.trained_passes
        earlier = self.passes[: self.passes.index(trained[-1])] if trained else []
        lost = sum(each.role == "training" and each.has_loss and not each.has_backward for each in earlier)
        return asdict(self) | {"passes": list(map(asdict, trained)), "lost_passes": lost}


class Log:
    """All that the recorder's hooks share."""

    def __init__(self, folder: Path, most_steps: int, script: Sequence[str]) -> None:
        self.most_steps, self.script = most_steps, script
        self.writer, self.weights, self.tape = Writer(folder), Weights(), Tape()
        self.optimizers = weakref.WeakKeyDictionary[Any, int]()  # each with its number
        self.earlier: list[Json] = []  # the steps before this one
        self.skipped = 0  # by the loss scaler
        self.depth = 0  # of modules within modules, and of backward
        self.is_learning = False  # in a backward, and not in torch.autograd.grad, which leaves the weights no gradient
        self.updating: list[Json | None] = []  # for each optimizer whose step is running, one within another
        self.has_ddp = False
        self.join: Any = None  # the context of DDP's that the script is in, if any
        self.begin_step()

    def begin_step(self) -> None:
        self.step = Step()
        self.forward: Pass | None = None  # the latest pass
        self.with_gradients: set[torch.Tensor] = set()  # after the latest backward
        self.clearings = 0
        self.has_gradients = False  # kept, since the last backward
        self.unscaled: set[torch.Tensor] = set()
        self.updated: set[torch.Tensor] = set()

    @property
    def is_last_step(self) -> bool:
        return len(self.earlier) + 1 == self.most_steps

    def go_on(self) -> None:
        """At a pass or a backward, either of which may be the next step's first."""
        if self.step.optimizers:
            if self.is_last_step:
                self.finish()
            self.earlier.append(self.step.described())
            self.begin_step()
        step, names = self.step, self.weights.names
        if not self.earlier and not step.tensors:
            self.writer.check_disk(names, self.most_steps)
        is_first = not step.backwards  # any pass so far may have been an evaluation's
        has_rewritten, self.tape.has_rewritten = self.tape.has_rewritten, False
        step.has_rewritten |= has_rewritten and not is_first
        kept = () if is_first and has_rewritten else step.tensors
        self.keep("before", [weight for weight in names if f"before/{names[weight]}" not in kept])
        if is_first:
            step.frozen = [name for weight, name in names.items() if not weight.requires_grad]

    def follow(self) -> None:
        self.tape.graph.follow({*self.weights.names, *weights_of(*self.optimizers)})
        self.tape.is_on = True

    def keep(self, kind: str, weights: Iterable[torch.Tensor], value_of: Function = lambda weight: weight) -> None:
        with self.tape.paused():
            for weight in weights:
                key = f"{kind}/{self.weights.name(weight)}"
                self.step.tensors.pop(key, None)
                if (value := value_of(weight)) is not None and not is_freed(value):
                    self.step.tensors[key] = [self.writer.put(value, with_norm=kind == "grad")]

    def put(self, tensor: torch.Tensor) -> Json:
        with self.tape.paused():
            return self.writer.put(tensor)

    def write(self) -> None:
        peers = {kind: sorted(ranks) for kind, ranks in self.tape.peers.items()}
        record = {"script": self.script, **self.weights.described(), "peers": peers, "has_ddp": self.has_ddp}
        self.writer.write(record | {"skipped": self.skipped, "steps": [*self.earlier, self.step.described()]})

    def finish(self) -> None:
        if self.join:  # ranks that have run out of batches wait at its end, from where all come back here
            self.join.__exit__(None, None, None)
        wait_for_the_others()
        steps = len(self.earlier) + bool(self.step.optimizers)
        end(f"recorded {steps} step(s) in {self.writer.folder}, and stopped the script" * (place()[0] == 0), status=0)


def arguments_of(function: Function, args: Sequence[Any], kwargs: Json) -> Json:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments
