"""`flash_attn_with_kvcache`, against a step that is done one sequence at a time."""

import numpy as np
import pytest
import torch
from torch._inductor.utils import run_and_get_code

from instride import Unsupported
from instride.compat import flash_attn_with_kvcache
from integrations.test_compat import (
    assert_accurate,
    compiled,
    dense_formula,
    on_each_device,
    on_gpu,
)
from support.harness import NAN, Operators, same_bits
from support.observers import capture

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:dynamo_pgo")

ROOM = 96
ROTARY = ("rotary_cos", "rotary_sin")
SCORE_OPTIONS = ("softmax_scale", "causal", "window_size", "softcap", "alibi_slopes")

# Each takes both caches, (2, slots, rows, Hk, D), and gives them in another layout.
LAYOUTS = {
    "compact": lambda x: x,
    "head-major": lambda x: x.transpose(2, 3).contiguous().transpose(2, 3),
    "fused": lambda x: x.movedim(0, 2).contiguous().movedim(2, 0),
    "row-major": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "cut short": lambda x: torch.cat([x, x[:, :, :5]], 2)[:, :, :-5],
}


def make_step(e, *features, queries=3, new=3, layout="compact", **options):
    """The arguments for three sequences. Whatever they do not hold is NaN."""
    a = {"q": e.randn(3, queries, 4, 64), "cache_seqlens": e.ints([70, 0, 31]), **options}
    shape = (5 if {"slots", "spare"} & {*features} else 3, ROOM)
    if new:
        a["k"], a["v"] = e.randn(2, 3, new, 2, 64)
    if "slots" in features:
        a["cache_batch_idx"] = e.ints([4, 0, 2])
    if "leftpad" in features:
        a["cache_leftpad"] = e.ints([13, 0, 30])
    if "pages" in features:
        a["block_table"], shape = e.ints([[7, 1, 4], [0, 9, 9], [3, 8, 9]]), (10, ROOM // 3)
    if "alibi" in features:
        a["alibi_slopes"] = e.randn(3, 4, dtype=torch.float32).abs() / 8
    if "rotary" in features or "partly rotary" in features:
        angles = 3 * e.randn(ROOM, 32 if "rotary" in features else 8)
        a["rotary_cos"], a["rotary_sin"] = angles.cos(), angles.sin()
    caches = torch.full((2, *shape, 2, 64), NAN, dtype=torch.bfloat16)
    for b in range(3):
        where = rows_of(a, b, *bounds(a, b))
        caches[:, where[0], where[1]] = e.host_randn(2, len(where[0]), 2, 64).bfloat16()
    a["k_cache"], a["v_cache"] = LAYOUTS[layout](caches.to(e.device))
    return a


def bounds(a, b):
    lengths = a["cache_seqlens"]
    end = ROOM if lengths is None else lengths if isinstance(lengths, int) else int(lengths[b])
    return int(a["cache_leftpad"][b]) if "cache_leftpad" in a else 0, end


def rows_of(a, b, start, end):
    """The first two indices, in a cache, of these positions of sequence b."""
    positions = torch.arange(start, end)
    if "block_table" in a:
        size = ROOM // 3
        return a["block_table"].cpu()[b, positions // size], positions % size
    slot = int(a["cache_batch_idx"][b]) if "cache_batch_idx" in a else b
    return torch.full_like(positions, slot), positions


def turned(a, x, positions):
    """Each pair of columns, as a complex number, times that of its position."""
    if "rotary_cos" not in a:
        return x
    turn = torch.complex(*(a[f"rotary_{f}"].cpu().double()[positions] for f in ("cos", "sin")))
    columns = torch.arange(2 * turn.shape[-1])
    pairs = columns.view(-1, 2) if a.get("rotary_interleaved", True) else columns.view(2, -1).T
    product = torch.view_as_complex(x[..., pairs].double().contiguous()) * turn[:, None]
    result = x.clone()
    result[..., pairs] = torch.view_as_real(product).to(x.dtype)
    return result


def formula(a, dtype):
    """out and lse, and both caches after the step."""
    q, *caches = (a[name].cpu().to(dtype, copy=True) for name in ("q", "k_cache", "v_cache"))
    options = {name: a[name] for name in SCORE_OPTIONS if name in a}
    is_masked = "causal" in a or "window_size" in a
    qs, ks, vs = [], [], []
    for b in range(3):
        start, end = bounds(a, b)
        qs.append(turned(a, q[b], end + torch.arange(q.shape[1]) * is_masked))
        if "k" in a:
            k, v = (a[name][b].cpu().to(dtype) for name in "kv")
            where = rows_of(a, b, end, end + len(k))
            caches[0][where], caches[1][where] = turned(a, k, end + torch.arange(len(k))), v
            end += len(k)
        ks.append(caches[0][rows_of(a, b, start, end)])
        vs.append(caches[1][rows_of(a, b, start, end)])
    return *dense_formula(qs, ks, vs, **options), *(x.nan_to_num(7) for x in caches)


def run(a):
    results = flash_attn_with_kvcache(**a, return_softmax_lse=True)
    return *results, *(a[name].nan_to_num(7) for name in ("k_cache", "v_cache"))


def check(a):
    exact, plain = formula(a, torch.float64), formula(a, torch.bfloat16)
    lengths = a["cache_seqlens"]
    before = lengths.clone() if torch.is_tensor(lengths) else None
    assert_accurate(run(a), exact, plain)
    assert before is None or torch.equal(lengths, before)


PLACES = [(), ("spare",), ("slots",), ("pages",), ("leftpad",), ("slots", "leftpad")]
STEPS = {
    "decode": ((), {"queries": 1, "new": 1}),
    "read only": ((), {"new": 0, "causal": True}),
    "more keys than queries": (("alibi",), {"new": 5, "causal": True, "softmax_scale": 0.2}),
    "one length": ((), {"cache_seqlens": 40, "window_size": (20, 1), "softcap": 2.0}),
    "no length": ((), {"cache_seqlens": None, "new": 0}),
    "rotary": (("rotary",), {}),
    "causal rotary": (("partly rotary",), {"causal": True, "rotary_interleaved": False}),
    "windowed rotary": (("partly rotary",), {"window_size": (9, -1)}),
}


@on_each_device
@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("place", PLACES, ids="+".join)
def test_a_step(engine, place, name):
    features, options = STEPS[name]
    check(make_step(engine, *place, *features, **options))


@on_each_device
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("place", [("slots",), ("slots", "leftpad")], ids="+".join)
def test_no_layout_of_a_cache_is_copied_and_no_value_is_read(engine, place, layout):
    a = make_step(engine, *place, "rotary", layout=layout, causal=True)
    check(a)
    with Operators() as operators:
        flash_attn_with_kvcache(**a)
    allowed = {"as_strided", "empty"}  # A view, and the workspace.
    largest = max(size for name, size in operators.seen if name not in allowed)
    assert largest < a["k_cache"].nbytes / 10
    assert "_local_scalar_dense" not in dict(operators.seen)


def test_out_alone_records_no_gradient_and_ignores_the_split_hint(cpu):
    for place in PLACES:
        a = make_step(cpu, *place)
        a["q"].requires_grad_()
        out = flash_attn_with_kvcache(**a, num_splits=4)
        assert same_bits(out, run(a)[0]) and not out.requires_grad


@on_each_device
@pytest.mark.parametrize("place", [(), ("leftpad",)], ids="+".join)
def test_autocast_follows_the_cache(engine, place):
    a = make_step(engine, *place)
    wide = {name: a[name].float() for name in "qkv"}
    with torch.autocast(engine.device.type, torch.float16), Operators() as operators:
        out = flash_attn_with_kvcache(**a | wide)
    assert all(size <= a["q"].nbytes for name, size in operators.seen if name == "_to_copy")
    exact, plain = formula(a, torch.float64), formula(a, torch.bfloat16)
    assert_accurate([out], exact[:1], plain[:1])


@on_each_device
@pytest.mark.parametrize("place", [("pages",), ("slots", "leftpad")], ids="+".join)
def test_inductor_writes_the_caches_in_place(engine, place):
    a = make_step(engine, *place, causal=True)
    exact, plain = formula(a, torch.float64), formula(a, torch.bfloat16)
    both = torch.stack([a.pop("k_cache"), a.pop("v_cache")], 2)

    def function(both):
        caches = {"k_cache": both[:, :, 0], "v_cache": both[:, :, 1]}
        return flash_attn_with_kvcache(**a, **caches, return_softmax_lse=True)

    results, (code,) = run_and_get_code(compiled(function), both)
    assert_accurate((*results, *both.nan_to_num(7).unbind(2)), exact, plain)
    allocations = [line for line in code.splitlines() if "= empty_strided" in line]
    assert allocations and not any("bfloat16" in line for line in allocations)


@on_each_device
@pytest.mark.parametrize("place", [(), ("leftpad",)], ids="+".join)
def test_a_new_length_needs_no_new_graph(engine, place):
    a = make_step(engine, *place, "partly rotary", cache_seqlens=60, window_size=(20, 0))

    def function(length):
        with torch.autocast(engine.device.type, torch.bfloat16):
            return run(a | {"cache_seqlens": length})

    graph = compiled(function, "aot_eager", dynamic=True)
    for index, length in enumerate([60, 63, 45]):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            results = graph(length)
        assert same_bits(results, function(length))


@on_each_device
def test_it_compiles_as_it_is_with_every_option(engine):
    features = "slots", "leftpad", "partly rotary", "alibi"
    a = make_step(engine, *features, layout="head-major", causal=True, softcap=4.0)
    exact, plain = formula(a, torch.float64), formula(a, torch.bfloat16)
    a["q"].requires_grad_()
    assert_accurate([compiled(flash_attn_with_kvcache, "aot_eager")(**a)], exact[:1], plain[:1])


@on_gpu
@pytest.mark.parametrize("place", [("pages",), ("slots", "leftpad")], ids="+".join)
def test_a_cuda_graph_replays_with_new_lengths(engine, place):
    a = make_step(engine, *place, "rotary", causal=True)
    graph, results = capture(lambda: run(a))
    a["cache_seqlens"] += 3
    exact, plain = formula(a, torch.float64), formula(a, torch.bfloat16)
    graph.replay()
    assert_accurate(results, exact, plain)


@on_each_device
@pytest.mark.parametrize(
    ("place", "name", "values"),
    [
        *[(place, "cache_seqlens", [ROOM, ROOM - 2, -1, -3, 2**31 - 1]) for place in PLACES],
        (("slots",), "cache_batch_idx", [-1, 5]),
        (("slots", "leftpad"), "cache_batch_idx", [-1, 5]),
        (("leftpad",), "cache_leftpad", [-1, 35, ROOM + 1, -(2**31)]),
        (("pages",), "block_table", [-1, 10]),
    ],
)
def test_a_bad_value_on_the_device_gives_nan_for_its_sequence(
    engine, place, name, values, monkeypatch
):
    monkeypatch.setattr("instride.compat._kvcache.has_values", lambda x: False)
    a = make_step(engine, *place, "rotary", causal=True)
    expected = run(a)[:2]
    for cache in a["k_cache"], a["v_cache"]:
        cache.nan_to_num_(7)
    for value in values:
        a[name][2] = value
        for result, right in zip(run(a)[:2], expected, strict=True):
            assert result[2].isnan().all(), value
            torch.testing.assert_close(result[:2], right[:2], rtol=2**-7, atol=2**-7)


@on_each_device
def test_a_query_past_the_rotary_tables_is_nan(engine):
    a = make_step(engine, "rotary", new=1, causal=True, cache_seqlens=ROOM - 1)
    out = flash_attn_with_kvcache(**a)
    assert out[:, 0].isfinite().all() and out[:, 1:].isnan().all()


@pytest.mark.parametrize("kind", [np.int32, torch.tensor])
def test_one_length_may_be_any_integer(cpu, kind):
    a = make_step(cpu, cache_seqlens=40)
    assert same_bits(run(a | {"cache_seqlens": kind(40)}), run(a))


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (ValueError, "need cache_seqlens", lambda a: {"cache_seqlens": None}),
        (ValueError, "cache_seqlens is -1", lambda a: {"cache_seqlens": -1}),
        (ValueError, "is 94 and 3 rows are new", lambda a: {"cache_seqlens": ROOM - 2}),
        (ValueError, r"\[1\] is 96", lambda a: {"cache_seqlens": torch.tensor([0, ROOM, 0])}),
        (ValueError, r"\[2\] is -1", lambda a: {"cache_seqlens": torch.tensor([0, 0, -1])}),
        (ValueError, "holds 96", lambda a: {"cache_seqlens": ROOM + 1, "k": None, "v": None}),
        (TypeError, "cache_seqlens must be", lambda a: {"cache_seqlens": [1, 2, 3]}),
        (TypeError, "cache_seqlens has dtype", lambda a: {"cache_seqlens": torch.ones(3)}),
        (ValueError, "cache_leftpad has shape", lambda a: {"cache_leftpad": torch.ones(2).int()}),
        (TypeError, "^k must be", lambda a: {"k": None}),
        (TypeError, "^v ", lambda a: {"v": None}),
        (ValueError, "rotary_cos and rotary_sin need k", lambda a: {"k": None, "v": None}),
        (TypeError, "rotary_sin must be", lambda a: {"rotary_sin": None}),
        (ValueError, "9 positions", lambda a: dict.fromkeys(ROTARY, torch.ones(9, 8))),
        (ValueError, "80 columns", lambda a: dict.fromkeys(ROTARY, torch.ones(ROOM, 40))),
        (ValueError, "2 slots", lambda a: {name: a[name][:2] for name in ("k_cache", "v_cache")}),
        (ValueError, "v_cache has shape", lambda a: {"v_cache": a["v_cache"][:, :9]}),
        (Unsupported, "k_cache has dtype", lambda a: {"k_cache": a["k_cache"].byte()}),
        (Unsupported, "cache_batch_idx is given", lambda a: with_pages(a, "cache_batch_idx")),
        (Unsupported, "cache_leftpad is given", lambda a: with_pages(a, "cache_leftpad")),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(cpu, error, message, changes):
    a = make_step(cpu, "rotary")
    before = a["k_cache"].clone(), a["v_cache"].clone()
    with pytest.raises(error, match=message):
        flash_attn_with_kvcache(**a | changes(a))
    assert same_bits((a["k_cache"], a["v_cache"]), before)


def with_pages(a, name):
    return {name: a["cache_seqlens"], "block_table": a["cache_seqlens"][:, None]}


def test_leftpad_needs_one_layout(cpu):
    a = make_step(cpu, "leftpad")
    a["v_cache"] = LAYOUTS["head-major"](a["v_cache"][None])[0]
    with pytest.raises(Unsupported, match="cache_leftpad"):
        flash_attn_with_kvcache(**a)
