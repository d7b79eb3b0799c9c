"""The accuracy rule.

Against float64, an output's largest error may be twice that of the plain formula evaluated in the
input type (the baseline), plus one rounding of the largest output. A gradient's may be three times.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Error:
    """One output's largest error, with the baseline's and the limit that follows from it."""

    largest: float
    baseline: float
    limit: float

    def __str__(self) -> str:
        return f"{self.largest:.3g} (plain formula {self.baseline:.3g}, limit {self.limit:.3g})"


@dataclass(frozen=True)
class Output:
    name: str
    result: Tensor
    dtype: torch.dtype
    exact: Tensor
    # These broadcast to `exact`.
    baseline: Tensor
    must_match: Tensor
    least_limit: Tensor | None = None
    sum_error: float = 0  # Also allowed, as a share of the largest output.

    def limit(self, factor: float) -> Tensor:
        info = torch.finfo(self.dtype)
        size = largest(self.exact.nan_to_num(0, 0, 0).abs()).clamp(min=info.tiny)
        limit = factor * self.baseline + (info.eps + self.sum_error) * size
        if self.least_limit is not None:
            limit = limit.maximum(self.least_limit)
        return limit.expand(self.exact.shape).masked_fill(self.must_match, 0)


def judge(outputs: list[Output], factor: float, slack: float) -> list[Error]:
    """Reads all the figures from the device at once."""
    figures, evidence = [], []
    for x in outputs:
        if x.result.shape != x.exact.shape or x.result.dtype != x.dtype:
            raise AssertionError(
                f"{x.name} is {x.result.dtype} {tuple(x.result.shape)}; "
                f"expected {x.dtype} {tuple(x.exact.shape)}"
            )
        error, limit = distance(x.result, x.exact), slack * x.limit(factor)
        wrong = (error > limit) | error.isinf()
        figures += [*map(largest, (error, x.baseline, limit)), wrong.sum().double()]
        evidence.append((wrong, limit))

    errors = []
    rows = torch.stack(figures).view(-1, 4).tolist()
    for x, (wrong, limit), (*sizes, failures) in zip(outputs, evidence, rows, strict=True):
        errors.append(Error(*sizes))
        if failures:
            at = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{x.name} has error {errors[-1]}: {int(failures)} of {wrong.numel()} elements "
                f"are wrong, first {x.name}{list(at)} = {x.result[at].item():.9g}, "
                f"expected {x.exact[at].item():.9g} within {limit[at].item():.3g}"
            )
    return errors


def take_nans(x: Output, must: Tensor, may: Tensor) -> Output:
    """Requires NaN where it `must` be, and leaves the NaN that `may` be out of the judgement."""
    if x.result.shape != x.exact.shape or not may.any():
        return x
    nans = x.result.isnan()
    if (numbers := must & ~nans).any():
        at = tuple(numbers.nonzero()[0].tolist())
        raise AssertionError(f"{x.name}{list(at)} = {x.result[at].item():.9g}, expected NaN")
    excused = may & nans
    return replace(
        x, result=x.result.masked_fill(excused, 0), exact=x.exact.masked_fill(excused, 0)
    )


def distance(result: Tensor, exact: Tensor) -> Tensor:
    """|result - exact|: zero between equal infinities, and infinite at a NaN."""
    result = result.detach().double()
    gap = (result - exact).abs().nan_to_num(nan=math.inf, posinf=math.inf)
    return gap.masked_fill(result == exact, 0)


def largest(x: Tensor) -> Tensor:
    return x.max() if x.numel() else x.new_zeros(())
