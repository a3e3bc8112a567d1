"""The exercises. Each is some functions of one file, whose bodies are cut out of the student's copy.

Whatever a statement claims, trials/cases.py tries.
"""

import ast
import re
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
CHAPTERS = HERE.parent / "chapters"
MINIMAL = HERE.parents[1] / "minimal"
# In the order of their imports.
PROGRAM = ("comm", "layers", "model", "pipeline", "zero", "checkpoint", "reshard", "__main__")
LABS = ("ring_all_reduce", "ring_attention", "zero3", "costs")
COSTS = '''"""The cost questions, which the chapters ask. Each answer is a formula of the sizes.

The grader runs the reference at sizes of its own, and compares what that really sent and held with your number.

Every array is of float32, which takes 4 bytes. Only arrays count. The reference sends a step's loss and the gradient's
norm as Python objects, so those do not. Every size splits evenly, so there is no padding. `bandwidth` is in bytes a
second, `flops` in operations a second, and `latency` in seconds.
"""
'''


class Layout(NamedTuple):
    """A grid of ranks on which an answer is tried."""

    tp: int = 1
    pp: int = 1
    replicas: int = 1

    @property
    def ranks(self) -> int:
        return self.tp * self.pp * self.replicas

    def __str__(self) -> str:
        return "one rank" if self.ranks == 1 else f"tp {self.tp} x pp {self.pp} x {self.replicas} replica(s)"


# One rank comes first, so that a fault in the arithmetic is told from one in the messages. A vocabulary of 257 splits
# evenly over no tp, 4 blocks do not over 3 stages, and 3 or 6 replicas need padding. A ring is a group of replicas.
ALONE = Layout()
OVER_TP = (ALONE, Layout(tp=4), Layout(tp=2, pp=2))
OVER_STAGES = (ALONE, Layout(pp=4), Layout(pp=2, replicas=2))
UNEVEN = (ALONE, Layout(tp=2, replicas=3), Layout(pp=3, replicas=2))
RESHARDED = (*UNEVEN[:2], Layout(tp=2, pp=3))  # a save on one of the two is loaded on the other
OVER_REPLICAS = (*UNEVEN, Layout(replicas=6))
THREE_OR_FOUR = (Layout(replicas=3), Layout(replicas=4))
# Each two axes meet both ways round, since a formula may be right only for a length of 1 or 2.
EACH_PAIR = tuple(map(Layout._make, permutations((1, 2, 3))))
ALL_THREE = Layout(tp=2, pp=2, replicas=2)


class Exercise(NamedTuple):
    """What the student writes, and where it is tried."""

    name: str
    chapter: int
    module: str
    functions: str  # their names, with spaces between them; a method's is `Class.method`
    layouts: tuple[Layout, ...]
    statement: str = ""  # a cost question's is in its chapter
    spare: float = 1.05  # it may send this many times as much as the reference does

    @property
    def file(self) -> str:
        return f"{self.module}.py"


