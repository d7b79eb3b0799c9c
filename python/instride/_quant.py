"""Block-scaled formats: quantising a matrix or a weight, and reading one back."""

from numbers import Integral
from typing import Any, Literal, TypeAlias

from ._adapters import Holder, adapter_for
from ._adapters.origins import UNRECORDED, Origin
from ._core import FORMATS
from ._errors import Unsupported, warn_of_old_copies
from ._operation import OPERATIONS, Values

Axis: TypeAlias = int | tuple[int, int]
ScaleLayout: TypeAlias = Literal["plain", "packed"]

_QUANTIZE, _DEQUANTIZE = OPERATIONS["quantize"], OPERATIONS["dequantize"]

# A `Quantized` keeps its axis as the extension's word. PyTorch's tracer takes a string for a
# constant, where it would make a symbol of an integer.
_AXES: dict[str, Axis] = {"row": -1, "column": -2, "both": (-2, -1)}
_TRANSPOSED = {"row": "column", "column": "row", "both": "both"}

# A GPU reads rows at full speed if they are a multiple of this many bytes apart.
_ROW_BYTES = 128


class Quantized(Holder):
    """A matrix (R, C), or a stack (G, R, C), in a block-scaled format.

    `quantize` makes one. The constructor wraps buffers that exist, in any strides and with no copy.
    It checks their types, devices and sizes, and reads none of their values. It can be a factor of
    any product, and has no gradient.

    Args:
        data: The codes, in any one-byte type but bool. It has the values' shape, except that the
            blocked axis counts bytes.
        scales: One byte a block, or float32 for "fp8_block". GGUF's formats have none.
        format, axis, scale_layout, offsets: As for `quantize`. `format` may also be GGUF's "q8_0",
            "q4_0", "q4_k", "q5_k", "q6_k" or "iq4_nl".
        length: The elements along the blocked axis. The default is all that `data` holds.
        tensor_scale: One float32, which divides every value. For "nvfp4" alone.
        dtype: What `dequantize` gives by default, and a product that has no plain factor. The
            default is float32.

    Raises:
        TypeError, ValueError: An argument is bad. The message names it, and the size expected.
        Unsupported: The format is unknown.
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
    ) -> None:
        adapter = adapter_for(data, "data")
        format, word = _to_format(format), _to_word(axis)
        if length is None:
            _, elements, size = FORMATS[format]
            length = _line_size(data, word) // size * elements
        buffers = data, scales, tensor_scale, offsets
        # Traced buffers are checked when the program reads them.
        if not adapter.is_tracing(*buffers):
            options = format, word, length, scale_layout, dtype, None
            adapter.explain(_DEQUANTIZE, (None, *buffers), options)
            length = int(length)
        self._hold(buffers, format, word, length, scale_layout, adapter.dtype_or_float32(dtype))

    def _hold(
        self, buffers: Values, format: str, axis: str, length: int, layout: ScaleLayout, dtype: Any
    ) -> "Quantized":
        self.data, self.scales, self.tensor_scale, self.offsets = buffers
        self.format, self._axis, self._length = format, axis, length
        self.scale_layout, self.dtype = layout, dtype
        return self

    def _held(self) -> Any:
        return self.data

    def _buffers(self) -> Values:
        return self.data, self.scales, self.tensor_scale, self.offsets

    def _with(self, buffers: Values, dtype: Any) -> "Quantized":
        layout = self.scale_layout
        return _blank()._hold(buffers, self.format, self._axis, self._length, layout, dtype)

    def _typed(self, dtype: Any) -> "Quantized":
        return self if dtype == self.dtype else self._with(self._buffers(), dtype)

    @property
    def axis(self) -> Axis:
        """-1 or -2, along which a block runs, or (-2, -1) for squares."""
        return _AXES[self._axis]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values."""
        *groups, rows, columns = self.data.shape
        if self._axis == "column":
            return *groups, self._length, columns
        return *groups, rows, self._length

    @property
    def mT(self) -> "Quantized":
        """A view with the last two axes swapped. Its blocks hold the same elements."""
        data, scales, axis = self.data.swapaxes(-2, -1), self.scales, _TRANSPOSED[self._axis]
        # Packed scales are addressed by line and block, whichever way the lines run.
        if scales is not None and self.scale_layout == "plain":
            scales = scales.swapaxes(-2, -1)
        length = data.shape[-1] if axis == "both" else self._length
        buffers = data, scales, self.tensor_scale, self.offsets
        return _blank()._hold(buffers, self.format, axis, length, self.scale_layout, self.dtype)

    @property
    def T(self) -> "Quantized":
        """`mT`, for a matrix."""
        _check_matrix(self)
        return self.mT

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


