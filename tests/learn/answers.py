"""For each exercise: other right answers, and wrong ones with the reason that the grader must give.

An answer is the reference's file with some text replaced. CI takes the first of each list.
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

BOTH_WAYS = """    for half, way in zip(np.array_split(x, 2), (1, -1)):
        shares, after, before = np.array_split(half, ranks), (me + way) % ranks, (me - way) % ranks
        for turn in range(2 * ranks - 2):
            incoming = shares[(me - way * (turn + 1)) % ranks]
            arrived = np.empty_like(incoming)
            MPI.Request.Waitall([comm.Isend(shares[(me - way * turn) % ranks], after), comm.Irecv(arrived, before)])
            incoming[:] = arrived + incoming if turn < ranks - 1 else arrived
    return
"""
WRITE = """    with together():  # so no rank goes on until every file is on the disk
        write_new_file(folder / file, safetensors.numpy.save(arrays))
"""
INDEX = "            write_index(folder, entries_by_rank, optimizer.updates)\n"
WITH_MPI = {"import numpy as np": "import numpy as np\nfrom mpi4py import MPI"}
CROSS_DOWN = "self.pp.Sendrecv(y, dest=self.next, recvbuf=dy, source=self.next)"
CROSS_UP = "self.pp.Sendrecv(dx, dest=self.previous, recvbuf=x, source=self.previous)"
SCATTER_ROWS = """own = share(self.vocab, self.grid.tp.rank, self.grid.tp.size); has = one_hot.any(1)
        self.table.grad[one_hot.argmax(1)[has]] += dy[has]"""
DOWN_AND_BACK = """    if me > 0:
        comm.Recv(arrived := np.empty_like(x), before)
        x += arrived
    if me < ranks - 1:
        comm.Send(x, after)
        comm.Recv(x, after)
    if me > 0:
        comm.Send(x, before)
    return
"""
GATHER_ENTRIES = "    entries_by_rank: Any = world.gather(entries, root=0)\n    with together():\n"
LOSS = "        peak = logits.max(axis=-1, keepdims=True)  # [tokens, 1]\n"
ONE_ALL_GATHER = """        own = share(self.vocab, tp.rank, tp.size)
        rows = np.flatnonzero((own.start <= targets) & (targets < own.stop))
        columns = targets[rows] - own.start
        mine = np.zeros((2, len(targets)))
        mine[0] = np.logaddexp.reduce(logits.astype(np.float64), axis=1)
        mine[1, rows] = logits[rows, columns]
        tp.Allgather(mine, everyones := np.empty((tp.size, *mine.shape)))
        log_total, weight = np.logaddexp.reduce(everyones[:, 0]), (targets != IGNORE) / target_count
        gradient = np.exp(logits - log_total[:, None])
        gradient[rows, columns] -= 1
        self.saved.append((np.float32(gradient * weight[:, None]), 0, 1))
        return (log_total - everyones[:, 1].sum(0)) @ weight
"""
NO_SENDRECV = """    stages, me, count = grid.pp.size, grid.pp.rank, len(batches)
    ahead, todo, posted = min(stages - me, count), iter(batches), None
    for letter in "F" * ahead + "BF" * (count - ahead) + "B" * ahead:
        source, dest = (me - 1, me + 1) if letter == "F" else (me + 1, me - 1)
        message = None
        if 0 <= source < stages:
            grid.pp.Recv(message := np.empty(link.shape, np.float32), source)
        if posted:
            posted.Wait()
        result = stage.forward(x=message, batch=next(todo)) if letter == "F" else stage.backward(message)
        posted = grid.pp.Issend(result, dest) if 0 <= dest < stages else None
        loss += result if letter == "F" and stage.is_last else 0
    if posted:
        posted.Wait()
    return loss
"""
ROWS = "    # From the index, every rank works out where every piece will be.\n"
BY_A_SUM = """    whole = np.zeros(tensor["shape"], np.float32)
    for entry in tensor["blocks"]:
        if reader_of[entry["file"]] == replica.rank:
            whole[tuple(slice(a, a + n) for a, n in zip(entry["offset"], entry["shape"]))] = arrays[entry["key"]]
    replica.Allreduce(MPI.IN_PLACE, whole)
    return whole
