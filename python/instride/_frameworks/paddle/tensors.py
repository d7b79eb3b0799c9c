"""Paddle's tensor operations for the rules.

Sizes come from `shape`: `Tensor.numel` makes a tensor on the device, and some of Paddle's own
functions call it.
"""

import math
from typing import Any

import paddle

from ..._ops import make_rules
from ..._ops.tensors import Tensors
from .private import random_int32

# Paddle tracks these too, when they are computed from a tracked tensor, as a router's ids are.
_DISCRETE = paddle.int64, paddle.int32, paddle.uint8, paddle.bool


class _Tensors(Tensors):
    type = paddle.Tensor
    bfloat16, float16, float32 = paddle.bfloat16, paddle.float16, paddle.float32

    def is_on_cpu(self, tensor: Any) -> bool:
        return not tensor.place.is_gpu_place()

    def cast(self, tensor: Any, dtype: Any) -> Any:
        return tensor if tensor.dtype == dtype else tensor.astype(dtype)

    def detach(self, tensor: Any) -> Any:
        return tensor.detach()

    def zeros(self, like: Any, shape: tuple[int, ...]) -> Any:
        if not shape or 0 in shape:
            return paddle.zeros(shape, like.dtype, device=like.place)
        # `expand` would copy.
        row = paddle.zeros(shape[-1:], like.dtype, device=like.place)
        return paddle.as_strided(row, shape, [0] * (len(shape) - 1) + [1])

    def int32_vector(self, like: Any, value: int) -> Any:
        return paddle.full([1], value, paddle.int32, device=like.place)

    def scatter(self, values: Any, indices: Any, width: int) -> Any:
        # `put_along_axis` would bring the indices to the host to check them.
        rows, place = indices.shape[0], values.place
        if 0 in (width, *indices.shape):
            return paddle.zeros([rows, width], values.dtype, device=place)
        columns = indices.astype(paddle.int64)
        starts = paddle.arange(0, rows * width, width, paddle.int64, device=place)
        # The end of a short row adds zeros to column 0.
        wide = self.cast(values, paddle.float32)
        kept = paddle.where(columns >= 0, wide, paddle.zeros_like(wide))
        places = (starts[:, None] + columns.clip(min=0)).reshape([-1, 1])
        flat = paddle.zeros([rows * width], paddle.float32, device=place)
        flat = paddle.scatter_nd_add(flat, places, kept.reshape([-1]))
        return self.cast(flat, values.dtype).reshape([rows, width])

    def draw_seed(self, like: Any) -> Any:
        # Paddle's bounds have 32 bits.
        return random_int32(2, like.place).view(paddle.int64)

    def itemsize(self, tensor: Any) -> int:
        size: int = tensor.element_size()
        return size

    def is_compact(self, tensor: Any) -> bool:
        return bool(tensor.is_contiguous())

    def dense(self, matrix: Any) -> Any:
        if matrix.is_contiguous() or matrix.T.is_contiguous():
            return matrix
        return empty(matrix.dtype, matrix, *matrix.shape)

    def needs_gradient(self, value: Any) -> bool:
        is_tracked = isinstance(value, paddle.Tensor) and not value.stop_gradient
        return is_tracked and value.dtype not in _DISCRETE and paddle.is_grad_enabled()

    def is_leaf(self, tensor: Any) -> bool:
        return bool(tensor.is_leaf)


TENSORS = _Tensors()
RULES = make_rules(TENSORS)


def empty(dtype: Any, like: Any, *shape: int) -> Any:
    return paddle.empty(shape, dtype, device=like.place)


def empty_like(tensor: Any) -> Any:
    """With the strides of this dense tensor, which `paddle.empty_like` does not keep."""
    shape = tensor.shape
    if tensor.is_contiguous() or 0 in shape:
        return empty(tensor.dtype, tensor, *shape)
    return paddle.as_strided(empty(tensor.dtype, tensor, math.prod(shape)), shape, tensor.strides)
