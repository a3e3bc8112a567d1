"""Whatever a release offered keeps working. The fixtures were recorded by that release, and are never rewritten."""

import json

import pytest

from mpar.learn.__main__ import lessons
from tests.release import surface
from tests.support import launch

RELEASE = launch.ROOT / "tests/fixtures/release-0.1.0"
RELEASED = json.loads((RELEASE / "surface.json").read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_flags_and_arguments(command):
    old, new = RELEASED["flags"][command], surface.flags()[command]
    assert new["arguments"] == old["arguments"]
    assert not {flag for flag, choices in old["flags"].items() if not {*choices} <= {*new["flags"].get(flag, ["gone"])}}
    assert old["flags"].keys() <= new["flags"].keys()


def test_options_keep_their_defaults_and_values():
    now = surface.options()
    for name, old in RELEASED["options"].items():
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


def test_public_names_and_signatures():
    now = surface.names()
    assert not RELEASED["names"].keys() - now.keys()
    reasons = {name: breaks(old, now[name]) for name, old in RELEASED["names"].items() if old is not None}
    assert not {name: reason for name, reason in reasons.items() if reason}


def test_lessons_and_documented_paths():
    assert {*RELEASED["lessons"]} <= lessons().keys()
    assert not [path for path in RELEASED["paths"] if not (launch.ROOT / path).exists()]


def test_json_keys(tmp_path):
    now = surface.json_keys(tmp_path)
    assert not {(name, key) for name, keys in RELEASED["json"].items() for key in keys if key not in now[name]}


@pytest.mark.parametrize("model", RELEASED["digests"])
def test_digests_with_dropout(tmp_path, model):
    assert surface.digest(tmp_path, model) == RELEASED["digests"][model]


@pytest.mark.parametrize("name", RELEASED["checkpoints"])
def test_a_checkpoint_opens_whole_and_resumes_to_the_same_bits(tmp_path, name):
    assert surface.checkpoint_contents(RELEASE / name, tmp_path) == RELEASED["checkpoints"][name]


def test_a_trace_opens_whole():
    old, now = RELEASED["trace"], surface.printed_json("mpar.trace", RELEASE / "trace")
    assert [old[key] for key in old if key != "messages"] == [now[key] for key in old if key != "messages"]
    assert all(mine.items() >= theirs.items() for mine, theirs in zip(now["messages"], old["messages"], strict=True))


@pytest.mark.parametrize("path", sorted((RELEASE / "programs").iterdir()), ids=lambda path: path.stem)
def test_a_program_from_the_releases_manual_runs(tmp_path, path):
    assert launch.script(4, tmp_path, path.read_text()).returncode == 0
