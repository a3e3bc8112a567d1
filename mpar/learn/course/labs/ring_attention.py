"""Lab: ring attention. The ranks split the sequence, and keys and values travel round a ring.

A late query has more keys than an early one. So each rank takes one early and one late piece, in a zigzag:

    position   0 1 2 3 4 5 6 7 8 9 10 11
    rank       0 0 1 1 2 2 2 2 1 1 0  0

Here q, k and v are [samples, heads, seq/cp, head_dim], for a ring of cp ranks.
"""

import math

import numpy as np
from mpi4py import MPI

from mpar.minimal.comm import Array


def positions(rank: int, ranks: int, own_length: int) -> Array:
    """Where a rank's tokens stand in the whole sequence. [seq/cp]"""
    pieces = np.arange(ranks * own_length).reshape(2 * ranks, -1)
    return np.concatenate([pieces[rank], pieces[-1 - rank]])


def masked_scores(ring: MPI.Intracomm, q: Array, k: Array, owner: int) -> Array:
    """This rank's queries against the keys of rank `owner`. [samples, heads, seq/cp, seq/cp]"""
    own_length, head_dim = q.shape[-2:]
    asking = positions(ring.rank, ring.size, own_length)
    offered = positions(owner, ring.size, own_length)
    return np.where(offered <= asking[:, None], q @ k.mT / math.sqrt(head_dim), -np.inf)


def pass_on(ring: MPI.Intracomm, x: Array) -> Array:
    """Give x to the next rank, and return that of the rank before."""
    arrived = np.empty_like(x)
    ring.Sendrecv(x, dest=(ring.rank + 1) % ring.size, recvbuf=arrived, source=(ring.rank - 1) % ring.size)
    return arrived


def ring_forward(ring: MPI.Intracomm, q: Array, k: Array, v: Array) -> tuple[Array, Array]:
    peak = np.full((*q.shape[:-1], 1), -np.inf, q.dtype)  # each query's largest score so far
    total = np.zeros_like(peak)
    weighted = np.zeros_like(q)
    for hop in range(ring.size):
        if hop > 0:
            k, v = pass_on(ring, k), pass_on(ring, v)
        scores = masked_scores(ring, q, k, owner=(ring.rank - hop) % ring.size)
        new_peak = np.maximum(peak, scores.max(axis=-1, keepdims=True))  # finite, as a query sees its own key first
        exp = np.exp(scores - new_peak)
        shrink = np.exp(peak - new_peak)  # the earlier sums were taken under a lower peak
        total = total * shrink + exp.sum(axis=-1, keepdims=True)
        weighted = weighted * shrink + exp @ v
        peak = new_peak
    return weighted / total, peak + np.log(total)


def ring_backward(
    ring: MPI.Intracomm, q: Array, k: Array, v: Array, out: Array, log_total: Array, dout: Array
) -> tuple[Array, Array, Array]:
    scale = 1 / math.sqrt(q.shape[-1])
    mean_dprobs = (dout * out).sum(axis=-1, keepdims=True)  # over all the keys, though only some are here
    dq, dk, dv = np.zeros_like(q), np.zeros_like(k), np.zeros_like(v)
    for hop in range(ring.size):
        if hop > 0:
            k, v = pass_on(ring, k), pass_on(ring, v)
        probs = np.exp(masked_scores(ring, q, k, owner=(ring.rank - hop) % ring.size) - log_total)
        dscores = probs * (dout @ v.mT - mean_dprobs) * scale
        dq += dscores @ k
        dk = pass_on(ring, dk + dscores.mT @ q)  # the gradients follow their keys, and the last hop brings them home
        dv = pass_on(ring, dv + probs.mT @ dout)
    return dq, dk, dv
