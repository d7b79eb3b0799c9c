"""Reads an operand in place, where XLA would copy it out of the array that it was taken from."""

from collections.abc import Sequence
from typing import Any

from jax.interpreters.mlir import ir

from .stand_ins import StandIn, compact_strides


def find_view(value: Any, dtype: Any) -> tuple[Any, StandIn]:
    """Goes back through transpositions, slices, broadcasts and reshapes.

    Returns the value at their start, and where the elements of `value` lie if that is row-major.
    """
    shape = tuple(ir.RankedTensorType(value.type).shape)
    maker = getattr(value.owner, "operation", None)  # A block's argument has none.
    if maker is not None and maker.name in _STEPS and 0 not in shape:
        base, source = find_view(maker.operands[0], dtype)
        step = _STEPS[maker.name](maker, source, shape)
        if step is not None:
            strides, offset = step
            return base, StandIn(dtype, shape, tuple(strides), source.offset + offset)
    return value, StandIn(dtype, shape, compact_strides(shape))


_Step = tuple[Sequence[int], int] | None


def _integers(maker: Any, name: str) -> list[int]:
    return list(ir.DenseI64ArrayAttr(maker.attributes[name]))


def _transpose(maker: Any, source: StandIn, _shape: tuple[int, ...]) -> _Step:
    return [source.strides[axis] for axis in _integers(maker, "permutation")], 0


def _slice(maker: Any, source: StandIn, _shape: tuple[int, ...]) -> _Step:
    def in_elements(name: str) -> list[int]:
        return [
            n * stride for n, stride in zip(_integers(maker, name), source.strides, strict=True)
        ]

    return in_elements("strides"), sum(in_elements("start_indices"))


def _broadcast(maker: Any, source: StandIn, shape: tuple[int, ...]) -> _Step:
    strides = [0] * len(shape)
    for own, axis in enumerate(_integers(maker, "broadcast_dimensions")):
        if source.shape[own] != 1:
            strides[axis] = source.strides[own]
    return strides, 0


def _reshape(_maker: Any, source: StandIn, shape: tuple[int, ...]) -> _Step:
    """None if a new axis would span two that are not evenly spaced."""
    runs: list[tuple[int, int]] = []  # Sizes and strides, with the innermost last.
    for size, stride in zip(source.shape, source.strides, strict=True):
        if runs and runs[-1][1] == size * stride:
            runs[-1] = runs[-1][0] * size, stride
        elif size != 1:
            runs.append((size, stride))
    strides: list[int] = []
    left, stride = 1, 1
    for size in reversed(shape):
        if left == 1 and size != 1:
            left, stride = runs.pop()
        if left % size != 0:
            return None
        strides.append(stride)
        left, stride = left // size, stride * size
    return strides[::-1], 0


_STEPS = {
    "stablehlo.transpose": _transpose,
    "stablehlo.slice": _slice,
    "stablehlo.broadcast_in_dim": _broadcast,
    "stablehlo.reshape": _reshape,
}
