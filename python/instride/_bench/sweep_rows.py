"""The sweep's shapes: a few centres, each with one or two of its axes varied at a time."""

import random
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from .attention_inputs import Shape as Attention
from .gemm_inputs import Shape as Gemm

Rows = dict[str, Attention | Gemm]


def rows(device: str) -> Rows:
    return _on_cpu() if device == "cpu" else _attention() | _matmul() | _experts()


def _name(kind: str, fields: dict[str, Any]) -> str:
    """Needs no quotes in a shell."""
    parts = (f"{key}={int(x) if isinstance(x, bool) else x}" for key, x in fields.items())
    return f"{kind}/{','.join(parts)}"


def _around(kind: str, centre: Attention, changes: Iterable[dict[str, Any]]) -> Rows:
    found: Rows = {}
    for change in changes:
        x = replace(centre, **change)
        what = (
            f"batch {x.batch}, {x.queries or x.seq} queries, {x.seq} keys, "
            f"{x.heads} heads on {x.kv_heads} of size {x.d}{', causal' * x.causal}"
        )
        found[_name(f"attention/{kind}", change)] = replace(x, what=what)
    return found


def _attention() -> Rows:
    causal = Attention("", heads=32, kv_heads=8, d=128, causal=True, batch=4, seq=2048)
    full = Attention("", heads=16, kv_heads=16, d=128, causal=False, batch=4, seq=2048)
    long = replace(causal, batch=1, heads=2, kv_heads=1)
    sizes = [{"d": d} for d in (32, 40, 64, 80, 96, 112, 128, 160, 192, 256)]
    short = [{"seq": seq, "batch": 16384 // seq} for seq in (64, 128, 256, 512)]
    ragged = [(333, 7), (1025, 16), (3500, 4), (4099, 2), (7000, 3)]
    options: list[dict[str, Any]] = [{"dtype": "float16"}, {"dropout": 0.1}]
    around_causal = [
        *sizes,
        *short,
        *({"seq": seq, "batch": 1} for seq in (64, 512, 2048, 8192)),
        *({"seq": seq, "batch": batch} for seq, batch in ragged),
        {"seq": 512, "batch": 256},
        {"kv_heads": 32},
        {"kv_heads": 1},
        {"kv_heads": 1, "batch": 1},
        {"heads": 28, "kv_heads": 4},
        {"d": 64, "seq": 256, "batch": 64},
        {"d": 256, "seq": 256, "batch": 32},
        *options,
    ]
    around_full = [
        *sizes,
        *short[::2],
        *({"seq": seq, "batch": 1} for seq in (256, 1024)),
        *({"d": 64, "seq": seq, "batch": n} for seq, n in ((65, 256), (197, 64), (1500, 1))),
        {"kv_heads": 1},
        *options,
        *({"bias": bias} for bias in ("additive", "boolean", "padding")),
        {"d": 64, "bias": "additive"},
        {"d": 64, "dropout": 0.1},
    ]
    cross = [
        *({"queries": 1, "seq": seq, "batch": n} for seq, n in ((512, 1), (2048, 256))),
        {"queries": 1, "seq": 8192, "kv_heads": 1},
        {"queries": 1, "seq": 8192, "d": 64},
        *({"queries": queries, "seq": 16384} for queries in (16, 64, 256)),
        *({"queries": 4096, "seq": seq} for seq in (16, 256)),
        *({"queries": 4096, "seq": 77, "d": d} for d in (40, 64)),
    ]
    lengths = [{"seq": 32768}, {"seq": 32768, "causal": False}, {"seq": 131072}]
    return (
        _around("causal", causal, around_causal)
        | _around("full", full, around_full)
        | _around("cross", full, cross)
        | _around("long", long, lengths)
    )


def _dense(kind: str, sizes: Iterable[tuple[int, int, int]], dtype: str | None = None) -> Rows:
    return {
        _name(f"matmul/{kind}", {"m": m, "n": n, "k": k}): Gemm(
            f"{m} x {n} x {k}", "matmul", k, n, [m], dtype=dtype
        )
        for m, n, k in sizes
    }


def _matmul() -> Rows:
    few_rows = [(m, 4096, 4096) for m in (1, 8, 32, 128, 256, 512)]
    skinny = [(4, 1024, 1024), (8, 128256, 4096), (16384, 8, 4096), (16384, 128, 4096)]
    deep = [(16, 16, 262144), (64, 64, 65536), (256, 256, 65536), (1024, 1024, 32768)]
    odd = [(200, 328, 520), (1000, 1000, 1000), (4097, 4104, 4088), (2048, 50257, 768)]
    return (
        _dense("square", [(size,) * 3 for size in (64, 256, 512, 1024, 1536, 2048, 4096)])
        | _dense("skinny", few_rows + skinny)
        | _dense("shallow", [(8192, 8192, 16), (8192, 8192, 256)])
        | _dense("deep", [*deep, (32, 4096, 28672)])
        | _dense("odd", [*odd, (1023, 1025, 1027)])
        | _dense("float16", [(16, 4096, 4096), (4096, 4096, 4096)], "float16")
    )


def _grouped(function: str, experts: int, mean: int, k: int = 2048, n: int = 512) -> Rows:
    """Each group has from half the mean to one and a half times as many rows."""
    chance = random.Random(0)
    loads = [chance.randint(mean - mean // 2, mean + mean // 2) for _ in range(experts)]
    name = _name(function, {"experts": experts, "rows": mean, "k": k, "n": n})
    return {name: Gemm(f"{sum(loads)} rows in {experts} groups", function, k, n, loads)}


def _experts() -> Rows:
    mlps = [
        *((experts, mean) for experts in (4, 32, 128, 512) for mean in (4, 128)),
        (4, 8192),
        (32, 32),
        (32, 1024),
        (256, 512),
        (8, 256, 4096, 14336),
        (64, 256, 512, 128),
        (32, 333, 2880, 2880),
        (60, 77, 2040, 1400),
        (7, 1001, 1000, 328),
    ]
    gemms = [(4, 64), (64, 256), (512, 16), (13, 333, 1000, 328)]
    found: Rows = {}
    for function, all_sizes in (("grouped_matmul", gemms), ("grouped_mlp", mlps)):
        for sizes in all_sizes:
            found |= _grouped(function, *sizes)
    return found


def _on_cpu() -> Rows:
    full = Attention("", heads=4, kv_heads=4, d=64, causal=False, batch=2, seq=256)
    changes: list[dict[str, Any]] = [
        *({"d": d} for d in (40, 256)),
        {"seq": 333, "causal": True, "kv_heads": 1},
        *({"queries": queries} for queries in (1, 16)),
        {"queries": 256, "seq": 7},
        {"dtype": "float16"},
        {"dropout": 0.1},
        *({"bias": bias} for bias in ("additive", "boolean", "padding")),
    ]
    return (
        _around("full", full, changes)
        | _dense("skinny", [(4, 512, 512)])
        | _dense("deep", [(16, 16, 8192)])
        | _dense("odd", [(127, 129, 131)])
        | _grouped("grouped_mlp", 4, 64, 136, 72)
        | _grouped("grouped_mlp", 32, 4, 128, 64)
    )
