"""The plain formulas in PyTorch, and the accuracy rule that judges results against them.

Against float64, an output's largest error may be twice that of the plain formula evaluated in the
input type (the baseline), plus one rounding of the largest output.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Scores held at once. A GPU takes more, because there the launches are what costs time.
_CPU_SCORES = 1 << 22
_GPU_SCORES = 1 << 26


@dataclass(frozen=True)
class Error:
    """One output's largest error, with the baseline's and the limit that follows from it."""

    largest: float
    baseline: float
    limit: float

    def __str__(self) -> str:
        return f"{self.largest:.3g} (plain formula {self.baseline:.3g}, limit {self.limit:.3g})"


@dataclass(frozen=True)
class Errors:
    out: Error
    lse: Error | None

    def __str__(self) -> str:
        return f"out {self.out}" + (f", lse {self.lse}" if self.lse else "")


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, dtype: torch.dtype, **options: Any
) -> tuple[Tensor, Tensor]:
    """Returns (out, lse), both in `dtype`, for the options of `instride.attention`."""
    return _attention(q, k, v, dtype, lambda x: x, **options)


def check_attention(
    out: Tensor,
    lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    slack: float = 1,
    **options: Any,
) -> Errors:
    """Raises AssertionError unless `out`, and `lse` if given, meet the accuracy rule.

    `slack` multiplies the limits, for other libraries, which do not promise the rule.
    """
    exact_out, exact_lse = attention(q, k, v, dtype=torch.float64, **options)
    plain_out, plain_lse = attention(q, k, v, dtype=q.dtype, **options)
    out_baseline, lse_baseline = _distance(plain_out, exact_out), _distance(plain_lse, exact_lse)

    # Where the baseline overflows, it is evaluated again with the same precision and no limit on
    # the exponent. At such logits rounding can change the winning key, so a row's error there
    # excuses that row of `out` alone.
    overflowed = lse_baseline.isinf() | out_baseline.isinf().any(-1).transpose(-1, -2)
    out_excuse = lse_excuse = None
    if overflowed.any():
        wide_out, wide_lse = _attention(q, k, v, torch.float64, _rounder(q.dtype), **options)
        rows = _by_row(overflowed)
        out_excuse = _distance(wide_out, exact_out).amax(-1, keepdim=True).where(rows, 0)
        lse_excuse = _distance(wide_lse, exact_lse).where(overflowed, 0).max() * overflowed
        out_baseline = out_baseline.masked_fill(rows, 0)
        lse_baseline = lse_baseline.masked_fill(overflowed, 0)

    infinite = exact_lse.isinf()
    no_weight = _by_row(infinite)
    out_error = _judge("out", out, q.dtype, exact_out, out_baseline, out_excuse, no_weight, slack)
    if lse is None:
        return Errors(out_error, None)
    return Errors(
        out_error,
        _judge("lse", lse, torch.float32, exact_lse, lse_baseline, lse_excuse, infinite, slack),
    )


def _by_row(statistic: Tensor) -> Tensor:
    """Views a tensor shaped like lse so that it broadcasts against out."""
    return statistic.transpose(-1, -2).unsqueeze(-1)


def _distance(result: Tensor, exact: Tensor) -> Tensor:
    """|result - exact|: zero between equal infinities, and infinite at a NaN."""
    result = result.detach().double()
    distance = (result - exact).abs().nan_to_num(nan=math.inf, posinf=math.inf)
    return distance.masked_fill(result == exact, 0)


def _rounder(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """Rounds float64 values to as many significant bits as `dtype` has."""

    def rounded(x: Tensor) -> Tensor:
        fraction, exponent = torch.frexp(x)
        return fraction.to(dtype).double() * torch.exp2(exponent.double())

    return rounded


def _judge(
    name: str,
    result: Tensor,
    dtype: torch.dtype,
    exact: Tensor,
    baseline: Tensor,
    excuse: Tensor | None,
    must_match: Tensor,
    slack: float,
) -> Error:
    if result.shape != exact.shape or result.dtype != dtype:
        raise AssertionError(
            f"{name} is {result.dtype} {tuple(result.shape)}; expected {dtype} {tuple(exact.shape)}"
        )
    if exact.numel() == 0:
        return Error(0.0, 0.0, 0.0)

    info = torch.finfo(dtype)
    rounding = info.eps * exact.nan_to_num(0, 0, 0).abs().max().clamp(min=info.tiny)
    worst_baseline = baseline.max() if excuse is None else excuse.maximum(baseline.max())
    limit = slack * (2 * worst_baseline + rounding).expand(exact.shape).masked_fill(must_match, 0)
    error = _distance(result, exact)
    wrong = (error > limit) | error.isinf()
    largest, plain, allowed, failures = torch.stack(
        [error.max(), worst_baseline.max(), limit.max(), wrong.sum().double()]
    ).tolist()
    figures = Error(largest, plain, allowed)
    if failures:
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{name} has error {figures}: {int(failures)} of {exact.numel()} elements are wrong, "
            f"first {name}{list(at)} = {result[at].item():.9g}, "
            f"expected {exact[at].item():.9g} within {limit[at].item():.3g}"
        )
    return figures


def _used_rows(x: Tensor, offsets: Tensor | None, lengths: Tensor | None) -> list[slice]:
    """The rows of each sequence in `x` (B, S, H, D), clamped as the engines clamp them."""
    rows = x.shape[1]
    if offsets is None:
        spans = [(0, rows)] * x.shape[0]
    else:
        edges = [min(max(edge, 0), rows) for edge in offsets.tolist()]
        spans = [(edges[i], max(edges[i : i + 2])) for i in range(len(edges) - 1)]
    used = [rows] * len(spans) if lengths is None else lengths.tolist()
    return [
        slice(begin, min(begin + max(length, 0), end))
        for (begin, end), length in zip(spans, used, strict=True)
    ]


def _runs(queries: list[slice], keys: list[slice], packed: bool) -> Iterator[slice]:
    """Groups neighbours of a dense batch that have equal lengths, to evaluate them together."""
    first = 0
    for end in range(1, len(queries) + 1):
        last = packed or end == len(queries)
        if last or (queries[end], keys[end]) != (queries[first], keys[first]):
            yield slice(first, end)
            first = end


@torch.no_grad()
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dtype: torch.dtype,
    rounded: Callable[[Tensor], Tensor],
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] = (None, None),
    align: str = "bottom_right",
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    # These three do not change the values.
    deterministic: bool = False,
    return_lse: bool = False,
    engine: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Slices out what each block of rows sees, so that unused memory is never read."""
    packed = cu_seqlens_q is not None
    if packed:
        q, k, v = q[None], k[None], v[None]
    queries = _used_rows(q, cu_seqlens_q, seqlens_q)
    keys = _used_rows(k, cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k, seqlens_k)
    heads = q.shape[2]
    if bias is not None:
        bias = bias[(None,) * (4 - bias.dim())].expand(len(queries), heads, -1, -1)
    if alibi_slopes is not None:
        alibi_slopes = alibi_slopes.expand(len(queries), heads)
    reach = q.shape[1] + k.shape[1]
    left, right = (reach if side is None else min(side, reach) for side in window)
    formula = _Formula(
        dtype,
        rounded,
        q.shape[3] ** -0.5 if scale is None else scale,
        softcap,
        left,
        0 if causal else right,
        sinks,
    )

    out = q.new_zeros((*q.shape[:3], v.shape[3]), dtype=dtype)
    lse = q.new_full((q.shape[0], heads, q.shape[1]), -math.inf, dtype=dtype)
    for run in _runs(queries, keys, packed):
        batch = slice(0, 1) if packed else run
        rows, columns = queries[run.start], keys[run.start]
        q_run, k_run, v_run = (
            x.transpose(1, 2).to(dtype).contiguous()
            for x in (q[batch, rows], k[batch, columns], v[batch, columns])
        )
        count, _, q_length, _ = q_run.shape
        k_length = k_run.shape[2]
        diagonal = 0 if align == "top_left" else k_length - q_length
        budget = _GPU_SCORES if q.is_cuda else _CPU_SCORES
        step = max(1, budget // max(1, count * heads * k_length))
        for first in range(0, q_length, step):
            block = slice(first, min(first + step, q_length))
            block_out, block_lse = formula.evaluate(
                q_run,
                k_run,
                v_run,
                block,
                diagonal,
                None if bias is None else bias[run],
                None if alibi_slopes is None else alibi_slopes[run],
            )
            out[batch, rows][:, block] = block_out.transpose(1, 2)
            lse[batch, :, rows][:, :, block] = block_lse
    return (out[0], lse[0]) if packed else (out, lse)


@dataclass(frozen=True)
class _Formula:
    dtype: torch.dtype
    rounded: Callable[[Tensor], Tensor]
    scale: float
    softcap: float | None
    left: int
    right: int
    sinks: Tensor | None

    def evaluate(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rows: slice,
        diagonal: int,
        bias: Tensor | None,
        slopes: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """`rows` of (out, lse), for sequences of equal lengths in (B, H, S, D) tensors."""
        rounded = self.rounded
        begin, end = (
            min(max(edge + diagonal, 0), k.shape[2])
            for edge in (rows.start - self.left, rows.stop + self.right)
        )
        q, k, v = q[:, :, rows], k[:, :, begin:end], v[:, :, begin:end]
        i = torch.arange(rows.start, rows.stop, device=q.device)
        j = torch.arange(begin, end, device=q.device)
        ahead = j - (i + diagonal)[:, None]

        x = rounded(rounded(_grouped_product(q, k.transpose(2, 3))) * self.scale)
        if self.softcap:
            x = rounded(rounded(torch.tanh(rounded(x / self.softcap))) * self.softcap)
        if slopes is not None:
            penalty = slopes.double()[:, :, None, None] * ahead.abs()
            x = rounded(x - rounded(penalty.to(self.dtype)))
        hidden = (ahead < -self.left) | (ahead > self.right)
        if bias is not None and j.numel():
            last_query, last_key = bias.shape[2] - 1, bias.shape[3] - 1
            bias = bias[:, :, i.clamp(max=last_query)[:, None], j.clamp(max=last_key)]
            if bias.dtype == torch.bool:
                hidden = hidden | ~bias
            else:
                x = rounded(x + rounded(bias.to(self.dtype)))
        x = x.masked_fill(hidden, -math.inf)
        if self.sinks is not None:
            sinks = rounded(self.sinks.to(self.dtype))[:, None, None]
            x = torch.cat([x, sinks.expand(*x.shape[:3], 1)], dim=-1)

        lse = rounded(torch.logsumexp(x, dim=-1))
        p = rounded(torch.softmax(x, dim=-1))[..., : end - begin]
        p = p.masked_fill(lse.isinf()[..., None], 0)
        return rounded(_grouped_product(p, v)), lse


def _grouped_product(a: Tensor, b: Tensor) -> Tensor:
    """(B, H, M, K) @ (B, Hk, K, N), with each head of `b` shared by H / Hk heads of `a`."""
    batch, heads, rows, inner = a.shape
    stacked = a.reshape(batch, b.shape[1], heads // b.shape[1] * rows, inner)
    return (stacked @ b).view(batch, heads, rows, b.shape[3])
