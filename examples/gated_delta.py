"""Qwen3-Next's linear attention, the gated delta-net, in place of three attention layers in four.

    x -> column-parallel -> short convolution -> delta rule -> gated norm -> row-parallel -> y

The convolution and the rule mix tokens. So each must see whole sequences under cp, and start afresh in each document.
Between the linear layers an array is [batch, seq, key heads, columns]. Names and layouts are those of transformers.

python -m mpar.golden layouts --model examples/gated_delta.py
"""

from typing import Any

import numpy as np

import mpar
from mpar import nn

KEY_HEADS, GROUP, KEY_DIM, VALUE_DIM, TAPS, EPS = 4, 2, 8, 12, 4, 1e-6  # each key head serves GROUP value heads
QKV = 2 * KEY_DIM + GROUP * VALUE_DIM
QKVZ = QKV + GROUP * VALUE_DIM  # a key head's columns are q, k, v, z, and then a b and an a for each value head


def documents(batch: nn.MicroBatch) -> Any:
    """[batch, whole seq]: which document of its sample each token is in."""
    whole = batch.whole or batch
    if whole.position_ids is None:
        return np.zeros(whole.inputs.shape, int)
    return np.cumsum(np.diff(whole.position_ids, prepend=-1) != 1, axis=1)


def sigmoid(ops: Any, x: Any) -> Any:
    return 1 / (1 + ops.exp(-x))


def silu(ops: Any, x: Any) -> tuple[Any, Any]:
    """With its derivative."""
    gate = sigmoid(ops, x)
    return x * gate, gate * (1 + x * (1 - gate))


def normed(ops: Any, x: Any, count: int) -> tuple[Any, Any]:
    """x / sqrt(sum(x^2) / count + EPS), and the function from its gradient to x's."""
    scale = 1 / ops.xp.sqrt(ops.sum(x * x) / count + EPS)
    y = x * scale
    return y, lambda dy: scale * (dy - y * ops.sum(dy * y) / count)


class ByHeads(nn.Layer):
    """Runs `inner` on whole sequences, by trading this cp rank's share of the tokens for a share of the heads."""

    def __init__(self, ctx: nn.Context, inner: nn.Layer) -> None:
        self.ops, self.cp, self.inner = ctx.ops, ctx.cp, inner
        self.heads = len(ctx.tp.share(KEY_HEADS))

    def forward(self, x: Any, batch: nn.MicroBatch) -> tuple[Any, Any]:
        qkvz, ba = x[..., : self.heads * QKVZ], x[..., self.heads * QKVZ :]
        by_head = [part.reshape(*x.shape[:2], self.heads, width) for part, width in ((qkvz, QKVZ), (ba, 2 * GROUP))]
        y, saved = self.inner.forward(self.to_heads(self.ops.xp.concatenate(by_head, axis=-1), batch), batch)
        return self.to_tokens(y, batch).reshape(*x.shape[:2], self.heads * GROUP * VALUE_DIM), saved

    def backward(self, saved: Any, dy: Any, batch: nn.MicroBatch) -> Any:
        dy = dy.reshape(*dy.shape[:2], self.heads, GROUP * VALUE_DIM)
        dx = self.to_tokens(self.inner.backward(saved, self.to_heads(dy, batch), batch), batch)
        parts = (dx[..., :QKVZ], dx[..., QKVZ:])
        return self.ops.xp.concatenate([part.reshape(*dx.shape[:2], -1) for part in parts], axis=-1)

    # Each of these two is the other's backward. An all-to-all would send cp times less.

    def to_heads(self, x: Any, batch: nn.MicroBatch) -> Any:
        whole = self.ops.xp.zeros((len(x), batch.whole_length, *x.shape[2:]), x.dtype)
        whole[:, self.ops.xp.asarray(batch.positions)] = x
        return self.ops.wide(self.cp.reduce_scatter(whole, axis=2, why="trade tokens for heads"))

    def to_tokens(self, x: Any, batch: nn.MicroBatch) -> Any:
        whole = self.cp.all_gather(self.ops.narrow(x), axis=2, length=self.heads, why="trade heads for tokens")
        return whole[:, self.ops.xp.asarray(batch.positions)]


