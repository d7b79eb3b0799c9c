"""Trains a small mixture-of-experts model in bfloat16, mxfp8 and fp8_block.

It predicts a byte from the few before it. The runs start from the same weights and see the same
batches, so their losses should stay close. The text is generated from a small grammar. The
exit status is 1 if a curve parts from that of bfloat16.
"""

import argparse
import copy
import statistics
import sys
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import instride
from common import match_cpu_threads, paragraphs, why_no_gpu

PRECISIONS = {"bfloat16": None, "mxfp8": "mxfp8", "fp8_block": "fp8_block"}
CONTEXT, WIDTH, INNER, LAYERS, EXPERTS, CHOICES = 8, 128, 128, 2, 8, 2
LEARNING_RATE = 3e-3
POINTS = 10  # On each printed curve.
TOLERANCE = 0.02  # The largest gap between two curves, as a share of the loss.


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.w1 = nn.Parameter(torch.randn(EXPERTS, 2 * INNER, WIDTH) / WIDTH**0.5)
        self.w2 = nn.Parameter(torch.randn(EXPERTS, WIDTH, INNER) / INNER**0.5)

    def forward(self, x: Tensor, precision: str | None) -> Tensor:
        x = self.norm(x)
        logits, ids = self.router(x).topk(CHOICES)
        x, w1, w2 = (t.bfloat16() for t in (x, self.w1.mT, self.w2.mT))
        out: Tensor = instride.moe(x, w1, w2, ids, logits.softmax(1), precision=precision)
        return out


class Model(nn.Module):
    """Only the experts join the bytes of a context, so the loss depends on how well they learn."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH // CONTEXT)
        self.layers = nn.ModuleList(Experts() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, windows: Tensor, precision: str | None) -> Tensor:
        """Returns the loss on the last byte of each window."""
        x = self.embedding(windows[:, :-1]).flatten(1)
        update = torch.zeros_like(x)
        for layer in self.layers:
            update = update + layer(x + update, precision)
        return cross_entropy(self.head(update), windows[:, -1])


def make_batches(count: int, tokens: int, device: torch.device) -> Tensor:
    text = bytearray(b" ").join(paragraphs())
    windows = torch.frombuffer(text, dtype=torch.uint8).to(device).unfold(0, CONTEXT + 1, 1)
    return windows[torch.randint(len(windows), (count, tokens), device=device)]


def train(model: Model, batches: Tensor, precision: str | None) -> list[float]:
    """Returns each step's loss."""
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    losses = []
    for batch in batches:
        loss = model(batch.long(), precision)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def compare(curves: dict[str, list[float]]) -> bool:
    """Prints the curves as means over runs of steps. Returns whether all stay near the first."""
    first_name, *names = curves
    print(f"{'steps':>9}{first_name:>11}", *(f"{name:>10}{'gap':>8}" for name in names))
    count = len(curves[first_name])
    gaps, run = [], -(-count // POINTS)
    for first in range(0, count, run):
        base, *others = (statistics.fmean(x[first : first + run]) for x in curves.values())
        gaps += [loss / base - 1 for loss in others]
        steps = f"{first + 1}-{min(first + run, count)}"
        print(f"{steps:>9}{base:11.4f}", *(f"{x:10.4f}{x / base - 1:+8.2%}" for x in others))
    return all(abs(gap) <= TOLERANCE for gap in gaps)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, help="default: 300, on the CPU 100")
    parser.add_argument("--tokens", type=int, help="in a batch (default: 8192, on the CPU 256)")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    options = parser.parse_args(arguments)
    for name in ("steps", "tokens"):
        if (value := getattr(options, name)) is not None and value < 1:
            parser.error(f"--{name} is {value}; it must be at least 1")

    if reason := "--cpu was given" if options.cpu else why_no_gpu():
        device, steps, tokens = torch.device("cpu"), options.steps or 100, options.tokens or 256
        where = f"the CPU, because {reason}"
        match_cpu_threads()
    else:
        device, steps, tokens = torch.device("cuda"), options.steps or 300, options.tokens or 8192
        where = torch.cuda.get_device_name()
    print(f"{steps} steps of {tokens} tokens on {where}", flush=True)

    torch.manual_seed(0)
    model = Model().to(device)
    batches = make_batches(steps, tokens, device)
    together = compare(
        {name: train(copy.deepcopy(model), batches, x) for name, x in PRECISIONS.items()}
    )
    print(f"The curves {'stay within' if together else 'part by more than'} {TOLERANCE:.0%}.")
    return 0 if together else 1


if __name__ == "__main__":
    sys.exit(main())
