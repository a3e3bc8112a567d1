import numpy as np
import pytest

from mpar.arrays import to_host
from mpar.comm.values import all_gather_json, all_to_all_json, broadcast_json, together
from mpar.errors import UsageError
from mpar.layout.blocks import shard_range

pytestmark = pytest.mark.mpi(min_size=3)


@pytest.fixture(params=[None, 1000], ids=["whole", "chunked"])
def group(world, request, monkeypatch):
    """Positions are not world ranks here. A low limit stands in for counts above 2^31."""
    group = world.group(range(world.size)[::-1], "reversed")
    if request.param:
        monkeypatch.setattr(group.transport, "max_count", request.param)
    return group


def values(rank, shape=(2503,), dtype="float64"):
    """Small integers, so that sums are exact in every type."""
    return np.random.default_rng(rank).integers(-9, 10, shape).astype(dtype)


def everyones(group, **settings):
    return np.stack([values(rank, **settings) for rank in range(group.size)])


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16", "int64"])
def test_all_reduce(world, group, dtype):
    for op in ("sum", "max", "min"):
        x = world.device.xp.asarray(values(group.rank, dtype=dtype))
        assert group.all_reduce(x, op=op, why="test") is x
        assert np.array_equal(to_host(x).astype(float), getattr(everyones(group), op)(axis=0))


def test_a_strided_view_is_reduced_in_place(world, group):
    x = world.device.xp.asarray(values(group.rank, (5, 7)))
    group.all_reduce(x.T[::2], why="test")
    expected = values(group.rank, (5, 7))
    expected[:, ::2] = everyones(group, shape=(5, 7)).sum(axis=0)[:, ::2]
    assert np.array_equal(to_host(x), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_reduce_and_broadcast(world, group, dtype):
    x = group.reduce(world.device.xp.asarray(values(group.rank, dtype=dtype)), 1, why="test")
    assert np.array_equal(to_host(group.broadcast(x, 1, why="test")).astype(float), everyones(group).sum(axis=0))


@pytest.mark.parametrize(("shape", "axis"), [((2503,), 0), ((2, 5, 3), 1), ((3, 2), -1), ((0, 2), 0), ((2, 0), 0)])
def test_reduce_scatter_and_all_gather_with_uneven_and_empty_shares(world, group, shape, axis):
    total = everyones(group, shape=shape).sum(axis=0)
    share = group.reduce_scatter(world.device.xp.asarray(values(group.rank, shape)), axis=axis, why="test")
    assert np.array_equal(to_host(share), total.take(shard_range(shape[axis], group.size, group.rank), axis))
    assert np.array_equal(to_host(group.all_gather(share, axis=axis, length=shape[axis], why="test")), total)


def test_all_to_all_with_uneven_and_empty_runs(world, group):
    def rows(source, target):
        return np.full(((source + 2 * target) % 3 * 1200, 2), 10 * source + target)

    outgoing, incoming = zip(*((rows(group.rank, p), rows(p, group.rank)) for p in range(group.size)), strict=True)
    counts = {"send_rows": list(map(len, outgoing)), "recv_rows": list(map(len, incoming))}
    result = group.all_to_all(world.device.xp.asarray(np.concatenate(outgoing)), **counts, why="test")
    assert np.array_equal(to_host(result), np.concatenate(incoming))


def test_a_grouped_ring_exchange_keeps_order(world, group):
    xp, after, before = world.device.xp, (group.rank + 1) % group.size, (group.rank - 1) % group.size
    first, second = xp.empty(2503), xp.empty((2, 4))
    sends = [(xp.asarray(values(group.rank)), after), (xp.full(4, group.rank, dtype=float), after)]
    group.exchange(sends, [(first, before), (second.T[:, 0], before)], why="test")
    assert np.array_equal(to_host(first), values(before)) and (to_host(second)[0] == before).all()


def test_barrier_waits_for_the_last_rank(group, mpi_tmp_path):
    (mpi_tmp_path / str(group.rank)).touch()
    group.barrier(why="test")
    assert len(list(mpi_tmp_path.iterdir())) == group.size


def test_a_group_of_one_makes_no_call(world):
    alone, before = world.group([world.rank]), dict(world.monitor.counters)
    x = world.device.xp.ones(3)
    assert alone.all_reduce(x, why="test") is alone.all_gather(x, why="test") is alone.all_to_all(x, why="test") is x
    assert world.monitor.counters == before


def test_python_values(group):
    assert all_gather_json(group, "é" * group.rank, why="test") == ["é" * rank for rank in range(group.size)]
    assert broadcast_json(group, {"from": group.rank}, 2, why="test") == {"from": 2}
    sent = [[group.rank, peer] for peer in range(group.size)]
    assert all_to_all_json(group, sent, why="test") == [pair[::-1] for pair in sent]


def test_a_failure_on_one_rank_reaches_all(group):
    with pytest.raises(UsageError, match=f"rank {group.ranks[1]}: only here"), together(group, "test"):
        if group.rank == 1:
            raise UsageError("only here")


def test_mistakes_are_refused_before_anything_is_sent(world, group):
    x = world.device.xp.ones(5)
    with pytest.raises(ValueError, match="positions 0 to"):
        group.broadcast(x, group.size, why="test")
    with pytest.raises(ValueError, match="share of 7"):
        group.all_gather(x, length=7, why="test")
    with pytest.raises(ValueError, match="not 'mean'"):
        group.all_reduce(x, op="mean", why="test")
