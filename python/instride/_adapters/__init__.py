"""Finds the adapter for a tensor's framework, and imports it on first use."""

import importlib
from sys import modules
from typing import Any, Protocol

from .._errors import refuse_quantized
from .._operation import Operation, Values


class Adapter(Protocol):
    """What each framework's module holds. None of it depends on the operation."""

    def run(self, operation: Operation, tensors: Values, options: Values) -> Values:
        """Checks the tensors, calls the extension, and keeps the framework's own records."""

    def explain(self, operation: Operation, tensors: Values, options: Values) -> Values: ...

    def is_tracing(self) -> bool:
        """Whether tensors only stand for later ones, so that `explain` cannot be asked."""

    def dtype_or_float32(self, dtype: Any) -> Any:
        """The framework's own object for a type that the extension has accepted, or for None."""

    def ask(self, question: str, like: Any, *sizes: int) -> int:
        """Calls the extension's function of this name, which needs only a type and a device."""


# Classes are known by name, since importing a framework to compare them would load it.
_MODULES = {("torch", "Tensor"): ".torch", ("numpy", "ndarray"): ".numpy"}

_by_type: dict[type, Adapter] = {}


def adapter_for(tensor: object, name: str) -> Adapter:
    if "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling():
        # The tracer can follow an import statement but not importlib, and it would compile again
        # whenever the cache below grew.
        from . import torch_traced

        return torch_traced
    try:
        return _by_type[type(tensor)]
    except KeyError:
        pass
    adapter = _by_type[type(tensor)] = _load(type(tensor), name)
    return adapter


def _load(kind: type, name: str) -> Adapter:
    for base in kind.__mro__:
        module = _MODULES.get((base.__module__, base.__name__))
        if module is not None:
            return importlib.import_module(module, __name__)
    refuse_quantized(name, kind)
    raise TypeError(
        f"{name} must be a torch.Tensor or a numpy.ndarray, "
        f"not {kind.__module__}.{kind.__qualname__}".replace("not builtins.", "not ")
    )
