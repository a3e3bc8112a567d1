"""Under DeepSpeed the engine clips and updates inside backward, and holds the gradients and moments in flat shards."""

from typing import Any

import numpy as np
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad, safe_get_full_optimizer_state
from transformers import Trainer, TrainerCallback

from mpar.golden import Dump


class Recorder(TrainerCallback):
    def __init__(self, trainer: Trainer, dump: Dump) -> None:
        self.trainer = trainer
        self.dump = dump

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        engine = self.trainer.model_wrapped
        step = engine.step

        def record_and_step() -> None:
            for name, parameter in engine.module.named_parameters():
                self.dump.add(f"grad/{name}", safe_get_full_grad(parameter))
            step()

        engine.step = record_and_step

    def on_log(self, _: Any, state: Any, __: Any, logs: dict[str, float], **___: Any) -> None:
        if "loss" not in logs:  # the summary after the last step
            return
        self.dump.add("loss", np.float32(logs["loss"]))
        self.dump.add("grad_norm", np.float32(logs["grad_norm"]))
        self.record_state()
        self.dump.save(state.global_step)

    def record_state(self) -> None:
        optimizer = self.trainer.model_wrapped.optimizer
        if hasattr(optimizer, "_hp_optimizer_states_linked"):
            # ZeRO-1 and 2 link weights to moments after the first group's update, when the second group has none yet.
            optimizer._hp_optimizer_states_linked = False
            optimizer._lazy_init_hp_params_optimizer_state()
        for name, parameter in self.trainer.model.named_parameters():
            self.dump.add(f"param/{name}", safe_get_full_fp32_param(parameter))
            for moment in ("exp_avg", "exp_avg_sq"):
                self.dump.add(f"{moment}/{name}", safe_get_full_optimizer_state(parameter, moment))
