"""From what a rank of Paddle's holds to a dump's names, orientation and splits."""

from typing import Any

import numpy as np
from model import EMBEDDING, Source, is_transposed
from paddle import Tensor
from paddle.distributed import fleet

from mpar.golden import Dump

MOMENTS = {"exp_avg": "moment1", "exp_avg_sq": "moment2"}


class Recorder:
    def __init__(self, dump: Dump, source: Source, adamw: Any, optimizer: Any) -> None:
        """`optimizer` is fleet's wrapper around `adamw`."""
        self.dump, self.source, self.adamw, self.optimizer = dump, source, adamw, optimizer
        self.groups = fleet.get_hybrid_communicate_group()
        # Paddle's own names, such as linear_3.w_0, are the ones that a slice and its moments keep.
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
            self.add_weight_shaped("param", name, parameter)
        for kind, accumulator in MOMENTS.items():
            for paddle_name, moment in self.adamw._accumulators[accumulator].items():
                self.add(kind, self.names[paddle_name], moment)

    def add(self, kind: str, name: str, tensor: Tensor) -> None:
        """Something that only the rank that updates a weight holds."""
        if not hasattr(self.optimizer, "param2bucket"):
            self.add_weight_shaped(kind, name, tensor)
            return
        # With split_param it is a flat slice. Set among zeros, the slices are the terms of a sum,
        # so of a tied table's two copies only one may be added.
        if name == EMBEDDING and self.groups.get_stage_id() > 0:
            return
        parameter = self.source.parameters[name]
        view = self.optimizer.param2bucket[parameter.name][0]._sharding_param_grad_view[parameter.name]
        padded = np.zeros(view._padded_size, np.float32)
        padded[view._param_begin - view._index : view._param_end - view._index] = tensor.numpy()
        self.add_weight_shaped(kind, name, padded[: parameter.size].reshape(parameter.shape), partial=True)

    def add_weight_shaped(self, kind: str, name: str, tensor: Tensor | np.ndarray, partial: bool = False) -> None:
        parameter = self.source.parameters[name]
        if is_transposed(name):
            tensor = tensor.T
        splits = []
        if parameter.is_distributed:
            tp_group = self.groups.get_model_parallel_group()
            axis = 1 - parameter.split_axis  # every split weight is a transposed one
            splits.append((axis, tp_group.rank, tp_group.nranks))
        self.dump.add(f"{kind}/{name}", tensor, splits, partial)
