"""Show what a job would hold and send on N ranks, without launching it. It takes the training flags.

    python -m mpar.plan --ranks 8
    python -m mpar.plan --ranks 1024 --model llama3-70b --bf16 --seq_len 8192 --global_batch_size 1024 \\
        --recompute --sequence_parallel --flops 4e14 --bandwidth 5e10 --latency 1e-5 --memory 8e10
"""

import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from mpar.errors import UsageError
from mpar.job.describe import job_lines, labelled, mesh_lines
from mpar.job.flags import add_options, given_options
from mpar.job.job import make_job
from mpar.job.options import Options
from mpar.plan.estimate import Hardware, rank_layouts
from mpar.plan.report import Plan, ranking_table
from mpar.sources.models import find_model
from mpar.terminal.cli import Parser, run_command
from mpar.trace.page import write_page

HARDWARE = {
    "flops": "FLOP/s that one rank achieves",
    "bandwidth": "bytes a second out of one rank",
    "latency": "seconds for one hop (default: 0)",
    "ranks_per_node": "with --node_bandwidth",
    "node_bandwidth": "bytes a second for groups that lie within a node",
    "memory": "bytes for one rank; layouts that need more go last",
}


def _hardware(given: dict[str, float]) -> Hardware | None:
    if not given:
        return None
    if not {"flops", "bandwidth"} <= given.keys() or ("ranks_per_node" in given) != ("node_bandwidth" in given):
        raise UsageError("an estimate needs --flops and --bandwidth; --ranks_per_node and --node_bandwidth go together")
    for name, value in given.items():
        if not 0 <= value < math.inf or (value == 0 and name != "latency"):
            raise UsageError(f"--{name} must be a positive number, not {value:g}")
    optional = (
        given.get("latency", 0),
        int(given.get("ranks_per_node", 1)),
        given.get("node_bandwidth"),
        given.get("memory"),
    )
    return Hardware(given["flops"], given["bandwidth"], *optional)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("mpar plan", __doc__)
    parser.add_argument("--ranks", type=int, required=True, metavar="N")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a page too")
    for name, text in HARDWARE.items():
        parser.add_argument(f"--{name}", type=float, metavar="X", help=text)
    add_options(parser)
    arguments = parser.parse(argv)
    hardware = _hardware({name: value for name in HARDWARE if (value := getattr(arguments, name)) is not None})
    given = given_options(arguments)
    options = Options(**given.values)
    job = make_job(options, find_model(options.model, weights=False).config, arguments.ranks)

    plan, lines = Plan(job), job_lines(job)
    ranking = rank_layouts(job, options, hardware) if hardware else []
    tables = [plan.placement_table(), plan.buffer_table(), plan.memory_table(), *plan.message_tables()]
    tables += [ranking_table(ranking, hardware)] if hardware else []
    if arguments.html:
        subtitle = f"{lines['model']}; {lines['batch']}"
        write_page(arguments.html, f"Plan: {lines['layout']}", subtitle, [plan.page_timeline()], plan.coords, tables)
    if arguments.json:
        print(json.dumps(plan.json(ranking)))
        return 0
    head = labelled(lines, mesh_lines(job), (*given.notices, *job.notices))
    print(head, *tables[:2], plan.picture(), *tables[2:], sep="\n\n")
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
