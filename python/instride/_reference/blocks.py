"""Cuts a call into blocks of scores. That bounds the memory, and leaves unused rows unread."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from .cache import decode, gather, room_of
from .dropout import as_float32, keep_mask
from .sequences import Side, spoiled_sequences

# Scores held at once. A GPU takes more, because there the launches are what costs time.
_CPU_SCORES = 1 << 22
_GPU_SCORES = 1 << 26


@dataclass(frozen=True)
class Block:
    """M queries of B sequences of equal lengths, and the N keys that they see."""

    sequences: slice
    # Where the block lies in the tensors.
    batch: slice
    query_rows: slice
    key_rows: slice
    # Positions from the sequences' start.
    queries: range
    keys: range
    # These broadcast to (B, H, M, N).
    hidden: Tensor
    penalty: Tensor | None  # ALiBi's, in float64.
    bias: Tensor | None  # A boolean one is part of `hidden`.
    dropped: Tensor | None

    def of_queries(self, x: Tensor) -> Tensor:
        """(B, H, M, D) of a tensor like q."""
        return self._dense(x, 4)[self.batch, self.query_rows].transpose(1, 2)

    def of_keys(self, x: Tensor) -> Tensor:
        """(B, Hk, N, D) of a tensor like k."""
        return self._dense(x, 4)[self.batch, self.key_rows].transpose(1, 2)

    def of_rows(self, x: Tensor) -> Tensor:
        """(B, H, M, 1) of a tensor like lse."""
        return self._dense(x, 3)[self.batch, :, self.query_rows, None]

    def add_to_bias(self, total: Tensor, x: Tensor, power: int = 1) -> None:
        """Adds each of (B, H, M, N) to the entry that its score reads in a tensor like the bias.

        What one row gives to one entry is summed first, and raised to `power`.
        """
        if not self.keys:
            return
        total = self._dense(total, 4)
        i, j = _entries(total, self.queries, self.keys)
        first, last = (min(key, total.shape[3] - 1) for key in (self.keys[0], self.keys[-1]))
        total = total[self.sequences if total.shape[0] > 1 else slice(1), :, :, first : last + 1]
        by_row = total.new_zeros((*x.shape[:3], total.shape[3]))
        by_row.index_add_(3, j - first, x.to(total.dtype))
        total.index_add_(2, i, (by_row**power).sum_to_size(*total.shape[:2], *by_row.shape[2:]))

    @staticmethod
    def _dense(x: Tensor, rank: int) -> Tensor:
        return x[(None,) * (rank - x.dim())]


class Call:
    """The arguments of `instride.attention`, with the lengths and the seed read once.

    Sequences that bad offsets or lengths spoil have no blocks, and a key without a page is 0.
    """

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        causal: bool = False,
        scale: float | None = None,
        window: tuple[int | None, int | None] = (None, None),
        align: str = "bottom_right",
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_k: Tensor | None = None,
        seqlens_q: Tensor | None = None,
        seqlens_k: Tensor | None = None,
        page_table: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        dropout: float = 0.0,
        seed: int | Tensor | None = None,
        # These three do not change the values.
        deterministic: bool = False,
        return_lse: bool = False,
        engine: str | None = None,
    ) -> None:
        if dropout and seed is None:
            raise ValueError(f"dropout is {dropout}, so the reference needs the seed that was used")
        self._is_varlen = cu_seqlens_q is not None
        self.query_side = Side.of(q, cu_seqlens_q, seqlens_q)
        if page_table is None:
            offsets = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
            self.key_side = Side.of(k, offsets, seqlens_k)
        else:
            self.key_side = Side(len(page_table), room_of(k, page_table), None, seqlens_k)
        self.spoiled = spoiled_sequences(self.query_side, self.key_side)
        self._queries, self._keys = (
            [
                range(0) if spoiled else rows
                for rows, spoiled in zip(side.used, self.spoiled, strict=True)
            ]
            for side in (self.query_side, self.key_side)
        )
        self._missing_keys = None
        if page_table is not None:
            lengths = [len(rows) for rows in self._keys]
            k, v, self._missing_keys = gather(k, v, page_table, lengths, self._is_varlen)
            if self._is_varlen:
                self._keys = [range(*ends) for ends in pairwise([0, *accumulate(lengths)])]
        k, v = decode(k, k_scale), decode(v, v_scale)
        self.q, self.k, self.v, self.sinks, self.bias = q, k, v, sinks, bias
        self.scale = q.shape[-1] ** -0.5 if scale is None else scale
        self.softcap = softcap
        self.gain = 1 / (1 - as_float32(dropout))
        self.lse_shape = (*q.shape[:-3], q.shape[-2], q.shape[-3])

        reach = q.shape[-3] + k.shape[-3]
        left, right = (reach if side is None else min(side, reach) for side in window)
        self._left, self._right = left, 0 if causal else right
        self._top_left = align == "top_left"
        self._slopes = alibi_slopes
        self._dropout, self._seed = dropout, 0 if seed is None else int(seed)

    def blocks(self) -> Iterator[Block]:
        budget = _GPU_SCORES if self.q.is_cuda else _CPU_SCORES
        for run in self._runs():
            rows, columns = self._queries[run.start], self._keys[run.start]
            step = max(1, budget // max(1, len(run) * self.q.shape[-2] * len(columns)))
            for first in range(0, len(rows), step):
                yield self._block(run, range(first, min(first + step, len(rows))))

    def nan_queries(self) -> tuple[Tensor, Tensor]:
        """Where `out` must be NaN, and where it may, with one column.

        A key without a page reads as NaN, which can also reach its sequence's rows that hide it.
        """
        must = self.query_side.nan_rows(self.spoiled, self.q.device)[..., None, None]
        must = must.expand(*self.q.shape[:-1], 1).clone()
        may = must.clone()
        if self._missing_keys is None or not self._missing_keys.any():
            return must, may
        for block in self.blocks():
            missing = block.of_keys(self._missing_keys[..., None, None]).mT
            block.of_queries(must).logical_or_((missing & ~block.hidden).any(-1, keepdim=True))
            rows = self._queries[block.sequences.start]
            whole = replace(block, query_rows=slice(rows.start, rows.stop))
            whole.of_queries(may).logical_or_(missing.any(-1, keepdim=True))
        return must, may

    def nan_gradients(self) -> dict[str, Tensor]:
        """Where each gradient must be NaN."""
        spoiled = torch.tensor(self.spoiled, dtype=torch.bool, device=self.q.device)
        keys = self.key_side.nan_rows(self.spoiled, self.q.device)[..., None, None]
        by_sequence = self.bias is not None and self.bias.dim() == 4 and len(self.bias) > 1
        bias = spoiled[:, None, None, None] if by_sequence else spoiled.any()
        queries, _ = self.nan_queries()
        return {"q": queries, "k": keys, "v": keys, "sinks": spoiled.any(), "bias": bias}

    def _runs(self) -> Iterator[range]:
        """Groups neighbours of a dense batch that have equal lengths, to evaluate them together."""
        lengths = list(zip(self._queries, self._keys, strict=True))
        first = 0
        for end in range(1, len(lengths) + 1):
            if self._is_varlen or end == len(lengths) or lengths[end] != lengths[first]:
                yield range(first, end)
                first = end

    def _block(self, run: range, queries: range) -> Block:
        rows, columns = self._queries[run.start], self._keys[run.start]
        diagonal = 0 if self._top_left else len(columns) - len(rows)
        edges = (queries.start - self._left, queries.stop + self._right)
        keys = range(*(min(max(edge + diagonal, 0), len(columns)) for edge in edges))
        sequences = slice(run.start, run.stop)
        everywhere = (len(self._queries), self.q.shape[-2])

        i, j = (torch.arange(r.start, r.stop, device=self.q.device) for r in (queries, keys))
        ahead = j - (i + diagonal)[:, None]
        hidden = (ahead < -self._left) | (ahead > self._right)
        penalty = bias = dropped = None
        if self._slopes is not None:
            penalty = (
                self._slopes.expand(everywhere)[sequences, :, None, None].double() * ahead.abs()
            )
        if self.bias is not None and keys:
            bias = self.bias[(None,) * (4 - self.bias.dim())].expand(*everywhere, -1, -1)
            at_query, at_key = _entries(bias, queries, keys)
            bias = bias[sequences, :, at_query[:, None], at_key]
            if bias.dtype == torch.bool:
                hidden, bias = hidden | ~bias, None
            else:
                hidden = hidden | (bias == -math.inf)
        if self._dropout:
            dropped = ~keep_mask(self._dropout, self._seed, run, everywhere[1], i, j)
        return Block(
            sequences,
            slice(1) if self._is_varlen else sequences,
            slice(rows.start + queries.start, rows.start + queries.stop),
            slice(columns.start + keys.start, columns.start + keys.stop),
            queries,
            keys,
            hidden,
            penalty,
            bias,
            dropped,
        )


def _entries(bias: Tensor, queries: range, keys: range) -> list[Tensor]:
    """The indices that these positions read on the last two axes."""
    return [
        torch.arange(positions.start, positions.stop, device=bias.device).clamp(max=size - 1)
        for positions, size in zip((queries, keys), bias.shape[2:], strict=True)
    ]
