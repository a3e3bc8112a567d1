"""Whatever a release offered keeps working. The fixtures were recorded by that release, and are never rewritten."""

import json
import shutil

import pytest

from mpar.learn.__main__ import lessons
from tests.release import surface
from tests.support import launch

FIXTURES = launch.ROOT / "tests/fixtures"
RECORDS = {path.parent.name: json.loads(path.read_text()) for path in sorted(FIXTURES.glob("release-*/surface.json"))}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")
each_release = pytest.mark.parametrize("release", RECORDS)


def each_entry(section):
    cases = [(release, name) for release, record in RECORDS.items() for name in record.get(section, ())]
    return pytest.mark.parametrize(("release", "name"), cases)


@each_entry("flags")
def test_flags_and_arguments(release, name):
    old, new = RECORDS[release]["flags"][name], surface.flags()[name]
    assert new["arguments"] == old["arguments"]
    assert not {flag for flag, choices in old["flags"].items() if not {*choices} <= {*new["flags"].get(flag, ["gone"])}}
    assert old["flags"].keys() <= new["flags"].keys()


@each_release
def test_options_keep_their_defaults_and_values(release):
    now = surface.options()
    for name, old in RECORDS[release]["options"].items():
        assert now[name]["default"] == old["default"], name
        assert not now[name]["choices"] or {*old["choices"]} <= {*now[name]["choices"]}, name


def breaks(old, new):
    """Why a call that fitted the parameters `old` may not fit `new`, or None."""
    now = {name: (position, kind, default) for position, (name, kind, default) in enumerate(new)}
    for position, (name, kind, default) in enumerate(old):
        if name not in now:
            return f"{name} is gone"
        if kind in POSITIONAL and now[name][:2] != (position, kind):
            return f"{name} has moved"
        if default is not None and now[name][2] != default:
            return f"{name} has another default"
    added = [p for p in new if p[0] not in [name for name, _, _ in old]]
    return next(
        (f"{name} is new and required" for name, kind, default in added if not default and "VAR" not in kind), None
    )


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        ([("x", "P", None), ("n", "P", "1"), ("more", "P", "0")], None),
        ([("x", "P", None)], "n is gone"),
        ([("x", "P", None), ("more", "P", "0"), ("n", "P", "1")], "n has moved"),
        ([("x", "P", None), ("n", "P", "2")], "n has another default"),
        ([("x", "P", None), ("n", "P", "1"), ("more", "KEYWORD_ONLY", None)], "more is new and required"),
    ],
)
def test_the_comparison_of_signatures_can_fail(new, reason):
    def spelled(parameters):
        return [(name, "POSITIONAL_OR_KEYWORD" if kind == "P" else kind, default) for name, kind, default in parameters]

    assert breaks(spelled([("x", "P", None), ("n", "P", "1")]), spelled(new)) == reason


@each_release
def test_public_names_and_signatures(release):
    now, released = surface.names(), RECORDS[release]["names"]
    assert not released.keys() - now.keys()
    reasons = {name: breaks(old, now[name]) for name, old in released.items() if old is not None}
    assert not {name: reason for name, reason in reasons.items() if reason}


@each_release
def test_lessons_and_documented_paths(release):
    assert {*RECORDS[release]["lessons"]} <= lessons().keys()
    assert not [path for path in RECORDS[release]["paths"] if not (launch.ROOT / path).exists()]


@pytest.mark.long
def test_json_keys(tmp_path):
    now = surface.json_keys(tmp_path)
    for record in RECORDS.values():
        assert not {(name, key) for name, keys in record["json"].items() for key in keys if key not in now[name]}


@pytest.mark.parametrize("model", surface.MODELS)
def test_digests_with_dropout(tmp_path, model):
    released = {record["digests"][model] for record in RECORDS.values() if model in record["digests"]}
    assert {surface.digest(tmp_path, model)} == released


@each_entry("checkpoints")
def test_a_checkpoint_opens_whole_and_resumes_to_the_same_bits(tmp_path, release, name):
    assert surface.checkpoint_contents(FIXTURES / release / name, tmp_path) == RECORDS[release]["checkpoints"][name]


@each_release
def test_a_trace_opens_whole(release):
    old, now = RECORDS[release]["trace"], surface.printed_json("mpar.trace", FIXTURES / release / "trace")
    assert [old[key] for key in old if key != "messages"] == [now[key] for key in old if key != "messages"]
    assert all(mine.items() >= theirs.items() for mine, theirs in zip(now["messages"], old["messages"], strict=True))


@each_entry("dumps")
def test_a_thorough_pack_and_a_dump_open_whole(release, name):
    verdict = surface.verdict_on(FIXTURES / release / "pack", FIXTURES / release / name)
    assert verdict == RECORDS[release]["dumps"][name]


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("release-*/programs/*")), ids=lambda path: f"{path.parents[1].name}-{path.stem}"
)
@pytest.mark.long
def test_a_program_from_a_releases_manual_runs(tmp_path, path):
    assert launch.script(4, tmp_path, path.read_text()).returncode == 0


@pytest.mark.long
def test_a_releases_model_schedule_and_collectives_give_the_digest_of_one_rank(tmp_path):
    """Users copy the examples, and their copies do not change with mpar."""
    files = {"model": "custom_model", "schedule": "custom_schedule", "collectives": "ring_collectives"}
    for flag, name in files.items():
        files[flag] = shutil.copy(FIXTURES / f"release-7e9f7d7/examples/{name}.txt", tmp_path / f"{name}.py")
    run = {"exact": True, "data": "synthetic", "seq_len": 4, "global_batch_size": 2, "max_steps": 2}
    launch.train(None, tmp_path / "alone", **run, model=files["model"])
    launch.train(4, tmp_path / "split", **run, **files, tp=2, pp=2)
    assert launch.summary(tmp_path / "split")["digest"] == launch.summary(tmp_path / "alone")["digest"]
    assert "agree with finite differences" in launch.python(2, files["model"]).stdout


def test_a_recording_opens_whole(tmp_path):
    shutil.unpack_archive(FIXTURES / "recording-v1.tar.gz", tmp_path)
    verdict = surface.printed_json("mpar.golden", "compare", tmp_path)
    assert verdict["ok"] and verdict["steps"] == [1, 2]
    kinds = ("grad", "clipped", "exp_avg", "exp_avg_sq", "param")
    assert verdict["coverage"] == {"token_loss": [1, 1]} | {kind: [12, 12] for kind in kinds}
