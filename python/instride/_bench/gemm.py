"""The GEMM workloads."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import QuantizedWeight, grouped_matmul, grouped_mlp, grouped_mlp_backward, matmul, moe
from . import gemm_peers
from .gemm_checks import check
from .gemm_inputs import LAYOUTS, Inputs, Shape, shapes
from .harness import Case, Check, Contender, Settings, Workload, fastest_engine
from .timing import Call, median_lone_time, median_times

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "matmul": matmul,
    "grouped_matmul": grouped_matmul,
    "grouped_mlp": grouped_mlp,
    "moe": moe,
}
_STEP = "forward+backward"
_HOST_SAMPLES = 300


def workloads(settings: Settings) -> list[Workload]:
    return [
        Workload(
            name,
            f"decoding, {shape.what}" if shape.decoding else shape.what,
            partial(_host_time if shape.from_python else speed, shape, settings),
            by_default=bool(directions(shape, settings)),
        )
        for name, shape in shapes(settings.device.type).items()
    ]


def directions(shape: Shape, settings: Settings) -> list[str]:
    has_forward = "forward" in settings.directions and not shape.from_python
    has_step = "backward" in settings.directions and shape.is_mlp and not shape.decoding
    return ["forward"] * has_forward + [_STEP] * has_step


def operations(shape: Shape, direction: str) -> int | None:
    return None if shape.decoding else shape.operations * (3 if direction == _STEP else 1)


def inputs(shape: Shape, settings: Settings) -> Inputs:
    if shape.dtype is not None and not settings.dtype_chosen:
        shape = replace(shape, what=f"{shape.what}, {shape.dtype}")
    return Inputs.random(shape, settings.device, settings.dtype_for(shape.dtype))


def forward(engine: str | None, x: Inputs) -> Call:
    arguments, options = x.arguments()
    return Call(partial(FUNCTIONS[x.shape.function], *arguments, engine=engine, **options))


def _step(caller: Callable[[Inputs], Call], x: Inputs) -> Call:
    """Forward, then backward through autograd, as in training."""
    plain = [w.weight if isinstance(w, QuantizedWeight) else w for w in x.weights]
    leaves = [tensor.detach().requires_grad_() for tensor in (x.x, *plain, x.probs)]
    weights = tuple(
        QuantizedWeight(leaf, w.forward, w.backward) if isinstance(w, QuantizedWeight) else leaf
        for leaf, w in zip(leaves[1:-1], x.weights, strict=True)
    )
    call = caller(replace(x, x=leaves[0], weights=weights, probs=leaves[-1]))

    def run() -> tuple[Tensor, ...]:
        out = call.run()
        return out, *torch.autograd.grad(out, leaves, x.dout)

    return Call(run, call.context, lambda outputs: tuple(t.detach() for t in outputs))


def step(engine: str | None, x: Inputs) -> Call:
    return _step(partial(forward, engine), x)


def _on_this_thread(prepare: Callable[[], Call]) -> Call:
    """Autograd otherwise hands a GPU's backward to another thread, and waits for it."""
    call = prepare()

    @contextmanager
    def context() -> Iterator[None]:
        with call.context(), torch.autograd.set_multithreading_enabled(False):
            yield

    return replace(call, context=context)


def explicit_step(engine: str | None, x: Inputs) -> Call:
    """The work of `_step`, allocations included, with no autograd."""
    w1, w2 = x.weights
    c_shape = len(x.x), w1.shape[-1]
    options: dict[str, Any] = x.arguments()[1] | {"engine": engine}

    def run() -> tuple[Tensor, ...]:
        c, dprobs = x.x.new_empty(c_shape), torch.empty_like(x.probs)
        out = grouped_mlp(x.x, w1, w2, x.groups, c=c, **options)
        gradients = grouped_mlp_backward(x.dout, x.x, w1, w2, x.groups, c, dprobs=dprobs, **options)
        return out, *gradients, dprobs

    return Call(run)


def engine_for(x: Inputs) -> str:
    arguments, options = x.arguments()
    return fastest_engine(FUNCTIONS[x.shape.function], *arguments, **options)


def _contenders(x: Inputs, settings: Settings, direction: str) -> list[Contender]:
    """On each layout instride's engines, then the peer. `moe` stands beside `grouped_mlp`."""

    def prepare(caller: Callable[[Inputs], Call], x: Inputs) -> Callable[[], Call]:
        return partial(_step, caller, x) if direction == _STEP else partial(caller, x)

    contenders = []
    for layout in LAYOUTS:
        stored = x.stored(layout)
        for engine in settings.engines:
            name, ours, base = engine or engine_for(stored), partial(forward, engine), None
            if x.shape.function == "moe":
                rows, base = stored.sorted(), f"{layout} grouped_mlp"
                contenders += [
                    Contender(name, False, base, prepare(ours, rows), partial(check, rows))
                ]
            contenders += [Contender(name, False, layout, prepare(ours, stored), relative_to=base)]
        peer = gemm_peers.name_for(x.shape, settings.device.type)
        if peer is not None and peer in settings.peers:
            theirs = partial(gemm_peers.call, any_shape=settings.brief)
            contenders += [Contender(peer, True, layout, prepare(theirs, stored))]
    return contenders


def speed(workload: Shape, settings: Settings) -> Iterator[Case]:
    for shape in workload.cases():
        x = inputs(shape, settings)
        weight_bytes = sum(map(math.prod, shape.weight_shapes)) * x.x.element_size()
        for direction in directions(shape, settings):
            yield Case(
                x.shape.what,
                direction,
                operations(shape, direction),
                _contenders(x, settings, direction),
                partial(check, x),
                lambda calls: median_times(list(calls.values()), settings.device, settings.brief),
                round(weight_bytes * shape.share_read) if shape.decoding else None,
            )


def _host_time(shape: Shape, settings: Settings) -> Iterator[Case]:
    x = inputs(shape, settings)
    explicit = [
        Contender(engine or engine_for(y), False, layout, partial(explicit_step, engine, y))
        for layout, y in zip(LAYOUTS, map(x.stored, LAYOUTS), strict=True)
        for engine in settings.engines
    ]
    return host_cases(_contenders(x, settings, _STEP), explicit, partial(check, x), settings)


def host_cases(
    usual: list[Contender], explicit: list[Contender], check: Check, settings: Settings
) -> Iterator[Case]:
    """Takes the contenders' steps through autograd, and those as two explicit calls."""

    def time(until_idle: bool, calls: dict[tuple[str, str], Call]) -> list[float]:
        device = settings.device
        return [median_lone_time(c, device, _HOST_SAMPLES, until_idle) for c in calls.values()]

    ways = {
        "": usual,
        "autograd on the calling thread, ": [
            replace(c, prepare=partial(_on_this_thread, c.prepare)) for c in usual
        ],
        "two explicit calls, ": explicit,
    }
    ends = {"until the calls return": False, "until the device is idle": True}
    for way, contenders in ways.items():
        for end, until_idle in ends.items():
            yield Case(way + end, _STEP, None, contenders, check, partial(time, until_idle))
