"""The reference's view of a call of `attention` with any of its options."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from instride._reference.blocks import Block, Call, bias_entries
from instride._reference.cache import gather
from instride._reference.rule import Output, take_nans
from support.dropout import as_float32, keep_mask
from support.sequences import Side, spoiled_sequences


class FullCall(Call):
    """The lengths and the seed are read once.

    Sequences that bad offsets or lengths spoil have no blocks, and a key without a page is 0.
    """

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_k: Tensor | None = None,
        seqlens_q: Tensor | None = None,
        seqlens_k: Tensor | None = None,
        page_table: Tensor | None = None,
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
        **options: Any,
    ) -> None:
        if dropout and seed is None:
            raise ValueError(f"dropout is {dropout}, so the reference needs the seed that was used")
        self._is_varlen = cu_seqlens_q is not None
        self.query_side = Side.of(q, cu_seqlens_q, seqlens_q)
        if page_table is None:
            offsets = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
            self.key_side = Side.of(k, offsets, seqlens_k)
        else:
            room = page_table.shape[1] * k.shape[1] if len(k) else 0
            self.key_side = Side(len(page_table), room, None, seqlens_k)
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
        super().__init__(q, k, v, **options)
        self.softcap, self.sinks, self.bias, self._slopes = softcap, sinks, bias, alibi_slopes
        self.gain = 1 / (1 - as_float32(dropout))
        self._dropout, self._seed = dropout, 0 if seed is None else int(seed)

    def blocks(self) -> Iterator[Block]:
        for run in self._runs():
            for block in self._cut(run, self._queries[run.start], self._keys[run.start]):
                block = self._with_options(block, run)
                yield replace(block, batch=slice(1)) if self._is_varlen else block

    def without_nans(self, output: Output) -> Output:
        if output.name == "out":
            return take_nans(output, *self._nan_queries)
        if output.name == "lse":
            return take_nans(output, *(mask[..., 0].mT for mask in self._nan_queries))
        must = self._nan_gradients[output.name.removeprefix("d")]
        return take_nans(output, must, must)

    @cached_property
    def _nan_queries(self) -> tuple[Tensor, Tensor]:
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

    @cached_property
    def _nan_gradients(self) -> dict[str, Tensor]:
        """Where each gradient must be NaN."""
        spoiled = torch.tensor(self.spoiled, dtype=torch.bool, device=self.q.device)
        keys = self.key_side.nan_rows(self.spoiled, self.q.device)[..., None, None]
        by_sequence = self.bias is not None and self.bias.dim() == 4 and len(self.bias) > 1
        bias = spoiled[:, None, None, None] if by_sequence else spoiled.any()
        queries, _ = self._nan_queries
        return {"q": queries, "k": keys, "v": keys, "sinks": spoiled.any(), "bias": bias}

    def _runs(self) -> Iterator[range]:
        """Groups neighbours of a dense batch that have equal lengths, to evaluate them together."""
        lengths = list(zip(self._queries, self._keys, strict=True))
        first = 0
        for end in range(1, len(lengths) + 1):
            if self._is_varlen or end == len(lengths) or lengths[end] != lengths[first]:
                yield range(first, end)
                first = end

    def _with_options(self, block: Block, run: range) -> Block:
        """Adds ALiBi, the bias and dropout."""
        everywhere = (len(self._queries), self.q.shape[-2])
        if self._slopes is not None:
            slopes = self._slopes.expand(everywhere)[block.sequences, :, None, None]
            block = replace(block, penalty=slopes.double() * block.ahead.abs())
        if self.bias is not None and block.keys:
            bias = self.bias[(None,) * (4 - self.bias.dim())].expand(*everywhere, -1, -1)
            at_query, at_key = bias_entries(bias, block.queries, block.keys)
            bias = bias[block.sequences, :, at_query[:, None], at_key]
            if bias.dtype == torch.bool:
                block = replace(block, hidden=block.hidden | ~bias)
            else:
                block = replace(block, hidden=block.hidden | (bias == -math.inf), bias=bias)
        if self._dropout:
            positions = (block.queries, block.keys)
            i, j = (torch.arange(r.start, r.stop, device=self.q.device) for r in positions)
            kept = keep_mask(self._dropout, self._seed, run, everywhere[1], i, j)
            block = replace(block, dropped=~kept)
        return block
