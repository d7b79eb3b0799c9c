"""Registers each operation with PyTorch's dispatcher, as an operator whose body is an eager call.

An operator with a derivative cannot write its arguments, so a given output is only a model for a
new one, which `torch_traced.py` then copies into it. That of an `in_place` rule does write them.
"""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from .._operation import Operation, Values
from . import torch_append
from .imports import when_imported
from .rules import Flags
from .torch import run_unrecorded
from .torch_autograd import Path, apply_in_kernel, record
from .torch_operators import OPERATORS
from .torch_operators.arguments import (
    buffers_in,
    by_slot,
    copies_in,
    from_arguments,
    schema_of,
    to_arguments,
)
from .torch_operators.operator import Operator
from .torch_operators.vmap import map_operator
from .torch_origins import looked_up
from .torch_private import (
    below_autograd,
    draw_only_once,
    may_have_tangents,
    never_compiled,
    write_functionally,
)
from .torch_tensors import empty_like, needs_gradient

_LIBRARY = torch.library.Library("instride", "FRAGMENT")  # type: ignore[no-untyped-call]

# With any other layout tag the compiler could change strides, and with them the engine and the
# strides of the gradients.
_EXACT = torch.Tag.needs_exact_strides


def call(operation: Operation, tensors: Values, options: Values, wanted: Flags) -> Values:
    """The outputs by slot. It fills the quantised copies, and gives None for them."""
    described = OPERATORS[operation.name]
    arguments = to_arguments(described, tensors, options, wanted)
    results = _OVERLOADS[operation.name](*arguments)
    if described.rule.in_place:
        return tensors[: described.rule.count]
    targets = buffers_in(tensors[: described.rule.count])
    for target, result in zip(targets, results[len(results) - len(targets) :], strict=True):
        target.copy_(result)
    return by_slot(results, arguments)


_AS_OPERATOR = Path(apply_in_kernel, call, call)


def _compute(described: Operator, *arguments: Any) -> list[Tensor]:
    rule, count = described.rule, described.rule.count
    tensors, options, made = from_arguments(described, arguments)
    targets = [empty_like(x) if isinstance(x, Tensor) else x for x in tensors[:count]]
    for slot, target in enumerate(targets):
        if isinstance(target, Tensor) and rule.keeps_values(slot, options):
            target.copy_(tensors[slot])
    for q in copies_in(tensors[:count]):
        q.data, q.scales = (x if x is None else empty_like(x) for x in (q.data, q.scales))
    inputs = map(looked_up, tensors[count:])
    outputs = run_unrecorded(rule.operation, (*targets, *inputs), options, made)
    return [x for x in outputs if isinstance(x, Tensor)] + buffers_in(outputs)


def _foresee(described: Operator, *arguments: Any) -> list[Tensor]:
    count = described.rule.count
    tensors, options, made = from_arguments(described, arguments)
    inputs = described.stand_ins(tensors[count:])
    return [
        described.new_output(slot, inputs, options) if given is None else empty_like(given)
        for slot, given in enumerate(arguments[:count])
        if given is not None or made[slot]
    ] + [empty_like(x) for x in buffers_in(tensors[:count])]


def _differentiate(described: Operator, keys: Any, *arguments: Any) -> list[Tensor]:
    """The autograd kernel. `register_autograd`'s would refuse `torch.func`, and lose tangents."""
    rule = described.rule
    size = len(rule.operation.tensors)
    results: list[Tensor] = below_autograd(_OVERLOADS[rule.operation.name], keys, arguments)
    for option in arguments[size:]:
        if isinstance(option, Tensor):
            draw_only_once(option)
    plain = arguments[:size]
    if may_have_tangents() or needs_gradient(*plain):
        tensors, options, _ = from_arguments(described, arguments)
        record(_AS_OPERATOR, rule, tensors, plain, options, by_slot(results, arguments))
    return results


def _define_functional(described: Operator) -> Any:
    name = described.rule.operation.name
    qualified, tags = f"instride::{name}", (_EXACT, torch.Tag.pt2_compliant_tag)
    torch.library.define(qualified, schema_of(described), lib=_LIBRARY, tags=tags)

    @never_compiled
    def compute(*arguments: Any) -> list[Tensor]:
        return _compute(described, *arguments)

    impl: Any = _LIBRARY.impl
    impl(name, compute, "CompositeExplicitAutograd")
    impl(name, functools.partial(_differentiate, described), "Autograd", with_keyset=True)
    torch.library.register_fake(qualified, functools.partial(_foresee, described), lib=_LIBRARY)
    return getattr(torch.ops.instride, name).default


def _define_in_place(described: Operator) -> Any:
    operation = described.rule.operation

    def write(*arguments: Any) -> None:
        run_unrecorded(operation, *from_arguments(described, arguments))

    def functionalize(*arguments: Any) -> None:
        write_functionally(overload, described.rule.count, arguments)

    torch.library.custom_op(
        f"instride::{operation.name}",
        write,
        mutates_args=operation.outputs,
        schema=schema_of(described),
        tags=(_EXACT,),
    )
    overload = getattr(torch.ops.instride, operation.name).default
    _LIBRARY.impl(operation.name, functionalize, "Functionalize")  # type: ignore[no-untyped-call]
    return overload


def _define(described: Operator) -> Any:
    overload = (_define_in_place if described.rule.in_place else _define_functional)(described)
    torch.library.register_vmap(
        overload, functools.partial(map_operator, described, overload), lib=_LIBRARY
    )
    return overload


_OVERLOADS = {name: _define(described) for name, described in OPERATORS.items()}
torch_append.register(_OVERLOADS["append_to_cache"])

# The counter's module loads Triton, and each counter copies the formulas when it is made.
when_imported(
    "torch.utils.flop_counter",
    lambda: importlib.import_module(".torch_operators.flops", __package__),
)
