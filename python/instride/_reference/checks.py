"""Applies the accuracy rule to attention and its gradients."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .blocks import Call
from .formulas import EXACT, Precision, backward, by_row, forward, zero_gradients
from .noise import gradient_noise
from .rule import Error, Output, distance, judge, largest, take_nans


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

    `slack` multiplies the limits, for other libraries, which do not promise the rule. Rows that bad
    offsets, lengths or pages govern must be NaN.
    """
    call = Call(q, k, v, **options)
    exact_out, exact_lse = forward(call, EXACT)
    plain_out, plain_lse = forward(call, Precision(q.dtype))
    out_baseline, lse_baseline = distance(plain_out, exact_out), distance(plain_lse, exact_lse)

    # Where the baseline overflows, it is evaluated again with the same precision and no limit on
    # the exponent. At such logits rounding can change the winning key, so a row's error there
    # excuses that row of `out` alone.
    overflowed = lse_baseline.isinf() | out_baseline.isinf().any(-1).transpose(-1, -2)
    if overflowed.any():
        wide_out, wide_lse = forward(call, Precision(q.dtype, wide=True))
        rows = by_row(overflowed)
        out_excuse = distance(wide_out, exact_out).amax(-1, keepdim=True).where(rows, 0)
        lse_excuse = distance(wide_lse, exact_lse).where(overflowed, 0).max() * overflowed
        out_baseline = out_excuse.maximum(largest(out_baseline.masked_fill(rows, 0)))
        lse_baseline = lse_excuse.maximum(largest(lse_baseline.masked_fill(overflowed, 0)))
    else:
        out_baseline, lse_baseline = largest(out_baseline), largest(lse_baseline)

    infinite = exact_lse.isinf()
    must, may = call.nan_queries()
    outputs = [Output("out", out, q.dtype, exact_out, out_baseline, by_row(infinite))]
    outputs[0] = take_nans(outputs[0], must, may)
    if lse is not None:
        output = Output("lse", lse, torch.float32, exact_lse, lse_baseline, infinite)
        outputs.append(take_nans(output, must[..., 0].mT, may[..., 0].mT))
    errors = judge(outputs, 2, slack)
    return Errors(errors[0], None if lse is None else errors[1])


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
    """Raises AssertionError unless the gradients meet the accuracy rule.

    `gradients` has any of the keys "q", "k", "v", "sinks" and "bias". Elements that no kept score
    reaches must be exactly 0. No other element's limit is below its `gradient_noise`. `out` is
    the one that backward read, if that is known.
    """
    call = Call(q, k, v, **options)
    reached = zero_gradients(call)
    if not gradients or not gradients.keys() <= reached.keys():
        raise ValueError(f"gradients has the keys {list(gradients)}; choose from {list(reached)}")
    if "sinks" in reached:
        reached["sinks"].fill_(1)
    exact = backward(call, EXACT, dout, dlse, reached)
    plain = backward(call, Precision(q.dtype), dout, dlse)
    baselines = {name: largest(distance(plain[name], exact[name])) for name in gradients}
    if torch.stack(list(baselines.values())).isinf().any():  # It overflowed.
        plain = backward(call, Precision(q.dtype, wide=True), dout, dlse)
        baselines = {name: largest(distance(plain[name], exact[name])) for name in gradients}

    outputs = [
        Output(
            f"d{name}",
            gradient,
            getattr(call, name).dtype,
            exact[name],
            baselines[name],
            reached[name] == 0,
        )
        for name, gradient in gradients.items()
    ]
    nans = call.nan_gradients()
    outputs = [take_nans(x, nans[n], nans[n]) for x, n in zip(outputs, gradients, strict=True)]
    try:
        return dict(zip(gradients, judge(outputs, 3, slack), strict=True))
    except AssertionError:
        noise = gradient_noise(call, dout, dlse, out)  # A third pass, so only when it matters.
    outputs = [replace(x, least_limit=noise[n]) for x, n in zip(outputs, gradients, strict=True)]
    return dict(zip(gradients, judge(outputs, 3, slack), strict=True))
