"""The product workloads."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .. import Unsupported, explain, grouped_matmul, grouped_mlp, matmul, moe
from . import products_peers
from .harness import Case, Contender, Settings, Workload
from .products_checks import check
from .products_inputs import LAYOUTS, Inputs, Shape, shapes
from .timing import Call, median_lone_time, median_times

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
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
            partial(_host_time if shape.from_python else _speed, shape, settings),
            by_default=bool(_directions(shape, settings)),
        )
        for name, shape in shapes(settings.device.type).items()
    ]


def _directions(shape: Shape, settings: Settings) -> list[str]:
    forward = "forward" in settings.directions and not shape.from_python
    step = "backward" in settings.directions and shape.is_mlp and not shape.decoding
    return ["forward"] * forward + [_STEP] * step


def _inputs(shape: Shape, settings: Settings) -> Inputs:
    dtype = settings.dtype
    if shape.dtype is not None and not settings.dtype_chosen:
        dtype = getattr(torch, shape.dtype)
        shape = replace(shape, what=f"{shape.what}, {shape.dtype}")
    return Inputs.random(shape, settings.device, dtype)


def _instride(engine: str | None, x: Inputs) -> Call:
    arguments, options = x.arguments()
    return Call(partial(_FUNCTIONS[x.shape.function], *arguments, engine=engine, **options))


def _step(caller: Callable[[Inputs], Call], x: Inputs) -> Call:
    """Forward, then backward through autograd, as in training."""
    leaves = [tensor.detach().requires_grad_() for tensor in (x.x, *x.weights, x.probs)]
    forward = caller(replace(x, x=leaves[0], weights=tuple(leaves[1:-1]), probs=leaves[-1]))

    def run() -> tuple[Tensor, ...]:
        out = forward.run()
        return out, *torch.autograd.grad(out, leaves, x.dout)

    return Call(run, forward.context, lambda outputs: tuple(t.detach() for t in outputs))


def _fastest_engine(x: Inputs) -> str:
    arguments, options = x.arguments()
    try:
        return explain(_FUNCTIONS[x.shape.function], *arguments, **options).engine
    except Unsupported:
        return "instride"  # The call itself will give the reason.


def _contenders(x: Inputs, settings: Settings, direction: str) -> list[Contender]:
    """On each layout instride's engines, then the peer. `moe` stands beside `grouped_mlp`."""

    def prepare(caller: Callable[[Inputs], Call], x: Inputs) -> Callable[[], Call]:
        return partial(_step, caller, x) if direction == _STEP else partial(caller, x)

    contenders = []
    for layout in LAYOUTS:
        stored = x.stored(layout)
        for engine in settings.engines:
            name, ours, base = engine or _fastest_engine(stored), partial(_instride, engine), None
            if x.shape.function == "moe":
                rows, base = stored.sorted(), f"{layout} grouped_mlp"
                contenders += [
                    Contender(name, False, base, prepare(ours, rows), partial(check, rows))
                ]
            contenders += [Contender(name, False, layout, prepare(ours, stored), relative_to=base)]
        peer = products_peers.name_for(x.shape, settings.device.type)
        if peer is not None and peer in settings.peers:
            contenders += [Contender(peer, True, layout, prepare(products_peers.call, stored))]
    return contenders


def _speed(workload: Shape, settings: Settings) -> Iterator[Case]:
    for shape in workload.cases():
        x = _inputs(shape, settings)
        weight_bytes = sum(map(math.prod, shape.weight_shapes)) * x.x.element_size()
        for direction in _directions(shape, settings):
            yield Case(
                x.shape.what,
                direction,
                None if shape.decoding else shape.operations * (3 if direction == _STEP else 1),
                _contenders(x, settings, direction),
                partial(check, x),
                lambda calls: median_times(list(calls.values()), settings.device),
                weight_bytes if shape.decoding else None,
            )


def _host_time(shape: Shape, settings: Settings) -> Iterator[Case]:
    def time(until_idle: bool, calls: dict[tuple[str, str], Call]) -> list[float]:
        device = settings.device
        return [median_lone_time(c, device, _HOST_SAMPLES, until_idle) for c in calls.values()]

    x = _inputs(shape, settings)
    contenders = _contenders(x, settings, _STEP)
    for what, until_idle in (("until the calls return", False), ("until the device is idle", True)):
        yield Case(what, _STEP, None, contenders, partial(check, x), partial(time, until_idle))
