"""The default micro-batch on a GPU: the largest that a dry run finds room for.

A GPU works faster than Python can feed it small launches. The choice goes by a card's whole memory and not by what is
free, so that every run of a job makes the same one.
"""

from collections.abc import Callable

from mpar.job.dry.costs import ORIGIN, DryRun
from mpar.job.job import Job
from mpar.layout.params import PerAxis

MOST_TOKENS = 2**15  # on a rank. More gain nothing.
USABLE = 2 / 3  # of the memory. The rest is for the libraries' workspaces, and for gaps in CuPy's pool.


def largest_that_fits(default: Job, job_with: Callable[[int], Job], memory: int) -> Job:
    """`job_with` makes the job whose micro-batch has at most that many tokens. `memory` is one rank's."""
    dry = DryRun(on_gpu=True)
    stages = [ORIGIN | {"pp": stage} for stage in range(default.degrees.pp)]  # rank 0 of an axis has its largest share

    def fits(job: Job, at: PerAxis) -> bool:
        return sum(dry.footprint(job, at)) <= USABLE * memory

    job = job_with(MOST_TOKENS * default.degrees.cp)
    while job.micro_batch > 1 and not all(fits(job, at) for at in stages):
        smaller = job_with(job.micro_batch * job.seq_len - 1)
        if smaller.micro_batch == job.micro_batch:
            break
        job = smaller
    return job
