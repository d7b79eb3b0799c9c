"""FlashAttention-2's functions for training and prefill.

`max_seqlen` and its kin only size FlashAttention's grid. Nothing here needs them, so they are never
read and cannot change a result.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import Unsupported, attention
from .._torch_arguments import flash_lse
from ._arguments import (
    FLASH_NAMES,
    call,
    check_indices,
    check_shape,
    scalar,
    score_options,
)
from ._stacked import stacked_attention


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention of q (B, Sq, H, D) over k and v (B, Sk, Hk, D).

    The diagonal passes through the bottom right corner. A negative side of `window_size` is
    unbounded, and a `softcap` of 0 or less is none.

    Returns:
        `out`; with `return_attn_probs`, `(out, lse, an empty tensor)`. `lse` is (B, H, Sq), and
        +inf in a row that sees no key.

    Raises:
        Unsupported: `return_attn_probs` with dropout, which asks for the matrix of weights.
    """
    check_shape("q", q, "B", "Sq", "H", "D")
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _run(attention, (q, k, v), dropout_p, deterministic, return_attn_probs, options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for qkv (B, S, 3, H, D)."""
    check_shape("qkv", qkv, "B", "S", 3, "H", "D")
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _run(
        stacked_attention, (None, qkv), dropout_p, deterministic, return_attn_probs, options
    )


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for kv (B, Sk, 2, Hk, D)."""
    check_shape("q", q, "B", "Sq", "H", "D")
    check_shape("kv", kv, "B", "Sk", 2, "Hk", "D")
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _run(stacked_attention, (q, kv), dropout_p, deterministic, return_attn_probs, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> Any:
    """`flash_attn_func` for sequences end to end: q (Tq, H, D), k and v (Tk, Hk, D), lse (H, Tq).

    With `block_table`, k and v are (pages, page size, Hk, D) and there is no gradient. The
    `max_seqlen` hints are not read. `seqused_q` and `seqused_k` count each sequence's used rows.
    With the latter and `block_table`, `cu_seqlens_k` may be None.
    """
    check_shape("q", q, "Tq", "H", "D")
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    has_lengths = block_table is not None and seqused_k is not None
    options |= _offsets(q, cu_seqlens_q, cu_seqlens_q if has_lengths else cu_seqlens_k)
    options |= {"seqlens_q": seqused_q, "seqlens_k": seqused_k, "page_table": block_table}
    if block_table is not None:
        offsets_k = options.pop("cu_seqlens_k")
        options["seqlens_k"] = seqused_k if has_lengths else offsets_k.diff()
    return _run(attention, (q, k, v), dropout_p, deterministic, return_attn_probs, options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for qkv (T, 3, H, D)."""
    check_shape("qkv", qkv, "T", 3, "H", "D")
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["cu_seqlens_q"] = check_indices("cu_seqlens", cu_seqlens, qkv, "B + 1")
    return _run(
        stacked_attention, (None, qkv), dropout_p, deterministic, return_attn_probs, options
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for kv (Tk, 2, Hk, D)."""
    check_shape("q", q, "Tq", "H", "D")
    check_shape("kv", kv, "Tk", 2, "Hk", "D")
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _offsets(q, cu_seqlens_q, cu_seqlens_k)
    return _run(stacked_attention, (q, kv), dropout_p, deterministic, return_attn_probs, options)


def _offsets(q: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> dict[str, Tensor]:
    check_indices("cu_seqlens_q", cu_seqlens_q, q, "B + 1")
    check_indices("cu_seqlens_k", cu_seqlens_k, q, cu_seqlens_q.shape[0])
    return {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}


def _run(
    function: Callable[..., Any],
    tensors: tuple[Tensor | None, ...],
    dropout_p: float,
    deterministic: bool,
    return_attn_probs: bool,
    options: dict[str, Any],
) -> Any:
    dropout_p = scalar("dropout_p", dropout_p)
    deterministic = scalar("deterministic", deterministic)
    if return_attn_probs and dropout_p:
        raise Unsupported(
            "return_attn_probs with dropout_p asks for the matrix of weights, which is never "
            "stored; instride.attention(..., return_lse=True) gives the lse alone"
        )
    options |= {"dropout": dropout_p, "deterministic": deterministic}
    results = call(function, FLASH_NAMES, *tensors, return_lse=return_attn_probs, **options)
    if not return_attn_probs:
        return results
    out, lse = results
    return out, flash_lse(lse), out.new_empty(0)
