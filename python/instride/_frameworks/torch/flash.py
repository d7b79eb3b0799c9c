"""instride as an implementation in PyTorch's flash attention registry.

It replaces the two kernels under `scaled_dot_product_attention`'s flash back end and `varlen_attn`.
They take (B, S, H, D), or (T, H, D) with offsets, and their diagonal ends at the bottom right.
"""

import contextlib
import os
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ..._errors import Unsupported
from ..._ops.attention import attention, attention_backward
from ..._torch_arguments import flash_lse
from .private import FLASH_BACKWARD, FLASH_FORWARD, get_sdpa_priority, set_sdpa_priority

# Without this, PyTorch puts cuDNN first on Hopper at its first call, whatever order was set before.
_KEEP_ORDER = "TORCH_CUDNN_SDPA_DEPRIORITIZED"


def _options(
    offsets_q: Tensor | None,
    offsets_k: Tensor | None,
    dropout: float,
    causal: bool,
    state: Tensor,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    num_splits: int | None = None,
    **others: Any,
) -> dict[str, Any]:
    if given := [name for name, value in others.items() if value is not None]:
        raise Unsupported(f'the flash attention of "instride" does not serve {given[0]}')
    left, right = (None if x is None or x < 0 else x for x in (window_size_left, window_size_right))
    options = {"cu_seqlens_q": offsets_q, "cu_seqlens_k": offsets_k, "window": (left, right)}
    seed = state.view(torch.int64)[:1] if dropout else None
    return {**options, "causal": causal, "scale": scale, "dropout": dropout, "seed": seed}


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets_q: Tensor | None,
    offsets_k: Tensor | None,
    _max_q: int,
    _max_k: int,
    dropout: float,
    causal: bool,
    return_debug_mask: bool,
    *,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, ...]:
    if return_debug_mask:
        raise Unsupported("return_debug_mask asks for the matrix of weights, which is never stored")
    is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    if is_recorded and any(x is not None for x in (seqused_k, alibi_slopes, block_table)):
        raise Unsupported("PyTorch's backward is not given seqused_k, alibi_slopes or block_table")
    state = q.new_empty(2, dtype=torch.uint64)
    if dropout:
        state.view(torch.int64).random_()
    offsets_k = offsets_k if block_table is None else None
    options = _options(offsets_q, offsets_k, dropout, causal, state, **others)
    options.update(seqlens_k=seqused_k, alibi_slopes=alibi_slopes, page_table=block_table)
    with torch.no_grad():
        # The compiler counts on results in their operands' strides.
        out, lse = attention(q, k, v, out=torch.empty_like(q), return_lse=True, **options)
        if offsets_q is not None or seqused_k is not None or q.shape[1] > k.shape[1]:
            lse = flash_lse(lse)
    return out, lse, state, state.new_empty(()), q.new_empty(0)


def _backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    offsets_q: Tensor | None,
    offsets_k: Tensor | None,
    _max_q: int,
    _max_k: int,
    dropout: float,
    causal: bool,
    state: Tensor,
    _unused: Tensor,
    **others: Any,
) -> Any:
    options = _options(offsets_q, offsets_k, dropout, causal, state, **others)
    options.update(dq=torch.empty_like(q), dk=torch.empty_like(k), dv=torch.empty_like(v))
    dout = dout if dout.stride(-1) == 1 else dout.contiguous()
    with torch.no_grad():
        return attention_backward(dout, q, k, v, out, lse, **options)


class Activation:
    """Replaces the kernels, and puts the flash back end first, until `remove`."""

    def __init__(self, dispatch_key: str = "CUDA") -> None:
        library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        self._library, self._undo = library, contextlib.ExitStack()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl(FLASH_FORWARD, _forward, dispatch_key)
            library.impl(FLASH_BACKWARD, _backward, dispatch_key)
        order = get_sdpa_priority()
        set_sdpa_priority(sorted(order, key=lambda x: x != SDPBackend.FLASH_ATTENTION.value))
        self._undo.callback(set_sdpa_priority, order)
        if _KEEP_ORDER not in os.environ:
            os.environ[_KEEP_ORDER] = "1"
            self._undo.callback(os.environ.pop, _KEEP_ORDER, None)

    def remove(self) -> None:
        self._library = None
        self._undo.close()
