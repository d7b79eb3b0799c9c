"""Tensors with no memory, on which the extension checks a call that XLA will run later."""

import dataclasses
import math
from typing import Any, NoReturn

from ... import _core
from ..._errors import Unsupported
from ..arrays import name_dtype

_DLPACK_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4}
_DLPACK_OPAQUE, _DLPACK_BOOL = 3, 6

# Between made-up addresses, so that no two arrays overlap.
_SPACING = 2**48


@dataclasses.dataclass(eq=False)
class StandIn:
    """A view of a buffer. Strides and the offset count elements."""

    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    # Which of the call's arrays it is. None for an output that is made.
    place: int | None = None
    is_cuda: bool = False
    was_read: bool = False

    @staticmethod
    def of(array: Any) -> "StandIn":
        """For anything with a shape and a type, stored row-major."""
        shape = tuple(array.shape)
        if not all(isinstance(size, int) for size in shape):
            raise Unsupported(f"an array has shape {shape}; sizes must be known, not symbolic")
        return StandIn(array.dtype, shape, compact_strides(shape))

    def dlpack_type(self) -> tuple[int, int]:
        """The code and the bits. The extension tells float8 types apart by name."""
        name = self.dtype.name
        if name == "bool":
            return _DLPACK_BOOL, 8
        if name.startswith("float8_"):
            return _DLPACK_CODES["uint"], 8
        kind = name.rstrip("0123456789")
        if kind not in _DLPACK_CODES:
            return _DLPACK_OPAQUE, 0
        return _DLPACK_CODES[kind], int(name.removeprefix(kind))


def compact_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _export(x: StandIn) -> tuple[object, bool]:
    x.was_read = True
    code, bits = x.dlpack_type()
    address = ((x.place or 0) + 1) * _SPACING + x.offset * bits // 8
    return _core.describe_tensor(x.is_cuda, address, code, bits, x.shape, x.strides), False


def _never(*_arguments: Any) -> NoReturn:
    raise AssertionError("a call on stand-ins is never run")


# The extension's messages name the type that it expects.
StandIn.__module__, StandIn.__name__, StandIn.__qualname__ = "jax", "Array", "Array"

FRAMEWORK = _core.Framework(
    StandIn,
    empty=_never,
    empty_float32=_never,
    empty_typed=_never,
    empty_like=_never,
    draw_seed=_never,
    name_dtype=name_dtype,
    export_tensor=_export,
)
