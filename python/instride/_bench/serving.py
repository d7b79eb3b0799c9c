"""The workloads of serving: attention over KV caches, appending to them, and merging."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import append_to_cache, attention, merge_attention
from .._reference import cache
from .._reference.merge import check_merge
from . import attention_inputs, attention_peers
from .harness import (
    Case,
    Check,
    Contender,
    Settings,
    Workload,
    check_copy,
    check_whole,
    fastest_engine,
)
from .serving_inputs import Arguments, Batch, Shape, shapes
from .timing import Call, median_times

_PAGE_SIZE = 16
_PAGED = f"pages of {_PAGE_SIZE}"
_PEERS = ("cudnn", "pytorch")
_MERGED_ROWS = 256  # Checked at each end.


def workloads(settings: Settings) -> list[Workload]:
    return [
        Workload(
            name, shape.what, partial(_cases, shape, settings), "forward" in settings.directions
        )
        for name, shape in shapes(settings.device.type).items()
    ]


def _cases(shape: Shape, settings: Settings) -> Iterator[Case]:
    def time(calls: dict[tuple[str, str], Call]) -> list[float]:
        return median_times(list(calls.values()), settings.device)

    batch = Batch.random(shape, settings)
    rows = list(_ROWS[shape.kind](batch, settings))
    operations = batch.operations() if shape.kind == "prefill" else None
    yield Case(shape.what, "forward", operations, rows, batch.check, time)


def _ours(
    settings: Settings,
    function: Callable[..., Any],
    layout: str,
    calls: Sequence[Arguments],
    check: Check,
    output: Callable[[list[Any]], Any] = lambda results: results[0],
    **fields: Any,
) -> Iterator[Contender]:
    """One for each engine. `calls` are timed together, and `output` takes their results."""

    def prepare(engine: str | None) -> Call:
        return Call(lambda: [function(**x, engine=engine) for x in calls], output=output)

    for engine in settings.engines:
        name = engine or fastest_engine(function, **calls[0])
        yield Contender(name, False, layout, partial(prepare, engine), check, **fields)


def _copy(layout: str, moved_bytes: int, device: torch.device) -> Contender:
    """Reads and writes that many bytes in all."""
    source = torch.ones(moved_bytes // 8, device=device)
    check = partial(check_copy, source)
    call = partial(Call, partial(torch.empty_like(source).copy_, source))
    return Contender("copy", True, layout, call, check, moved_bytes=2 * source.nbytes)


def _decode(batch: Batch, settings: Settings) -> Iterator[Contender]:
    def row(layout: str, values: Batch, x: Arguments) -> Iterator[Contender]:
        base, moved = None if layout == _PAGED else _PAGED, values.k.nbytes + values.v.nbytes
        return _ours(
            settings, attention, layout, [x], values.check, relative_to=base, moved_bytes=moved
        )

    paged, unpaged = batch.paged(_PAGE_SIZE), batch.unpaged()
    yield from row(_PAGED, batch, paged)
    yield from row("unpaged", batch, unpaged)
    yield from row("head-major pages", batch, batch.paged(_PAGE_SIZE, head_major=True))
    yield from row("pages of 1", batch, batch.paged(1))
    yield from row("deterministic", batch, paged | {"deterministic": True})
    others = {"E4M3": batch.in_e4m3(), "4 queries": batch.with_queries(4)}
    if len(batch.keys) > 1:
        others["skewed lengths"] = batch.skewed()
    for layout, other in others.items():
        yield from row(layout, other, other.paged(_PAGE_SIZE))

    q, k, v = (unpaged[name] for name in "qkv")
    # The one query sees every key.
    shape = attention_inputs.Shape("", q.shape[2], k.shape[2], q.shape[3], causal=False)
    dense = attention_inputs.Inputs(shape, q, k, v, q, None)
    for peer in (peer for peer in _PEERS if peer in settings.peers):
        for layout in (_PAGED, "unpaged"):
            yield Contender(peer, True, layout, partial(attention_peers.PEERS[peer], dense))


def _mla(batch: Batch, settings: Settings) -> Iterator[Contender]:
    others = {"E4M3": batch.in_e4m3(), "2 queries": batch.with_queries(2)}
    for layout, values in ({_PAGED: batch, "skewed lengths": batch.skewed()} | others).items():
        x, base = values.paged(_PAGE_SIZE), None if layout == _PAGED else _PAGED
        moved = values.k.nbytes
        yield from _ours(
            settings, attention, layout, [x], values.check, relative_to=base, moved_bytes=moved
        )


def _prefill(batch: Batch, settings: Settings) -> Iterator[Contender]:
    yield from _ours(settings, attention, "unpaged", [batch.unpaged()], batch.check)
    for layout, values, page_size in (
        (_PAGED, batch, _PAGE_SIZE),
        ("pages of 1", batch, 1),
        ("E4M3", batch.in_e4m3(), _PAGE_SIZE),
    ):
        x = values.paged(page_size)
        yield from _ours(settings, attention, layout, [x], values.check, relative_to="unpaged")


def _mixed(batch: Batch, settings: Settings) -> Iterator[Contender]:
    def joined(outs: list[Tensor]) -> Tensor:
        return torch.cat([out.flatten(0, -3) for out in outs])

    decoding = batch.queries.count(1)
    parts = [batch.part(0, decoding), batch.part(decoding, len(batch.keys))]
    apart = [part.paged(_PAGE_SIZE) for part in parts]
    yield from _ours(settings, attention, "two calls", apart, batch.check, joined)
    for layout, values, x in zip(
        ["one call", "decode alone", "prefill alone"],
        [batch, *parts],
        [batch.paged(_PAGE_SIZE), *apart],
        strict=True,
    ):
        yield from _ours(settings, attention, layout, [x], values.check, relative_to="two calls")


def _append(batch: Batch, settings: Settings) -> Iterator[Contender]:
    new = {"k": batch.last_rows(batch.k), "v": batch.last_rows(batch.v)}
    for layout, values in ((_PAGED, batch), ("E4M3", batch.in_e4m3())):
        yield from _append_in(layout, values, new, settings)


def _append_in(
    layout: str, values: Batch, new: Arguments, settings: Settings
) -> Iterator[Contender]:
    x = values.paged(_PAGE_SIZE)
    q, caches = x.pop("q"), (x["k"].zero_(), x["v"].zero_())
    del x["causal"]
    x |= {name: rows.view(*q.shape[:-2], *rows.shape[1:]) for name, rows in new.items()}
    x["k_cache"], x["v_cache"] = caches

    def check(results: tuple[Tensor, Tensor], slack: float) -> float:
        stored = cache.gather(*results, x["page_table"], list(values.keys), varlen=True)[:2]
        for name, found, wanted in zip("kv", stored, (values.k, values.v), strict=True):
            if not torch.equal(values.last_rows(found), values.last_rows(wanted)):
                raise AssertionError(f"{name}_cache does not hold the new rows")
        return 0

    moved = sum(rows.nbytes + rows.numel() * values.k.element_size() for rows in new.values())
    yield from _ours(
        settings, append_to_cache, layout, [x], check, lambda _: caches, moved_bytes=moved
    )
    yield _copy(layout, moved, settings.device)


def _merge(batch: Batch, settings: Settings) -> Iterator[Contender]:
    out = batch.q
    lse = 3 * out[..., 0].T.float().contiguous()
    x = {"out_a": out, "lse_a": lse, "out_b": out.flip(0), "lse_b": lse.flip(0)}

    def check(results: tuple[Tensor, Tensor], slack: float) -> float:
        check_whole("out", results[0], out.shape)
        largest = 0.0
        for rows in (slice(_MERGED_ROWS), slice(-_MERGED_ROWS, None)):
            sample = [t[rows] if t.dim() == 3 else t[:, rows] for t in (*results, *x.values())]
            largest = max(largest, check_merge(sample[:2], sample[2:], out.dtype, slack)[0].largest)
        return largest

    moved = 3 * (out.nbytes + lse.nbytes)
    yield from _ours(settings, merge_attention, "compact", [x], check, moved_bytes=moved)
    yield _copy("compact", moved, settings.device)


_ROWS = {
    "decode": _decode,
    "mla": _mla,
    "prefill": _prefill,
    "mixed": _mixed,
    "append": _append,
    "merge": _merge,
}
