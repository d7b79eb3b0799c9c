"""The clocks. Every time is in microseconds."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

ROUNDS = 3
_GPU_CALLS = 10
_CPU_CALLS = 5
_PAUSE_MS = 15
_BRIEF = 2, 3  # Rounds, and calls in each.
_FLUSH_BYTES = 256 << 20  # Several times any GPU's L2.


@dataclass(frozen=True)
class Call:
    run: Callable[[], Any]
    # Entered outside the timed region, as a program would select a back end once.
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    # Turns what `run` returns into the tensors to check, also outside the timed region.
    output: Callable[[Any], Any] = lambda out: out


def median_times(calls: Sequence[Call], device: torch.device, brief: bool = False) -> list[float]:
    """Each warmed call's median, over interleaved rounds so that all see the same drift."""
    on_gpu = device.type == "cuda"
    usual = ROUNDS, _GPU_CALLS if on_gpu else _CPU_CALLS
    rounds, count = _BRIEF if brief else usual
    time_round = _GpuRound(device) if on_gpu else _cpu_round
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, times in zip(calls, samples, strict=True):
            with call.context():
                times += time_round(call.run, count)
    return [statistics.median(times) for times in samples]


def median_host_time(calls: Sequence[Call], device: torch.device) -> float:
    """How long the calls take to return. Gives up early on ones that compile for each shape."""
    queue_depth, compiling_us = 25, 10_000
    times: list[float] = []
    with calls[0].context():
        for call in calls:
            if len(times) % queue_depth == 0:
                synchronize(device)  # A full launch queue would make the host wait for the GPU.
            times.append(_wall_time(call.run))
            if len(times) == 5 and statistics.median(times) > compiling_us:
                break
    synchronize(device)
    return statistics.median(times)


def median_lone_time(call: Call, device: torch.device, samples: int, until_idle: bool) -> float:
    """Of calls that each find the device idle: until they return, or until it is idle again."""

    def run() -> None:
        call.run()
        if until_idle:
            synchronize(device)

    times = []
    with call.context():
        for _ in range(2 * samples):  # The first half lets the CPU's caches and clock settle.
            synchronize(device)
            times.append(_wall_time(run))
    synchronize(device)
    return statistics.median(times[samples:])


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _wall_time(run: Callable[[], Any]) -> float:
    start = time.perf_counter_ns()
    run()
    return (time.perf_counter_ns() - start) / 1e3


def _cpu_round(run: Callable[[], Any], count: int) -> list[float]:
    time.sleep(_PAUSE_MS / 1e3)  # The last contender's threads may still be spinning.
    return [_wall_time(run) for _ in range(count)]


class _GpuRound:
    """Events around each whole call, from a cold L2."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._flush = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=device)
        self._cycles_per_ms = torch.cuda.get_device_properties(device).clock_rate

    def __call__(self, run: Callable[[], Any], count: int) -> list[float]:
        cuda: Any = torch.cuda  # Its events have no annotations.
        events = [
            (cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)) for _ in range(count)
        ]
        # The host queues the whole round while the device sleeps, so no host time is counted.
        cuda._sleep(_PAUSE_MS * self._cycles_per_ms)
        for start, end in events:
            self._flush.zero_()
            start.record()
            run()
            end.record()
        synchronize(self._device)
        return [start.elapsed_time(end) * 1e3 for start, end in events]
