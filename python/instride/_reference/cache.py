"""Paged and E4M3 KV caches: what they hold, and what appending makes of them."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .sequences import Side

_E4M3_TYPES = (torch.uint8, torch.float8_e4m3fn)
_LARGEST = 448
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def decode(x: Tensor, scale: Tensor | None) -> Tensor:
    """The values of (..., Hk, D): in float64 if `x` holds E4M3 data, else `x` itself."""
    if x.dtype not in _E4M3_TYPES:
        return x
    values = x.view(torch.float8_e4m3fn).double()
    return values if scale is None else values * scale.reshape(-1, 1).double()


def encode(x: Tensor, scale: Tensor | None) -> Tensor:
    """The E4M3 data of (..., Hk, D), as uint8."""
    x = x.float().masked_fill(x.isinf(), math.nan)
    if scale is not None:
        x = x / scale.masked_fill(scale == 0, math.nan).reshape(-1, 1)
    return x.clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn).view(torch.uint8)


def room_of(k: Tensor, page_table: Tensor) -> int:
    """The keys that a row of the table can name."""
    return page_table.shape[1] * k.shape[1] if len(k) else 0


def gather(
    k: Tensor, v: Tensor, page_table: Tensor, lengths: list[int], varlen: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The k and v of the same call with no pages, and which of their rows have no page."""
    pages, page_size = k.shape[:2]
    keys = torch.arange(max(lengths, default=0), device=k.device)
    page = page_table[:, keys // page_size].long()
    row = (keys % page_size).expand_as(page)
    if varlen:
        used = keys < keys.new_tensor(lengths)[:, None]
        page, row = page[used], row[used]
    missing = (page < 0) | (page >= pages)
    k, v = (_bytes(x)[page.clamp(0, pages - 1), row] for x in (k, v))
    return (
        k.masked_fill(missing[..., None, None], 0),
        v.masked_fill(missing[..., None, None], 0),
        missing,
    )


def append(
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
        new = encode(new, scale) if cache.dtype in _E4M3_TYPES else new
        new.view(_INTEGERS[new.element_size()])[nan.bool()] = -1  # NaN in every type.
        _bytes(cache)[page, slot] = new


def _bytes(x: Tensor) -> Tensor:
    """PyTorch does not index float8 on every device."""
    return x.view(torch.uint8) if x.dtype in _E4M3_TYPES else x
