"""Takes quantised arguments apart into tensors, which a framework can follow, and back."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from .._operation import Values
from .._origins import UNRECORDED
from .quant import Quantized, blank
from .weight import QuantizedWeight

# For each `Quantized`: its slot, its role there, and its format, axis, scale layout and dtype. Its
# length and group size are kept apart, since a tracer makes symbols of those.
Forms: TypeAlias = tuple[tuple[Any, ...], ...]

# Of each `Quantized`, with None for those that it lacks.
BUFFERS = 5

_COPIES = ("rows", "columns")


def plain_of(value: Any) -> Any:
    """The tensor that gets this argument's gradient, if there is one."""
    return value.weight if isinstance(value, QuantizedWeight) else value


def with_current_weights(values: Values) -> Values:
    """Replaces each `QuantizedWeight` whose copies may be older than its weight."""
    return tuple([x._current() if isinstance(x, QuantizedWeight) else x for x in values])


def for_backward(weight: Any) -> Any:
    """Without the copy that only forward reads."""
    if isinstance(weight, QuantizedWeight) and weight.backward is not None:
        return weight._with(weight.weight, weight.backward, None, weight._origin)
    return weight


def take_apart(values: Values) -> tuple[Values, list[Any], list[int], Forms]:
    """Returns `values` with only what can have a gradient, then the buffers, lengths and forms.

    An argument that is bad stays where it is.
    """
    plain, found = list(values), []
    for slot, value in enumerate(values):
        if value is None:
            continue
        if isinstance(value, QuantizedWeight):
            plain[slot] = value.weight
            role = "unchecked" if value._origin == UNRECORDED else "forward"
            found.append((slot, role, value.forward))
            if value.backward is not None:
                found.append((slot, "backward", value.backward))
        elif isinstance(value, Quantized):
            plain[slot] = None
            found.append((slot, "whole", value))
        elif isinstance(value, (tuple, list)) and _are_copies(value):
            plain[slot] = None
            found += [(slot, _COPIES[at], q) for at, q in enumerate(value) if q is not None]
    buffers: list[Any] = []
    lengths: list[int] = []
    forms = []
    for slot, role, q in found:
        buffers += q._buffers()
        lengths += [q._length, q.group_size]
        forms.append((slot, role, q.format, q._axis, q.scale_layout, q.dtype))
    return tuple(plain), buffers, lengths, tuple(forms)


def put_together(
    plain: Sequence[Any], buffers: Values, lengths: Sequence[int], forms: Forms
) -> Values:
    values = list(plain)
    for at, (slot, role, format, axis, layout, dtype) in enumerate(forms):
        own = buffers[at * BUFFERS : (at + 1) * BUFFERS]
        q = blank()._hold(own, format, axis, lengths[2 * at], layout, dtype, lengths[2 * at + 1])
        if role in ("forward", "unchecked"):
            origin = UNRECORDED if role == "unchecked" else None
            values[slot] = QuantizedWeight._with(values[slot], q, None, origin)
        elif role == "backward":
            values[slot].backward = q
        elif role == "whole":
            values[slot] = q
        else:
            rows, _ = values[slot] or (None, None)
            values[slot] = (q, None) if role == "rows" else (rows, q)
    return tuple(values)


def _are_copies(pair: Sequence[Any]) -> bool:
    return len(pair) == len(_COPIES) and all(q is None or isinstance(q, Quantized) for q in pair)
