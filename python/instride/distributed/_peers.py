"""Moves tensors between the ranks of a process group."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    """Makes `torch.compile` break its graph at a function that communicates, and run it eagerly."""
    return cast(_Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


class Peers:
    """Every rank must make the same transfers in the same order."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group, self.rank = group, dist.get_rank(group)
        if self.rank < 0:
            raise ValueError(f"group does not hold this process, which is rank {dist.get_rank()}")
        self.size = dist.get_world_size(group)

    def pass_on(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Starts a send to the next rank. The result waits for the previous rank's tensors."""
        device = tensors[0].device
        leaving = [self._sendable(x) for x in tensors]
        arriving = [torch.empty_like(x) for x in leaving]
        after, before = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        operations = [
            dist.P2POp(function, x, group=self.group, group_peer=peer)
            for function, side, peer in (
                (dist.isend, leaving, after),
                (dist.irecv, arriving, before),
            )
            for x in side
        ]
        # NCCL runs a batch as one, so no send waits for a receive that is queued behind it.
        works = dist.batch_isend_irecv(operations)

        def wait() -> list[Tensor]:
            for work in works:
                work.wait()
            # Only now is the current stream behind the sends, so that it may reuse their memory.
            operations.clear()
            works.clear()
            return [x.to(device) for x in arriving]

        return wait

    def exchange(
        self, rows: Tensor, sent: list[int], received: list[int], spare: int = 0
    ) -> Tensor:
        """Sends `sent[r]` rows to each rank r. The result ends in `spare` more rows of zeros."""
        leaving, total = self._sendable(rows), sum(received)
        arriving = leaving.new_empty((total + spare, *rows.shape[1:]))
        if spare:
            arriving[total:].zero_()
        dist.all_to_all_single(arriving[:total], leaving, received, sent, group=self.group)
        return arriving.to(rows.device)

    def swap(self, rows: Tensor) -> Tensor:
        """Row r goes to rank r, and is replaced by one from there."""
        return self.exchange(rows, [1] * self.size, [1] * self.size)

    def _sendable(self, x: Tensor) -> Tensor:
        x = x.detach().contiguous()
        # gloo sends only from the host's memory.
        return x.cpu() if x.is_cuda and "cuda:gloo" in dist.get_backend_config(self.group) else x
