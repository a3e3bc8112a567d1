"""The engine judges mpar.minimal: a strict, thorough pack, on each layout, device and reshard."""

import json
import shutil

import pytest

from mpar.golden.compare import compare
from tests.support import launch, tiers

CANDIDATE = launch.ROOT / "tools/minimal_candidate.py"
# Ranks, tp and pp.
LAYOUTS = {
    "one rank": (1, 1, 1),
    "the default": (8, 2, 2),
    "tp 4": (4, 4, 1),
    "uneven stages": (3, 1, 3),
    "a padded buffer": (6, 2, 1),
    "fewer micro-batches than stages": (16, 1, 4),
    "micro-batches of one sample": (6, 1, 2),
}
# The layouts of steps 1, 2 and 3.
JOURNEYS = {
    "shrinking": [(6, 2, 1), (4, 1, 4), (1, 1, 1)],
    "growing": [(1, 1, 1), (4, 4, 1), (6, 1, 2)],
}


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minimal")
    launch.python(None, "-m", "mpar.minimal", *launch.flags(tp=1, pp=1, steps=0, save=folder / "start"))
    config = json.loads((folder / "start/metadata.json").read_text())["model_config"]
    (folder / "config.json").write_text(json.dumps(config))
    flags = launch.flags(model=folder / "config.json", data="synthetic", seq_len=16, global_batch_size=24)
    launch.python(None, "-m", "mpar.golden", "write", folder / "pack", "--thorough", *flags, "--tolerances", "float32")
    return folder / "pack"


def take_steps(pack, folder, layout, program=CANDIDATE, **options):
    ranks, tp, pp = layout
    launch.python(
        ranks, program, pack, folder / "dump", *launch.flags(tp=tp, pp=pp, **options), env=launch.WITH_DOUBLES
    )


def assert_passes(pack, folder):
    verdict = compare(pack, folder / "dump", strict=True)
    assert verdict.ok and verdict.steps == [1, 2, 3], verdict.text()
    assert not verdict.replicas and not verdict.unresolved  # copies are the same bits
    complete = {kind for kind, (compared, total) in verdict.coverage.items() if compared == total}
    assert complete == {"loss", "grad", "grad_norm", "exp_avg", "exp_avg_sq", "param"}


@pytest.mark.parametrize("name", tiers.cases(LAYOUTS, list(LAYOUTS)[5:]))
def test_a_layout_passes(pack, tmp_path, name):
    take_steps(pack, tmp_path, LAYOUTS[name])
    assert_passes(pack, tmp_path)


@pytest.mark.parametrize("name", tiers.cases(LAYOUTS, LAYOUTS.keys() - {"the default"}))
def test_a_layout_passes_under_nccls_rules(pack, tmp_path, monkeypatch, name):
    monkeypatch.setenv("DOUBLE_GPUS", "16")
    take_steps(pack, tmp_path, LAYOUTS[name], device="cuda")
    assert_passes(pack, tmp_path)


@pytest.mark.parametrize(
    ("name", "device"), [("shrinking", "cpu"), pytest.param("growing", "cuda", marks=pytest.mark.long)]
)
def test_it_passes_through_two_reshards(pack, tmp_path, name, device):
    for step, layout in enumerate(JOURNEYS[name], start=1):
        resume = {"resume": tmp_path / f"after-{step - 1}"} if step > 1 else {}
        take_steps(pack, tmp_path, layout, device=device, steps=step, save=tmp_path / f"after-{step}", **resume)
    assert_passes(pack, tmp_path)


# A file, some of its text, what replaces it, and the first tensor that is then wrong.
FAULTS = {
    "no sum in backward": ("layers.py", "self.tp.Allreduce(MPI.IN_PLACE, dx)", "", "grad/model.norm.weight"),
    "copies count in the norm": ("zero.py", "not parameter.is_extra_copy", "True", "grad_norm"),
    "updates stay with their owners": ("zero.py", "self.dp.Allgather(MPI.IN_PLACE, self.data)", "", "param/"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_with_one_line_wrong_a_copy_fails(pack, tmp_path, fault):
    file, right, wrong, key = FAULTS[fault]
    copy = shutil.copytree(launch.ROOT / "mpar/minimal", tmp_path / "minimal")
    source = (copy / file).read_text()
    assert source.count(right) == 1
    (copy / file).write_text(source.replace(right, wrong))
    (tmp_path / "candidate.py").write_text(CANDIDATE.read_text().replace("from mpar.minimal", "from minimal"))
    take_steps(pack, tmp_path, (4, 2, 1), tmp_path / "candidate.py", steps=1)
    verdict = compare(pack, tmp_path / "dump", strict=True)
    assert not verdict.ok and verdict.first_difference.startswith(key), verdict.text()
