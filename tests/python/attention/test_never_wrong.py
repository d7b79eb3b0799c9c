"""The eighth promise of docs/contract.md, on attention and its caches: right, an error, or NaN."""

import math

import pytest
import torch

import instride
from support import observers
from support.harness import (
    GUARD,
    INF,
    NAN,
    Backward,
    Engine,
    directed_engines,
    embed,
    guards_hold,
    same_bits,
)
from support.observers import INT32_MAX, guarded
from support.reference import attention_backward
from support.serving import NAN_CODE, served

LEAST = torch.finfo(torch.bfloat16).min


@pytest.fixture(params=directed_engines("cpu", "sm80", "sm90"))
def directed(request):
    return Engine(*request.param)


def run_on_numbers(call):
    """Outputs that started as NaN would not show whether the call wrote it."""
    outputs = guarded({name: x.fill_(1) for name, x in call.blank_outputs().items()})
    workspace = observers.guarded_workspace(call, -1)
    results = call.run_into(workspace=workspace, **outputs)
    assert guards_hold(outputs | {"workspace": workspace})
    call.judge(results)
    return results


def nan_rows(x):
    """Each row must be NaN in all its elements, or in none."""
    nans = x.flatten(-2).isnan()
    assert torch.equal(nans.any(-1), nans.all(-1))
    return nans.any(-1).flatten().nonzero().flatten().tolist()


def assert_close(result, exact, dtype=torch.bfloat16):
    """Much finer than the accuracy rule, whose baseline a huge bias ruins."""
    limit = 4 * torch.finfo(dtype).eps * exact.abs().max()
    assert (result.double() - exact).abs().max() <= limit


class TestHugeBias:
    @pytest.mark.parametrize("value", [LEAST, -1e30, -1e9, -(2.0**24), -1e5, 1e9], ids=str)
    @pytest.mark.parametrize("d", [64, 128, 256])
    def test_a_row_keeps_the_count_of_its_keys(self, backward, value, d):
        q, k, v = (x.zero_() for x in backward.qkv(1, 1, 256, 1, 1, d))
        bias = backward.floats([value], torch.bfloat16).expand(1, 256)
        dv = backward.run(q, k, v, bias=bias, dout=torch.ones_like(q))[2]
        assert (dv == 1 / 256).all()

    @pytest.mark.parametrize("form", ["left pads", "shared by queries", "float32 and sinks"])
    @pytest.mark.parametrize("d", [64, 128, 192])
    def test_wholly_masked_rows_among_others(self, backward, form, d):
        q, k, v = backward.qkv(2, 200, 200, d=d)
        kept = torch.ones(2, 1, 200, 200, dtype=torch.bool, device=backward.device).tril()
        kept[0, :, :, :70] = False
        if form == "shared by queries":
            kept = kept[:, :, -1:].clone()
            kept[1] = False
        options = {"bias": torch.where(kept, 0, LEAST).to(q.dtype)}
        if form == "float32 and sinks":
            options = {"bias": options["bias"].float(), "sinks": backward.floats([LEAST, -INF] * 2)}
        call = backward.call(q, k, v, **options)
        exact = attention_backward(call.arguments["dout"], q, k, v, dtype=torch.float64, **options)
        for result, name in zip(call.check(), ["q", "k", "v", *reversed(options)], strict=True):
            assert_close(result, exact[name])

    def test_alibi_far_from_the_diagonal(self, backward):
        """The nearest kept keys lie 100 to either side, and the slope is 2^20."""
        q, k, v = (x.zero_() for x in backward.qkv(1, 101, 201, 1, 1))
        kept = torch.zeros(201, dtype=torch.bool, device=backward.device)
        kept[0] = kept[200] = True
        dout = torch.zeros_like(q)
        dout[:, 100] = 1
        options = {"bias": kept, "alibi_slopes": backward.floats([2**20]), "align": "top_left"}
        dv = backward.run(q, k, v, dout=dout, **options)[2]
        assert (dv[:, kept] == 0.5).all()

    def test_an_lse_that_covers_other_keys_too_stands(self, backward):
        """As in ring attention, whose backward takes one block of keys at a time."""
        q, k, v = (x.zero_() for x in backward.qkv(1, 1, 256, 1, 1))
        call = backward.call(q, k, v, bias=backward.floats([-2048]), dout=torch.ones_like(q))
        halves = {"k": k[:, :128], "v": v[:, :128]}
        assert (call.run(**halves)[2] == 1 / 256).all()

    def test_the_splits_of_split_kv_count_alike(self, engine):
        q, k, v = engine.qkv(1, 1, 4000, 1, 1)
        v[:, 3000:] += 4
        for value in (LEAST, 2.0**24 - 1, 2.0**26 - 4):
            out, _ = engine.run(q.zero_(), k, v, bias=engine.floats([value]))
            assert_close(out, v.double().mean(1, keepdim=True))

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
    @pytest.mark.parametrize("keys", [64, 4096])
    def test_huge_scores_that_tie_on_the_cpu(self, dtype, keys):
        engine = Engine("cpu", Backward)
        q, k, v = (x.fill_(2**14) for x in engine.qkv(1, 32, keys, 1, 1, dtype=dtype))
        dv = engine.run(q, k, v, dout=torch.ones_like(q))[2]
        assert_close(dv, torch.full_like(dv, 32 / keys, dtype=torch.float64), dtype)


