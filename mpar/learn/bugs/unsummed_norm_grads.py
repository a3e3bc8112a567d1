"""Under sequence parallelism, the norms' gradients are not summed over tp.

Each rank has seen only its share of the tokens, so its gradient is partial and the replicas drift apart.
Without sequence parallelism every rank sees every token, which hides this.
"""

from dataclasses import replace
from unittest.mock import patch

from mpar.layout.params import ParamSpec
from mpar.learn.hunt import hunt
from mpar.nn import Context, Parameter

RANKS = 2
correct = Context.declare


def declare(self: Context, spec: ParamSpec) -> Parameter:
    is_norms = ".ln_" in spec.name or "norm." in spec.name
    return correct(self, replace(spec, partial=()) if is_norms else spec)


if __name__ == "__main__":
    hunt(patch.object(Context, "declare", declare), tp=2, sequence_parallel=True)
