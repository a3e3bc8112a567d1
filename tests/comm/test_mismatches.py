"""Calls that do not match are reported with no option set. MPI would mix their bytes, or crash."""

import pytest

from tests.support import launch

DISAGREE = """
import sys, mpar
with mpar.connect(device=sys.argv[3]) as world:
    g, xp = world.group(), world.device.xp
    print("returned", eval(sys.argv[1 + (world.rank == 1)]), flush=True)
"""
SUM = "g.all_reduce(xp.ones(4), why='sum')"
CASES = {
    "barrier": (SUM, "g.barrier(why='end')", 'barrier uint8[1] on world "end"'),
    "all-gather": (SUM, "g.all_gather(xp.ones(2), why='')", "all_gather float64[4]"),
    "size": (SUM, "g.all_reduce(xp.ones(8), why='')", "all_reduce float64[8]"),
    "type": (SUM, "g.all_reduce(xp.ones(4, dtype='i8'), why='')", "all_reduce int64[4]"),
    "op": (SUM, "g.all_reduce(xp.ones(4), op='max', why='')", "all_reduce_max float64[4]"),
    "empty": (SUM, "g.all_reduce(xp.ones(0), why='')", "all_reduce float64[0]"),
    "the job's end": (SUM, "sys.exit()", '"end the job"'),
    "root": ("g.broadcast(xp.ones(4), 0, why='')", "g.broadcast(xp.ones(4), 1, why='')", "root 1"),
    "short broadcast": ("g.broadcast(xp.ones(2), 0, why='')", "g.broadcast(xp.ones(4), 0, why='')", "float64[4]"),
    "length": ("g.reduce_scatter(xp.ones(5), why='')", "g.reduce_scatter(xp.ones(6), why='')", "float64[6]"),
    "axis": (
        "g.reduce_scatter(xp.ones((4, 4)), why='')",
        "g.reduce_scatter(xp.ones((4, 4)), axis=1, why='')",
        "float64[4, 4] in shares of [4, 2]",
    ),
    "byte order": (
        "g.broadcast(xp.ones(4, '<f4'), 0, why='')",
        "g.broadcast(xp.ones(4, '>f4'), 0, why='')",
        "byte-swapped float32[4]",
    ),
    "started": (
        "g.start_all_gather(xp.ones(4), why='').wait()",
        "g.start_all_gather(xp.ones(6), why='').wait()",
        "all_gather float64[6]",
    ),
    "short message": (
        "g.send(xp.ones(2), 1, why='') or g.barrier(why='')",
        "g.recv(xp.ones(4), 0, why='')",
        "[4] from",
    ),
    "long message": ("g.send(xp.ones(8), 1, why='') or g.barrier(why='')", "g.recv(xp.ones(4), 0, why='')", "[4] from"),
    "message's type": (
        "g.send(xp.ones(8, dtype='f4'), 1, why='') or g.barrier(why='')",
        "g.recv(xp.ones(4), 0, why='')",
        "float64[4] from rank 0",
    ),
    "rows": (
        "g.all_to_all(xp.ones(4), why='')",
        "g.all_to_all(xp.ones(4), send_rows=[1, 3], why='')",
        "all_to_all float64[1]",
    ),
}


def disagree(folder, name, device, env=None):
    first, second, words = CASES[name]
    done = launch.script(2, folder, DISAGREE, first, second, device, env=env, status=1, timeout=40)
    (message,) = launch.messages(done)
    assert "the ranks of group world disagree" in message and "returned" not in done.stdout
    lines = {line[:9]: line for line in done.stderr.splitlines()}
    assert words in lines["  rank 1:"] and "<string>:1" in lines["  rank 0:"]


@pytest.mark.parametrize("name", CASES)
def test_both_calls_are_named_and_neither_returns(tmp_path, name):
    disagree(tmp_path, name, "cpu")


@pytest.mark.parametrize("gpus", ["1", "2"], ids=["staged", "nccl"])
def test_the_same_on_a_gpu(tmp_path, gpus):
    disagree(tmp_path, "size", "cuda", launch.WITH_DOUBLES | {"DOUBLE_GPUS": gpus})
