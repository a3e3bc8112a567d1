import shutil

import pytest

from mpar.files.pack import Pack, write_manifest
from mpar.golden.suite.cases import CASES
from mpar.golden.tolerance import measure


@pytest.fixture(scope="session")
def measured_suite(suite, tmp_path_factory):
    """With its tolerances kept, for tests that compare many times."""
    folder = shutil.copytree(suite, tmp_path_factory.mktemp("measured") / "suite")
    for pack in (Pack(folder / name) for name in CASES):
        write_manifest(pack.folder, pack.manifest | {"tolerances": {"float32": measure(pack, "float32")}})
    return folder
