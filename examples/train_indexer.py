"""Trains an indexer to pick the keys that a frozen attention layer looks at most.

It first learns from attention over all earlier keys, and then from attention over the keys that it
picks itself. Every step has new random tokens. The loss and the recall that are printed are of
tokens that it never trains on, over all their keys. The exit status is 1 unless both improve.
"""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import instride
from common import match_cpu_threads, why_no_gpu

WIDTH, HEADS, HEAD_SIZE, INDEX_HEADS, INDEX_SIZE = 16, 4, 576, 8, 128
INDEX_SCALE = (INDEX_HEADS * INDEX_SIZE) ** -0.5
SHARE = 8  # The indexer picks one key for this many tokens.
LEARNING_RATE = 1e-2
POINTS = 10  # On the printed curve.

Index = tuple[Tensor, Tensor, Tensor]  # An indexer's q, k and weights.


class Indexer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q = nn.Linear(WIDTH, INDEX_HEADS * INDEX_SIZE)
        self.k = nn.Linear(WIDTH, INDEX_SIZE)
        self.weights = nn.Linear(WIDTH, INDEX_HEADS)

    def forward(self, x: Tensor) -> Index:
        q = self.q(x).unflatten(1, (INDEX_HEADS, INDEX_SIZE))
        return q.bfloat16(), self.k(x).bfloat16(), self.weights(x)


class Task:
    """One causal sequence at a time, through an attention layer with random weights."""

    def __init__(self, tokens: int, device: torch.device) -> None:
        self.tokens, self.device, self.count = tokens, device, tokens // SHARE
        self.to_q = 2 * torch.randn(WIDTH, HEADS * HEAD_SIZE, device=device) / WIDTH**0.5
        self.to_kv = torch.randn(WIDTH, HEAD_SIZE, device=device) / WIDTH**0.5
        positions = torch.arange(tokens, dtype=torch.int32, device=device)
        self.every_key, self.ends = positions.expand(tokens, -1), positions + 1

    def draw(self) -> Tensor:
        return torch.randn(self.tokens, WIDTH, device=self.device)

    def q_and_kv(self, x: Tensor) -> tuple[Tensor, Tensor]:
        q = (x @ self.to_q).unflatten(1, (HEADS, HEAD_SIZE))
        return q.bfloat16(), (x @ self.to_kv).bfloat16()

    def pick(self, index: Index) -> Tensor:
        top = instride.indexer_topk(*index, self.count, ends=self.ends, scale=INDEX_SCALE)
        indices: Tensor = top[1]
        return indices

    def loss(self, indexer: Indexer, x: Tensor, dense: bool) -> Tensor:
        index: Index = indexer(x)
        q, kv = self.q_and_kv(x)
        indices = self.every_key if dense else self.pick(index)
        _, lse = instride.sparse_attention(q, kv, indices, lengths=self.ends, return_lse=True)
        keys: dict[str, Any] = {"ends": self.ends} if dense else {"indices": indices}
        loss: Tensor = instride.indexer_loss(*index, q, kv, lse, scale=INDEX_SCALE, **keys)
        return loss

    def recall(self, indexer: Indexer, x: Tensor) -> Tensor:
        """The share of attention's top keys that the indexer picks, in the later rows."""
        q, kv = self.q_and_kv(x)
        logits = q.float() @ kv.float().T / HEAD_SIZE**0.5
        later = self.every_key >= self.ends[:, None]
        weights = logits.masked_fill(later[:, None], -torch.inf).softmax(-1).sum(1)
        half = self.tokens // 2
        picked, true = self.pick(indexer(x))[half:], weights[half:].topk(self.count).indices
        found: Tensor = (picked[:, :, None] == true[:, None]).any(1)
        return found.float().mean()


def train(task: Task, steps: int) -> list[tuple[float, float]]:
    """Prints the loss and the recall now and then, and returns them."""
    indexer, unseen = Indexer().to(task.device), task.draw()
    optimizer = torch.optim.Adam(indexer.parameters(), LEARNING_RATE, fused=True)
    curve = []

    @torch.no_grad()
    def report(step: int, stage: str) -> None:
        loss, recall = task.loss(indexer, unseen, dense=True), task.recall(indexer, unseen)
        curve.append((loss.item(), recall.item()))
        print(f"{step:5}{stage:>10}{curve[-1][0]:9.4f}{curve[-1][1]:9.1%}", flush=True)

    print(f"{'step':>5}{'stage':>10}{'loss':>9}{'recall':>9}")
    report(0, "start")
    for step in range(1, steps + 1):
        dense = step <= steps // 2
        task.loss(indexer, task.draw(), dense).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()
        if step % -(-steps // POINTS) == 0 or step == steps:
            report(step, "dense" if dense else "sparse")
    return curve


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, help="default: 300, on the CPU 100")
    parser.add_argument("--tokens", type=int, help="in a step (default: 2048, on the CPU 64)")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    options = parser.parse_args(arguments)
    for name, least in [("steps", 1), ("tokens", 2 * SHARE)]:
        if (value := getattr(options, name)) is not None and value < least:
            parser.error(f"--{name} is {value}; it must be at least {least}")

    if reason := "--cpu was given" if options.cpu else why_no_gpu():
        device, steps, tokens = torch.device("cpu"), options.steps or 100, options.tokens or 64
        where = f"the CPU, because {reason}"
        match_cpu_threads()
    else:
        device, steps, tokens = torch.device("cuda"), options.steps or 300, options.tokens or 2048
        where = torch.cuda.get_device_name()
    print(f"{steps} steps of {tokens} tokens on {where}", flush=True)

    torch.manual_seed(0)
    (first_loss, first_recall), *_, (loss, recall) = train(Task(tokens, device), steps)
    learned = loss < first_loss and recall > first_recall
    print(f"The indexer {'has' if learned else 'has not'} learned.")
    return 0 if learned else 1


if __name__ == "__main__":
    sys.exit(main())