EXERCISES = [
    Exercise(
        "ring-all-reduce",
        1,
        "ring_all_reduce",
        "all_reduce",
        OVER_REPLICAS,
        """
        Replace x by its sum over the ranks of `comm`, in place, with the same bits on every rank. Use only sends and
        receives, and only to the two ranks beside this one. Every send waits for its receive. The length may be any
        number, even one below the number of ranks.

        x    [length]
        """,
    ),
    Exercise("collectives-cost", 1, "costs", "all_reduce_bytes all_reduce_seconds", THREE_OR_FOUR),
    Exercise(
        "column-parallel",
        2,
        "layers",
        "ColumnParallelLinear.forward ColumnParallelLinear.backward",
        OVER_TP,
        """
        Forward returns a list, with this rank's outputs for each of self.parameters. Backward adds to each one's grad,
        in place, and returns the whole gradient of x on every rank of self.tp.

        In every layer of this file, keep what backward needs in the queue self.saved. Backward belongs to the oldest
        micro-batch in it, and afterwards nothing of that micro-batch may stay.

        x and dx             [tokens, inputs]
        each weight.data     [outputs/tp, inputs]
        each y and dy        [tokens, outputs/tp]
        """,
    ),
    Exercise(
        "row-parallel",
        2,
        "layers",
        "RowParallelLinear.forward RowParallelLinear.backward",
        OVER_TP,
        """
        Forward returns the whole output on every rank of self.tp. Backward adds to self.weight.grad, in place, and
        returns the gradient of this rank's inputs. It leaves dy as it is, since the caller needs that again. Use
        self.saved as ColumnParallelLinear does.

        x and dx             [tokens, inputs/tp]
        self.weight.data     [outputs, inputs/tp]
        y and dy             [tokens, outputs]
        """,
    ),
    Exercise(
        "embedding",
        2,
        "layers",
        "VocabParallelEmbedding.forward VocabParallelEmbedding.backward",
        OVER_TP,
        """
        Forward returns each token's row of the table, on every rank of self.grid.tp. Backward adds to self.table.grad,
        in place. A token may come several times. Use self.saved as ColumnParallelLinear does. `own_one_hot` may help.

        tokens               [tokens]
        self.table.data      [vocab/tp, hidden]
        y and dy             [tokens, hidden]
        """,
    ),
    Exercise(
        "cross-entropy",
        2,
        "layers",
        "VocabParallelCrossEntropy.forward VocabParallelCrossEntropy.backward",
        OVER_TP,
        """
        Forward returns the sum of the tokens' losses over target_count, as a float that is the same on every rank of
        self.grid.tp. A target of IGNORE adds nothing, and a micro-batch may have no other. Backward returns the
        gradient of this rank's logits. Use self.saved as ColumnParallelLinear does.

        A logit may be as large as 1000 or as small as -1000. The three numbers that a token needs from all the ranks
        are its largest logit, its sum of exponentials, and its target's logit.

        logits and their gradient    [tokens, vocab/tp]
        targets                      [tokens]
        """,
        spare=2,  # for an all-gather of the three numbers
    ),
    Exercise("tensor-cost", 2, "costs", "tp_bytes", (Layout(tp=3), Layout(tp=4))),
    Exercise(
        "replica-sum",
        3,
        "zero",
        "ZeroAdamW.reduce",
        OVER_REPLICAS,
        """
        Each rank of self.dp has the gradient of its own samples in self.grad. Leave the replicas' sum for the stretch
        self.owned in self.own_grad. Then clear self.grad for the next step, even if it has overflowed. The parameters'
        grads are views of it.

        self.grad        [padded size]
        self.own_grad    [padded size / replicas]
        """,
    ),
    Exercise(
        "gradient-norm",
        3,
        "zero",
        "ZeroAdamW.grad_norm",
        OVER_REPLICAS,
        """
        Return the 2-norm of the whole model's gradient on every rank of `world`. It must not be NumPy's float64, which
        would spread to the arrays that it scales, as Python's own float does not. Each rank has a part of the gradient
        in self.own_grad, which must stay as it is. The tp ranks all have copies of the gains, so self.counts_in_norm is
        0 for a gain's elements on all but the first of them.

        self.own_grad and self.counts_in_norm    [padded size / replicas]
        """,
    ),
    Exercise(
        "zero-buffer",
        3,
        "zero",
        "ZeroAdamW.__init__ ZeroAdamW.update",
        OVER_REPLICAS,
        """
        Lay the parameters end to end in two flat buffers, which are padded with zeros to split evenly over the
        replicas. Give each parameter room for its largest_size, so that it starts at the same place on every tp rank.
        Its data keeps its values, and its data and grad become views of the buffers. The other methods need these:

        self.xp and self.dp                  from the grid
        self.data and self.grad              [padded size]; no other array that is kept may take as many bytes
        self.places                          a dict from each Parameter to the slice that its data.size elements fill
        self.owned                           this replica's slice; replica r has the r-th of the equal stretches
        self.own_data                        a view of that stretch of self.data
        self.own_grad                        [padded size / replicas], as are the next three
        self.exp_avg and self.exp_avg_sq     Adam's moments, m and v
        self.counts_in_norm                  for a parameter's elements, 0 if it is_extra_copy, and else 1
        self.updates                         the count of updates, t; a resume sets it, and fills in m and v

        `update` changes the owned stretch, w, and then leaves every replica with all the new weights:

        t = t + 1
        g = own_grad * min(1, MAX_GRAD_NORM / (norm + CLIP_EPSILON))
        m = BETA1 * m + (1 - BETA1) * g
        v = BETA2 * v + (1 - BETA2) * g * g
        w = w - learning_rate * WEIGHT_DECAY * w          for matrices, and not for gains
        w = w - learning_rate * (m / (1 - BETA1^t)) / (sqrt(v / (1 - BETA2^t)) + ADAM_EPSILON)
        """,
    ),
    Exercise(
        "zero3",
        3,
        "zero3",
        "Sharded.gather Sharded.free Sharded.forward Sharded.backward",
        UNEVEN,
        """
        Forward and backward run those of self.layer, with the same arguments, and return what they return. Meanwhile
        its parameters' data, and in backward their grad, are views of whole flat buffers. Backward adds the replicas'
        sum for the owned stretch to self.own_grad. Between calls, nothing of the size of a whole buffer may stay.

        `gather` gives the parameters their data, and `free` takes away their data and grad.

        a whole buffer                     [self.padded_size]
        self.own_data and self.own_grad    [self.padded_size / replicas]
        """,
    ),
    Exercise("zero-cost", 3, "costs", "zero1_held_bytes zero3_bytes", THREE_OR_FOUR),
    Exercise(
        "1f1b",
        4,
        "pipeline",
        "Link.send_forward_recv_backward Link.send_backward_recv_forward one_forward_one_backward",
        OVER_STAGES,
        """
        Take every micro-batch through stage.forward(x, batch) and stage.backward(dy), in the order of 1F1B. There may
        be fewer micro-batches than stages. Use only sends and receives, to the stages beside this one. Every send
        waits for its receive. The stage saves what backward needs, so keep only the latest x, y, dx and dy.

        These two methods send one array and return another. At the pipeline's ends they do nothing, and return None.

        x, y, dx and dy    [tokens, HIDDEN], where tokens is len(batch.tokens)
        """,
    ),
    Exercise(
        "step",
        4,
        "__main__",
        "train_step",
        UNEVEN,
        """
        Give each replica an equal share of the samples, as MicroBatches of MICRO_BATCH samples, or of one if that does
        not divide the share. Run the pipeline, sum the gradients over the replicas, and update. The loss is the mean
        over the targets of the whole batch, and samples have different numbers of those. Return the loss and the
        gradient's norm, as floats.

        tokens and targets    [samples, SEQ]; a MicroBatch's are flat
        """,
    ),
    Exercise("pipeline-cost", 4, "costs", "held_micro_batches bubble", (Layout(pp=3), Layout(pp=4))),
    Exercise(
        "saving",
        5,
        "checkpoint",
        "rectangles owned_pieces save",
        RESHARDED,
        """
        In `save`, each rank writes what it owns of optimizer.state() to a file of its own in `folder`, with
        write_new_file and safetensors.numpy.save. No array is sent. Every element is saved once, in as few pieces as
        will do, so padding and a parameter that is_extra_copy are left out.

        Rank 0 calls write_index, with a list for each rank of (tensor's name, whole shape, entry). An entry is a dict
        of one piece's "file", "key", "offset", "shape" and "checksum". The last is hash_of its values, and no two
        pieces in the checkpoint have one key. A tensor's name is a prefix from state(), and then parameter.name.

        If any rank cannot write its file, there must be no index. After any write that fails, all the ranks must stop:
        see `together`.

        optimizer.places maps each Parameter to its slice of a flat buffer, and optimizer.owned is this replica's slice.

        a stretch    [padded size / replicas]
        a piece      as many axes as its tensor
        """,
        spare=3,  # for longer names, or more pieces
    ),
    Exercise(
        "resharding",
        5,
        "reshard",
        "load gather_whole",
        RESHARDED,
        """
        Fill optimizer.data, the stretches of optimizer.state() and optimizer.updates from a checkpoint of any layout,
        in the three steps that the top of this file gives. Use read_index, and read_file on just one rank for each
        file, and spread the files evenly over the readers. If either refuses, all the ranks must stop: see `together`.
        Put one tensor together at a time, in one call, and keep no more of it than this rank needs. The optimizer may
        have trained before.

        index["step"] is the count of updates. index["tensors"][name] has the tensor's "shape" and its "blocks", which
        are the entries that `save` made. Only those say where a piece lies: its file and key may be any names. A
        tensor's name is a prefix from state(), and then parameter.name.

        optimizer.places maps each Parameter to its slice of a flat buffer, and optimizer.owned is this replica's slice.

        gather_whole returns a whole tensor, of which parameter.box is this rank's share.
        """,
        spare=6,  # the padding depends on who reads what, and may be a whole tensor for each rank
    ),
    Exercise("checkpoint-cost", 5, "costs", "saved_bytes broadcast_bytes", (UNEVEN[1], Layout(tp=3, replicas=2))),
    Exercise(
        "ring-attention",
        6,
        "ring_attention",
        "ring_forward ring_backward",
        OVER_REPLICAS,
        """
        Causal attention for this rank's queries. Forward returns `out`, and `log_total`, the logarithm of each query's
        sum of exp(score) over all its keys. Backward returns dq, dk and dv for this rank's own tokens. Both leave
        their arguments as they are. A score may be as large as 1000 or as small as -1000.

        Use only sends and receives, and only to the two ranks beside this one. A rank's memory must not grow with the
        ring, so it never holds all the keys. `masked_scores` and `pass_on` may help, and the chapter derives the rest.

        q, k, v, out and their gradients    [samples, heads, seq/cp, head_dim]
        log_total                           [samples, heads, seq/cp, 1]
        """,
    ),
    Exercise("attention-cost", 6, "costs", "ring_bytes break_even_tokens", THREE_OR_FOUR),
    Exercise("layout-cost", 7, "costs", "step_bytes least_replica_tokens", (*EACH_PAIR, ALL_THREE)),
]
# This is no exercise. It is tried once all those of PROGRAM have passed, with all their answers at once.
TOGETHER = Exercise("together", 0, "", "", RESHARDED[1:])
BY_NAME = {exercise.name: exercise for exercise in EXERCISES}


def solution_path(module: str) -> Path:
    return (HERE / "labs" if module in LABS else MINIMAL) / f"{module}.py"


def solution(module: str) -> str:
    """The cost questions have none. They are the chapters' functions, which have only a docstring."""
    if module == "costs":
        pages = "".join(page.read_text("utf-8") for page in sorted(CHAPTERS.glob("*.md")))
        return "\n\n".join([COSTS, *re.findall(r'^def \w+\([^\n]*\n    """.*?"""\n', pages, re.M | re.S)])
    return re.sub(r"^from mpar\.minimal\.", "from .", solution_path(module).read_text("utf-8"), flags=re.M)


def find_function(tree: ast.Module, name: str) -> ast.FunctionDef | None:
    """`name` is a function's, or `Class.method`."""
    node: ast.AST | None = tree
    for part in name.split("."):
        node = {getattr(each, "name", None): each for each in getattr(node, "body", ())}.get(part)
    return node if isinstance(node, ast.FunctionDef) else None
