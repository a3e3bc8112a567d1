"""The exercises. Each is some functions of one file, whose bodies are cut out of the student's copy."""

import ast
import re
from pathlib import Path
from typing import NamedTuple

import mpar

MINIMAL = Path(mpar.__file__).with_name("minimal")
LABS = Path(__file__).with_name("labs")


class Layout(NamedTuple):
    tp: int = 1
    pp: int = 1
    replicas: int = 1

    @property
    def ranks(self) -> int:
        return self.tp * self.pp * self.replicas

    def __str__(self) -> str:
        return "one rank" if self.ranks == 1 else f"tp {self.tp} x pp {self.pp} x {self.replicas} replica(s)"


# One rank comes first, so that a fault in the arithmetic is told from one in the messages. A vocabulary of 257 splits
# evenly over no tp, 4 blocks do not over 3 stages, and 3 or 6 replicas need padding.
ALONE = Layout()
OVER_TP = (ALONE, Layout(tp=4), Layout(tp=2, pp=2))
OVER_REPLICAS = (ALONE, Layout(replicas=6), Layout(tp=2, replicas=3), Layout(pp=2, replicas=3))
OVER_STAGES = (ALONE, Layout(pp=4), Layout(pp=2, replicas=2), Layout(pp=3, replicas=2))
# Each of these is saved, and then loaded on the next one with as many ranks.
RESHARDED = (ALONE, Layout(tp=2, replicas=3), Layout(pp=3, replicas=2), Layout(tp=2, pp=3))


class Exercise(NamedTuple):
    name: str
    module: str
    functions: tuple[str, ...]
    layouts: tuple[Layout, ...]
    task: str
    shapes: str
    may_send: str

    @property
    def file(self) -> str:
        return f"{self.module}.py"


