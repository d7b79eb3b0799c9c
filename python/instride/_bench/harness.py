"""Checks and times contenders, whatever the operation."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch

from .._errors import Unsupported
from .._explain import explain
from .._operation import OPERATIONS, Operation
from .timing import Call, synchronize

# A peer only has to compute the same thing. PyTorch's float32 can miss the accuracy rule a little.
_PEER_SLACK = 8

# Takes a result and a multiple of the limit. Gives the largest error or raises AssertionError.
Check = Callable[[Any, float], float]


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
    dtype_chosen: bool = False  # By the user, so that it overrides a workload's own.
    # Of the rows with quantised tensors. None of either stands for all.
    formats: tuple[str, ...] = ()
    modes: tuple[str, ...] = ()
    brief: bool = False  # Fewer calls, a cheaper check of attention, and less compiling by peers.

    def dtype_for(self, own: str | None) -> torch.dtype:
        return self.dtype if own is None or self.dtype_chosen else getattr(torch, own)

    def wants(self, format: str) -> bool:
        return not self.formats or format in self.formats


@dataclass(frozen=True)
class Contender:
    name: str
    peer: bool
    layout: str
    prepare: Callable[[], Call]  # Raises Unsupported for work that it does not do.
    check: Check | None = None  # In place of the case's.
    relative_to: str | None = None  # A layout, whose time this one is also given as a multiple of.
    moved_bytes: float | None = None  # Read plus written. A peer with these sets the bandwidth.
    unquantised: str | None = None  # A layout, whose speed this one is also given as a share of.
    weight_bytes: int | None = None  # In place of the case's.


@dataclass(frozen=True)
class Case:
    """One row of the table for each layout: contenders that compute the same thing."""

    what: str
    direction: str
    operations: float | None  # None where a rate would mean nothing.
    contenders: Sequence[Contender]
    check: Check
    # The microseconds of the checked calls, which are keyed by their contenders' names and layouts.
    time: Callable[[dict[tuple[str, str], Call]], list[float]]
    weight_bytes: int | None = None  # Where reading the weights bounds the time.


@dataclass(frozen=True)
class Workload:
    name: str
    what: str
    cases: Callable[[], Iterable[Case]]  # Makes the tensors.
    by_default: bool = True
    family: str = ""


@dataclass
class Result:
    family: str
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
    weights_gbps: float | None = None
    gbps: float | None = None  # Of the bytes read plus written.
    share: float | None = None  # This bandwidth, over the peer's.
    speedup: float | None = None  # The best peer's time on this layout, over this time.
    ratio: float | None = None  # This time, over that of the layout which it is relative to.
    gain: float | None = None  # The time with nothing quantised, over this time.
    kernels: str | None = None  # Those of instride's that ran, with commas between.

    def fail(self, error: Exception) -> None:
        self.status = "unsupported" if isinstance(error, Unsupported) else "failed"
        self.reason = str(error).strip().partition("\n")[0] or type(error).__name__


def measure(workload: Workload, case: Case, device: torch.device) -> list[Result]:
    """Times the contenders whose results are right, and says what became of the others."""
    results, calls = {}, {}
    for c in case.contenders:
        result = Result(
            workload.family, workload.name, case.what, case.direction, c.layout, c.name, c.peer
        )
        results[c.name, c.layout] = result
        try:
            if call := _checked(c, case, result, device):
                calls[c.name, c.layout] = call
        except Exception as error:  # A peer may raise anything.
            result.fail(error)

    times: dict[tuple[str, str | None], float] = {}
    try:
        times.update(zip(calls, case.time(calls), strict=True))
    except Exception:
        for key, call in calls.items():
            try:
                (times[key],) = case.time({key: call})
            except Exception as error:
                results[key].fail(error)

    bandwidths = {
        (c.name, c.layout): c.moved_bytes / times[c.name, c.layout] / 1e3
        for c in case.contenders
        if c.moved_bytes is not None and (c.name, c.layout) in times
    }
    peak = max((rate for key, rate in bandwidths.items() if results[key].peer), default=None)
    for c in case.contenders:
        if (microseconds := times.get((c.name, c.layout))) is None:
            continue
        result = results[c.name, c.layout]
        result.microseconds = microseconds
        if case.operations is not None:
            result.tflops = case.operations / microseconds / 1e6
        if weight_bytes := c.weight_bytes or case.weight_bytes:
            result.weights_gbps = weight_bytes / microseconds / 1e3
        result.gbps = bandwidths.get((c.name, c.layout))
        if result.gbps and peak and not c.peer:
            result.share = result.gbps / peak
        peers = (times.get((other.name, c.layout)) for other in case.contenders if other.peer)
        if best := min(filter(None, peers), default=None):
            result.speedup = best / microseconds
        if base := times.get((c.name, c.relative_to)):
            result.ratio = microseconds / base
        if base := times.get((c.name, c.unquantised)):
            result.gain = base / microseconds
    return list(results.values())


def fastest_engine(function: Callable[..., Any], /, *args: Any, **options: Any) -> str:
    """The name of a contender that forces no engine."""
    try:
        return explain(function, *args, **options).engine
    except Unsupported:
        return "instride"  # The call itself will give the reason.


def check_copy(source: torch.Tensor, copy: torch.Tensor, slack: float) -> float:
    if not torch.equal(source, copy):
        raise AssertionError("the copy differs")
    return 0


def check_whole(name: str, result: torch.Tensor, shape: Sequence[int]) -> None:
    """What is cheap to ask of every element."""
    if result.shape != tuple(shape):
        raise AssertionError(f"{name} has shape {tuple(result.shape)}")
    if not result.isfinite().all():
        raise AssertionError(f"{name} is not finite")


@contextmanager
def _naming_kernels() -> Iterator[list[str]]:
    """Explains each call that reaches the extension, those that autograd makes included."""
    kernels: list[str] = []

    def explain_and_run(operation: Operation, run: Callable[..., Any], *arguments: Any) -> Any:
        *_, chosen, _declined = operation.core.explain(*arguments)
        kernels.extend(chosen)
        return run(*arguments)

    usual = {operation: operation.run for operation in OPERATIONS.values()}
    try:
        for operation, run in usual.items():
            operation.run = partial(explain_and_run, operation, run)
        yield kernels
    finally:
        for operation, run in usual.items():
            operation.run = run


def _checked(contender: Contender, case: Case, result: Result, device: torch.device) -> Call | None:
    call = contender.prepare()
    with call.context():
        with _naming_kernels() as kernels:
            returned = call.run()
        out = call.output(returned)
    if not contender.peer:
        result.kernels = ",".join(dict.fromkeys(kernels)) or None
    synchronize(device)
    try:
        result.error = (contender.check or case.check)(out, _PEER_SLACK if contender.peer else 1)
    except AssertionError as error:
        result.status, result.reason = "wrong", str(error)
    # The allocator hands this memory to the next contender, which must not inherit a right answer.
    for tensor in out if isinstance(out, tuple) else (out,):
        tensor.detach().fill_(math.nan if tensor.is_floating_point() else 0xFF)
    return call if result.status == "ok" else None
