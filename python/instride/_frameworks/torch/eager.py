"""The adapter for PyTorch in eager mode."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from ..._core import Screen
from ..._operation import Flags, Operation, Values
from ..._ops.parts import plain_of, with_current_weights
from ..._ops.quant import Quantized
from ..._ops.rule import Rule
from . import direct
from .arguments import check_tensors
from .autograd import Path, apply, record
from .direct import (
    DETERMINISTIC,
    autocast,
    follow_determinism,
    has_stand_in,
    is_tracing,
    run_unrecorded,
)
from .origins import TorchOrigin
from .private import (
    WATCH_FLAGS,
    WATCH_PROBES,
    is_any_autocast_enabled,
    is_deterministic,
    is_only_profiled,
    is_stand_in,
    is_transformed,
    is_watched,
)
from .tensors import RULES, needs_gradient

IMMUTABLE = False

_AUTOCAST = {rule.operation for rule in RULES.values() if rule.operands}

_scan = Screen(
    WATCH_PROBES,
    WATCH_FLAGS,
    tensor_type=Tensor,
    parameter_type=Parameter,
    holder_type=Quantized,
    is_unusual=Tensor.is_neg,
    is_tracking=is_grad_enabled,
    tracked_attribute="requires_grad",
    size_of=Tensor.numel,
).scan
_TRACKED, _HELD, _UNUSUAL = Screen.TRACKED, Screen.HELD, Screen.UNUSUAL


def run(
    operation: Operation,
    tensors: Values,
    options: Values,
    wanted: Flags = (),
    is_labelled: bool = False,
) -> Values:
    """Only gradient rules pass `wanted`, and their calls are not autocast."""
    # Every call pays for these tests, so they only find out whether there is more to do.
    found = _scan(tensors)
    if is_unusual := found == _UNUSUAL:
        if is_watched() and not is_labelled:
            return _run_watched(operation, tensors, options, wanted)
        if (found := _scan_closely(operation, tensors)) == _UNUSUAL:
            return _run_as_operator(operation, tensors, options, wanted)
    if operation in DETERMINISTIC and is_deterministic():
        options = follow_determinism(operation, options)
    try:
        read = with_current_weights(tensors) if is_unusual else tensors
        if operation in _AUTOCAST and is_any_autocast_enabled() and not wanted:
            read = autocast(RULES[operation.name], read)
        if not found & _TRACKED:
            return operation.run(direct.FRAMEWORK, read, options, wanted)
        if not is_transformed():
            return _run_recorded(RULES[operation.name], read, found & _HELD != 0, options, wanted)
    except (TypeError, ValueError):
        # A meta tensor, a transform's wrapper and a wrapper inside a `Quantized` have no memory.
        # The extension refuses them before it writes anything, so the tests above leave them out.
        if not is_transformed() and not has_stand_in(tensors, options):
            raise
    return _run_as_operator(operation, tensors, options, wanted)


def _scan_closely(operation: Operation, tensors: Values) -> int:
    """As `_scan`, for any arguments. The call is then unusual only if it needs an operator."""
    tracks, found = is_grad_enabled(), 0
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) is not Tensor and type(tensor) is not Parameter:
            if not isinstance(tensor, Tensor):
                found, tensor = found | _HELD, plain_of(tensor)
                if not isinstance(tensor, Tensor):
                    continue
            if type(tensor) not in (Tensor, Parameter) and is_stand_in(tensor):
                return _UNUSUAL
        if tensor.is_neg():
            _check_values(operation, tensors)
        if tracks and tensor.requires_grad:
            tracks, found = False, found | _TRACKED
    return found


_EAGER = Path(apply, run, run_unrecorded)


def explain(operation: Operation, tensors: Values, options: Values) -> Values:
    rule = RULES[operation.name]
    needs = needs_gradient(*map(plain_of, tensors))
    if needs:
        rule.check(tensors, options)
    tensors = tuple(map(_unwrapped, tensors))
    _check_values(operation, tensors)
    options = follow_determinism(operation, options)
    wanted = rule.wanted if needs else ()
    return operation.core.explain(direct.FRAMEWORK, autocast(rule, tensors), options, wanted)


watch = TorchOrigin
dtype_or_float32, strides = direct.dtype_or_float32, direct.strides
empty_bytes, as_bytes = direct.empty_bytes, direct.as_bytes


def ask(question: str, like: Any, *sizes: int) -> int:
    if not is_tracing(like):
        return direct.ask(question, like, *sizes)
    from . import traced

    return traced.ask(question, like, *sizes)


def _check_values(operation: Operation, tensors: Values) -> None:
    """Refuses tensors for reasons that DLPack does not show."""
    # The others are absent, or left for the extension to refuse.
    plain = zip(operation.tensors, map(plain_of, tensors), strict=True)
    named = [(name, tensor) for name, tensor in plain if isinstance(tensor, Tensor)]
    check_tensors(named)
    for name, tensor in named:
        if is_stand_in(tensor):
            raise TypeError(
                f"{name} is a {type(tensor).__name__} on device {tensor.device} that holds no "
                "values; explain needs real tensors"
            )
        if tensor.is_neg():
            raise ValueError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")


def _unwrapped(value: Any) -> Any:
    """The tensor inside a wrapper that only defers it, such as a collective's result."""
    if isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
        inner = getattr(value, value.__tensor_flatten__()[0][0])
        if (inner.shape, inner.stride(), inner.dtype) == (value.shape, value.stride(), value.dtype):
            return inner
    return value


def _run_recorded(
    rule: Rule, tensors: Values, holds: bool, options: Values, wanted: Flags
) -> Values:
    """Runs the call and then records it, so that a refused one leaves no trace in the graph.

    `holds` says whether any argument is quantised.
    """
    for target in tensors[: rule.count]:
        if target is not None:
            rule.check(tensors, options)
            break
    options = rule.prepare(tensors, options)
    outputs = rule.operation.run(direct.FRAMEWORK, tensors, options, wanted or rule.wanted)
    plain = tuple(map(plain_of, tensors)) if holds else tensors
    record(_EAGER, rule, tensors, plain, options, outputs)
    return outputs


def _run_watched(operation: Operation, tensors: Values, options: Values, wanted: Flags) -> Values:
    writes = any(target is not None for target in tensors[: len(operation.outputs)])
    if writes and is_only_profiled():
        # The operator would fill the outputs by a copy, which a profile must not add.
        with torch.profiler.record_function(f"instride::{operation.name}"):
            return run(operation, tensors, options, wanted, is_labelled=True)
    return _run_as_operator(operation, tensors, options, wanted)


def _run_as_operator(
    operation: Operation, tensors: Values, options: Values, wanted: Flags
) -> Values:
    from . import traced

    return traced.run(operation, tensors, options, wanted)
