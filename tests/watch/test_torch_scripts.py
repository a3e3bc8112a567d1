"""`mpar.watch` on unedited torch.distributed scripts, over gloo."""

# ruff: noqa: E501  (a script's lines are counted by the reports that the tests expect)

import json
import re
import socket
import textwrap

import pytest

from mpar.trace.reader import read_trace
from tests.support import launch

HEAD = """\
import os, sys, time, datetime, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
dist.init_process_group("gloo"); torch.manual_seed(0)
r, n, x = dist.get_rank(), dist.get_world_size(), torch.ones(4)
"""


def watch(tmp_path, body, *flags, ranks=2, status=1, head=HEAD):
    """The body starts at line 6."""
    (tmp_path / "job.py").write_text(head + textwrap.dedent(body).strip() + "\n")
    return launch.torchrun(ranks, "-m", "mpar.watch", *flags, tmp_path / "job.py", status=status)


def report_of(done):
    """The one report, with the script's folder left out."""
    assert len(launch.messages(done)) == 1, done.stderr
    lines = done.stderr[done.stderr.index("mpar: ") :].splitlines()
    kept = [
        line for line in lines[1:12] if line.startswith(("  rank", "  so ", "  besides", "the c", "a cycle", "its "))
    ]
    text = "\n".join([lines[0], *kept])
    assert "torch/" not in text and "distributed/" not in text
    return re.sub(r"\S*/job.py", "job.py", text)


UNEVEN = """
model = DDP(nn.Linear(4, 4))
for _ in range(2 if r == 1 else 3):
    model(x).sum().backward()
"""
EXPERTS = """
from torch.distributed.fsdp import fully_shard
class Mixture(nn.Module):
    def __init__(self): super().__init__(); self.gate, self.experts = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 4) for _ in "ab")
    def forward(self, x): x = self.gate(x); return sum(expert(x) for expert in self.experts[: 1 if r else 2])
model = Mixture()
for module in (*model.experts, model): fully_shard(module)
model(x).sum().backward()
dist.barrier()
"""
LOADER = """
class Rows(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, i): time.sleep(999 if (r, i) == (1, 2) else 0); return x
model = DDP(nn.Linear(4, 4))
for batch in torch.utils.data.DataLoader(Rows(), num_workers=1):
    model(batch).sum().backward()
"""
ORDERS = """
groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
for group in reversed(groups) if r else groups:
    dist.all_reduce(x, group=group)
"""
PIPELINE = """
if r == 0: time.sleep(999)
dist.recv(x, r - 1)
dist.send(x, r + 1)
"""
# The body, its ranks, and what the report must say.
HANGS = {
    "uneven batches, then a barrier": (
        UNEVEN + "dist.barrier()",
        3,
        [
            "do not match; rank 1 differs",
            'rank 1 waits in barrier on world "barrier" at job.py:9',
            "ranks 0, 2 wait in",
        ],
    ),
    "uneven batches, then the end": (
        UNEVEN + "dist.destroy_process_group()",
        2,
        ["the cause is rank 1", "has called destroy_process_group at job.py:9", '"backward" at job.py:8'],
    ),
    "a collective on rank 0 alone": (
        "if r == 0: dist.all_reduce(x)\ntime.sleep(999)",
        3,
        ["the cause is ranks 1, 2", "are at job.py:7", 'all_reduce float32[4] on world "all_reduce" at job.py:6'],
    ),
    "the same, as the others end": (
        "if r == 0: dist.all_reduce(x)",
        2,
        ["the cause is rank 1", "has reached the end of the script", "job.py:6"],
    ),
    "groups in two orders": (ORDERS, 2, ["cycle: rank 0 -> rank 1 -> rank 0", "on group 1", "on group 2", "job.py:8"]),
    "an expert with no tokens": (EXPERTS, 2, ["FSDP"]),
    "crossed sends": (
        "dist.send(x, 1 - r)\ndist.recv(x, 1 - r)",
        2,
        ["cycle", 'rank 0 waits for rank 1 in exchange float32[4] to rank 1 on world "send" at job.py:6'],
    ),
    "a rank that raises": (
        "if r == 1: time.sleep(1); {}[0]\ndist.all_reduce(x)",
        3,
        ["the cause is rank 1", "has failed with KeyError at job.py:6", "ranks 0, 2 wait for rank 1"],
    ),
    "a rank that is killed": (
        "if r == 1: time.sleep(1); os.kill(os.getpid(), 9)\ndist.all_reduce(x)",
        3,
        ["the cause is rank 1", "rank 1 did not answer", "ranks 0, 2 wait for rank 1"],
    ),
    "a stuck data loader": (LOADER, 2, ["the cause is rank 1", "is at job.py:10", '"backward" at job.py:11']),
    "a new group on some ranks": (
        "if r: dist.new_group([0, 1])\ndist.barrier()",
        2,
        ["cycle", 'connect on group 1 "new_group" at job.py:6', "job.py:7"],
    ),
    "a slow first stage": (
        PIPELINE,
        3,
        ["the cause is rank 0", "so rank 1 waits for rank 0", "so rank 2 waits for rank 1"],
    ),
    "a handle that is waited for later": (
        "work = None if r else dist.all_reduce(x, async_op=True)\ntime.sleep(999) if r else work.wait()",
        2,
        ["the cause is rank 1", '"all_reduce" at job.py:6'],
    ),
}
QUICK = ("uneven batches, then a barrier", "a rank that is killed")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in HANGS]
)
def test_a_hang_gets_one_report_with_the_users_lines(tmp_path, name):
    body, ranks, words = HANGS[name]
    report = report_of(watch(tmp_path, body, "--hang_timeout", 4, ranks=ranks))
    print(report)
    assert all(word in report for word in words), report


