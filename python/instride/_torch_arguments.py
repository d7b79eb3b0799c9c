"""Checks and conversions of PyTorch tensors that the integrations share."""

import math
from typing import Any

import torch
from torch import Tensor

from ._errors import Unsupported

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def check_tensor(name: str, x: object) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}")
    if x.is_nested:
        raise Unsupported(f"{name} is nested; pass its values, and its offsets as cu_seqlens")
    return x


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """None where autocast is off."""
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def autocast(first: Tensor, *others: Any) -> list[Any]:
    """Casts a call's operands now, as the call itself would."""
    operands = [first, *others]
    if (dtype := autocast_dtype(first)) is None:
        return operands
    return [x.to(dtype) if isinstance(x, Tensor) and x.dtype in _FLOATS else x for x in operands]


def beside(operand: Tensor, x: Any) -> Any:
    """Biases, sinks and weights are read in float32, or in the operand's type after autocast."""
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return x
    return x if x.dtype == (autocast_dtype(operand) or operand.dtype) else x.float()


def flash_lse(lse: Tensor) -> Tensor:
    """FlashAttention marks a row that sees no key with +inf."""
    return lse.masked_fill(lse == -math.inf, math.inf)
