"""The adapter for PyTorch in eager mode."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.nn import Parameter
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from .. import _core
from .._operation import OPERATIONS, Operation, Values
from . import Holder
from .parts import plain_of, take_apart, with_current_weights
from .rules import Flags, Rule, replaced
from .torch_autograd import Path, apply, record
from .torch_operators.arguments import check_tensors
from .torch_origins import TorchOrigin
from .torch_private import (
    increment_version,
    is_any_autocast_enabled,
    is_deterministic,
    is_only_profiled,
    is_stand_in,
    is_traced,
    is_transformed,
    is_watched,
)
from .torch_tensors import RULES, TENSORS, needs_gradient

IMMUTABLE = False


def _name_dtype(dtype: Any) -> str | None:
    return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else None


@functools.cache
def _empty_typed(name: str) -> Callable[..., Tensor]:
    dtype = getattr(torch, name)
    return lambda like, *shape: like.new_empty(shape, dtype=dtype)


def make_framework(exchange: object) -> _core.Framework:
    return _core.Framework(
        Tensor,
        empty=Tensor.new_empty,
        empty_float32=functools.partial(Tensor.new_empty, dtype=torch.float32),
        empty_typed=_empty_typed,
        empty_like=torch.empty_like,
        draw_seed=TENSORS.draw_seed,
        name_dtype=_name_dtype,
        # Unlike `__dlpack__`, this neither orders streams nor minds the current device.
        export_tensor=lambda tensor: (to_dlpack(tensor), False),
        note_write=increment_version,
        storage_offset=Tensor.storage_offset,
        current_stream=lambda index: torch.cuda.current_stream(index).cuda_stream,
        exchange=exchange,
    )


FRAMEWORK = make_framework(getattr(Tensor, "__dlpack_c_exchange_api__", None))

# The slot of the option that follows `torch.use_deterministic_algorithms`.
_DETERMINISTIC = {
    operation: operation.options.index("deterministic")
    for operation in OPERATIONS.values()
    if "deterministic" in operation.options
    and (operation.is_backward or operation.name == "attention")
}


def run(
    operation: Operation,
    tensors: Values,
    options: Values,
    wanted: Flags = (),
    is_labelled: bool = False,
) -> Values:
    """Only gradient rules pass `wanted`, and their calls are not autocast."""
    # Every call pays for these tests, so they only find out whether there is more to do.
    if is_watched() and not is_labelled:
        return _run_watched(operation, tensors, options, wanted)
    tracks, is_recorded, holds = is_grad_enabled(), False, False
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) is not Tensor and type(tensor) is not Parameter:
            if not isinstance(tensor, Tensor):
                holds, tensor = True, plain_of(tensor)
                if not isinstance(tensor, Tensor):
                    continue
            if type(tensor) not in (Tensor, Parameter) and is_stand_in(tensor):
                return _run_as_operator(operation, tensors, options, wanted)
        if tensor.is_neg():
            _check_values(operation, tensors)
        if tracks and tensor.requires_grad:
            tracks, is_recorded = False, True
    if is_deterministic():
        options = _follow_determinism(operation, options)
    try:
        read = with_current_weights(tensors) if holds else tensors
        if is_any_autocast_enabled() and not wanted and not operation.is_backward:
            read = autocast(RULES[operation.name], read)
        if not is_recorded:
            return operation.run(FRAMEWORK, read, options, wanted)
        if not is_transformed():
            return _run_recorded(RULES[operation.name], read, holds, options, wanted)
    except (TypeError, ValueError):
        # A meta tensor, a transform's wrapper and a wrapper inside a `Quantized` have no memory.
        # The extension refuses them before it writes anything, so the tests above leave them out.
        if not is_transformed() and not _has_stand_in(tensors, options):
            raise
    return _run_as_operator(operation, tensors, options, wanted)


def run_unrecorded(operation: Operation, tensors: Values, options: Values, wanted: Flags) -> Values:
    """For tensors that the extension can read, with no autocast and no derivative."""
    if operation in _DETERMINISTIC:
        options = _follow_determinism(operation, options)
    return operation.run(FRAMEWORK, tensors, options, wanted)


_EAGER = Path(apply, run, run_unrecorded)


def explain(operation: Operation, tensors: Values, options: Values) -> Values:
    rule = RULES[operation.name]
    needs = needs_gradient(*map(plain_of, tensors))
    if needs:
        rule.check(tensors, options)
    tensors = tuple(map(_unwrapped, tensors))
    _check_values(operation, tensors)
    options = _follow_determinism(operation, options)
    wanted = rule.wanted if needs else ()
    return operation.core.explain(FRAMEWORK, autocast(rule, tensors), options, wanted)


def is_tracing(*tensors: Any) -> bool:
    return _has_stand_in(tensors, ()) or is_transformed() or bool(is_watched() and is_traced())


watch = TorchOrigin


def dtype_or_float32(dtype: Any) -> Any:
    return torch.float32 if dtype is None else dtype


def strides(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.stride())


def empty_bytes(like: Any, *shape: int) -> Any:
    return like.new_empty(shape, dtype=torch.uint8)


def as_bytes(tensor: Any) -> Any:
    return tensor if tensor.dtype == torch.uint8 else tensor.view(torch.uint8)


def ask(question: str, like: Any, *sizes: int) -> int:
    if not is_tracing(like):
        return ask_directly(question, like, *sizes)
    from . import torch_traced

    return torch_traced.ask(question, like, *sizes)


def ask_directly(question: str, like: Any, *sizes: int) -> int:
    answer: int = getattr(_core, question)(FRAMEWORK, like, *sizes)
    return answer


def autocast(rule: Rule, tensors: Values) -> Values:
    first = tensors[rule.count]
    first = first._held() if isinstance(first, Holder) else first
    device = "cuda" if first.is_cuda else "cpu" if first.is_cpu else None
    if device is None or not torch.is_autocast_enabled(device):
        return tensors
    return rule.autocast(tensors, torch.get_autocast_dtype(device))


def _follow_determinism(operation: Operation, options: Values) -> Values:
    if operation in _DETERMINISTIC and is_deterministic():
        return replaced(options, _DETERMINISTIC[operation], True)
    return options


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


def _has_stand_in(tensors: Values, options: Values) -> bool:
    plain, buffers, _, _ = take_apart(tensors)
    return any(isinstance(x, Tensor) and is_stand_in(x) for x in (*plain, *buffers, *options))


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
    outputs = rule.operation.run(FRAMEWORK, tensors, options, wanted or rule.wanted)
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
    from . import torch_traced

    return torch_traced.run(operation, tensors, options, wanted)
