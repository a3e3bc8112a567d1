import sys

import numpy as np

from mpar.arrays import checksum, to_host
from mpar.layout.blocks import tiling_fault
from mpar.trainer import Observer

DEVICE_COUNTS = ("synchronisations", "launches", "unaligned")  # that the double of CuPy keeps


class Probe(Observer):
    """Records one rank's view of a run: each step's calls, spans and samples, its arrays, and its blocks of tensors."""

    def __init__(self):
        self.seen = {
            "blocks": [],
            "events": {},
            "samples": {},
            "lengths": {},
            **{name: {} for name in DEVICE_COUNTS},
            "grads_held": [],
        }
        self.events = None

    def run_started(self, trainer):
        self.trainer, self.first_step = trainer, trainer.progress.step + 1

    def _note(self, event, **details):
        if self.events is not None:
            self.events.append({"event": event, **details})

    def _device_counts(self):
        state = getattr(sys.modules.get("cupy"), "_state", None)
        return {name: getattr(state, name, 0) for name in DEVICE_COUNTS}

    def span_started(self, span):
        if span.name == "step":
            self.events = self.seen["events"][span.step] = []
            self.before = self._device_counts()
        self._note("span", name=span.name, micro=span.micro, chunk=span.chunk)
        if span.name == "forward":
            self.seen["grads_held"].append(any(bucket.grad is not None for bucket in self.trainer.optimizer.buckets))

    def span_finished(self, span):
        self._note("end of span", name=span.name, micro=span.micro)
        if span.name == "step":
            self.events = None
            for name, count in self._device_counts().items():
                self.seen[name][span.step] = count - self.before[name]

    def call_started(self, call):
        details = {key: getattr(call, key) for key in ("op", "why", "nbytes", "dtype", "shape")}
        self._note("start", group=call.group.name, id=id(call), **details)

    def call_awaited(self, call):
        self._note("wait", id=id(call))

    def gradients_ready(self, trainer, batches):
        step = batches[0].step
        self.seen["samples"][step] = {row: int(i) for b in batches for row, i in zip(b.rows, b.sample_ids, strict=True)}
        self.seen["grad_scale"] = batches[0].grad_scale
        self.seen["lengths"][step] = [batch.length for batch in batches]
        arrays = [
            (
                b.own_data if b.data is None else b.data,
                b.own_grad if b.grad is None else b.grad,
                *b.state.values(),
                *[b.master] * b.has_master,
            )
            for b in trainer.optimizer.all_buckets
        ]
        self.seen["persistent_bytes"] = sum(array.nbytes for bucket in arrays for array in bucket if array is not None)
        if step == self.first_step:
            self._keep(trainer.optimizer.shards("grad", "grad/", once=True), 1 / batches[0].grad_scale)

    def run_finished(self, trainer):
        optimizer = trainer.optimizer
        for what, prefix in (("master", "param/"), *((kind, f"{kind}/") for kind in trainer.job.groups.kinds)):
            self._keep(optimizer.shards(what, prefix, once=True))
            self.seen[what] = {(s.name, s.box): checksum(to_host(s.data)) for s in optimizer.shards(what)}
        self.seen["data"] = {(s.name, s.box): checksum(to_host(s.data)) for s in optimizer.shards("data")}
        self.seen["state_on_host"] = all(isinstance(a, np.ndarray) for b in optimizer.buckets for a in b.state.values())
        self.seen["notices"] = trainer.ops.notices
        self.seen["matrices"] = optimizer.matrices and sum(bool(each.worked) for each in optimizer.matrices.rounds)
        self.seen["updates"] = optimizer.updates
        self.seen["padding_is_zero"] = all(
            np.count_nonzero(to_host(b.state[name])) == sum(np.count_nonzero(to_host(s.data)) for s in b.shards(name))
            for b in optimizer.buckets
            for name in b.state
        )

    def _keep(self, shards, factor=1):
        for shard in shards:
            values = np.array(to_host(shard.data))
            if values.size:
                self.seen["blocks"].append(
                    (shard.name, shard.shape, shard.box, values if factor == 1 else values.astype(float) * factor)
                )


def whole_tensors(ranks):
    """From each rank's `Probe.seen`. Their blocks must cover every element once."""
    by_name, tensors = {}, {}
    for name, shape, box, values in (block for seen in ranks for block in seen.pop("blocks")):
        by_name.setdefault((name, shape, values.dtype), []).append((box, values))
    for (name, shape, dtype), blocks in by_name.items():
        assert name not in tensors and not tiling_fault(shape, [box for box, _ in blocks]), name
        tensors[name] = np.empty(shape, dtype)
        for box, values in blocks:
            tensors[name][box.slices] = values
    return tensors
