"""How offsets and lengths divide a tensor into sequences, and which rows a bad one makes NaN."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor


class Side:
    """The sequences of the queries or of the keys: `batch` of `rows` each, or `rows` in all."""

    def __init__(
        self, batch: int, rows: int, offsets: Tensor | None, lengths: Tensor | None
    ) -> None:
        self.rows, self.is_varlen = rows, offsets is not None
        self.spans, self.valid_offsets = [range(rows)] * batch, [True] * batch
        self.falls = [range(0)] * batch  # The rows that each sequence's offsets go back over.
        self.shared, self.ends = range(0), [range(0)] * 2
        if offsets is not None:
            self._divide(offsets.tolist())
        wanted = [len(span) for span in self.spans] if lengths is None else lengths.tolist()
        self.used = [span[: max(n, 0)] for span, n in zip(self.spans, wanted, strict=True)]
        self.valid_lengths = [len(used) == n for used, n in zip(self.used, wanted, strict=True)]

    @classmethod
    def of(cls, x: Tensor, offsets: Tensor | None, lengths: Tensor | None) -> Side:
        return cls(len(x) if offsets is None else len(offsets) - 1, x.shape[-3], offsets, lengths)

    def _divide(self, offsets: list[int]) -> None:
        edges = [x if 0 <= x <= self.rows else self.rows for x in offsets]
        edges[0] = 0 if offsets[0] < 0 else edges[0]
        self.spans = [range(begin, max(begin, end)) for begin, end in pairwise(edges)]
        self.valid_offsets = [0 <= begin <= end <= self.rows for begin, end in pairwise(offsets)]
        self.falls = [range(end, begin) for begin, end in pairwise(edges)]
        self.ends = [range(edges[0]), range(edges[-1], self.rows)]
        if self.spans and offsets[0] > self.rows:
            self.shared = range(self.rows)
        elif falls := [fall for fall in self.falls if fall]:
            self.shared = range(min(x.start for x in falls), max(x.stop for x in falls))

    def is_shared(self, rows: range) -> bool:
        return rows.start < self.shared.stop and self.shared.start < rows.stop

    def owns_rows(self, index: int) -> bool:
        return self.valid_offsets[index] and not self.is_shared(self.spans[index])

    def nan_rows(self, spoiled: list[bool], device: torch.device) -> Tensor:
        """A mask over the axes before the heads."""
        mask = torch.zeros((1 if self.is_varlen else len(spoiled), self.rows), dtype=torch.bool)
        for index, (span, used) in enumerate(zip(self.spans, self.used, strict=True)):
            if spoiled[index] or not self.owns_rows(index):
                rows = used if self.owns_rows(index) and self.valid_lengths[index] else span
                mask[0 if self.is_varlen else index, rows.start : rows.stop] = True
        for rows in filter(self.is_shared, self.ends):
            mask[0, rows.start : rows.stop] = True
        return (mask[0] if self.is_varlen else mask).to(device)


def spoiled_sequences(queries: Side, keys: Side) -> list[bool]:
    """A sequence without queries is an idle slot, whatever its keys' side holds."""

    def is_sound(side: Side, index: int) -> bool:
        return side.owns_rows(index) and side.valid_lengths[index]

    return [
        not is_sound(queries, index) or (len(used) > 0 and not is_sound(keys, index))
        for index, used in enumerate(queries.used)
    ]
