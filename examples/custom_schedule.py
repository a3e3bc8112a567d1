"""A schedule of your own: GPipe that takes its backwards newest first, and leaves the weights' gradients for last.

mpirun -n 2 python -m mpar.train --pp 2 --schedule examples/custom_schedule.py --max_steps 2
python -m mpar.plan --ranks 4 --pp 4 --schedule examples/custom_schedule.py
"""

from collections.abc import Iterator


def schedule(rank: int, ranks: int, micro_batches: int) -> Iterator[str]:
    """One pipeline rank's ops. Each is a chunk of the model, a letter and a micro-batch.

    F is forward, I the input's gradient, W the weights' gradients, and B is I and W together.
    """
    chunk = rank  # a rank may have any chunks, as long as each has one rank
    for micro in range(micro_batches):
        yield f"{chunk}F{micro}"
    for micro in reversed(range(micro_batches)):
        yield f"{chunk}I{micro}"  # the rank before is waiting for these
    for micro in range(micro_batches):
        yield f"{chunk}W{micro}"  # and nobody for these
