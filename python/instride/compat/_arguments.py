"""Checks and conversions that the functions share."""

import math
import re
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .. import Unsupported
from .._torch_arguments import check_tensor

# FlashAttention's names for instride's options.
FLASH_NAMES = {"scale": "softmax_scale", "dropout": "dropout_p", "page_table": "block_table"}


def call(function: Callable[..., Any], names: Mapping[str, str], *args: Any, **options: Any) -> Any:
    """Calls one of instride's functions, whose refusals then use the caller's `names`."""
    try:
        return function(*args, **options)
    except (TypeError, ValueError, Unsupported) as error:
        error.args = (re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error)),)
        raise


def check_shape(name: str, x: object, *shape: int | str) -> Tensor:
    """An axis that is given by a name may have any size."""
    x = check_tensor(name, x)
    if x.dim() != len(shape) or any(
        not isinstance(wanted, str) and size != wanted
        for size, wanted in zip(x.shape, shape, strict=True)
    ):
        wanted = ", ".join([f"{size}" for size in shape])
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be ({wanted})")
    return x


def check_indices(name: str, x: object, q: Tensor, *shape: int | str) -> Tensor:
    x = check_shape(name, x, *shape)
    if x.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has dtype {x.dtype}; it must be int32 or int64")
    check_device(name, x, q)
    return x


def check_device(name: str, x: Tensor, q: Tensor) -> None:
    if x.device != q.device:
        raise ValueError(f"{name} is on {x.device}, but q is on {q.device}")


def scalar(name: str, x: Any) -> Any:
    """The number in a NumPy scalar or a tensor of one element. Anything else stays as it is."""
    if isinstance(x, (int, float)) or not hasattr(x, "item"):
        return x
    if math.prod(x.shape) != 1:
        raise TypeError(f"{name} has shape {tuple(x.shape)}; it must be one number")
    if getattr(x, "requires_grad", False):
        raise Unsupported(f"{name} requires grad, and would get none")
    return x.item()


def score_options(
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    """FlashAttention turns off a window's side with a negative number, and softcap with 0 too."""
    try:
        left, right = window_size
    except (TypeError, ValueError):
        raise TypeError(f"window_size must be two integers, not {window_size!r}") from None
    left, right = scalar("window_size", left), scalar("window_size", right)
    if not isinstance(left, int) or not isinstance(right, int):
        raise TypeError(f"window_size must be two integers, not {window_size!r}")
    softcap = scalar("softcap", softcap)
    if not isinstance(softcap, (float, Real)):
        raise TypeError(f"softcap must be a real number, not {type(softcap).__name__}")
    return {
        "scale": scalar("softmax_scale", softmax_scale),
        "causal": scalar("causal", causal),
        "window": (None if left < 0 else left, None if right < 0 else right),
        "softcap": None if softcap <= 0 else softcap,
        "alibi_slopes": alibi_slopes,
    }
