"""Every private Paddle API that the package uses, so that a new release is checked in one file."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle.jit.sot.utils import no_eval_frame


def never_translated(function: Callable[..., Any]) -> Any:
    """A decorator. `to_static` would otherwise translate the function and each that it calls."""
    return paddle.jit.not_to_static(paddle.jit.marker.force_dynamic(no_eval_frame(function)))


def increment_version(tensor: Any) -> None:
    tensor._bump_inplace_version()


def before_backward(tensor: Any, hook: Callable[[Any], None]) -> None:
    """Calls `hook` with the tensor's gradient, before the layer that made the tensor gets it."""
    tensor._register_grad_hook(hook)


def random_int32(count: int, place: Any) -> Any:
    """Only this form of `randint` takes a place."""
    return paddle._C_ops.randint(0, 2**31 - 1, [count], paddle.int32, place)
