"""Lion (Chen et al., 2023), as a rule of your own. It keeps one array of state, where AdamW keeps two.

mpirun -n 4 python -m mpar.train --optim examples/lion.py --lr 3e-4 --max_steps 10
python -m mpar.golden layouts --optim examples/lion.py
"""

from typing import Any

from mpar import optim

BETA1, BETA2 = 0.9, 0.99


class Lion(optim.ElementRule):
    state = ("momentum",)

    def update(self, weights: Any, grad: Any, state: dict[str, Any], step: optim.Step) -> Any:
        direction = step.ops.xp.sign(BETA1 * state["momentum"] + (1 - BETA1) * grad)
        state["momentum"] = BETA2 * state["momentum"] + (1 - BETA2) * grad
        return (1 - step.rate * step.decay) * weights - step.rate * direction


rule = Lion()
