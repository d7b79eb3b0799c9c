"""Serves a changing batch of requests from a paged cache, by replaying one CUDA graph.

Requests arrive, have their prompts read in chunks, decode and finish, while pages are allocated and
freed. The graph appends a step's keys and values, then attends. Random tensors stand for the model.
Every step is checked against a plain formula over an unpaged copy of the cache. The exit status is
1 if a step is wrong or device memory grows. On the CPU the same steps run with no graph.
"""

import argparse
import itertools
import math
import random
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

import instride
from common import match_cpu_threads, why_no_gpu

HEADS, KV_HEADS, HEAD_SIZE = 8, 2, 64
SLOTS = 8  # Requests at once.
TOKENS, CHUNK = 128, 64  # New tokens in a step: in all, and of one request.
PAGE_SIZE, PAGES, LONGEST = 16, 200, 640
WIDTH = LONGEST // PAGE_SIZE  # Of the page table.
REPORTS = 10
# Rounding the weights, and then the output, each err by up to 2^-8 of the weighted mean of |v|.
TOLERANCE = 2**-7


@dataclass
class Request:
    prompt: int
    total: int  # With the tokens that it decodes.
    length: int = 0  # In the cache.
    pages: list[int] = field(default_factory=list)


class Scheduler:
    """Decides each step's batch, on the host."""

    def __init__(self) -> None:
        self.random = random.Random(0)
        self.slots: list[Request | None] = [None] * SLOTS
        self.free_pages = list(range(PAGES))
        self.counts: Counter[str] = Counter()

    def _retire_and_admit(self) -> None:
        for slot, request in enumerate(self.slots):
            if request and request.length == request.total:
                self.free_pages += request.pages
                self.slots[slot] = None
                self.counts["finished"] += 1
        if None in self.slots and self.random.random() < 0.3:
            prompt = self.random.randint(1, self.random.choice([40, LONGEST - 40]))
            request = Request(prompt, prompt + self.random.randint(1, 40))
            # It waits unless every request can then run to its end.
            if sum(math.ceil(r.total / PAGE_SIZE) for r in [request, *self.slots] if r) <= PAGES:
                self.slots[self.slots.index(None)] = request

    def step(self) -> list[int]:
        """The offsets, the lengths and the page table, end to end."""
        self._retire_and_admit()
        queries, lengths, table = [], [], []
        budget = TOKENS - SLOTS  # For prompts. Every request can always decode.
        for request in self.slots:
            count, length, pages = 0, 0, []
            if request:
                if request.length < request.prompt:
                    count = min(request.prompt - request.length, CHUNK, budget)
                    budget -= count
                    self.counts["prompt tokens"] += count
                else:
                    count = 1
                    self.counts["decoded"] += 1
                request.length += count
                while len(request.pages) * PAGE_SIZE < request.length:
                    request.pages.append(self.free_pages.pop())
                length, pages = request.length, request.pages
            queries.append(count)
            lengths.append(length)
            table += pages + [-1] * (WIDTH - len(pages))
        return [0, *itertools.accumulate(queries), *lengths, *table]


class Server:
    """The buffers that every step uses."""

    def __init__(self, device: torch.device) -> None:
        self.batch = torch.zeros(2 * SLOTS + 1 + SLOTS * WIDTH, dtype=torch.int32, device=device)
        self.offsets, self.lengths, table = self.batch.split_with_sizes(
            [SLOTS + 1, SLOTS, SLOTS * WIDTH]
        )
        self.table = table.view(SLOTS, WIDTH)
        self.qkv = torch.zeros(
            TOKENS, HEADS + 2 * KV_HEADS, HEAD_SIZE, dtype=torch.bfloat16, device=device
        )
        self.q, self.k, self.v = self.qkv.split_with_sizes([HEADS, KV_HEADS, KV_HEADS], dim=1)
        self.out = self.q.new_empty(self.q.shape)
        self.k_cache, self.v_cache = (
            self.q.new_full((PAGES, PAGE_SIZE, KV_HEADS, HEAD_SIZE), math.nan) for _ in "kv"
        )

    def step(self) -> None:
        instride.append_to_cache(
            self.k,
            self.v,
            self.k_cache,
            self.v_cache,
            self.lengths,
            page_table=self.table,
            cu_seqlens_q=self.offsets,
        )
        instride.attention(
            self.q,
            self.k_cache,
            self.v_cache,
            causal=True,
            page_table=self.table,
            cu_seqlens_q=self.offsets,
            seqlens_k=self.lengths,
            out=self.out,
        )


