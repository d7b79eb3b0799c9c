"""Attention over a KV cache whose sequences start after some padding.

Each row of the cache is viewed as a page, and a table lists a sequence's rows from its first real
one. Unlike a mask, this never reads the padding.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .. import Unsupported, attention
from .._frameworks.torch.private import has_values


def attention_past_padding(*tensors: Any, window: tuple[Any, Any], **options: Any) -> Any:
    """Takes the arguments of `_attend`, with the window as a pair."""
    # Inductor can lose the offset of a view that `as_strided` is applied to; an operator hides it.
    # It also keeps a trace from fixing the caches' strides.
    function: Any = _attend if has_values(tensors[1]) else _OPERATOR
    return function(*tensors, left=window[0], right=window[1], **options)


def _attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    starts: Tensor,
    ends: Tensor,
    alibi_slopes: Tensor | None,
    scale: float | None,
    causal: bool,
    left: int | None,
    right: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    (k_rows, steps), (v_rows, v_steps) = _rows_as_pages(k_cache), _rows_as_pages(v_cache)
    if steps != v_steps:
        raise Unsupported(
            "cache_leftpad needs both caches in one layout, but k_cache has strides "
            f"{k_cache.stride()} and v_cache {v_cache.stride()}"
        )
    room = k_cache.shape[1]
    first = slots * steps[0] + starts * steps[1]
    # A bad value could name another sequence's rows. A negative length makes the result NaN.
    is_valid = (slots >= 0) & (slots < k_cache.shape[0])
    is_valid &= (starts >= 0) & (starts <= ends) & (ends <= room)
    rows = torch.arange(room, dtype=torch.int32, device=q.device)
    results: tuple[Tensor, Tensor] = attention(
        q,
        k_rows,
        v_rows,
        page_table=first[:, None].add(rows, alpha=steps[1]),
        seqlens_k=torch.where(is_valid, ends - starts, -1),
        alibi_slopes=alibi_slopes,
        scale=scale,
        causal=causal,
        window=(left, right),
        softcap=softcap,
        return_lse=True,
    )
    return results


def _rows_as_pages(cache: Tensor) -> tuple[Tensor, list[int]]:
    """A view with one row a page, and how many pages apart the cache's slots and rows lie."""
    sizes = cache.shape[:2]
    strides = [cache.stride(axis) if sizes[axis] > 1 else 0 for axis in (0, 1)]
    unit = math.gcd(*strides) or 1
    steps = [stride // unit for stride in strides]
    pages = 0 if 0 in sizes else (sizes[0] - 1) * steps[0] + (sizes[1] - 1) * steps[1] + 1
    view = cache.as_strided((pages, 1, *cache.shape[2:]), (unit, unit, *cache.stride()[2:]))
    return view, steps


_OPERATOR = torch.library.custom_op(
    "instride::attention_past_padding",
    _attend,
    mutates_args=(),
    tags=(torch.Tag.needs_exact_strides,),
)


@_OPERATOR.register_fake
def _foresee(q: Tensor, _k_cache: Tensor, v_cache: Tensor, *_rest: Any) -> tuple[Tensor, Tensor]:
    batch, rows, heads, _ = q.shape
    out = q.new_empty((batch, rows, heads, v_cache.shape[-1]))
    return out, q.new_empty((batch, heads, rows), dtype=torch.float32)
