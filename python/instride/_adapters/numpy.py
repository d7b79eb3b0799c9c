"""The adapter for NumPy."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _core
from .._operation import Operation, Values

IMMUTABLE = False

# Older versions have only the first DLPack, which cannot carry a read-only array.
_DLPACK_OPTIONS: dict[str, Any] = (
    {"max_version": (1, 3)} if np.lib.NumpyVersion(np.__version__) >= "2.1.0" else {}
)


def _empty(like: Any, *shape: int) -> Any:
    return np.empty(shape, like.dtype)


def _empty_typed(name: str) -> Callable[..., Any]:
    return lambda _like, *shape: np.empty(shape, name)


def _name_dtype(dtype: Any) -> str | None:
    try:
        return str(np.dtype(dtype))
    except TypeError:
        return None


def _draw_seed(_like: Any) -> int:
    return int.from_bytes(os.urandom(8), "little")


def _export(array: Any) -> tuple[object, bool]:
    # Most versions of NumPy cannot export the types of ml_dtypes, so their bits go as integers.
    name = array.dtype.type.__name__
    is_bfloat16 = name == "bfloat16" and array.dtype.isnative
    if is_bfloat16:
        array = array.view(np.uint16)
    elif "float8_" in name:
        array = array.view(np.uint8)
    return array.__dlpack__(**_DLPACK_OPTIONS), is_bfloat16


FRAMEWORK = _core.Framework(
    np.ndarray,
    empty=_empty,
    empty_float32=_empty_typed("float32"),
    empty_typed=_empty_typed,
    empty_like=functools.partial(np.empty_like, order="K", subok=False),
    draw_seed=_draw_seed,
    name_dtype=_name_dtype,
    export_tensor=_export,
)


def run(operation: Operation, tensors: Values, options: Values) -> Values:
    _check(operation, tensors)
    return operation.run(FRAMEWORK, tensors, options, ())


def explain(operation: Operation, tensors: Values, options: Values) -> Values:
    _check(operation, tensors)
    return operation.core.explain(FRAMEWORK, tensors, options, ())


def is_tracing() -> bool:
    return False


def dtype_or_float32(dtype: Any) -> Any:
    return np.dtype(np.float32 if dtype is None else dtype)


def strides(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.strides)


empty_bytes = _empty_typed("uint8")


def as_bytes(tensor: Any) -> Any:
    return tensor.view(np.uint8)


def ask(question: str, like: Any, *sizes: int) -> int:
    answer: int = getattr(_core, question)(FRAMEWORK, like, *sizes)
    return answer


def _check(operation: Operation, tensors: Values) -> None:
    masked = sys.modules.get("numpy.ma")
    if masked is None:
        return
    for name, tensor in zip(operation.tensors, tensors, strict=True):
        if isinstance(tensor, masked.MaskedArray):
            raise TypeError(f"{name} is a masked array, whose mask would be ignored")
