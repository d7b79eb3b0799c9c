"""The plain formulas of attention and of its gradients, in any precision."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .blocks import Block, Call


@dataclass(frozen=True)
class Precision:
    """Calling it gives a result as an operation in `dtype` would leave it."""

    dtype: torch.dtype
    wide: bool = False  # As many significant bits as `dtype`, and the exponent of float64.

    @property
    def storage(self) -> torch.dtype:
        return torch.float64 if self.wide else self.dtype

    def __call__(self, x: Tensor) -> Tensor:
        x = x.to(self.storage)
        if not self.wide:
            return x
        fraction, exponent = torch.frexp(x)
        return fraction.to(self.dtype).double() * torch.exp2(exponent.double())


EXACT = Precision(torch.float64)


class Forward:
    """One block's forward pass, with the values that backward uses again."""

    def __init__(self, call: Call, block: Block, rounded: Precision) -> None:
        self.call, self.block, self.rounded = call, block, rounded
        self.q = rounded(block.of_queries(call.q))
        self.k, self.v = rounded(block.of_keys(call.k)), rounded(block.of_keys(call.v))

        x = rounded(rounded(by_kv_head(self.q, self.k.mT)) * call.scale)
        self.tanh = None
        if call.softcap:
            self.tanh = rounded(torch.tanh(rounded(x / call.softcap)))
            x = rounded(self.tanh * call.softcap)
        if block.penalty is not None:
            x = rounded(x - rounded(block.penalty))
        if block.bias is not None:
            x = rounded(x + rounded(block.bias))
        x = x.masked_fill(block.hidden, -math.inf)
        if call.sinks is not None:
            x = torch.cat([x, rounded(call.sinks)[:, None, None].expand(*x.shape[:3], 1)], dim=-1)

        self.lse = rounded(torch.logsumexp(x, dim=-1, keepdim=True))
        self.softmax = rounded(torch.softmax(x, dim=-1))  # With the sink's column, if there is one.
        self.p = self.softmax[..., : len(block.keys)].masked_fill(self.lse.isinf(), 0)
        self.p_dropped = self.after_dropout(self.p)
        self.out = rounded(by_kv_head(self.p_dropped, self.v))

    def after_dropout(self, x: Tensor) -> Tensor:
        if self.block.dropped is None:
            return x
        return self.rounded(x * self.call.gain).masked_fill(self.block.dropped, 0)


class Backward(Forward):
    """One block's gradients as far as the logits. What takes no part is 0, even if it was NaN."""

    def __init__(
        self, call: Call, block: Block, rounded: Precision, dout: Tensor, dlse: Tensor | None
    ) -> None:
        super().__init__(call, block, rounded)
        self.idle = block.hidden.expand(self.p.shape)  # The scores that take no part.
        if call.sinks is not None:
            self.idle = self.idle | (call.sinks == math.inf)[:, None, None]
        idle_rows = self.idle.all(-1, keepdim=True)
        self.q = self.q.masked_fill(idle_rows, 0)
        self.dout = rounded(block.of_queries(dout)).masked_fill(idle_rows, 0)

        summed_in = torch.promote_types(rounded.storage, torch.float32)  # As GEMMs are.
        self.delta = rounded((self.dout.to(summed_in) * self.out).sum(-1, keepdim=True))
        if dlse is not None:
            self.delta = rounded(self.delta - rounded(block.of_rows(dlse)))
        self.dp = self.after_dropout(rounded(by_kv_head(self.dout, self.v.mT)))
        self.dx = rounded(self.p * rounded(self.dp - self.delta)).masked_fill(self.idle, 0)
        # Where this precision overflows, NaN says so.
        self.dx = self.dx.masked_fill(self.lse.isinf() & ~idle_rows, math.nan)

        self.sink_p = None
        if call.sinks is not None:
            absent = (call.sinks == -math.inf)[:, None, None]
            self.sink_p = self.softmax[..., -1:].masked_fill(idle_rows, 1).masked_fill(absent, 0)
            self.delta = self.delta.masked_fill(absent & idle_rows, 0)


