"""Attention over a sequence that is sharded between ranks: keys and values go round a ring."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

import instride

from .._torch_arguments import autocast, check_tensor
from .._torch_offsets import spoiled_rows
from ._blocks import Block, Window, blocks
from ._chunks import check_shard, shard, spans_of
from ._peers import Peers, untraced

# The axis of positions, dense or varlen: in q, k, v and out, and in lse.
_ROWS, _LSE_ROWS = -3, -1


@untraced
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: ProcessGroup | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: Window = (None, None),
    cu_seqlens: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    engine: str | None = None,
) -> Any:
    """Computes this rank's shard of `instride.attention` on the whole sequence.

    Every rank of the group calls it with the same shapes, types and options, and each runs backward
    if one does. The options that are not listed here are those of `instride.attention`.

    Args:
        q, k, v: What `shard` gives: (B, S / n, H, D), or (T / n, H, D) with `cu_seqlens`.
        group: The n ranks that share the sequence. The default is all.
        cu_seqlens: The documents' offsets among all T rows, the same on every rank.
        sinks: The same on every rank. Its gradient is that of this rank's queries.

    Returns:
        This rank's shard of `out`, or of `(out, lse)`.

    Raises:
        What `instride.attention` does, before anything is sent.
    """
    check_tensor("q", q)
    q, k, v = autocast(q, k, v)  # So that the narrow type is the one that travels.
    options = {"scale": scale, "softcap": softcap, "deterministic": deterministic, "engine": engine}
    mask = {"causal": causal, "window": window, "cu_seqlens_q": cu_seqlens}
    instride.explain(
        instride.attention, q, k, v, sinks=sinks, return_lse=return_lse, **mask, **options
    )
    if k.dtype != q.dtype:
        raise instride.Unsupported(f"k is {k.dtype}; the ring serves only q's type, {q.dtype}")
    if k.size(_ROWS) != q.size(_ROWS):
        raise instride.Unsupported(
            f"k has {k.size(_ROWS)} positions and q has {q.size(_ROWS)}; the ring serves only "
            "shards of one sequence"
        )
    check_shard("q", q, q.dim() + _ROWS)

    window = window[0], 0 if causal else window[1]
    ring = _Ring(Peers(group), q.size(_ROWS), window, cu_seqlens, options)
    sinks = None if sinks is None else sinks.float()
    results = _Attention.apply(q, k, v, sinks, ring)  # type: ignore[no-untyped-call]
    return results if return_lse else results[0]


@dataclass(frozen=True)
class _Call:
    """One local call: a block, with where its queries and keys lie in their shards."""

    block: Block
    span: range  # The one that holds the queries.
    queries: slice
    keys: slice

    @property
    def takes_sinks(self) -> bool:
        """Each query meets its own key in exactly one call."""
        return self.block.queries == self.block.keys


class _Ring:
    def __init__(
        self, peers: Peers, rows: int, window: Window, offsets: Tensor | None, options: Any
    ) -> None:
        self.peers, self.rows, self.options = peers, rows, options
        self.window, self.offsets, self.spoiled = window, offsets, None
        if offsets is not None:
            # Local calls get offsets that are in order, and only spoiled documents are changed.
            spoiled = spoiled_rows(rows * peers.size, offsets)
            self.spoiled = shard(spoiled, 0, group=peers.group)
            self.offsets = offsets.clamp(0, rows * peers.size).cummax(0).values
        self.calls: dict[int, list[_Call]] = {}  # By the keys' rank. Backward uses them again.

    def steps(self, k: Tensor, v: Tensor) -> Iterator[tuple[list[_Call], Tensor, Tensor]]:
        """Each rank's k and v, starting with this one's. The next travel while the caller works."""
        rank, size = self.peers.rank, self.peers.size
        for step in range(size):
            arrive = self.peers.pass_on((k, v)) if step < size - 1 else None
            owner = (rank - step) % size
            if owner not in self.calls:
                self.calls[owner] = list(self._plan(owner))
            yield self.calls[owner], k, v
            if arrive is not None:
                k, v = arrive()

    def spoil(self, *tensors: Tensor) -> None:
        """Writes NaN to the rows that bad offsets govern."""
        if self.spoiled is not None:
            for x in tensors:
                x.masked_fill_(self.spoiled[:, None, None], math.nan)

    def _plan(self, owner: int) -> Iterator[_Call]:
        """A span's first call is that on its own keys, which covers all of it."""
        for span, first_query in self._held_by(self.peers.rank):
            for keys, first_key in sorted(self._held_by(owner), key=lambda x: x[0] != span):
                for block in blocks(span, keys, self.window, self.offsets):
                    queries = _rows(block.queries, span.start - first_query)
                    yield _Call(block, span, queries, _rows(block.keys, keys.start - first_key))

    def _held_by(self, rank: int) -> list[tuple[range, int]]:
        """Each span, with its first row in the shard."""
        spans = spans_of(rank, self.peers.size, self.rows)[: 2 if self.rows else 1]
        return [(span, index * len(span)) for index, span in enumerate(spans)]


