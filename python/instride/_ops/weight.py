"""A weight with quantised copies that many calls share."""

from typing import Any

from .._adapter import Holder, adapter_for
from .._core import FORMATS
from .._errors import warn_of_old_copies
from .._origins import UNRECORDED, Origin
from .quant import Quantized, ScaleLayout, check_matrix, quantize, quantize_aligned, to_format


class QuantizedWeight(Holder):
    """A weight (K, N), or a stack (G, K, N), with quantised copies that many calls can share.

    `quantize_weight` makes one. It goes wherever a weight goes, and each GEMM reads the copy whose
    blocks run along its K. Once `weight` has changed, each call quantises it for itself, with a
    warning, until `update` is called.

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
        x = blank_weight()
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
            new = quantize_aligned(
                self.weight, q.format, q._axis, q.scale_layout, by_columns, q.offsets
            )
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
        check_matrix(self)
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


def quantize_weight(w: Any, format: str, *, scale_layout: ScaleLayout = "plain") -> QuantizedWeight:
    """Makes the two copies of a weight that `precision=format` would make in every step.

    Args:
        w: (K, N) or (G, K, N). It is kept, not copied.
        format, scale_layout: As for `quantize`. In "fp8_block" the blocks are square.

    Returns:
        A `QuantizedWeight` whose copies are laid out for the fastest kernels.
    """
    adapter, format = adapter_for(w, "w"), to_format(format)
    if isinstance(w, Holder):
        raise TypeError(f"w must be a tensor, not {type(w).__name__}")
    if w.ndim not in (2, 3):
        raise ValueError(
            f"w has shape {tuple(w.shape)}; it must have rank 2, (K, N), or rank 3, (G, K, N)"
        )

    row, column = adapter.strides(w)[-2:]
    if FORMATS[format]["allows_squares"]:
        forward = quantize_aligned(w, format, "both", scale_layout, True)
        backward = quantize_aligned(w, format, "both", scale_layout, False)
    else:
        by_columns = abs(row) < abs(column)
        forward = quantize_aligned(w, format, "column", scale_layout, by_columns)
        backward = quantize_aligned(w, format, "row", scale_layout, by_columns)
    made = QuantizedWeight._with(w, forward, backward, None)
    made._watch(while_tracing=UNRECORDED)
    return made


def blank_weight() -> QuantizedWeight:
    return object.__new__(QuantizedWeight)
