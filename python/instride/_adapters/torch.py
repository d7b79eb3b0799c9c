"""The adapter for PyTorch."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from .. import _core
from .._errors import Unsupported
from . import Operation


def make_framework(exchange: object) -> _core.Framework:
    return _core.Framework(
        Tensor,
        empty=Tensor.new_empty,
        empty_float32=functools.partial(Tensor.new_empty, dtype=torch.float32),
        # Unlike `__dlpack__`, this neither orders streams nor minds the current device.
        export_tensor=lambda tensor: (to_dlpack(tensor), False),
        current_stream=lambda index: torch.cuda.current_stream(index).cuda_stream,
        exchange=exchange,
    )


FRAMEWORK = make_framework(getattr(Tensor, "__dlpack_c_exchange_api__", None))

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})


def check(names: Sequence[str], tensors: tuple[Any, ...]) -> None:
    for name, tensor in zip(names, tensors, strict=True):
        if not isinstance(tensor, Tensor):
            continue  # Absent, or left for the extension to refuse.
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(
                f"{name} is a {type(tensor).__name__}, a subclass that defines its own operators; "
                "pass the plain tensor that holds its values"
            )
        if tensor.is_neg():
            raise ValueError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")
    if isinstance(tensors[0], Tensor):
        _refuse_leaf(tensors[0])


def run(
    operation: Operation, names: Sequence[str], tensors: tuple[Any, ...], options: tuple[Any, ...]
) -> tuple[Any, ...]:
    # Every call pays for this loop, so it only finds out whether there is more to do.
    differentiated = forward_ad._current_level >= 0
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN_TYPES or tensor.is_neg():
            check(names, tensors)
            if not isinstance(tensor, Tensor):
                continue
        if tensor.requires_grad and is_grad_enabled():
            differentiated = True

    out = tensors[0]
    if differentiated and out is not None:
        check(names, tensors)
    results = operation(FRAMEWORK, tensors, options)
    if differentiated:
        inputs = [tensor for tensor in tensors[1:] if tensor is not None]
        for output in results[:-1]:
            if output is not None:
                _NoDerivative.apply(output, *inputs)  # type: ignore[no-untyped-call]
    if out is not None:
        increment_version(out)
    return results


def _refuse_leaf(out: Tensor) -> None:
    """Autograd would refuse it too, but only after it had been written."""
    base = out if out._base is None else out._base
    if base.requires_grad and base.is_leaf and is_grad_enabled():
        raise ValueError("out is a leaf tensor that requires grad, or a view of one")


class _NoDerivative(torch.autograd.Function):
    """Records in place that an output depends on the inputs, so no gradient goes missing unseen."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, *_inputs: Tensor) -> Tensor:
        ctx.mark_dirty(output)
        return output

    @staticmethod
    def backward(_ctx: Any, *_gradients: Any) -> NoReturn:
        raise Unsupported("instride has no backward pass; detach the inputs or the result")

    @staticmethod
    def jvp(_ctx: Any, *_tangents: Any) -> NoReturn:
        raise Unsupported("instride has no forward-mode derivative; pass the primal tensors")
