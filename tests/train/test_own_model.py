"""`--model FILE.py` gets all that a built-in family has, and only code that the user names is run."""

import json

import pytest

from tests.support import launch
from tests.support.compare import relative_error
from tests.support.runs import run_all

EXAMPLE = launch.ROOT / "examples/custom_model.py"
QUICK = {"data": "synthetic", "seq_len": 7, "global_batch_size": 8, "max_steps": 3, "dropout": 0.1}
LAYOUTS = {
    "one": {"ranks": 1},
    "picked": {"ranks": 8},
    "sequence": {"ranks": 4, "tp": 2, "shard": 2, "sequence_parallel": True, "recompute": True},
    "interleaved": {"ranks": 4, "tp": 2, "pp": 2, "virtual_pp_degree": 2},
    "gpipe": {"ranks": 4, "pp": 4, "schedule": "gpipe"},
    "v2": {"ranks": 4, "tp": 1, "shard": 2, "sharding_parallel_config": "split_param sharding_comm_overlap"},
}

# Blocks 1 and 3 are one block, and the gain is whole on every tp rank, so its gradient is partial.
SHARED = f"""
import runpy
from mpar import nn
example = runpy.run_path({str(EXAMPLE)!r})

class Scale(nn.Layer):
    def __init__(self, ctx):
        self.ops, self.gain = ctx.ops, ctx.parameter("scale", (64,), partial=["tp"] * ctx.sequence_parallel, mean=1.0)
    def forward(self, x, batch):
        return x * self.gain.data, x
    def backward(self, x, dy, batch):
        self.ops.add_token_sum(self.gain.grad, dy, x)
        return dy * self.gain.data

def units(ctx):
    embedding, *blocks, head = example["units"](ctx)
    again = nn.Sequential(*example["block"](ctx, "blocks.1", nn.Rotary(ctx.ops, 16, 1e4)).layers)
    first, third = (nn.Sequential(blocks[index], Scale(ctx)) for index in (0, 2))
    return [embedding, first, blocks[1], third, again, head]

model = nn.Model(units, vocab=256, positions=64, tp_divides={{"heads": 4}})
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "shared.py").write_text(SHARED)
    exact = QUICK | {"model": EXAMPLE, "exact": True}
    plan = {name: exact | layout for name, layout in LAYOUTS.items()}
    plan |= {f"float32 {name}": QUICK | {"model": EXAMPLE} | LAYOUTS[name] for name in ("one", "picked")}
    plan |= {f"shared {name}": exact | {"model": folder / "shared.py"} | LAYOUTS[name] for name in LAYOUTS}
    stopped = {"output_dir": folder / "stopped", "save_steps": 1}
    plan["stopped"] = exact | LAYOUTS["picked"] | stopped | {"stop_after": 1}
    plan["resumed"] = {"ranks": 2, "pp": 2, "model": EXAMPLE, "resume": folder / "stopped/checkpoint-1"}
    return run_all(folder, plan)


@pytest.mark.parametrize("name", [*list(LAYOUTS)[1:], "resumed"])
@pytest.mark.long
def test_every_layout_has_the_same_bits(runs, name):
    assert runs[name].digest == runs["one"].digest


@pytest.mark.parametrize("name", list(LAYOUTS)[1:])
@pytest.mark.long
def test_any_stages_may_share_a_weight(runs, name):
    assert runs[f"shared {name}"].digest == runs["shared one"].digest != runs["one"].digest


@pytest.mark.long
def test_float32_is_within_rounding_and_the_gain_learns(runs):
    gain = "blocks.2.gain.weight"
    for name in ("float32 one", "float32 picked"):
        assert relative_error(runs[name].tensors[f"grad/{gain}"], runs["one"].tensors[f"grad/{gain}"]) < 1e-4
    assert (runs["one"].tensors[f"param/{gain}"] != 1).all()


@pytest.mark.parametrize("ranks", [None, 2])
def test_the_example_checks_its_own_gradients(ranks):
    assert "gradients agree with finite differences" in launch.python(ranks, EXAMPLE).stdout


def test_a_pack_of_it_judges_another_layout(tmp_path):
    words = launch.flags(model=EXAMPLE, data="synthetic", seq_len=7, global_batch_size=4, max_steps=1)
    launch.python(None, "-m", "mpar.golden", "write", tmp_path / "pack", *words)
    launch.python(2, "-m", "mpar.train", *words, "--tp", 2, "--golden", tmp_path / "other", cwd=tmp_path)
    done = launch.python(None, "-m", "mpar.golden", "compare", tmp_path / "pack", tmp_path / "other", "--json")
    verdict = json.loads(done.stdout)
    assert verdict["ok"] and not verdict["absent"]


def test_a_checkpoint_names_its_file_and_never_runs_it(tmp_path):
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text() + "\nopen('ran', 'w').close()\n")
    words = launch.flags(**QUICK, stop_after=1, output_dir="out")
    launch.python(None, "-m", "mpar.train", *words, "--model", "mine.py", cwd=tmp_path)
    (tmp_path / "ran").unlink()
    launch.python(None, "-m", "mpar.checkpoint", "export", "out", "export", cwd=tmp_path)
    for command in (
        ["mpar.train", "--resume", "out"],
        ["mpar.train", "--model", "export"],
        ["mpar.plan", "--ranks", 1, "--model", "export/config.json"],
        ["mpar.checkpoint", "reshard", "out", "two", "--tp", 2],
    ):
        assert "add --model mine.py" in launch.python(None, "-m", *command, cwd=tmp_path, status=2).stderr
    assert not (tmp_path / "ran").exists()
    launch.python(None, "-m", "mpar.checkpoint", "reshard", "out", "two", "--tp", 2, "--model", "mine.py", cwd=tmp_path)
    launch.python(2, "-m", "mpar.train", "--resume", "two", "--model", "mine.py", "--output_dir", "on", cwd=tmp_path)
    assert launch.summary(tmp_path / "on")["finished"]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("", "must set `model` to an mpar.nn.Model"),
        ("from mpar import nn; model = nn.Model(lambda ctx: [], 256, 8)", "must return a list of layers"),
        ("from mpar import nn; model = nn.Model(lambda ctx: [], 2.5, 8)", "vocab must be a whole number"),
    ],
)
def test_a_file_without_a_model_gets_one_message(tmp_path, source, words):
    (tmp_path / "m.py").write_text(source)
    (message,) = launch.messages(launch.train(2, tmp_path / "out", model=tmp_path / "m.py", status=2))
    assert words in message
