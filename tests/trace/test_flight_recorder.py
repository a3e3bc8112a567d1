"""`mpar.trace` on Flight Recorder's dumps: some written here as NCCL's are, and some that gloo really writes."""

import json
import os
import pickle
from collections import Counter

import pytest

from mpar.terminal import run_command
from mpar.trace.__main__ import main
from tests.support import launch
from tests.watch.launcher import run_ranks

GROUPS = {"0": [0, 1, 2, 3], "low": [0, 1], "high": [2, 3], "even": [0, 2], "odd": [1, 3]}
FRAMES = [
    {"name": "all_reduce", "filename": "/venv/site-packages/torch/distributed/distributed_c10d.py", "line": 3245},
    {"name": "compute", "filename": "/venv/site-packages/torchmetrics/metric.py", "line": 121},
    {"name": "inner", "filename": "/usr/lib/python3.12/contextlib.py", "line": 81},
    {"name": "step", "filename": "train.py", "line": 40},
]


def dump(rank, calls):
    """`calls` are separated by commas. Each is `operation[:elements] group`, and those after a `|` are unfinished."""
    entries, counts, in_batch = [], Counter(), False
    for state, part in zip(("completed", "scheduled"), calls.split("|"), strict=False):
        for call in filter(str.strip, part.split(",")):
            *operation, group = call.split()
            is_batched = operation[0] == "batched"
            operation, _, size = " ".join(operation[is_batched:]).partition(":")
            is_p2p = operation.startswith(("send", "recv", "coalesced"))
            counts[group, is_p2p] += not in_batch
            in_batch = is_batched
            entry = {"process_group": (group, "default_pg" if group == "0" else "undefined")}
            entry["is_p2p"] = is_p2p and operation != "coalesced"
            entry |= {"collective_seq_id": counts[group, False], "p2p_seq_id": counts[group, True], "frames": FRAMES}
            entry |= {
                "profiling_name": f"nccl:{operation}",
                "input_sizes": [[int(size or 8)]],
                "input_dtypes": ["Float"],
            }
            entries.append(entry | {"state": "scheduled" if is_batched else state, "retired": state == "completed"})
    config = {name: {"name": name, "desc": "", "ranks": str(ranks)} for name, ranks in GROUPS.items() if rank in ranks}
    return {"version": "2.10", "pg_config": config, "entries": entries}


def write(folder, by_rank, encode=pickle.dumps, suffix=""):
    for rank, calls in enumerate(by_rank):
        if calls is not None:
            (folder / f"nccl_trace_rank_{rank}{suffix}").write_bytes(encode(dump(rank, calls)))
    return folder


