"""The references of attention, appending and merging, by the public functions' arguments."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from instride._reference.cache import E4M3_TYPES, as_bytes, encode
from instride._reference.checks import check_backward, check_forward
from instride._reference.formulas import Precision, backward, by_row, forward
from instride._reference.merge import merge, output_of, weighted
from instride._reference.rule import Error, judge
from support.attention_call import FullCall
from support.sequences import Side

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_PARTS = ("out_a", "lse_a", "out_b", "lse_b")


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, dtype: torch.dtype, **options: Any
) -> tuple[Tensor, Tensor]:
    """Returns (out, lse), both in `dtype`, for the options of `instride.attention`."""
    return forward(FullCall(q, k, v, **options), Precision(dtype))


def attention_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    dtype: torch.dtype,
    dlse: Tensor | None = None,
    **options: Any,
) -> dict[str, Tensor]:
    """The gradients of "q", "k" and "v", and of any "sinks" and additive "bias", in `dtype`."""
    return backward(FullCall(q, k, v, **options), Precision(dtype), dout, dlse)


def check_attention(
    out: Tensor,
    lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    slack: float = 1,
    **options: Any,
) -> list[Error]:
    return check_forward(FullCall(q, k, v, **options), out, lse, slack)


def check_gradients(
    gradients: Mapping[str, Tensor],
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    dlse: Tensor | None = None,
    out: Tensor | None = None,
    slack: float = 1,
    **options: Any,
) -> dict[str, Error]:
    return check_backward(FullCall(q, k, v, **options), gradients, dout, dlse, out, slack)


def append_to_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seqlens_k: Tensor,
    *,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    seqlens_q: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """As `instride.append_to_cache`, one row at a time."""
    pages, page_size = k_cache.shape[:2]
    table = [[b] for b in range(pages)] if page_table is None else page_table.tolist()
    moves, side = [], Side.of(k, cu_seqlens_q, seqlens_q)
    for b, (rows, end) in enumerate(zip(side.used, seqlens_k.tolist(), strict=True)):
        first = b * k.shape[1] if cu_seqlens_q is None else 0
        valid = side.valid_offsets[b] and side.valid_lengths[b]
        spoiled = not valid or any(side.falls[max(b - 1, 0) : b + 2])
        for key, row in enumerate(rows, end - len(rows)):
            if 0 <= key < len(table[b]) * page_size and 0 <= table[b][key // page_size] < pages:
                moves.append((first + row, table[b][key // page_size], key % page_size, spoiled))
    source, page, slot, nan = torch.tensor(moves, dtype=torch.int64, device=k.device).view(-1, 4).T
    for new, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        new = new.flatten(0, -3)[source]
        new = encode(new, scale) if cache.dtype in E4M3_TYPES else new
        new.view(_INTEGERS[new.element_size()])[nan.bool()] = -1  # NaN in every type.
        as_bytes(cache)[page, slot] = new


def check_merge_gradients(
    gradients: Sequence[Tensor],
    parts: Sequence[Tensor],
    merged: Sequence[Tensor],
    dout: Tensor,
    dlse: Tensor | None,
) -> list[Error]:
    """`gradients` are those of `parts`. Where a part is empty they must be exactly 0."""
    exact = _merge_backward(parts, merge(parts, torch.float64), dout, dlse, torch.float64)
    plain = _merge_backward(parts, merged, dout, dlse, torch.float32)
    empties = [x for lse in parts[1::2] for x in (by_row(lse == -math.inf), lse == -math.inf)]
    names, types = [f"d{name}" for name in _PARTS], [x.dtype for x in parts]
    return judge(list(map(output_of, names, gradients, types, exact, plain, empties)), 3, 1)


@torch.no_grad()
def _merge_backward(
    parts: Sequence[Tensor],
    merged: Sequence[Tensor],
    dout: Tensor,
    dlse: Tensor | None,
    dtype: torch.dtype,
) -> list[Tensor]:
    (out, lse), dout = merged, dout.to(dtype)
    gradients = []
    for out_part, lse_part in (parts[:2], parts[2:]):
        pull = (dout * out_part).sum(-1, keepdim=True) - (dout * out).sum(-1, keepdim=True)
        if dlse is not None:
            pull = pull + by_row(dlse)
        gradients += [weighted(dout, lse_part, lse), weighted(pull, lse_part, lse)[..., 0].mT]
    return gradients
