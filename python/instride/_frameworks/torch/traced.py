"""The adapter for PyTorch while a call is traced, transformed or otherwise watched.

It calls the operators of `library.py`. One costs tens of microseconds, so plain eager calls
never come here.
"""

import operator
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._errors import Unsupported
from ..._operation import Flags, Operation, Values
from ..._ops.parts import plain_of
from ..._ops.weight import QuantizedWeight
from ..._origins import UNRECORDED, Origin
from . import direct
from .library import call
from .private import with_real_tensors
from .tensors import RULES, needs_gradient

IMMUTABLE = False


def run(operation: Operation, tensors: Values, options: Values, wanted: Flags = ()) -> Values:
    """Only gradient rules pass `wanted`, and they give no output."""
    if wanted:
        return call(operation, tensors, options, wanted)
    rule = RULES[operation.name]
    if rule.takes_quantized:
        tensors = tuple([_followed(x) for x in tensors])
    tensors = direct.autocast(rule, tensors)
    if rule.constants:
        tensors = *tensors[: rule.count], *rule.detach_constants(tensors[rule.count :])
    if needs_gradient(*map(plain_of, tensors)):
        rule.check(tensors, options)
        wanted = rule.wanted
    outputs = call(operation, tensors, rule.prepare(tensors, options), wanted)
    if rule.in_place:
        return outputs
    return tuple(
        target.copy_(output) if isinstance(target, Tensor) else output
        for output, target in zip(outputs, tensors, strict=False)
    )


def _followed(value: Any) -> Any:
    """Makes sure that a program never reads the old copies of a weight.

    A traced operator looks up an `Origin` as it runs. Copies that have none are made again here,
    and the compiler merges the two quantisations if the weight has not changed between them.
    """
    if not isinstance(value, QuantizedWeight) or value._origin is None or value.weight is None:
        return value
    if not isinstance(value._origin, Origin):
        return value._made_again()
    if torch.compiler.is_dynamo_compiling() or direct.is_tracing(value):
        return value._with(value.weight, value.forward, value.backward, UNRECORDED)
    value = value._current()
    return value._with(value.weight, value.forward, value.backward, None)


def explain(operation: Operation, tensors: Values, options: Values) -> NoReturn:
    raise Unsupported("explain needs real tensors; call it outside the compiled function")


def is_tracing(*_tensors: Any) -> bool:
    return True


def watch(weight: QuantizedWeight) -> None:
    """Never asked, since `is_tracing`."""


dtype_or_float32, strides = direct.dtype_or_float32, direct.strides
empty_bytes, as_bytes = direct.empty_bytes, direct.as_bytes


def ask(question: str, like: Any, *sizes: int) -> int:
    fixed = [operator.index(size) for size in sizes]
    answer: int = _answer(question, like.device, like.dtype, *fixed)
    return answer


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _answer(question: str, device: torch.device, dtype: torch.dtype, *sizes: int) -> int:
    with with_real_tensors():
        like = torch.empty(0, device=device, dtype=dtype)
    return direct.ask(question, like, *sizes)
