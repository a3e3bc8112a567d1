import math
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpar.layout.blocks import Box, flat_boxes, plan_moves, tiling_fault
from mpar.layout.buckets import plan_buckets
from mpar.layout.copies import copies_of
from mpar.layout.params import tensor_shapes
from mpar.models.families import model_from_config
from tests.support.models import CONFIGS

shapes = st.lists(st.integers(1, 5), max_size=4).map(tuple)


def cuts(data, shape):
    size = math.prod(shape)
    points = [0, *sorted(data.draw(st.lists(st.integers(0, size), max_size=4))), size]
    return [box for start, stop in pairwise(points) for box in flat_boxes(shape, start, stop)]


@given(shapes, st.data())
def test_a_flat_range_is_a_few_boxes_in_order(shape, data):
    whole = np.arange(math.prod(shape)).reshape(shape)
    start = data.draw(st.integers(0, whole.size))
    stop = data.draw(st.integers(start, whole.size))
    boxes = flat_boxes(shape, start, stop)
    assert len(boxes) <= max(2 * len(shape) - 1, 1)
    assert [v for box in boxes for v in whole[box.slices].ravel()] == list(range(start, stop))


@given(shapes, st.data())
def test_moves_fill_any_boxes_from_any_others(shape, data):
    whole, everything = np.arange(math.prod(shape)).reshape(shape), Box.whole(shape)
    sources, wanted = cuts(data, shape), cuts(data, shape)
    assert tiling_fault(shape, sources) is None
    targets = [np.zeros(box.shape, int) for box in wanted]
    for source, target, box in plan_moves(sources, wanted):
        targets[target][box.within(wanted[target])] += whole[sources[source].within(everything)][
            box.within(sources[source])
        ]
    assert all((target == whole[box.within(everything)]).all() for target, box in zip(targets, wanted, strict=True))


@pytest.mark.parametrize(
    ("pieces", "fault"),
    [([(0, 2), (3, 2)], "gap of 1"), ([(0, 3), (2, 2)], "overlap at [2]"), ([(0, 6)], "outside"), ([], "gap of 5")],
)
def test_a_bad_tiling_is_named(pieces, fault):
    assert fault in tiling_fault((5,), [Box((at,), (n,)) for at, n in pieces])


@pytest.mark.parametrize("model", ["gpt2", "llama", "mixtral"])
@pytest.mark.parametrize("split_param", [False, True])
def test_the_ranks_own_each_element_once(model, split_param):
    specs = model_from_config(CONFIGS[model], model).specs
    degrees = {"dp": 1, "sharding": 5, "pp": 1, "tp": 3}
    copies_by_spec = [copies_of(spec, degrees) for spec in specs]
    boxes = {name: [] for name in tensor_shapes(specs)}
    for bucket in plan_buckets(specs, copies_by_spec, degrees, split_param=split_param, itemsize=4, limit=9000):
        for tp_rank, rank in np.ndindex(3, 5):
            at = {"dp": 0, "sharding": 0, "pp": 0, "tp": tp_rank}
            if bucket.copies.is_first_copy(at):
                for piece in bucket.pieces(at, bucket.owned({"sharding": rank})):
                    boxes[piece.name].append(piece.box)
    assert not any(tiling_fault(shape, boxes[name]) for name, shape in tensor_shapes(specs).items())


def test_a_fused_shard_has_its_share_of_each_part():
    spec = next(s for s in model_from_config(CONFIGS["gpt2"], "").specs if s.name.endswith("c_attn.bias"))
    assert [piece.box for piece in spec.pieces({"tp": 2}, {"tp": 1})] == [Box((at,), (24,)) for at in (24, 72, 120)]
