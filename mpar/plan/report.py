"""A job's plan, as data, as tables, and as a picture of its schedule."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from mpar.job.footprint import footprint, peak_activations
from mpar.job.job import Job
from mpar.layout.buckets import BucketLayout
from mpar.pipeline.simulate import simulate
from mpar.plan.estimate import Estimate, Hardware
from mpar.plan.messages import step_messages
from mpar.terminal.tables import Table, size_text

SHOWN_BUCKETS, SHOWN_LAYOUTS, PICTURE_WIDTH = 12, 10, 110


class Plan:
    def __init__(self, job: Job) -> None:
        self.job, self.timeline = job, simulate(job.schedule())
        self.coords = {rank: job.mesh.coords(rank) for rank in job.mesh.ranks}
        activations = [peak_activations(job, stage) for stage in range(job.degrees.pp)]
        self.memory = [footprint(job, at, activations[at["pp"]]) for at in self.coords.values()]
        self.messages = [step_messages(job, at) for at in self.coords.values()]
        self.stage_leaders = job.mesh.group(0, "pp")

    @cached_property
    def tensors(self) -> dict[str, dict[str, Any]]:
        job = self.job
        found: dict[str, dict[str, Any]] = {
            part.name: {"shape": part.shape, "dims_mapping": spec.dims_mapping(job.mesh.names), "stages": []}
            for spec in job.specs
            for part in spec.parts
        }
        for stage in range(job.degrees.pp):
            for name in {part.name for spec in job.specs_of(stage) for part in spec.parts}:
                found[name]["stages"].append(stage)
        return found

    def _used(self, bucket: BucketLayout) -> list[int]:
        return [math.prod(spec.local_shape(self.job.degrees.tp, 0)) for spec in bucket.specs]

    def json(self, ranking: Sequence[Estimate]) -> dict[str, Any]:
        job = self.job
        buffers = [
            [
                {
                    "size": b.size,
                    "owner": b.owner,
                    "tensors": [s.name for s in b.specs],
                    "offsets": b.offsets[:-1],
                    "sizes": self._used(b),
                }
                for b in job.buckets(self.coords[rank])
            ]
            for rank in self.stage_leaders
        ]
        return {
            "layout": job.layout(),
            "mesh": job.mesh.grid.tolist(),
            "parameters": job.size,
            "layers": [
                [i for blocks in job.parts_of(stage).values() for i in blocks] for stage in range(job.degrees.pp)
            ],
            "tensors": self.tensors,
            "buffers": buffers,
            "schedule": [[str(slot.work) for slot in slots] for slots in self.timeline.stages],
            "bubble": self.timeline.bubble,
            "memory": [found._asdict() | {"persistent": found.persistent} for found in self.memory],
            "messages": [[message._asdict() for message in self.messages[rank]] for rank in self.stage_leaders],
            "bytes_per_step": [sum(message.nbytes for message in messages) for messages in self.messages],
            "estimates": [{**e._asdict(), "job": e.job.layout(), "seconds": e.seconds} for e in ranking],
            "notices": job.notices,
        }

    def placement_table(self) -> Table:
        """Layers are alike, so each tensor of a layer is listed once."""
        counts, rows = Counter[str](), {}
        for name, tensor in self.tensors.items():
            counts[pattern := re.sub(r"\.\d+\.", ".*.", name)] += 1
            shape = zip(tensor["shape"], tensor["dims_mapping"], strict=True)
            split = ", ".join(f"{n}/tp" if axis >= 0 and self.job.degrees.tp > 1 else str(n) for n, axis in shape)
            where = "its layer's" if "*" in pattern else ", ".join(map(str, tensor["stages"]))
            rows[pattern] = (
                f"[{split}]",
                where + ", experts over dp" * (".experts." in name and self.job.options.use_moe),
            )
        return Table("Tensors", ("name", ">count", "shape", "stage"), [(n, counts[n], *row) for n, row in rows.items()])

    def buffer_table(self) -> Table:
        buckets, rows = self.job.buckets(self.coords[0]), []
        for bucket in buckets[:SHOWN_BUCKETS]:
            owner = f"{len(bucket.owned(0)):,} on each" if bucket.owner is None else f"shard {bucket.owner}"
            first = bucket.specs[0].name + f" and {len(bucket.specs) - 1} more" * (len(bucket.specs) > 1)
            kind = ", ".join(name for name, on in bucket.kind._asdict().items() if on)
            rows.append((f"{bucket.size:,}", f"{bucket.size - sum(self._used(bucket)):,}", owner, kind, first))
        shown = f", the first {SHOWN_BUCKETS} of {len(buckets)}" * (len(buckets) > SHOWN_BUCKETS)
        title = f"ZeRO-1 {self.job.layout()['zero']} buffers of rank 0{shown}"
        return Table(title, (">elements", ">padding", "updated by", "kind", "holds"), rows)

    def memory_table(self) -> Table:
        rows = []
        for stage in range(self.job.degrees.pp):
            rank = max((r for r, at in self.coords.items() if at["pp"] == stage), key=lambda r: sum(self.memory[r]))
            sent = sum(message.nbytes for message in self.messages[rank])
            rows.append((stage, rank, *map(size_text, (*self.memory[rank], sum(self.memory[rank]), sent))))
        head = (
            ">stage",
            ">rank",
            ">weights",
            ">gradients",
            ">optimizer",
            ">activations (estimate)",
            ">total",
            ">sends a step",
        )
        return Table("Memory of each stage's fullest rank", head, rows)

    def message_tables(self) -> list[Table]:
        note = ", if tokens spread evenly over the experts" * bool(self.job.model.experts)
        return [
            Table(
                f"One step's messages from rank {rank} (stage {self.coords[rank]['pp']}){note}",
                ("reason", "group", "call", ">calls", ">bytes"),
                [(m.why, m.group, m.op, m.calls, size_text(m.nbytes)) for m in self.messages[rank]],
            )
            for rank in dict.fromkeys((self.stage_leaders[0], self.stage_leaders[-1]))
            if self.messages[rank]
        ]

    def picture(self) -> str:
        length = self.timeline.length
        width = 3 if 3 * length <= PICTURE_WIDTH else 1
        lines = [
            f"Schedule: {self.job.options.schedule}, idle {self.timeline.bubble:.1%} of the time if b takes twice f's"
        ]
        for stage, slots in enumerate(self.timeline.stages):
            cells = [".".ljust(width)] * length
            for work, start, end in slots:
                cells[start:end] = [str(work)[:width].ljust(width), "-".ljust(width)][: work.ticks]
            text = "".join(cells)
            lines.append(f"  stage {stage:<3}{text[:PICTURE_WIDTH].rstrip()}{' etc.' * (len(text) > PICTURE_WIDTH)}")
        return "\n".join(lines)

    def page_timeline(self) -> dict[str, Any]:
        slots = {slot.work: (stage, slot) for stage, own in enumerate(self.timeline.stages) for slot in own}
        lanes: list[tuple[str, str, list[Any]]] = [(f"stage {stage}", "", []) for stage in range(self.job.degrees.pp)]
        arrows = []
        for work, (stage, slot) in slots.items():
            kind, blocks = "backward" if work.backward else "forward", self.job.parts[work.part]
            details = [f"{kind} of micro-batch {work.micro}", f"layers {blocks[0]} to {blocks[-1]}"]
            lanes[stage][2].append((kind, str(work).upper(), slot.start, slot.end, details))
            if work.source in slots:
                arrows.append((slots[work.source][0], slots[work.source][1].end, stage, slot.start))
        label = f"{self.job.options.schedule}, {self.timeline.bubble:.1%} idle"
        return {"label": label, "unit": "ticks", "lanes": lanes, "arrows": arrows}


def ranking_table(ranking: Sequence[Estimate], hardware: Hardware) -> Table:
    rows = [
        (
            e.job.degrees,
            f"{e.job.micro_batches} x {e.job.micro_batch}",
            *(f"{seconds:.3g}" for seconds in (e.seconds, e.compute, e.communication, e.bubble)),
            size_text(e.memory) + " (too much)" * (e.memory > (hardware.memory or e.memory)),
        )
        for e in ranking[:SHOWN_LAYOUTS]
    ]
    head = ("layout", "micro-batches", ">seconds", ">compute", ">messages", ">bubble", ">memory")
    title = f"Estimated step time, without overlap: the best {len(rows)} of {len(ranking)} valid layouts"
    return Table(title, head, [(str(row[0]), *row[1:]) for row in rows])