class TestPartialSums:
    def test_halves_that_overflow_float16_cancel(self, backward):
        q, k, v = (x.zero_() for x in backward.qkv(1, 4096, 2, 1, 1, dtype=torch.float16))
        dout = torch.full_like(q, 1024)
        dout[:, 2048:] = -1024
        dout[:, 0] += 1
        assert (backward.run(q, k, v, dout=dout)[2] == 0.5).all()

    @pytest.mark.parametrize("d", [64, 128, 160, 256])
    def test_one_keys_dv_is_rounded_once(self, backward, dtype, d):
        q, k, v = backward.qkv(1, 339, 1, 12, 12, d, dtype=dtype)
        dout = (backward.randn(*q.shape, dtype=dtype) * 16).round()
        assert torch.equal(
            backward.run(q, k, v, dout=dout)[2], dout.double().sum(1, keepdim=True).to(dtype)
        )

    @pytest.mark.parametrize(
        ("queries", "keys", "d"),
        [(150, 140, 64), (2, 3000, 128), (1500, 60, 72), (90, 2500, 24), (70, 80, 256)],
    )
    @pytest.mark.parametrize(
        "layout", [{"align": 8}, {"step": 2, "shift": 1}], ids=["aligned", "strided"]
    )
    def test_float32_results_are_the_same_before_rounding(self, directed, queries, keys, d, layout):
        q, k, v = directed.qkv(2, queries, keys, d=d)
        lengths = {"seqlens_q": directed.ints([queries, 1]), "seqlens_k": directed.ints([keys, 9])}
        call = directed.call(q, k, v, **lengths)
        wide = {n: embed(x.float(), fill=GUARD, **layout) for n, x in call.blank_outputs().items()}
        results, expected = call.run_into(**wide), call.check()
        assert guards_hold(wide)
        assert call.agree(
            tuple(x.to(y.dtype) for x, y in zip(results, expected, strict=True)), expected
        )
        assert not torch.equal(results[0], results[0].bfloat16().float())


class TestNanInRealInput:
    @pytest.mark.parametrize("name", ["q", "k", "bias"])
    @pytest.mark.parametrize("d", [64, 128, 256])
    def test_reaches_every_gradient(self, backward, name, d):
        tensors = dict(zip("qkv", backward.qkv(2, 150, 140, d=d), strict=True))
        if name == "bias":
            tensors["bias"] = backward.randn(2, 4, 150, 140)
        tensors[name][0, 1, 1, 5] = NAN
        for gradient in backward.run(**tensors):
            assert gradient[0].isnan().any()
            assert gradient[1].isfinite().all()

    @pytest.mark.parametrize("value", [INF, -INF, NAN])
    @pytest.mark.parametrize("cache", ["k", "v"])
    @pytest.mark.parametrize("queries", [1, 130])
    def test_survives_an_e4m3_cache(self, engine, value, cache, queries):
        new = dict(zip("qkv", engine.qkv(2, queries, queries), strict=True))
        new[cache][0, 0, :, 3] = value
        caches = torch.zeros(2, 2, 600, 2, 64, dtype=torch.uint8, device=engine.device)
        options = {"seqlens_k": engine.ints([600, 600]), "engine": engine.name}
        instride.append_to_cache(new["k"], new["v"], *caches, **options)
        assert (caches["kv".index(cache), 0, -queries, :, 3] % 128 == NAN_CODE).all()
        out = instride.attention(new["q"], *caches, **options)
        assert out[0, ..., 3].isnan().all()
        assert out[1].isfinite().all()

    def test_a_cache_scale_of_zero(self, engine):
        _, k, v = engine.qkv(1, 1, 1)
        caches = torch.zeros(2, *k.shape, dtype=torch.uint8, device=engine.device)
        scale = engine.floats([1, 0])
        instride.append_to_cache(k, v, *caches, engine.ints([1]), k_scale=scale, engine=engine.name)
        assert (caches % 128 == NAN_CODE).all(-1).flatten().tolist() == [False, True, False, False]


# Four sequences of 100 rows, with one value changed; and the sequences that it spoils.
FAULTS = [
    ("cu_seqlens", [-5, 100, 200, 300, 400], [0]),
    ("cu_seqlens", [0, 100, 200, 300, 401], [3]),
    ("cu_seqlens", [0, 100, 200, 300, -1], [3]),
    ("cu_seqlens", [0, 100, 200, -(2**63), 400], [2, 3]),
    ("cu_seqlens", [0, 100, 200, 2**32 + 300, 400], [2, 3]),
    ("cu_seqlens", [0, 250, 200, 300, 400], [0, 1, 2]),
    ("cu_seqlens", [0, 100, 200, 150, 400], [1, 2, 3]),
    ("cu_seqlens", [INT32_MAX] * 5, [0, 1, 2, 3]),
    ("seqlens", [100, 101, 100, 100], [1]),
    ("seqlens", [-1, 100, 100, 2**32 + 5], [0, 3]),
]


