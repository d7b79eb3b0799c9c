"""The attention workloads."""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from .._attention import attention
from .._errors import Unsupported
from .._explain import explain
from .._reference import check_attention
from .attention_inputs import Inputs, Shape, shapes
from .attention_peers import PEERS
from .harness import Case, Contender, Settings, Workload
from .timing import Call, median_host_time, median_times

_SAMPLED_ROWS = 160  # More than a tile, so that each sample crosses an edge.
_HOST_CALLS = 200
_HOST_LENGTH = 128


def workloads(settings: Settings) -> list[Workload]:
    return [
        *(
            Workload(name, shape.what, partial(_speed, shape, settings))
            for name, shape in shapes(settings.device.type).items()
        ),
        Workload(
            "host",
            "time until a small call returns",
            partial(_host_time, settings),
            by_default=settings.device.type == "cuda",  # On the CPU a call also does the work.
        ),
    ]


def _instride(engine: str | None, x: Inputs) -> Call:
    options = x.shape.mask
    if x.cu_seqlens is not None:
        options["cu_seqlens_q"] = x.cu_seqlens
    return Call(partial(attention, x.q, x.k, x.v, engine=engine, **options))


def _callers(x: Inputs, settings: Settings) -> dict[str, Callable[[Inputs], Call]]:
    """instride's engines, then the peers, by name."""
    callers: dict[str, Callable[[Inputs], Call]] = {}
    for engine in settings.engines:
        try:
            name = engine or explain(attention, x.q, x.k, x.v, cu_seqlens_q=x.cu_seqlens).engine
        except Unsupported:
            name = "instride"  # The call itself will give the reason.
        callers[name] = partial(_instride, engine)
    return callers | {peer: PEERS[peer] for peer in settings.peers}


def _contenders(x: Inputs, settings: Settings) -> Iterator[Contender]:
    for layout in settings.layouts:
        stored = x.stored(layout)
        for name, caller in _callers(stored, settings).items():
            yield Contender(name, name in PEERS, layout, partial(caller, stored))


def _check(x: Inputs, out: Tensor, slack: float) -> float:
    """Applies the accuracy rule at the start, at the end and at two places between."""
    shape = x.shape
    if out.shape != (*x.q.shape[:-1], x.v.shape[-1]):
        raise AssertionError(f"out has shape {tuple(out.shape)}")
    if not out.isfinite().all():
        raise AssertionError("out is not finite")
    chance = random.Random(0)
    places = [(0.0,) * 3, (1.0,) * 3, *(tuple(chance.random() for _ in range(3)) for _ in range(2))]
    group = shape.heads // shape.kv_heads
    largest = 0.0
    for along_batch, along_rows, along_heads in places:
        index = round(along_batch * (len(shape.key_lengths) - 1))
        o, q, k, v = (x.sequence(tensor, index) for tensor in (out, x.q, x.k, x.v))
        first = round(along_rows * max(q.shape[1] - _SAMPLED_ROWS, 0))
        head = round(along_heads * (shape.kv_heads - 1))
        queries = slice(first, first + _SAMPLED_ROWS)
        # Cutting the keys where the queries end leaves the diagonal in place.
        keys = slice(queries.stop if shape.causal else None)
        o, q = (tensor[:, queries, head * group : (head + 1) * group] for tensor in (o, q))
        k, v = (tensor[:, keys, head : head + 1] for tensor in (k, v))
        try:
            errors = check_attention(o, None, q, k, v, slack=slack, **shape.mask)
        except AssertionError as error:
            where = f"sequence {index}, from row {first} and head {head * group}"
            raise AssertionError(f"in {where}, {error}") from None
        largest = max(largest, errors.out.largest)
    return largest


def _speed(shape: Shape, settings: Settings) -> Iterator[Case]:
    x = Inputs.random(shape, settings.device, settings.dtype)
    yield Case(
        shape.what,
        shape.operations,
        list(_contenders(x, settings)),
        partial(_check, x),
        lambda calls: median_times(list(calls.values()), settings.device),
    )


def _host_time(settings: Settings) -> Iterator[Case]:
    """Calls that are too small to keep a GPU busy: at one length, then each at a new one."""
    settings = replace(settings, layouts=("compact",))

    def inputs(packed: bool, length: int) -> Inputs:
        shape = Shape("", heads=4, kv_heads=4, d=128, causal=True, batch=1, seq=length)
        if packed:
            shape = replace(shape, lengths=(length // 3, length - length // 3))
        return Inputs.random(shape, settings.device, settings.dtype)

    def time(series: list[Inputs], calls: dict[tuple[str, str], Call]) -> list[float]:
        callers = _callers(series[0], settings)
        return [
            median_host_time([callers[name](x) for x in series], settings.device)
            for name, _ in calls
        ]

    for form, packed in (("dense", False), ("packed", True)):
        fixed = inputs(packed, _HOST_LENGTH)
        fresh = [inputs(packed, _HOST_LENGTH + 1 + i) for i in range(_HOST_CALLS)]
        for lengths, series in (("one length", [fixed] * _HOST_CALLS), ("new lengths", fresh)):
            yield Case(
                f"{form}, {lengths}",
                None,
                list(_contenders(fixed, settings)),
                partial(_check, fixed),
                partial(time, series),
            )