class Convolution(nn.Layer):
    """Each column of q, k and v becomes the SiLU of a weighted sum of its last TAPS values in the document."""

    def __init__(self, ctx: nn.Context, name: str, heads: range) -> None:
        self.ops = ctx.ops
        self.weight = ctx.parameter(f"{name}.weight", (KEY_HEADS * QKV, 1, TAPS), partial=["tp"], std=0.3)
        # The weight has all the heads' q, then their k, then their v.
        sections = np.split(np.arange(KEY_HEADS * QKV), [KEY_HEADS * KEY_DIM, 2 * KEY_HEADS * KEY_DIM])
        self.rows = np.hstack([rows.reshape(KEY_HEADS, -1) for rows in sections])[heads.start : heads.stop]

    def forward(self, x: Any, batch: nn.MicroBatch) -> tuple[Any, Any]:
        ops, xp = self.ops, self.ops.xp
        windows = xp.zeros((*x.shape[:3], QKV, TAPS), x.dtype)
        for tap, now, then, is_same in self.taps(batch):
            windows[:, now, ..., tap] = x[:, then, :, :QKV] * is_same
        qkv, slope = silu(ops, ops.sum(windows * self.own_weights())[..., 0])
        return xp.concatenate([qkv, x[..., QKV:]], axis=-1), (windows, slope)

    def backward(self, saved: Any, dy: Any, batch: nn.MicroBatch) -> Any:
        (windows, slope), ops, xp = saved, self.ops, self.ops.xp
        dsum = (dy[..., :QKV] * slope)[..., None]
        dweights = xp.zeros(self.rows.size * TAPS, self.weight.grad.dtype)
        ops.add_token_sum(dweights, ops.narrow(dsum * windows).reshape(*dy.shape[:2], dweights.size))
        self.weight.grad[xp.asarray(self.rows.ravel())] += dweights.reshape(self.rows.size, 1, TAPS)
        dwindows, dqkv = dsum * self.own_weights(), xp.zeros_like(slope)
        for tap, now, then, is_same in self.taps(batch):
            dqkv[:, then] += dwindows[:, now, ..., tap] * is_same
        return xp.concatenate([dqkv, dy[..., QKV:]], axis=-1)

    def own_weights(self) -> Any:
        return self.ops.wide(self.weight.data[self.ops.xp.asarray(self.rows)][:, :, 0])  # [heads, QKV, TAPS]

    def taps(self, batch: nn.MicroBatch) -> Any:
        """For each: the tokens that it serves, those that it reads, and whether the two are of one document."""
        document = documents(batch)
        for back in range(min(TAPS, batch.whole_length)):
            now, then = slice(back, None), slice(batch.whole_length - back)
            is_same = self.ops.xp.asarray(document[:, now] == document[:, then])
            yield TAPS - 1 - back, now, then, is_same[..., None, None]


