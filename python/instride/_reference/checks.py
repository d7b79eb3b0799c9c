"""Applies the accuracy rule to attention and its gradients."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from .blocks import Call
from .formulas import EXACT, Precision, backward, by_row, forward, zero_gradients
from .noise import gradient_noise
from .rule import Error, Output, distance, judge, largest


def check_forward(call: Call, out: Tensor, lse: Tensor | None, slack: float = 1) -> list[Error]:
    """Raises AssertionError unless `out`, and `lse` if given, meet the accuracy rule.

    `slack` multiplies the limits, for other libraries, which do not promise the rule. Rows that bad
    offsets, lengths or pages govern must be NaN.
    """
    exact_out, exact_lse = forward(call, EXACT)
    plain_out, plain_lse = forward(call, Precision(call.q.dtype))
    out_baseline, lse_baseline = distance(plain_out, exact_out), distance(plain_lse, exact_lse)

    # Where the baseline overflows, it is evaluated again with the same precision and no limit on
    # the exponent. At such logits rounding can change the winning key, so a row's error there
    # excuses that row of `out` alone.
    overflowed = lse_baseline.isinf() | out_baseline.isinf().any(-1).transpose(-1, -2)
    if overflowed.any():
        wide_out, wide_lse = forward(call, Precision(call.q.dtype, wide=True))
        rows = by_row(overflowed)
        out_excuse = distance(wide_out, exact_out).amax(-1, keepdim=True).where(rows, 0)
        lse_excuse = distance(wide_lse, exact_lse).where(overflowed, 0).max() * overflowed
        out_baseline = out_excuse.maximum(largest(out_baseline.masked_fill(rows, 0)))
        lse_baseline = lse_excuse.maximum(largest(lse_baseline.masked_fill(overflowed, 0)))
    else:
        out_baseline, lse_baseline = largest(out_baseline), largest(lse_baseline)

    infinite = exact_lse.isinf()
    outputs = [Output("out", out, call.q.dtype, exact_out, out_baseline, by_row(infinite))]
    if lse is not None:
        outputs.append(Output("lse", lse, torch.float32, exact_lse, lse_baseline, infinite))
    return judge([call.without_nans(x) for x in outputs], 2, slack)


def check_backward(
    call: Call,
    gradients: Mapping[str, Tensor],
    dout: Tensor,
    dlse: Tensor | None = None,
    out: Tensor | None = None,
    slack: float = 1,
) -> dict[str, Error]:
    """Raises AssertionError unless the gradients meet the accuracy rule.

    `gradients` has any of the keys "q", "k", "v", "sinks" and "bias". Elements that no kept score
    reaches must be exactly 0. No other element's limit is below its `gradient_noise`. `out` is
    the one that backward read, if that is known.
    """
    reached = zero_gradients(call)
    if not gradients or not gradients.keys() <= reached.keys():
        raise ValueError(f"gradients has the keys {list(gradients)}; choose from {list(reached)}")
    if "sinks" in reached:
        reached["sinks"].fill_(1)
    exact = backward(call, EXACT, dout, dlse, reached)
    plain = backward(call, Precision(call.q.dtype), dout, dlse)
    baselines = {name: largest(distance(plain[name], exact[name])) for name in gradients}
    if torch.stack(list(baselines.values())).isinf().any():  # It overflowed.
        plain = backward(call, Precision(call.q.dtype, wide=True), dout, dlse)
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
    outputs = [call.without_nans(x) for x in outputs]
    try:
        return dict(zip(gradients, judge(outputs, 3, slack), strict=True))
    except AssertionError:
        noise = gradient_noise(call, dout, dlse, out)  # A third pass, so only when it matters.
    outputs = [replace(x, least_limit=noise[n]) for x, n in zip(outputs, gradients, strict=True)]
    return dict(zip(gradients, judge(outputs, 3, slack), strict=True))
