"""Checks and times contenders, whatever the operation."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from .._errors import Unsupported
from .timing import Call, synchronize

# A peer only has to compute the same thing. PyTorch's float32 can miss the accuracy rule a little.
_PEER_SLACK = 8


class UsageError(Exception):
    """The options ask for something that does not exist."""


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    engines: tuple[str | None, ...]  # None is the fastest that serves.
    layouts: tuple[str, ...]
    peers: tuple[str, ...]
    directions: tuple[str, ...]  # "forward", "backward" or both.
    deterministic: bool  # Of backward.


@dataclass(frozen=True)
class Contender:
    name: str
    peer: bool
    layout: str
    prepare: Callable[[], Call]  # Raises Unsupported for work that it does not do.


@dataclass(frozen=True)
class Case:
    """One row of the table for each layout: contenders that compute the same thing."""

    what: str
    direction: str
    operations: float | None  # None where a rate would mean nothing.
    contenders: Sequence[Contender]
    # Takes a result and a multiple of the limit. Gives the largest error or raises AssertionError.
    check: Callable[[Any, float], float]
    # The microseconds of the checked calls, which are keyed by their contenders' names and layouts.
    time: Callable[[dict[tuple[str, str], Call]], list[float]]


@dataclass(frozen=True)
class Workload:
    name: str
    what: str
    cases: Callable[[], Iterable[Case]]  # Makes the tensors.
    by_default: bool = True


@dataclass
class Result:
    workload: str
    what: str
    direction: str
    layout: str
    contender: str
    peer: bool
    status: Literal["ok", "unsupported", "wrong", "failed"] = "ok"
    reason: str | None = None
    error: float | None = None
    microseconds: float | None = None
    tflops: float | None = None
    speedup: float | None = None  # The best peer's time on this layout, over this time.


def measure(workload: str, case: Case, device: torch.device) -> list[Result]:
    """Times the contenders whose results are right, and says what became of the others."""
    results = [
        Result(workload, case.what, case.direction, c.layout, c.name, c.peer)
        for c in case.contenders
    ]
    calls, timed = {}, []
    for contender, result in zip(case.contenders, results, strict=True):
        call = _checked(contender, case, result, device)
        if call is not None:
            calls[contender.name, contender.layout] = call
            timed.append(result)

    times = list(zip(timed, case.time(calls), strict=True))
    for result, microseconds in times:
        result.microseconds = microseconds
        if case.operations is not None:
            result.tflops = case.operations / microseconds / 1e6
        peers = [time for other, time in times if other.peer and other.layout == result.layout]
        if peers:
            result.speedup = min(peers) / microseconds
    return results


def _checked(contender: Contender, case: Case, result: Result, device: torch.device) -> Call | None:
    try:
        call = contender.prepare()
        with call.context():
            out = call.output(call.run())
        synchronize(device)
    except Exception as error:  # A peer may raise anything.
        result.status = "unsupported" if isinstance(error, Unsupported) else "failed"
        result.reason = str(error).strip().partition("\n")[0] or type(error).__name__
        return None
    try:
        result.error = case.check(out, _PEER_SLACK if contender.peer else 1)
    except AssertionError as error:
        result.status, result.reason = "wrong", str(error)
    # The allocator hands this memory to the next contender, which must not inherit a right answer.
    for tensor in out if isinstance(out, tuple) else (out,):
        tensor.fill_(math.nan)
    return call if result.status == "ok" else None
