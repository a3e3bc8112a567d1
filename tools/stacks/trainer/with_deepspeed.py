"""Under DeepSpeed the engine clips and updates inside backward, and holds the gradients and moments in flat shards."""

from typing import Any

from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad, safe_get_full_optimizer_state
from recording import Recorder


class EngineRecorder(Recorder):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        engine = self.trainer.model_wrapped
        step = engine.step

        def record_and_step() -> None:
            for name, parameter in engine.module.named_parameters():
                self.dump.add(f"grad/{name}", safe_get_full_grad(parameter))
            step()

        engine.step = record_and_step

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
