"""Acting as a script imports a library. Importing it first would undo the settings that a script makes beforehand."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def on_import(name: str, after: Callable[[ModuleType], None], before: Callable[[], None] = lambda: None) -> None:
    if name in sys.modules:
        after(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, after, before))


class _Finder:
    """Finds the module as Python would, and has its loader call `after`."""

    def __init__(self, name: str, after: Callable[[ModuleType], None], before: Callable[[], None]) -> None:
        self.name, self.after, self.before = name, after, before
        self.is_searching = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self.name or self.is_searching:
            return None
        self.before()
        self.is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self.is_searching = False
        if spec is None:
            return None
        loader: Any = spec.loader
        load = loader.exec_module

        def load_and_tell(module: ModuleType) -> None:
            load(module)
            if self in sys.meta_path:  # only now, as a script may look for a library long before it imports it
                sys.meta_path.remove(self)
                self.after(module)

        loader.exec_module = load_and_tell
        return spec