class DeltaRule(nn.Layer):
    """Each value head has a memory M from keys to values. At each token:

    M = decay * M;    M = M + beta * (v - M k) k^T;    out = norm(M q) * gain * silu(z)
    """

    def __init__(self, ctx: nn.Context, name: str, heads: range) -> None:
        self.ops, self.own = ctx.ops, slice(heads.start * GROUP, heads.stop * GROUP)
        # A rank uses these only for its own heads, so their gradients must be summed over tp.
        self.log_rate = ctx.parameter(f"{name}.A_log", (KEY_HEADS * GROUP,), partial=["tp"], mean=-2.0, std=1.0)
        self.step_bias = ctx.parameter(f"{name}.dt_bias", (KEY_HEADS * GROUP,), partial=["tp"], mean=1.0)
        self.gain = ctx.parameter(f"{name}.norm.weight", (VALUE_DIM,), partial=["tp"], mean=1.0)

    def times(self, matrix: Any, vector: Any) -> Any:
        return self.ops.sum(matrix * vector[..., None, :])[..., 0]

    def forward(self, x: Any, batch: nn.MicroBatch) -> tuple[Any, Any]:
        ops, xp, heads = self.ops, self.ops.xp, (*x.shape[:3], GROUP)  # all below is [batch, seq, key heads, GROUP, n]
        q, through_q = normed(ops, x[..., None, :KEY_DIM], 1)
        k, through_k = normed(ops, x[..., None, KEY_DIM : 2 * KEY_DIM], 1)
        q = q / KEY_DIM**0.5
        v = x[..., 2 * KEY_DIM : QKV].reshape(*heads, VALUE_DIM)
        gate, gate_slope = silu(ops, x[..., QKV:QKVZ].reshape(*heads, VALUE_DIM))
        beta = sigmoid(ops, x[..., QKVZ:-GROUP, None])
        a = x[..., -GROUP:, None] + ops.wide(self.step_bias.data[self.own]).reshape(*heads[2:], 1)
        rate = -ops.exp(ops.wide(self.log_rate.data[self.own]).copy()).reshape(*heads[2:], 1)
        log_decay = rate * (xp.maximum(a, 0) + ops.log(1 + ops.exp(-abs(a))))  # softplus(a)
        goes_on = xp.asarray(np.diff(documents(batch), prepend=-1) == 0)  # a new document forgets everything
        decay = ops.exp(log_decay.copy()) * goes_on[..., None, None, None]

        memory, out, steps = xp.zeros((len(x), *heads[2:], VALUE_DIM, KEY_DIM), x.dtype), xp.zeros_like(v), []
        for t in range(x.shape[1]):
            kept = memory * decay[:, t, ..., None]
            error = v[:, t] - self.times(kept, k[:, t])
            memory = kept + (beta[:, t] * error)[..., None] * k[:, t, ..., None, :]
            out[:, t] = self.times(memory, q[:, t])
            steps.append((kept, error, memory))

        out, through_out = normed(ops, out, VALUE_DIM)
        y = (out * ops.wide(self.gain.data) * gate).reshape(*x.shape[:3], GROUP * VALUE_DIM)
        inputs = (q, through_q, k, through_k, beta, decay, log_decay, rate * sigmoid(ops, a))
        return y, (inputs, steps, out, through_out, gate, gate_slope)

    def backward(self, saved: Any, dy: Any, batch: nn.MicroBatch) -> Any:
        (q, through_q, k, through_k, beta, decay, log_decay, a_slope), steps, out, through_out, gate, gate_slope = saved
        ops, xp, tokens = self.ops, self.ops.xp, dy.shape[:2]
        dy, gain = dy.reshape(out.shape), ops.wide(self.gain.data)
        ops.add_token_sum(self.gain.grad, ops.narrow(dy * gate * out), per_token=KEY_HEADS * GROUP)
        dz, dout = dy * gain * out * gate_slope, through_out(dy * gain * gate)

        dq, dk = (xp.zeros((*out.shape[:-1], KEY_DIM), out.dtype) for _ in "qk")
        dv = xp.zeros_like(out)
        dbeta = xp.zeros_like(beta)
        dlog_decay = xp.zeros_like(beta)
        dmemory = 0
        for t, (kept, error, memory) in reversed(list(enumerate(steps))):
            dmemory = dmemory + dout[:, t, ..., None] * q[:, t, ..., None, :]
            dq[:, t] = self.times(memory.swapaxes(-1, -2), dout[:, t])
            dwritten = self.times(dmemory, k[:, t])
            dbeta[:, t] = ops.sum(dwritten * error)
            dv[:, t] = dwritten * beta[:, t]
            dk[:, t] = self.times(dmemory.swapaxes(-1, -2), beta[:, t] * error)
            dk[:, t] -= self.times(kept.swapaxes(-1, -2), dv[:, t])
            dkept = dmemory - dv[:, t, ..., None] * k[:, t, ..., None, :]
            dlog_decay[:, t] = ops.sum(ops.sum(dkept * kept)[..., 0])
            dmemory = dkept * decay[:, t, ..., None]

        da, value_heads = dlog_decay * a_slope, dy.shape[2] * GROUP
        for parameter, terms in ((self.step_bias, da), (self.log_rate, dlog_decay * log_decay)):
            ops.add_token_sum(parameter.grad[self.own], ops.narrow(terms).reshape(*tokens, value_heads))
        dq, dk = (ops.sum(d.swapaxes(-1, -2)).swapaxes(-1, -2) for d in (dq, dk))  # over the GROUP that shared them
        parts = (through_q(dq / KEY_DIM**0.5), through_k(dk), dv, dz, dbeta * beta * (1 - beta), da)
        return xp.concatenate([d.reshape(*d.shape[:3], d.shape[3] * d.shape[4]) for d in parts], axis=-1)


def gated_delta_net(ctx: nn.Context, name: str, hidden: int) -> nn.Layer:
    of_tp_rank = ctx.tp.share(KEY_HEADS)
    own = ctx.cp.share(len(of_tp_rank))
    heads = of_tp_rank[own.start : own.stop]
    projections = [(f"{name}.in_proj_qkvz", KEY_HEADS * QKVZ), (f"{name}.in_proj_ba", KEY_HEADS * 2 * GROUP)]
    return nn.Sequential(
        nn.ColumnParallelLinear(ctx, hidden, projections, bias=False),
        ByHeads(ctx, nn.Sequential(Convolution(ctx, f"{name}.conv1d", heads), DeltaRule(ctx, name, heads))),
        nn.RowParallelLinear(ctx, f"{name}.out_proj", KEY_HEADS * GROUP * VALUE_DIM, hidden, bias=False),
        name=name,
    )


def model(config: dict[str, Any] | None) -> nn.Model:
    """`config` is that of --weights, if it is given."""
    base = mpar.family(config or "tiny-qwen3")

    def edit(ctx: nn.Context, layer: nn.Layer) -> nn.Layer:
        name = layer.name if isinstance(layer, nn.Sequential) else None  # such as model.layers.2.self_attn
        if name and name.endswith(".self_attn") and int(name.split(".")[-2]) % 4 != 3:
            return gated_delta_net(ctx, name.replace("self_attn", "linear_attn"), base.config["hidden_size"])
        return layer

    return nn.edited(base, edit, tp_divides={**base.tp_divides, "linear attention's key heads": KEY_HEADS})
