"""Runs a test on every rank of a process group that lives on this machine's loopback interface."""

import contextlib
import functools
import importlib
import multiprocessing
import os
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from tempfile import TemporaryDirectory

import pytest
import torch
import torch.distributed as dist

TIMEOUT = 180  # Seconds for one test, which may have to start the ranks.
GRACE = 5  # Seconds for the other ranks once one has failed.


@dataclass(frozen=True)
class Rank:
    """What a test gets as its `world`."""

    rank: int
    size: int
    backend: str
    device: str


def on_every_rank(test):
    @functools.wraps(test)
    def run(world, **arguments):
        world.run(test, arguments)

    return run


class World:
    """Its processes start once, and again only after a test has left one of them stuck."""

    def __init__(self, size, backend, device):
        self.ranks = [Rank(rank, size, backend, device) for rank in range(size)]
        self.processes, self.pipes = [], []

    def start(self):
        # Forking saves each rank its imports, but CUDA does not survive it.
        context = multiprocessing.get_context(
            "spawn" if torch.cuda.is_available() else "forkserver"
        )
        context.set_forkserver_preload(["pytest", "instride.distributed", "torch.distributed.fsdp"])
        self.folder = TemporaryDirectory()
        for rank in self.ranks:
            ours, theirs = context.Pipe()
            arguments = rank, f"{self.folder.name}/store", theirs
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def stop(self):
        if not self.processes:
            return
        for pipe in self.pipes:
            pipe.close()
        deadline = time.monotonic() + GRACE
        for process in self.processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()
        self.processes, self.pipes = [], []
        self.folder.cleanup()

    def run(self, test, arguments):
        if not self.processes:
            self.start()
        for pipe in self.pipes:
            with contextlib.suppress(OSError):  # Reading finds out that the rank is gone.
                pipe.send((test.__module__, test.__name__, arguments))

        failures, pending, sound = {}, list(self.pipes), True
        deadline = time.monotonic() + TIMEOUT
        while pending and (ready := wait(pending, max(deadline - time.monotonic(), 0))):
            for pipe in ready:
                pending.remove(pipe)
                try:
                    failure = pipe.recv()
                except (EOFError, OSError):
                    failure, sound = "its process ended", False
                if failure:
                    failures[self.pipes.index(pipe)] = failure
                    deadline = min(deadline, time.monotonic() + GRACE)
        failures |= {self.pipes.index(pipe): "no answer" for pipe in pending}
        # A failure on a GPU may have spoilt the context.
        if pending or not sound or any("CUDA error" in text for text in failures.values()):
            self.stop()
        if failures:
            report = "\n".join(f"rank {rank}: {text}" for rank, text in failures.items())
            pytest.fail(report, pytrace=False)


def _serve(rank, store, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ["INSTRIDE_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    if rank.device == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group(
        rank.backend,
        store=dist.FileStore(store, rank.size),
        rank=rank.rank,
        world_size=rank.size,
        timeout=timedelta(seconds=TIMEOUT),
    )
    with contextlib.suppress(EOFError):
        while True:
            module, name, arguments = pipe.recv()
            try:
                torch.manual_seed(0)  # Every rank draws the same whole problem.
                getattr(importlib.import_module(module), name).__wrapped__(rank, **arguments)
            except BaseException:
                pipe.send(traceback.format_exc())
            else:
                pipe.send(None)
    dist.destroy_process_group()
