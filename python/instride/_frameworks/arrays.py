"""The adapter for arrays that follow NumPy: they have its dtypes, and no autograd."""

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _core
from .._operation import Operation, Values
from .._ops.parts import with_current_weights
from .._ops.weight import QuantizedWeight
from .._origins import Origin


class ArrayAdapter(ABC):
    IMMUTABLE = False

    def __init__(self, kind: type, current_stream: Callable[[int], int] | None = None) -> None:
        self.framework = _core.Framework(
            kind,
            empty=lambda like, *shape: self.empty(like.dtype, like, *shape),
            empty_float32=functools.partial(self.empty, "float32"),
            empty_typed=lambda name: functools.partial(self.empty, name),
            empty_like=self.empty_like,
            draw_seed=lambda _like: int.from_bytes(os.urandom(8), "little"),
            name_dtype=name_dtype,
            export_tensor=self._export,
            current_stream=current_stream,
        )

    @abstractmethod
    def empty(self, dtype: Any, like: Any, *shape: int) -> Any:
        """A compact array on the device of `like`."""

    @abstractmethod
    def empty_like(self, array: Any) -> Any:
        """With the strides of this dense array."""

    @abstractmethod
    def capsule(self, array: Any) -> object:
        """Exports it by DLPack."""

    def _export(self, array: Any) -> tuple[object, bool]:
        # Most versions cannot export the types of ml_dtypes, so their bits go as integers.
        name = array.dtype.type.__name__
        is_bfloat16 = name == "bfloat16" and array.dtype.isnative
        if is_bfloat16:
            array = array.view(np.uint16)
        elif "float8_" in name:
            array = array.view(np.uint8)
        return self.capsule(array), is_bfloat16

    def check(self, operation: Operation, tensors: Values) -> None:  # noqa: B027
        """Refuses arrays for reasons that DLPack does not show."""

    def run(self, operation: Operation, tensors: Values, options: Values) -> Values:
        self.check(operation, tensors)
        if QuantizedWeight in map(type, tensors):
            tensors = with_current_weights(tensors)
        return operation.run(self.framework, tensors, options, ())

    def explain(self, operation: Operation, tensors: Values, options: Values) -> Values:
        self.check(operation, tensors)
        return operation.core.explain(self.framework, tensors, options, ())

    def is_tracing(self, *_tensors: Any) -> bool:
        return False

    def watch(self, weight: Any) -> Origin:
        return Origin(weight)

    @staticmethod
    def dtype_or_float32(dtype: Any) -> Any:
        return np.dtype(np.float32 if dtype is None else dtype)

    def strides(self, tensor: Any) -> tuple[int, ...]:
        return tuple(tensor.strides)

    def empty_bytes(self, like: Any, *shape: int) -> Any:
        return self.empty("uint8", like, *shape)

    def as_bytes(self, tensor: Any) -> Any:
        return tensor.view(np.uint8)

    def ask(self, question: str, like: Any, *sizes: int) -> int:
        answer: int = getattr(_core, question)(self.framework, like, *sizes)
        return answer


def name_dtype(dtype: Any) -> str | None:
    try:
        return str(np.dtype(dtype))
    except TypeError:
        return None
