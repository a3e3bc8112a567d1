"""The script's own forward pass as its reference: is each gradient the slope of what its tapes compute?

It leaves the gradients unchecked, with the reason, where it cannot know that slope or where they need not be it:

    the tape does not give the loss that the script had, or 16-bit rounding swamps the gradients
    a kernel is not PyTorch's own, or dropout is inside fused attention on a GPU
    the tape would take over a sixteenth of the host's memory for each rank. Nothing of it is kept on the card
    memory is too small to play one pass, which takes 16 bytes for each element that it writes
    a custom backward stands round a rounding, or a pipeline's schedule splits backward
    the script edits the gradients after backward, or PowerSGD compresses them
    the batch was made from a gradient, as in FGSM
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from mpar.arrays import SIGNIFICANT_BITS, Array, dtype_named
from mpar.golden.recipe import Recipe
from mpar.golden.recording.ranks import samples_of
from mpar.golden.recording.reader import Recording
from mpar.golden.recording.slopes import Factor, Read, Slopes
from mpar.golden.recording.store import Json
from mpar.golden.recording.terms import name_of, nodes_of
from mpar.golden.rules import Unjudged
from mpar.golden.tolerance import MARGINS, distance
from mpar.job.fit import divisors

if TYPE_CHECKING:
    from mpar.golden.recording.player import Player

TWINS = 0.2  # the relative distance within which a gradient is taken for one shard's, and then judged as that
STEP_FUNCTIONS = ("round", "floor", "ceil", "trunc", "sign")


def player(recording: Recording, tapes: Sequence[Json], source: Callable[[int, Json], Array], **how: bool) -> "Player":
    nodes = [nodes_of(tape, recording.store) for tape in tapes]
    if not find_spec("torch"):
        raise Unjudged("to play its tape needs PyTorch; run `compare` where the script ran")
    from mpar.golden.recording.player import Player  # which imports torch

    return Player(nodes, recording.store, source, **how)


class OwnForward(Slopes):
    """The slope of the script's own forward pass, whatever its model and its loss. It cannot tell what was meant.

    With `has_stops` it honours the script's `detach` and `no_grad`. With `weights`, it starts from that recording's.
    """

    name, words = "the slope's", "the script's own forward pass, in float64"

    def __init__(
        self, recording: Recording, dtype: str, has_stops: bool = False, weights: Recording | None = None
    ) -> None:
        super().__init__(recording, dtype)
        self.has_stops, self.weights = has_stops, weights
        self.with_losses: dict[int, int] = {}  # by step, how many ranks of an island have any
        self.twins: dict[int, dict[str, int]] = {}  # by step, as `_twins` gives them
        self.norms: dict[tuple[int, bool], list[tuple[float, float]]] = {}  # of each loss as played, and the script's

    def _source(self, step: int, rank: int, arguments: Json) -> Array:
        if self.weights:
            return self.weights.steps[step].read(f"before/{arguments['weight']}")
        return self.recording.store.get(arguments["value"])

    def _play(self, step: int, is_exact: bool, only_rank: int | None = None) -> Read:
        recording, recorded = self.recording, self.recording.steps[step]
        source = partial(self._source, step)
        playing = player(recording, recorded.tapes, source, is_exact=is_exact, has_stops=self.has_stops)
        totals: dict[str, Array] = {}
        ranks, misses, read_places = set(), [], cache(lambda file: recording.store.get({"file": file}).ravel())
        for rank, loss, norm, gradients in playing.slopes(only_rank):
            ranks.add(rank)
            misses.append((norm, loss["norm"]))
            for holder, arguments, gradient in gradients:
                name = recording.names[holder][arguments["weight"]]
                total = totals.setdefault(f"grad/{name}", np.zeros(recording.shapes[name]))
                if arguments["weight"] not in loss["cleared"]:
                    places = read_places(arguments["places"]["file"]) if "places" in arguments else slice(None)
                    scale = recorded.by_rank[rank]["loss_scale"]
                    if recorded.sent and not is_exact:
                        sent = (gradient / recording.ranks).astype(dtype_named(recorded.sent))
                        gradient = sent.astype(np.float64) * recording.ranks
                    total.reshape(-1)[places] += gradient.ravel() / scale
                    if not is_exact:  # the script adds up its micro-batches in the weight's own type
                        total[...] = total.astype(dtype_named(arguments["value"]["dtype"]))
        if not ranks:
            raise Unjudged("no backward of a loss was seen")
        self.with_losses.setdefault(step, max(len(ranks) // len(recording.islands), 1))
        self.norms.setdefault((step, is_exact), misses)

        sources = {f"grad/{recording.names[rank][name]}" for rank, name in playing.weights()}

        def read(key: str) -> Array:
            if key not in sources and recorded.read(key).any():
                raise Unjudged("its optimizer has tensors that its forward pass was not seen to read")
            total = totals.get(key, np.zeros(recorded.tensors[key].shape))
            return total / (self.with_losses[step] * self.twins[step].get(key, 1))

        if step not in self.twins:
            self.twins[step] = {}
            self.twins[step] = dict(self._twins(step, read))
        return read

    def _twins(self, number: int, read: Read) -> Iterator[tuple[str, int]]:
        """Shards that were drawn from one seed stay the same, gradients and all. So they have passed for copies.

        A copy's gradient is the sum of its ranks' slopes, and a twin's is one of them. Yields each with their count.
        """
        recording, step, factor = self.recording, self.recording.steps[number], self.meant(number)[0].value
        for name in step.trained:
            key, holders = f"grad/{name}", step.pieces.pieces[f"before/{name}"]
            first = holders[0].rank
            alike = [
                r for r in recording.partners[first] if samples_of(step.by_rank[r]) == samples_of(step.by_rank[first])
            ]
            count = sum(piece.rank in alike and not piece.cuts for piece in holders)
            if count > 1 and distance(count * step.wide(key), factor * read(key)) < TWINS * distance(
                factor * read(key)
            ):
                yield key, count

    def slopes(self, recipe: Recipe, step: int) -> Read:
        return self._play(step, True, recipe.only_rank)

    def rounded(self, step: int) -> Iterator[Read]:
        rounded = self._play(step, is_exact=False)
        # A reference that cannot reproduce the forward pass is the wrong one, and accuses nobody.
        roundoff = 2.0 ** -SIGNIFICANT_BITS[self.dtype]
        for (exact, own), (rough, _) in zip(self.norms[step, True], self.norms[step, False], strict=True):
            allowed = MARGINS[self.dtype] * max(abs(rough - exact), 4 * roundoff * exact)
            if not self.weights and not abs(own - exact) <= allowed:
                raise Unjudged(f"its tape gives a loss of {exact:.6g}, where the script had {own:.6g}")
        yield rounded

    def meant(self, step: int) -> list[Factor]:
        total, record = self.weighings[step].total, self.recording.steps[step].by_rank[-1]
        sums, scale = divisors(self.with_losses[step]), record["tape"]["scale"]
        if not total:  # whatever the loss is, its ranks and its micro-batches should be averaged once
            late = Factor(1 / max(record["backwards"], 1), "it divides by its micro-batches after backward")
            doubt = "its gradients are {:.4g} times the slope of the mean of its ranks' losses"
            others = [Factor(n * by, doubt=doubt.format(n * by)) for n in sums for by in (1, scale)]
            recorded = self.recording.steps[step]
            is_one_model = len(recorded.classes) + len(recorded.frozen) >= len(self.recording.weights)
            is_one_model &= len(record["optimizers"]) == 1  # a GAN's losses are no micro-batches
            plain = [Factor(1)] if scale == 1 else [Factor(1), late]
            return [f._replace(doubt=recorded.terms.doubt_of(f.value, record, is_one_model)) for f in plain] + others
        meant = self.of_a_mean(step, total)
        for count in sums:
            if not any(math.isclose(each.value, count, rel_tol=2.0**-7) for each in meant):
                ratio = count * total
                words = f"its gradients are {ratio:.4g} times those of a mean over the step's targets"
                too_large = ": a sum over micro-batches or ranks, where a mean belongs"
                meant.append(Factor(count, doubt=words + too_large * (round(ratio, 3) in range(2, 4096))))
        return sorted(meant, key=lambda each: not math.isclose(each.value, 1, rel_tol=2.0**-7))

    def excuse(self, step: int, key: str) -> str | None:
        for tape in self.recording.steps[step].tapes:
            if tape["excuse"]:
                return str(tape["excuse"])
            names = set(map(name_of, nodes_of(tape, self.recording.store).values()))
            if found := names.intersection(STEP_FUNCTIONS):
                return f"its forward pass has {min(found)}, which has no slope, so its backward may rightly be another"
        return None