@torch.no_grad()
def forward(call: Call, rounded: Precision) -> tuple[Tensor, Tensor]:
    out = call.q.new_zeros((*call.q.shape[:-1], call.v.shape[-1]), dtype=rounded.storage)
    lse = call.q.new_full(call.lse_shape, -math.inf, dtype=rounded.storage)
    for block in call.blocks():
        step = Forward(call, block, rounded)
        block.of_queries(out).copy_(step.out)
        block.of_rows(lse).copy_(step.lse)
    return out, lse


@torch.no_grad()
def backward(
    call: Call,
    rounded: Precision,
    dout: Tensor,
    dlse: Tensor | None,
    reached: dict[str, Tensor] | None = None,
) -> dict[str, Tensor]:
    """`reached`, from `zero_gradients`, becomes positive wherever a score that takes part adds."""
    sums = zero_gradients(call)
    kv_heads = call.k.shape[-2]
    for block in call.blocks():
        step = Backward(call, block, rounded, dout, dlse)
        dz = step.dx
        if step.tanh is not None:
            dz = rounded(dz * rounded(1 - rounded(step.tanh**2))).masked_fill(step.idle, 0)
        block.of_queries(sums["q"]).add_(rounded(by_kv_head(dz, step.k)), alpha=call.scale)
        block.of_keys(sums["k"]).add_(rounded(over_rows(dz, step.q, kv_heads)), alpha=call.scale)
        block.of_keys(sums["v"]).add_(rounded(over_rows(step.p_dropped, step.dout, kv_heads)))
        if step.sink_p is not None:
            sums["sinks"] -= rounded(step.sink_p * step.delta).double().sum((0, 2, 3))
        if "bias" in sums:
            block.add_to_bias(sums["bias"], step.dx)
        if reached is not None:
            _mark(reached, block, ~step.idle, kv_heads)
    return {name: rounded(total) for name, total in sums.items()}


def _mark(reached: dict[str, Tensor], block: Block, active: Tensor, kv_heads: int) -> None:
    block.of_queries(reached["q"]).add_(active.any(-1, keepdim=True))
    seen = _stacked(active, kv_heads).any(2)[..., None]
    block.of_keys(reached["k"]).add_(seen)
    block.of_keys(reached["v"]).add_(seen)
    if "bias" in reached:
        block.add_to_bias(reached["bias"], active)


def zero_gradients(call: Call) -> dict[str, Tensor]:
    """In float64, for each input that has a gradient."""
    inputs = {"q": call.q, "k": call.k, "v": call.v, "sinks": call.sinks, "bias": call.bias}
    return {
        name: x.new_zeros(x.shape, dtype=torch.float64)
        for name, x in inputs.items()
        if x is not None and x.is_floating_point()
    }


def by_row(statistic: Tensor) -> Tensor:
    """Views a tensor shaped like lse so that it broadcasts against out."""
    return statistic.mT[..., None]


def by_kv_head(a: Tensor, b: Tensor) -> Tensor:
    """(B, H, M, K) @ (B, Hk, K, N), with each head of `b` shared by H / Hk heads of `a`."""
    return (_stacked(a, b.shape[1]) @ b).view(*a.shape[:3], b.shape[3])


def over_rows(a: Tensor, b: Tensor, kv_heads: int) -> Tensor:
    """(B, H, M, N) and (B, H, M, D) to (B, Hk, N, D): the sum over all rows of each KV head."""
    return _stacked(a, kv_heads).mT @ _stacked(b, kv_heads)


def _stacked(x: Tensor, kv_heads: int) -> Tensor:
    batch, heads, rows, columns = x.shape
    return x.reshape(batch, kv_heads, heads // kv_heads * rows, columns)
