"""The conformance suite: its bytes, and one verdict on all its cases."""

import hashlib
import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from mpar.golden.__main__ import main
from mpar.golden.suite.cases import CASES, VERSION
from mpar.terminal import run_command
from tests.support import launch
from tests.support.manual import PAGES, blocks

# If these change, so must the version. Adopters' lists of skips and failures are for one version.
CHECKSUMS = {
    1: {
        "tied_clip": "671f9613338cef25",
        "unequal_targets": "aa089db1a2b06863",
        "row_biases": "46a892f9fb41b3c6",
        "odd_vocabulary": "957ca8ab34e9ff99",
        "shared_key_heads": "7a560e23a7b7afd4",
        "sliding_window": "0c9922a7612bbc07",
        "packed_documents": "a728a8233287a75e",
        "experts": "51178caeb8b7e2ab",
        "frozen_weights": "b95adb8cb6728617",
        "muon": "903e50cf014734a2",
        "resume": "2c8f044449ed57e6",
        "dropout": "a75ea87eb6e00621",
        "adam_epsilon": "5d96e71d106fdece",
    },
}


def checksum(folder):
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        digest.update(path.relative_to(folder).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def checksums(suite):
    return {name: checksum(suite / name) for name in CASES}


def test_the_suite_has_the_bytes_of_its_version_and_is_small(suite):
    assert checksums(suite) == CHECKSUMS[VERSION]
    assert sum(path.stat().st_size for path in suite.rglob("*")) < 50e6


@pytest.mark.long
def test_an_older_processor_writes_the_same_bytes_over_an_unfinished_suite(suite, tmp_path):
    shutil.copytree(suite, tmp_path / "again")
    (tmp_path / "again/muon/manifest.json").unlink()
    older = {"OPENBLAS_CORETYPE": "Nehalem", "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4", "OMP_NUM_THREADS": "2"}
    launch.python(None, "-m", "mpar.golden", "suite", "again", env=older, cwd=tmp_path, cold=True)
    assert checksum(tmp_path / "again") == checksum(suite)


def test_the_example_passes_every_case(measured_suite, tmp_path, capsys):
    launch.here(launch.ROOT / "examples/referee_pytorch.py", measured_suite, tmp_path)
    assert main(["compare", str(measured_suite), str(tmp_path), "--json"]) == 0
    verdict = json.loads(capsys.readouterr().out)
    assert verdict["ok"] and list(verdict["cases"]) == list(CASES)
    assert all(each["verdict"] == "pass" and each["steps"] == [1, 2] for each in verdict["cases"].values())


@pytest.mark.long
def test_the_manuals_test_runs_the_suite_and_shows_its_verdict(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(launch.ROOT))
    (tmp_path / "examples").symlink_to(launch.ROOT / "examples")
    (tmp_path / "expected.txt").write_text("fail dropout\n" + "".join(f"skip {name}\n" for name in list(CASES)[:9]))
    exec(*blocks("suite.md", "py"), program := {})
    with pytest.raises(AssertionError, match="FAIL: version 1 of the suite; skipped 9, pass 3, unexpected pass 1"):
        program["test_the_stack_conforms"](tmp_path)


def test_the_manual_has_each_case_with_its_report_and_what_it_needs():
    rows = {row.split("`")[1]: row for row in PAGES["suite.md"].splitlines() if row.startswith("| `") and "http" in row}
    assert list(rows) == list(CASES)
    for name, case in CASES.items():
        assert f"({case.report})" in rows[name] and rows[name].split("|")[-2].strip(" `") == "".join(case.needs[1:])


class Adopter:
    """Its candidates are the suite's own tensors, for two cases. It skips the others."""

    def __init__(self, suite, folder, capsys):
        self.suite, self.folder, self.capsys = suite, folder, capsys
        for name in ("row_biases", "resume"):
            (folder / name).mkdir()
            self.save(name)

    def save(self, name, keep=lambda key: True, factor=1):
        for file in ("step-1.safetensors", "step-2.safetensors"):
            tensors = {key: value for key, value in load_file(self.suite / name / file).items() if keep(key)}
            scaled = {key: value * factor for key, value in tensors.items() if key.startswith("grad/")}
            save_file(tensors | scaled, self.folder / name / file)

    def compare(self, *flags, expect=""):
        skips = "".join(f"skip {name}\n" for name in CASES if name not in ("row_biases", "resume"))
        (self.folder / "expected.txt").write_text(expect + skips, encoding="utf-8")
        words = ["compare", self.suite, self.folder, "--expect", self.folder / "expected.txt", *flags]
        return run_command(main, list(map(str, words))), "".join(self.capsys.readouterr())

    def outcomes(self, expect=""):
        status, text = self.compare("--json", "--no_cause", expect=expect)
        verdict = json.loads(text)
        assert verdict["ok"] == (status == 0) and verdict["cases"]["muon"]["outcome"] == "skipped"
        return status, verdict["cases"]["row_biases"]["outcome"], verdict["cases"]["resume"]["outcome"]


@pytest.fixture
def adopter(measured_suite, tmp_path, capsys):
    return Adopter(measured_suite, tmp_path, capsys)


def test_a_failure_is_named_unless_it_is_expected_and_then_a_pass_is_reported(adopter):
    expect = "\ufeff# Ours.\r\n\r\nfail  row_biases # until the next release\r\n"
    assert adopter.outcomes() == (0, "pass", "pass")
    assert adopter.outcomes(expect) == (1, "unexpected pass", "pass")
    adopter.save("row_biases", keep=lambda key: key.startswith("grad/"), factor=2)
    assert adopter.outcomes(expect) == (0, "expected failure", "pass")

    status, text = adopter.compare()
    row = next(line for line in text.splitlines() if line.startswith("row_biases"))
    assert status == 1 and "FAIL" in row and "2 times too large" in row and text.splitlines()[-1].startswith("FAIL")
    assert f"row_biases aims at this fault: {CASES['row_biases'].fault}" in text


@pytest.mark.parametrize(
    ("keep", "outcomes"),
    [
        (lambda key: not key.startswith("grad"), (3, "incomplete", "incomplete")),
        (lambda key: key != "grad/model.norm.weight", (3, "incomplete", "incomplete")),
        (lambda key: key.startswith("grad/"), (3, "pass", "incomplete")),  # a lost moment shows only in the update
    ],
)
def test_a_case_is_incomplete_without_the_tensors_that_its_fault_needs(adopter, keep, outcomes):
    adopter.save("row_biases", keep)
    adopter.save("resume", keep)
    assert adopter.outcomes() == outcomes


@pytest.mark.parametrize("step", [1, 2])
def test_a_case_is_incomplete_if_any_one_step_lacks_a_gradient(adopter, step):
    path = adopter.folder / f"row_biases/step-{step}.safetensors"
    save_file({key: value for key, value in load_file(path).items() if key != "grad/model.norm.weight"}, path)
    status, text = adopter.compare()
    assert status == 3 and f"step {step} lacks grad/model.norm.weight" in text


def test_a_case_is_incomplete_without_a_step_or_a_candidate_even_if_it_is_expected_to_fail(adopter):
    (adopter.folder / "resume/step-2.safetensors").unlink()
    shutil.rmtree(adopter.folder / "row_biases")
    assert adopter.outcomes("fail row_biases\n") == (3, "incomplete", "incomplete")
    _, text = adopter.compare()
    assert "there is no candidate in" in text and "it lacks step 2" in text


@pytest.mark.parametrize(
    ("expect", "flags", "words"),
    [
        ("skip row_bias\n", [], "line 1: the suite has no case row_bias; did you mean row_biases?"),
        ("resume\n", [], "line 1: write `skip NAME` or `fail NAME`"),
        ("fail muon\n", [], "muon is listed both to skip and to fail"),
        ("skip resume\nskip row_biases\n", [], "skips every case"),
        ("", ["--step", "1"], "--step has no meaning for a suite"),
    ],
)
def test_a_bad_list_or_flag_is_refused(adopter, expect, flags, words):
    status, text = adopter.compare(*flags, expect=expect)
    assert status == 2 and words in text


def test_the_suite_is_not_written_over_other_files(tmp_path, capsys):
    (tmp_path / "experts").mkdir()
    assert run_command(main, ["suite", str(tmp_path)]) == 2
    assert "already holds experts" in capsys.readouterr().err and len(list(tmp_path.iterdir())) == 1
