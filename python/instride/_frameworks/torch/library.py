"""Registers each operation with PyTorch's dispatcher, as an operator whose body is an eager call.

An operator with a derivative cannot write its arguments, so a given output is only a model for a
new one, which `traced.py` then copies into it. That of an `in_place` rule does write them.
"""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from ..._adapter import Loaders
from ..._operation import Flags, Operation, Values
from ..._ops.rule import Rule
from ..imports import when_imported
from . import append
from .arguments import (
    buffers_in,
    by_slot,
    copies_in,
    from_arguments,
    schema_of,
    to_arguments,
)
from .autograd import Path, apply_in_kernel, record
from .direct import run_unrecorded
from .origins import looked_up
from .private import (
    below_autograd,
    draw_only_once,
    may_have_tangents,
    never_compiled,
    write_functionally,
)
from .shapes import new_outputs
from .tensors import RULES, empty_like, needs_gradient
from .vmap import map_operator

_LIBRARY = torch.library.Library("instride", "FRAGMENT")  # type: ignore[no-untyped-call]

# With any other layout tag the compiler could change strides, and with them the engine and the
# strides of the gradients.
_EXACT = torch.Tag.needs_exact_strides


def call(operation: Operation, tensors: Values, options: Values, wanted: Flags) -> Values:
    """The outputs by slot. It fills the quantised copies, and gives None for them."""
    rule = RULES[operation.name]
    arguments = to_arguments(rule, tensors, options, wanted)
    results = _OVERLOADS[operation.name](*arguments)
    if rule.in_place:
        return tensors[: rule.count]
    targets = buffers_in(tensors[: rule.count])
    for target, result in zip(targets, results[len(results) - len(targets) :], strict=True):
        target.copy_(result)
    return by_slot(results, arguments)


_AS_OPERATOR = Path(apply_in_kernel, call, call)


def _compute(rule: Rule, *arguments: Any) -> list[Tensor]:
    count = rule.count
    tensors, options, made = from_arguments(rule, arguments)
    targets = [empty_like(x) if isinstance(x, Tensor) else x for x in tensors[:count]]
    for slot, target in enumerate(targets):
        if isinstance(target, Tensor) and rule.keeps_values(slot, options):
            target.copy_(tensors[slot])
    for q in copies_in(tensors[:count]):
        q.data, q.scales = (x if x is None else empty_like(x) for x in (q.data, q.scales))
    inputs = map(looked_up, tensors[count:])
    outputs = run_unrecorded(rule.operation, (*targets, *inputs), options, made)
    return [x for x in outputs if isinstance(x, Tensor)] + buffers_in(outputs)


def _differentiate(rule: Rule, keys: Any, *arguments: Any) -> list[Tensor]:
    """The autograd kernel. `register_autograd`'s would refuse `torch.func`, and lose tangents."""
    size = len(rule.operation.tensors)
    results: list[Tensor] = below_autograd(_OVERLOADS[rule.operation.name], keys, arguments)
    for option in arguments[size:]:
        if isinstance(option, Tensor):
            draw_only_once(option)
    plain = arguments[:size]
    if may_have_tangents() or needs_gradient(*plain):
        tensors, options, _ = from_arguments(rule, arguments)
        record(_AS_OPERATOR, rule, tensors, plain, options, by_slot(results, arguments))
    return results


def _define_functional(rule: Rule) -> Any:
    name = rule.operation.name
    qualified, tags = f"instride::{name}", (_EXACT, torch.Tag.pt2_compliant_tag)
    torch.library.define(qualified, schema_of(rule), lib=_LIBRARY, tags=tags)

    @never_compiled
    def compute(*arguments: Any) -> list[Tensor]:
        return _compute(rule, *arguments)

    impl: Any = _LIBRARY.impl
    impl(name, compute, "CompositeExplicitAutograd")
    impl(name, functools.partial(_differentiate, rule), "Autograd", with_keyset=True)
    torch.library.register_fake(qualified, functools.partial(new_outputs, rule), lib=_LIBRARY)
    return getattr(torch.ops.instride, name).default


def _define_in_place(rule: Rule) -> Any:
    operation = rule.operation

    def write(*arguments: Any) -> None:
        run_unrecorded(operation, *from_arguments(rule, arguments))

    def functionalize(*arguments: Any) -> None:
        write_functionally(overload, rule.count, arguments)

    torch.library.custom_op(
        f"instride::{operation.name}",
        write,
        mutates_args=operation.outputs,
        schema=schema_of(rule),
        tags=(_EXACT,),
    )
    overload = getattr(torch.ops.instride, operation.name).default
    _LIBRARY.impl(operation.name, functionalize, "Functionalize")  # type: ignore[no-untyped-call]
    return overload


def _define(rule: Rule) -> Any:
    overload = (_define_in_place if rule.in_place else _define_functional)(rule)
    torch.library.register_vmap(
        overload, functools.partial(map_operator, rule, overload), lib=_LIBRARY
    )
    return overload


_OVERLOADS = {name: _define(rule) for name, rule in RULES.items()}
append.register(_OVERLOADS["append_to_cache"])

# The counter's module loads Triton, and each counter copies the formulas when it is made.
when_imported(
    "torch.utils.flop_counter",
    lambda: importlib.import_module(".flops", __package__),
)
Loaders.is_dynamo_compiling = torch.compiler.is_dynamo_compiling
