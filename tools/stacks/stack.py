"""Another stack, as its folder's stack.toml describes it: how it is installed and launched, and its layouts."""

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
TIME_LIMIT = 600  # seconds, for one run of a stack

# Nothing is reported anywhere, and the ranks meet on the loopback interface.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}


@dataclass
class Finding:
    """Why a layout differs from the reference: by a `fault` or by a `convention`."""

    fault: str = ""
    convention: str = ""
    cases: list[str] = field(default_factory=list)  # that show it; by default, all of the layout's
    cause: str | None = None  # what `compare` names in the first of those


@dataclass
class Layout:
    name: str
    program: str  # script.py runs under `golden record`, on a case's folder. Any other takes SUITE and writes DUMPS
    cases: list[str]
    ranks: int = 1
    flags: str = ""
    dtype: str = "float32"
    findings: list[Finding] = field(default_factory=list)

    @property
    def is_recorded(self) -> bool:
        return self.program == "script.py"

    def finding_in(self, case: str) -> Finding | None:
        return next((finding for finding in self.findings if case in (finding.cases or self.cases)), None)


@dataclass
class Stack:
    folder: Path
    name: str
    install: list[str]  # the arguments of each `pip install`, in order
    launcher: str = ""  # Python's arguments before the program, with {ranks}
    environment: dict[str, str] = field(default_factory=dict)
    layouts: list[Layout] = field(default_factory=list)

    @classmethod
    def read(cls, name: str) -> "Stack":
        settings = tomllib.loads((HERE / name / "stack.toml").read_text())
        defaults, layouts = {key: settings.pop(key) for key in ("program", "cases")}, []
        for entry in settings.pop("layout"):
            findings = [Finding(**each) for each in entry.pop("finding", [])]
            layouts.append(Layout(**defaults | entry, findings=findings))
        return cls(HERE / name, layouts=layouts, **settings)

    def python(self, venvs: Path) -> Path:
        """The Python of this stack's own venv, which is made on first use and again when the pins change."""
        venv = venvs.absolute() / self.folder.name
        python, stamp = venv / "bin" / "python", venv / ".installed"
        if stamp.exists() and stamp.read_text() == repr(self.install):
            return python
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        for arguments in (*self.install, shlex.join(["-e", str(ROOT)])):
            command = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
            subprocess.run(command + shlex.split(arguments), check=True, env=os.environ | self.environment)
        stamp.write_text(repr(self.install))
        return python

    def run(self, python: Path, layout: Layout, words: Sequence[str | Path], folder: Path) -> None:
        """Run a program on the layout's ranks, with the layout's flags. Its own output goes to a log in `folder`."""
        launcher = shlex.split(self.launcher.format(ranks=layout.ranks))
        command = [python, *launcher, *words, *shlex.split(layout.flags)]
        environment = os.environ | ENVIRONMENT | self.environment
        environment["PATH"] = f"{python.parent}{os.pathsep}{environment['PATH']}"
        with open(folder / "stack.log", "w") as log:
            # `timeout` signals the whole process group, so no rank outlives it.
            limited = ["timeout", "--kill-after=10", str(TIME_LIMIT), *command]
            subprocess.run(limited, env=environment, cwd=folder, stdout=log, stderr=log, check=True)


def all_names() -> list[str]:
    return sorted(path.parent.name for path in HERE.glob("*/stack.toml"))
