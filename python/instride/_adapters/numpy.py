"""The adapter for NumPy."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _core
from . import Operation

# Older versions have only the first DLPack, which cannot carry a read-only array.
_DLPACK_OPTIONS: dict[str, Any] = (
    {"max_version": (1, 3)} if np.lib.NumpyVersion(np.__version__) >= "2.1.0" else {}
)


def _empty(like: Any, *shape: int) -> Any:
    return np.empty(shape, like.dtype)


def _empty_float32(_like: Any, *shape: int) -> Any:
    return np.empty(shape, np.float32)


def _export(array: Any) -> tuple[object, bool]:
    # Most versions of NumPy cannot export the bfloat16 of ml_dtypes, so its bits go as integers.
    is_bfloat16 = array.dtype.type.__name__ == "bfloat16" and array.dtype.isnative
    shared = array.view(np.uint16) if is_bfloat16 else array
    return shared.__dlpack__(**_DLPACK_OPTIONS), is_bfloat16


FRAMEWORK = _core.Framework(np.ndarray, _empty, _empty_float32, _export)


def check(names: Sequence[str], tensors: tuple[Any, ...]) -> None:
    masked = sys.modules.get("numpy.ma")
    if masked is None:
        return
    for name, tensor in zip(names, tensors, strict=True):
        if isinstance(tensor, masked.MaskedArray):
            raise TypeError(f"{name} is a masked array, whose mask would be ignored")


def run(
    operation: Operation, names: Sequence[str], tensors: tuple[Any, ...], options: tuple[Any, ...]
) -> tuple[Any, ...]:
    check(names, tensors)
    return operation(FRAMEWORK, tensors, options)