@pytest.mark.long
def test_a_timeout_of_the_scripts_own_is_explained_and_stays_its_exception(tmp_path):
    head = HEAD.replace('"gloo"', '"gloo", timeout=datetime.timedelta(seconds=8)')
    done = watch(tmp_path, "if r: time.sleep(999)\ndist.all_reduce(x)", head=head)
    assert "the cause is rank 1" in report_of(done) and "RuntimeError" in done.stderr


@pytest.mark.long
def test_a_group_with_a_long_timeout_may_wait_that_long(tmp_path):
    head = HEAD.replace('"gloo"', '"gloo", timeout=datetime.timedelta(seconds=8)')
    body = "slow = dist.new_group(timeout=datetime.timedelta(hours=2))\ntime.sleep(21 * r)\ndist.barrier(slow)"
    assert "mpar" not in watch(tmp_path, body, head=head, status=0).stderr


DISAGREEMENTS = {
    "operation": (
        "dist.all_reduce(x, dist.ReduceOp.MAX if r else dist.ReduceOp.SUM)",
        ["all_reduce_max", "all_reduce f"],
    ),
    "size": ("dist.all_reduce(torch.ones(4 + r))", ["float32[4]", "float32[5]"]),
    "type": ("dist.all_reduce(x.int() if r else x)", ["int32[4]", "float32[4]"]),
    "root": ("dist.broadcast(x, r)", ["root 0", "root 1"]),
    "order": (
        "if r: dist.barrier()\ndist.all_reduce(x)\ndist.barrier()",
        ['rank 1: barrier on world "barrier" at job.py:6', "job.py:7"],
    ),
    "a message": ("dist.recv(x.int(), 0) if r else dist.send(x, 1)", ["int32[4] from rank 0", "float32[4] to rank 1"]),
    "splits": ("dist.all_to_all_single(torch.ones(4), x, *[[2, 2] if r else [1, 3]] * 2)", ["float32[3] to rank 1"]),
    "an expert with no tokens": (EXPERTS, ["FSDP, for experts.1", "job.py:9"]),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "size" else pytest.mark.long) for name in DISAGREEMENTS]
)
def test_the_check_names_calls_that_disagree(tmp_path, name):
    body, words = DISAGREEMENTS[name]
    done = watch(tmp_path, body, "--check")
    report = report_of(done)
    print(report)
    assert "disagree about a call" in report and all(word in report for word in words), report
    assert "[rank" not in done.stderr  # no rank's own traceback comes after it


