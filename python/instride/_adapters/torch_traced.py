"""The adapter for PyTorch under `torch.compile` and `torch.export`.

It presents each operation as an operator whose body is the eager adapter. An operator costs tens of
microseconds a call, so eager calls never come here.

An operator takes the operation's tensors, its flattened options and which outputs to make. It
returns the outputs that are given or made. One with a derivative cannot write its arguments, so a
given output is only a model for a new one, which is then copied into it.
"""

import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._errors import Unsupported, refuse_quantized
from .._operation import Operation, Values
from . import torch as eager
from .torch_rules import RULES
from .torch_rules.rule import Flags, Rule, empty_like, needs_gradient


def _made(rule: Rule, options: Values, wanted: Flags) -> list[bool]:
    if wanted:
        return list(wanted)
    return [slot < rule.count_made(options) for slot in range(rule.count)]


def _spread(results: Sequence[Any], tensors: Values, made: Sequence[bool]) -> Values:
    """An operator's results by slot, with None for each output that is absent."""
    remaining = list(results)
    return tuple(
        remaining.pop(0) if is_made or tensors[slot] is not None else None
        for slot, is_made in enumerate(made)
    )


def _define(rule: Rule) -> Any:
    operation, count = rule.operation, rule.count
    size = len(operation.tensors)

    def split(arguments: Values) -> tuple[Values, Values, Flags]:
        return arguments[:size], rule.unflatten(arguments[size:-1]), tuple(arguments[-1])

    def compute(*arguments: Any) -> list[Tensor]:
        tensors, options, made = split(arguments)
        targets = [None if given is None else empty_like(given) for given in tensors[:count]]
        for slot, target in enumerate(targets):
            if target is not None and rule.keeps_values(slot, options):
                target.copy_(tensors[slot])
        outputs = eager.run_unrecorded(operation, (*targets, *tensors[count:]), options, made)
        return [output for output in outputs if output is not None]

    def foresee(*arguments: Any) -> list[Tensor]:
        tensors, options, made = split(arguments)
        return [
            rule.new_output(slot, tensors[count:], options) if given is None else empty_like(given)
            for slot, given in enumerate(tensors[:count])
            if given is not None or made[slot]
        ]

    def save(ctx: Any, inputs: Values, output: list[Tensor]) -> None:
        tensors, ctx.options, made = split(inputs)
        outputs = _spread(output, tensors, made)
        ctx.present = [x is not None for x in outputs]
        ctx.mark_non_differentiable(
            *[x for x in outputs[count - rule.residuals :] if x is not None]
        )
        needs = ctx.needs_input_grad[count:size]
        ctx.save_for_backward(*rule.save(tensors[count:], outputs, ctx.options, needs))
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, arrived: list[Tensor | None]) -> Values:
        needs, options = ctx.needs_input_grad, ctx.options
        incoming = _spread(arrived, (None,) * count, ctx.present)
        gradients = rule.input_gradients(
            _call, ctx.saved_tensors, options, needs[count:size], incoming
        )
        decay = rule.decay(options)
        old = [
            gradient * decay if is_needed and gradient is not None and decay != 0 else None
            for gradient, is_needed in zip(incoming, needs, strict=False)
        ]
        return *old, *gradients, *[None] * (len(needs) - size)

    tensors = ", ".join(f"Tensor? {name}" for name in operation.tensors)
    defined = torch.library.custom_op(
        f"instride::{operation.name}",
        compute,
        mutates_args=(),
        schema=f"({tensors}, {rule.schema}, bool[] made) -> Tensor[]",
        # With any other tag the compiler could change a layout, and with it the engine and the
        # strides of the gradients.
        tags=(torch.Tag.needs_exact_strides,),
    )
    defined.register_fake(foresee)
    defined.register_autograd(differentiate, setup_context=save)
    return defined


_OPERATORS = {name: _define(rule) for name, rule in RULES.items()}


def operator_arguments(
    operation: Operation, tensors: Values, options: Values, wanted: Flags = ()
) -> Values:
    rule = RULES[operation.name]
    return *tensors, *rule.flatten(options), _made(rule, options, wanted)


def _call(operation: Operation, tensors: Values, options: Values, wanted: Flags) -> Values:
    arguments = operator_arguments(operation, tensors, options, wanted)
    return _spread(_OPERATORS[operation.name](*arguments), tensors, arguments[-1])


def run(operation: Operation, tensors: Values, options: Values) -> Values:
    rule = RULES[operation.name]
    for name, tensor in zip(operation.tensors, tensors, strict=True):
        if tensor is not None and not isinstance(tensor, Tensor):
            refuse_quantized(name, type(tensor))
    tensors = eager.autocast(rule, tensors)
    wanted: Flags = ()
    if needs_gradient(*tensors):
        rule.check(tensors, options)
        wanted = rule.wanted
    outputs = _call(operation, tensors, rule.prepare(tensors, options), wanted)
    return tuple(
        output if target is None else target.copy_(output)
        for output, target in zip(outputs, tensors, strict=False)
    )


def explain(operation: Operation, tensors: Values, options: Values) -> NoReturn:
    raise Unsupported("explain needs real tensors; call it outside the compiled function")


def is_tracing() -> bool:
    return True


dtype_or_float32 = eager.dtype_or_float32


def ask(question: str, like: Any, *sizes: int) -> int:
    fixed = [operator.index(size) for size in sizes]
    answer: int = _answer(question, like.device, like.dtype, *fixed)
    return answer


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _answer(question: str, device: torch.device, dtype: torch.dtype, *sizes: int) -> int:
    return eager.ask(question, torch.empty(0, device=device, dtype=dtype), *sizes)
