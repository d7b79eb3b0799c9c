"""Sparse attention and its gradients against the reference."""

import pytest
import torch

import instride
from support.harness import INF, NAN, same_bits
from support.kernels import running
from support.reference import attention_backward, check_attention, check_gradients
from support.sparse import attention, many_rows, mixed_lengths, randint, slots

sizes = pytest.mark.parametrize("d", [512, 576])
# Each kind of head tile: a narrow one, one whole one, and two.
head_counts = pytest.mark.parametrize("heads", [16, 64, 128])


@sizes
@pytest.mark.parametrize("heads", [1, 5, 16, 17, 32, 33, 64, 96, 128, 130])
def test_head_counts(engine, d, heads):
    attention(engine, 3, heads, 130, d=d, sinks=torch.float32).check_both_ways()


@pytest.mark.parametrize(("heads", "d"), [(16, 576), (64, 512), (96, 576)])
@pytest.mark.parametrize("count", [0, 1, 63, 64, 65, 200, 640])
def test_slot_counts(engine, heads, d, count):
    indices = slots(engine, 2, count, 700, invalid=0)
    attention(engine, 2, heads, count, keys=700, d=d, indices=indices).check_both_ways()


@pytest.mark.parametrize(("heads", "d"), [(5, 512), (32, 576), (64, 576), (128, 512)])
def test_many_rows_of_mixed_lengths(engine, heads, d):
    call = attention(engine, many_rows(engine), heads, 200, d=d, lengths="mixed")
    assert {0, 200} <= set(call.arguments["lengths"].tolist())
    call.check_both_ways()