@pytest.mark.long
def test_the_check_needs_no_deadline_for_groups_in_two_orders(tmp_path):
    assert "no rank can go on\na cycle" in report_of(watch(tmp_path, ORDERS, "--check"))


HEALTHY = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
import threading, torch.distributed._functional_collectives as functional

def net(): return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
def train(model, steps=2, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps): (loss := model(x[None] + r).sum()).backward(); optimizer.step()
    return loss.item()

def ddp(): return train(DDP(net()))
def unused_parameters(): model = net(); model[0].spare = nn.Parameter(x.clone()); return train(DDP(model, find_unused_parameters=True))
def uneven_batches_joined():
    with Join([model := DDP(net())]): return train(model, 1 + r)
def zero(): model = DDP(net()); return train(model, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))
def fsdp(): model = net(); fully_shard(model[0]); return train(fully_shard(model))
def dtensor(): return train(parallelize_module(net(), init_device_mesh("cpu", (n,)), {"0": ColwiseParallel(), "1": RowwiseParallel()}))
def pipeline():
    schedule, losses = Schedule1F1B(PipelineStage(net(), r, n, torch.device("cpu")), 2, nn.MSELoss()), []
    schedule.step(target=torch.ones(2, 4), losses=losses) if r else schedule.step(torch.ones(2, 4))
    return [loss.item() for loss in losses]
def compiled():
    summed = torch.compile(lambda y: functional.all_reduce(y * 2, "sum", dist.group.WORLD) + 1, backend="aot_eager")
    return summed(x).tolist(), train(torch.compile(DDP(net()), backend="aot_eager"))
def objects():
    dist.all_gather_object(found := [None] * n, "a" * (9 * r)); dist.broadcast_object_list(mine := [r], 1)
    dist.scatter_object_list(share := [None], found if r == 0 else None); dist.gather_object(r, found if r == 0 else None)
    return found, mine, share
def every_collective():
    y, parts = torch.zeros(4 * n), [torch.zeros(4) for _ in range(n)]
    dist.all_gather_into_tensor(y, x); dist.reduce_scatter_tensor(z := x.clone(), y); dist.all_gather(parts, z); dist.reduce(z, 1)
    dist.scatter(z, parts if r else None, 1); dist.gather(z, None if r else parts); dist.monitored_barrier()
    dist.all_to_all_single(got := torch.zeros(2 + 4 * r), x + r, [1 + 2 * r] * 2, [1, 3])
    return got.tolist(), z.tolist()
def messages():
    for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, x + r, 1 - r), dist.P2POp(dist.irecv, y := x.clone(), 1 - r)]): work.wait()
    if r: works = [dist.isend(x, 0, tag=1), dist.isend(x.long(), 0, tag=2)]; [work.wait() for work in works]; dist.send(x, 0); dist.send(x.int(), 0)
    else: dist.recv(x.long(), 1, tag=2); dist.recv(x.clone(), 1, tag=1); dist.recv(x.clone()); dist.recv(x.int(), 1)
    return y.tolist()
def groups_in_two_orders_without_waiting():
    groups = [dist.new_group(), dist.new_group([0, 1]), dist.new_group([1])][:2]
    return [work.wait() for work in [dist.all_reduce(x.clone(), group=group, async_op=True) for group in groups[:: 1 - 2 * r]]]
def long_work_beside_open_calls():
    group, y = dist.new_group(), x.clone()
    listener = threading.Thread(target=dist.recv, args=(y, 1 - r, group)); listener.start()
    work = dist.irecv(x.clone(), 1) if r == 0 else dist.isend(x, 0)
    time.sleep(PAUSE)
    work.wait(); dist.send(x, 1 - r, group); listener.join()
