"""The adapter for JAX. A call becomes one primitive, and that one XLA custom call."""

from typing import Any

import jax
import jax.numpy as jnp

from ... import _core
from ..._operation import Operation, Values
from ..arrays import ArrayAdapter
from . import transforms
from .call import Call, platform_of
from .stand_ins import FRAMEWORK, StandIn, compact_strides

IMMUTABLE = True
run = transforms.run
dtype_or_float32 = ArrayAdapter.dtype_or_float32


def explain(operation: Operation, tensors: Values, options: Values) -> Values:
    call, arrays = Call.of(operation, tensors, options, ())
    choice = call.foresee([StandIn.of(x) for x in arrays], platform_of(arrays)).choice
    transforms.RULES[operation.name].prepare(tensors, options)
    return choice


def is_tracing(*_tensors: Any) -> bool:
    return False  # A tracer has all that `explain` reads.


def watch(weight: Any) -> None:
    """An array cannot change."""


def strides(tensor: Any) -> tuple[int, ...]:
    return compact_strides(tensor.shape)


def empty_bytes(like: Any, *shape: int) -> Any:
    return jnp.zeros(shape, jnp.uint8)


def as_bytes(tensor: Any) -> Any:
    if tensor.dtype == jnp.uint8:
        return tensor
    return jax.lax.bitcast_convert_type(tensor, jnp.uint8)


def ask(question: str, like: Any, *sizes: int) -> int:
    stand_in = StandIn.of(like)
    stand_in.is_cuda = platform_of([like]) != "cpu"
    answer: int = getattr(_core, question)(FRAMEWORK, stand_in, *sizes)
    return answer