def explained(capsys, folder):
    assert run_command(main, [str(folder), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


DONE, IN = "all_reduce 0", "all_reduce 0 | all_reduce 0"
EXCHANGE = "batched send {0}->{1} low, batched recv {0}<-{1} low, coalesced low"
HANGS = {
    "a stuck data loader": ([IN, IN, DONE, IN], "straggler", [2]),
    "a collective on rank 0 alone": ([IN, DONE, DONE, DONE], "straggler", [1, 2, 3]),
    "a barrier on rank 0 alone": ([f"{DONE} | all_reduce_barrier 0", IN, IN, IN], "mismatch", [0]),
    "another size": ([IN, f"{DONE} | all_reduce:9 0", IN, IN], "mismatch", [1]),
    "an expert with no tokens under FSDP": (
        ["| _all_gather_base 0", "| _reduce_scatter_base 0", *["| _all_gather_base 0"] * 2],
        "mismatch",
        [1],
    ),
    "no majority": (["| all_reduce low", "| broadcast low", "", ""], "mismatch", [0, 1]),
    "a message of another size": (["| send 0->1 low", "| recv 1<-0:4 low", "", ""], "mismatch", [0, 1]),
    "a crashed rank": ([IN, IN, IN, None], "no_file", [3]),
    "a straggler beside a lost file": ([IN, DONE, IN, None], "straggler", [1]),
    "queued behind another group": (["| all_reduce low, all_reduce 0", "", *["| all_reduce 0"] * 2], "straggler", [1]),
    "down a pipeline": (["| recv 0<-1 0", "| recv 1<-2 0", "| recv 2<-3 0", DONE], "straggler", [3]),
    "a peer by its place in the group": (["", "| send 0->1 odd", "", ""], "straggler", [3]),
    "a failed GPU": (["| all_reduce low", "all_reduce low | all_reduce 0", *["| all_reduce 0"] * 2], "straggler", [0]),
    "crossed sends": (["| send 0->1 low, recv 0<-1 low", "| send 1->0 low, recv 1<-0 low", "", ""], "cycle", [0, 1]),
    "groups in two orders": (
        ["| all_reduce 0, all_reduce low", "| all_reduce low, all_reduce 0", *["| all_reduce 0"] * 2],
        "cycle",
        [1],
    ),
    "after a batch": ([f"{EXCHANGE.format(0, 1)}, {IN}", f"{EXCHANGE.format(1, 0)}, {IN}", IN, DONE], "straggler", [3]),
    "in a batch": ([f"| {EXCHANGE.format(0, 1)}", "", "", ""], "straggler", [1]),
    "both in a batch": ([f"| {EXCHANGE.format(0, 1)}", f"| {EXCHANGE.format(1, 0)}", "", ""], "undecided", []),
    "all have reached it": ([IN] * 4, "undecided", []),
    "sizes that may differ": ([f"| all_to_all:{rank + 1} 0" for rank in range(4)], "undecided", []),
    "still running": (["| all_reduce 0", DONE, DONE, DONE], "undecided", []),
}


@pytest.mark.parametrize("name", HANGS)
def test_a_hang_gets_its_kind_and_its_culprits(tmp_path, capsys, name):
    by_rank, kind, culprits = HANGS[name]
    hang = explained(capsys, write(tmp_path, by_rank))["hang"]
    assert (hang["kind"], hang["culprits"]) == (kind, culprits), hang["report"]
    assert "train.py:40" in hang["report"] and "c10d" not in hang["report"]


def test_the_docs_show_a_real_report_and_json_gives_the_same(tmp_path, capsys):
    by_rank = ["all_reduce low | all_reduce low, all_reduce 0", "all_reduce low", *["| all_reduce 0"] * 2]
    (tmp_path / "json").mkdir()
    write(tmp_path / "json", by_rank, lambda document: json.dumps(document).encode(), ".json")
    for folder in (write(tmp_path, by_rank), tmp_path / "json"):
        assert run_command(main, [str(folder)]) == 0
        assert capsys.readouterr().out in (launch.ROOT / "docs/debugging.md").read_text(encoding="utf-8")


def test_a_healthy_job_has_no_hang_whatever_stretch_of_the_past_each_rank_keeps(tmp_path, capsys):
    for rank in range(4):
        exchange = EXCHANGE.format(rank, 1 - rank) if rank < 2 else ""
        document = dump(rank, f"all_reduce 0, all_reduce 0, {exchange}, all_reduce {'odd' if rank % 2 else 'even'}")
        (tmp_path / f"dump_{rank}").write_bytes(pickle.dumps(document | {"entries": document["entries"][rank:]}))
    assert explained(capsys, tmp_path) == {"hang": None, "ranks": 4, "absent_ranks": [], "damaged_ranks": []}


def test_the_newer_backends_dumps_are_said_to_hide_a_stuck_batch(tmp_path, capsys):
    def write_as_it_does(by_rank):
        write(tmp_path, by_rank, lambda document: json.dumps(document).replace("nccl:", "nccl2:").encode())
        assert run_command(main, [str(tmp_path)]) == 0
        return capsys.readouterr().out

    batch = "send 0->1 low, recv 0<-1 low"
    assert "a stuck batch cannot be seen" in write_as_it_does([batch, "", "", ""])
    assert "it may be waiting there" in write_as_it_does([batch, *["| all_reduce 0"] * 3])


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_damaged_file_is_named_and_not_accused_and_no_code_runs(tmp_path, capsys):
    path, whole = write(tmp_path, [IN] * 4) / "nccl_trace_rank_2", pickle.dumps(dump(2, IN))
    others = [Runs(tmp_path / "ran"), [], {"version": "3.0"}, dump(2, IN) | {"entries": [{}]}, dump(2, "| send 0->9 0")]
    for data in (b"", whole[:100], b"text", *map(pickle.dumps, others)):
        path.write_bytes(data)
        found = explained(capsys, tmp_path)
        assert (
            found["damaged_ranks"] == [2] and found["hang"]["culprits"] == [] and path.name in found["hang"]["report"]
        )
    assert not (tmp_path / "ran").exists()


def test_names_stay_text(tmp_path, capsys):
    assert run_command(main, [str(write(tmp_path, ["| all\x1b[2Jreduce 0", "", "", ""]))]) == 0
    assert "all\\x1b[2Jreduce" in capsys.readouterr().out


def test_two_jobs_in_one_folder_and_figures_are_refused(tmp_path, capsys):
    assert run_command(main, [str(write(tmp_path, [IN] * 4)), "--perfetto", str(tmp_path / "out")]) == 2
    (tmp_path / "other_1").write_bytes(b"")
    assert run_command(main, [str(tmp_path)]) == 2 and "both name rank 1" in capsys.readouterr().err


GLOO = """
import os, sys, time
from pathlib import Path
os.environ["TORCH_FR_BUFFER_SIZE"] = "100"
import torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, pair = dist.get_rank(), dist.new_group([0, 2])
folders = [Path(sys.argv[1], name) for name in ("healthy", "stuck")]

def dump(folder):
    time.sleep(1)  # for gloo's threads to retire what has ended
    (folder / f"rank_{rank}").write_bytes(torch._C._distributed_c10d._dump_fr_trace())

dist.all_reduce(torch.ones(3))
if rank != 1:
    dist.barrier(pair)
dump(folders[0])
if rank == 0:
    dist.all_reduce(torch.ones(3), group=pair, async_op=True)
if rank != 2:
    dist.all_reduce(torch.ones(5), async_op=True)
dump(folders[1])
while len(list(folders[1].iterdir())) < 3:
    time.sleep(0.1)
time.sleep(0.5)
os._exit(0)
"""


@pytest.mark.long
def test_gloos_own_dumps(tmp_path, capsys):
    for name in ("healthy", "stuck"):
        (tmp_path / name).mkdir()
    (tmp_path / "script.py").write_text(GLOO)
    run_ranks(tmp_path, ["script.py", tmp_path], ranks=3, status=0)
    assert explained(capsys, tmp_path / "healthy")["hang"] is None
    hang = explained(capsys, tmp_path / "stuck")["hang"]
    assert hang["culprits"] == [2] and "the last was barrier" in hang["report"] and "script.py:16" in hang["report"]


def test_a_job_with_a_damaged_file_is_not_called_healthy(tmp_path, capsys):
    (write(tmp_path, ["all_reduce 0"] * 4) / "nccl_trace_rank_2").write_bytes(b"")
    assert run_command(main, [str(tmp_path)]) == 0
    assert capsys.readouterr().out.startswith("undecided, as a file cannot be read")
