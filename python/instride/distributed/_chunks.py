"""Which positions of a sequence each rank holds."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from .._torch_arguments import check_tensor
from ._peers import Peers, untraced


def spans_of(rank: int, size: int, rows: int) -> list[range]:
    """The positions of a rank's `rows` rows. The last rank's two chunks meet, and make one span."""
    chunk, mirror = rows // 2, 2 * size - 1 - rank
    if rank == size - 1:
        return [range(rank * chunk, (mirror + 1) * chunk)]
    return [range(index * chunk, (index + 1) * chunk) for index in (rank, mirror)]


def check_shard(name: str, x: Tensor, dim: int) -> None:
    if x.size(dim) % 2:
        raise ValueError(
            f"{name} has {x.size(dim)} positions on axis {dim}; a shard is two chunks of one length"
        )


def shard(x: Tensor, dim: int, *, group: ProcessGroup | None = None) -> Tensor:
    """This rank's part of a whole sequence: of 2n equal chunks, rank r takes r and 2n - 1 - r.

    It does not communicate, and is differentiable.

    Args:
        x: Anything with an entry for each position, such as tokens, position ids or labels.
        dim: The axis of positions. Its length is a multiple of 2n.
        group: The n ranks. The default is all.
    """
    check_tensor("x", x)
    return _take(x, dim, Peers(group))


@untraced
def unshard(x: Tensor, dim: int, *, group: ProcessGroup | None = None) -> Tensor:
    """Undoes `shard`: every rank passes its part, and gets the whole sequence.

    A part's gradient is the sum over all the ranks, so each must run backward if one does.
    """
    check_tensor("x", x)
    check_shard("x", x, dim)
    whole: Tensor = _Unshard.apply(x, dim, Peers(group))  # type: ignore[no-untyped-call]
    return whole


def _take(x: Tensor, dim: int, peers: Peers, rank: int | None = None) -> Tensor:
    length = x.size(dim)
    if length % (2 * peers.size):
        raise ValueError(
            f"x has {length} positions on axis {dim}; {peers.size} ranks need a multiple of "
            f"{2 * peers.size}"
        )
    spans = spans_of(peers.rank if rank is None else rank, peers.size, length // peers.size)
    return torch.cat([x.narrow(dim, span.start, len(span)) for span in spans], dim)


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, peers: Peers) -> Tensor:
        ctx.call = dim, peers
        halves = [part.tensor_split(2, dim) for part in peers.swap(x.expand(peers.size, *x.shape))]
        return torch.cat([pair[0] for pair in halves] + [pair[1] for pair in halves[::-1]], dim)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dwhole: Tensor) -> tuple[Tensor, None, None]:
        dim, peers = ctx.call
        parts = torch.stack([_take(dwhole, dim, peers, rank) for rank in range(peers.size)])
        return peers.swap(parts).sum(0), None, None
