"""Block-scaled formats: quantising a matrix, and reading one back."""

from numbers import Integral
from typing import Any, Literal, TypeAlias

from .. import _devices
from .._adapter import Holder, adapter_for
from .._core import FORMATS
from .._errors import Unsupported
from .._operation import OPERATIONS, Flags, Values, reorder
from .rule import Rule

Axis: TypeAlias = int | tuple[int, int]
ScaleLayout: TypeAlias = Literal["plain", "packed"]

_QUANTIZE, _DEQUANTIZE = OPERATIONS["quantize"], OPERATIONS["dequantize"]

# Neither function has the table's arguments, since those are the parts of a `Quantized`.
_BUFFERS, _BLOCKS = ("data", "scales", "tensor_scale"), ("format", "axis", "length", "scale_layout")
_to_quantize = reorder((*_BUFFERS, "x", "offsets"), _QUANTIZE.tensors)
_quantize_options = reorder((*_BLOCKS, "engine"), _QUANTIZE.options)
_to_dequantize = reorder(("out", *_BUFFERS, "offsets", "zeros"), _DEQUANTIZE.tensors)
_dequantize_options = reorder((*_BLOCKS, "group_size", "dtype", "engine"), _DEQUANTIZE.options)
_FORMAT, _AXIS, _LENGTH = map(_QUANTIZE.options.index, ("format", "axis", "length"))

# A `Quantized` keeps its axis as the extension's word. PyTorch's tracer takes a string for a
# constant, where it would make a symbol of an integer.
_AXES: dict[str, Axis] = {"row": -1, "column": -2, "both": (-2, -1)}
_TRANSPOSED = {"row": "column", "column": "row", "both": "both"}

# By the name of the type in a file. Two of those are also the names of formats with other layouts.
_GGUF = {name.removeprefix("gguf_").upper(): name for name in FORMATS if FORMATS[name]["is_gguf"]}

# A GPU reads rows at full speed if they are a multiple of this many bytes apart.
_ROW_BYTES = 128


