"""Lowers the primitive to the custom call that src/bindings/xla/handler.hpp describes."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.interpreters.mlir import ir

from ... import _core
from ..._errors import Unsupported, warn_of_layouts
from ..._operation import Flags
from ..._ops.quant import Quantized
from ..._ops.weight import QuantizedWeight
from .call import Call, Foresight
from .stand_ins import StandIn, compact_strides
from .views import find_view

_TARGET = "instride"

# The newest version of XLA's interface that this jaxlib is known to take.
_MINOR_VERSION = 3 if jax.__version_info__ >= (0, 10, 2) else 1

for _name, _handler in _core.xla_handlers(_MINOR_VERSION).items():
    jax.ffi.register_ffi_target(_TARGET, _handler, _name)


def lower(platform: str, context: Any, *values: Any, call: Call, kept: Flags) -> list[Any]:
    bases, foresight = _choose_views(platform, context.avals_in, values, call)
    engine, workspace_bytes, declined, *_ = foresight.choice
    warn_of_layouts(engine, declined)
    written = call.written(foresight.tensors)
    for (slot, x), (_, _, dtype) in zip(written, call.results, strict=True):
        if x.dtype != dtype:
            raise Unsupported(
                f"{call.operation.outputs[slot]} was traced as {dtype}, but on {platform} it is "
                f"{x.dtype}; give the quantised operands a 16-bit dtype"
            )

    # An output's old values are an operand only if they matter. Its result then aliases them.
    arguments, results = _arguments(call, foresight), [x for _, x in written]
    read = [x for x in jax.tree.leaves(arguments) if isinstance(x, StandIn) and x not in results]
    aliased = [at for at, (slot, x) in enumerate(written) if kept[slot] and x.place is not None]
    sources = [results[at] for at in aliased] + list(dict.fromkeys(read))
    operands = [bases[x.place] for x in sources]
    buffers = {x: at for at, x in enumerate(sources + results)}
    arguments = jax.tree.map(lambda x: _encode(x, buffers), arguments)

    orders = [_order_in_memory(x) for x in results]
    types = [
        _tensor_type([x.shape[axis] for axis in order], x.dtype)
        for x, order in zip(results, orders, strict=True)
    ] + [_tensor_type([max(workspace_bytes, 1)], np.dtype(np.uint8))]
    custom_call = jax.ffi.ffi_lowering(
        _TARGET,
        operand_layouts=[_row_major(x.type) for x in operands],
        result_layouts=[_row_major(x) for x in types],
        result_types=types,
        operand_output_aliases=dict(enumerate(aliased)),
    )
    # The operands and results are not the primitive's, and only their number is read from these.
    counted = context.avals_out[:1]
    context = context.replace(avals_in=counted * len(operands), avals_out=counted * len(types))
    attributes = {"options": _options(call), "arguments": arguments}
    if aliased:
        attributes["aliases"] = np.array(aliased, np.int64)
    stored = custom_call(context, *operands, operation=call.operation.name, **attributes)
    return [_in_logical_order(x, order) for x, order in zip(stored, orders, strict=False)]


def _choose_views(
    platform: str, types: Sequence[Any], values: Sequence[Any], call: Call
) -> tuple[Sequence[Any], Foresight]:
    """Reads each input in place, unless a copy by XLA lets a faster engine run."""
    places, seed = call.spread(range(len(values)))
    whole = [(value, StandIn.of(x)) for value, x in zip(values, types, strict=True)]
    found = [find_view(value, x.dtype) for value, x in zip(values, types, strict=True)]

    def attempt(copied: set[int]) -> tuple[Sequence[Any], Foresight]:
        bases, views = zip(
            *[whole[at] if at in copied else view for at, view in enumerate(found)], strict=True
        )
        return bases, call.foresee(views, platform)

    copied = {seed, *[at for _, at in call.written(places)]}
    every, attempts = set(range(len(values))), []
    while True:
        try:
            attempts.append(attempt(copied))
            named = {operand.partition(".")[0] for _, operand, _ in attempts[-1][1].choice[2]}
        except Unsupported as error:  # Perhaps for a layout, whose tensor may open the message.
            if copied >= every:
                raise
            named = {str(error).split()[0]}
        if named <= {""} or copied >= every:
            return min(attempts, key=lambda attempt: len(attempt[1].choice[2]))
        slots = zip(call.operation.tensors, places, strict=True)
        blamed = set(jax.tree.leaves([at for name, at in slots if name in named]))
        copied = every if blamed <= copied else copied | blamed


def _arguments(call: Call, foresight: Foresight) -> dict[str, Any]:
    """By the C API's names."""
    named = dict(zip(call.operation.tensors, foresight.tensors, strict=True), seed=foresight.seed)
    # Gradient rules pass these only as models of new outputs, which the handler is given.
    if "layout" in named:
        del named["layout"]
        if named.get("dbias") is not None:
            del named["bias"]
    arguments: dict[str, Any] = {}
    for name, x in named.items():
        if isinstance(x, (tuple, list)):
            arguments |= {f"{name}.rows": x[0], f"{name}.columns": x[1]}
        elif isinstance(x, QuantizedWeight):
            arguments[name] = x.forward if x.forward.data.was_read else x.backward
        else:
            arguments[name] = x
    return {
        name: _members(x) if isinstance(x, Quantized) else x
        for name, x in arguments.items()
        if x is not None
    }


def _members(q: Quantized) -> dict[str, Any]:
    members = {
        "format": q.format,
        "axis": q._axis,
        "scale_layout": q.scale_layout,
        "dtype": np.dtype(q.dtype).name,
        "length": np.int64(q._length),
        "group_size": np.int64(q.group_size),
        **dict(
            zip(("data", "scales", "tensor_scale", "offsets", "zeros"), q._buffers(), strict=True)
        ),
    }
    return {name: x for name, x in members.items() if x is not None}


def _options(call: Call) -> dict[str, Any]:
    options = dict(zip(call.operation.options, call.options, strict=True))
    options["window_left"], options["window_right"] = options.pop("window", (None, None))
    kinds = {int: np.int64, float: np.float64, str: str}
    return {name: kinds[type(x)](x) for name, x in options.items() if x is not None}


def _encode(x: Any, buffers: dict[StandIn, int]) -> Any:
    if not isinstance(x, StandIn):
        return x
    return np.array([buffers[x], *x.dlpack_type(), x.offset, *x.shape, *x.strides], np.int64)


def _order_in_memory(x: StandIn) -> list[int]:
    """The axes of a dense tensor, outermost first. A gradient has those of its tensor."""
    axes = list(range(len(x.shape)))
    compact = compact_strides(x.shape)
    if 0 in x.shape or all(x.shape[a] == 1 or x.strides[a] == compact[a] for a in axes):
        return axes
    return sorted(axes, key=lambda axis: (x.shape[axis] != 1, -x.strides[axis]))


def _in_logical_order(value: Any, order: list[int]) -> Any:
    """The transposition cancels against that of the caller's own gradient."""
    if order == sorted(order):
        return value
    return stablehlo.transpose(value, mlir.dense_int_array(np.argsort(order).tolist()))


def _tensor_type(shape: list[int], dtype: Any) -> Any:
    return ir.RankedTensorType.get(shape, mlir.dtype_to_ir_type(dtype))


def _row_major(tensor_type: Any) -> list[int]:
    return list(reversed(range(ir.RankedTensorType(tensor_type).rank)))
