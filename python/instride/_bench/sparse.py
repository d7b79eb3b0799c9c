"""The workloads of sparse attention, its indexer, top-k and the indexer's loss."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import (
    indexer_loss,
    indexer_loss_backward,
    indexer_scores,
    indexer_topk,
    quantize,
    sparse_attention,
    sparse_attention_backward,
    topk,
)
from .._reference.sparse import VALUE_SIZE
from . import sparse_checks as checks
from .harness import Case, Contender, Settings, Workload, fastest_engine
from .sparse_checks import Arguments
from .timing import Call, median_times

PEERS = {"cuda": "topk", "cpu": "pytorch"}  # Both are torch.topk.
_INDEX_SIZE = 128


@dataclass(frozen=True)
class Shape:
    what: str
    kind: str  # "attention", "indexer" or "loss". The last two are causal.
    queries: int
    keys: int
    topk: int
    heads: int = 0
    d: int = 0
    index_heads: int = 0
    also_deterministic: bool = False  # Its backward has a second row.

    def operations(self, direction: str) -> int:
        """Of the GEMMs, with those that backward repeats."""
        forward, pairs = direction == "forward", self.queries * self.topk
        if self.kind == "attention":
            columns = self.d + VALUE_SIZE if forward else 3 * self.d + 2 * VALUE_SIZE
            return 2 * pairs * self.heads * columns
        if self.kind == "indexer":
            pairs = sum(range(self.keys - self.queries + 1, self.keys + 1))
        indexing = self.index_heads * _INDEX_SIZE * (1 if forward else 3)
        return 2 * pairs * (self.heads * self.d + indexing)


def shapes(device: str) -> dict[str, Shape]:
    listed = json.loads(Path(__file__).with_suffix(".json").read_text())[device]
    return {name: Shape(**fields) for name, fields in listed.items()}


def workloads(settings: Settings) -> list[Workload]:
    cases = {"attention": _attention, "indexer": _indexer, "loss": _loss}
    return [
        Workload(
            name,
            shape.what,
            partial(cases[shape.kind], shape, settings),
            shape.kind != "indexer" or "forward" in settings.directions,
        )
        for name, shape in shapes(settings.device.type).items()
    ]


class Inputs:
    def __init__(self, shape: Shape, settings: Settings) -> None:
        self.shape, self.device, self.dtype = shape, settings.device, settings.dtype
        self.generator = torch.Generator(self.device).manual_seed(0)

    def normal(self, *sizes: int, dtype: torch.dtype | None = None) -> Tensor:
        x = torch.empty(sizes, device=self.device, dtype=dtype or self.dtype)
        return x.normal_(generator=self.generator)

    def ends(self) -> Tensor:
        keys = self.shape.keys
        return torch.arange(keys - self.shape.queries, keys, device=self.device).int() + 1

    def indices(self) -> Tensor:
        """Distinct keys in random order."""
        shape = self.shape
        draws = self.normal(shape.queries, shape.keys, dtype=torch.float32)
        if shape.kind != "attention":
            later = torch.arange(shape.keys, device=self.device) >= self.ends()[:, None]
            draws.masked_fill_(later, -torch.inf)
        return draws.topk(shape.topk).indices.int()

    def attention(self) -> Arguments:
        shape = self.shape
        q, kv = self.normal(shape.queries, shape.heads, shape.d), self.normal(shape.keys, shape.d)
        return {"q": q, "kv": kv, "indices": self.indices()}

    def indexer(self) -> Arguments:
        shape = self.shape
        return {
            "q": self.normal(shape.queries, shape.index_heads, _INDEX_SIZE),
            "k": self.normal(shape.keys, _INDEX_SIZE),
            "weights": self.normal(shape.queries, shape.index_heads, dtype=torch.float32),
            "scale": (shape.index_heads * _INDEX_SIZE) ** -0.5,
        }


def _ours(
    settings: Settings,
    function: Callable[..., Any],
    layout: str,
    arguments: Arguments,
    check: Callable[[Arguments, Any, float], float],
    relative_to: str | None = None,
) -> list[Contender]:
    def call(engine: str | None) -> Call:
        return Call(partial(function, **arguments, engine=engine), output=_tensors)

    def name(engine: str | None) -> str:
        return engine or fastest_engine(function, **arguments)

    return [
        Contender(name(e), False, layout, partial(call, e), partial(check, arguments), relative_to)
        for e in settings.engines
    ]


def _tensors(results: Any) -> tuple[Tensor, ...]:
    return (results,) if torch.is_tensor(results) else tuple(x for x in results if x is not None)


def _case(
    settings: Settings, what: str, direction: str, operations: int | None, rows: list[Contender]
) -> Case:
    def time(calls: dict[tuple[str, str], Call]) -> list[float]:
        return median_times(list(calls.values()), settings.device)

    assert rows[0].check is not None  # Each contender has its own.
    return Case(what, direction, operations, rows, rows[0].check, time)


def _backward(
    shape: Shape,
    settings: Settings,
    function: Callable[..., Any],
    x: Arguments,
    check: Callable[[Arguments, Any, float], float],
) -> Case:
    rows = _ours(
        settings, function, "compact", x | {"deterministic": settings.deterministic}, check
    )
    if shape.also_deterministic and not settings.deterministic:
        x = x | {"deterministic": True}
        rows += _ours(settings, function, "deterministic", x, check, relative_to="compact")
    return _case(settings, shape.what, "backward", shape.operations("backward"), rows)


def _attention(shape: Shape, settings: Settings) -> Iterator[Case]:
    inputs = Inputs(shape, settings)
    x = inputs.attention()
    if "forward" in settings.directions:
        forward = x | {"return_lse": True}
        rows = _ours(settings, sparse_attention, "compact", forward, checks.attention)
        yield _case(settings, shape.what, "forward", shape.operations("forward"), rows)
    if "backward" in settings.directions:
        out, lse = sparse_attention(**x, return_lse=True, engine=settings.engines[0])
        x = x | {"out": out, "lse": lse, "dout": inputs.normal(*out.shape)}
        yield _backward(shape, settings, sparse_attention_backward, x, checks.attention_backward)


def _indexer(shape: Shape, settings: Settings) -> Iterator[Case]:
    inputs = Inputs(shape, settings)
    plain = inputs.indexer() | {"ends": inputs.ends()}
    q, k = (quantize(plain[name], "fp8_block") for name in "qk")
    # A positive factor on a query's head can go in its weight, which is where models put it.
    e4m3 = {"q": q.data, "k": k.data, "k_scales": k.scales[:, 0]}
    e4m3 = plain | e4m3 | {"weights": plain["weights"] * q.scales[..., 0]}
    types = {"E4M3": e4m3, str(settings.dtype).removeprefix("torch."): plain}

    def in_each_type(function: Callable[..., Any], check: Any, **options: Any) -> list[Contender]:
        return [
            c for t, x in types.items() for c in _ours(settings, function, t, x | options, check)
        ]

    operations = shape.operations("forward")
    yield _case(
        settings, "scores", "forward", operations, in_each_type(indexer_scores, checks.scores)
    )
    yield _topk(
        shape, settings, "normal", inputs.normal(shape.queries, shape.keys, dtype=torch.float32)
    )
    yield _topk(
        shape, settings, "the indexer's", indexer_scores(**e4m3, engine=settings.engines[0])
    )
    rows = in_each_type(indexer_topk, checks.indexer_topk, count=shape.topk)
    yield _case(settings, f"scores and top {shape.topk}", "forward", operations, rows)


def _topk(shape: Shape, settings: Settings, layout: str, scores: Tensor) -> Case:
    x = {"scores": scores, "k": shape.topk}
    rows = _ours(settings, topk, layout, x, checks.topk)
    if (peer := PEERS[settings.device.type]) in settings.peers:
        call = partial(Call, partial(torch.topk, scores, shape.topk, sorted=False))
        rows.append(Contender(peer, True, layout, call, partial(checks.any_topk, x)))
    return _case(settings, f"top {shape.topk}", "forward", None, rows)


def _loss(shape: Shape, settings: Settings) -> Iterator[Case]:
    inputs = Inputs(shape, settings)
    x, indexer = inputs.attention(), inputs.indexer()
    x["lse"] = sparse_attention(**x, return_lse=True, engine=settings.engines[0])[1]
    x |= {"index_q": indexer.pop("q"), "index_k": indexer.pop("k"), **indexer}
    if "forward" in settings.directions:
        rows = _ours(settings, indexer_loss, "compact", x, checks.loss)
        yield _case(settings, shape.what, "forward", shape.operations("forward"), rows)
    if "backward" in settings.directions:
        # The gradients of the sum over rows, which float16 can hold.
        x = x | {"dloss": torch.tensor(float(shape.queries), device=settings.device)}
        yield _backward(shape, settings, indexer_loss_backward, x, checks.loss_backward)