class Quantized(Holder):
    """A matrix (R, C), or a stack (G, R, C), in a block-scaled format.

    `quantize` makes one. The constructor wraps buffers that exist, in any strides and with no copy.
    It checks their types, devices and sizes, and reads no values but those of `g_idx`. It can be an
    operand of any GEMM, and has no gradient.

    Args:
        data: The elements, in any one-byte type but bool. It has the values' shape, except that the
            blocked axis counts bytes. The int4 formats have int32 words instead.
        scales: One byte a block in the mx formats and "nvfp4", and none in GGUF's. Otherwise
            floats. In "int8", "fp8" and the int4 formats a line or the whole tensor may share one.
        format, axis, scale_layout, offsets: As for `quantize`. `format` may also be one that can
            only be read, such as "int4_awq" or "q4_k". docs/formats.md lists them.
        length: The elements along the blocked axis. The default is all that `data` holds.
        tensor_scale: float32, which divides every value of "nvfp4", or multiplies that of
            "nvfp4_modelopt". There is one, one for each matrix, or one for each half of its lines.
        zeros: The int4 formats' zero points: int32, with a word for eight lines of each group.
        group_size: The elements that share a scale and a zero point. The default, or -1, divides a
            line evenly among its scales, if there is one or that gives a power of two.
        g_idx: GPTQ's group of each element of a line. It is read once, and must be in order.
        dtype: What `dequantize` gives by default, and a GEMM that has no plain operand. The
            default is float32.

    Raises:
        TypeError, ValueError: An argument is bad. The message names it, and the size expected.
        Unsupported: The format is unknown, or `g_idx` is out of order.
    """

    __module__ = "instride"

    data: Any
    scales: Any
    tensor_scale: Any
    offsets: Any
    format: str
    scale_layout: ScaleLayout
    dtype: Any
    _axis: str
    _length: int
    zeros: Any = None
    group_size: int = 0

    def __init__(
        self,
        data: Any,
        scales: Any = None,
        *,
        format: str,
        axis: Axis = -1,
        length: int | None = None,
        scale_layout: ScaleLayout = "plain",
        tensor_scale: Any = None,
        offsets: Any = None,
        dtype: Any = None,
        zeros: Any = None,
        group_size: int | None = None,
        g_idx: Any = None,
    ) -> None:
        adapter = adapter_for(data, "data")
        format, word = to_format(format), _to_word(axis)
        if length is None:
            facts = FORMATS[format]
            length = _line_size(data, word) // facts["size"] * facts["elements"]
        # The extension sees every type of one byte as uint8, which these formats read as E8M0.
        kind = str(getattr(scales, "dtype", "")).lower()
        if FORMATS[format]["has_float_scales"] and ("e4m3" in kind or "e5m2" in kind):
            raise TypeError(f"scales has dtype {kind}; in one byte, those of {format} are E8M0")
        buffers = data, scales, tensor_scale, offsets, zeros
        group_size = 0 if group_size is None or group_size == -1 else group_size
        # Traced buffers are checked when the program reads them.
        if not adapter.is_tracing(*buffers):
            options = _dequantize_options(
                format, word, length, scale_layout, group_size, dtype, None
            )
            adapter.explain(_DEQUANTIZE, _to_dequantize(None, *buffers), options)
            length, group_size = int(length), int(group_size)
        dtype = adapter.dtype_or_float32(dtype)
        self._hold(buffers, format, word, length, scale_layout, dtype, group_size)
        if g_idx is not None:
            self._check_order(g_idx.tolist())

    def _check_order(self, groups: list[int]) -> None:
        """A checkpoint that was made with `desc_act` scatters each group along its line."""
        if self.zeros is None:
            raise ValueError("g_idx is given, but zeros is not; GPTQ's checkpoints have both")
        size = self.group_size or self._length // max(_line_size(self.zeros, self._axis), 1)
        if len(groups) != self._length:
            raise ValueError(f"g_idx has {len(groups)} entries, but a line has {self._length}")
        if groups != [position // size for position in range(self._length)]:
            raise Unsupported(
                f"g_idx is not sorted into groups of {size}, as a checkpoint that was made with "
                "desc_act has it; only groups of adjacent elements are served"
            )

    @staticmethod
    def from_gguf(tensor: Any) -> "Quantized":
        """Wraps a `gguf.ReaderTensor`: a NumPy view of the file, which `to` hands to a framework.

        It has the shape of `tensor.data` with the last axis in elements, so (N, K) for a linear
        layer and (G, N, K) for experts. A GEMM takes its `mT`.

        Raises:
            Unsupported: The tensor's type is not served. The message lists those that are.
        """
        if not all(hasattr(tensor, field) for field in ("name", "tensor_type", "shape", "data")):
            raise TypeError(f"tensor must be a gguf.ReaderTensor, not {type(tensor).__name__}")
        kind = tensor.tensor_type.name
        if kind not in _GGUF:
            raise Unsupported(
                f"tensor {tensor.name!r} has GGUF's type {kind}; the types that are served are "
                f"{', '.join(_GGUF)}"
            )
        # The reader leaves the bytes of a block as they are in the file.
        if not tensor.shape.dtype.isnative:
            raise Unsupported(f"tensor {tensor.name!r} is from a big-endian file")
        return Quantized(tensor.data, format=_GGUF[kind])

    def _hold(
        self,
        buffers: Values,
        format: str,
        axis: str,
        length: int,
        layout: ScaleLayout,
        dtype: Any,
        group_size: int = 0,
    ) -> "Quantized":
        self.data, self.scales, self.tensor_scale, self.offsets, self.zeros = buffers
        self.format, self._axis, self._length = format, axis, length
        self.scale_layout, self.dtype, self.group_size = layout, dtype, group_size
        return self

    def _held(self) -> Any:
        return self.data

    def _buffers(self) -> Values:
        return self.data, self.scales, self.tensor_scale, self.offsets, self.zeros

    def _with(self, buffers: Values, dtype: Any) -> "Quantized":
        form = self.format, self._axis, self._length, self.scale_layout
        return blank()._hold(buffers, *form, dtype, self.group_size)

    def _typed(self, dtype: Any) -> "Quantized":
        return self if dtype == self.dtype else self._with(self._buffers(), dtype)

    @property
    def axis(self) -> Axis:
        """-1 or -2, along which a block runs, or (-2, -1) for square blocks."""
        return _AXES[self._axis]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values."""
        *groups, rows, columns = self.data.shape
        lines = FORMATS[self.format]["lines"]
        if self._axis == "column":
            return *groups, self._length, lines * columns
        return *groups, lines * rows, self._length

    @property
    def mT(self) -> "Quantized":
        """A view with the last two axes swapped. Its blocks hold the same elements."""
        data, scales, axis = self.data.swapaxes(-2, -1), self.scales, _TRANSPOSED[self._axis]
        # Packed scales are addressed by line and block, whichever way the lines run, and so
        # are those of a lower rank.
        if self.scale_layout == "plain" and scales is not None and scales.ndim == data.ndim:
            scales = scales.swapaxes(-2, -1)
        length = data.shape[-1] if axis == "both" else self._length
        zeros = None if self.zeros is None else self.zeros.swapaxes(-2, -1)
        buffers = data, scales, self.tensor_scale, self.offsets, zeros
        form = self.format, axis, length, self.scale_layout
        return blank()._hold(buffers, *form, self.dtype, self.group_size)

    @property
    def T(self) -> "Quantized":
        """`mT`, for a matrix."""
        check_matrix(self)
        return self.mT

    def to(self, device: Any) -> "Quantized":
        """The same bytes in the same strides, on `device`.

        Args:
            device: A device of the buffers' framework, or in PyTorch and Paddle its name. NumPy's
                buffers go to the framework of any device, and to PyTorch for a name.
        """
        framework = _devices.framework_of(device, self.data)
        moved = [x if x is None else _devices.move(x, framework, device) for x in self._buffers()]
        return self._with(tuple(moved), _devices.dtype_in(framework, self.dtype))

    def dequantize(self, dtype: Any = None, *, out: Any = None, engine: str | None = None) -> Any:
        """The values, computed in float32 and rounded once. They carry no gradient.

        Args:
            dtype: bfloat16, float16 or float32. The default is that of `out`, or else `self.dtype`.
            out: Receives the result, in any layout that overlaps neither itself nor a buffer.
            engine: As for `matmul`.

        Returns:
            `out`, of shape `self.shape` and compact if it is new.
        """
        tensors, options = _pack_dequantize(self, dtype, out, engine)
        return adapter_for(self.data, "data").run(_DEQUANTIZE, tensors, options)[0]

    def __repr__(self) -> str:
        groups = "" if self.offsets is None else f", groups={self.offsets.shape[0]}"
        layout = "" if self.scale_layout == "plain" else f", scale_layout={self.scale_layout!r}"
        return (
            f"Quantized(format={self.format!r}, shape={self.shape}, axis={self.axis}{layout}"
            f"{groups}, dtype={self.dtype}, device='{getattr(self.data, 'device', 'cpu')}')"
        )


def quantize(
    x: Any,
    format: str,
    *,
    axis: Axis = -1,
    scale_layout: ScaleLayout = "plain",
    offsets: Any = None,
    out: Quantized | None = None,
    engine: str | None = None,
) -> Quantized:
    """Quantises a matrix, or a stack of them, to the same bits on every engine.

    Tensors, errors and `engine` are as for `matmul`. The result carries no gradient.

    Args:
        x: (R, C) or (G, R, C). bfloat16, float16 or float32.
        format: "mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4" or "fp8_block", in any letter case.
        axis: -1 or -2, along which a block runs, or (-2, -1) for "fp8_block"'s square blocks.
        scale_layout: "plain" is x's shape with each blocked axis counting blocks. "packed" is the
            128 x 4 tiles of cuDNN and TransformerEngine, for one-byte scales.
        offsets: (G,) int32 or int64: the end of each group along the blocked axis. Blocks restart
            at each group. For a matrix in an 8-bit format, and not in square blocks.
        out: Its buffers receive the result. It must have this format, axis and scale layout. It
            keeps its own offsets unless `offsets` replaces them.

    Returns:
        `out`, or else a `Quantized` with compact buffers and x's dtype.
    """
    adapter = adapter_for(x, "x")
    tensors, options = _pack_quantize(x, format, axis, scale_layout, offsets, out, engine)
    buffers = adapter.run(_QUANTIZE, tensors, options)
    if out is None:
        format, word, length = options[_FORMAT], options[_AXIS], options[_LENGTH]
        return blank()._hold((*buffers, offsets, None), format, word, length, scale_layout, x.dtype)
    if adapter.IMMUTABLE:
        out.data, out.scales, out.tensor_scale = buffers
    if offsets is not None:
        out.offsets = offsets
    return out


def quantize_aligned(
    x: Any, format: str, axis: str, layout: ScaleLayout, by_columns: bool, offsets: Any = None
) -> Quantized:
    """As `quantize`, with data whose rows, or else columns, start at aligned addresses."""
    if by_columns:
        return quantize_aligned(
            x.swapaxes(-2, -1), format, _TRANSPOSED[axis], layout, False, offsets
        ).mT
    adapter = adapter_for(x, "w")
    elements, size = FORMATS[format]["elements"], FORMATS[format]["size"]
    length, shape = _line_size(x, axis), list(x.shape)
    shape[-2 if axis == "column" else -1] = (length + elements - 1) // elements * size
    data = None
    if shape[-1] % _ROW_BYTES != 0 and not adapter.IMMUTABLE:
        stride = (shape[-1] // _ROW_BYTES + 1) * _ROW_BYTES
        data = adapter.empty_bytes(x, *shape[:-1], stride)[..., : shape[-1]]
    options = _quantize_options(format, axis, length, layout, None)
    buffers = adapter.run(_QUANTIZE, _to_quantize(data, None, None, x, offsets), options)
    return blank()._hold((*buffers, offsets, None), format, axis, length, layout, x.dtype)


def _pack_quantize(
    x: Any, format: str, axis: Axis, layout: ScaleLayout, offsets: Any, out: Any, engine: Any
) -> tuple[Values, Values]:
    format, word = to_format(format), _to_word(axis)
    if out is None:
        options = _quantize_options(format, word, _line_size(x, word), layout, engine)
        return _to_quantize(None, None, None, x, offsets), options
    if not isinstance(out, Quantized):
        raise TypeError(f"out must be a Quantized, not {type(out).__name__}")
    for name, theirs, ours in (
        ("format", out.format, format),
        ("axis", out.axis, _AXES[word]),
        ("scale_layout", out.scale_layout, layout),
    ):
        if theirs != ours:
            raise ValueError(f"out has {name} {theirs!r}, but {name} is {ours!r}")
    offsets = out.offsets if offsets is None else offsets
    tensors = _to_quantize(out.data, out.scales, out.tensor_scale, x, offsets)
    return tensors, _quantize_options(format, word, out._length, layout, engine)


def _pack_dequantize(x: Quantized, dtype: Any, out: Any, engine: Any) -> tuple[Values, Values]:
    if dtype is None and out is None:
        dtype = x.dtype
    form = x.format, x._axis, x._length, x.scale_layout, x.group_size
    options = _dequantize_options(*form, dtype, engine)
    return _to_dequantize(out, *x._buffers()), options


_QUANTIZE.pack, _DEQUANTIZE.pack = _pack_quantize, _pack_dequantize
_DEQUANTIZE.public_name = "instride.Quantized.dequantize"


def blank() -> Quantized:
    """For buffers that need no check."""
    return object.__new__(Quantized)


def check_matrix(x: Any) -> None:
    if len(x.shape) != 2:
        raise ValueError(f"T is for a matrix, and this is a stack {x.shape}; use mT")


def to_format(format: object) -> str:
    if not isinstance(format, str):
        raise TypeError(f"format must be a string, not {type(format).__name__}")
    name = format.lower()
    if name not in FORMATS:
        raise Unsupported(f"format is {format!r}; the known formats are {', '.join(FORMATS)}")
    return name


def _to_word(axis: object) -> str:
    if isinstance(axis, (int, Integral)):
        if axis == -1:
            return "row"
        if axis == -2:
            return "column"
    elif not isinstance(axis, tuple):
        raise TypeError(f"axis must be an int or a tuple, not {type(axis).__name__}")
    elif axis == (-2, -1):
        return "both"
    raise ValueError(f"axis is {axis!r}; it must be -1, -2 or (-2, -1)")


def _line_size(matrix: Any, axis: str) -> int:
    """0 for anything but a matrix or a stack, which is left for the extension to refuse."""
    shape = getattr(matrix, "shape", ())
    size: int = 0 if len(shape) < 2 else shape[-2 if axis == "column" else -1]
    return size


class _Quantize(Rule):
    residuals = _QUANTIZE.outputs

    def made(self, tensors: Values, options: Values) -> Flags:
        has_tensor_scale = FORMATS[options[_FORMAT]]["has_tensor_scale"]
        return tuple([name != "tensor_scale" or has_tensor_scale for name in _QUANTIZE.outputs])


class _Dequantize(Rule):
    residuals = _DEQUANTIZE.outputs


RULES: dict[str, type[Rule]] = {"quantize": _Quantize, "dequantize": _Dequantize}
