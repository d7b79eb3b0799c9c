"""Acts when a module is imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, action: Callable[[], object]) -> None:
    """Calls `action` now if the module is loaded, and else as soon as it is."""
    if sys.modules.get(name) is not None:
        action()
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    """Lets the other finders find the module, and stands in for its loader."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self.name, self.action, self.is_asking = name, action, False

    def find_spec(self, name: str, *_where: Any) -> ModuleSpec | None:
        # The import system holds its lock here, so the flag concerns one thread.
        if name != self.name or self.is_asking:
            return None
        self.is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_asking = False
        if spec is not None and spec.loader is not None:
            loader: Any = _Loader(spec, self.action)
            spec.loader = loader
        return spec


class _Loader:
    def __init__(self, spec: ModuleSpec, action: Callable[[], object]) -> None:
        self.spec, self.action = spec, action
        self.real: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def exec_module(self, module: ModuleType) -> None:
        self.spec.loader = module.__loader__ = self.real
        self.real.exec_module(module)
        self.action()
