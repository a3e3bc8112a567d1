"""For each exercise: another right answer, and two typical wrong ones with the reason that the grader must give.

An answer is the reference's file with some text replaced.
"""

# ruff: noqa: E501  (an answer's lines stand as they are in its file)

SUM_DX = "self.tp.Allreduce(MPI.IN_PLACE, dx)"
SUM_Y = "self.tp.Allreduce(MPI.IN_PLACE, y)  # each rank has summed"
SCATTER = "self.dp.Reduce_scatter_block(self.grad, self.own_grad)"
GATHER = "self.dp.Allgather(MPI.IN_PLACE, self.data)"
NORM = "math.sqrt(world.allreduce(own_squares))"
FILL = "    # Fill the pipeline"
RING_SUM = "    # A reduce-scatter."
PEAK = "    peak = np.full("
HOP = "            k, v = pass_on(ring, k), pass_on(ring, v)\n        scores"
ONE_AT_A_TIME = """    for batch in batches:
        y = stage.forward(link.recv_forward(), batch)
        link.send_forward(y)
        loss += y if stage.is_last else 0
        link.send_backward(stage.backward(link.recv_backward()))
    return loss
"""
GPIPE = ONE_AT_A_TIME.replace("        link.send_backward(", "    for batch in batches:\n        link.send_backward(")
PASS_THE_WHOLE = """    terms = {me: x.copy()}
    for turn in range(1, ranks):
        terms[(me - turn) % ranks] = np.empty_like(x)
        comm.Sendrecv(terms[me], dest=(me + turn) % ranks, recvbuf=terms[(me - turn) % ranks], source=(me - turn) % ranks)
    x[:] = sum(terms[rank] for rank in range(ranks))
    return
"""
STRAIGHT_TO_THE_OWNER = """    terms = [np.empty_like(shares[me]) for _ in range(ranks)]
    others = [rank for rank in range(ranks) if rank != me]
    MPI.Request.Waitall([comm.Isend(shares[r], r) for r in others] + [comm.Irecv(terms[r], r) for r in others])
    shares[me] += sum(terms[rank] for rank in others)
    MPI.Request.Waitall([comm.Isend(shares[me], r) for r in others] + [comm.Irecv(shares[r], r) for r in others])
    return
"""
COLLECT = """    blocks = [(k, v)]
    for _ in range(ring.size - 1):
        blocks.append((pass_on(ring, blocks[-1][0]), pass_on(ring, blocks[-1][1])))
"""
FROM_BLOCKS = "            k, v = blocks[hop]\n        scores"
ALL_GATHER = "    blocks = ring.allgather((k, v))\n    blocks = [blocks[(ring.rank - hop) % ring.size] for hop in range(ring.size)]\n"

RIGHT = {
    "column-parallel": {SUM_DX: "dx = self.tp.allreduce(dx)"},
    "row-parallel": {SUM_Y: "self.tp.Iallreduce(MPI.IN_PLACE, y).Wait()  #"},
    "embedding": {"y = one_hot @ self.table.data": "y = self.table.data[one_hot.argmax(1)] * one_hot.any(1)[:, None]"},
    "cross-entropy": {
        "        tp.Allreduce(MPI.IN_PLACE, total)\n": "",
        "tp.Allreduce(MPI.IN_PLACE, target_logit)": "tp.Allreduce(MPI.IN_PLACE, both := np.stack([total, target_logit]))"
        "; total, target_logit = both",
    },
    "replica-sum": {
        SCATTER: "self.dp.Alltoall(self.grad, terms := np.empty_like(self.grad))"
        "; self.own_grad = terms.reshape(self.dp.size, -1).sum(0)"
    },
    "zero-buffer": {"math.ceil(size / grid.dp.size)": "16 * math.ceil(size / grid.dp.size / 16)"},
    "gradient-norm": {NORM: "(world.Allreduce(MPI.IN_PLACE, x := np.array([own_squares])), x[0] ** 0.5)[1]"},
    "1f1b": {
        "self.pp.Sendrecv(y, dest=self.next, recvbuf=dy, source=self.next)": "MPI.Request.Waitall("
        "[self.pp.Isend(y, self.next), self.pp.Irecv(dy, self.next)])",
        "import numpy as np": "import numpy as np\nfrom mpi4py import MPI",
    },
    "step": {"own_loss if grid.tp.rank == 0 else 0.0)": "own_loss) / grid.tp.size"},
    "saving": {'f"tp{grid.tp.rank:02}_pp{grid.pp.rank:02}_dp{grid.dp.rank:02}.': 'f"rank{world.rank}.'},
    "resharding": {"number % grid.replica.size for": "0 for"},
    "ring-all-reduce": {RING_SUM: STRAIGHT_TO_THE_OWNER + RING_SUM},
    "ring-attention": {HOP: "            k, v = pass_on(ring, np.stack([k, v]))\n        scores"},
    "zero3": {"self.own_grad += summed": "self.own_grad = self.own_grad + summed"},
}

