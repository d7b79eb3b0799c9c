"""Finds the adapter for a tensor's framework, and imports it on first use."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from .. import _core

Operation = Callable[[_core.Framework, tuple[Any, ...], tuple[Any, ...]], tuple[Any, ...]]


class Adapter(Protocol):
    """What each module of this package holds."""

    FRAMEWORK: _core.Framework

    def check(self, names: Sequence[str], tensors: tuple[Any, ...]) -> None:
        """Refuses tensors for reasons that DLPack does not show."""

    def run(
        self,
        operation: Operation,
        names: Sequence[str],
        tensors: tuple[Any, ...],
        options: tuple[Any, ...],
    ) -> tuple[Any, ...]:
        """Checks the tensors, calls the extension and keeps the framework's own records.

        `tensors` starts with `out`, and holds None for each that is absent. The result holds the
        operation's outputs, then the choice of engine.
        """


# Classes are known by name, since importing a framework to compare them would load it.
_MODULES = {("torch", "Tensor"): ".torch", ("numpy", "ndarray"): ".numpy"}

_by_type: dict[type, Adapter] = {}


def adapter_for(tensor: object, name: str) -> Adapter:
    kind = type(tensor)
    adapter = _by_type.get(kind)
    if adapter is None:
        adapter = _by_type[kind] = _load(kind, name)
    return adapter


def _load(kind: type, name: str) -> Adapter:
    for base in kind.__mro__:
        module = _MODULES.get((base.__module__, base.__name__))
        if module is not None:
            return importlib.import_module(module, __name__)
    raise TypeError(
        f"{name} must be a torch.Tensor or a numpy.ndarray, "
        f"not {kind.__module__}.{kind.__qualname__}".replace("not builtins.", "not ")
    )
