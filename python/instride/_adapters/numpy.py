"""The adapter for NumPy."""

import os
import sys
from typing import Any

import numpy as np

from .. import _core
from .arguments import Gradients, Options, Tensors, is_dense

# Older versions have only the first DLPack, which cannot carry a read-only array.
_DLPACK_OPTIONS: dict[str, Any] = (
    {"max_version": (1, 3)} if np.lib.NumpyVersion(np.__version__) >= "2.1.0" else {}
)


def _empty(like: Any, *shape: int) -> Any:
    return np.empty(shape, like.dtype)


def _empty_float32(_like: Any, *shape: int) -> Any:
    return np.empty(shape, np.float32)


def _empty_like(array: Any) -> Any:
    dense = is_dense(array.shape, array.strides, array.itemsize)
    return np.empty_like(array, order="K" if dense else "C", subok=False)


def _draw_seed(_like: Any) -> int:
    return int.from_bytes(os.urandom(8), "little")


def _export(array: Any) -> tuple[object, bool]:
    # Most versions of NumPy cannot export the bfloat16 of ml_dtypes, so its bits go as integers.
    is_bfloat16 = array.dtype.type.__name__ == "bfloat16" and array.dtype.isnative
    shared = array.view(np.uint16) if is_bfloat16 else array
    return shared.__dlpack__(**_DLPACK_OPTIONS), is_bfloat16


FRAMEWORK = _core.Framework(np.ndarray, _empty, _empty_float32, _empty_like, _draw_seed, _export)


def _check(tensors: tuple[Any, ...], gradients: tuple[Any, ...] = ()) -> None:
    masked = sys.modules.get("numpy.ma")
    if masked is None:
        return
    for name, tensor in zip(Tensors._fields + Gradients._fields, tensors + gradients, strict=False):
        if isinstance(tensor, masked.MaskedArray):
            raise TypeError(f"{name} is a masked array, whose mask would be ignored")


def attention(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[Any, ...]:
    _check(tensors)
    return _core.attention(FRAMEWORK, tensors, options)


def attention_backward(tensors: Tensors, gradients: Gradients, options: Options) -> tuple[Any, ...]:
    _check(tensors, gradients)
    return _core.attention_backward(FRAMEWORK, tensors, gradients, options)


def explain_attention(tensors: Tensors, options: Options) -> tuple[Any, ...]:
    _check(tensors)
    return _core.explain_attention(FRAMEWORK, tensors, options)


def explain_attention_backward(
    tensors: Tensors, gradients: Gradients, options: Options
) -> tuple[Any, ...]:
    _check(tensors, gradients)
    return _core.explain_attention_backward(FRAMEWORK, tensors, gradients, options)
