"""An engine's gradients, float32 weights and moments, reached through DeepSpeed's own accessors where it has them."""

from typing import Any

from deepspeed import DeepSpeedEngine, zero
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.utils import (
    groups,
    safe_get_full_fp32_param,
    safe_get_full_grad,
    safe_get_full_optimizer_state,
)
from safetensors.torch import load_file
from torch import Tensor, nn

from mpar.golden import Dump, Reference
from mpar.golden.dump import MOMENTS, Cut


class State:
    def __init__(self, engine: DeepSpeedEngine, llama: nn.Module, pack: Reference) -> None:
        self.engine = engine
        self.initial = load_file(pack.init / "model.safetensors")  # for the whole shapes
        on_this_stage = set(engine.module.parameters())
        self.weights = {name: weight for name, weight in llama.named_parameters() if weight in on_this_stage}

    def record_gradients_at_each_step(self, dump: Dump) -> None:
        """No public hook lies between the reduction and the clip, and a pipeline does both inside train_batch."""
        take_model_step = self.engine._take_model_step

        def record_and_step(*arguments: Any) -> None:
            for name, weight in self.weights.items():
                if weight.requires_grad:
                    gradient = safe_get_full_grad(weight)
                    dump.add(f"grad/{name}", gradient, split=self.cuts(name, gradient))
            take_model_step(*arguments)

        self.engine._take_model_step = record_and_step

    def record_update(self, dump: Dump) -> None:
        norm = self.engine.get_global_grad_norm()
        if norm is not None:  # float32 without ZeRO keeps none
            dump.add("grad_norm", float(norm))
        if hasattr(self.engine.optimizer, "_relink_hp_params_optimizer_state"):
            # ZeRO-1 and ZeRO-2 link their accessors to the moments too early, when only the first group has any.
            self.engine.optimizer._relink_hp_params_optimizer_state()
        for name, weight in self.weights.items():
            tensors = {kind: self.moment(weight, kind) for kind in MOMENTS if weight.requires_grad}
            tensors["param"] = self.master(weight)
            for kind, tensor in tensors.items():
                dump.add(f"{kind}/{name}", tensor, split=self.cuts(name, tensor))

    def cuts(self, name: str, tensor: Tensor) -> list[Cut]:
        """The accessors undo ZeRO's split but not AutoTP's, which shows as an axis that is too short."""
        cuts = []
        for axis, whole in enumerate(self.initial[name].shape):
            if tensor.shape[axis] != whole:
                cuts.append(
                    (axis, groups.get_tensor_model_parallel_rank(), groups.get_tensor_model_parallel_world_size())
                )
        return cuts

    def master(self, weight: nn.Parameter) -> Tensor:
        if not weight.requires_grad:  # it has no master
            with zero.GatheredParameters(weight):
                return weight.clone()
        master = safe_get_full_fp32_param(weight)
        return self.unsplit_master(weight) if master is None else master

    def moment(self, weight: nn.Parameter, kind: str) -> Tensor:
        moment = safe_get_full_optimizer_state(weight, kind)
        return self.engine.optimizer.state[self.unsplit_master(weight)][kind] if moment is None else moment

    def unsplit_master(self, weight: nn.Parameter) -> Tensor:
        """The weight that AdamW updates in an optimizer that splits nothing. The accessors return None for those."""
        optimizer = self.engine.optimizer
        if not isinstance(optimizer, FP16_UnfusedOptimizer):  # which serves bfloat16 too
            return weight
        masters = {}
        for group, master_group in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True):
            masters.update(zip(group, master_group, strict=True))
        return masters[weight]
