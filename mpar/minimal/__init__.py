"""Hybrid-parallel training of a small Llama, with every array and every message in sight. There is no autograd.

    mpirun -n 8 python -m mpar.minimal

                  stage 0                  stage 1
                  embedding, blocks 0-1    blocks 2-3, head
    replica 0     ranks 0 and 1      <->   ranks 2 and 3        takes the first half of each batch
    replica 1     ranks 4 and 5      <->   ranks 6 and 7        takes the second half

Tensor parallelism (tp) splits each matrix between the ranks of a stage.
Pipeline parallelism (pp) gives each stage some of the blocks.
Data parallelism (dp) gives each replica some of the samples, and ZeRO-1 gives it a part of the update.

Read the files in this order:

    comm.py         the grid of ranks: NumPy arrays over MPI, or CuPy arrays over NCCL
    layers.py       tensor parallelism: the two linear layers, the embedding and the loss
    model.py        the Llama, cut into stages
    pipeline.py     the messages between stages, and the 1F1B schedule
    zero.py         ZeRO-1: AdamW on a padded flat buffer
    __main__.py     the step, and the loop
    checkpoint.py   a file for each rank, and an index
    reshard.py      loading those files on any layout, by all-gather and broadcast

In backward, `dx` means the gradient of the loss with respect to `x`. In a shape, `n/tp` is one rank's share of n.
This folder needs only NumPy 2, mpi4py, safetensors and xxhash, and CuPy for GPUs. It imports nothing else of mpar, so
a copy of it runs as `python -m FOLDER`.
"""