def a_caught_mistake():
    try: dist.all_gather_into_tensor(torch.zeros(4 * n, dtype=torch.int32), x)
    except Exception as error: return type(error).__name__

PAUSE = float(sys.argv[2])
programs = [ddp, unused_parameters, uneven_batches_joined, zero, fsdp, dtensor, pipeline, compiled, objects, every_collective]
programs += [messages, groups_in_two_orders_without_waiting, long_work_beside_open_calls, a_caught_mistake]
with open(f"{sys.argv[1]}.{r}", "w") as file: print([program() for program in programs], __name__, file=file)
dist.barrier()
dist.destroy_process_group()
time.sleep(0 if r else PAUSE)
"""


@pytest.mark.long
def test_healthy_programs_raise_no_alarm_and_give_the_same_results(tmp_path):
    (script := tmp_path / "job.py").write_text(HEAD + HEALTHY)
    launch.torchrun(2, script, tmp_path / "plain", 0)
    for name, pause, flags in (
        ("watched", 9, ["--hang_timeout", 8]),
        ("checked", 0, ["--check", "--trace", tmp_path / "trace"]),
    ):
        done = launch.torchrun(2, "-m", "mpar.watch", *flags, script, tmp_path / name, pause)
        assert "mpar" not in done.stderr, done.stderr
        for rank in range(2):
            assert (tmp_path / f"{name}.{rank}").read_text() == (tmp_path / f"plain.{rank}").read_text()
    reasons = {row["why"] for row in read_trace(tmp_path / "trace").summary()["messages"]}
    assert {"DDP", "backward", "FSDP, for 0", "DTensor", "pipelining", "all_gather_object"} <= reasons, reasons


def test_a_trace_has_the_wire_bytes_and_a_page(tmp_path):
    body = """
    dist.all_reduce(torch.ones(100))
    dist.broadcast(x, 1)
    dist.all_to_all_single(torch.zeros(2 + 4 * r), x, [1 + 2 * r] * 2, [1, 3])
    dist.recv(x, 0) if r else dist.send(x, 1)
    """
    done = watch(tmp_path, body, "--trace", tmp_path / "trace", status=0)
    assert "mpar" not in done.stderr
    flags = ["--json", "--html", tmp_path / "page.html"]
    summary = json.loads(launch.python(None, "-m", "mpar.trace", tmp_path / "trace", *flags).stdout.splitlines()[-1])
    assert summary["wire_bytes_per_step"] == [400 + 12 + 16, 400 + 16 + 4] and not summary["unfinished"]
    assert sorted(row["source"].rpartition(":")[2] for row in summary["messages"]) == ["6", "7", "8", "9", "9"]


BY_MPIRUN = """\
import os, sys, time, torch, torch.distributed as dist
{}
r = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{{sys.argv[1]}}", rank=r, world_size=2)
time.sleep(float(sys.argv[2]) * r)
dist.barrier()
dist.destroy_process_group() if r == 0 else time.sleep(2)
"""


@pytest.mark.long
@pytest.mark.parametrize("more", ["", "from mpi4py import MPI"], ids=["alone", "beside mpi4py"])
def test_mpirun_can_launch_it_and_rank_0_can_host_the_store(tmp_path, more):
    (script := tmp_path / "job.py").write_text(BY_MPIRUN.format(more))

    def run(pause, status):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        words = ["-m", "mpar.watch", "--hang_timeout", 4, script, port, pause]
        return launch.python(2, *words, env={"GLOO_SOCKET_IFNAME": launch.LOOPBACK}, status=status, cold=True)

    assert not run(0, status=0).stderr
    assert "the cause is rank 1" in report_of(run(999, status=1))


@pytest.mark.long
def test_the_readme_shows_a_real_report():
    done = launch.torchrun(
        3, "-m", "mpar.watch", "--hang_timeout", 5, launch.ROOT / "examples/uneven_batches.py", status=1
    )
    assert f"```text\n{report_of(done)}\n```" in (launch.ROOT / "README.md").read_text(encoding="utf-8")
