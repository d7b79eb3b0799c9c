"""The indexer's scores and their gradients against the reference."""

import pytest
import torch

from instride._reference.sparse import evaluate
from support.harness import INF, NAN, same_bits
from support.sparse import E4M3_NAN, many_rows, scores

formats = pytest.mark.parametrize("e4m3", [False, True], ids=["16-bit", "e4m3"])
head_counts = pytest.mark.parametrize("heads", [1, 8, 24, 32, 64, 100, 128, 130])
kinds = pytest.mark.parametrize("kind", ["all", "causal", "packed", "scattered", "corrupt"])


def assert_exact(call):
    """The accuracy rule allows 16-bit roundings, which could hide one head among 130."""
    results = call.run_into(**call.blank_outputs())
    on_host = {n: x.cpu() if torch.is_tensor(x) else x for n, x in call.arguments.items()}
    exact = evaluate(call.name, on_host)
    for name, x in zip(call.outputs, results, strict=True):
        torch.testing.assert_close(x.cpu(), exact[name].to(x.dtype), rtol=0, atol=0, msg=name)


@formats
@head_counts
def test_head_counts(engine, e4m3, heads):
    call = scores(engine, 7, heads, 300, "causal", e4m3=e4m3)
    if engine.name == "sm90" and heads > 128:
        assert "130 heads" in call.explain(engine=None).declined["sm90"]
        call.check(engine=None)
        return
    call.check()
    assert_exact(scores(engine, 7, heads, 300, "scattered", e4m3=e4m3, whole=True))


@formats
@kinds
def test_ranges_over_many_rows(engine, e4m3, kind):
    scores(engine, many_rows(engine), 32 if e4m3 else 64, 700, kind, e4m3=e4m3).check()


@formats
@pytest.mark.parametrize("keys", [1, 63, 128, 129, 256, 2051])
def test_key_counts(engine, e4m3, keys):
    assert_exact(scores(engine, 5, 8, keys, e4m3=e4m3, whole=True))


@formats
def test_ranges_that_end_at_every_place_in_a_tile(engine, e4m3):
    starts = torch.arange(131)
    for ends in (2 * starts + 1, None):
        assert_exact(scores(engine, 131, 2, 270, (starts, ends), e4m3=e4m3, whole=True))


@pytest.mark.parametrize("scales", [(), ("q_scales",), ("k_scales",)], ids=str)
@pytest.mark.parametrize("side", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_e4m3_with_fewer_scales_and_each_type_of_weights(engine, scales, side):
    assert_exact(scores(engine, 5, 24, 150, e4m3=True, whole=True, scales=scales, side=side))


def test_e4m3_values_from_the_least_to_the_largest(engine):
    """One column has each bit pattern in turn, so each score is a single exact product."""
    call = scores(engine, 2, 1, 256, e4m3=True, scales=(), scale=1.0)
    q, k, weights = call.tensors().values()
    q.zero_()[:, 0, 77] = engine.ints([0x38, 0xB8])  # 1 and -1.
    k.zero_()[:, 77] = engine.ints([bits * (bits & 0x7F != E4M3_NAN) for bits in range(256)])
    weights.fill_(1)
    assert_exact(call)
    typed = {"q": q.view(torch.float8_e4m3fn), "k": k.view(torch.float8_e4m3fn)}
    assert same_bits(call.run(**typed), call.run())


def test_16_bit_weights_and_int64_ranges(engine, dtype):
    call = scores(engine, 9, 24, 150, "corrupt", dtype=dtype, side=dtype, integers=torch.int64)
    call.arguments["ends"][0] = 2**32 + 1
    call.arguments["starts"][0] = 2**32
    call.check_both_ways()


def test_float32(cpu):
    scores(cpu, 9, 24, 150, "scattered", dtype=torch.float32).check_both_ways()


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_scales(engine, scale):
    scores(engine, 5, 8, 150, "scattered", scale=scale).check_both_ways()
    assert_exact(scores(engine, 5, 8, 150, "scattered", scale=scale, e4m3=True, whole=True))


@pytest.mark.parametrize(("rows", "heads", "keys"), [(0, 4, 9), (3, 0, 9), (3, 4, 0)])
def test_empty_axes(engine, rows, heads, keys):
    scores(engine, rows, heads, keys).check_both_ways()


def test_every_range_is_empty(engine):
    out, *gradients = scores(engine, 40, 8, 300, ([200] * 40, [200] * 40)).check_both_ways()
    assert (out == -INF).all() and not any(x.any() for x in gradients)


@formats
def test_nan_stays_in_its_own_sequence(engine, e4m3):
    call = scores(engine, 10, 8, 150, ([0] * 5 + [70] * 5, [70] * 5 + [150] * 5), e4m3=e4m3)
    calls = [call] if e4m3 else [call, call.backward()]
    before = [c.check() for c in calls]
    for name, first in [("q", 5), ("weights", 5), ("k", 70), ("k_scales", 70), ("q_scales", 5)]:
        if (x := call.arguments.get(name)) is not None:
            x[first:] = E4M3_NAN if x.dtype == torch.uint8 else NAN
    for c, expected in zip(calls, before, strict=True):
        first_sequence = [tuple(x[: len(x) * 7 // 15] for x in xs) for xs in (c.run(), expected)]
        assert c.agree(*first_sequence)


def test_a_weight_of_zero_does_not_hide_nan(engine):
    call = scores(engine, 2, 4, 20)
    call.arguments["weights"][0], call.arguments["q"][0] = 0, NAN
    (result,) = call.run()
    assert result[0].isnan().all()
    assert result[1].isfinite().all()


class TestGradients:
    def test_a_row_without_a_gradient_is_not_used(self, engine):
        call = scores(engine, 4, 4, 20).backward()
        call.arguments["dscores"][3] = 0
        expected = call.check()
        call.arguments["q"][3] = call.arguments["weights"][3] = NAN
        assert call.agree(call.run(), expected)

    @head_counts
    def test_head_counts(self, engine, heads):
        scores(engine, 7, heads, 150, "scattered").backward().check()

    @kinds
    def test_ranges_over_many_rows(self, engine, kind):
        scores(engine, many_rows(engine), 24, 330, kind).backward().check()

    @pytest.mark.parametrize("deterministic", [False, True])
    def test_a_dot_product_of_zero_passes_no_gradient(self, engine, deterministic):
        call = scores(engine, 6, 70, 150, "scattered", whole=True)
        dscores = engine.host_randn(6, 150).round().clamp(-2, 2)
        assert_exact(call.backward(dscores, deterministic=deterministic))

    def test_deterministic_runs_have_the_same_bits(self, engine):
        call = scores(engine, many_rows(engine), 32, 70).backward(deterministic=True)
        expected = call.check()
        assert all(same_bits(call.run(), expected) for _ in range(3))

    @pytest.mark.parametrize("size", [0, 1e-20, 1e20])
    def test_deterministic_gradients_of_any_size(self, engine, size):
        dscores = size * engine.host_randn(5, 150)
        scores(engine, 5, 8, 150, "causal").backward(dscores, deterministic=True).check()
