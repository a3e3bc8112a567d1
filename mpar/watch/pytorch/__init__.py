"""`mpar.watch` for torch.distributed. Start with watcher.py.

watcher.py      following each call from its start to its end, on a CPU and on a GPU
operators.py    what the arguments of PyTorch's operators mean
store.py        reaching the other ranks through PyTorch's store
job.py          joining a job and leaving it, and explaining the loss of a rank
patching.py     standing in for a function of PyTorch's, which the recorder does too

It does not see the `mpi` backend, symmetric memory, or the end of a batch of messages that compiled code makes. An
operator that is new to mpar is named once, as unseen. A CUDA graph's calls are counted when it is replayed, but a rank
that is stuck in one appears to be in no call. In `split_group`, it does not see whom a rank waits for. Before PyTorch
2.10 it cannot read a call's reduction.
"""
