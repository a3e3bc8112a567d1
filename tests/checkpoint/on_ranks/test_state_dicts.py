import numpy as np
import pytest

from mpar import Shard, UsageError
from mpar.arrays import to_host
from mpar.checkpoint import gather_state_dict, load, save

pytestmark = pytest.mark.mpi(min_size=3)
FIVE, GRID = np.arange(5.0) + 1, np.arange(35.0).reshape(5, 7)


def shard(world, group, whole, axis, fill=None):
    own = group.share(whole.shape[axis])
    data = whole.take(own, axis) if fill is None else np.full_like(whole.take(own, axis), fill)
    return Shard(
        "", whole.shape, tuple(own.start * (dim == axis) for dim in range(whole.ndim)), world.device.xp.asarray(data)
    )


def state(world):
    group = world.group()
    model = {
        "five": shard(world, group, FIVE, 0),
        "a/b": shard(world, group, GRID, 1),
        "a": {"b": np.array(7, np.int16)},
    }
    return {"model": model, "step": 2049, "note": None, f"only {world.rank}": np.full(2, world.rank)}


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_nested_state_loads_on_other_ranks_axes_and_types(world, mpi_tmp_path, ranks):
    save(state(world), mpi_tmp_path / "ckpt", world.group())
    if world.rank < ranks:
        group = world.group(range(ranks))
        model = {"five": shard(world, group, FIVE, 0, -1), "a/b": shard(world, group, GRID.astype("bfloat16"), 0, -1)}
        target = {"model": {**model, "a": {"b": np.zeros((), int)}}, "step": 0, "note": "", "only 2": np.zeros(2)}
        assert load(target, mpi_tmp_path / "ckpt", group) == []
        assert np.array_equal(to_host(model["five"].data), FIVE.take(group.share(5)))
        assert np.array_equal(to_host(model["a/b"].data), GRID.take(group.share(5), 0))
        assert (target["step"], target["note"], target["model"]["a"]["b"], list(target["only 2"])) == (
            2049,
            None,
            7,
            [2, 2],
        )


def test_a_missing_key_is_an_error_on_all_ranks_unless_allowed(world, mpi_tmp_path):
    save(state(world), mpi_tmp_path / "ckpt", world.group())
    target = {"step": 0, **({"extra": np.ones(2)} if world.rank == 1 else {})}
    with pytest.raises(UsageError, match=r"rank 1: .* lacks extra"):
        load(target, mpi_tmp_path / "ckpt", world.group())
    assert load(target, mpi_tmp_path / "ckpt", world.group(), allow_missing=True) == ["extra"] * (world.rank == 1)
    assert target["step"] == 2049


def test_conflicts_and_gaps_are_refused(world, mpi_tmp_path):
    group = world.group()
    for bad, message in [
        ({"step": world.rank}, "different values under step"),
        ({"expert 0": np.full(3, world.rank)}, "different values under expert 0"),
        ({"x": np.zeros(world.rank + 1)}, "disagree on the shape"),
        ({"x": Shard("", (99,), (world.rank,), np.ones(1))}, "leave a gap"),
    ]:
        with pytest.raises(UsageError, match=message):
            save(bad, mpi_tmp_path / "bad", group)
    save({"step": 1}, mpi_tmp_path / "ckpt", group)
    with pytest.raises(UsageError, match="already holds a checkpoint"):
        save({"step": 2}, mpi_tmp_path / "ckpt", group)


def test_gathering_with_a_filter(world):
    gathered = dict(gather_state_dict(state(world), world.group(), keep=lambda name: "five" not in name))
    assert gathered.keys() == {"model/a%2Fb", "model/a/b", *(f"only {rank}" for rank in range(world.size))}
    assert np.array_equal(gathered["model/a%2Fb"], GRID) and list(gathered["only 1"]) == [1, 1]
