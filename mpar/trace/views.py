"""A trace as a table, as a page's timelines, and as Perfetto's JSON."""

from typing import Any

from mpar.comm.wire import formula
from mpar.terminal.tables import Table, size_text
from mpar.trace.reader import Event, Trace

PAGE_STEPS = 5  # the last ones; Perfetto gets them all
SPAN_KINDS = {"forward": "forward", "optimizer": "optimizer", "reduce": "optimizer"}
SPAN_KINDS |= dict.fromkeys(("backward", "input gradient", "weight gradient"), "backward")


def tables(summary: dict[str, Any]) -> list[Table]:
    scope = "the whole trace" if summary["step"] is None else f"step {summary['step']}"
    rows = [
        (
            m["why"],
            m["group"],
            m["op"],
            m["calls"],
            size_text(m["wire_bytes"]),
            formula(m["op"], m["group_size"]),
            size_text(m["bytes"]),
            f"{m['wait_seconds'] * 1000:.1f}",
            m["source"],
        )
        for m in sorted(summary["messages"], key=lambda m: -m["wire_bytes"])
    ]
    head = ("reason", "group", "call", ">calls", ">wire bytes", "formula", ">bytes given", ">ms waited", "line")
    found = [Table(f"Messages of {scope}, summed over the ranks", head, rows)]
    if summary["unfinished"]:
        keys = ("rank", "why", "group", "op", "source")
        stuck = [[call[key] for key in keys] for call in summary["unfinished"]]
        found.append(Table("Calls that never finished", (">rank", "reason", "group", "call", "line"), stuck))
    return found


def _details(call: Event) -> list[str]:
    what = call.what
    lines = [what["why"], f"{what['op']} on {what['group']} {what['ranks'][:16]}: {size_text(what['nbytes'])}"]
    lines += [f"{what['dtype']}{what['shape']}"] * bool(what["dtype"])
    for side, word in (("sends", "to"), ("recvs", "from")):
        lines += [f"{t['dtype']}{t['shape']} {word} rank {t['peer']}" for t in what[side]]
    return [*lines, *[f"micro-batch {call.micro}"] * (call.micro is not None), what["source"]]


def _place(coords: dict[str, int], trace: Trace) -> str:
    varying = [axis for axis in coords if any(other.get(axis) for other in trace.coords.values())]
    return " ".join(f"{axis.replace('sharding', 'shard')} {coords[axis]}" for axis in varying)


def timeline(trace: Trace, step: int | None) -> dict[str, Any]:
    spans = [
        s for s in trace.spans if step in (None, s.step) and s.what["name"] != "step" and "/" not in s.what["name"]
    ]
    calls = trace.calls_of(step)
    times = [time for event in spans + calls for time in (event.start, event.end) if time] or [0.0]
    origin, last = min(times), max(times) + (max(times) - min(times)) / 20

    def ms(time: float | None) -> float:
        return round(((time or last) - origin) * 1000, 3)

    # A replica's stages go next to each other, so that the arrows are short.
    def lane(rank: int) -> list[int]:
        at = {"cp": 0, **trace.coords[rank]}
        return [at.get(axis, rank) for axis in ("dp", "sharding", "cp", "tp", "pp")]

    order = sorted(trace.coords, key=lane)
    boxes: dict[int, list[Any]] = {rank: [] for rank in order}
    for span in spans:
        name = span.what["name"]
        kind = SPAN_KINDS.get(name, "other")
        label = name if span.micro is None else f"{name[0].upper()}{span.micro}"
        where = "" if span.micro is None else f" of micro-batch {span.micro}, part {span.chunk} of the model"
        boxes[span.rank].append(
            (kind, label, ms(span.start), ms(span.end), [name + where, f"{ms(span.end) - ms(span.start):.2f} ms"])
        )
    for call in calls:
        waits = call.waits
        if len(waits) == 2 and waits[1][0] - waits[0][1] < 1e-4:
            waits = [(waits[0][0], waits[1][1])]
        boxes[call.rank] += [
            ("waiting", "", ms(a), ms(b), [*_details(call), f"{(b - a) * 1000:.2f} ms"]) for a, b in waits
        ]
        if call.end is None:
            boxes[call.rank].append(("unfinished", "", ms(call.start), ms(None), [*_details(call), "never finished"]))
    arrows = [
        (order.index(sent.rank), ms(sent.start), order.index(received.rank), ms(received.end))
        for sent, received in trace.transfers()
        if step in (None, sent.step) and sent.what["op"] == "exchange" and received.end
    ]
    lanes = [(f"rank {rank}", _place(trace.coords[rank], trace), boxes[rank]) for rank in order]
    return {"label": "whole trace" if step is None else f"step {step}", "unit": "ms", "lanes": lanes, "arrows": arrows}


def timelines(trace: Trace) -> list[dict[str, Any]]:
    return [timeline(trace, step) for step in trace.steps[-PAGE_STEPS:]] or [timeline(trace, None)]


def perfetto(trace: Trace) -> dict[str, Any]:
    """Chrome's trace format. A call's slices are the times that it held the rank up, so they nest in the spans."""
    times = [time for event in trace.spans + trace.calls for time in (event.start, event.end) if time] or [0.0]
    origin, last = min(times), max(times)

    def at(event: Event, time: float, phase: str, name: str, **more: Any) -> dict[str, Any]:
        return {"name": name, "ph": phase, "pid": event.rank, "tid": 0, "ts": (time - origin) * 1e6, **more}

    def held(event: Event, start: float, end: float | None, name: str, category: str) -> dict[str, Any]:
        details = {**event.what, "step": event.step, "micro_batch": event.micro, "finished": event.end is not None}
        return at(event, start, "X", name, cat=category, dur=((end or last) - start) * 1e6, args=details)

    events = [
        {"name": "process_name", "ph": "M", "pid": rank, "args": {"name": f"rank {rank} {_place(coords, trace)}"}}
        for rank, coords in trace.coords.items()
    ]
    events += [held(span, span.start, span.end, span.what["name"], "span") for span in trace.spans]
    for call in trace.calls:
        waits = call.waits if call.end else [(call.start, last)]
        events += [held(call, start, end, call.what["why"], call.what["op"]) for start, end in waits]
    for number, (sent, received) in enumerate(trace.transfers()):
        if received.awaited:
            events.append(at(sent, sent.start, "s", "message", cat="message", id=number))
            events.append(at(received, received.awaited, "f", "message", cat="message", id=number, bp="e"))
    return {"traceEvents": events, "displayTimeUnit": "ms"}
