"""Referee another stack, by a golden pack or by a recording of its script; or try a job of your own on every axis.

python -m mpar.golden write pack --thorough --model tiny-llama
python -m mpar.golden compare pack candidate.safetensors
python -m mpar.golden suite suite
python -m mpar.golden compare suite candidates --expect expected.txt
python -m mpar.golden record recording train.py
python -m mpar.golden compare recording
python -m mpar.golden layouts --model my_model.py --optim muon
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from mpar.comm.start.join import join
from mpar.errors import MparError, UsageError, printable
from mpar.files.text import read_json, user_path
from mpar.job.flags import add_options, given_options
from mpar.job.options import DTYPES
from mpar.terminal import Parser, launched_as, run_command, wants_help
from mpar.train import hang_timeout_in, train

if TYPE_CHECKING:  # NumPy may load only after `join` has shared out the cores, hence the late imports
    from mpar.golden.verdict import Verdict


def _step(word: str) -> int | str:
    return word if word == "all" else int(word)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser("mpar golden", __doc__)
    write = parser.command(
        "write", "run the reference (float64, one step, a small batch, unless told) and measure its tolerances"
    )
    write.add_argument("folder", metavar="DIR")
    write.add_argument("--tolerances", nargs="*", choices=DTYPES, default=DTYPES, help="measure only these now")
    write.could_be_value["--tolerances"] = DTYPES.__contains__
    add_options(write)
    suite = parser.command("suite", "write the conformance suite: a fixed pack for each kind of published fault")
    suite.add_argument("folder", type=user_path, metavar="DIR")
    compare = parser.command("compare", "name the first tensor that rounding cannot explain")
    compare.add_argument("pack", type=Path, metavar="PACK|SUITE|RECORDING")
    compare.add_argument(
        "candidate",
        type=Path,
        nargs="*",
        metavar="CANDIDATE",
        help="a file for each step, a dump, a pack or a checkpoint; after a suite, a folder with one for each case; "
        "after a recording of one process, a parallel one",
    )
    compare.add_argument("--dtype", choices=DTYPES, help="the precision in which the candidate was computed")
    compare.add_argument("--step", type=_step, metavar="N|all", help="default: all of a dump's or a pack's, or else 1")
    compare.add_argument(
        "--model", help="a model file, for a pack's steps to be run again; or a config, for a recording"
    )
    compare.add_argument("--optim", metavar="FILE.py", help="a user's own rules, for the update to be made again")
    compare.add_argument("--strict", action="store_true", help="need every key of each kind that the candidate has")
    compare.add_argument("--allow", nargs="+", default=[], metavar="NAME", help="waive these doubts of a recording")
    compare.add_argument("--expect", type=user_path, metavar="FILE", help="lines of `skip CASE` or `fail CASE`")
    compare.add_argument("--no_cause", action="store_true", help="give the verdict, and do not look for its cause")
    compare.add_argument("--json", action="store_true")
    record = parser.command("record", "run a PyTorch script as it is, and keep what its first steps had and did")
    record.add_argument("--steps", type=int, default=3, metavar="N", help="stop the script after these (default: 3)")
    record.add_argument("folder", type=Path, metavar="OUT")
    record.usage = "%(prog)s OUT [--steps N] (SCRIPT | -m MODULE) [ARGS ...]"
    layouts = parser.command("layouts", "run a job on each axis in turn, and compare each run with one rank's")
    layouts.add_argument("--json", action="store_true")
    add_options(layouts)
    return parser.parse(argv)


def _write(argv: Sequence[str]) -> int:
    with join(hang_timeout_in(lambda: given_options(_parse(argv)))) as world:
        from mpar.comm.values import together
        from mpar.files.pack import Pack, write_manifest
        from mpar.golden.packs.writing import pack_run
        from mpar.golden.tolerance import measure

        with together(world.host, "read the flags"):
            arguments = _parse(argv)
            given = given_options(arguments)
            if given.values.get("golden", arguments.folder) != arguments.folder:
                raise UsageError(f"--golden names another folder than {arguments.folder}; leave it out")
        keep_output = any(name.startswith(("save_", "output_dir")) for name in given.values)
        given, start = pack_run(world, given)
        run = train(world, given._replace(values=given.values | {"golden": arguments.folder}), (), keep_output, start)
    if world.rank == 0:
        pack = Pack(user_path(arguments.folder), run.trainer.job.groups.file)
        for dtype in arguments.tolerances:
            print(f"measuring the rounding error of {dtype}", flush=True)
            try:
                pack.manifest["tolerances"][dtype] = measure(pack, dtype, run.trainer.job.model)
            except MparError as error:  # as when the model overflows in float16
                print(f"  this model does not run in {dtype}: {error}")
            write_manifest(pack.folder, pack.manifest)
        print(f"wrote {pack.folder}")
    return 0


def _suite(arguments: argparse.Namespace) -> int:
    from mpar.golden.suite.writing import write_suite

    if launched_as()[1] > 1:
        raise UsageError("one process writes the suite; run it without a launcher")
    write_suite(arguments.folder)
    print(f"wrote {arguments.folder}")
    return 0


def _layouts(arguments: argparse.Namespace) -> int:
    from mpar.golden.layouts.findings import Layouts

    if launched_as()[1] > 1:
        raise UsageError("layouts launches its own ranks; run it without mpirun")
    findings = []
    with tempfile.TemporaryDirectory(prefix="mpar-layouts-") as scratch:
        layouts = Layouts(given_options(arguments), Path(scratch))
        stream = sys.stderr if arguments.json else sys.stdout
        for notice in layouts.notices:
            print(printable(f"note: {notice}"), file=stream)
        print("writing the reference, on one rank", file=stream, flush=True)
        for finding in layouts.findings():
            findings.append(finding)
            print(printable(str(finding)), file=stream, flush=True)
    differs = [finding.name for finding in findings if finding.outcome == "differs"]
    agreeing = sum(finding.outcome == "agrees" for finding in findings)
    if arguments.json:
        by_name = {finding.name: finding._asdict() for finding in findings}
        print(json.dumps({"ok": not differs, "differs": differs, "layouts": by_name}, indent=1))
    elif differs:
        print(f"FAIL: {', '.join(differs)} {'differs' if len(differs) == 1 else 'differ'} from one rank")
    else:
        print(f"PASS: {agreeing} layouts agree with one rank")
    return 1 if differs else 0


def _record(argv: Sequence[str]) -> int:
    """All from the script's name on is the script's own."""
    count, has_folder = 1, False
    while count < len(argv) and argv[count] != "-m" and (argv[count].startswith("-") or not has_folder):
        has_folder |= not argv[count].startswith("-")
        count += 2 if argv[count] == "--steps" else 1
    arguments = _parse(argv[:count])
    if arguments.steps < 1:
        raise UsageError(f"--steps must be at least 1, not {arguments.steps}")
    if not find_spec("torch"):
        raise UsageError("record runs a PyTorch script, so install mpar beside that script's torch")
    from mpar.golden.recorder.record import record

    return record(arguments.folder, arguments.steps, argv[count:])


def _refuse(arguments: argparse.Namespace, subject: str, *flags: str) -> None:
    for flag in flags:
        if getattr(arguments, flag):
            raise UsageError(f"--{flag} has no meaning for {subject}")


def _compare_suite(arguments: argparse.Namespace) -> int:
    from mpar.golden.compare import compare
    from mpar.golden.suite.verdicts import compare_suite
    from mpar.golden.verdict import STATUS

    _refuse(arguments, "a suite", "step", "model", "optim", "allow")
    if len(arguments.candidate) != 1:
        raise UsageError("a suite needs one folder of CANDIDATES, with a candidate under each case's name")

    def show(row: str) -> None:
        if not arguments.json:
            print(printable(row), flush=True)

    settings = {"dtype": arguments.dtype, "strict": arguments.strict}
    judge = partial(compare, before_the_search=lambda _: not arguments.no_cause, **settings)
    verdict = compare_suite(arguments.pack, arguments.candidate[0], arguments.expect, judge, show)
    print(json.dumps(verdict.json(), indent=1) if arguments.json else printable(verdict.summary()))
    return STATUS[verdict.verdict]


def _compare_recording(arguments: argparse.Namespace) -> int:
    from mpar.golden.recording.compare import compare_recording
    from mpar.models.loading import find_model

    paths: list[Path] = [arguments.pack, *arguments.candidate]
    *reference, path = paths
    if len(reference) > 1:
        raise UsageError("give one recording, or two: that of one process, and then the parallel one")
    _refuse(arguments, "a recording", "step", "strict", "optim", "expect")
    if reference:
        _refuse(arguments, "two recordings", "model")
    model = find_model(arguments.model, weights=False).model if arguments.model else None
    judge = partial(compare_recording, path, *reference, model=model, dtype=arguments.dtype, allow=arguments.allow)
    return _report(judge, arguments)


def _compare(arguments: argparse.Namespace) -> int:
    from mpar.golden.compare import compare
    from mpar.golden.dump import SUITE
    from mpar.golden.recording.store import is_recording
    from mpar.models.loading import find_model

    if is_recording(arguments.pack):
        return _compare_recording(arguments)
    if (arguments.pack / SUITE).exists():
        return _compare_suite(arguments)
    if not arguments.candidate:
        raise UsageError(f"{arguments.pack} is not a recording; a pack needs a CANDIDATE to compare with it")
    if is_recording(arguments.candidate[0]):
        raise UsageError(f"{arguments.candidate[0]} is a recording, which needs no pack; name it alone")
    _refuse(arguments, "a pack, whose verdict has no doubts", "allow")
    _refuse(arguments, "one pack", "expect")
    model = None
    if arguments.model:
        config = arguments.pack / "init/config.json"
        model = find_model(arguments.model, False, read_json(config) if config.exists() else None).model
    judge = partial(
        compare,
        arguments.pack,
        arguments.candidate,
        dtype=arguments.dtype,
        step=arguments.step,
        strict=arguments.strict,
        model=model,
        optim=arguments.optim,
    )
    return _report(judge, arguments)


def _report(judge: "Callable[..., Verdict]", arguments: argparse.Namespace) -> int:
    """A verdict is shown before the search for its cause, which Ctrl-C may cut short."""
    from mpar.golden.verdict import STATUS

    shown: list[Verdict] = []

    def before_the_search(verdict: "Verdict") -> bool:
        if not arguments.no_cause:
            shown.append(verdict)
            if not arguments.json:
                print(printable(verdict.text()), flush=True)
        return not arguments.no_cause

    try:
        verdict = judge(before_the_search=before_the_search)
    except KeyboardInterrupt:
        if not shown:
            raise
        verdict = shown[0]
        verdict.explanation = "one that the search had not reached when it was interrupted"
    if arguments.json:
        print(json.dumps(verdict.json(), indent=1))
    else:
        print(printable(verdict.cause_text() if shown else verdict.text()))
    return STATUS[verdict.verdict]


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if list(argv[:1]) == ["write"] and not wants_help(argv):
        return _write(argv)
    if list(argv[:1]) == ["record"]:
        return _record(argv)
    arguments = _parse(argv)
    return {"compare": _compare, "suite": _suite, "layouts": _layouts}[arguments.command](arguments)


if __name__ == "__main__":
    sys.exit(run_command(main))
