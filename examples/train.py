"""Trains a small byte-level transformer on packed text, with instride's attention and PyTorch's.

Both runs start from the same weights and see the same batches, so their losses should agree. The
text is generated from a small grammar. The exit status is 1 if the curves part.
"""

import argparse
import copy
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import instride
from common import match_cpu_threads, paragraphs, why_no_gpu

LAYERS, WIDTH, HEADS, KV_HEADS, HEAD_SIZE = 2, 128, 4, 2, 64
LONGEST = 512  # Bytes in a document.
LEARNING_RATE = 1e-3
POINTS = 10  # On each printed curve.
TOLERANCE = 0.02  # The largest gap between the curves, as a share of the loss.


@dataclass(frozen=True)
class Batch:
    """Documents laid end to end, with no padding."""

    tokens: Tensor
    targets: Tensor
    positions: Tensor  # Within each document.
    cu_seqlens: Tensor
    lengths: list[int]  # Only PyTorch's attention needs them on the host.


Attention = Callable[[Tensor, Tensor, Tensor, Batch], Tensor]


def with_instride(q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
    out: Tensor = instride.attention(q, k, v, causal=True, cu_seqlens_q=batch.cu_seqlens)
    return out


def with_pytorch(q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
    if q.is_cuda:
        offsets, longest = batch.cu_seqlens, max(batch.lengths)
        out = varlen_attn(q, k, v, offsets, offsets, longest, longest, window_size=(-1, 0))
        assert isinstance(out, Tensor)
        return out
    documents = (x[None].transpose(1, 2).split_with_sizes(batch.lengths, 2) for x in (q, k, v))
    outs = [
        scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
        for queries, keys, values in zip(*documents, strict=True)
    ]
    return torch.cat(outs, 2).squeeze(0).transpose(0, 1)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_SIZE, bias=False)
        self.mix = nn.Linear(HEADS * HEAD_SIZE, WIDTH, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, batch: Batch, attention: Attention) -> Tensor:
        qkv = self.qkv(self.norm(x)).view(len(x), -1, HEAD_SIZE)
        q, k, v = qkv.split_with_sizes([HEADS, KV_HEADS, KV_HEADS], 1)  # Views: nothing is copied.
        x = x + self.mix(attention(q, k, v, batch).flatten(1))
        out: Tensor = x + self.mlp(x)
        return out


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))
        # Waves make nearby positions alike, so attention finds its neighbours within a short run.
        angles = torch.arange(LONGEST)[:, None] * torch.logspace(0, -2, WIDTH // 2)
        self.waves = nn.Buffer(2 * torch.cat([angles.sin(), angles.cos()], 1))

    def forward(self, batch: Batch, attention: Attention) -> Tensor:
        """Returns the loss."""
        x = self.embedding(batch.tokens) + self.waves[batch.positions]
        for layer in self.layers:
            x = layer(x, batch, attention)
        return cross_entropy(self.head(x), batch.targets)


def make_batches(count: int, tokens: int, device: torch.device) -> list[Batch]:
    documents = itertools.cycle(paragraph[:LONGEST] for paragraph in paragraphs())

    def to_device(texts: list[bytes]) -> Tensor:
        return torch.frombuffer(bytearray().join(texts), dtype=torch.uint8).to(device).long()

    batches = []
    for _ in range(count):
        chosen, room = [], tokens
        while room:
            chosen.append(next(documents)[: room + 1])
            room -= len(chosen[-1]) - 1
        lengths = [len(document) - 1 for document in chosen]
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=device)
        starts = offsets[:-1].repeat_interleave(offsets.diff(), output_size=tokens)
        inputs, targets = to_device([d[:-1] for d in chosen]), to_device([d[1:] for d in chosen])
        positions = torch.arange(tokens, device=device) - starts
        batches.append(Batch(inputs, targets, positions, offsets.int(), lengths))
    return batches


def train(model: Model, batches: list[Batch], attention: Attention) -> tuple[list[float], float]:
    """Returns each step's loss, and the median step's milliseconds."""
    device = batches[0].tokens.device
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    losses, seconds = [], []
    for batch in batches:
        start = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = model(batch, attention)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # This waits for the whole step.
        seconds.append(time.perf_counter() - start)
    return losses, 1e3 * statistics.median(seconds)


def compare(ours: list[float], theirs: list[float]) -> bool:
    """Prints both curves as means over runs of steps. Returns whether they stay together."""
    print(f"{'steps':>9}  instride   PyTorch      gap")
    gaps, run = [], -(-len(ours) // POINTS)
    for first in range(0, len(ours), run):
        a, b = (statistics.fmean(losses[first : first + run]) for losses in (ours, theirs))
        gaps.append(a / b - 1)
        steps = f"{first + 1}-{min(first + run, len(ours))}"
        print(f"{steps:>9}{a:10.4f}{b:10.4f}{gaps[-1]:+9.2%}")
    return all(abs(gap) <= TOLERANCE for gap in gaps)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="default: 300")
    parser.add_argument("--tokens", type=int, help="in a batch (default: 16384, on the CPU 1024)")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    options = parser.parse_args(arguments)
    for name in ("steps", "tokens"):
        if (value := getattr(options, name)) is not None and value < 1:
            parser.error(f"--{name} is {value}; it must be at least 1")

    if reason := "--cpu was given" if options.cpu else why_no_gpu():
        device, tokens = torch.device("cpu"), options.tokens or 1024
        where = f"the CPU in float32, because {reason}"
        match_cpu_threads()
    else:
        device, tokens = torch.device("cuda"), options.tokens or 16384
        where = f"{torch.cuda.get_device_name()} in bfloat16"
    print(f"{options.steps} steps of {tokens} tokens on {where}", flush=True)

    torch.manual_seed(0)
    model = Model().to(device)
    batches = make_batches(options.steps, tokens, device)
    ours, our_time = train(copy.deepcopy(model), batches, with_instride)
    theirs, their_time = train(model, batches, with_pytorch)

    together = compare(ours, theirs)
    print(f"{'step ms':>9}{our_time:10.2f}{their_time:10.2f}")
    print(f"The curves {'stay within' if together else 'part by more than'} {TOLERANCE:.0%}.")
    return 0 if together else 1


if __name__ == "__main__":
    sys.exit(main())
