"""Write a golden pack, or compare another stack's tensors with one.

python -m mpar.golden write pack --thorough --model tiny-llama
python -m mpar.golden compare pack candidate.safetensors
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from mpar.errors import MparError, UsageError, printable
from mpar.files.text import user_path
from mpar.job.flags import add_options, given_options
from mpar.job.options import DTYPES
from mpar.launch.start import join
from mpar.terminal.cli import Parser, run_command, wants_help
from mpar.train import hang_timeout_in, train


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
    compare = parser.command("compare", "name the first tensor that rounding cannot explain")
    compare.add_argument("pack", type=Path, metavar="PACK")
    compare.add_argument(
        "candidate",
        type=Path,
        nargs="+",
        metavar="CANDIDATE",
        help="a file for each step, a dump, a pack or a checkpoint",
    )
    compare.add_argument("--dtype", choices=DTYPES, help="the precision in which the candidate was computed")
    compare.add_argument("--step", type=_step, metavar="N|all", help="default: a dump's own steps, or else 1")
    compare.add_argument("--model", metavar="FILE.py", help="a user's own model, if tolerances have to be measured")
    compare.add_argument("--strict", action="store_true", help="need every key of each kind that the candidate has")
    compare.add_argument("--json", action="store_true")
    return parser.parse(argv)


def _write(argv: Sequence[str]) -> int:
    with join(hang_timeout_in(lambda: given_options(_parse(argv)))) as world:
        from mpar.comm.values import together
        from mpar.files.pack import Pack, write_manifest
        from mpar.golden.tolerance import measure
        from mpar.golden.writing import pack_run

        with together(world.host, "read the flags"):
            arguments = _parse(argv)
            given = given_options(arguments)
            if given.values.get("golden", arguments.folder) != arguments.folder:
                raise UsageError(f"--golden names another folder than {arguments.folder}; leave it out")
        keep_output = any(name.startswith(("save_", "output_dir")) for name in given.values)
        given, start = pack_run(world, given)
        run = train(world, given._replace(values=given.values | {"golden": arguments.folder}), (), keep_output, start)
    if world.rank == 0:
        pack = Pack(user_path(arguments.folder))
        for dtype in arguments.tolerances:
            print(f"measuring the rounding error of {dtype}", flush=True)
            try:
                pack.manifest["tolerances"][dtype] = measure(pack, dtype, run.trainer.job.model)
            except MparError as error:  # as when the model overflows in float16
                print(f"  this model does not run in {dtype}: {error}")
            write_manifest(pack.folder, pack.manifest)
        print(f"wrote {pack.folder}")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if list(argv[:1]) == ["write"] and not wants_help(argv):
        return _write(argv)
    from mpar.golden.compare import compare
    from mpar.sources.models import find_model

    arguments = _parse(argv)
    model = find_model(arguments.model, weights=False).model if arguments.model else None
    verdict = compare(
        arguments.pack,
        arguments.candidate,
        dtype=arguments.dtype,
        step=arguments.step,
        strict=arguments.strict,
        model=model,
    )
    print(json.dumps(verdict.json(), indent=1) if arguments.json else printable(verdict.text()))
    return 0 if verdict.ok else 1


if __name__ == "__main__":
    sys.exit(run_command(main))
