"""Each property that an exercise's statement claims, as a case: its words, its trial, and that trial's settings.

They run from the plainest to the hardest, and each adds one thing. So the first that fails is the student's hint.
"""

from typing import Any

from mpar.learn.course.trials import checkpoints, costs, layers, rings, training

Cases = dict[str, tuple[Any, ...]]

WHOLE_STEPS: Cases = {"whole training steps": (training.steps, 6, True)}
NO_GRADIENT: Cases = {"a second step whose gradient is zero": (training.updates, 1, 0)}
OVERFLOW: Cases = {f"a gradient that has overflowed to {value}": (training.overflow, value) for value in ("inf", "nan")}
RESUME: Cases = {"a step, a save and a load": (checkpoints.resume,)}


def in_each_order(trial: Any) -> Cases:
    """F is a forward pass, and B a backward one."""
    return {
        "one micro-batch": (trial, "FB"),
        "a second micro-batch after the first": (trial, "FBFB"),
        "two micro-batches in flight at once, which come back oldest first": (trial, "FFBB"),
        "many micro-batches, each of which is forgotten after its backward": (trial, "FFFFBFBFBFBFBFBFBBBB"),
    }


def at_some_sizes(trial: Any) -> Cases:
    return {f"draw {number} of the sizes": (costs.ask, trial, number) for number in (1, 2)}


CASES: dict[str, Cases] = {
    "ring-all-reduce": {
        "a length that the ranks divide": (rings.all_reduce, 600),
        "a length that the ranks do not divide": (rings.all_reduce, 1003),
        "a length of 1": (rings.all_reduce, 1),
        "messages too large for MPI to buffer": (rings.all_reduce, 300_005),
    },
    "column-parallel": in_each_order(layers.column_parallel) | WHOLE_STEPS,
    "row-parallel": {
        **in_each_order(layers.row_parallel),
        "a dy that is read-only, since the caller needs it again": (layers.row_parallel, "FB", False),
        **WHOLE_STEPS,
    },
    "embedding": {
        **in_each_order(layers.embedding),
        "a few tokens, of which some come several times": (layers.embedding, "FB", [n * 20 % 140 for n in range(24)]),
        "one token that comes hundreds of times, as padding does": (layers.embedding, "FB", [7] * 256),
        **WHOLE_STEPS,
    },
    "cross-entropy": {
        **in_each_order(layers.cross_entropy),
        "some targets of IGNORE": (layers.cross_entropy, "FB", 0.3),
        "logits near 1000": (layers.cross_entropy, "FB", 0, 1000),
        "logits near -1000": (layers.cross_entropy, "FB", 0, -1000),
        "logits that are hundreds apart": (layers.cross_entropy, "FB", 0, 0, 300),
        "whole training steps, in which a micro-batch has no targets": (training.steps,),
    },
    "replica-sum": {
        "one step": (training.updates, 1),
        "a second step": (training.updates, 1, 1),
        **NO_GRADIENT,
        **OVERFLOW,
    },
    "gradient-norm": {"a random gradient": (training.updates, 1), **NO_GRADIENT, **OVERFLOW, **WHOLE_STEPS},
    "zero-buffer": {  # the settings are the scales of the gradients
        "the buffers as they start": (training.updates,),
        "one update, whose norm is below MAX_GRAD_NORM": (training.updates, 2**-15),
        "one update, whose norm is above MAX_GRAD_NORM": (training.updates, 1),
        "a gradient that is about as small as ADAM_EPSILON": (training.updates, 2**-27),
        "two updates in a row": (training.updates, 2**-12, 1),
        **NO_GRADIENT,
        "a third update, before which self.updates is set as a resume sets it": (training.updates, 2**-12, 1, 2**-12),
    },
    "zero3": in_each_order(layers.sharded) | {"whole training steps": (training.sharded_steps,)},
    "1f1b": {
        "more micro-batches than stages": (training.schedule, 9),
        "two micro-batches": (training.schedule, 2),
        "one micro-batch": (training.schedule, 1),
        "the two methods at the pipeline's ends": (training.ends,),
        "whole training steps of 18 samples": (training.steps, 18),
        "whole training steps of 6 samples": (training.steps,),
    },
    "step": {
        "18 samples that all have the same number of targets": (training.steps, 18, True),
        "18 samples that have different numbers of targets, or none": (training.steps, 18),
        "12 samples, whose share MICRO_BATCH may not divide": (training.steps, 12),
        "6 samples, whose share may be smaller than MICRO_BATCH": (training.steps, 6),
    },
    "saving": {
        "every range of a small matrix and of a vector": (checkpoints.rectangles,),
        **RESUME,
        "a disk that is full on the last rank": (checkpoints.save_cut_short,),
        "an index that cannot be written, at which all the ranks must stop together": (checkpoints.save_without_index,),
    },
    "resharding": {
        **RESUME,
        "many files, whose pieces have any shape, name and order": (checkpoints.load_any_pieces,),
        "a measure of what each rank reads and keeps": (checkpoints.load_any_pieces, "", False, True),
        "an optimizer that has trained before it loads": (checkpoints.load_any_pieces, "", True),
        "a file that is damaged": (checkpoints.load_damaged,),
        "a file that is missing": (checkpoints.load_any_pieces, "7"),
        "an index that is missing": (checkpoints.load_any_pieces, "metadata.json"),
    },
    "ring-attention": {
        "scores near 0": (rings.attention, 0),
        "scores near 1000 for some keys, and near -1000 for the others": (rings.attention, 1000),
        "a ring of 6 beside one of 3": (rings.longer_ring,),
    },
    "together": RESUME,
    "collectives-cost": at_some_sizes(costs.collectives),
    "tensor-cost": at_some_sizes(costs.step),
    "zero-cost": at_some_sizes(costs.zero),
    "pipeline-cost": at_some_sizes(costs.pipeline),
    "checkpoint-cost": at_some_sizes(costs.checkpoint),
    "attention-cost": at_some_sizes(costs.attention),
    "layout-cost": at_some_sizes(costs.step),
}
