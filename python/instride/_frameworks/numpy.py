"""The adapter for NumPy."""

import sys
from typing import Any

import numpy as np

from .._operation import Operation, Values
from .._origins import Origin, checksum
from .arrays import ArrayAdapter

# Older versions have only the first DLPack, which cannot carry a read-only array.
_DLPACK_OPTIONS: dict[str, Any] = (
    {"max_version": (1, 3)} if np.lib.NumpyVersion(np.__version__) >= "2.1.0" else {}
)


class _Origin(Origin):
    def stamp_of(self, weight: Any) -> object:
        address = weight.ctypes.data
        return address, checksum(address, weight.shape, weight.strides, weight.itemsize)


class _NumPy(ArrayAdapter):
    def empty(self, dtype: Any, like: Any, *shape: int) -> Any:
        return np.empty(shape, dtype)

    def empty_like(self, array: Any) -> Any:
        return np.empty_like(array, order="K", subok=False)

    def capsule(self, array: Any) -> object:
        return array.__dlpack__(**_DLPACK_OPTIONS)

    def watch(self, weight: Any) -> Origin:
        return _Origin(weight)

    def check(self, operation: Operation, tensors: Values) -> None:
        masked = sys.modules.get("numpy.ma")
        if masked is None:
            return
        for name, tensor in zip(operation.tensors, tensors, strict=True):
            if isinstance(tensor, masked.MaskedArray):
                raise TypeError(f"{name} is a masked array, whose mask would be ignored")


ADAPTER = _NumPy(np.ndarray)
