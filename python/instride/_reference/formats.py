"""The block-scaled formats in NumPy, with the casts of ml_dtypes. Results are exact to the bit.

Each operation on float32 arrays here is one rounding of the definition, so their order matters.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Axis: TypeAlias = int | tuple[int, int]

ROWS, COLUMNS, SQUARES = -1, -2, (-2, -1)


class Element(NamedTuple):
    type: Any
    largest: int
    per_byte: int
    nan: int  # The bits that a NaN becomes. E2M1 has none, and leaves it to the scale.

    def encode(self, x: Array) -> Array:
        data = x.clip(-self.largest, self.largest).astype(self.type).view(np.uint8)
        return np.where(np.isnan(x), np.uint8(self.nan), data)

    def decode(self, data: Array) -> Array:
        return np.asarray(data.view(self.type), np.float32)


E4M3 = Element(ml_dtypes.float8_e4m3fn, 448, 1, 0x7F)
E5M2 = Element(ml_dtypes.float8_e5m2, 57344, 1, 0x7F)
E2M1 = Element(ml_dtypes.float4_e2m1fn, 6, 2, 0)


class Format(NamedTuple):
    element: Element
    block: int
    scale_type: Any = np.uint8

    def block_shape(self, axis: Axis) -> tuple[int, int]:
        return 1 if axis == ROWS else self.block, 1 if axis == COLUMNS else self.block


FORMATS = {
    "mxfp8": Format(E4M3, 32),
    "mxfp8_e5m2": Format(E5M2, 32),
    "mxfp4": Format(E2M1, 32),
    "nvfp4": Format(E2M1, 16),
    "fp8_block": Format(E4M3, 128, np.float32),
}


class Buffers(NamedTuple):
    data: Array
    scales: Array
    tensor_scale: Array | None = None


@np.errstate(all="ignore")
def quantize(
    x: Array,
    format: str,
    *,
    axis: Axis = ROWS,
    scale_layout: str = "plain",
    offsets: Sequence[int] | None = None,
    unused: int = 0,
    largest: float | None = None,
    alter: Callable[[Array, Array, Array], tuple[Array, Array]] | None = None,
) -> Buffers:
    """`unused` fills the bytes that stand for nothing. `largest` is that of all, if x is a part.

    x is float16 if the tensor is, and otherwise float32.
    `alter` takes a group's lines, data and scales, and gives the data and scales to lay out.
    """
    element, block, _ = FORMATS[format]
    lines = _turned(x.astype(np.float32), axis)
    count, length = lines.shape[-2:]
    top_binade = 2.0 ** (15 if x.dtype == np.float16 else 127)
    below_two = element.decode(element.encode(np.array([2], np.float32)) - np.uint8(1))
    limit = np.float32(top_binade * below_two.item())
    tensor_scale = None
    if format == "nvfp4":
        finite = abs(lines).max(initial=0, where=np.isfinite(lines))
        top = np.float32(finite if largest is None else largest)
        ratio = min(np.float32(2688) / top, np.finfo(np.float32).max)
        tensor_scale = np.array(ratio if top else 1, np.float32)

    data: Array = np.full(lines.shape, unused, np.uint8)
    data[..., faulty_rows(length, offsets)] = element.nan
    groups = []
    for rows in spans(length, offsets):
        encoded = _encode(lines[..., rows], format, axis, tensor_scale, limit)
        data[..., rows], scales = alter(lines[..., rows], *encoded) if alter else encoded
        groups.append(scales)
    if element.per_byte == 2:
        data = _extended(data, up(length, 2), unused & 0xF)
        data = data[..., 0::2] | data[..., 1::2] << 4

    if scale_layout == "packed":
        scales = np.concatenate([_packed(group, unused) for group in groups])
        if offsets is not None:
            scales = _extended(scales, up(count, 128) * 4 * (length // 128 + len(offsets)), unused)
    else:
        scales = np.concatenate(groups, -1)
        if offsets is not None:
            scales = _extended(scales, length // block + len(offsets), unused)
        scales = _turned(scales, axis)
    return Buffers(_turned(data, axis), scales, tensor_scale)


@np.errstate(all="ignore")
def dequantize(
    buffers: Buffers,
    format: str,
    *,
    axis: Axis = ROWS,
    length: int | None = None,
    scale_layout: str = "plain",
    offsets: Sequence[int] | None = None,
) -> Array:
    element, block, _ = FORMATS[format]
    data = _turned(buffers.data, axis)
    if element.per_byte == 2:
        pairs = np.stack([data & 0xF, data >> 4], -1)
        data = pairs.reshape(*data.shape[:-1], 2 * data.shape[-1])[..., :length]

    values, first = np.zeros(data.shape, np.float32), 0
    values[..., faulty_rows(data.shape[-1], offsets)] = np.nan
    for rows in spans(data.shape[-1], offsets):
        q = element.decode(data[..., rows])
        blocks = -(-q.shape[-1] // block)
        if scale_layout == "packed":
            places, size = _packed_places((*q.shape[:-1], blocks))
            given = buffers.scales.reshape(-1)[first : first + size]
            scales = given[places] if len(given) == size else np.full(places.shape, 0xFF, np.uint8)
        else:
            scales, size = _turned(buffers.scales, axis)[..., first : first + blocks], blocks
        first += size
        scales = _spread(scales, q.shape, block, axis)
        if buffers.tensor_scale is not None:
            values[..., rows] = q * E4M3.decode(scales) / buffers.tensor_scale.reshape(())
        elif format == "fp8_block":
            values[..., rows] = q * scales
        else:
            values[..., rows] = q * scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    return _turned(values, axis)


def up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def good_offsets(length: int, offsets: Sequence[int]) -> list[int]:
    """Those before the first that is below 0, below the one before it, or past `length`."""
    pairs = itertools.pairwise([0, *offsets])
    return [end for _, end in itertools.takewhile(lambda pair: pair[0] <= pair[1] <= length, pairs)]


def spans(length: int, offsets: Sequence[int] | None) -> list[slice]:
    """The rows of each group. From the first bad offset on, the groups have none."""
    ends = [0, length] if offsets is None else [0, *good_offsets(length, offsets)]
    ends += ends[-1:] * (0 if offsets is None else len(offsets) + 1 - len(ends))
    return [slice(*pair) for pair in itertools.pairwise(ends)]


def faulty_rows(length: int, offsets: Sequence[int] | None) -> slice:
    """Those that a bad offset makes NaN."""
    good = [] if offsets is None else good_offsets(length, offsets)
    return slice(length if offsets is None or len(good) == len(offsets) else [0, *good][-1], length)


def packed_place(line: Any, block: Any, blocks: int) -> Any:
    """Of a scale in a packed matrix that has `blocks` for each line."""
    tile = line // 128 * (up(blocks, 4) // 4) + block // 4
    return 512 * tile + 16 * (line % 32) + 4 * (line % 128 // 32) + block % 4


def block_maxima(lines: Array, format: str, axis: Axis) -> Array:
    block = FORMATS[format].block
    maxima = _largest_of_each(lines, block)
    return _largest_of_each(maxima.mT, block).mT if axis == SQUARES else maxima


def _encode(
    x: Array, format: str, axis: Axis, tensor_scale: Array | None, limit: np.float32
) -> tuple[Array, Array]:
    """The data and the scales of lines. `limit` is the largest mx number that x's type holds."""
    element, block, _ = FORMATS[format]
    a = block_maxima(abs(x), format, axis)
    a = np.where(np.isinf(a), np.nan, a)
    if tensor_scale is not None:
        scales = E4M3.encode(a * tensor_scale / np.float32(6))
        s = _spread(E4M3.decode(scales), x.shape, block, axis)
        return element.encode(np.where(s == 0, s, x * tensor_scale / s)), scales
    if format == "fp8_block":
        scales = np.maximum(a / np.float32(448), np.finfo(np.float32).tiny)
        return element.encode(x / _spread(scales, x.shape, block, axis)), scales
    powers = np.ldexp(np.float32(1), np.arange(-127, 128))
    e = np.searchsorted(powers, a * np.float32(1 / element.largest))  # NaN sorts last, to 255.
    factors = np.append(powers[::-1], np.float32(np.nan))[e]
    scaled = x.clip(-limit, limit) * _spread(factors, x.shape, block, axis)
    return element.encode(scaled), e.astype(np.uint8)


