"""A job in a few lines, as a run, a plan and a trace introduce it."""

from collections.abc import Iterable, Mapping, Sequence

from mpar.job.job import Job
from mpar.layout.mesh import replica_index
from mpar.terminal.tables import count_text

MESH_ROWS = 16


def job_lines(job: Job) -> dict[str, str]:
    model, options = job.model, job.options
    experts = f", {model.experts} experts" * bool(model.experts)
    details = [f"ZeRO-1 {job.layout()['zero']}"] * (job.degrees.sharding > 1) + [str(options.schedule)] * (
        job.degrees.pp > 1
    )
    return {
        "model": f"{options.model}: {model.family}, {model.layers} layers, hidden {model.hidden}{experts}, "
        f"{count_text(job.size)} parameters, {'exact ' * options.exact}{job.dtype.name}",
        "batch": f"{job.global_batch} samples of {job.seq_len} tokens = {job.degrees.replicas} replicas "
        f"x {job.micro_batches} micro-batches x {job.micro_batch}",
        "layout": ", ".join([str(job.degrees), *details]),
    }


def mesh_lines(job: Job) -> list[str]:
    """A row for each data replica and a column for each stage. A cell is a tp group."""

    def span(values: range | tuple[int, ...]) -> str:
        regular = len(values) > 2 and tuple(values) == tuple(range(values[0], values[-1] + 1))
        return f"{values[0]}-{values[-1]}" if regular else ",".join(map(str, values))

    mesh, stages = job.mesh, range(job.degrees.pp)
    rows = {-1: ["", *(f"layers {','.join(span(b) for b in job.parts_of(stage).values())}" for stage in stages)]}
    for rank in mesh.ranks:
        at = mesh.coords(rank)
        if at["tp"] == 0 and (replica := replica_index(mesh, rank)) < MESH_ROWS:
            row = rows.setdefault(replica, [f"dp {at['dp']} shard {at['sharding']}", *[""] * len(stages)])
            row[1 + at["pp"]] = f"rank{'s' * (job.degrees.tp > 1)} {span(mesh.group(rank, 'tp'))}"
    widths = [max(map(len, column)) for column in zip(*rows.values(), strict=True)]
    lines = ["   ".join(map(str.ljust, rows[number], widths)).rstrip() for number in sorted(rows)]
    return lines + [f"and {job.degrees.replicas - MESH_ROWS} more replicas"] * (job.degrees.replicas > MESH_ROWS)


def labelled(lines: Mapping[str, str], indented: Sequence[str] = (), notices: Iterable[str] = ()) -> str:
    pairs = [*lines.items(), *(("", line) for line in indented), *(("note", notice) for notice in notices)]
    return "\n".join(f"{label:8}{line}" for label, line in pairs)