"""
ALL_AT_ONCE = """    whole = np.zeros(tensor["shape"], np.float32)
    for entry in tensor["blocks"]:
        whole[tuple(slice(a, a + n) for a, n in zip(entry["offset"], entry["shape"]))] = arrays[entry["key"]]
    return whole
"""
PASS_A_TOTAL = "comm.Sendrecv(outgoing, dest=after, recvbuf=incoming, source=before)"
POST_A_TOTAL = "sent = comm.Isend(outgoing, after); comm.Recv(incoming, before)"
KEEP_SHARE = "                buffers[prefix][place] = whole[parameter.box].ravel()\n"
SHARES_AT_THE_END = """                wanted[name] = (buffers[prefix][place], whole[parameter.box])
        for target, share in wanted.values():
            target[:] = share.ravel()
"""
BACKWARD = "    scale = 1 / math.sqrt(q.shape[-1])\n"
QUERIES_TRAVEL = """    dk, dv, dq, length = np.zeros(k.shape), np.zeros(k.shape), np.zeros_like(q), q.shape[-2]
    parcel = np.concatenate([q, dout, log_total, (dout * out).sum(-1, keepdims=True)], axis=-1)
    for hop in range(ring.size):
        if hop:
            ring.Sendrecv_replace(parcel, (ring.rank - 1) % ring.size, source=(ring.rank + 1) % ring.size)
        q, dout, log_total, mean = np.split(parcel, np.cumsum([k.shape[-1], k.shape[-1], 1]), axis=-1)
        sees = positions(ring.rank, ring.size, length) <= positions((ring.rank + hop) % ring.size, ring.size, length)[:, None]
        probs = np.exp(np.where(sees, q @ k.mT * scale - log_total, -np.inf))
        dscores = probs * (dout @ v.mT - mean) * scale
        dk, dv, dq = dk + dscores.mT @ q, dv + probs.mT @ dout, dq + dscores @ k
        ring.Sendrecv_replace(dq, (ring.rank - 1) % ring.size, source=(ring.rank + 1) % ring.size)
    return dq, np.float32(dk), np.float32(dv)
