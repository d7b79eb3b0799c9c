"""What both of PyTorch's paths end in: calls of the extension, on tensors that it can read."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from ... import _core
from ..._adapter import Holder
from ..._operation import OPERATIONS, Flags, Operation, Values, replaced
from ..._ops.parts import take_apart
from ..._ops.rule import Rule
from .private import (
    increment_version,
    is_deterministic,
    is_stand_in,
    is_traced,
    is_transformed,
    is_watched,
)
from .tensors import TENSORS

_DTYPE_NAMES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}


def _name_dtype(dtype: Any) -> str | None:
    if not isinstance(dtype, torch.dtype):
        return None
    return _DTYPE_NAMES.get(dtype) or str(dtype).removeprefix("torch.")


@functools.cache
def _empty_typed(name: str) -> Callable[..., Tensor]:
    dtype = getattr(torch, name)
    # PyTorch parses separate sizes a microsecond faster than a tuple.
    return lambda like, *shape: like.new_empty(*shape or ((),), dtype=dtype)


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

# The slot of the option that follows `torch.use_deterministic_algorithms`. A GEMM, which has a
# precision, gives the same bits on every run without it.
DETERMINISTIC = {
    operation: operation.options.index("deterministic")
    for operation in OPERATIONS.values()
    if "deterministic" in operation.options
    and "precision" not in operation.options
    and (operation.is_backward or operation.name == "attention")
}


def run_unrecorded(operation: Operation, tensors: Values, options: Values, wanted: Flags) -> Values:
    """For tensors that the extension can read, with no autocast and no derivative."""
    return operation.run(FRAMEWORK, tensors, follow_determinism(operation, options), wanted)


def ask(question: str, like: Any, *sizes: int) -> int:
    answer: int = getattr(_core, question)(FRAMEWORK, like, *sizes)
    return answer


def autocast(rule: Rule, tensors: Values) -> Values:
    first = tensors[rule.count]
    first = first._held() if isinstance(first, Holder) else first
    device = "cuda" if first.is_cuda else "cpu" if first.is_cpu else None
    if device is None or not torch.is_autocast_enabled(device):
        return tensors
    return rule.autocast(tensors, torch.get_autocast_dtype(device))


def follow_determinism(operation: Operation, options: Values) -> Values:
    if operation in DETERMINISTIC and is_deterministic():
        return replaced(options, DETERMINISTIC[operation], True)
    return options


def is_tracing(*tensors: Any) -> bool:
    return has_stand_in(tensors, ()) or is_transformed() or bool(is_watched() and is_traced())


def has_stand_in(tensors: Values, options: Values) -> bool:
    plain, buffers, _, _ = take_apart(tensors)
    return any(isinstance(x, Tensor) and is_stand_in(x) for x in (*plain, *buffers, *options))


def dtype_or_float32(dtype: Any) -> Any:
    return torch.float32 if dtype is None else dtype


def strides(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.stride())


def empty_bytes(like: Any, *shape: int) -> Any:
    return like.new_empty(shape, dtype=torch.uint8)


def as_bytes(tensor: Any) -> Any:
    return tensor if tensor.dtype == torch.uint8 else tensor.view(torch.uint8)
