"""The extension's operations, as the public functions and the adapters know them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from . import _core

# Arguments or results by position, with None for an absent tensor.
Values: TypeAlias = tuple[Any, ...]


class Operation:
    """Takes a tuple of `tensors`, which are the outputs and then the inputs, and one of `options`.

    It returns a tuple of its outputs. The names are those of the public function's arguments.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.core = core = _core.OPERATIONS[name]
        self.run = core.run
        # Plain attributes, which PyTorch's tracer can read.
        self.outputs, self.inputs, self.options = core.outputs, core.inputs, core.options
        self.tensors = self.outputs + self.inputs
        self.is_backward = name.endswith("_backward")
        self.public_name = f"instride.{name}"
        # Makes the two tuples from the public function's arguments, where those have other names.
        self.pack: Callable[..., tuple[Values, Values]] | None = None


OPERATIONS = {name: Operation(name) for name in _core.OPERATIONS}


def pack(fn: Callable[..., Any], arguments: Mapping[str, Any]) -> tuple[Operation, Values, Values]:
    """The operation of a public function, and its two tuples from arguments by name."""
    operation = operation_of(fn)
    parameters = inspect.signature(fn).parameters.values()
    named = {p.name: p.default for p in parameters if p.default is not p.empty} | dict(arguments)
    if operation.pack is not None:
        return operation, *operation.pack(*[named[p.name] for p in parameters])
    tensors, options = map(named.get, operation.tensors), map(named.get, operation.options)
    return operation, tuple(tensors), tuple(options)


def operation_of(fn: object) -> Operation:
    name = getattr(fn, "__name__", "")
    # `instride.distributed` has functions of the same names, which make several calls.
    if name not in OPERATIONS or not getattr(fn, "__module__", "").startswith("instride._"):
        known = " or ".join(operation.public_name for operation in OPERATIONS.values())
        raise TypeError(f"fn must be {known}, not {fn!r}")
    return OPERATIONS[name]