def _turned(x: Array, axis: Axis) -> Array:
    """Makes rows of the lines, or undoes that."""
    return x.mT if axis == COLUMNS else x


def _extended(x: Array, length: int, byte: int) -> Array:
    more = np.full((*x.shape[:-1], (length - x.shape[-1]) * x.itemsize), byte, np.uint8)
    return np.concatenate([x, more.view(x.dtype)], -1)


def _largest_of_each(x: Array, block: int) -> Array:
    """Of each block along the last axis."""
    x = _extended(x, up(x.shape[-1], block), 0)
    return np.asarray(x.reshape(*x.shape[:-1], x.shape[-1] // block, block).max(-1))


def _spread(scales: Array, shape: Sequence[int], block: int, axis: Axis) -> Array:
    """Gives each element its block's scale."""
    if axis == SQUARES:
        scales = scales[..., np.arange(shape[-2]) // block, :]
    return scales[..., np.arange(shape[-1]) // block]


def _packed_places(shape: Sequence[int]) -> tuple[Array, int]:
    """Of the scales of a matrix or a stack, and the size of their buffer."""
    *stack, lines, blocks = shape
    size, count = up(lines, 128) * up(blocks, 4), math.prod(stack)
    starts = size * np.arange(count).reshape(*stack, 1, 1)
    return starts + packed_place(np.arange(lines)[:, None], np.arange(blocks), blocks), size * count


def _packed(scales: Array, unused: int) -> Array:
    places, size = _packed_places(scales.shape)
    buffer = np.full(size, unused, np.uint8)
    buffer[places] = scales
    return buffer
