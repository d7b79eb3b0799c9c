"""The shapes of the attention workloads, and tensors for them."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Shape:
    """A dense batch has `batch` and `seq`, a varlen one `lengths`."""

    what: str
    heads: int
    kv_heads: int
    d: int
    causal: bool
    batch: int = 0
    seq: int = 0
    lengths: Sequence[int] = ()
    queries: int | None = None  # Of a dense batch with no mask. Default: `seq`.
    dv: int | None = None
    window_left: int | None = None  # Of a causal mask.
    dtype: str | None = None
    # `attention_checks.like` is the only check that knows of these two.
    dropout: float = 0.0
    bias: str | None = None  # "additive", "boolean" or "padding". Not of a causal or varlen batch.

    @property
    def key_lengths(self) -> Sequence[int]:
        return self.lengths or [self.seq] * self.batch

    @property
    def starts(self) -> list[int]:
        """Of a varlen batch: each sequence's first row, then the end."""
        return [0, *itertools.accumulate(self.lengths)]

    @property
    def mask(self) -> dict[str, Any]:
        """As options of `instride.attention`."""
        window = {} if self.window_left is None else {"window": (self.window_left, None)}
        return {"causal": self.causal, **window}

    def operations(self, direction: str) -> int:
        """A multiplication and an addition for each column of each pair that the mask keeps.

        Forward has two GEMMs. Backward counts five, however many a kernel does.
        """
        pairs = 0
        for keys in self.key_lengths:
            reach = keys if self.window_left is None else min(keys, self.window_left + 1)
            hidden = reach * (reach - 1) // 2 if self.causal else 0
            pairs += (self.queries or keys) * reach - hidden
        d, dv = self.d, self.dv or self.d
        return 2 * pairs * self.heads * (d + dv if direction == "forward" else 3 * d + 2 * dv)


def shapes(device: str) -> dict[str, Shape]:
    table = json.loads((resources.files(__package__) / "attention.json").read_text())
    return {name: Shape(**fields) for name, fields in table[device].items()}


@dataclass(frozen=True)
class Inputs:
    shape: Shape
    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor
    cu_seqlens: Tensor | None
    bias: Tensor | None = None

    @property
    def options(self) -> dict[str, Any]:
        """Of `instride.attention`."""
        dropout = self.shape.dropout or None
        others = {"cu_seqlens_q": self.cu_seqlens, "bias": self.bias, "dropout": dropout}
        return self.shape.mask | {name: x for name, x in others.items() if x is not None}

    @classmethod
    def random(cls, shape: Shape, device: torch.device, dtype: torch.dtype) -> "Inputs":
        generator = torch.Generator(device).manual_seed(0)

        def normal(seq: int, heads: int, size: int) -> Tensor:
            rows = (sum(shape.lengths),) if shape.lengths else (shape.batch, seq)
            return torch.randn(*rows, heads, size, generator=generator, device=device, dtype=dtype)

        return cls(
            shape,
            normal(shape.queries or shape.seq, shape.heads, shape.d),
            normal(shape.seq, shape.kv_heads, shape.d),
            normal(shape.seq, shape.kv_heads, shape.dv or shape.d),
            normal(shape.queries or shape.seq, shape.heads, shape.dv or shape.d),
            torch.tensor(shape.starts, dtype=torch.int32, device=device) if shape.lengths else None,
            _bias(shape, generator, dtype) if shape.bias else None,
        )

    def stored(self, layout: str) -> "Inputs":
        """The same values, as views of "compact", "fused" or "head-major" storage."""
        q, k, v, dout = self.q, self.k, self.v, self.dout
        if layout == "head-major":
            q, k, v, dout = (
                x.transpose(-2, -3).contiguous().transpose(-2, -3) for x in (q, k, v, dout)
            )
        elif layout == "fused" and self.shape.queries is None:
            q, k, v = _fused(q, k, v)
        elif layout == "fused":
            k, v = _fused(k, v)
        return replace(self, q=q, k=k, v=v, dout=dout)

    def sequence(self, x: Tensor, index: int) -> Tensor:
        """One sequence of a tensor like q, k or v, as a dense batch of one."""
        if self.cu_seqlens is None:
            return x[index : index + 1]
        begin, end = self.shape.starts[index : index + 2]
        return x[None, begin:end]


def _bias(shape: Shape, generator: torch.Generator, dtype: torch.dtype) -> Tensor:
    """One for each head, a mask for each sequence, or one that hides each sequence's last keys."""
    scores, device = (shape.queries or shape.seq, shape.seq), generator.device
    if shape.bias == "additive":
        return torch.randn(1, shape.heads, *scores, generator=generator, device=device, dtype=dtype)
    if shape.bias == "boolean":
        return torch.rand(shape.batch, 1, *scores, generator=generator, device=device) < 0.75
    used = torch.linspace(shape.seq, shape.seq / 2, shape.batch, device=device)
    return torch.arange(shape.seq, device=device) < used.view(-1, 1, 1, 1)


def _fused(*tensors: Tensor) -> list[Tensor]:
    """Views of one buffer with each token's rows side by side, as a projection writes them."""
    flat = [x.flatten(-2) for x in tensors]
    parts = torch.cat(flat, dim=-1).split_with_sizes([x.shape[-1] for x in flat], dim=-1)
    return [part.view(x.shape) for part, x in zip(parts, tensors, strict=True)]