class TestBadMetadata:
    @pytest.mark.parametrize(("name", "values", "spoiled"), FAULTS, ids=str)
    @pytest.mark.parametrize("side", ["q", "k"])
    def test_spoils_its_sequences_alone(self, directed, side, name, values, spoiled):
        q, k, v, options = directed.packed([100] * 4, [100] * 4)
        options[f"{name}_{side}"] = directed.ints(values, torch.int64)
        if side == "k":
            options |= {"sinks": directed.randn(4), "bias": directed.randn(4, 1, 1, 100)}
        call = directed.call(*(embed(x) for x in (q, k, v)), causal=True, **options)
        results = run_on_numbers(call)
        rows = [row for index in spoiled for row in range(100 * index, 100 * index + 100)]
        for x in results[: 3 if isinstance(call, Backward) else 1]:
            assert nan_rows(x) == rows

    @pytest.mark.parametrize(
        "offsets",
        [[300, 200, 100, 0], [0, 300] * 200, [150, -7, 10**9, 20], [0, 100, 200, 300, 0, 0, 0, 0]],
        ids=["reversed", "zigzag", "wild", "padded with zeros"],
    )
    @pytest.mark.parametrize("keys", [300, 13_000])
    def test_offsets_that_fall_far(self, directed, offsets, keys):
        q, k, v = (embed(x) for x in directed.qkv(None, 300, keys, d=16))
        results = run_on_numbers(directed.call(q, k, v, cu_seqlens_q=directed.ints(offsets)))
        assert nan_rows(results[0])[-150:] == list(range(150, 300))

    @pytest.mark.parametrize("queries", [1, 130])
    @pytest.mark.parametrize("length", [-1, 2001, INT32_MAX])
    def test_a_length_past_a_dense_cache(self, directed, queries, length):
        q, k, v = directed.qkv(3, queries, 2000)
        results = run_on_numbers(directed.call(q, k, v, seqlens_k=directed.ints([9, length, 2000])))
        assert nan_rows(results[0]) == list(range(queries, 2 * queries))

    def test_a_page_of_minus_one_is_not_page_zero(self, engine):
        q, k, v = engine.qkv(2, 1, 4)
        options = {"page_table": engine.ints([[1, -1], [0, -1]]), "seqlens_k": engine.ints([5, 4])}
        out, lse = run_on_numbers(engine.call(q, k, v, **options))
        assert nan_rows(out) == [0]
        assert lse[0].isnan().all()

    @pytest.mark.parametrize("queries", [1, 4, 140])
    @pytest.mark.parametrize("page_size", [1, 16, 64])
    @pytest.mark.parametrize(
        "form", [{}, {"e4m3": "one"}, {"d": 256}, {"layout": "every other"}], ids=str
    )
    def test_an_entry_that_names_no_page(self, engine, queries, page_size, form):
        if engine.name == "sm90" and "layout" in form:
            form = {"layout": "head-major"}
        call = served(engine, [(queries, 700)] * 4, page_size=page_size, **form)
        table, expected = call.arguments["page_table"], call.check()
        table[1, 300 // page_size], table[2, 0] = -1, len(call.qkv[1])
        results = run_on_numbers(call)
        assert nan_rows(results[0]) == list(range(queries, 3 * queries))
        assert all(same_bits(call.part(results, i), call.part(expected, i)) for i in (0, 3))

    @pytest.mark.parametrize("queries", [1, 140])
    def test_a_servers_padding_is_valid(self, engine, queries):
        """Idle slots with anything in their lengths and entries, and offsets that end early."""
        q, k, v = engine.qkv(None, 2 * queries + 9, 1)[0], *engine.qkv(6, 1, 16)[1:]
        options = {
            "cu_seqlens_q": engine.offsets([queries, 0, queries, 0, 0]),
            "seqlens_k": engine.ints([20, -1, 0, INT32_MAX, 7]),
            "page_table": engine.ints([[3, 4, -1]] + [[-1, 99, -1]] * 4),
        }
        out, _ = run_on_numbers(engine.call(q, k, v, **options))
        assert out[:queries].isfinite().all()
        assert (out[queries:] == 0).all()

    def test_a_graph_replays_into_a_fault_and_out_of_it(self, gpu_engine):
        call = served(gpu_engine, [(1, 900), (140, 300), (1, 50)])
        graph, results = observers.capture(call.run)
        for length in (900, 10**6, 900):
            call.arguments["seqlens_k"][0] = length
            graph.replay()
            call.judge(results)
            assert math.isnan(results[0].sum()) == (length > 900)
