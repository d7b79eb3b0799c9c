"""Merging two partial results of attention, and the accuracy rule for it.

The baseline is the formula in float32, rounded once to each result's type.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .formulas import by_row
from .rule import Error, Output, distance, judge, largest

_NAMES = ("out_a", "lse_a", "out_b", "lse_b")


def check_merge(
    results: Sequence[Tensor], parts: Sequence[Tensor], out_dtype: torch.dtype, slack: float = 1
) -> list[Error]:
    """Raises AssertionError unless (out, lse) is the merge of (out_a, lse_a, out_b, lse_b)."""
    exact, plain = (_forward(parts, dtype) for dtype in (torch.float64, torch.float32))
    empty = exact[1] == -math.inf
    types, empties = (out_dtype, torch.float32), (by_row(empty), empty)
    return judge(
        list(map(_output, ("out", "lse"), results, types, exact, plain, empties)), 2, slack
    )


def check_merge_gradients(
    gradients: Sequence[Tensor],
    parts: Sequence[Tensor],
    merged: Sequence[Tensor],
    dout: Tensor,
    dlse: Tensor | None,
) -> list[Error]:
    """`gradients` are those of `parts`. Where a part is empty they must be exactly 0."""
    exact = _backward(parts, _forward(parts, torch.float64), dout, dlse, torch.float64)
    plain = _backward(parts, merged, dout, dlse, torch.float32)
    empties = [x for lse in parts[1::2] for x in (by_row(lse == -math.inf), lse == -math.inf)]
    names, types = [f"d{name}" for name in _NAMES], [x.dtype for x in parts]
    return judge(list(map(_output, names, gradients, types, exact, plain, empties)), 3, 1)


def _output(
    name: str, result: Tensor, dtype: torch.dtype, exact: Tensor, plain: Tensor, empty: Tensor
) -> Output:
    return Output(name, result, dtype, exact, largest(distance(plain.to(dtype), exact)), empty)


def _weighted(x: Tensor, lse_part: Tensor, lse: Tensor) -> Tensor:
    """`x`, which is like out, times a part's share of each row."""
    weight = by_row((lse_part.to(x.dtype) - lse.to(x.dtype)).exp())
    return (weight * x).masked_fill(by_row(lse_part == -math.inf), 0)


@torch.no_grad()
def _forward(parts: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    out_a, lse_a, out_b, lse_b = (x.to(dtype) for x in parts)
    lse = torch.logaddexp(lse_a, lse_b)
    return _weighted(out_a, lse_a, lse) + _weighted(out_b, lse_b, lse), lse


@torch.no_grad()
def _backward(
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
        gradients += [_weighted(dout, lse_part, lse), _weighted(pull, lse_part, lse)[..., 0].mT]
    return gradients
