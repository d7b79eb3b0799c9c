"""Cuts the mask of a whole sequence into local calls, for one span of queries and one of keys.

Positions count from the start of the whole sequence. The documents' offsets stay on the device.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

Window: TypeAlias = tuple[int | None, int | None]


@dataclass(frozen=True)
class Block:
    """`mask` holds the options that make a call on these positions see what the whole one would."""

    queries: range
    keys: range
    mask: dict[str, Any]


def blocks(queries: range, keys: range, window: Window, offsets: Tensor | None) -> Iterator[Block]:
    """The spans are equal or disjoint. Each score that is kept lies in exactly one block."""
    if queries == keys:
        yield _block(queries, keys, offsets, offsets, window=window)
        return

    # Only one side of the window matters. First go the queries and keys that it parts entirely.
    behind = keys.start < queries.start
    reach = window[0] if behind else window[1]
    early, late = (keys, queries) if behind else (queries, keys)
    if reach is not None:
        early, late = (
            range(max(early.start, late.start - reach), early.stop),
            range(late.start, min(late.stop, early.stop + reach)),
        )
    if not early or not late:
        return
    keys, queries = (early, late) if behind else (late, early)
    document = None if offsets is None else _document_at(late.start, offsets)

    if reach is None or late[-1] - early[0] <= reach:
        yield _block(queries, keys, document, document)
    elif document is not None:
        yield from _split_at_edge(queries, keys, reach if behind else -reach, document)
    elif behind:
        yield Block(queries, keys, {"window": (reach - (late.stop - early.stop), None)})
    else:
        right = reach - (late.start - early.start)
        yield Block(queries, keys, {"window": (None, right), "align": "top_left"})


def _document_at(position: int, offsets: Tensor) -> Tensor:
    """Its start and end, which are equal if there is none. No other can join two disjoint spans."""
    index = (offsets <= position).sum() + torch.arange(-1, 1, device=offsets.device)
    return offsets.index_select(0, index.clamp(0, len(offsets) - 1))


def _split_at_edge(queries: range, keys: range, lag: int, document: Tensor) -> Iterator[Block]:
    """The window of query i ends at key i - lag, and a local call counts from the document's ends.

    The host does not know those. So the queries are split at the one whose window ends just where
    the document's keys do: to one side they see all the keys, and to the other a triangle.
    """
    behind = lag > 0
    start, end = document.clamp(queries.start, queries.stop)
    corner = document[0 if behind else 1].clamp(keys.start, keys.stop)
    cuts = torch.stack([start, (corner + lag).clamp(start, end), end])
    if behind:
        yield _block(queries, keys, cuts[:2], document)
        yield _block(queries, keys, cuts[1:], document, window=(0, None), align="top_left")
    else:
        yield _block(queries, keys, cuts[:2], document, window=(None, 0))
        yield _block(queries, keys, cuts[1:], document)


def _block(
    queries: range, keys: range, of_queries: Tensor | None, of_keys: Tensor | None, **mask: Any
) -> Block:
    if of_queries is not None and of_keys is not None:
        mask["cu_seqlens_q"] = of_queries.clamp(queries.start, queries.stop) - queries.start
        mask["cu_seqlens_k"] = of_keys.clamp(keys.start, keys.stop) - keys.start
    return Block(queries, keys, mask)
