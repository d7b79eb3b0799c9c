"""PyTorch's tensor operations for the rules, which its eager and its traced adapter both follow."""

from typing import Any

import torch
from torch import Tensor

from ..._ops import make_rules
from ..._ops.tensors import Tensors
from .private import base_of


class _Tensors(Tensors):
    type = Tensor
    bfloat16, float16, float32 = torch.bfloat16, torch.float16, torch.float32

    def is_on_cpu(self, tensor: Tensor) -> bool:
        return tensor.is_cpu

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.to(dtype)

    def detach(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def zeros(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        return like.new_zeros(shape[-1:]).expand(shape)

    def int32_vector(self, like: Tensor, value: int) -> Tensor:
        return like.new_full((1,), value, dtype=torch.int32)

    def scatter(self, values: Tensor, indices: Tensor, width: int) -> Tensor:
        rows = values.new_zeros((indices.shape[0], width))
        if width == 0:
            return rows
        # The end of a short row adds zeros to column 0.
        return rows.scatter_add_(1, indices.clamp(min=0).long(), values.masked_fill(indices < 0, 0))

    def draw_seed(self, like: Tensor) -> Tensor:
        # Inductor would replace the overload that has no generator, and lose `draw_only_once`.
        return torch.randint(2**63 - 1, (1,), generator=None, dtype=torch.int64, device=like.device)

    def is_compact(self, tensor: Tensor) -> bool:
        return tensor.is_contiguous()

    def dense(self, matrix: Tensor) -> Tensor:
        return matrix if matrix.is_contiguous() or matrix.T.is_contiguous() else empty_like(matrix)

    def needs_gradient(self, value: Any) -> bool:
        return needs_gradient(value)

    def is_leaf(self, tensor: Tensor) -> bool:
        return base_of(tensor).is_leaf


TENSORS = _Tensors()
RULES = make_rules(TENSORS)


def empty_like(tensor: Tensor) -> Tensor:
    """In the layout that autograd wants for the gradient of `tensor`, so that it makes no copy."""
    if tensor.is_contiguous() or _is_dense(tensor):
        return torch.empty_like(tensor)
    return tensor.new_empty(tensor.shape)


def _is_dense(tensor: Tensor) -> bool:
    """Whether some order of the axes is compact."""
    axes = [axis for axis in zip(tensor.shape, tensor.stride(), strict=True) if axis[0] != 1]
    extent = 1
    while axes:
        innermost = next((at for at, (_, stride) in enumerate(axes) if stride == extent), None)
        if innermost is None:
            return False
        extent = extent * axes.pop(innermost)[0]
    return True


def needs_gradient(*tensors: Any) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and isinstance(tensor, Tensor) and tensor.requires_grad:
                return True
    return False