@head_counts
def test_long_runs_of_empty_rows(engine, heads):
    rows = many_rows(engine)
    lengths = torch.zeros(rows)
    lengths[[rows // 2, -2]] = 70
    attention(engine, rows, heads, 70, lengths=lengths, sinks=torch.float32).check_both_ways()


@sizes
@pytest.mark.parametrize("heads", [5, 32, 70])
def test_float16(engine, d, heads):
    call = attention(engine, 4, heads, 130, d=d, dtype=torch.float16, sinks=torch.float16)
    call.check_both_ways()


@sizes
def test_float32(cpu, d):
    call = attention(cpu, 6, 17, 130, d=d, dtype=torch.float32, sinks=torch.float32)
    call.check_both_ways()


@pytest.mark.parametrize(("rows", "heads", "keys"), [(0, 4, 9), (3, 0, 9), (3, 4, 0), (0, 4, 0)])
def test_empty_axes(engine, rows, heads, keys):
    attention(engine, rows, heads, 5, keys=keys, sinks=torch.float32).check_both_ways()


class TestIndices:
    def test_int64_is_not_cut_to_32_bits(self, engine):
        indices = slots(engine, 4, 100, 300)
        indices[:, ::3] += 2**32
        indices[:, 1::7] -= 2**32
        lengths = [2**32 + 1, 50, -(2**32) + 50, 2**62]
        call = attention(engine, 4, 16, 100, integers=torch.int64, indices=indices, lengths=lengths)
        call.check_both_ways()

    def test_indices_and_lengths_may_differ_in_type(self, engine):
        call = attention(engine, 4, 16, 70, lengths=[70, 3, 0, 65])
        expected = call.check()
        for name in ("indices", "lengths"):
            assert same_bits(call.run(**{name: call.arguments[name].long()}), expected)

    @head_counts
    def test_duplicates_count_apart(self, engine, heads):
        indices = randint(engine, 0, 3, 3, 130)
        indices[0] = 2
        attention(engine, 3, heads, 130, keys=4, indices=indices).check_both_ways()

    @head_counts
    def test_whole_tiles_are_invalid(self, engine, heads):
        indices = slots(engine, 6, 320, 300, invalid=0)
        indices[0, :128] = indices[1, 64:256] = indices[2, 64:] = indices[3] = -1
        indices[4, :-1] = indices[5, 1:] = 300
        attention(engine, 6, heads, 320, indices=indices).check_both_ways()

    def test_the_first_and_last_keys_do_not_stand_in_for_invalid_ones(self, engine):
        indices = slots(engine, 4, 100, 300, invalid=0.5)
        indices[(indices == 0) | (indices == 299)] = -1
        call = attention(engine, 4, 33, 100, indices=indices, lengths=[100, 64, 1, 99])
        assert call.arguments["kv"][[0, -1]].isnan().all()
        call.check_both_ways()


class TestLogits:
    @head_counts
    def test_infinite_and_huge_sinks(self, engine, heads):
        sinks = torch.tensor([INF, -INF, 0, 1e4, -1e4, 90, 3e38, 4]).repeat(heads // 8)
        call = attention(engine, 4, heads, 70, lengths=[70, 0, 1, 66], sinks=sinks)
        out, lse, dq, _, dsinks = call.check_both_ways()
        assert not out[:, 0].any() and not dq[:, 0].any() and not dsinks[:2].any()
        assert same_bits(lse, call.run(sinks=None)[1])

    def test_a_sink_has_a_gradient_of_its_own_type(self, engine):
        attention(engine, 9, 5, 20, sinks=torch.bfloat16).check_both_ways()

    @pytest.mark.parametrize("heads", [16, 64])
    @pytest.mark.parametrize("scale", [0.0, -0.05, 0.3])
    def test_scales(self, engine, heads, scale):
        call = attention(engine, 3, heads, 130, lengths=[130, 0, 67], scale=scale)
        call.check_both_ways()

    @head_counts
    @pytest.mark.parametrize("rise", [4, 30, 400, -400])
    def test_logits_that_grow_along_the_slots(self, engine, heads, rise):
        """By up to `rise` in all, at each head's own rate. Some heads' logits fall."""
        q, kv = engine.host_randn(2, heads, 576), engine.host_randn(320, 576)
        q[..., -1] = torch.linspace(-8, 24, heads)[
            torch.randperm(heads, generator=engine.generator)
        ]
        kv[:, -1] = torch.linspace(0, rise, 320)
        indices = torch.arange(320).expand(2, -1)
        attention(engine, 2, heads, 320, q=q, kv=kv, indices=indices).check_both_ways()

    @head_counts
    def test_rescaling_is_exact_when_the_logits_are(self, engine, heads):
        """Logits that bfloat16 holds exactly keep the limit tight, however far they rise."""
        q, kv = torch.zeros(3, heads, 576), engine.host_randn(320, 576)
        q[..., -1] = torch.tensor([1, -1, 2, 0.125, 0, 0.5, -0.25, 1]).repeat(heads // 8)
        kv[:, -1] = torch.arange(320) // 4
        rising = torch.arange(320)
        indices = torch.stack([rising, rising.flip(0), rising.roll(100)])
        attention(engine, 3, heads, 320, q=q, kv=kv, indices=indices, scale=1.0).check_both_ways()

    def test_logits_far_below_zero(self, engine):
        """An invalid slot's logit of 0 would outweigh them all."""
        q, kv = engine.host_randn(3, 17, 576), engine.host_randn(300, 576)
        q[..., -1], kv[:, -1] = 64, -64
        attention(engine, 3, 17, 100, q=q, kv=kv, lengths=[100, 1, 65]).check_both_ways()

    def test_backward_takes_an_lse_of_plus_infinity_for_an_empty_row(self, engine):
        call = attention(engine, 4, 17, 70, lengths=[0, 70, 9, 9], sinks=torch.float32)
        call.arguments["indices"][2] = -1
        call = call.backward(deterministic=True)
        expected, lse = call.check(), call.arguments["lse"]
        assert (lse[[0, 2]] == -INF).all()
        assert same_bits(call.run(lse=lse.nan_to_num(neginf=INF)), expected)

    def test_nan_in_a_key_stays_in_the_rows_that_name_it(self, engine):
        indices = slots(engine, 6, 100, 150, invalid=0)
        indices[1::2] += 150
        call = attention(engine, 6, 17, 100, indices=indices)
        backward = call.backward(deterministic=False)
        out, lse, dq, _ = *call.check(), *backward.check()
        call.arguments["kv"][150:] = NAN
        spoiled = *call.run(), backward.run()[0]
        assert same_bits(tuple(x[::2] for x in spoiled), (out[::2], lse[::2], dq[::2]))
        assert spoiled[0][1::2].isnan().all()
        assert backward.run()[1][:150].isfinite().all()


@pytest.mark.parametrize(("rows", "count"), [(5, 300), (700, 8000)], ids=["at once", "in chunks"])
@pytest.mark.parametrize("deterministic", [False, True], ids=["float32", "fixed point"])
def test_sorted_slots(gpu_engine, rows, count, deterministic):
    """They are sorted for as many rows at a time as half of dkv's bytes hold."""
    keys, used = 16_000, 300
    indices = slots(gpu_engine, rows, used, keys)
    lengths = mixed_lengths(gpu_engine, rows, used)
    call = attention(gpu_engine, rows, 3, used, keys=keys, indices=indices, lengths=lengths)
    call = call.backward(deterministic=deterministic)
    longer = torch.nn.functional.pad(call.arguments["indices"], (0, count - used))
    accumulators = keys * 576 * (8 if deterministic else 4)
    call = call.changed(indices=longer)
    with running(call, "sparse_sort_slots"):
        assert call.explain().workspace_bytes > accumulators + 4 * count * min(rows, 200)
        assert call.agree(call.check(), call.run())


@pytest.mark.parametrize(
    ("rows", "heads", "count"), [(930, 3, 100), (350, 70, 100), (1300, 3, 6000)], ids=str
)
def test_accumulators_that_pass_all_of_l2(gpu_engine, rows, heads, count):
    """sm90 launches two waves of rows at a time. The last shape has two chunks of several."""
    keys, used = 30_000, 100
    indices = slots(gpu_engine, rows, used, keys)
    lengths = mixed_lengths(gpu_engine, rows, used)
    call = attention(gpu_engine, rows, heads, used, keys=keys, indices=indices, lengths=lengths)
    call = call.backward()
    longer = torch.nn.functional.pad(call.arguments["indices"], (0, count - used))
    assert call.agree(call.check(indices=longer), call.run(indices=longer))


def test_small_float16_gradients_keep_their_precision(engine):
    dout = (1e-3 * engine.host_randn(2, 16, 512)).half()
    call = attention(engine, 2, 16, 2048, keys=4000, dtype=torch.float16).backward(dout)
    exact = {n: x.cpu() for n, x in call.tensors().items()}
    exact |= {n: x.float() for n, x in exact.items() if x.dtype == torch.float16}
    expected = instride.sparse_attention_backward(**exact)[0]
    assert (call.run()[0].cpu() - expected).norm() < 2e-3 * expected.norm()


class TestDeterministic:
    @pytest.mark.parametrize(("heads", "d"), [(16, 512), (70, 576)])
    def test_every_run_has_the_same_bits(self, engine, heads, d):
        """All the rows add to the same few keys."""
        call = attention(engine, many_rows(engine), heads, 70, keys=40, d=d, sinks=torch.float32)
        call = call.backward(deterministic=True)
        expected = call.check()
        assert all(same_bits(call.run(), expected) for _ in range(3))

    @pytest.mark.parametrize("size", [0, 1e-20, 1e20])
    def test_gradients_of_any_size(self, engine, size):
        dout = (size * engine.host_randn(4, 16, 512)).bfloat16()
        attention(engine, 4, 16, 70).backward(dout, deterministic=True).check()

    def test_float16(self, engine):
        attention(engine, 4, 33, 70, dtype=torch.float16).backward(deterministic=True).check()

    def test_nan_in_dout_is_not_lost(self, engine):
        call = attention(engine, 4, 16, 70, indices=slots(engine, 4, 70, 300, invalid=0))
        call = call.backward(deterministic=True)
        call.arguments["dout"][1, 3, 5] = NAN
        assert call.run()[1][call.arguments["indices"][1], 5].isnan().all()

    def test_the_workspace_is_a_small_multiple_of_dkv(self, engine):
        rows, keys = 8192, 32768
        call = attention(engine, 1, 128, 1, keys=1).backward(deterministic=True)
        large = {n: x.expand(rows, *x.shape[1:]) for n, x in call.tensors().items()}
        large |= {"kv": call.arguments["kv"].expand(keys, -1)}
        large |= {"indices": large["indices"].expand(-1, 2048)}
        assert call.explain(**large).workspace_bytes <= 5 * keys * 576 * 2


@sizes
@pytest.mark.parametrize("causal", [False, True])
def test_over_all_keys_it_is_dense_attention(engine, d, causal):
    """Through autograd, and judged by dense attention's reference. There k and v are apart."""
    rows, heads, keys = 5, 16, 150
    q, kv, dout = (
        engine.randn(rows, heads, d),
        engine.randn(keys, d),
        engine.randn(rows, heads, 512),
    )
    leaves = [x.clone().requires_grad_() for x in (q, kv)]
    every = torch.arange(keys, dtype=torch.int32, device=engine.device).expand(rows, -1)
    lengths = engine.ints(range(keys - rows + 1, keys + 1)) if causal else None
    out, lse = instride.sparse_attention(
        *leaves, every, lengths=lengths, return_lse=True, engine=engine.name
    )
    dq, dkv = torch.autograd.grad(out, leaves, dout)

    dense = q[None], kv[None, :, None], kv[None, :, None, :512]
    check_attention(out[None], lse.T[None], *dense, causal=causal)
    check_gradients({"q": dq[None]}, dout[None], *dense, causal=causal)
    exact, plain = (
        attention_backward(dout[None], *dense, dtype=dtype, causal=causal)
        for dtype in (torch.float64, torch.bfloat16)
    )
    for x in (exact, plain):
        x["k"][..., :512] += x["v"]
    error, baseline = ((x - exact["k"][0, :, 0]).abs().max() for x in (dkv, plain["k"][0, :, 0]))
    assert error <= 3 * baseline


def test_over_all_keys_it_agrees_with_the_dense_kernel(engine):
    q, kv = engine.randn(5, 16, 512), engine.randn(150, 512)
    every = engine.ints(range(150)).expand(5, -1)
    sparse = instride.sparse_attention(q, kv, every, engine=engine.name)
    dense = instride.attention(q[None], *[kv[None, :, None]] * 2)[0]
    assert (sparse - dense).abs().max() <= 2 * torch.finfo(q.dtype).eps * dense.abs().max()
