"""The rounding noise that every backward kernel leaves in the gradients.

The plain formula can be exact by luck: with one key it subtracts two equal roundings and gets
dq = 0, and a gradient of one or two elements is a small sample of its error. A kernel has no such
luck, for three reasons that follow from what it is given and not from how it is written:

- dO·V and dO·O are separate float32 sums. Each is off by about one float32 rounding of the size of
  its terms, and that remains when the two cancel.
- O arrives rounded to the input type. Where that O is at hand, its real error counts too.
- P is recomputed from a float32 LSE, so it is off by a factor of one float32 rounding of that LSE.

These are carried to each element of each gradient. One row's errors share their causes, so they
add up; different rows' are independent, so their squares do.
"""

import torch
from torch import Tensor

from .blocks import Call
from .formulas import EXACT, Backward, by_kv_head, over_rows, zero_gradients

_FLOAT32 = torch.finfo(torch.float32).eps


@torch.no_grad()
def gradient_noise(
    call: Call, dout: Tensor, dlse: Tensor | None, out: Tensor | None
) -> dict[str, Tensor]:
    squares = zero_gradients(call)
    kv_heads = call.k.shape[-2]
    for block in call.blocks():
        step = Backward(call, block, EXACT, dout, dlse)
        dout_size = _norm(step.dout)
        inexact_out = step.out.where(step.out != step.out.to(call.q.dtype), 0)
        in_delta = _FLOAT32 * (dout_size * _norm(step.out) + step.delta.abs())
        in_delta += torch.finfo(call.q.dtype).eps * _norm(step.dout * inexact_out)
        if out is not None:
            error = step.dout * (block.of_queries(out) - step.out)
            in_delta += error.sum(-1, keepdim=True).abs().nan_to_num(0, 0, 0)
        in_dp = _FLOAT32 * by_kv_head(dout_size, _norm(step.v).mT)
        in_p = (_FLOAT32 * (1 + step.lse.nan_to_num(0, 0, 0).abs())).clamp(max=1)
        in_dx = step.p * in_delta + step.p_dropped * in_dp + in_p * step.dx.abs()
        in_dx = in_dx.masked_fill(step.idle, 0)

        in_dz = in_dx * call.scale
        block.of_queries(squares["q"]).add_(by_kv_head(in_dz, step.k.abs()) ** 2)
        block.of_keys(squares["k"]).add_(over_rows(in_dz**2, step.q**2, kv_heads))
        in_p_dropped = in_p * step.p_dropped
        block.of_keys(squares["v"]).add_(over_rows(in_p_dropped**2, step.dout**2, kv_heads))
        if step.sink_p is not None:
            in_dsink = step.sink_p * (in_delta + in_p * step.delta.abs())
            squares["sinks"] += (in_dsink**2).sum((0, 2, 3))
        if "bias" in squares:
            block.add_to_bias(squares["bias"], in_dx, power=2)
    return {name: total.sqrt() for name, total in squares.items()}


def _norm(rows: Tensor) -> Tensor:
    return rows.square().sum(-1, keepdim=True).sqrt()
