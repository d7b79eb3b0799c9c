"""Modules that hold a checkpoint's quantised weights."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import instride

from .. import Quantized, Unsupported
from .._torch_arguments import beside
from ._log import say_once
from ._stored import Stored

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _reordered(words: Tensor, order: Tensor) -> Tensor:
    """The nibbles of each line, in another order."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)
    nibbles = words[:, order // 8] >> shifts[order % 8] & 15
    nibbles = torch.nn.functional.pad(nibbles, (0, -len(order) % 8))
    return (torch.unflatten(nibbles, 1, (-1, 8)) << shifts).sum(2, dtype=torch.int32)


def _check_joinable(parts: list[list[Stored]]) -> None:
    def layout(part: Stored) -> object:
        return part.form, {role: (x.shape, x.dtype) for role, x in part.buffers.items()}

    first = parts[0][0]
    if any(layout(part) != layout(first) for row in parts for part in row):
        raise Unsupported("its experts are not all stored alike")
    if any(part.order is not None for row in parts for part in row):
        raise Unsupported("its experts' g_idx is not sorted, as desc_act leaves it")
    lines = 128 if "axis" in first.form else 8 if "zeros" in first.buffers else 1
    if len(parts[0]) > 1 and first.shape[0] % lines != 0:
        raise Unsupported(f"its gate has {first.shape[0]} outputs, not a multiple of {lines}")


class QuantizedMatrix(torch.nn.Module):
    """One weight, or the experts' weights in a stack, each of which may be a gate and an up.

    The buffers are integers, which no cast of the model changes. They start with no memory and
    outside the state dict, so that transformers gives them their device and leaves them to `fill`.
    """

    def __init__(self, parts: Stored | list[list[Stored]]) -> None:
        super().__init__()
        if isinstance(parts, Stored):
            first, stack, self._parts = parts, [], [[parts]]
        else:
            _check_joinable(parts)
            first, stack, self._parts = parts[0][0], [len(parts)], parts
        self.form, self._is_hf_initialized = first.form, True
        self.dtypes = {role: x.dtype for role, x in first.buffers.items()}
        for role, x in first.buffers.items():
            shape = [*stack, *x.shape[:-2], len(self._parts[0]) * x.shape[-2], x.shape[-1]]
            like: dict[str, Any] = {"dtype": _INTEGERS[x.element_size()], "device": "meta"}
            if x.stride(-1) == 1:
                buffer = torch.empty(shape, **like)
            else:
                buffer = torch.empty([*shape[:-2], shape[-1], shape[-2]], **like).mT
            self.register_buffer(role, buffer, persistent=False)
        order = None if first.order is None else first.order.to("meta")
        self.register_buffer("order", order, persistent=False)
        self._wrapped: tuple[list[Any], Quantized] | None = None

    def fill(self) -> None:
        """Copies the checkpoint's tensors in, and lets go of them."""
        buffers: dict[str, Any] = dict(self._buffers)
        first = self._parts[0][0]
        if buffers["data"].is_meta:
            raise Unsupported("it is offloaded; a quantised weight stays on its device")
        for role, dtype in self.dtypes.items():
            whole = buffers[role].view(dtype)
            matrices = whole if whole.dim() > first.buffers[role].dim() else [whole]
            for matrix, row in zip(matrices, self._parts, strict=True):
                for lines, part in zip(matrix.chunk(len(row), -2), row, strict=True):
                    lines.copy_(part.buffers[role])
        if first.is_offset:
            buffers["data"] ^= 128
        if first.order is not None:
            buffers["data"].copy_(_reordered(buffers["data"], buffers["order"].copy_(first.order)))
        for name in *self.dtypes, "order":
            self.register_buffer(name, buffers[name])
        del self._parts

    def _wrap(self) -> Quantized:
        buffers = {role: getattr(self, role).view(dtype) for role, dtype in self.dtypes.items()}
        if "tensor_scale" in buffers:
            buffers["tensor_scale"] = buffers["tensor_scale"].squeeze((-2, -1))
        return Quantized(**buffers, **self.form).mT

    def operand(self) -> Quantized:
        """(K, N), or (G, K, N), with K in `order`."""
        if torch.compiler.is_compiling():
            return self._wrap()
        buffers = self._buffers.values()
        if self._wrapped is None or any(map(operator.is_not, self._wrapped[0], buffers)):
            self._wrapped = list(buffers), self._wrap()
        return self._wrapped[1]

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """(N, K), or (G, N, K)."""
        values: Tensor = self.operand().mT.dequantize(dtype)
        order = self._buffers["order"]
        return values if order is None else values[:, order.argsort()]

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Any:
        self._wrapped = None  # It would keep the old device's memory.
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.form.items())


class QuantizedLinear(QuantizedMatrix):
    """Stands in for `linear`, and takes over its bias."""

    def __init__(self, stored: Stored, linear: torch.nn.Linear, name: str) -> None:
        super().__init__(stored)
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.name = name
        self.register_parameter("bias", linear.bias)
        # It follows the model's type.
        self.register_buffer("like", linear.weight.detach().new_empty(0), persistent=False)

    @property
    def weight(self) -> Tensor:
        say_once(f"{self.name}.weight is dequantised each time that it is read")
        return self.dequantize(self.get_buffer("like").dtype)

    def forward(self, input: Tensor) -> Tensor:
        order = self._buffers["order"]
        x = input.contiguous() if order is None else input.index_select(-1, order)
        out: Tensor = instride.matmul(x, self.operand(), bias=beside(x, self._parameters["bias"]))
        return out
