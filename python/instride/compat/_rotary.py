"""Rotary position embedding of the rows that a decoding step adds."""

import math

import torch
from torch import Tensor

from ._arguments import check_device, check_shape


def check_tables(cos: object, sin: object, q: Tensor, room: int) -> tuple[Tensor, Tensor]:
    cos = check_shape("rotary_cos", cos, "positions", "rotated columns / 2")
    sin = check_shape("rotary_sin", sin, *cos.shape)
    for name, table in ("rotary_cos", cos), ("rotary_sin", sin):
        if not table.is_floating_point():
            raise TypeError(f"{name} has dtype {table.dtype}; it must be floating-point")
        check_device(name, table, q)
    if cos.shape[0] < room:
        raise ValueError(f"rotary_cos has {cos.shape[0]} positions, but the cache holds {room}")
    if 2 * cos.shape[1] > q.shape[-1]:
        raise ValueError(f"rotary_cos turns {2 * cos.shape[1]} columns, but q has {q.shape[-1]}")
    return cos, sin


def rotated(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    starts: Tensor,
    new_rows: int,
    *,
    advance: bool,
    interleaved: bool,
) -> Tensor:
    """Turns x (B, S, H, D) in float32. Row i is at `starts` + i, or without `advance` `starts`.

    The tables cover the cache, so a new row outside them makes its sequence NaN in `attention`.
    A query that comes after the new rows and lies outside them becomes NaN here.
    """
    positions = starts[:, None]
    if advance:
        positions = positions + torch.arange(x.shape[1], device=x.device)
    inside = positions.clamp(0, cos.shape[0] - 1)
    cos, sin = (table[inside].unsqueeze(2).float() for table in (cos, sin))
    if advance and x.shape[1] > new_rows:
        cos = cos.masked_fill((inside != positions)[..., None, None], math.nan)
    half = cos.shape[-1]
    if interleaved:
        real, imaginary = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    else:
        real, imaginary = slice(0, half), slice(half, 2 * half)
    a, b, result = x[..., real], x[..., imaginary], x.clone()
    result[..., real] = a * cos - b * sin
    result[..., imaginary] = a * sin + b * cos
    return result
