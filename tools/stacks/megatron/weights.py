"""This rank's weights, each with the adapter's rule: how to load it from a pack, and how to record it in a dump."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer import ChainedOptimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from mpar.golden import Dump

sys.path.append(str(Path(__file__).parents[2]))  # tools/, which is not installed
from adapter import Rule, megatron_rules

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass
class Weight:
    parameter: torch.nn.Parameter
    rule: Rule
    tp_group: torch.distributed.ProcessGroup

    @property
    def master(self) -> torch.Tensor:
        """The float32 copy that the optimizer makes of a 16-bit weight, or else the weight itself."""
        return getattr(self.parameter, "main_param", self.parameter)

    def load(self, init: dict[str, np.ndarray]) -> None:
        shards = self.rule.to_stack(init, self.tp_group.size())
        self.parameter.data.copy_(torch.tensor(shards[self.tp_group.rank()]))

    def record(self, dump: Dump, kind: str, shard: torch.Tensor, partial: bool = False) -> None:
        """`shard` is laid out like the parameter."""
        tp, split = self.tp_group.size(), self.rule.split
        cut = (split.axis, self.tp_group.rank(), tp) if split else ()
        for name, part in self.rule.parts(shard.detach().float().numpy(), tp).items():
            dump.add(f"{kind}/{name}", part, split=cut, partial=partial)

    def record_range(self, dump: Dump, kind: str, values: torch.Tensor, owned: slice) -> None:
        """The distributed optimizer gives each replica a range of the flat parameter, without regard to its rows.

        With zeros around them, the ranges add up to the whole. A second copy would be added too, so it is left out.
        """
        is_tied_copy = getattr(self.parameter, "shared", False)
        is_tp_copy = self.rule.split is None and self.tp_group.rank() > 0
        if is_tied_copy or is_tp_copy:
            return
        term = torch.zeros(self.parameter.shape)
        term.view(-1)[owned] = values
        self.record(dump, kind, term, partial=True)


def weights_of(chunk: GPTModel, model: dict[str, Any]) -> list[Weight]:
    layers = [layer.layer_number - 1 for layer in chunk.decoder.layers]  # Megatron counts them from 1
    experts = getattr(chunk.decoder.layers[0].mlp, "local_expert_indices", None)
    rules = megatron_rules(model, local_spec=True, layers=layers, experts=experts, pad_to=1)
    weights = []
    for name, parameter in chunk.named_parameters():
        if ".experts." in name:
            tp_group = parallel_state.get_expert_tensor_parallel_group()
        else:
            tp_group = parallel_state.get_tensor_model_parallel_group()
        weights.append(Weight(parameter, rules[name], tp_group))
    return weights


def owned_ranges(optimizer: ChainedOptimizer) -> dict[torch.nn.Parameter, slice]:
    """What this rank owns of each flat parameter. It is empty unless the optimizer is distributed."""
    ranges = {}
    for member in optimizer.chained_optimizers:
        if isinstance(member, DistributedOptimizer):
            for parameter in member.model_param_gbuf_map:
                owned = member._get_model_param_range_map(parameter)["param"]
                ranges[parameter] = slice(owned.start, owned.end)
    return ranges


def record_gradients(dump: Dump, weights: list[Weight], optimizer: ChainedOptimizer) -> None:
    """Call this before the optimizer's step, which clips them in place."""
    ranges = owned_ranges(optimizer)
    for weight in weights:
        gradient = weight.parameter.main_grad
        if not optimizer.config.use_distributed_optimizer:
            weight.record(dump, "grad", gradient)
        elif owned := ranges.get(weight.parameter):  # the reduce-scatter has summed only this range
            weight.record_range(dump, "grad", gradient.view(-1)[owned], owned)


def record_state(dump: Dump, weights: list[Weight], optimizer: ChainedOptimizer) -> None:
    ranges = owned_ranges(optimizer)
    for weight in weights:
        parameter = weight.parameter
        if optimizer.config.use_distributed_optimizer:
            weight.record(dump, "param", parameter)  # as the all-gather has left it on every replica
            for member in optimizer.chained_optimizers:
                if parameter in member.model_param_gbuf_map:
                    state = member._get_main_param_and_optimizer_states(parameter)
                    for kind in MOMENTS:
                        weight.record_range(dump, kind, state[kind], ranges[parameter])
        else:
            weight.record(dump, "param", weight.master)
            for member in optimizer.chained_optimizers:
                if state := member.optimizer.state.get(weight.master):
                    for kind in MOMENTS:
                        weight.record(dump, kind, state[kind])
