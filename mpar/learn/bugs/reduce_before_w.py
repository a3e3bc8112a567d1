"""A zero-bubble schedule reduces its gradients before the last W has run.

The schedule splits backward into I, for the input's gradient, and W, for the weights'. Code that reduces "after
the last backward" now does so after the last I, and what later Ws add stays on each replica. 1F1B hides this.
PyTorch 2.13.0 has a related fault: under DDP, such a schedule never reduces the chunks after the first.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from mpar.arrays import Array
from mpar.learn.hunt import DENSE, hunt
from mpar.nn import MicroBatch
from mpar.optim.zero import ZeroAdamW
from mpar.pipeline import runner

RANKS = 4
UNTIED = DENSE | {"tie_word_embeddings": False}  # summing a tied weight this early would hang, and so not be silent
correct = runner.input_gradient


def input_gradient(zero: Any, units: Any, saved: Any, dy: Array, batch: MicroBatch) -> Any:
    result = correct(zero, units, saved, dy, batch)
    rows_left = batch.global_rows - batch.rows.stop
    if rows_left < len(batch.rows) * zero.reducer.axes.dp.size:  # this replica's last micro-batch
        zero.reducer.finish()
    return result


@contextmanager
def early_reduction() -> Iterator[None]:
    """The reduction moves from the end of the step into the schedule."""
    with patch.object(ZeroAdamW, "reduce"), patch.object(runner, "input_gradient", input_gradient):
        yield


if __name__ == "__main__":
    hunt(early_reduction(), model=UNTIED, pp=2, schedule="zb-h1", gradient_accumulation_steps=4)
