"""Record each step of a Trainer in a dump, without changing what it computes."""

from typing import Any

import numpy as np
from transformers import Trainer, TrainerCallback

from mpar.golden import Dump


class Recorder(TrainerCallback):
    """For a Trainer that holds its own gradients and moments, whole or as DTensors."""

    def __init__(self, trainer: Trainer, dump: Dump) -> None:
        self.trainer = trainer
        self.dump = dump

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """The callback `on_pre_optimizer_step` comes after the clip, so raw gradients need a private method."""
        clip = self.trainer._clip_grad_norm

        def record_and_clip(model: Any) -> Any:
            self.dump.add_gradients(self.trainer.model)
            return clip(model)

        self.trainer._clip_grad_norm = record_and_clip

    def record_state(self) -> None:
        self.dump.add_state(self.trainer.model, self.trainer.optimizer)

    def on_log(self, _: Any, state: Any, __: Any, logs: dict[str, float], **___: Any) -> None:
        if "loss" not in logs:  # the summary after the last step
            return
        self.dump.add("loss", np.float32(logs["loss"]))
        self.dump.add("grad_norm", np.float32(logs["grad_norm"]))
        self.record_state()
        self.dump.save(state.global_step)
