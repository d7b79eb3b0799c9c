"""The attention workloads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from .. import attention, attention_backward
from .attention_checks import check_backward, check_forward, like
from .attention_inputs import Inputs, Shape, shapes
from .attention_peers import PEERS, among, witness
from .harness import Case, Check, Contender, Settings, Workload, fastest_engine
from .timing import Call, median_host_time, median_times

_HOST_CALLS = 200
_HOST_WARM_UP = 1000
_HOST_LENGTH = 128


def workloads(settings: Settings) -> list[Workload]:
    return [
        *(
            Workload(name, shape.what, partial(speed, shape, settings))
            for name, shape in shapes(settings.device.type).items()
        ),
        Workload(
            "host",
            "time until a small call returns",
            partial(_host_time, settings),
            # On the CPU a call also does the work.
            by_default=settings.device.type == "cuda" and "forward" in settings.directions,
        ),
    ]


def _instride(engine: str | None, x: Inputs) -> Call:
    return Call(partial(attention, x.q, x.k, x.v, engine=engine, **x.options))


@contextmanager
def _determinism(wanted: bool) -> Iterator[None]:
    """PyTorch's switch, which instride follows too, without its filling of new tensors."""
    filling: Any = torch.utils.deterministic
    before = torch.get_deterministic_debug_mode(), filling.fill_uninitialized_memory
    torch.set_deterministic_debug_mode("error" if wanted else "default")
    filling.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before[0])
        filling.fill_uninitialized_memory = before[1]


def _backward(caller: Callable[[Inputs], Call], deterministic: bool, x: Inputs) -> Call:
    """Runs forward once. Every contender's backward then goes through autograd, as in training."""
    q, k, v = (tensor.detach().requires_grad_() for tensor in (x.q, x.k, x.v))
    with _determinism(deterministic):
        forward = caller(replace(x, q=q, k=k, v=v))
        with forward.context():
            out = forward.output(forward.run())
    run = partial(torch.autograd.grad, out, (q, k, v), x.dout, retain_graph=True)
    return Call(run, partial(_determinism, deterministic))


def _fastest_engine(x: Inputs, direction: str) -> str:
    if direction == "forward":
        return fastest_engine(attention, x.q, x.k, x.v, seed=0, **x.options)
    lse = x.q.new_empty(x.q.shape[:-1], dtype=torch.float32).mT
    tensors = x.dout, x.q, x.k, x.v, x.dout, lse
    return fastest_engine(attention_backward, *tensors, seed=0, **x.options)


def _callers(x: Inputs, settings: Settings, direction: str) -> dict[str, Callable[[Inputs], Call]]:
    """instride's engines, then the peers, by name."""
    callers: dict[str, Callable[[Inputs], Call]] = {
        engine or _fastest_engine(x, direction): partial(_instride, engine)
        for engine in settings.engines
    }
    callers |= {peer: PEERS[peer] for peer in among(settings.peers, x.shape)}
    if direction == "forward":
        return callers
    return {
        name: partial(_backward, call, settings.deterministic) for name, call in callers.items()
    }


def _contenders(x: Inputs, settings: Settings, direction: str) -> Iterator[Contender]:
    for layout in settings.layouts:
        stored = x.stored(layout)
        for name, caller in _callers(stored, settings, direction).items():
            yield Contender(name, name in PEERS, layout, partial(caller, stored))


def _check(x: Inputs, settings: Settings, direction: str) -> Check:
    if not settings.brief:
        return partial(check_forward if direction == "forward" else check_backward, x)
    caller = witness if direction == "forward" else partial(_backward, witness, False)
    return like(partial(caller, x), x.shape.dropout)


def speed(shape: Shape, settings: Settings) -> Iterator[Case]:
    x = Inputs.random(shape, settings.device, settings.dtype_for(shape.dtype))
    if settings.brief and "backward" in settings.directions:
        # Forward is then that of training, and cuDNN builds two plans in place of three.
        for tensor in (x.q, x.k, x.v):
            tensor.requires_grad_()
    for direction in settings.directions:
        yield Case(
            shape.what,
            direction,
            shape.operations(direction),
            list(_contenders(x, settings, direction)),
            _check(x, settings, direction),
            lambda calls: median_times(list(calls.values()), settings.device, settings.brief),
        )


def _host_time(settings: Settings) -> Iterator[Case]:
    """Calls that are too small to keep a GPU busy: at one length, then each at a new one."""
    settings = replace(settings, layouts=("compact",))

    def inputs(is_varlen: bool, length: int) -> Inputs:
        shape = Shape("", heads=4, kv_heads=4, d=128, causal=True, batch=1, seq=length)
        if is_varlen:
            shape = replace(shape, lengths=(length // 3, length - length // 3))
        return Inputs.random(shape, settings.device, settings.dtype)

    def time(series: list[Inputs], calls: dict[tuple[str, str], Call]) -> list[float]:
        callers = _callers(series[0], settings, "forward")
        times = []
        for (name, _), warmed in calls.items():
            # The CPU's caches and clock take some hundreds of calls to settle.
            median_host_time([warmed] * _HOST_WARM_UP, settings.device)
            times.append(median_host_time([callers[name](x) for x in series], settings.device))
        return times

    for form, is_varlen in (("dense", False), ("packed", True)):
        fixed = inputs(is_varlen, _HOST_LENGTH)
        fresh = [inputs(is_varlen, _HOST_LENGTH + 1 + i) for i in range(_HOST_CALLS)]
        for lengths, series in (("one length", [fixed] * _HOST_CALLS), ("new lengths", fresh)):
            yield Case(
                f"{form}, {lengths}",
                "forward",
                None,
                list(_contenders(fixed, settings, "forward")),
                partial(check_forward, fixed),
                partial(time, series),
            )
