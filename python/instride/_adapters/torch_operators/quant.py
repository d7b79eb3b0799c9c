"""The quantisers' operators."""

import math

import torch
from torch import Tensor

from ..._core import FORMATS
from ..._operation import Values
from .operator import Operator

_SCHEMA = "str format, str axis, SymInt length, str scale_layout"

# The lines and the blocks in a tile of packed scales.
_TILE_LINES, _TILE_BLOCKS = 128, 4


class _Quantize(Operator):
    schema = _SCHEMA + ", str? engine"

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        x: Tensor = inputs[0]
        format, axis, length, layout, _ = options
        name = self.rule.operation.outputs[slot]
        if name == "tensor_scale" or x.dim() < 2:
            return x.new_empty((), dtype=torch.float32)
        block, elements, size = FORMATS[format]
        if name == "data":
            shape = _with_line(x, axis, _ceil_div(length, elements) * size)
            return x.new_empty(shape, dtype=torch.uint8)

        def count(step: int) -> int:
            """The runs of `step` that a line can need, if each group starts a new one."""
            offsets: Tensor | None = inputs[1]
            return _ceil_div(length, step) if offsets is None else length // step + offsets.numel()

        if layout == "packed":
            lines = x.shape[-1 if axis == "column" else -2]
            tiles = _ceil_div(lines, _TILE_LINES) * count(block * _TILE_BLOCKS)
            shape = [math.prod(x.shape[:-2]) * tiles * _TILE_LINES * _TILE_BLOCKS]
        else:
            shape = _with_line(x, axis, count(block))
            if axis == "both":
                shape[-2] = _ceil_div(shape[-2], block)
        return x.new_empty(shape, dtype=torch.float32 if format == "fp8_block" else torch.uint8)


class _Dequantize(Operator):
    schema = _SCHEMA + ", ScalarType? dtype, str? engine"

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        data: Tensor = inputs[0]
        _, axis, length, _, dtype, _ = options
        shape = _with_line(data, axis, length) if data.dim() >= 2 else []
        return data.new_empty(shape, dtype=dtype or torch.float32)


def _ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def _with_line(matrix: Tensor, axis: str, size: int) -> list[int]:
    """The shape of `matrix`, with this size along the blocked axis."""
    shape = list(matrix.shape)
    shape[-2 if axis == "column" else -1] = size
    return shape


OPERATORS = (_Quantize("quantize"), _Dequantize("dequantize"))