"""

RIGHT = {
    "ring-all-reduce": [
        {RING_SUM: BOTH_WAYS + RING_SUM},
        {
            "    shares = np.array_split(x, ranks)  # views": "    whole, x = x, np.concatenate([x, np.zeros(-len(x) % ranks)]); shares = np.split(x, ranks)",
            "recvbuf=incoming, source=before)\n": "recvbuf=incoming, source=before)\n    whole[:] = x[: len(whole)]\n",
        },
        {PASS_A_TOTAL: POST_A_TOTAL + "\n        while not sent.Test(): pass"},
    ],
    "column-parallel": [
        {SUM_DX: "dx = self.tp.allreduce(dx)"},
        {SUM_DX: "MPI.Comm.Allreduce(self.tp, MPI.IN_PLACE, dx)"},
        {SUM_DX: "dx = np.float32(self.tp.allreduce(np.float64(dx)))"},
    ],
    "row-parallel": [{SUM_Y: "self.tp.Iallreduce(MPI.IN_PLACE, y).Wait()  #"}],
    "embedding": [
        {"y = one_hot @ self.table.data": "y = self.table.data[one_hot.argmax(1)] * one_hot.any(1)[:, None]"}
    ],
    "cross-entropy": [
        {
            "        tp.Allreduce(MPI.IN_PLACE, total)\n": "",
            "tp.Allreduce(MPI.IN_PLACE, target_logit)": "tp.Allreduce(MPI.IN_PLACE, both := np.float64([total, target_logit]))"
            "; total, target_logit = np.float32(both)",
        },
        {LOSS: ONE_ALL_GATHER + LOSS},
    ],
    "replica-sum": [
        {
            SCATTER: "self.dp.Alltoall(self.grad, terms := np.empty_like(self.grad))"
            "; self.own_grad = terms.reshape(self.dp.size, -1).sum(0)"
        },
        {
            SCATTER: "self.dp.Reduce_scatter_block(np.float64(self.grad), x := np.float64(self.own_grad)); self.own_grad[:] = x"
        },
    ],
    "gradient-norm": [{NORM: "(world.Allreduce(MPI.IN_PLACE, x := np.array([own_squares])), x.item() ** 0.5)[1]"}],
    "zero-buffer": [
        {
            "math.ceil(size / grid.dp.size)": "16 * math.ceil(size / grid.dp.size / 16)",
            "self.decays = xp": "self.is_matrix = xp",
            "self.decays * ": "self.is_matrix * ",
        },
        {
            "for parameter in parameters:": "for parameter in sorted(parameters, key=lambda each: -each.data.ndim):",
            "grad = self.own_grad * clip": "grad = np.float64(self.own_grad) * clip",
            "self.exp_avg = BETA1": "self.exp_avg[:] = BETA1",
            "self.exp_avg_sq = BETA2": "self.exp_avg_sq[:] = BETA2",
            "self.dp.Allgather(MPI.IN_PLACE, self.data)": "self.data[:] = np.concatenate(self.dp.allgather(self.own_data))",
        },
    ],
    "zero3": [{"self.own_grad += summed": "self.own_grad = self.own_grad + summed"}],
    "1f1b": [
        {CROSS_DOWN: "MPI.Request.Waitall([self.pp.Isend(y, self.next), self.pp.Irecv(dy, self.next)])", **WITH_MPI},
        {FILL: NO_SENDRECV + FILL},
    ],
    "step": [{"own_loss if grid.tp.rank == 0 else 0.0)": "own_loss) / grid.tp.size"}],
    "saving": [{'f"tp{grid.tp.rank:02}_pp{grid.pp.rank:02}_dp{grid.dp.rank:02}.': 'f"rank{world.rank}.'}],
    "resharding": [
        {"number % grid.replica.size for": "number * grid.replica.size // len(entries_by_file) for"},
        {
            ROWS: BY_A_SUM + ROWS,
            "        grid.dp.Bcast(buffers[prefix], root=0)\n        stretch[:] = buffers[prefix][optimizer.owned]\n": "        grid.dp.Scatter(buffers[prefix], stretch) if prefix else grid.dp.Bcast(buffers[prefix])\n",
            **WITH_MPI,
        },
        {KEEP_SHARE: SHARES_AT_THE_END.replace("box]", "box].copy()"), "own_row = np.zeros": "own_row = np.empty"},
    ],
    "ring-attention": [
        {HOP: "            k, v = pass_on(ring, np.stack([k, v]))\n        scores"},
        {BACKWARD: BACKWARD + QUERIES_TRAVEL},
    ],
}

# The edits, the kind of fault, and words of the feedback.
WRONG = {
    "ring-all-reduce": [
        ({RING_SUM: STRAIGHT_TO_THE_OWNER + RING_SUM}, "messages", "may only send to the ranks beside this one"),
        ({RING_SUM: PASS_THE_WHOLE + RING_SUM}, "messages", "numbers, where"),
        (
            {"np.array_split(x, ranks)": "np.split(x[: len(x) // ranks * ranks], ranks)"},
            "numbers",
            "fails with a length that the ranks do not",
        ),
        ({RING_SUM: DOWN_AND_BACK + RING_SUM}, "messages", "sends 1,200 numbers, where 800"),
        (
            {
                "comm.Sendrecv(outgoing, dest=after, recvbuf=arrived, source=before)": "comm.Isend(outgoing, after).Wait(); comm.Recv(arrived, before)"
            },
            "hang",
            "fails with messages too large",
        ),
        ({PASS_A_TOTAL: POST_A_TOTAL}, "messages", "returns without waiting"),
    ],
    "column-parallel": [
        (
            {
                SUM_DX: "",
                "dx += dy @ weight.data": "MPI.Intracomm.Allreduce(self.tp, MPI.IN_PLACE, one := dy @ weight.data); dx += one",
            },
            "messages",
            "makes 3 calls, where 1",
        ),
        ({SUM_DX: "pass"}, "messages", "calls no communicator"),
        (
            {SUM_DX: "(request := self.tp.Allreduce_init(MPI.IN_PLACE, dx)).Start(); request.Wait()"},
            "messages",
            "calls no communicator",
        ),
        (
            {"x = self.saved.popleft()\n        dx": "x = self.saved.pop()\n        dx"},
            "numbers",
            "fails with two micro-batches in flight",
        ),
        (
            {
                "self.saved.append(x)\n        return [": "QUEUE.append(x)\n        return [",
                "x = self.saved.popleft()\n        dx": "x = QUEUE.popleft()\n        dx",
                "IGNORE = -100": "QUEUE = deque()\nIGNORE = -100",
            },
            "numbers",
            "fails with whole training steps",
        ),
        (
            {
                "dx += dy @ weight.data": "weight.first = getattr(weight, 'first', None) or weight.data.tobytes(); dx += dy @ np.frombuffer(weight.first, 'f').reshape(weight.data.shape)"
            },
            "numbers",
            "fails with whole training steps",
        ),
    ],
    "row-parallel": [
        (
            {
                "x = self.saved.popleft()\n        self.w": "self.done = getattr(self, 'done', 0) + 1; x = self.saved[self.done - 1]\n        self.w"
            },
            "memory",
            "still kept",
        ),
        ({SUM_Y: "#"}, "numbers", "the result of forward"),
        ({"return dy @ self.w": "self.tp.Allreduce(dy, dy * 0); return dy @ self.w"}, "messages", "this is needless"),
        ({SUM_Y: "y = np.float32(np.float16(y)); " + SUM_Y}, "numbers", "the result of forward"),
        (
            {"return dy @ self.weight.data": "dy /= self.tp.size; return dy @ self.weight.data * self.tp.size"},
            "error",
            "read-only",
        ),
        (
            {"self.saved.append(x)\n        y =": "self.saved.append(np.tile(x, (4, 1))[: len(x)])\n        y ="},
            "memory",
            "kept between forward and backward",
        ),
        (
            {
                "return dy @ self.weight.data": "return np.matmul(dy, self.weight.data, out=dy if dy.shape == x.shape else None)"
            },
            "error",
            "fails with a dy that is read-only",
        ),
    ],
    "embedding": [
        (
            {"self.table.grad += one_hot.T @ dy": SCATTER_ROWS},
            "numbers",
            "fails with a few tokens, of which some come several times",
        ),
        ({"self.table.grad += one_hot": "self.table.grad[:] = one_hot"}, "numbers", "fails with a second micro-batch"),
        ({"self.grid.tp.Allreduce(MPI.IN_PLACE, y)": ""}, "numbers", "the result of forward"),
        (
            {"self.table.grad += one_hot": "self.table.grad += (one_hot * (one_hot.sum(0, np.int8) > 0))"},
            "numbers",
            "hundreds of times",
        ),
    ],
    "cross-entropy": [
        ({"logits = logits - peak": "pass"}, "numbers", "fails with logits near 1000"),
        ({"tp.Allreduce(MPI.IN_PLACE, peak, op=MPI.MAX)": ""}, "numbers", "passes every case on one rank"),
        ({"/ target_count\n": "/ int(has_target.sum())\n"}, "numbers", "the result of forward"),
        (
            {"tp.Allreduce(MPI.IN_PLACE, peak, op=MPI.MAX)": "tp.Allreduce(MPI.IN_PLACE, peak); peak /= tp.size"},
            "numbers",
            "fails with logits that are hundreds apart",
        ),
        (
            {"xp.log(total) - target_logit": "-xp.log(xp.exp(target_logit) / total + 1e-12)"},
            "numbers",
            "fails with logits that are hundreds apart",
        ),
        (
            {
                "has_target.astype(np.float32) / target_count": "np.float32(has_target / has_target.sum() * (has_target.sum() / target_count))"
            },
            "numbers",
            "fails with whole training steps, in which a micro-batch has no targets",
        ),
        (
            {"/ target_count\n": "/ vars(self).setdefault('count', target_count)\n"},
            "numbers",
            "fails with a second micro-batch",
        ),
    ],
    "replica-sum": [
        ({SCATTER: f"{SCATTER}; self.own_grad /= self.dp.size"}, "numbers", "0.33333 times the reference's"),
        ({SCATTER: "self.own_grad[:] = self.dp.allreduce(self.grad)[self.owned]"}, "messages", "numbers, where"),
        ({"self.grad.fill(0)": "self.grad *= 0"}, "numbers", "fails with a gradient that has overflowed"),
        ({SCATTER: f"{SCATTER} if self.grad.any() else self.own_grad.fill(0)"}, "messages", "whose gradient is zero"),
        ({SCATTER: f"{SCATTER}; np.nan_to_num(self.own_grad, copy=False)"}, "numbers", "that are not finite is 0"),
        (
            {"self.grad.fill(0)": "self.grad[abs(self.grad) > 0] = 0"},
            "numbers",
            "fails with a gradient that has overflowed to nan",
        ),
        (
            {"self.grad.fill(0)": "self.grad[:] = self.grad * 0 if np.isfinite(self.own_grad).all() else 0"},
            "numbers",
            "passes every case on one rank",
        ),
    ],
    "gradient-norm": [
        ({"self.own_grad * self.counts_in_norm": "self.own_grad"}, "numbers", "the gradient's norm"),
        ({NORM: "np.sqrt(world.allreduce(own_squares))"}, "numbers", "Return float(norm)"),
        ({NORM: "math.sqrt(self.dp.allreduce(own_squares))"}, "numbers", "the gradient's norm"),
        (
            {
                "counted = self.own_grad * self.counts_in_norm": "counted = self.own_grad; counted *= self.counts_in_norm"
            },
            "numbers",
            "own_grad",
        ),
        ({NORM: "own_squares and " + NORM}, "messages", "fails with a second step whose gradient is zero"),
        (
            {"(counted * counted).sum()": "np.nan_to_num(counted * counted, posinf=0).sum()"},
            "numbers",
            "count of finite norms",
        ),
    ],
    "zero-buffer": [
        (
            {"min(1.0, MAX_GRAD_NORM / (norm + CLIP_EPSILON))": "MAX_GRAD_NORM / (norm + CLIP_EPSILON)"},
            "numbers",
            "fails with one update, whose norm is below",
        ),
        ({GATHER: ""}, "numbers", "this replica's data"),
        (
            {"self.updates = 0": "self.updates = 0; self.moments = xp.zeros((2, padded_size), 'f')"},
            "memory",
            "the optimizer keep",
        ),
        (
            {
                "mean = self.exp_avg / (1 - BETA1**self.updates)": "self.power = getattr(self, 'power', 1) * BETA1; mean = self.exp_avg / (1 - self.power)"
            },
            "numbers",
            "fails with a third update",
        ),
        (
            {
                "self.exp_avg = xp.zeros(stretch_size, np.float32)": "self.exp_avg = xp.zeros(padded_size, np.float32)[self.owned]",
                "self.exp_avg = BETA1": "self.exp_avg[:] = BETA1",
            },
            "memory",
            "the optimizer keep",
        ),
        ({"self.data = xp.zeros(": "self.data = xp.empty("}, "numbers", "padding of self.data is not zero"),
        (
            {"        self.updates += 1\n": "        self.updates += 1\n        if not norm: return\n"},
            "numbers",
            "fails with a second step whose gradient is zero",
        ),
        ({"counts_in_norm[place] =": "counts_in_norm[place.start + 1 : place.stop] ="}, "numbers", "counts_in_norm"),
    ],
    "zero3": [
        ({"        self.free()\n        return y": "        return y"}, "memory", "kept between forward and backward"),
        ({"self.own_grad += summed": "self.own_grad[:] = summed"}, "numbers", "fails with a second micro-batch"),
        (
            {
                "        summed = np.empty_like(self.own_grad)\n": "        summed, self.last = np.empty_like(self.own_grad), grad\n"
            },
            "memory",
            "still kept",
        ),
        ({"parameter.data = data[place]": "parameter.data = data[place].copy()"}, "memory", "not views of one buffer"),
        (
            {"self.free()\n        return y": "isinstance(y, float) or self.free()\n        return y"},
            "memory",
            "keep after a pass",
        ),
        (
            {
                "grad = np.zeros(self.padded": "grad = np.empty(self.padded",
                "        dx = self.layer": "            parameter.grad.fill(0)\n        dx = self.layer",
            },
            "numbers",
            "self.own_grad is wrong",
        ),
        (
            {"self.own_grad += summed": "grad[self.owned] = self.own_grad + summed; self.own_grad = grad[self.owned]"},
            "memory",
            "passes every case on one rank",
        ),
    ],
    "1f1b": [
        ({FILL: GPIPE + FILL}, "memory", "runs FFFFFFFFFBBBBBBBBB"),
        (
            {
                CROSS_DOWN: "self.pp.Send(y, self.next); self.pp.Recv(dy, self.next)",
                CROSS_UP: "self.pp.Send(dx, self.previous); self.pp.Recv(x, self.previous)",
            },
            "hang",
            "a cycle",
        ),
        ({FILL: ONE_AT_A_TIME + FILL}, "memory", "runs FBFBFB"),
        (
            {
                "        dy = link.send_forward_recv_backward(y)\n": "        dy = link.send_forward_recv_backward(y); outputs.append(np.copy(y))\n",
                "    loss = 0.0\n": "    loss, outputs = 0.0, []\n",
            },
            "memory",
            "growth in memory",
        ),
        ({"self.pp.Ssend(dx,": "self.sent = self.pp.Isend(dx,"}, "messages", "returns without waiting"),
        (
            {
                "        link.send_forward(y)\n": "        link.send_forward(y); vars(link).setdefault('sent', []).append(y)\n"
            },
            "memory",
            "earlier ys",
        ),
        (
            {
                "    return loss\n": "    if grid.pp.size > 2 and stage.is_first: grid.pp.recv(source=grid.pp.size - 1)\n    if grid.pp.size > 2 and stage.is_last: grid.pp.send(loss, 0)\n    return loss\n"
            },
            "messages",
            "may only send",
        ),
        (
            {
                "if not self.has_next:\n            return None\n        dy = self.xp.empty(self.shape, np.float32)\n        self.pp.Sendrecv": "if not self.has_next:\n            return np.zeros(self.shape, 'f')\n        dy = self.xp.empty(self.shape, np.float32)\n        self.pp.Sendrecv"
            },
            "numbers",
            "does not return None",
        ),
    ],
    "step": [
        (
            {
                "micro_targets, target_count)": "micro_targets, max(1, int((micro_targets != IGNORE).sum())) * len(tokens) // micro_size)"
            },
            "numbers",
            "fails with 18 samples that have different",
        ),
        ({"own_loss if grid.tp.rank == 0 else 0.0": "own_loss"}, "numbers", "the loss is"),
        ({"optimizer.update(learning_rate, norm)": "optimizer.update(LEARNING_RATE, norm)"}, "numbers", "the loss is"),
        (
            {
                "MICRO_BATCH if samples % MICRO_BATCH == 0 else 1": "size if samples % (size := min(MICRO_BATCH, samples)) == 0 else 1"
            },
            "numbers",
            "fails with 6 samples",
        ),
    ],
    "saving": [
        ({WRITE: "", INDEX: INDEX + WRITE}, "files", "cut short looks complete"),
        ({" or parameter.is_extra_copy": ""}, "files", "each element once"),
        (
            {
                "world.gather(entries, root=0)": "world.gather((entries, arrays), root=0); entries_by_rank = [each for each, _ in entries_by_rank or ()]"
            },
            "messages",
            "numbers, where",
        ),
        (
            {
                WRITE: "",
                GATHER_ENTRIES: GATHER_ENTRIES
                + "        write_new_file(folder / file, safetensors.numpy.save(arrays))\n",
            },
            "files",
            "looks complete",
        ),
        (
            {
                WRITE: "    try:\n        write_new_file(folder / file, safetensors.numpy.save(arrays))\n    except Refusal:\n        entries = []\n"
            },
            "files",
            "as if all had gone well",
        ),
        (
            {
                "write_new_file(folder / file, safetensors.numpy.save(arrays))": "(folder / file).write_bytes(safetensors.numpy.save(arrays))"
            },
            "files",
            "calls of write_new_file",
        ),
        (
            {GATHER_ENTRIES: GATHER_ENTRIES.replace("with together()", "if True")},
            "error",
            "fails with an index that cannot be written",
        ),
        ({"(stop - start) // width, width": "min((stop - start) // width, 100), width"}, "files", "number of pieces"),
        ({"if column == 0 and": "if (found or start == 0) and"}, "files", "number of rectangles((4, 3), 3, 9)"),
    ],
    "resharding": [
        ({'optimizer.updates = index["step"]': ""}, "numbers", "the count of updates"),
        ({"if is_first_replica and reader_of[file] == grid.replica.rank": "if True"}, "files", "calls of read_file"),
        ({"    # 3. Broadcast.": "    world.Barrier()"}, "messages", "1 x barrier"),
        (
            {
                ROWS: ALL_AT_ONCE + ROWS,
                "    if is_first_replica:\n": "    if is_first_replica:\n        arrays = {key: x for each in grid.replica.allgather(arrays) for key, x in each.items()}\n",
            },
            "memory",
            "peaks of memory",
        ),
        (
            {
                'starts = entry["offset"]': 'starts = [int(n) for n in entry["key"].partition("@")[2].split(",") if n] or [0] * len(entry["shape"])'
            },
            "numbers",
            "fails with many files",
        ),
        (
            {
                "            if name in wanted:": "            kept = [*locals().get('kept', []), whole]\n            if name in wanted:"
            },
            "memory",
            "kept at once of gather_whole",
        ),
        ({"stretch[:] = buffers": "stretch += buffers"}, "numbers", "fails with an optimizer that has trained"),
        ({KEEP_SHARE: SHARES_AT_THE_END}, "memory", "kept at once of gather_whole"),
        ({"number % grid.replica.size": "0"}, "files", "the most files that any rank reads"),
        ({"folder / file, entries)": "folder / file, entries[:1])"}, "files", "fails with a file that is damaged"),
        (
            {
                "stretch[:] = buffers[prefix][optimizer.owned]": "prefix and setattr(optimizer, prefix[:-1], buffers[prefix][optimizer.owned])"
            },
            "memory",
            "keep after a load",
        ),
        (
            {
                "number % grid.replica.size": "min(number // max(1, len(entries_by_file) // grid.replica.size), grid.replica.size - 1)"
            },
            "files",
            "any rank reads is 6, where 2",
        ),
    ],
    "ring-attention": [
        ({"weighted * shrink": "weighted"}, "numbers", "out is wrong"),
        ({PEAK: ALL_GATHER + PEAK, HOP: FROM_BLOCKS}, "messages", "may only send"),
        ({PEAK: COLLECT + PEAK, HOP: FROM_BLOCKS}, "memory", "more on a ring of 6"),
        (
            {
                "new_peak = np.maximum(peak, scores.max(axis=-1, keepdims=True))": "new_peak = peak if hop else scores.max(axis=-1, keepdims=True)"
            },
            "numbers",
            "fails with scores near 1000",
        ),
        (
            {
                PEAK: "    SEEN.clear()\n" + PEAK,
                "        new_peak = np.max": "        SEEN.append((k, v))\n        new_peak = np.max",
                "def positions(": "SEEN = []\n\n\ndef positions(",
                "            k, v = pass_on(ring, k), pass_on(ring, v)\n        probs": "            k, v = SEEN[hop]\n        probs",
            },
            "memory",
            "more on a ring of 6",
        ),
        ({"weighted = np.zeros_like": "weighted = np.empty_like"}, "numbers", "is nan"),
    ],
    "collectives-cost": [
        ({"2 * (ranks - 1) * latency": "2 * ranks * latency"}, "numbers", "and the reference's run gives")
    ],
    "tensor-cost": [({"hidden + 3)": "hidden)"}, "numbers", "tp_bytes gives")],
    "zero-cost": [({"micro_batches * 3 *": "(micro_batches * 2 + 1) *"}, "numbers", "zero3_bytes gives")],
    "pipeline-cost": [({"min(stages - stage, micro_batches)": "stages - stage"}, "numbers", "'micro_batches': 2")],
    "checkpoint-cost": [
        ({"3 * parameters * 4": "3 * (parameters + (tp - 1) * gains) * 4"}, "numbers", "saved_bytes gives")
    ],
    "attention-cost": [
        ({"2 * ranks)": "2 * (ranks - 1))"}, "numbers", "ring_bytes gives"),
        ({"2 * flops / bandwidth": "round(2 * flops / bandwidth)"}, "numbers", "break_even_tokens gives"),
    ],
    "layout-cost": [
        ({"(pp - 1) * tp *": "(pp - 1) *"}, "numbers", "step_bytes gives"),
        (
            {
                "over_replicas = 2 * (replicas - 1) * (parameters + (tp - 1)": "over_replicas = 2 * (replicas - 1) * (parameters + (tp > 1)"
            },
            "numbers",
            "'tp': 3, 'pp': 1, 'replicas': 2",
        ),
        (
            {"(pp - 1) * tp *": "(pp - 1) * (tp if replicas == 1 else 1) *"},
            "numbers",
            "'tp': 2, 'pp': 2, 'replicas': 2",
        ),
    ],
}
