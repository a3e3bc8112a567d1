"""mpar.minimal, with the student's answer to one exercise in it. The reference stands in for all the others."""

import sys
from collections.abc import Callable
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

from mpar.learn.course.exercises import EXERCISES, Exercise, solution, solution_path

NAME = "course"
ORDER = ("comm", "layers", "model", "pipeline", "zero", "checkpoint", "reshard", "__main__")  # of their imports


def load(exercise: Exercise, folder: Path, adapt: Callable[[str, ModuleType], None]) -> Any:
    """`adapt` is given each module by name, before any other imports from it."""
    package = sys.modules[NAME] = ModuleType(NAME)
    package.__path__ = [str(folder)]  # for any further modules of the student's own
    for name in dict.fromkeys([*ORDER, exercise.module]):
        module = reference = _run(name, solution(name), solution_path(name))
        if name == exercise.module:
            path = folder / exercise.file
            module = _run(name, decode_source(path.read_bytes()), path)
            _stand_in(reference, module, exercise)
        adapt(name, module)
        setattr(package, name, module)
    return package


def _run(name: str, source: str, path: Path) -> ModuleType:
    module = sys.modules[f"{NAME}.{name}"] = ModuleType(f"{NAME}.{name}")
    module.__package__, module.__file__ = NAME, str(path)
    exec(compile(source, path, "exec"), vars(module))
    return module


def _stand_in(reference: ModuleType, own: ModuleType, exercise: Exercise) -> None:
    """For the other exercises in the student's file. A class that this exercise has no part in is replaced whole."""
    shared = {name.partition(".")[0] for name in exercise.functions}
    for other in EXERCISES:
        if other.module != exercise.module or other is exercise:
            continue
        for name in other.functions:
            owner, _, method = name.partition(".")
            if owner in shared:
                setattr(getattr(own, owner), method, getattr(getattr(reference, owner), method))
            else:
                setattr(own, owner, getattr(reference, owner))


def replace(module: ModuleType, name: str, wrap: Callable[[Any], Any]) -> None:
    """Put `wrap(function)` in the place of a function, or of a `Class.method`."""
    owner, _, attribute = name.rpartition(".")
    holder = getattr(module, owner) if owner else module
    setattr(holder, attribute, wrap(getattr(holder, attribute)))
