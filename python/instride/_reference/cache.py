"""Paged and E4M3 KV caches: what they hold."""

import math

import torch
from torch import Tensor

E4M3_TYPES = (torch.uint8, torch.float8_e4m3fn)
_LARGEST = 448


def decode(x: Tensor, scale: Tensor | None) -> Tensor:
    """The values of (..., Hk, D): in float64 if `x` holds E4M3 data, else `x` itself."""
    if x.dtype not in E4M3_TYPES:
        return x
    values = x.view(torch.float8_e4m3fn).double()
    return values if scale is None else values * scale.reshape(-1, 1).double()


def encode(x: Tensor, scale: Tensor | None) -> Tensor:
    """The E4M3 data of (..., Hk, D), as uint8."""
    x = x.float().masked_fill(x.isinf(), math.nan)
    if scale is not None:
        x = x / scale.masked_fill(scale == 0, math.nan).reshape(-1, 1)
    return x.clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn).view(torch.uint8)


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
    k, v = (as_bytes(x)[page.clamp(0, pages - 1), row] for x in (k, v))
    return (
        k.masked_fill(missing[..., None, None], 0),
        v.masked_fill(missing[..., None, None], 0),
        missing,
    )


def as_bytes(x: Tensor) -> Tensor:
    """PyTorch does not index float8 on every device."""
    return x.view(torch.uint8) if x.dtype in E4M3_TYPES else x