class QuantizedWeight(Holder):
    """A weight (K, N), or a stack (G, K, N), with quantised copies that many calls can share.

    `quantize_weight` makes one. It goes wherever a weight goes, and each product reads the copy
    whose blocks run along the axis that it sums over. Once `weight` has changed, each call
    quantises it for itself, with a warning, until `update` is called.

    Args:
        weight: Receives the gradient, and is what `update` reads. It may be float32 in a 16-bit
            call, and None if it needs neither.
        forward: Its values, best with blocks along axis -2.
        backward: The same, best with blocks along axis -1. With None, backward reads `forward`.

    Raises:
        TypeError, ValueError: An argument is bad. The message names it.
    """

    __module__ = "instride"

    weight: Any
    forward: Quantized
    backward: Quantized | None
    # None if the copies need no check.
    _origin: Origin | str | None = None

    def __init__(self, weight: Any, forward: Quantized, backward: Quantized | None = None) -> None:
        if not isinstance(forward, Quantized):
            raise TypeError(f"forward must be a Quantized, not {type(forward).__name__}")
        if backward is not None and not isinstance(backward, Quantized):
            raise TypeError(f"backward must be a Quantized or None, not {type(backward).__name__}")
        if isinstance(weight, Holder):
            raise TypeError(f"weight must be a tensor or None, not {type(weight).__name__}")
        for name, other in (("weight", weight), ("backward", backward)):
            if other is None:
                continue
            if adapter_for(other, name) is not adapter_for(forward, "forward"):
                raise TypeError(f"{name} and forward come from different frameworks")
            if tuple(other.shape) != forward.shape:
                raise ValueError(
                    f"{name} has shape {tuple(other.shape)}; it must have that of forward, "
                    f"{forward.shape}"
                )
        self.weight, self.forward, self.backward = weight, forward, backward
        self._watch(while_tracing=None)

    @staticmethod
    def _with(
        weight: Any, forward: Quantized, backward: Quantized | None, origin: Origin | str | None
    ) -> "QuantizedWeight":
        x = _blank_weight()
        x.weight, x.forward, x.backward, x._origin = weight, forward, backward, origin
        return x

    def _watch(self, while_tracing: str | None) -> None:
        """Takes the copies for those of the weight as it is now."""
        if self.weight is None:
            return
        adapter = adapter_for(self.weight, "weight")
        if adapter.is_tracing(self):
            self._origin = while_tracing
        else:
            self._origin = adapter.watch(self)

    def _is_current(self) -> bool:
        origin = self._origin
        if origin is None or self.weight is None:
            return True
        return isinstance(origin, Origin) and origin.is_current(self.weight)

    def _current(self) -> "QuantizedWeight":
        if self._is_current():
            return self
        if not adapter_for(self.weight, "weight").is_tracing(self):
            warn_of_old_copies()
        return self._made_again()

    def _made_again(self) -> "QuantizedWeight":
        """With new copies for one call. Another stream or a backward may still read the old."""
        strides = adapter_for(self.weight, "weight").strides

        def like(q: Quantized) -> Quantized:
            row, column = strides(q.data)[-2:]
            by_columns = abs(row) < abs(column)
            new = _aligned(self.weight, q.format, q._axis, q.scale_layout, by_columns, q.offsets)
            return new._typed(q.dtype)

        backward = None if self.backward is None else like(self.backward)
        return self._with(self.weight, like(self.forward), backward, None)

    def _held(self) -> Any:
        return self.forward.data

    def _typed(self, dtype: Any) -> "QuantizedWeight":
        backward = None if self.backward is None else self.backward._typed(dtype)
        return self._with(self.weight, self.forward._typed(dtype), backward, self._origin)

    def __getstate__(self) -> dict[str, Any]:
        """An `Origin` holds for these very tensors, so a copy that is current makes its own."""
        state = vars(self) | {"_origin": None if self._origin is None else UNRECORDED}
        if self._origin is not None and self._is_current():
            del state["_origin"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_origin" not in state:
            self._watch(while_tracing=None)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.forward.shape

    @property
    def dtype(self) -> Any:
        """That of `forward`."""
        return self.forward.dtype

    @property
    def mT(self) -> "QuantizedWeight":
        """A view with the last two axes swapped, in which the copies have changed places."""
        weight = None if self.weight is None else self.weight.swapaxes(-2, -1)
        if self.backward is None:
            return self._with(weight, self.forward.mT, None, self._origin)
        return self._with(weight, self.backward.mT, self.forward.mT, self._origin)

    @property
    def T(self) -> "QuantizedWeight":
        """`mT`, for a matrix."""
        _check_matrix(self)
        return self.mT

    def update(self) -> "QuantizedWeight":
        """Quantises `weight` again into the same buffers, as after an optimiser's step."""
        if self.weight is None:
            raise ValueError("weight is None; update needs one to quantise")
        for q in (self.forward, self.backward):
            if q is not None:
                quantize(self.weight, q.format, axis=q.axis, scale_layout=q.scale_layout, out=q)
        if not adapter_for(self.weight, "weight").is_tracing(self):
            if isinstance(self._origin, Origin):
                self._origin.renew(self)
            else:
                self._watch(while_tracing=None)
        return self

    def __repr__(self) -> str:
        weight = None if self.weight is None else f"<{self.weight.dtype}>"
        return f"QuantizedWeight(weight={weight}, forward={self.forward}, backward={self.backward})"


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
        axis: -1 or -2, along which a block runs, or (-2, -1) for the squares of "fp8_block".
        scale_layout: "plain" is x's shape with each blocked axis counting blocks. "packed" is the
            128 x 4 tiles of cuDNN and TransformerEngine, for one-byte scales.
        offsets: (G,) int32 or int64: the end of each group along the blocked axis. Blocks restart
            at each group. For a matrix in an 8-bit format, and not in squares.
        out: Its buffers receive the result. It must have this format, axis and scale layout. It
            keeps its own offsets unless `offsets` replaces them.

    Returns:
        `out`, or else a `Quantized` with compact buffers and x's dtype.
    """
    adapter = adapter_for(x, "x")
    tensors, options = _pack_quantize(x, format, axis, scale_layout, offsets, out, engine)
    buffers = adapter.run(_QUANTIZE, tensors, options)
    if out is None:
        format, word, length = options[:3]
        return _blank()._hold((*buffers, offsets), format, word, length, scale_layout, x.dtype)
    if adapter.IMMUTABLE:
        out.data, out.scales, out.tensor_scale = buffers
    if offsets is not None:
        out.offsets = offsets
    return out


def quantize_weight(w: Any, format: str, *, scale_layout: ScaleLayout = "plain") -> QuantizedWeight:
    """Makes the two copies of a weight that `precision=format` would make in every step.

    Args:
        w: (K, N) or (G, K, N). It is kept, not copied.
        format, scale_layout: As for `quantize`. In "fp8_block" the blocks are squares.

    Returns:
        A `QuantizedWeight` whose copies are laid out for the fastest kernels.
    """
    adapter, format = adapter_for(w, "w"), _to_format(format)
    if isinstance(w, Holder):
        raise TypeError(f"w must be a tensor, not {type(w).__name__}")
    if w.ndim not in (2, 3):
        raise ValueError(
            f"w has shape {tuple(w.shape)}; it must have rank 2, (K, N), or rank 3, (G, K, N)"
        )

    row, column = adapter.strides(w)[-2:]
    if format == "fp8_block":
        forward = _aligned(w, format, "both", scale_layout, True)
        backward = _aligned(w, format, "both", scale_layout, False)
    else:
        by_columns = abs(row) < abs(column)
        forward = _aligned(w, format, "column", scale_layout, by_columns)
        backward = _aligned(w, format, "row", scale_layout, by_columns)
    made = QuantizedWeight._with(w, forward, backward, None)
    made._watch(while_tracing=UNRECORDED)
    return made


def _aligned(
    x: Any, format: str, axis: str, layout: ScaleLayout, by_columns: bool, offsets: Any = None
) -> Quantized:
    """As `quantize`, with data whose rows, or else columns, start at aligned addresses."""
    if by_columns:
        return _aligned(x.swapaxes(-2, -1), format, _TRANSPOSED[axis], layout, False, offsets).mT
    adapter, (_, elements, size) = adapter_for(x, "w"), FORMATS[format]
    length, shape = _line_size(x, axis), list(x.shape)
    shape[-2 if axis == "column" else -1] = (length + elements - 1) // elements * size
    data = None
    if shape[-1] % _ROW_BYTES != 0 and not adapter.IMMUTABLE:
        stride = (shape[-1] // _ROW_BYTES + 1) * _ROW_BYTES
        data = adapter.empty_bytes(x, *shape[:-1], stride)[..., : shape[-1]]
    options = format, axis, length, layout, None
    buffers = adapter.run(_QUANTIZE, (data, None, None, x, offsets), options)
    return _blank()._hold((*buffers, offsets), format, axis, length, layout, x.dtype)


def _pack_quantize(
    x: Any, format: str, axis: Axis, layout: ScaleLayout, offsets: Any, out: Any, engine: Any
) -> tuple[Values, Values]:
    format, word = _to_format(format), _to_word(axis)
    if out is None:
        return (None, None, None, x, offsets), (format, word, _line_size(x, word), layout, engine)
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
    tensors = out.data, out.scales, out.tensor_scale, x, offsets
    return tensors, (format, word, out._length, layout, engine)


def _pack_dequantize(x: Quantized, dtype: Any, out: Any, engine: Any) -> tuple[Values, Values]:
    if dtype is None and out is None:
        dtype = x.dtype
    return (out, *x._buffers()), (x.format, x._axis, x._length, x.scale_layout, dtype, engine)


_QUANTIZE.pack, _DEQUANTIZE.pack = _pack_quantize, _pack_dequantize
_DEQUANTIZE.public_name = "instride.Quantized.dequantize"


def _blank() -> Quantized:
    """For buffers that need no check."""
    return object.__new__(Quantized)


def _blank_weight() -> QuantizedWeight:
    return object.__new__(QuantizedWeight)


def _check_matrix(x: Quantized | QuantizedWeight) -> None:
    if len(x.shape) != 2:
        raise ValueError(f"T is for a matrix, and this is a stack {x.shape}; use mT")


def _to_format(format: object) -> str:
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
