"""The extension's operations, as the public functions and the adapters know them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from . import _core

# Arguments or results by position, with None for an absent tensor.
Values: TypeAlias = tuple[Any, ...]
Flags: TypeAlias = tuple[bool, ...]
Names: TypeAlias = tuple[str, ...]


class Operation:
    """Takes a tuple of `tensors`, which are the outputs and then the inputs, and one of `options`.

    It returns a tuple of its outputs. The names are those of the public function's arguments.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.core = core = _core.OPERATIONS[name]
        self.run: Callable[..., Values] = core.run
        # The table's columns, in plain attributes that Dynamo can read. `_core.pyi` has meanings.
        self.outputs, self.likes, self.dtype_options = zip(*core.outputs, strict=True)
        self.options, self.kinds, self.defaults = zip(*core.options, strict=True)
        self.inputs = core.inputs
        self.tensors: Names = self.outputs + self.inputs
        self.is_backward = name.endswith("_backward")
        self.public_name = f"instride.{name}"
        # The outputs that the public function returns, and so makes if they are not given.
        self.returns: Names = self.outputs
        # Makes the two tuples from the public function's arguments, where those have other names.
        self.pack: Callable[..., tuple[Values, Values]] | None = None


OPERATIONS = {name: Operation(name) for name in _core.OPERATIONS}


def reorder(source: Sequence[str | None], target: Sequence[str | None]) -> Callable[..., Values]:
    """A function from the values of the names in `source` to those of the names in `target`.

    A name that `source` lacks gets None, and one that it has twice the first of its values. The
    function is written as source, so that it costs one call and a tracer can follow it.
    """
    parameters = ", ".join(f"x{slot}" for slot in range(len(source)))
    picked = "".join(f"x{source.index(name)}, " if name in source else "None, " for name in target)
    function: Callable[..., Values] = eval(f"lambda {parameters}: ({picked})", globals())
    return function


def replaced(values: Values, slot: int, value: Any) -> Values:
    return (*values[:slot], value, *values[slot + 1 :])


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
