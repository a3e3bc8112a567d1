"""From what a rank of Paddle's holds to a dump's names, orientation and splits."""

from typing import Any

from model import Source, is_transposed
from paddle import Tensor
from paddle.distributed import fleet

from mpar.golden import Dump

MOMENTS = {"exp_avg": "moment1", "exp_avg_sq": "moment2"}


class Recorder:
    def __init__(self, dump: Dump, source: Source, adamw: Any) -> None:
        self.dump, self.source, self.adamw = dump, source, adamw
        self.groups = fleet.get_hybrid_communicate_group()
        # Paddle's own names, such as linear_3.w_0, are the ones that its moments keep.
        self.names = {parameter.name: name for name, parameter in source.parameters.items()}

        # Fleet reduces, clips and updates in one call. Only the clip sees the gradients in between.
        self.clip = adamw._grad_clip
        adamw._grad_clip = self.add_gradients_and_clip

    def add_gradients_and_clip(self, pairs: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        for parameter, gradient in pairs:
            self.add("grad", self.names[parameter.name], gradient)
        return self.clip(pairs)

    def add_state(self) -> None:
        for name, parameter in self.source.parameters.items():
            self.add("param", name, parameter)
        for kind, accumulator in MOMENTS.items():
            for paddle_name, moment in self.adamw._accumulators[accumulator].items():
                self.add(kind, self.names[paddle_name], moment)

    def add(self, kind: str, name: str, tensor: Tensor) -> None:
        parameter = self.source.parameters[name]
        if is_transposed(name):
            tensor = tensor.T
        splits = []
        if parameter.is_distributed:
            tp_group = self.groups.get_model_parallel_group()
            axis = 1 - parameter.split_axis  # every split weight is a transposed one
            splits.append((axis, tp_group.rank, tp_group.nranks))
        self.dump.add(f"{kind}/{name}", tensor, splits)
