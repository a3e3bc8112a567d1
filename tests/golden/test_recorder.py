"""`golden record` only looks, and always stops."""

import pytest

from mpar.golden.recording.compare import compare_recording
from tests.golden.recorded import SCRIPTS, run
from tests.support import launch


def test_the_script_is_ended_at_its_last_update_with_no_chance_to_save(tmp_path):
    said = run(tmp_path / "out", "endings.py tf32", steps=2)
    assert "finished step 1\n" in said and "finished step 2" not in said and "saving" not in said
    assert "recorded 2 step(s)" in said and compare_recording(tmp_path / "out").steps == [1, 2]


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("endings.py by_hand", 2, "no torch.optim.Optimizer"),
        ("endings.py never_steps", 2, "and no optimizer's step"),
        ("endings.py nothing", 2, "ended with no step"),
        ("endings.py raises", 1, "KeyError: 'its own'"),
        ("habits.py lazy", 2, "lazy weights"),
    ],
)
def test_what_cannot_be_recorded_is_given_up_early(tmp_path, command, status, words):
    said = run(tmp_path / "out", command, status=status)
    assert words in said and "finished step 100" not in said


def test_a_recording_that_would_not_fit_the_disk_is_refused_before_it_begins(tmp_path):
    said = run(tmp_path / "out", "own_loop.py", steps=10**12, status=2)
    assert "lower --steps" in said and "Traceback" not in said and not (tmp_path / "out").exists()


def record_cold(folder, script, *arguments, status=0):
    words = ["-m", "mpar.golden", "record", folder, SCRIPTS / script, *arguments]
    return launch.python(None, *words, status=status, cold=True, env={"GLOO_SOCKET_IFNAME": launch.LOOPBACK})


@pytest.mark.long
def test_ranks_that_the_script_spawns_are_recorded_and_their_parent_is_stopped(tmp_path):
    done = record_cold(tmp_path / "out", "endings.py", "spawn", tmp_path / "meeting")
    verdict = compare_recording(tmp_path / "out")
    assert verdict.ok and "replicas" in verdict.checked and "goes on" not in done.stdout, verdict.text()


@pytest.mark.long
def test_a_spawned_rank_that_is_given_up_on_gives_one_error(tmp_path):
    done = record_cold(tmp_path / "out", "endings.py", "spawn_by_hand", status=2)
    assert "no torch.optim.Optimizer" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.long
def test_a_compiled_model_is_judged(tmp_path):
    record_cold(tmp_path / "out", "own_loop.py", "--compile")
    assert compare_recording(tmp_path / "out").ok


@pytest.mark.parametrize("flags", ["--dropout 0.1", pytest.param("--precision bfloat16", marks=pytest.mark.long)])
def test_recording_changes_neither_the_losses_nor_the_random_numbers(tmp_path, flags, capsys, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    launch.here(SCRIPTS / "own_loop.py", "--iterations", 3, *flags.split())
    alone = capsys.readouterr().out
    assert alone.count("loss") == 3 and alone in run(tmp_path / "out", f"own_loop.py --iterations 3 {flags}", steps=4)


TF32 = """
import torch
from mpar.golden.recorder.operators import uses_tf32
assert uses_tf32(is_matrix_product=False) and not uses_tf32(is_matrix_product=True)  # PyTorch's defaults
torch.set_float32_matmul_precision("high")
assert uses_tf32(is_matrix_product=True)
if hasattr(torch.backends, "fp32_precision"):  # after which the older setting cannot be read
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    assert not uses_tf32(is_matrix_product=True)
"""


@pytest.mark.long
def test_tf32_is_read_in_whichever_way_it_was_set():
    launch.python(None, "-c", TF32)