# The edits, the kind of fault, and words of the feedback.
WRONG = {
    "column-parallel": [
        ({SUM_DX: "pass"}, "numbers", "of model.norm, in step 1\nlikely cause: ranks that should have the same"),
        (
            {SUM_DX: "", "dx += dy @ weight.data": "dx += self.tp.allreduce(dy @ weight.data)"},
            "messages",
            "makes 2, so some",
        ),
    ],
    "row-parallel": [
        ({SUM_Y: "#"}, "numbers", "the output of model.layers.0.self_attn"),
        ({"return dy @ self.w": "self.tp.Allreduce(dy, dy * 0); return dy @ self.w"}, "messages", "this is needless"),
    ],
    "embedding": [
        ({"self.table.grad += one_hot": "self.table.grad[:] = one_hot"}, "numbers", "model.embed_tokens.weight"),
        ({"self.grid.tp.Allreduce(MPI.IN_PLACE, y)": ""}, "numbers", "the output of model.embed_tokens"),
    ],
    "cross-entropy": [
        ({"tp.Allreduce(MPI.IN_PLACE, peak, op=MPI.MAX)": ""}, "numbers", "is the loss"),
        ({"/ target_count\n": "/ int(has_target.sum())\n"}, "numbers", "is the loss"),
    ],
    "replica-sum": [
        ({SCATTER: f"{SCATTER}; self.own_grad /= self.dp.size"}, "numbers", "likely cause"),
        ({SCATTER: "self.own_grad[:] = self.dp.allreduce(self.grad)[self.owned]"}, "messages", "bytes on the wire"),
    ],
    "zero-buffer": [
        ({GATHER: ""}, "numbers", "keeps the stretch"),
        ({"self.updates = 0": "self.updates = 0; self.moments = xp.zeros((2, padded_size), 'f')"}, "memory", "whole"),
        (
            {"min(1.0, MAX_GRAD_NORM / (norm + CLIP_EPSILON))": "MAX_GRAD_NORM / (norm + CLIP_EPSILON)"},
            "numbers",
            "Adam",
        ),
    ],
    "gradient-norm": [
        ({"self.own_grad * self.counts_in_norm": "self.own_grad"}, "numbers", "the gradient's norm"),
        ({NORM: "math.sqrt(self.dp.allreduce(own_squares))"}, "numbers", "the gradient's norm"),
    ],
    "1f1b": [
        ({FILL: GPIPE + FILL}, "memory", "GPipe"),
        (
            {
                "self.pp.Sendrecv(y, dest=self.next, recvbuf=dy, source=self.next)": "self.pp.Send(y, self.next)"
                "; self.pp.Recv(dy, self.next)",
                "self.pp.Sendrecv(dx, dest=self.previous, recvbuf=x, source=self.previous)": "self.pp.Send(dx, "
                "self.previous); self.pp.Recv(x, self.previous)",
            },
            "hang",
            "a cycle",
        ),
        ({FILL: ONE_AT_A_TIME + FILL}, "memory", "stand idle"),
    ],
    "step": [
        ({"micro_targets, target_count)": "micro_targets, int((micro_targets != IGNORE).sum()))"}, "numbers", "loss"),
        ({"own_loss if grid.tp.rank == 0 else 0.0": "own_loss"}, "numbers", "is the loss"),
    ],
    "saving": [
        ({" or parameter.is_extra_copy": ""}, "numbers", "each element once"),
        (
            {"world.gather(entries, root=0)": "world.gather(entries, root=0); world.gather(arrays)"},
            "messages",
            "needless",
        ),
    ],
    "resharding": [
        ({'optimizer.updates = index["step"]': ""}, "numbers", "in step 2"),
        ({"if is_first_replica and reader_of[file] == grid.replica.rank": "if True"}, "messages", "read each once"),
        ({"    # 3. Broadcast.": "    world.Barrier()"}, "messages", "needs no barrier"),
    ],
    "ring-all-reduce": [
        ({RING_SUM: PASS_THE_WHOLE + RING_SUM}, "messages", "bytes on the wire"),
        ({"np.array_split(x, ranks)": "np.split(x[: len(x) // ranks * ranks], ranks)"}, "numbers", "do not divide"),
    ],
    "ring-attention": [
        ({PEAK: ALL_GATHER + PEAK, HOP: FROM_BLOCKS}, "messages", "calls a collective"),
        ({PEAK: COLLECT + PEAK, HOP: FROM_BLOCKS}, "memory", "as an all-gather does"),
        ({"weighted * shrink": "weighted"}, "numbers", "rescaled"),
    ],
    "zero3": [
        ({"        self.free()\n        return y": "        return y"}, "memory", "ZeRO-1"),
        ({"self.own_grad += summed": "self.own_grad[:] = summed"}, "numbers", "the gradient of"),
    ],
}
