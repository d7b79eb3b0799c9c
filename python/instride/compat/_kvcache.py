"""FlashAttention-2's decoding step."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import threshold

from .. import Unsupported, append_to_cache, attention
from .._frameworks.torch.private import has_values
from .._torch_arguments import autocast_dtype, flash_lse
from ._arguments import (
    FLASH_NAMES,
    call,
    check_indices,
    check_shape,
    scalar,
    score_options,
)
from ._leftpad import attention_past_padding
from ._rotary import check_tables, rotated

_NAMES = FLASH_NAMES | {"k": "k_cache", "v": "v_cache"}


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the KV cache, then attends to it. It records no gradient.

    Args:
        q: (B, Sq, H, D).
        k_cache, v_cache: (slots, room, Hk, D), or (pages, page size, Hk, D) with `block_table`.
        k, v: (B, new rows, Hk, D), written from row `cache_seqlens` on.
        rotary_cos, rotary_sin: (positions, rotated columns / 2). They turn q and k, whose first
            rows are at `cache_seqlens`. With no causal mask or window, all rows of q are there.
        cache_seqlens: An integer or (B,): the rows in use before the call, padding included.
        cache_batch_idx: (B,): each sequence's slot. The default is the first B.
        cache_leftpad: (B,): each sequence's first real row.
        block_table: (B, pages a sequence).
        rotary_interleaved: Pairs neighbouring columns, and not the two halves.
        num_splits: A hint that is not read: the engine chooses its own split.

    Returns:
        `out`, or `(out, lse)`. They and the other options are as in `flash_attn_func`.

    Raises:
        ValueError: A length on the host is negative, or leaves no room for the new rows. On a GPU
            such a length makes its sequence's result NaN.
    """
    batch = check_shape("q", q, "B", "Sq", "H", "D").shape[0]
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    _check_caches(q, k_cache, v_cache, cache_batch_idx, cache_leftpad, block_table)
    room = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
    new = 0
    if k is not None or v is not None:
        new = check_shape("k", k, batch, "new rows", k_cache.shape[2], q.shape[3]).shape[1]
    lengths = _lengths(cache_seqlens, q, new, room)
    is_rotary = rotary_cos is not None or rotary_sin is not None
    is_autocast = autocast_dtype(q) is not None

    # A slot is a page that holds a whole sequence. Autocast leaves pages alone.
    table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    if table is None and (k_cache.shape[0] != batch or is_autocast or cache_leftpad is not None):
        table = torch.arange(batch, dtype=torch.int32, device=q.device)[:, None]

    if k is not None:
        if lengths is None:
            raise ValueError("k and v need cache_seqlens, which says where they are written")
        if is_rotary:
            cos, sin = check_tables(rotary_cos, rotary_sin, q, room)
            is_masked = causal or any(side is not None for side in options["window"])
            q = rotated(
                q, cos, sin, lengths, new, advance=is_masked, interleaved=rotary_interleaved
            )
            k = rotated(k, cos, sin, lengths, new, advance=True, interleaved=rotary_interleaved)
        lengths = threshold(lengths + new, new - 1, -1)  # A negative length stays negative.
        call(append_to_cache, FLASH_NAMES, k, v, k_cache, v_cache, lengths, page_table=table)
    elif is_rotary:
        raise ValueError("rotary_cos and rotary_sin need k and v")

    if is_autocast and q.is_floating_point():
        q = q.to(k_cache.dtype)
    if cache_leftpad is None or table is None:
        options |= {"page_table": table, "seqlens_k": lengths, "return_lse": return_softmax_lse}
        results = call(attention, _NAMES, q, k_cache, v_cache, **options)
        if not return_softmax_lse:
            return results
    else:
        ends = torch.full_like(cache_leftpad, room) if lengths is None else lengths
        tensors = q, k_cache, v_cache, table[:, 0], cache_leftpad, ends
        results = call(attention_past_padding, _NAMES, *tensors, **options)
    out, lse = results
    return (out, flash_lse(lse)) if return_softmax_lse else out


def _check_caches(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor | None,
    leftpad: Tensor | None,
    block_table: Tensor | None,
) -> None:
    batch = q.shape[0]
    check_shape("k_cache", k_cache, "slots or pages", "rows", "Hk", q.shape[3])
    check_shape("v_cache", v_cache, *k_cache.shape[:3], "Dv")
    if k_cache.element_size() == 1:
        raise Unsupported(
            f"k_cache has dtype {k_cache.dtype}; instride.attention reads E4M3 with its scales"
        )
    for name, indices in ("cache_batch_idx", slots), ("cache_leftpad", leftpad):
        if indices is not None:
            check_indices(name, indices, q, batch)
            if block_table is not None:
                raise Unsupported(f"{name} is given with block_table; pass only one of them")
    if block_table is not None:
        check_indices("block_table", block_table, q, batch, "pages a sequence")
    elif slots is None and k_cache.shape[0] < batch:
        raise ValueError(f"k_cache has {k_cache.shape[0]} slots, but q has {batch} sequences")


def _lengths(given: int | Tensor | None, q: Tensor, new: int, room: int) -> Tensor | None:
    if given is None:
        return None
    if isinstance(given, Tensor) and given.dim() == 0 and given.device == q.device:
        given = given.expand(q.shape[0])
    if not isinstance(given, Tensor) or given.dim() == 0:
        given = scalar("cache_seqlens", given)
    if isinstance(given, int):
        _check_length("cache_seqlens", given, new, room)
        return q.new_full(q.shape[:1], given, dtype=torch.int64)
    lengths = check_indices("cache_seqlens", given, q, q.shape[0])
    if lengths.is_cpu and has_values(lengths):
        for index, length in enumerate(lengths.tolist()):
            _check_length(f"cache_seqlens[{index}]", length, new, room)
    return lengths


def _check_length(name: str, length: int, new: int, room: int) -> None:
    if length < 0:
        raise ValueError(f"{name} is {length}; it must be at least 0")
    if length + new > room:
        raise ValueError(f"{name} is {length} and {new} rows are new, but the cache holds {room}")
