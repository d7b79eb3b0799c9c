"""Takes quantised arguments apart into tensors, which a framework can follow, and back."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from .._operation import Values
from .._quant import Quantized, QuantizedWeight, _blank, _blank_weight

# For each `Quantized`: its slot, its role there, its format, axis, scale layout and dtype, and
# which of its buffers it has. Its length is kept apart, since a tracer makes a symbol of that.
Forms: TypeAlias = tuple[tuple[Any, ...], ...]

_COPIES = ("rows", "columns")


def plain_of(value: Any) -> Any:
    """The tensor that gets this argument's gradient, if there is one."""
    return value.weight if isinstance(value, QuantizedWeight) else value


def take_apart(values: Values) -> tuple[Values, list[Any], list[int], Forms]:
    """Returns `values` with only what can have a gradient, then the buffers, lengths and forms.

    An argument that is bad stays where it is.
    """
    plain, found = list(values), []
    for slot, value in enumerate(values):
        if isinstance(value, Quantized):
            plain[slot] = None
            found.append((slot, "whole", value))
        elif isinstance(value, QuantizedWeight):
            plain[slot] = value.weight
            found.append((slot, "forward", value.forward))
            if value.backward is not None:
                found.append((slot, "backward", value.backward))
        elif _is_pair(value):
            plain[slot] = None
            found += [(slot, _COPIES[at], q) for at, q in enumerate(value) if q is not None]
    buffers = [buffer for _, _, q in found for buffer in q._buffers() if buffer is not None]
    forms = []
    for slot, role, q in found:
        has = q.scales is not None, q.tensor_scale is not None, q.offsets is not None
        forms.append((slot, role, q.format, q._axis, q.scale_layout, q.dtype, *has))
    return tuple(plain), buffers, [q._length for _, _, q in found], tuple(forms)


def put_together(
    plain: Sequence[Any], buffers: Sequence[Any], lengths: Sequence[int], forms: Forms
) -> Values:
    values, rest = list(plain), iter(buffers)
    for (slot, role, format, axis, layout, dtype, *has), length in zip(forms, lengths, strict=True):
        own = next(rest), *[next(rest) if is_there else None for is_there in has]
        q = _blank()._hold(own, format, axis, length, layout, dtype)
        if role == "whole":
            values[slot] = q
        elif role == "forward":
            values[slot] = _blank_weight()._hold(values[slot], q, None)
        elif role == "backward":
            values[slot].backward = q
        else:
            rows, _ = values[slot] or (None, None)
            values[slot] = (q, None) if role == "rows" else (rows, q)
    return tuple(values)


def _is_pair(value: object) -> bool:
    return (
        isinstance(value, (tuple, list))
        and len(value) == len(_COPIES)
        and all(q is None or isinstance(q, Quantized) for q in value)
    )
