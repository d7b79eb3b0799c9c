"""Records a call that has run, eagerly or as an operator, in PyTorch's autograd graph."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, is_grad_enabled

from ..._errors import Unsupported
from ..._operation import Values, replaced
from ..._ops.parts import put_together, take_apart
from ..._ops.rule import Rule, Run
from .private import SingleLevelFunction, at_this_level, is_transformed, is_watched


class Path(NamedTuple):
    """How a call is recorded, and how its backward runs."""

    apply: Callable[..., Values]
    run: Run
    # For calls that need no more than the extension.
    run_directly: Run


def record(
    path: Path, rule: Rule, tensors: Values, plain: Values, options: Values, outputs: Values
) -> None:
    """Makes the call the source of its `outputs`.

    `plain` has the `plain_of` each argument. It is `tensors` itself only if none is quantised.
    """
    count = rule.count
    inputs, held = plain[count:], None if plain is tensors else tensors[count:]
    if rule.constants:
        inputs = rule.detach_constants(inputs)
    slots, is_given = [], False
    for slot in rule.differentiable:
        if outputs[slot] is not None:
            slots.append(slot)
            is_given = is_given or plain[slot] is not None
    if not is_given:
        if slots:
            path.apply(None, (rule, slots, outputs, options, held, path), *inputs)
        return
    # A node that writes a view may have only one output. Nodes that saved one another's outputs
    # would never be freed, so each sees the others' detached.
    for slot in slots:
        seen = outputs
        if len(slots) > 1:
            others = tuple(x.detach() if isinstance(x, Tensor) else x for x in outputs)
            seen = replaced(others, slot, outputs[slot])
        is_source = plain[slot] is outputs[slot] or rule.keeps_values(slot, options)
        target = plain[slot] if is_source else None
        path.apply(target, (rule, [slot], seen, options, held, path), *inputs)


class _AtOneLevel(SingleLevelFunction):  # type: ignore[misc]
    """The source of the outputs in `slots`.

    `target` has the old values of the first of them, and in an eager call is that output itself.
    """

    @staticmethod
    def forward(ctx: Any, target: Tensor | None, call: Values, *inputs: Any) -> Values:
        rule, slots, outputs, options, held, path = call
        if target is outputs[slots[0]]:
            ctx.mark_dirty(target)
        saved = rule.save(held or inputs, outputs, options, ctx.needs_input_grad[2:])
        if held is None:
            ctx.call = rule, slots, options, path, None
            ctx.save_for_backward(*saved)
        else:
            plain, buffers, lengths, forms = take_apart(saved)
            ctx.call = rule, slots, options, path, (len(plain), lengths, forms)
            ctx.save_for_backward(*plain, *buffers)
        ctx.set_materialize_grads(False)
        return tuple([outputs[slot] for slot in slots])

    @staticmethod
    def backward(ctx: Any, *arrived: Tensor | None) -> Values:
        rule, slots, options, (_, run, run_directly), parts = ctx.call
        needs, incoming = ctx.needs_input_grad, list(rule.no_outputs)
        # Forward has checked what it saved, so only the gradients and a watcher can need `run`.
        runner = run if is_grad_enabled() or is_watched() or is_transformed() else run_directly
        for slot, gradient in zip(slots, arrived, strict=True):
            if gradient is not None:
                incoming[slot] = gradient
                if type(gradient) is not Tensor or gradient.is_neg():
                    runner = run
        saved = ctx.saved_tensors
        if parts is not None:
            count, lengths, forms = parts
            saved = put_together(saved[:count], saved[count:], lengths, forms)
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


class _Instride(_AtOneLevel, torch.autograd.Function):
    """The same outside a transform, where compiled autograd needs an ordinary Function."""


# `apply` without its Python wrapper, which serves only functorch's transforms.
apply: Callable[..., Values] = super(torch.autograd.Function, _Instride).apply


def apply_in_kernel(*arguments: Any) -> Values:
    """For an operator's autograd kernel, which runs once for each level of a transform."""
    if not is_transformed():
        return apply(*arguments)
    with at_this_level():
        outputs: Values = _AtOneLevel.apply(*arguments)
    return outputs