class Checker:
    """Keeps each slot's keys and values in order. It knows nothing of pages."""

    def __init__(self, device: torch.device) -> None:
        # The last position takes the rows of no request.
        self.k, self.v = torch.zeros(2, SLOTS, LONGEST + 1, KV_HEADS, HEAD_SIZE, device=device)
        self.slots = torch.arange(SLOTS, device=device)[:, None]
        self.chunk, self.keys, self.tokens = (
            torch.arange(n, device=device) for n in (CHUNK, LONGEST + 1, TOKENS)
        )

    def error(self, server: Server) -> Tensor:
        """The step's largest error, over what is allowed."""
        counts = server.offsets.diff()[:, None]
        used = self.chunk < counts
        rows = (server.offsets[:-1, None] + self.chunk).where(used, 0)
        positions = (server.lengths[:, None] - counts + self.chunk).where(used, LONGEST)
        self.k[self.slots, positions] = server.k[rows].float()
        self.v[self.slots, positions] = server.v[rows].float()

        q, out = (
            x[rows].float().view(SLOTS, CHUNK, KV_HEADS, -1, HEAD_SIZE)
            for x in (server.q, server.out)
        )
        scores = torch.einsum("bihgd,bjhd->bhgij", q / math.sqrt(HEAD_SIZE), self.k)
        later = (self.keys > positions[..., None])[:, None, None]
        weights = scores.masked_fill_(later, -math.inf).softmax(-1)
        exact, size = (
            torch.einsum("bhgij,bjhd->bihgd", weights, v) for v in (self.v, self.v.abs())
        )
        errors = (
            ((out - exact).abs() / (TOLERANCE * size + 1e-6)).flatten(2).amax(-1).where(used, 0)
        )
        stray = server.out.flatten(1).any(-1) & (self.tokens >= server.offsets[-1])
        return errors.max().nan_to_num(math.inf).where(~stray.any(), math.inf)


def serve(steps: int, device: torch.device) -> bool:
    """Whether every step is right, with no growth in memory."""
    scheduler, server, checker = Scheduler(), Server(device), Checker(device)
    run, on_gpu = server.step, device.type == "cuda"
    if on_gpu:
        server.step()  # Loads the kernels.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            server.step()
        run = graph.replay

    errors, memory = torch.zeros(steps, device=device), []
    print(
        f"{'step':>6} {'prompt tokens':>14} {'decoded':>8} {'finished':>9} {'free pages':>11} error"
    )
    for step in range(steps):
        server.batch.copy_(torch.tensor(scheduler.step(), dtype=torch.int32), non_blocking=True)
        server.qkv.normal_()
        server.out.fill_(math.nan)
        run()
        errors[step] = checker.error(server)
        if (step + 1) * REPORTS // steps > step * REPORTS // steps:
            counts = scheduler.counts
            print(
                f"{step + 1:6} {counts['prompt tokens']:14} {counts['decoded']:8} "
                f"{counts['finished']:9} {len(scheduler.free_pages):11} "
                f"{errors.max().item():.0%} of the limit"
            )
            if on_gpu:
                memory.append(torch.cuda.memory_allocated())

    if wrong := (errors > 1).nonzero().flatten().tolist():
        print(f"{len(wrong)} steps are wrong, first step {wrong[0] + 1}.")
        return False
    print(f"All {steps} steps match the plain formula.")
    if memory and max(memory) > memory[0]:
        print(f"Device memory grew from {memory[0]} to {max(memory)} bytes.")
        return False
    if memory:
        print(f"Device memory stayed at {memory[0]} bytes.")
    return True


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="default: 1000")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}; it must be at least 1")

    if reason := "--cpu was given" if options.cpu else why_no_gpu():
        device, where = torch.device("cpu"), f"the CPU, because {reason}"
        match_cpu_threads()
    else:
        device, where = torch.device("cuda"), torch.cuda.get_device_name()
    print(f"{options.steps} steps on {where}", flush=True)
    torch.manual_seed(0)
    return 0 if serve(options.steps, device) else 1


if __name__ == "__main__":
    sys.exit(main())