def methods(owner: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{owner}.{name}" for name in names)


BUFFERS = (
    "optimizer.places maps each Parameter to its slice of a flat buffer, and optimizer.owned is this replica's slice. "
    "A tensor's name is a prefix from state(), and then parameter.name."
)
EXERCISES = [
    Exercise(
        "column-parallel",
        "layers",
        methods("ColumnParallelLinear", "forward", "backward"),
        OVER_TP,
        task="Forward returns this rank's outputs for each of self.parameters. Backward adds to each one's grad, and "
        "returns the whole gradient of x. Keep what backward needs in the queue self.saved.",
        shapes="x and dx [tokens, inputs]; each weight.data [outputs/tp, inputs]; each y and dy [tokens, outputs/tp]",
        may_send="Nothing in forward. In backward, one all-reduce of [tokens, inputs] over self.tp.",
    ),
    Exercise(
        "row-parallel",
        "layers",
        methods("RowParallelLinear", "forward", "backward"),
        OVER_TP,
        task="Forward returns the whole output on every tp rank. Backward adds to self.weight.grad, and returns the "
        "gradient of this rank's inputs.",
        shapes="x and dx [tokens, inputs/tp]; self.weight.data [outputs, inputs/tp]; y and dy [tokens, outputs]",
        may_send="In forward, one all-reduce of [tokens, outputs] over self.tp. Nothing in backward.",
    ),
    Exercise(
        "embedding",
        "layers",
        methods("VocabParallelEmbedding", "forward", "backward"),
        OVER_TP,
        task="Forward returns each token's row of the table, on every tp rank. Backward adds to self.table.grad. A "
        "token may come several times. `own_one_hot` may help.",
        shapes="tokens [tokens]; self.table.data [vocab/tp, hidden]; y and dy [tokens, hidden]",
        may_send="In forward, one all-reduce of [tokens, hidden] over self.grid.tp. Nothing in backward.",
    ),
    Exercise(
        "cross-entropy",
        "layers",
        methods("VocabParallelCrossEntropy", "forward", "backward"),
        OVER_TP,
        task="Forward returns the sum of the tokens' losses over target_count, as a float that is the same on every "
        "tp rank. A target of IGNORE adds nothing. Backward returns the gradient of this rank's logits.",
        shapes="logits and their gradient [tokens, vocab/tp]; targets [tokens]",
        may_send="In forward, three numbers for each token, in up to three all-reduces. Nothing in backward.",
    ),
    Exercise(
        "replica-sum",
        "zero",
        methods("ZeroAdamW", "reduce"),
        OVER_REPLICAS,
        task="Each replica has the gradient of its own samples in self.grad. Leave the replicas' sum for the stretch "
        "self.owned in self.own_grad, and make self.grad ready for the next step.",
        shapes="self.grad [padded size]; self.own_grad [padded size / replicas]",
        may_send="One collective over self.dp, with (n - 1)/n of the buffer on the wire, for n replicas.",
    ),
    Exercise(
        "zero-buffer",
        "zero",
        methods("ZeroAdamW", "__init__", "update"),
        OVER_REPLICAS,
        task="Lay the parameters end to end in the flat buffers self.data and self.grad, padded to split evenly over "
        "the replicas, and make each one's data and grad a view of them. Give each room for its largest_size, so that "
        "it has the same place on every tp rank. The other methods also need: self.xp and self.dp, from the grid; "
        "self.places, a dict from each Parameter to the slice that its data.size elements fill; self.owned, this "
        "replica's slice; self.own_data, a view of that; "
        "self.own_grad, self.exp_avg and self.exp_avg_sq; self.counts_in_norm, which is 0 for an extra copy and else "
        "1; and the count self.updates. `update` scales the gradient by min(1, MAX_GRAD_NORM / (norm + "
        "CLIP_EPSILON)), applies AdamW to the owned stretch, with decay on matrices alone, and leaves every replica "
        "with all the new weights.",
        shapes="self.data and self.grad [padded size]; every other array [padded size / replicas]; all in float32",
        may_send="In update, one collective over self.dp, with (n - 1)/n of the buffer on the wire.",
    ),
    Exercise(
        "gradient-norm",
        "zero",
        methods("ZeroAdamW", "grad_norm"),
        OVER_REPLICAS,
        task="Return the 2-norm of the whole model's gradient, as a float on every rank. Each rank has a part of it "
        "in self.own_grad. The tp ranks have copies of the gains, and self.counts_in_norm is 0 for all but the first.",
        shapes="self.own_grad and self.counts_in_norm [padded size / replicas]",
        may_send="One all-reduce of one number, over `world`.",
    ),
    Exercise(
        "1f1b",
        "pipeline",
        (*methods("Link", "send_forward_recv_backward", "send_backward_recv_forward"), "one_forward_one_backward"),
        OVER_STAGES,
        task="Take every micro-batch through stage.forward(x, batch) and stage.backward(dy), in the order of 1F1B. "
        "Stage s of p then holds p - s micro-batches at once, or all of them if there are fewer. Every send waits for "
        "its receive, so messages that cross must be one call.",
        shapes="x, y, dx and dy [tokens, HIDDEN], where tokens is len(batch.tokens)",
        may_send="Each micro-batch's activation to the next stage and its gradient to the one before. No collective.",
    ),
    Exercise(
        "step",
        "__main__",
        ("train_step",),
        OVER_REPLICAS,
        task="Give each replica an equal run of the samples, as MicroBatches of MICRO_BATCH samples, or of one if that "
        "does not divide them. Run the pipeline, sum the gradients, and update. The loss is the mean over the targets "
        "of the whole batch, and samples have different numbers of those. Return it and the gradient's norm.",
        shapes="tokens and targets [samples, SEQ]; a MicroBatch's are flat",
        may_send="One all-reduce of one number, besides one call each of the pipeline, reduce, grad_norm and update.",
    ),
    Exercise(
        "saving",
        "checkpoint",
        ("rectangles", "owned_pieces", "save"),
        RESHARDED,
        task="Each rank writes what it owns of optimizer.state() to a file of its own, with write_new_file and "
        "safetensors.numpy.save. Every element is saved once, so an extra copy is left out. Rank 0 then calls "
        "write_index with each rank's list of (tensor's name, whole shape, entry). An entry is a dict of the piece's "
        "file, key, offset, shape and checksum, which is hash_of its values. No two pieces have one key. " + BUFFERS,
        shapes="a stretch [padded size / replicas]; a piece has as many axes as its tensor",
        may_send="No array. One gather of the entries, and two uses of `together`.",
    ),
    Exercise(
        "resharding",
        "reshard",
        ("load", "gather_whole"),
        RESHARDED,
        task="Fill optimizer.data, the stretches of optimizer.state() and optimizer.updates from a checkpoint of any "
        "layout, in the three steps that the top of this file gives. Use read_index, and read_file on one rank for "
        "each file. index['tensors'][name] has a 'shape' and 'blocks', which are the entries that `save` made. "
        + BUFFERS,
        shapes="gather_whole returns a whole tensor, of which a parameter's box is this rank's share",
        may_send="The index, one all-gather for each tensor, three broadcasts of a flat buffer, and two `together`.",
    ),
    Exercise(
        "ring-all-reduce",
        "ring_all_reduce",
        ("all_reduce",),
        (ALONE, Layout(replicas=5)),
        task="Replace x by its sum over the ranks, in place, with the same bits on every rank. Its length may be any "
        "number, even one below the number of ranks. Every send waits for its receive.",
        shapes="x [length], in float32",
        may_send="Only sends and receives, with at most 2(n - 1) shares of ceil(length / n) numbers from each rank.",
    ),
    Exercise(
        "ring-attention",
        "ring_attention",
        ("ring_forward", "ring_backward"),
        (ALONE, Layout(replicas=6)),
        task="Causal attention for this rank's queries. Forward returns the output, and the logarithm of each query's "
        "softmax denominator. Backward returns dq, dk and dv for this rank's own tokens. A rank's memory must not "
        "grow with the ring, so it never holds all the keys. `masked_scores` and `pass_on` may help.",
        shapes="q, k, v, out and their gradients [samples, heads, seq/cp, head_dim]; log_total [..., seq/cp, 1]",
        may_send="Only sends and receives: 2(cp - 1) arrays of k's size in forward, and 4 cp - 2 in backward.",
    ),
    Exercise(
        "zero3",
        "zero3",
        methods("Sharded", "gather", "free", "forward", "backward"),
        OVER_REPLICAS,
        task="Run self.layer's forward and backward, with its parameters' data, and in backward their grad, as views "
        "of whole flat buffers that exist only for that call. Backward adds the replicas' sum for the owned stretch "
        "to self.own_grad. Between calls, nothing of the size of a whole buffer may stay.",
        shapes="a whole buffer [self.padded_size]; self.own_data and self.own_grad [self.padded_size / replicas]",
        may_send="One all-gather of the buffer in forward. Another, and one reduce-scatter, in backward.",
    ),
]
BY_NAME = {exercise.name: exercise for exercise in EXERCISES}


def solution_path(module: str) -> Path:
    path = MINIMAL / f"{module}.py"
    return path if path.exists() else LABS / path.name


def solution(module: str) -> str:
    return re.sub(r"^from mpar\.minimal\.", "from .", solution_path(module).read_text(encoding="utf-8"), flags=re.M)


def modules() -> list[str]:
    """All that a student is given."""
    own = sorted(path.stem for path in MINIMAL.glob("*.py"))
    return list(dict.fromkeys([*own, *(exercise.module for exercise in EXERCISES)]))


def find_function(tree: ast.Module, name: str) -> ast.FunctionDef | None:
    """`name` is a function's, or `Class.method`."""
    node: ast.AST | None = tree
    for part in name.split("."):
        named = [each for each in getattr(node, "body", ()) if getattr(each, "name", None) == part]
        node = named[-1] if named else None
    return node if isinstance(node, ast.FunctionDef) else None
