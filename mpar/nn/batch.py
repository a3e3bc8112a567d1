"""What layers are told about the micro-batch in hand."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from mpar.arrays import Array
from mpar.layout.sequence import Runs, positions_in

IGNORE = -100  # a position with no target


def unobserved(name: str, array: Array) -> None:
    """The default for `MicroBatch.observe`."""


@dataclass
class MicroBatch:
    """Some consecutive rows of a step's global batch. The token arrays are on the host."""

    inputs: Array  # [batch, seq]
    targets: Array  # [batch, seq]: the token that follows each input, or IGNORE
    target_count: int  # in the global batch: the loss is the sum over those, divided by this
    loss: Array  # float64 [1] on the device; layers add this rank's part of the loss to it
    step: int = 1
    first_row: int = 0  # in the global batch
    global_rows: int = 1
    lengths: Array = None  # [batch]: positions before the padding; None if there is none
    sample_ids: Array = None  # [batch]: places in the data set
    grad_scale: float = 1.0  # backward gives the gradient of grad_scale * loss
    training: bool = True
    observe: Callable[[str, Array], None] = unobserved  # sees `act/<module>` and `dact/<module>`
    # Under context parallelism the token arrays have only this rank's part of each sequence. See `Context.cut`.
    whole: "MicroBatch | None" = None  # what it was cut from
    cut_runs: Runs = ()
    # [batch, seq], if documents are packed: each token's position in its own document.
    position_ids: Array = None
    row_divisors: Array = None  # [batch]: in place of `target_count`, if the loss is a mean of means
    masks: dict[Hashable, Any] = field(default_factory=dict, repr=False)  # attention's, made once for all layers
    _deferred: list[Callable[[], None]] | None = None

    def defer(self, add_to_gradients: Callable[[], None]) -> None:
        """Run a part of backward that only adds to parameters' gradients: now, or later if the schedule splits it off.

        So it must not read the weights, and the arrays that it uses must not be written to afterwards.
        """
        if self._deferred is None:
            add_to_gradients()
        else:
            self._deferred.append(add_to_gradients)

    @contextmanager
    def deferring(self) -> Iterator[list[Callable[[], None]]]:
        """Within this, `defer` runs nothing, and fills the list."""
        self._deferred = []
        try:
            yield self._deferred
        finally:
            self._deferred = None

    @property
    def length(self) -> int:
        return int(self.inputs.shape[1])

    @property
    def whole_length(self) -> int:
        return (self.whole or self).length

    @property
    def runs(self) -> Runs:
        """Where its tokens stand in their sequences."""
        return self.cut_runs or (range(self.length),)

    @property
    def positions(self) -> Array:
        """The same, as [seq] on the host."""
        return positions_in(self.runs)

    @property
    def rows(self) -> range:
        return range(self.first_row, self.first_row + len(self.inputs))
