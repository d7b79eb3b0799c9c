"""The adapter for PyTorch in eager mode."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version
from torch.nn import Parameter
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from .. import _core
from .._errors import Unsupported
from .._operation import Operation, Values
from .torch_rules import RULES
from .torch_rules.rule import Flags, Rule, draw_seed, needs_gradient, replaced, zeros_for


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
        draw_seed=draw_seed,
        name_dtype=_name_dtype,
        # Unlike `__dlpack__`, this neither orders streams nor minds the current device.
        export_tensor=lambda tensor: (to_dlpack(tensor), False),
        note_write=increment_version,
        current_stream=lambda index: torch.cuda.current_stream(index).cuda_stream,
        exchange=exchange,
    )


FRAMEWORK = make_framework(getattr(Tensor, "__dlpack_c_exchange_api__", None))


def run(operation: Operation, tensors: Values, options: Values, wanted: Flags = ()) -> Values:
    """Only gradient rules pass `wanted`, and their calls are not autocast."""
    if operation.is_backward:
        options = _follow_determinism(operation, options)
    elif _is_any_autocast_enabled() and not wanted:
        tensors = autocast(RULES[operation.name], tensors)
    # Every call pays for these tests, so they only find out whether there is more to do.
    recorded = forward_ad._current_level >= 0
    for tensor in tensors:
        if tensor is not None:
            kind = type(tensor)
            if (kind is not Tensor and kind is not Parameter) or tensor.is_neg():
                return _run_unusual(operation, tensors, options, wanted)
            if tensor.requires_grad and is_grad_enabled():
                recorded = True
    if recorded:
        return _run_recorded(RULES[operation.name], tensors, options, wanted)
    return operation.run(FRAMEWORK, tensors, options, wanted)


def run_unrecorded(operation: Operation, tensors: Values, options: Values, wanted: Flags) -> Values:
    """For plain tensors, with no autocast and no derivative."""
    return operation.run(FRAMEWORK, tensors, _follow_determinism(operation, options), wanted)


def explain(operation: Operation, tensors: Values, options: Values) -> Values:
    rule = RULES[operation.name]
    _check_values(operation, tensors)
    tensors = autocast(rule, tensors)
    wanted: Flags = ()
    if needs_gradient(*tensors):
        rule.check(tensors, options)
        wanted = rule.wanted
    options = _follow_determinism(operation, options)
    return operation.core.explain(FRAMEWORK, tensors, options, wanted)


def is_tracing() -> bool:
    return torch.compiler.is_exporting()


def dtype_or_float32(dtype: Any) -> Any:
    return torch.float32 if dtype is None else dtype


def ask(question: str, like: Any, *sizes: int) -> int:
    answer: int = getattr(_core, question)(FRAMEWORK, like, *sizes)
    return answer


def autocast(rule: Rule, tensors: Values) -> Values:
    """Casts as PyTorch's own products do. As there, `out` turns it off."""
    device = tensors[rule.count].device.type
    if (
        tensors[0] is not None
        or device not in ("cpu", "cuda")
        or not torch.is_autocast_enabled(device)
    ):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(
        x.to(dtype) if isinstance(x, Tensor) and x.dtype in sources else x
        for x, sources in zip(tensors, rule.casts, strict=True)
    )


def _follow_determinism(operation: Operation, options: Values) -> Values:
    if (
        operation.is_backward
        and "deterministic" in operation.options
        and torch.are_deterministic_algorithms_enabled()
    ):
        return replaced(options, operation.options.index("deterministic"), True)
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
    _check_values(operation, tensors)
    if forward_ad._current_level >= 0 or needs_gradient(*tensors):
        return _run_recorded(RULES[operation.name], tensors, options, wanted)
    return operation.run(FRAMEWORK, tensors, options, wanted)


def _run_recorded(rule: Rule, tensors: Values, options: Values, wanted: Flags) -> Values:
    """Runs the call and then records it, so that a refused one leaves no trace in the graph."""
    count = rule.count
    rule.check(tensors, options)
    options = rule.prepare(tensors, options)
    outputs = rule.operation.run(FRAMEWORK, tensors, options, wanted or rule.wanted)
    inputs = tensors[count:]
    slots = [slot for slot in range(count - rule.residuals) if outputs[slot] is not None]
    if not slots:
        return outputs
    if len(slots) == 1 or all(tensors[slot] is None for slot in slots):
        _record(tensors[slots[0]], (rule, slots, outputs, options), *inputs)
        return outputs
    # A node that writes a view may have only one output. Nodes that saved one another's outputs
    # would never be freed, so each sees the others' detached.
    for slot in slots:
        others = tuple(x if x is None else x.detach() for x in outputs)
        _record(
            tensors[slot], (rule, [slot], replaced(others, slot, outputs[slot]), options), *inputs
        )
    return outputs


class _Instride(torch.autograd.Function):
    """Records a call that has already run as the source of the outputs in `slots`.

    `target` is the first of them if the caller gave it, else None.
    """

    @staticmethod
    def forward(ctx: Any, target: Tensor | None, call: Values, *inputs: Any) -> Values:
        rule, slots, outputs, options = call
        ctx.call = rule, slots, options
        if target is not None:
            ctx.mark_dirty(target)
        ctx.save_for_backward(*rule.save(inputs, outputs, options, ctx.needs_input_grad[2:]))
        ctx.set_materialize_grads(False)
        return tuple([outputs[slot] for slot in slots])

    @staticmethod
    def backward(ctx: Any, *arrived: Tensor | None) -> Values:
        rule, slots, options = ctx.call
        needs = ctx.needs_input_grad
        incoming = arrived
        if len(slots) < rule.count:
            incoming = tuple(map(dict(zip(slots, arrived, strict=True)).get, range(rule.count)))
        gradients = rule.input_gradients(run, ctx.saved_tensors, options, needs[2:], incoming)
        if not needs[0] or arrived[0] is None:
            return None, None, *gradients
        # None for values that were overwritten would drop the gradient of a view's base.
        decay = rule.decay(options)
        return arrived[0] * decay if decay != 0 else zeros_for(arrived[0]), None, *gradients

    @staticmethod
    def jvp(_ctx: Any, *_tangents: Any) -> NoReturn:
        raise Unsupported("instride has no forward-mode derivative; pass the primal tensors")


_record: Callable[..., Values] = _Instride.apply
