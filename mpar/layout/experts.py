"""Which replicas hold which experts. Expert parallelism adds no ranks: its degree is taken out of the data replicas.

It is taken from dp as far as that goes, and the rest from sharding. With dp 2, shard 4 and ep 4, the experts lie so:

             sharding 0  1  2  3
    dp 0              a  c  a  c        Tokens travel within a block of a, b, c and d.
    dp 1              b  d  b  d        The two holders of an expert sum its gradients and shard its state.
"""

import math
from typing import NamedTuple

from mpar.layout.params import PerAxis


class ExpertSpread(NamedTuple):
    """How many neighbouring ranks along each axis hold different experts."""

    dp: int = 1
    sharding: int = 1

    @staticmethod
    def of(ep: int, dp: int) -> "ExpertSpread":
        from_dp = math.gcd(ep, dp)
        return ExpertSpread(from_dp, ep // from_dp)

    @property
    def degree(self) -> int:
        return self.dp * self.sharding

    def rank(self, at: PerAxis) -> int:
        """Which share of the experts the rank `at` holds."""
        return at["sharding"] % self.sharding * self.dp + at["dp"] % self.dp

    def block(self, at: PerAxis) -> list[PerAxis]:
        """The ranks that hold all the experts between them and trade tokens with `at`, in the order of their shares."""
        first_dp = at["dp"] - at["dp"] % self.dp
        first_sharding = at["sharding"] - at["sharding"] % self.sharding
        return [
            {**at, "sharding": sharding, "dp": dp}
            for sharding in range(first_sharding, first_sharding + self.sharding)
            for dp in range(first_dp, first_dp + self.dp)
        ]

    def holders(self, degrees: PerAxis, at: PerAxis) -> dict[str, range]:
        """Along each axis, the coordinates of the ranks that have the same experts as `at`."""
        return {axis: range(at[axis] % step, degrees[axis], step) for axis, step in self._asdict().items()}
