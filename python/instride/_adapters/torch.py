"""The adapter for PyTorch in eager mode."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _get_deterministic_algorithms,
    _is_any_autocast_enabled,
)
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version
from torch.nn import Parameter
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from .. import _core
from .._errors import Unsupported
from .._operation import OPERATIONS, Operation, Values
from .._quant import Quantized, QuantizedWeight
from . import Holder
from .parts import plain_of, put_together, take_apart
from .rules import Flags, Rule, replaced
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


def run(operation: Operation, tensors: Values, options: Values, wanted: Flags = ()) -> Values:
    """Only gradient rules pass `wanted`, and their calls are not autocast."""
    if _get_deterministic_algorithms():
        options = _follow_determinism(operation, options)
    if _is_any_autocast_enabled() and not wanted and not operation.is_backward:
        tensors = autocast(RULES[operation.name], tensors)
    # Every call pays for these tests, so they only find out whether there is more to do.
    recorded, tracks, plain = forward_ad._current_level >= 0, is_grad_enabled(), tensors
    for tensor in tensors:
        if tensor is None:
            continue
        kind = type(tensor)
        if kind is QuantizedWeight or kind is Quantized:
            if plain is tensors:
                if torch.compiler.is_exporting():
                    return _run_unusual(operation, tensors, options, wanted)
                plain = tuple(map(plain_of, tensors))
            if kind is Quantized or tensor.weight is None:
                continue
            tensor = tensor.weight
            kind = type(tensor)
        if (kind is not Tensor and kind is not Parameter) or tensor.is_neg():
            return _run_unusual(operation, tensors, options, wanted)
        if tracks and not recorded:
            recorded = tensor.requires_grad
    if recorded:
        return _run_recorded(RULES[operation.name], tensors, plain, options, wanted)
    return operation.run(FRAMEWORK, tensors, options, wanted)


def run_unrecorded(operation: Operation, tensors: Values, options: Values, wanted: Flags) -> Values:
    """For tensors that `run` would accept, with no autocast and no derivative."""
    if operation in _DETERMINISTIC:
        options = _follow_determinism(operation, options)
    return operation.run(FRAMEWORK, tensors, options, wanted)


def explain(operation: Operation, tensors: Values, options: Values) -> Values:
    rule = RULES[operation.name]
    _check_values(operation, tuple(map(plain_of, tensors)))
    tensors = autocast(rule, tensors)
    wanted: Flags = ()
    if needs_gradient(*map(plain_of, tensors)):
        rule.check(tensors, options)
        wanted = rule.wanted
    options = _follow_determinism(operation, options)
    return operation.core.explain(FRAMEWORK, tensors, options, wanted)


def is_tracing() -> bool:
    return torch.compiler.is_exporting()


def dtype_or_float32(dtype: Any) -> Any:
    return torch.float32 if dtype is None else dtype


def strides(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.stride())


def empty_bytes(like: Any, *shape: int) -> Any:
    return like.new_empty(shape, dtype=torch.uint8)


def as_bytes(tensor: Any) -> Any:
    return tensor if tensor.dtype == torch.uint8 else tensor.view(torch.uint8)


def ask(question: str, like: Any, *sizes: int) -> int:
    answer: int = getattr(_core, question)(FRAMEWORK, like, *sizes)
    return answer


def autocast(rule: Rule, tensors: Values) -> Values:
    first = tensors[rule.count]
    device = (first._held() if isinstance(first, Holder) else first).device.type
    if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return tensors
    return rule.autocast(tensors, torch.get_autocast_dtype(device))


def save_parts(ctx: Any, values: Values) -> None:
    """`save_for_backward`, for values that may be quantised."""
    plain, buffers, lengths, forms = take_apart(values)
    ctx.parts = len(plain), lengths, forms
    ctx.save_for_backward(*plain, *buffers)


def saved_parts(ctx: Any) -> Values:
    saved, (count, lengths, forms) = ctx.saved_tensors, ctx.parts
    return put_together(saved[:count], saved[count:], lengths, forms)


def _follow_determinism(operation: Operation, options: Values) -> Values:
    if operation in _DETERMINISTIC and _get_deterministic_algorithms():
        return replaced(options, _DETERMINISTIC[operation], True)
    return options


def _check_values(operation: Operation, tensors: Values) -> None:
    """Refuses tensors for reasons that DLPack does not show."""
    for name, tensor in zip(operation.tensors, tensors, strict=True):
        if tensor is None or not isinstance(tensor, Tensor):
            continue  # Absent, or left for the extension to refuse.
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(
                f"{name} is a {type(tensor).__name__}, a subclass that defines its own operators; "
                "pass the plain tensor that holds its values"
            )
        if tensor.is_neg():
            raise ValueError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")


def _run_unusual(operation: Operation, tensors: Values, options: Values, wanted: Flags) -> Values:
    if torch.compiler.is_exporting():
        from . import torch_traced

        return torch_traced.run(operation, tensors, options)
    plain = tuple(map(plain_of, tensors))
    _check_values(operation, plain)
    if forward_ad._current_level >= 0 or needs_gradient(*plain):
        return _run_recorded(RULES[operation.name], tensors, plain, options, wanted)
    return operation.run(FRAMEWORK, tensors, options, wanted)


def _run_recorded(
    rule: Rule, tensors: Values, plain: Values, options: Values, wanted: Flags
) -> Values:
    """Runs the call and then records it, so that a refused one leaves no trace in the graph.

    `plain` has the `plain_of` each argument. It is `tensors` itself only if none is quantised.
    """
    count, is_given = rule.count, False
    for target in tensors[:count]:
        if target is not None:
            is_given = True
    if is_given:
        rule.check(tensors, options)
    options = rule.prepare(tensors, options)
    outputs = rule.operation.run(FRAMEWORK, tensors, options, wanted or rule.wanted)
    inputs, held = plain[count:], None if plain is tensors else tensors[count:]
    if rule.constants:
        inputs = rule.detach_constants(inputs)
    slots = [slot for slot in range(count - rule.residuals) if outputs[slot] is not None]
    if not slots:
        return outputs
    record = _Instride.apply if _are_functorch_transforms_active() else _record
    if len(slots) == 1 or not is_given:
        record(tensors[slots[0]], (rule, slots, outputs, options, held), *inputs)
        return outputs
    # A node that writes a view may have only one output. Nodes that saved one another's outputs
    # would never be freed, so each sees the others' detached.
    for slot in slots:
        others = tuple(x.detach() if isinstance(x, Tensor) else x for x in outputs)
        call = rule, [slot], replaced(others, slot, outputs[slot]), options, held
        record(tensors[slot], call, *inputs)
    return outputs


class _Instride(torch.autograd.Function):
    """Records a call that has already run as the source of the outputs in `slots`.

    `target` is the first of them if the caller gave it, else None.
    """

    @staticmethod
    def forward(ctx: Any, target: Tensor | None, call: Values, *inputs: Any) -> Values:
        rule, slots, outputs, options, held = call
        ctx.call = rule, slots, options, held is None
        if target is not None:
            ctx.mark_dirty(target)
        saved = rule.save(held or inputs, outputs, options, ctx.needs_input_grad[2:])
        if held is None:
            ctx.save_for_backward(*saved)
        else:
            save_parts(ctx, saved)
        ctx.set_materialize_grads(False)
        return tuple([outputs[slot] for slot in slots])

    @staticmethod
    def backward(ctx: Any, *arrived: Tensor | None) -> Values:
        rule, slots, options, is_plain = ctx.call
        needs, incoming = ctx.needs_input_grad, list(rule.no_outputs)
        # Forward has checked what it saved, so only the gradients can need `run`.
        runner = run if is_grad_enabled() or forward_ad._current_level >= 0 else run_unrecorded
        for slot, gradient in zip(slots, arrived, strict=True):
            if gradient is not None:
                incoming[slot] = gradient
                if type(gradient) is not Tensor or gradient.is_neg():
                    runner = run
        saved = ctx.saved_tensors if is_plain else saved_parts(ctx)
        gradients = rule.input_gradients(runner, saved, options, needs[2:], tuple(incoming))
        if not needs[0] or arrived[0] is None:
            return None, None, *gradients
        # None for values that were overwritten would drop the gradient of a view's base.
        decay = rule.decay(options)
        old = arrived[0] * decay if decay != 0 else rule.or_zeros(None, arrived[0])
        return old, None, *gradients

    @staticmethod
    def jvp(_ctx: Any, *_tangents: Any) -> NoReturn:
        raise Unsupported("instride has no forward-mode derivative; pass the primal tensors")


# `apply` without its Python wrapper, which serves only functorch's transforms.
_record: Callable[..., Values] = super(torch.autograd.Function, _Instride).apply
