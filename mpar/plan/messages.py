"""The messages of one steady step, from shapes alone. Tests hold them to what a real run's trace shows."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mpar.job.job import Job
from mpar.layout.blocks import shard_range
from mpar.layout.buckets import BucketLayout
from mpar.pipeline.link import MAX_AXES, travels_in_shares


class Message(NamedTuple):
    group: str
    op: str
    why: str
    calls: int
    nbytes: int  # that this rank hands over, in all those calls

    def times(self, count: int) -> "Message":
        return self._replace(calls=self.calls * count, nbytes=self.nbytes * count)


def group_size(job: Job, group: str) -> int:
    return {"world": len(job.mesh.ranks), "tie": 2}.get(group) or job.mesh.degree(group)


class LayerMessages:
    """What each kind of layer sends for one micro-batch. A pair is (forward, backward)."""

    def __init__(self, job: Job) -> None:
        self.job, self.sequence_parallel = job, job.options.sequence_parallel
        self.narrow, self.wide = job.dtype.itemsize, job.wide_dtype.itemsize
        self.partial = 2 * self.wide if job.options.exact else self.wide  # two planes
        self.tokens = job.micro_batch * job.seq_len
        self.padded_share = job.micro_batch * len(shard_range(job.seq_len, job.degrees.tp, 0)) * job.model.hidden

    def gather(self, why: str) -> list[Message]:
        return [Message("tp", "all_gather", why, 1, self.padded_share * self.narrow)] * self.sequence_parallel

    def add_up(self, why: str, itemsize: int) -> list[Message]:
        if self.sequence_parallel:
            return [Message("tp", "reduce_scatter", why, 1, self.job.degrees.tp * self.padded_share * itemsize)]
        return [Message("tp", "all_reduce", why, 1, self.tokens * self.job.model.hidden * itemsize)]

    def split_product(self, why: str) -> list[Message]:
        grid = Message(
            "tp",
            "all_reduce_max",
            "agree on the grid of an exact product",
            1,
            (self.tokens + self.job.model.hidden) * 8,
        )
        return [grid] * self.job.options.exact + self.add_up(why, self.partial)

    def column(self) -> tuple[list[Message], list[Message]]:
        return self.gather("gather the sequence"), self.gather("gather the saved input again") + self.split_product(
            "sum the input's gradient"
        )

    def row(self) -> tuple[list[Message], list[Message]]:
        return self.split_product("sum the partial products"), self.gather("gather the output's gradient")

    def experts(self) -> tuple[list[Message], list[Message]]:
        """If the router spreads tokens evenly."""
        job, ep = self.job, self.job.degrees.dp if self.job.options.use_moe else 1
        values = self.tokens * job.model.top_k * job.model.hidden

        def there_and_back(*whys: str) -> list[Message]:
            moves = [Message("dp", "all_to_all", why, 1, values * self.narrow * (ep - 1) // ep) for why in whys[::2]]
            return moves * (ep > 1) + [Message("tp", "all_reduce", whys[1], 1, values * self.partial)]

        forward = there_and_back(
            "send tokens to their experts", "sum the experts' partial products", "return the experts' outputs"
        )
        backward = there_and_back(
            "send gradients to the experts", "sum the gradient of the experts' input", "return the tokens' gradients"
        )
        return self.gather("gather the sequence") + forward, self.gather("gather the output's gradient") + backward

    def block(self) -> list[Message]:
        layers = [
            self.column(),
            self.row(),
            *([self.experts()] if self.job.model.experts else [self.column(), self.row()]),
        ]
        return [m for forward, backward in layers for m in forward * (1 + self.job.options.recompute) + backward]

    def embedding(self) -> list[Message]:
        return self.add_up("collect the embeddings", self.narrow) + self.gather("gather the embeddings' gradient")

    def head(self) -> list[Message]:
        forward, backward = self.column()
        return [
            *forward,
            Message("tp", "all_reduce_max", "find each token's largest logit", 1, self.tokens * self.wide),
            Message("tp", "all_reduce", "sum the softmax's denominator", 1, self.tokens * self.partial),
            Message("tp", "all_reduce", "fetch the target's logit", 1, self.tokens * self.wide),
            *backward,
        ]

    def link(self, why: str, tp_rank: int) -> list[Message]:
        """Sending one way over a link between stages, and taking in what comes back."""
        job, tp = self.job, self.job.degrees.tp
        length = len(shard_range(job.seq_len, tp, tp_rank)) if self.sequence_parallel else job.seq_len
        shape = (job.micro_batch, length, job.model.hidden)
        nbytes = job.micro_batch * length * job.model.hidden * self.narrow
        if not travels_in_shares(job.features.link, shape, tp):
            return [Message("pp", "exchange", why, 1, nbytes)]
        join = Message("tp", "all_gather", "join the shares from the other stage", 1, nbytes // tp)
        return [Message("pp", "exchange", why, 1, nbytes // tp), join]


def micro_batch_messages(job: Job, at: Mapping[str, int]) -> list[Message]:
    layers, found = LayerMessages(job), []
    for blocks in job.parts_of(at["pp"]).values():
        found += layers.embedding() if blocks.start == 0 else layers.link("send gradient", at["tp"])
        found += [message.times(len(blocks)) for message in layers.block()]
        found += layers.head() if blocks.stop == job.model.layers else layers.link("send activation", at["tp"])
    return [message for message in found if group_size(job, message.group) > 1]


def update_messages(job: Job, at: Mapping[str, int]) -> list[Message]:
    found = [Message("world", "all_reduce", "sum the loss", 1, 8)]
    if job.options.exact:
        found.append(Message("world", "all_reduce", "vote on measuring the exact sums", 1, 8))
        found.append(Message("world", "all_reduce_max", "agree on the grid of the exact norm", 1, 8))
    found += [Message("world", "all_reduce", "sum the squared gradient norm", 1, 16 if job.options.exact else 8)]
    found += [message for bucket in job.buckets(at) for message in _bucket_messages(job, at, bucket)]
    return [message for message in found if group_size(job, message.group) > 1]


def _bucket_messages(job: Job, at: Mapping[str, int], bucket: BucketLayout) -> Iterator[Message]:
    narrow, wide, kind = job.dtype.itemsize, job.wide_dtype.itemsize, bucket.kind
    grad, owned = job.grad_dtype.itemsize, len(bucket.owned(at["sharding"]))
    collect, spread = ("reduce_scatter", "all_gather") if bucket.owner is None else ("reduce", "broadcast")
    if kind.tied:
        yield Message("tie", "all_reduce", "sum the tied weight's gradients", 1, bucket.size * grad)
    if kind.partial_over_tp:
        yield Message("tp", "all_reduce", "sum gradients over the sequence's shares", 1, bucket.size * grad)
    yield Message("sharding", collect, "sum gradients onto their owners", 1, bucket.size * grad)
    if owned and not kind.expert:
        yield Message("dp", "all_reduce", "sum gradients over the replicas", 1, owned * grad)
    yield Message("sharding", spread, "share the updated weights", 1, owned * narrow)
    synced = {
        "grad": owned * grad,
        "param": bucket.size * narrow + owned * wide * (wide != narrow),
        "moment": 2 * owned * wide,
    }
    for what in sorted(job.features.optimizer.sync if kind.replicated else ()):
        yield Message("tp", "broadcast", f"sync_{what}", 1, synced[what] * (at["tp"] == 0))


def step_messages(job: Job, at: Mapping[str, int]) -> list[Message]:
    """One entry for each reason, in order of first use."""
    found = [message.times(job.micro_batches) for message in micro_batch_messages(job, at)]
    sent = sum(message.calls for message in found if message.why == "send activation")
    if announced := {"run": 0, "step": min(sent, 1), "message": sent}[job.features.link.handshake]:
        found.append(
            Message("pp", "exchange", "announce the activation's shape", 1, 8 * (1 + MAX_AXES)).times(announced)
        )
    totals: dict[tuple[str, ...], Message] = {}
    for message in found + update_messages(job, at):
        so_far = totals.get(message[:3], message.times(0))
        totals[message[:3]] = message._replace(
            calls=so_far.calls + message.calls, nbytes=so_far.nbytes + message.nbytes
        )
    return list(totals.values())
