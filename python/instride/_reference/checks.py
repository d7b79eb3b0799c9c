"""The accuracy rule.

Against float64, an output's largest error may be twice that of the plain formula evaluated in the
input type (the baseline), plus one rounding of the largest output. A gradient's may be three times.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .blocks import Call
from .formulas import EXACT, Precision, backward, forward, zero_gradients
from .noise import gradient_noise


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
    call = Call(q, k, v, **options)
    exact_out, exact_lse = forward(call, EXACT)
    plain_out, plain_lse = forward(call, Precision(q.dtype))
    out_baseline, lse_baseline = _distance(plain_out, exact_out), _distance(plain_lse, exact_lse)

    # Where the baseline overflows, it is evaluated again with the same precision and no limit on
    # the exponent. At such logits rounding can change the winning key, so a row's error there
    # excuses that row of `out` alone.
    overflowed = lse_baseline.isinf() | out_baseline.isinf().any(-1).transpose(-1, -2)
    if overflowed.any():
        wide_out, wide_lse = forward(call, Precision(q.dtype, wide=True))
        rows = _by_row(overflowed)
        out_excuse = _distance(wide_out, exact_out).amax(-1, keepdim=True).where(rows, 0)
        lse_excuse = _distance(wide_lse, exact_lse).where(overflowed, 0).max() * overflowed
        out_baseline = out_excuse.maximum(_largest(out_baseline.masked_fill(rows, 0)))
        lse_baseline = lse_excuse.maximum(_largest(lse_baseline.masked_fill(overflowed, 0)))
    else:
        out_baseline, lse_baseline = _largest(out_baseline), _largest(lse_baseline)

    infinite = exact_lse.isinf()
    outputs = [_Output("out", out, q.dtype, exact_out, out_baseline, _by_row(infinite))]
    if lse is not None:
        outputs.append(_Output("lse", lse, torch.float32, exact_lse, lse_baseline, infinite))
    errors = _judge(outputs, 2, slack)
    return Errors(errors[0], None if lse is None else errors[1])


def check_gradients(
    gradients: Mapping[str, Tensor],
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    dlse: Tensor | None = None,
    slack: float = 1,
    **options: Any,
) -> dict[str, Error]:
    """Raises AssertionError unless the gradients meet the accuracy rule.

    `gradients` has any of the keys "q", "k", "v", "sinks" and "bias". Elements that no kept score
    reaches must be exactly 0. No other element's limit is below its `gradient_noise`.
    """
    call = Call(q, k, v, **options)
    reached = zero_gradients(call)
    if not gradients or not gradients.keys() <= reached.keys():
        raise ValueError(f"gradients has the keys {list(gradients)}; choose from {list(reached)}")
    if "sinks" in reached:
        reached["sinks"].fill_(1)
    exact = backward(call, EXACT, dout, dlse, reached)
    plain = backward(call, Precision(q.dtype), dout, dlse)
    baselines = {name: _largest(_distance(plain[name], exact[name])) for name in gradients}
    if torch.stack(list(baselines.values())).isinf().any():  # It overflowed.
        plain = backward(call, Precision(q.dtype, wide=True), dout, dlse)
        baselines = {name: _largest(_distance(plain[name], exact[name])) for name in gradients}

    outputs = [
        _Output(
            f"d{name}",
            gradient,
            getattr(call, name).dtype,
            exact[name],
            baselines[name],
            reached[name] == 0,
        )
        for name, gradient in gradients.items()
    ]
    try:
        return dict(zip(gradients, _judge(outputs, 3, slack), strict=True))
    except AssertionError:
        noise = gradient_noise(call, dout, dlse)  # A third pass, so only when it could matter.
    outputs = [replace(x, least_limit=noise[n]) for x, n in zip(outputs, gradients, strict=True)]
    return dict(zip(gradients, _judge(outputs, 3, slack), strict=True))


@dataclass(frozen=True)
class _Output:
    name: str
    result: Tensor
    dtype: torch.dtype
    exact: Tensor
    # These broadcast to `exact`.
    baseline: Tensor
    must_match: Tensor
    least_limit: Tensor | None = None

    def limit(self, factor: float) -> Tensor:
        info = torch.finfo(self.dtype)
        rounding = info.eps * _largest(self.exact.nan_to_num(0, 0, 0).abs()).clamp(min=info.tiny)
        limit = factor * self.baseline + rounding
        if self.least_limit is not None:
            limit = limit.maximum(self.least_limit)
        return limit.expand(self.exact.shape).masked_fill(self.must_match, 0)


def _judge(outputs: list[_Output], factor: float, slack: float) -> list[Error]:
    """Reads all the figures from the device at once."""
    figures, evidence = [], []
    for x in outputs:
        if x.result.shape != x.exact.shape or x.result.dtype != x.dtype:
            raise AssertionError(
                f"{x.name} is {x.result.dtype} {tuple(x.result.shape)}; "
                f"expected {x.dtype} {tuple(x.exact.shape)}"
            )
        error, limit = _distance(x.result, x.exact), slack * x.limit(factor)
        wrong = (error > limit) | error.isinf()
        figures += [*map(_largest, (error, x.baseline, limit)), wrong.sum().double()]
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


def _by_row(statistic: Tensor) -> Tensor:
    """Views a tensor shaped like lse so that it broadcasts against out."""
    return statistic.transpose(-1, -2).unsqueeze(-1)


def _distance(result: Tensor, exact: Tensor) -> Tensor:
    """|result - exact|: zero between equal infinities, and infinite at a NaN."""
    result = result.detach().double()
    distance = (result - exact).abs().nan_to_num(nan=math.inf, posinf=math.inf)
    return distance.masked_fill(result == exact, 0)


def _largest(x: Tensor) -> Tensor:
    return x.max() if x.numel() else x.new_zeros(())
