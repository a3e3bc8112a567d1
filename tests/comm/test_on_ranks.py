"""Runs the pytest-mpi tests under mpirun, with a time limit, and fails unless every rank passed every one."""

import re

import pytest

from tests.support import launch


@pytest.mark.parametrize(
    ("ranks", "path"),
    [(3, "mpi"), (4, "nccl"), *(pytest.param(*case, marks=pytest.mark.long) for case in [(4, "mpi"), (3, "staged")])],
)
def test_on_ranks(ranks, path):
    folders = sorted(str(folder) for folder in (launch.ROOT / "tests").glob("*/on_ranks"))
    arguments = [
        "-m",
        "pytest",
        "--with-mpi",
        "-q",
        "-x",
        "-p",
        "no:cacheprovider",
        "-p",
        "no:hypothesispytest",
        *folders,
    ]
    env = {"TRANSPORT": path, "PYTEST_XDIST_WORKER": None, **launch.WITH_DOUBLES}
    done = launch.python(ranks, *arguments, env=env, cwd=launch.ROOT, timeout=180)
    counts = re.findall(r"(\d+) passed", done.stdout)
    assert len(counts) == ranks and len(set(counts)) == 1 and int(counts[0]) >= 30, done.stdout
    assert "skipped" not in done.stdout
