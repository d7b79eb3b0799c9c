"""Cuts a call into blocks of scores. That bounds the memory, and leaves unused rows unread."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .cache import decode
from .rule import Output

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
    ahead: Tensor  # How far each key lies past the diagonal.
    hidden: Tensor
    penalty: Tensor | None = None  # ALiBi's, in float64.
    bias: Tensor | None = None  # A boolean one is part of `hidden`.
    dropped: Tensor | None = None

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
        i, j = bias_entries(total, self.queries, self.keys)
        first, last = (min(key, total.shape[3] - 1) for key in (self.keys[0], self.keys[-1]))
        total = total[self.sequences if total.shape[0] > 1 else slice(1), :, :, first : last + 1]
        by_row = total.new_zeros((*x.shape[:3], total.shape[3]))
        by_row.index_add_(3, j - first, x.to(total.dtype))
        total.index_add_(2, i, (by_row**power).sum_to_size(*total.shape[:2], *by_row.shape[2:]))

    @staticmethod
    def _dense(x: Tensor, rank: int) -> Tensor:
        return x[(None,) * (rank - x.dim())]


class Call:
    """The arguments of `instride.attention` for a dense batch that uses all its rows."""

    # The formulas also read these, which a subclass may set.
    softcap: float | None = None
    sinks: Tensor | None = None
    bias: Tensor | None = None
    gain = 1.0  # On what dropout keeps.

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
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
    ) -> None:
        self.q, self.k, self.v = q, decode(k, k_scale), decode(v, v_scale)
        self.scale = q.shape[-1] ** -0.5 if scale is None else scale
        self.lse_shape = (*q.shape[:-3], q.shape[-2], q.shape[-3])

        reach = q.shape[-3] + k.shape[-3]
        left, right = (reach if side is None else min(side, reach) for side in window)
        self._left, self._right = left, 0 if causal else right
        self._top_left = align == "top_left"

    def blocks(self) -> Iterator[Block]:
        return self._cut(range(len(self.q)), range(self.q.shape[1]), range(self.k.shape[1]))

    def without_nans(self, output: Output) -> Output:
        """Takes out the NaN that bad offsets, lengths or pages call for. This call has none."""
        return output

    def _cut(self, run: range, rows: range, columns: range) -> Iterator[Block]:
        """The blocks of a run of sequences, each with these rows of q and of k."""
        budget = _GPU_SCORES if self.q.is_cuda else _CPU_SCORES
        step = max(1, budget // max(1, len(run) * self.q.shape[-2] * len(columns)))
        diagonal = 0 if self._top_left else len(columns) - len(rows)
        for first in range(0, len(rows), step):
            queries = range(first, min(first + step, len(rows)))
            edges = (queries.start - self._left, queries.stop + self._right)
            keys = range(*(min(max(edge + diagonal, 0), len(columns)) for edge in edges))
            i, j = (torch.arange(r.start, r.stop, device=self.q.device) for r in (queries, keys))
            ahead = j - (i + diagonal)[:, None]
            yield Block(
                sequences=slice(run.start, run.stop),
                batch=slice(run.start, run.stop),
                query_rows=slice(rows.start + queries.start, rows.start + queries.stop),
                key_rows=slice(columns.start + keys.start, columns.start + keys.stop),
                queries=queries,
                keys=keys,
                ahead=ahead,
                hidden=(ahead < -self._left) | (ahead > self._right),
            )


def bias_entries(bias: Tensor, queries: range, keys: range) -> list[Tensor]:
    """The indices that these positions read on the last two axes."""
    return [
        torch.arange(positions.start, positions.stop, device=bias.device).clamp(max=size - 1)
        for positions, size in zip((queries, keys), bias.shape[2:], strict=True)
    ]
