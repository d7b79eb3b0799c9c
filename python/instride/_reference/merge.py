"""Merging two partial results of attention, and the accuracy rule for it.

The baseline is the formula in float32, rounded once to each result's type.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .formulas import by_row
from .rule import Error, Output, distance, judge, largest


def check_merge(
    results: Sequence[Tensor], parts: Sequence[Tensor], out_dtype: torch.dtype, slack: float = 1
) -> list[Error]:
    """Raises AssertionError unless (out, lse) is the merge of (out_a, lse_a, out_b, lse_b)."""
    exact, plain = (merge(parts, dtype) for dtype in (torch.float64, torch.float32))
    empty = exact[1] == -math.inf
    types, empties = (out_dtype, torch.float32), (by_row(empty), empty)
    return judge(
        list(map(output_of, ("out", "lse"), results, types, exact, plain, empties)), 2, slack
    )


def output_of(
    name: str, result: Tensor, dtype: torch.dtype, exact: Tensor, plain: Tensor, empty: Tensor
) -> Output:
    return Output(name, result, dtype, exact, largest(distance(plain.to(dtype), exact)), empty)


def weighted(x: Tensor, lse_part: Tensor, lse: Tensor) -> Tensor:
    """`x`, which is like out, times a part's share of each row."""
    weight = by_row((lse_part.to(x.dtype) - lse.to(x.dtype)).exp())
    return (weight * x).masked_fill(by_row(lse_part == -math.inf), 0)


@torch.no_grad()
def merge(parts: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    out_a, lse_a, out_b, lse_b = (x.to(dtype) for x in parts)
    lse = torch.logaddexp(lse_a, lse_b)
    return weighted(out_a, lse_a, lse) + weighted(out_b, lse_b, lse), lse
