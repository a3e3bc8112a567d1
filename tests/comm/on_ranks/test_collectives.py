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
    assert alone.all_reduce(x, why="test") is x
    for collective in (alone.all_gather, alone.reduce_scatter, alone.all_to_all):
        result = collective(x, why="test")
        result += 1
        assert (to_host(x).tolist(), to_host(result).tolist()) == ([1] * 3, [2] * 3)  # a new array, as on many ranks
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


@pytest.mark.parametrize("kind", [np.float64, np.float32, np.int64, float, int])
def test_a_scalars_new_value_is_returned(group, kind):
    mine, total = kind(group.rank + 1), group.size * (group.size + 1) // 2
    found = [
        group.all_reduce(mine, why="test"),
        group.broadcast(mine, 2, why="test"),
        group.reduce(mine, 1, why="test"),
    ]
    assert found == [total, 3, total if group.rank == 1 else mine] and {type(value) for value in found} == {kind}
    if group.rank == 0:
        group.send(mine, 1, why="test")
    if group.rank == 1:
        assert group.recv(mine, 0, why="test") == 1


def test_what_cannot_be_sent_or_written_is_refused_with_the_callers_line(group):
    host, peer = group.host, (group.rank + 1) % group.size
    for mistake, words in [
        (lambda: host.start_all_reduce(np.float64(1), why="test"), "not the scalar"),
        (lambda: host.exchange(recvs=[(np.float64(1), peer)], why="test"), "not the scalar"),
        (lambda: host.all_gather(np.float64(1), why="test"), "not the scalar"),
        (lambda: host.all_gather(np.ones(()), why="test"), "has no axis 0"),
        (lambda: host.all_reduce([1.0], why="test"), "not a list"),
        (lambda: host.all_reduce(np.broadcast_to(1.0, 3), why="test"), "read-only"),
        (lambda: host.broadcast(np.array([None]), 0, why="test"), "Python objects"),
        (lambda: host.all_reduce(np.ones(2, bool), why="test"), "the sum of bool"),
        (lambda: host.reduce(np.ones(2, complex), 0, op="max", why="test"), "the max of complex128"),
        (lambda: host.reduce_scatter(np.array(["a"] * 9), why="test"), "the sum of <U1"),
        (lambda: host.all_reduce(np.ones(2, ">f4"), why="test"), "the sum of >f4"),
        (lambda: host.exchange([(np.ones(1), group.rank)], [(np.ones(3), group.rank)], why="test"), r"expects \[3\]"),
    ]:
        with pytest.raises(UsageError, match=rf"test_collectives.py:\d+: .*{words}"):
            mistake()


def test_a_root_may_broadcast_an_array_that_is_read_only(group):
    x = np.broadcast_to(7.0, 3) if group.rank == 0 else np.zeros(3)
    assert group.host.broadcast(x, 0, why="test").tolist() == [7] * 3
