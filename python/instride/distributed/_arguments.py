"""What the collective functions do before they communicate."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def untraced(function: _Function) -> _Function:
    """Makes `torch.compile` break its graph at the function, and run it eagerly."""
    return cast(_Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


def check_tensor(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}")


def autocast(*operands: Any) -> tuple[Any, ...]:
    """Casts as the local call would, so that the narrow type is the one that travels."""
    device = operands[0].device.type
    if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return operands
    dtype = torch.get_autocast_dtype(device)
    return tuple(
        x.to(dtype) if isinstance(x, Tensor) and x.dtype in _FLOATS else x for x in operands
    )
