import ast
import json
import math
import sys

import pytest

from mpar.golden.compare import compare
from tests.support import launch

EXAMPLE = launch.ROOT / "examples/one_page.py"
CONFIG = {
    "model_type": "llama",
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 4,
}
# Takes a pack's weights and batches through the `one_page.py` beside it, and dumps what each step leaves.
DRIVER = """
import sys

import numpy as np
import one_page
from one_page import dp, parameters, tp
from safetensors.numpy import load_file

from mpar.golden import Dump, Reference

pack, dump = Reference(sys.argv[1]), Dump(sys.argv[2])
one_page.MAX_GRAD_NORM = pack.options["max_grad_norm"]
stage = one_page.Stage()
optimizer = one_page.ZeroAdamW()

initial = load_file(pack.init / "model.safetensors")
for parameter in parameters:
    weight = initial[f"{parameter.name}.weight"]
    if parameter.split is not None:
        weight = np.split(weight, tp.size, parameter.split)[tp.rank]
    parameter.data[...] = weight


def record(kind, flat):
    start = 0
    for parameter in parameters:
        part = flat[start : start + parameter.data.size].reshape(parameter.data.shape)
        split = () if parameter.split is None else (parameter.split, tp.rank, tp.size)
        dump.add(f"{kind}/{parameter.name}.weight", part, split=split)
        start += part.size


for step in pack.steps():
    loss, norm = one_page.train_step(stage, optimizer, step.inputs["input_ids"], step.labels, step.learning_rate)
    dump.add("loss", loss)
    dump.add("grad_norm", norm)
    record("grad", np.concatenate(dp.allgather(optimizer.own_grad)))
    record("exp_avg", np.concatenate(dp.allgather(optimizer.exp_avg)))
    record("exp_avg_sq", np.concatenate(dp.allgather(optimizer.exp_avg_sq)))
    record("param", optimizer.data)
    dump.save(step.number)
"""
# Some of the example's text, what replaces it, and the first tensor that is then wrong.
FAULTS = {
    "no sum in backward": (
        "tp.Allreduce(MPI.IN_PLACE, dnormed)",
        "",
        "grad/model.layers.3.post_attention_layernorm.weight",
    ),
    "copies count in the norm": ("parameter.split is not None or tp.rank == 0", "True", "grad_norm"),
    "updates stay with their owners": (
        "dp.Allgather(MPI.IN_PLACE, self.data)",
        "",
        "param/model.layers.0.mlp.down_proj.weight",  # where rank 0's stretch ends
    ),
}


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_page")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    flags = launch.flags(model=folder / "config.json", data="synthetic", seq_len=16, global_batch_size=16)
    launch.python(None, "-m", "mpar.golden", "write", folder / "pack", "--thorough", *flags, "--tolerances", "float32")
    return folder / "pack"


def verdict_on(source, pack, folder):
    (folder / "one_page.py").write_text(source)
    launch.script(8, folder, DRIVER, pack, folder / "dump")
    return compare(pack, folder / "dump", strict=True)


def test_on_eight_ranks_it_matches_a_thorough_pack(pack, tmp_path):
    verdict = verdict_on(EXAMPLE.read_text(), pack, tmp_path)
    assert verdict.ok, verdict.text()
    assert verdict.steps == [1, 2, 3]
    assert not verdict.replicas and not verdict.unresolved
    complete = {kind for kind, (compared, total) in verdict.coverage.items() if compared == total}
    assert complete == {"loss", "grad", "grad_norm", "exp_avg", "exp_avg_sq", "param"}


@pytest.mark.parametrize("fault", FAULTS)
def test_with_one_line_wrong_it_fails_the_pack(fault, pack, tmp_path):
    source, (right, wrong, key) = EXAMPLE.read_text(), FAULTS[fault]
    assert source.count(right) == 1
    verdict = verdict_on(source.replace(right, wrong), pack, tmp_path)
    assert not verdict.ok and verdict.first_difference == key, verdict.text()


def test_with_no_arguments_its_loss_falls_from_chance_to_near_the_best():
    losses = [float(line.split()[3]) for line in launch.python(8, EXAMPLE).stdout.splitlines()]
    assert losses[0] == pytest.approx(math.log(32), abs=0.05)
    assert math.log(2) - 0.05 < losses[-1] < 1


@pytest.mark.parametrize("ranks", [None, 6])
def test_on_a_rank_count_that_does_not_fit_it_says_once_what_it_needs(ranks):
    done = launch.python(ranks, EXAMPLE, status=2)
    assert done.stderr.count(f"N is one of [4, 8, 16, 32], not {ranks or 1}\n") == 1
    assert "Traceback" not in done.stderr


def test_it_imports_only_numpy_mpi4py_and_the_standard_library():
    nodes = list(ast.walk(ast.parse(EXAMPLE.read_text())))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert modules - sys.stdlib_module_names == {"numpy", "mpi4py"}
