"""Every forward option, and E4M3, over caches."""

import pytest
import torch

from instride._reference import cache
from support.harness import INF, Forward, embed, same_bits
from support.serving import ALIGNED, MIXES, UNALIGNED, served

LENGTHS = [(1, 1100), (75, 140), (4, 300), (2, 0), (5, 3), (0, 8)]
B, H, SQ, SK = len(LENGTHS), 4, 75, 1100

OPTIONS = {
    "no mask": lambda e: {"causal": False},
    "window": lambda e: {"window": (100, None)},
    "two-sided window": lambda e: {"causal": False, "window": (17, 2)},
    "top left": lambda e: {"align": "top_left"},
    "sinks": lambda e: {"sinks": e.floats([0.5, 9, -INF, -3])},
    "sinks and window": lambda e: {"sinks": 3 * e.randn(H), "window": (5, None)},
    "softcap": lambda e: {"softcap": 2.0},
    "zero scale": lambda e: {"scale": 0.0},
    "negative scale": lambda e: {"scale": -0.2},
    "bias": lambda e: {"bias": e.randn(B, 1, SQ, SK)},
    "bias of heads and keys": lambda e: {"bias": e.randn(H, 1, SK, dtype=torch.float32)},
    "keep mask": lambda e: {"bias": e.keep_mask(SQ, SK)},
    "alibi": lambda e: {"alibi_slopes": e.randn(B, H).abs() / 16},
    "dropout": lambda e: {"dropout": 0.3, "seed": 2**40 + 1},
    "all": lambda e: {
        "window": (700, None),
        "softcap": 8.0,
        "sinks": e.randn(H),
        "bias": e.randn(SQ, SK),
        "alibi_slopes": e.floats([0.01, 0, 0.1, 0.002]),
        "dropout": 0.1,
        "seed": e.ints([5], torch.int64),
    },
}
CACHES = {"paged": {}, "unpaged": {"page_size": None}, "paged E4M3": {"e4m3": "each"}}


@pytest.mark.parametrize("form", CACHES)
@pytest.mark.parametrize("name", OPTIONS)
def test_option(engine, name, form):
    call = served(engine, LENGTHS, **CACHES[form], **OPTIONS[name](engine))
    call.check()


@pytest.mark.parametrize("name", ["bias", "dropout", "all"])
def test_option_on_dense_queries(engine, name):
    served(engine, LENGTHS, packed=False, page_size=100, spare=0, **OPTIONS[name](engine)).check()


def test_a_mask_that_hides_whole_splits_or_all(engine):
    keep = torch.zeros(H, 1, 4000, dtype=torch.bool)
    keep[0, :, :5] = keep[1, :, -5:] = keep[2, :, 2000] = True
    out, lse = served(engine, [(1, 4000)], bias=keep.to(engine.device)).check()
    assert (out[:, 3] == 0).all() and (lse[3] == -INF).all()


def test_the_sink_counts_once_however_many_splits(engine):
    call = served(engine, [(1, 6000), (2, 3000)], kv_heads=1, sinks=engine.floats([9, 12, 0, 30]))
    call.check_each()


@pytest.mark.parametrize("mix", ["decode", "mixed"])
def test_with_no_lse_or_with_strided_outputs(engine, mix):
    call = served(engine, [*MIXES[mix], (1, 2500)], gap=1)
    expected = call.check()
    assert same_bits(call.run(return_lse=False), expected[0])
    out, lse = call.blank_outputs().values()
    strided = {"out": embed(out, step=2, shift=1), "lse": embed(lse, order=[1, 0], pad=1)}
    assert same_bits(call.run_into(**strided), expected)


class TestE4M3:
    @pytest.mark.parametrize("scales", ["no", "one", "each"])
    @pytest.mark.parametrize("page_size", [None, 3, 16])
    def test_scales(self, engine, dtype, page_size, scales):
        served(engine, MIXES["mixed"], page_size=page_size, dtype=dtype, e4m3=scales).check()

    @pytest.mark.parametrize("page_size", [None, 16])
    @pytest.mark.parametrize("layout", ALIGNED)
    def test_dense_queries(self, engine, layout, page_size):
        options = {"page_size": page_size, "layout": layout, "packed": False, "d": 128}
        served(engine, MIXES["mixed"], e4m3="each", **options).check()

    @pytest.mark.parametrize("page_size", [None, 16])
    @pytest.mark.parametrize("layout", [*UNALIGNED, pytest.param({"align": 8, "pad": 1}, id="8")])
    def test_unaligned(self, any_layout_engine, layout, page_size):
        options = {"page_size": page_size, "layout": layout, "d": 50}
        served(any_layout_engine, [(1, 200), (70, 90)], e4m3="each", **options).check()

    def test_float8_tensors_and_any_form_of_scale_give_the_same_bits(self, engine):
        call = served(engine, MIXES["mixed"], e4m3="one")
        expected = call.check()
        given = call.arguments
        assert same_bits(
            call.run(**{x: given[x].view(torch.float8_e4m3fn) for x in "kv"}), expected
        )
        for form in (lambda x: x[0], lambda x: x.expand(2), lambda x: embed(x.expand(2), step=3)):
            scales = {name: form(given[name]) for name in ("k_scale", "v_scale")}
            assert same_bits(call.run(**scales), expected)

    @pytest.mark.parametrize("name", ["k_scale", "v_scale"])
    @pytest.mark.parametrize("values", [[0.0, 1.0], [-0.4, 0.2]], ids=str)
    def test_one_scale_alone_may_be_zero_or_negative(self, engine, name, values):
        served(engine, [(1, 600), (70, 90)], e4m3="no", **{name: engine.floats(values)}).check()

    @pytest.mark.parametrize("queries", [1, 90])
    def test_every_code_expands_exactly(self, engine, dtype, queries):
        """With one key the output is its value, and lse is its logit."""
        codes = torch.arange(256, dtype=torch.uint8)
        codes[codes % 128 == 127] = 0
        values = cache.decode(codes, None)
        v = codes.view(4, 1, 1, 64).to(engine.device)
        q = torch.eye(64, dtype=dtype, device=engine.device).expand(4, queries, -1, -1)
        out, lse = Forward(engine, q, v, v, scale=1.0).run()
        assert torch.equal(out.cpu().double(), values.view(4, 1, 1, 64).expand(q.shape))
        expected = values.view(4, 64, 1).expand(lse.shape)
        torch.testing.assert_close(lse.cpu().double(), expected, rtol=1e-5, atol=1e-6)

    @pytest.mark.parametrize("queries", [1, 90])
    def test_e4m3_of_full_range_under_small_scales(self, engine, dtype, queries):
        q, k, v = engine.qkv(2, queries, 400, dtype=dtype)
        scale = engine.floats([0.008])
        k, v = (cache.encode(x, scale) for x in (k, v))
        engine.check(q, k, v, k_scale=scale, v_scale=scale, causal=True)


@pytest.mark.parametrize("page_size", [1, 16, 256])
@pytest.mark.parametrize("queries", [3, 70, 127, 200])
def test_keys_after_every_window_may_hold_nan(engine, page_size, queries):
    served(engine, [(queries, 400)], page_size=page_size, align="top_left").check()
