"""Attention over q, k and v, or k and v, that are stacked in one tensor, with one gradient."""

from typing import Any

import torch
from torch import Tensor

from .. import attention, attention_backward
from .._frameworks.torch.private import has_values
from .._torch_arguments import autocast

# The options that are tensors, which autograd must keep and watch.
_SAVED = ("cu_seqlens_q", "cu_seqlens_k", "alibi_slopes", "seed")


def stacked_attention(q: Tensor | None, stack: Tensor, *, return_lse: bool, **options: Any) -> Any:
    """`attention`, where axis -3 of `stack` holds k and v, after q if that is None."""
    slopes = options["alibi_slopes"]
    if (
        not has_values(stack)  # A graph would fill the slices by copies in any case.
        or not (stack.requires_grad and torch.is_grad_enabled())
        or getattr(slopes, "requires_grad", False)  # `attention` refuses that gradient.
    ):
        parts = stack.unbind(-3) if q is None else (q, *stack.unbind(-3))
        return attention(*parts, return_lse=return_lse, **options)
    stack, q = autocast(stack, q)  # Backward needs what forward has read.
    if isinstance(slopes, Tensor) and slopes.dtype != torch.float32:
        _, options["alibi_slopes"] = autocast(stack, slopes)
    if options["dropout"]:
        options["seed"] = torch.randint(2**63 - 1, (1,), device=stack.device)
    out, lse = _Stacked.apply(q, stack, options)  # type: ignore[no-untyped-call]
    return (out, lse) if return_lse else out


def _parts(q: Tensor | None, stack: Tensor) -> list[Tensor]:
    parts = [stack.select(-3, index) for index in range(stack.shape[-3])]
    return parts if q is None else [q, *parts]


class _Stacked(torch.autograd.Function):
    """Backward writes slices of one buffer, where autograd would stack three gradients."""

    @staticmethod
    def forward(ctx: Any, q: Tensor | None, stack: Tensor, options: dict[str, Any]) -> Any:
        out, lse = attention(*_parts(q, stack), return_lse=True, **options)
        ctx.save_for_backward(q, stack, out, lse, *[options.pop(name, None) for name in _SAVED])
        ctx.options = options
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> Any:
        q, stack, out, lse, *saved = ctx.saved_tensors
        if dout is None:
            dout = out.new_zeros(out.shape[-1]).expand(out.shape)
        dq, dstack = None if q is None else torch.empty_like(q), torch.empty_like(stack)
        options = ctx.options | dict(zip(_SAVED, saved, strict=True))
        options |= zip(("dq", "dk", "dv"), _parts(dq, dstack), strict=True)
        q, k, v = _parts(q, stack)
        attention_backward(dout, q, k, v, out, lse, dlse=dlse, **options)
        return dq, dstack, None
