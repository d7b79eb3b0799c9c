"""What an operator returns for fake and meta tensors, by the table's shapes."""

from typing import Any

import torch
from torch import Tensor

from ..._adapter import Holder
from ..._operation import Operation, Values
from ..._ops.gemm import Gemm
from ..._ops.parts import plain_of
from ..._ops.rule import Rule
from .arguments import buffers_in, from_arguments
from .tensors import empty_like


def new_outputs(rule: Rule, *arguments: Any) -> list[Tensor]:
    """A bad argument is left for the real call to report."""
    tensors, options, made = from_arguments(rule, arguments)
    targets, inputs = tensors[: rule.count], tensors[rule.count :]
    if isinstance(rule, Gemm):
        inputs = tuple(_stand_in(rule, inputs, x) if isinstance(x, Holder) else x for x in inputs)
    return [
        _new(rule.operation, slot, targets + inputs, options) if x is None else empty_like(x)
        for slot, x in enumerate(arguments[: rule.count])
        if x is not None or made[slot]
    ] + [empty_like(x) for x in buffers_in(targets)]


def _stand_in(rule: Gemm, inputs: Values, operand: Any) -> Any:
    """A tensor in place of a quantised operand."""
    if rule.operation.is_backward and isinstance(plain_of(operand), Tensor):
        return plain_of(operand)
    return operand._held().new_empty(operand.shape, dtype=rule.dtype(inputs))


def _new(operation: Operation, slot: int, tensors: Values, options: Values) -> Tensor:
    named = dict(zip(operation.tensors + operation.options, tensors + options, strict=True))
    if (primal := named.get(operation.likes[slot])) is not None:
        return empty_like(primal)
    sym_max: Any = torch.sym_max
    kinds = zip(operation.kinds, options, strict=True)
    options = tuple(sym_max(x, 0) if kind == "count" else x for kind, x in kinds)
    shape, own = operation.core.new_output(slot, tensors, options)
    dtype = named.get(operation.dtype_options[slot]) or (own and getattr(torch, own))
    first: Tensor = named[operation.inputs[0]]
    return first.new_empty(shape, dtype=dtype or None)