def _rows(positions: range, origin: int) -> slice:
    return slice(positions.start - origin, positions.stop - origin)


def _at(x: Tensor, rows: slice) -> Tensor:
    return x[..., rows, :, :]


def _unrounded(like: Tensor, columns: int | None = None) -> Tensor:
    """For a term of a sum over calls."""
    return like.new_empty((*like.shape[:-1], columns or like.size(-1)), dtype=torch.float32)


def _merge(running: tuple[Tensor, Tensor], call: _Call, *part: Tensor) -> tuple[Tensor, Tensor]:
    """Adds a call's result to that of its span."""
    if call.block.queries == call.span:
        return instride.merge_attention(*running, *part)
    (out, lse), rows = running, _rows(call.block.queries, call.span.start)
    out[..., rows, :, :], lse[..., rows] = instride.merge_attention(
        _at(out, rows), lse[..., rows], *part
    )
    return out, lse


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, ring: _Ring
    ) -> tuple[Tensor, Tensor]:
        results: dict[range, tuple[Tensor, Tensor]] = {}
        for calls, their_k, their_v in ring.steps(k, v):
            for call in calls:
                part = instride.attention(
                    _at(q, call.queries),
                    _at(their_k, call.keys),
                    _at(their_v, call.keys),
                    sinks=sinks if call.takes_sinks else None,
                    return_lse=True,
                    out=_unrounded(_at(q, call.queries), v.size(-1)),
                    **call.block.mask,
                    **ring.options,
                )
                running = results.get(call.span)
                results[call.span] = part if running is None else _merge(running, call, *part)

        outs, lses = zip(*results.values(), strict=True)
        out, lse = q.new_empty((*q.shape[:-1], v.size(-1))), torch.cat(lses, _LSE_ROWS)
        for rows, result in zip(out.tensor_split(len(outs), _ROWS), outs, strict=True):
            rows.copy_(result)
        ring.spoil(out, lse.mT[..., None])
        ctx.ring = ring
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        ring: _Ring = ctx.ring
        if dout is None:
            dout = out.new_zeros(out.size(-1)).expand(out.shape)
        dq, dk, dv = (x.new_zeros(x.shape, dtype=torch.float32) for x in (q, k, v))
        dsinks = torch.zeros_like(sinks) if ctx.needs_input_grad[3] else None

        # dk and dv follow their keys one step behind, and the last step brings them home.
        arrive = None
        for calls, their_k, their_v in ring.steps(k, v):
            parts = []
            for call in calls:
                rows = call.queries
                share = torch.empty_like(sinks) if call.takes_sinks and dsinks is not None else None
                # With the whole row's out and lse, a block's gradients are terms of the whole's.
                dq_part, dk_part, dv_part = instride.attention_backward(
                    _at(dout, rows),
                    _at(q, rows),
                    _at(their_k, call.keys),
                    _at(their_v, call.keys),
                    _at(out, rows),
                    lse[..., rows],
                    dlse=None if dlse is None else dlse[..., rows],
                    sinks=sinks if call.takes_sinks else None,
                    dq=_unrounded(_at(q, rows)),
                    dk=_unrounded(_at(k, call.keys)),
                    dv=_unrounded(_at(v, call.keys)),
                    dsinks=share,
                    **call.block.mask,
                    **ring.options,
                )
                _at(dq, rows).add_(dq_part)
                if dsinks is not None and share is not None:
                    dsinks += share
                parts.append((call.keys, dk_part, dv_part))
            if arrive is not None:
                dk, dv = arrive()
            for keys, dk_part, dv_part in parts:
                _at(dk, keys).add_(dk_part)
                _at(dv, keys).add_(dv_part)
            if ring.peers.size > 1:
                arrive = ring.peers.pass_on((dk, dv))
        dq = dq.to(q.dtype)
        if arrive is not None:
            dk, dv = arrive()
        ring.spoil(dq, dk, dv)
        return dq, dk.to(k.dtype), dv.to(v.dtype), dsinks, None
