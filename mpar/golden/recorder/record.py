"""`golden record`: run a script as it is, and keep what its first steps had and did."""

import sys
from collections.abc import Sequence
from pathlib import Path

from mpar.errors import UsageError
from mpar.files.script import check_script, follow_children, on_import, run_script


def record(folder: Path, steps: int, script: Sequence[str]) -> int:
    """If the script gets as far as its last recorded step, the recorder ends the process there."""
    from mpar.golden.recording.store import TENSORS

    check_script(script)
    if folder.exists() and any(path.name != TENSORS for path in folder.iterdir()):
        raise UsageError(f"{folder} is not empty; name a new folder")
    folder = folder.absolute()  # the script may change its directory
    follow_children(start, str(folder), steps, list(script))
    start(str(folder), steps, list(script))
    try:
        run_script(script)
    except SystemExit as ending:
        if ending.code:
            raise
    except Exception:
        sys.excepthook(*sys.exc_info())  # the script's own, which is no error of mpar's
        return 1
    if not any(folder.glob("rank-*.json")):
        raise UsageError("the script has ended with no step: a backward, and then the step of a torch.optim.Optimizer")
    print(f"mpar: the script has ended, and its steps are recorded in {folder}", file=sys.stderr)
    return 0


def start(folder: str, steps: int, script: list[str]) -> None:
    """In the script's own process, and in each that it starts."""

    def begin(_: object) -> None:
        from mpar.golden.recorder.log import Log
        from mpar.golden.recorder.recorder import install

        install(Log(Path(folder), steps, script))

    on_import("torch", begin)
    # Compiled code would hide its operations.
    on_import("torch._dynamo", lambda _: sys.modules["torch"].compiler.set_stance("force_eager"))
