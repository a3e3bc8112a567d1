import contextlib
import gc
import json
import os
from pathlib import Path

import ml_dtypes  # noqa: F401  (so that tests can name "bfloat16")
import pytest
from hypothesis import settings

from tests.support import models as support

# Seeded, and with no deadline: speed is for the benchmarks.
settings.register_profile("mpar", derandomize=True, deadline=None, database=None)
settings.load_profile("mpar")

FIXTURES = Path(__file__).parent / "fixtures"


def pytest_ignore_collect(collection_path, config):
    """Tests in `on_ranks` folders run under mpirun, from a test that checks that none was skipped."""
    return (collection_path.name == "on_ranks" and not config.getoption("--with-mpi")) or None


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all of PyTorch and transformers


def pytest_configure():
    """Ranks far outnumber cores here. Where Linux allows it, those that wait wake less often, which saves a sixth."""
    with contextlib.suppress(OSError):
        Path("/proc/self/timerslack_ns").write_text("500000")  # every process that the tests start inherits it


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep mpar's cache out of the user's home, and leave the hub's where it is."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    scratch = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share it, so the kernels are compiled once
        scratch = scratch.parent
    os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {name: support.write_model(root / name, config) for name, config in support.CONFIGS.items()}


@pytest.fixture(scope="session")
def ragged(tmp_path_factory):
    return support.write_samples(tmp_path_factory.mktemp("data") / "ragged.jsonl", support.ragged_samples())


@pytest.fixture(scope="session")
def base(models, ragged):
    """Options for a run of a test model."""
    return lambda model="gpt2", **options: {**support.TRAINING, "model": models[model], "data": ragged, **options}


@pytest.fixture(scope="session")
def suite(tmp_path_factory):
    from mpar.golden.suite.writing import write_suite

    folder = tmp_path_factory.mktemp("suite")
    write_suite(folder)
    return folder


@pytest.fixture(scope="session")
def fixtures():
    return FIXTURES


@pytest.fixture(scope="session")
def tables():
    return json.loads((FIXTURES / "paddle_tables.json").read_text())


@pytest.fixture(scope="session")
def world():
    """For the tests in `on_ranks` folders. A rank that fails leaves the others waiting, but not for long."""
    import mpar

    paths = {"mpi": {"device": "cpu"}, "nccl": {"comm": "nccl"}, "staged": {"device": "cuda", "comm": "mpi"}}
    with mpar.connect(hang_timeout=30, **paths[os.environ.get("TRANSPORT", "mpi")]) as connected:
        yield connected
