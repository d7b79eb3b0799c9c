"""Paged and E4M3 caches: what they hold, and what appending makes of them."""

from __future__ import annotations

import torch
from torch import Tensor

_CODES = (torch.uint8, torch.float8_e4m3fn)
_LARGEST = 448


def decode(x: Tensor, scale: Tensor | None) -> Tensor:
    """The values of (..., Hk, D): in float64 if `x` holds E4M3 codes, else `x` itself."""
    if x.dtype not in _CODES:
        return x
    values = x.view(torch.float8_e4m3fn).double()
    return values if scale is None else values * scale.reshape(-1, 1).double()


def encode(x: Tensor, scale: Tensor | None) -> Tensor:
    """The E4M3 codes of (..., Hk, D), as uint8."""
    x = x.float() if scale is None else x.float() / scale.reshape(-1, 1)
    return x.clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn).view(torch.uint8)


def gather(
    k: Tensor, v: Tensor, page_table: Tensor, seqlens_k: Tensor | None, packed: bool
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """The k, v, cu_seqlens_k and seqlens_k of the same call with no pages."""
    (batch, width), (pages, page_size) = page_table.shape, k.shape[:2]
    room = width * page_size if pages else 0
    lengths = page_table.new_full((batch,), room) if seqlens_k is None else seqlens_k
    lengths = lengths.long().clamp(0, room)
    keys = torch.arange(max(lengths.tolist(), default=0), device=k.device)
    page = page_table[:, keys // page_size].long().clamp(0, pages - 1)
    row, offsets = (keys % page_size).expand_as(page), None
    if packed:
        used = keys < lengths[:, None]
        page, row = page[used], row[used]
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    return _bytes(k)[page, row], _bytes(v)[page, row], offsets, lengths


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
    moves = []
    for b, (rows, end) in enumerate(
        zip(used_rows(k, cu_seqlens_q, seqlens_q), seqlens_k.tolist(), strict=True)
    ):
        first = b * k.shape[1] if cu_seqlens_q is None else 0
        for key, row in enumerate(rows, end - len(rows)):
            if 0 <= key < len(table[b]) * page_size and 0 <= table[b][key // page_size] < pages:
                moves.append((first + row, table[b][key // page_size], key % page_size))
    source, page, slot = torch.tensor(moves, dtype=torch.int64, device=k.device).view(-1, 3).T
    for new, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        new = new.flatten(0, -3)[source]
        _bytes(cache)[page, slot] = encode(new, scale) if cache.dtype in _CODES else new


def used_rows(x: Tensor, offsets: Tensor | None, lengths: Tensor | None) -> list[range]:
    """The rows of each sequence in `x`, clamped as the engines clamp them."""
    rows = x.shape[-3]
    if offsets is None:
        spans = [(0, rows)] * x.shape[0]
    else:
        edges = [min(max(edge, 0), rows) for edge in offsets.tolist()]
        spans = [(edges[i], max(edges[i : i + 2])) for i in range(len(edges) - 1)]
    used = [rows] * len(spans) if lengths is None else lengths.tolist()
    return [
        range(begin, min(begin + max(length, 0), end))
        for (begin, end), length in zip(spans, used, strict=True)
    ]


def _bytes(x: Tensor) -> Tensor:
    """PyTorch does not index float8 on every device."""
    return x.view(torch.uint8) if x.dtype in _CODES else x
