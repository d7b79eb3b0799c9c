"""A sparse call gives the right value or NaN, never a plausible wrong one."""

import math

import pytest
import torch

import instride
from instride._reference.sparse import BAD_INDEX, evaluate
from support.harness import INF, NAN, same_bits
from support.sparse import E4M3_NAN, attention, indexer_topk, loss, many_rows, scores, slots, topk

# One for each of Hopper's kernels, in both directions.
head_counts = pytest.mark.parametrize("heads", [4, 20, 70])
each_sum = pytest.mark.parametrize("deterministic", [False, True], ids=["float32", "integers"])
loss_forms = pytest.mark.parametrize("count", [70, None], ids=["sparse", "dense"])


def nan_rows(x):
    """Each row is NaN throughout, or nowhere."""
    is_nan = x.isnan().reshape(len(x), -1)
    assert torch.equal(is_nan.all(1), is_nan.any(1))
    return is_nan.any(1).nonzero()[:, 0].tolist()


def exact(call):
    on_host = {n: x.cpu() if torch.is_tensor(x) else x for n, x in call.arguments.items()}
    return evaluate(call.name, on_host)


def assert_close(found, expected, share=0.02):
    """Within a share of the largest element of each row."""
    found, expected = found.cpu().double(), torch.as_tensor(expected).double().expand(found.shape)
    assert ((found - expected).abs() <= share * expected.abs().amax(-1, keepdim=True)).all()


class TestNanAndInfinity:
    @loss_forms
    @pytest.mark.parametrize("name", ["index_q", "index_k", "weights", "q", "kv", "lse"])
    def test_nan_in_any_input_reaches_the_loss_and_its_gradients(self, engine, count, name):
        indices = None if count is None else torch.arange(count).expand(3, -1)
        call = loss(engine, 3, 5, 4, count, keys=70, indices=indices)
        call.arguments[name][1, ..., 2] = NAN
        assert call.run()[0].isnan()
        for deterministic in (False, True):
            dq, dk, dweights = call.backward(deterministic=deterministic).run()
            assert dq[1].isnan().all() and dk.isnan().all() and dweights[1].isnan().all()

    @pytest.mark.parametrize("heads", [4, 32, 40, 100])
    def test_an_infinite_key_scores_as_the_formula_says(self, engine, dtype, heads):
        call = scores(engine, 5, heads, 70, dtype=dtype, whole=True)
        q, k, weights = call.tensors().values()
        q[..., 0], k[3, 0], k[66, 0] = 1, -INF, INF
        weights.abs_().add_(1)
        (found,) = call.run()
        assert (found[:, 3] == 0).all() and (found[:, 66] == INF).all()
        assert torch.equal(found.cpu().double(), exact(call)["out"])

    @each_sum
    def test_what_the_relu_shuts_out_has_no_gradient(self, engine, deterministic):
        """Padded heads meet an infinite key, and padded slots an infinite query."""
        call = scores(engine, 2, 4, 20).backward(deterministic=deterministic)
        q, k = call.arguments["q"], call.arguments["k"]
        q[..., 0], k[3, 0] = 1, -INF
        _, dk, dweights = call.run()
        assert not dk[3].any() and dk.isfinite().all() and dweights.isfinite().all()
        k[:, 0], q[1, 2, 0] = 1, -INF
        dq, _, dweights = call.run()
        assert dweights[1, 2] == 0 and not dq[1, 2].any() and dweights.isfinite().all()

    @each_sum
    @pytest.mark.parametrize("value", [NAN, INF])
    def test_a_gradient_that_is_not_finite_spoils_its_row_and_key_alone(
        self, engine, dtype, deterministic, value
    ):
        dscores = 1e-3 * engine.host_randn(3, 20)
        call = scores(engine, 3, 8, 20, dtype=dtype).backward(dscores, deterministic=deterministic)
        expected = exact(call)["dk"]
        call.arguments["dscores"][1, 7] = value
        dq, dk, _ = call.run()
        assert not dq[1].isfinite().any() and dq[::2].isfinite().all()
        assert not dk[7].isfinite().any()
        assert_close(dk[8:], expected[8:])

    @pytest.mark.parametrize("name", ["q", "k", "q_scales", "k_scales"])
    def test_e4m3_nans_and_scales_that_are_nan_or_negative(self, engine, name):
        for value in [NAN, -1.0] if "scales" in name else [E4M3_NAN, 0xFF]:
            call = scores(engine, 3, 4, 70, e4m3=True)
            x = call.arguments[name]
            x[(1, 2, 3)[: x.dim()]] = value
            (found,) = call.check()
            assert nan_rows(found if name[0] == "q" else found.T) == [1]

    @pytest.mark.parametrize("columns", [50, 20_000])
    def test_topk_keeps_nan(self, engine, dtype, columns):
        x = engine.host_randn(3, columns)
        x[0, 17], x[1, -1], x[1, 3] = NAN, -NAN, INF
        for each in (x, x.to(dtype)):
            values, indices = topk(engine, each, 8).check()
            assert indices[values.isnan()].tolist() == [17, columns - 1]

    def test_the_indexer_chooses_a_nan_key_and_its_loss_is_nan(self, engine):
        call = loss(engine, 3, 5, 4, None, keys=70)
        index = [call.arguments[name] for name in ("index_q", "index_k", "weights")]
        index[1][40, 5] = NAN
        values, indices = instride.indexer_topk(*index, 8, engine=engine.name)
        assert indices[values.isnan()].tolist() == [40] * 3
        assert call.run(indices=indices)[0].isnan()

    @head_counts
    def test_a_head_whose_logits_are_all_minus_infinity_is_no_empty_row(self, engine, heads):
        call = attention(engine, 2, heads, 70, kv=torch.ones(300, 576))
        call.arguments["q"][1, 2, 0] = -INF
        out, lse = call.run()
        assert nan_rows(out.flatten(0, 1)) == nan_rows(lse.flatten()) == [heads + 2]
        assert call.backward().run()[0][1, 2].isnan().all()

    @head_counts
    def test_padded_heads_add_nothing_to_an_infinite_key(self, engine, heads):
        call = attention(engine, 2, heads, 70, keys=70, indices=torch.arange(70).expand(2, -1))
        call.arguments["q"][..., -1], call.arguments["kv"][5, -1] = 1, -INF
        dkv = call.backward().run()[1]
        assert not dkv[5].any() and dkv.isfinite().all()

    @each_sum
    def test_nan_in_dout_reaches_only_the_keys_of_its_row(self, engine, deterministic):
        call = attention(engine, 2, 4, 20, keys=40, indices=torch.arange(40).view(2, 20))
        call = call.backward(deterministic=deterministic)
        call.arguments["dout"][1, 3, 5] = NAN
        assert nan_rows(call.run()[1]) == list(range(20, 40))


class TestGradientOfLse:
    def test_one_key_of_ones(self, engine):
        q = torch.zeros(1, 1, 576, dtype=torch.bfloat16, device=engine.device, requires_grad=True)
        kv, indices = torch.ones_like(q[0]), engine.ints([[0]])
        _, lse = instride.sparse_attention(q, kv, indices, return_lse=True, engine=engine.name)
        lse.sum().backward()
        assert same_bits(q.grad, torch.full_like(q, 1 / 24))

    @head_counts
    @each_sum
    def test_beside_sinks_of_any_size(self, engine, heads, deterministic):
        sinks = torch.tensor([INF, 3, 200, -INF, 22, 30, 3e38]).repeat(10)[:heads]
        call = attention(engine, 3, heads, 70, lengths=[70, 0, 9], sinks=sinks)
        dlse = 20 * engine.host_randn(3, heads)
        call = call.backward(dlse=dlse, deterministic=deterministic)
        assert_close(call.check()[0], exact(call)["dq"])

    def test_without_sinks_in_float16(self, engine):
        call = attention(engine, 3, 5, 70, d=512, dtype=torch.float16)
        call.backward(dlse=20 * engine.host_randn(3, 5)).check()

    def test_its_shape_is_checked(self, cpu):
        with pytest.raises(ValueError, match="dlse has shape"):
            attention(cpu, 3, 5, 7).backward().run(dlse=torch.zeros(5, 3))


class TestSmallGradients:
    """Each key's gradient is right for its own size."""

    @head_counts
    @pytest.mark.parametrize("ratio", [1e-8, 1e-25])
    def test_a_key_whose_rows_have_a_small_dout(self, engine, heads, ratio):
        dout = engine.host_randn(2, heads, 512) * torch.tensor([1, ratio])[:, None, None]
        call = attention(engine, 2, heads, 70, keys=140, indices=torch.arange(140).view(2, 70))
        call = call.backward(dout.bfloat16(), deterministic=True)
        assert_close(call.run()[1], exact(call)["dkv"])

    @head_counts
    def test_a_key_with_a_small_probability(self, engine, heads):
        q, kv = torch.zeros(3, heads, 576), engine.host_randn(8, 576)
        q[..., -1], kv[:, -1] = 1, torch.tensor([0, 0, -10, -18, -25, -30, -40, -60])
        indices = torch.arange(8).expand(3, -1)
        call = attention(engine, 3, heads, 8, keys=8, q=q, kv=kv, indices=indices, scale=1.0)
        call = call.backward(deterministic=True)
        assert_close(call.run()[1][:, :512], exact(call)["dkv"][:, :512])

    def test_the_indexers_keys(self, engine):
        dscores = engine.host_randn(5, 70) * torch.logspace(5, -25, 70)
        call = scores(engine, 5, 8, 70).backward(dscores, deterministic=True)
        assert_close(call.run()[1], exact(call)["dk"])

    def test_the_losss_keys(self, engine):
        call = loss(engine, 2, 5, 8, 20, keys=40, indices=torch.arange(40).view(2, 20))
        call.arguments["weights"][1] *= 1e-20
        call = call.backward(deterministic=True)
        assert_close(call.run()[1], exact(call)["dk"])

    def test_the_loss_in_several_chunks_of_rows(self, gpu_engine):
        call = loss(gpu_engine, 70, 2, 2, 20, keys=40, lengths=[20] * 70)
        call = call.backward(deterministic=True)
        wide = torch.nn.functional.pad(call.arguments["indices"], (0, 2**19 - 20))
        assert same_bits(call.run(indices=wide), call.check())


class TestHugeLogits:
    @head_counts
    @each_sum
    @pytest.mark.parametrize(
        ("logit", "scale"), [(2.0**14, -1.0), (-(2.0**30), 1.0), (2.0**127, 1.0)]
    )
    def test_equal_logits_share_the_gradient_with_the_sink(
        self, engine, heads, deterministic, logit, scale
    ):
        """A float32 lse has lost the log of their count."""
        q, kv = torch.zeros(1, heads, 576), torch.zeros(63, 576)
        q[..., -1], kv[:, -1], kv[:, 0] = 1, scale * logit, 1
        options = {"keys": 63, "q": q, "kv": kv, "indices": [range(63)], "scale": scale}
        dout = torch.ones(1, heads, 512).bfloat16()
        for sinks, count in [(None, 63), (torch.full((heads,), logit), 64)]:
            call = attention(engine, 1, heads, 63, sinks=sinks, **options)
            assert_close(call.run()[0][..., :1], 63 / count, 2**-8)
            _, dkv, *dsinks = call.backward(dout, deterministic=deterministic).run()
            assert_close(dkv[:, :512], heads / count, 2**-8)
            for x in dsinks:
                assert_close(x, -63 / 64**2, 2**-8)

    @head_counts
    @pytest.mark.parametrize("d", [512, 576])
    def test_the_largest_logit_takes_all_of_dout(self, engine, heads, d):
        """Every other head is ordinary."""
        q, kv = engine.host_randn(3, heads, d), engine.host_randn(300, d)
        q[:, ::2] *= 1e9
        call = attention(engine, 3, heads, 70, d=d, q=q, kv=kv, indices=slots(engine, 3, 70, 300))
        dout = engine.host_randn(3, heads, 512).bfloat16()
        dout[:, ::2, 1:] = 0  # Then dP less delta is exactly 0 for the one key.
        call = call.backward(dout)
        dq, dkv = call.run()
        expected = exact(call)
        assert_close(dq[:, 1::2], expected["dq"][:, 1::2])
        assert_close(dkv.flatten(), expected["dkv"].flatten())

    def test_float32_keeps_its_precision(self, cpu):
        q, kv = torch.zeros(1, 1, 576), torch.zeros(7, 576)
        q[..., -1], kv[:, -1] = 1, 1000
        options = {"q": q, "kv": kv, "indices": [range(7)], "dtype": torch.float32, "scale": 1.0}
        dkv = attention(cpu, 1, 1, 7, keys=7, **options).backward(torch.ones(1, 1, 512)).run()[1]
        assert_close(dkv[:, :512], 1 / 7, 3e-7)

    @loss_forms
    @pytest.mark.parametrize("shift", [-300, -3, 300])
    def test_the_target_is_normalised_however_far_lse_lies(self, engine, count, shift):
        call = loss(engine, 3, 70, 4, count, keys=70)
        moved = call.changed(lse=call.arguments["lse"] + shift)
        assert math.isclose(moved.check_both_ways()[0].item(), call.run()[0].item(), rel_tol=1e-3)


class TestBadMetadata:
    """The reference has NaN in what a bad value governs, and `check` judges all else."""

    @head_counts
    @each_sum
    def test_lengths(self, engine, heads, deterministic):
        indices = slots(engine, 7, 70, 50) + 50 * torch.arange(7)[:, None]
        indices[6] = -1
        lengths = [-1, 70, 351, 0, 350, 2**31 - 1, -(2**31)]
        call = attention(engine, 7, heads, 70, keys=350, indices=indices, lengths=lengths)
        out, lse, dq, dkv = call.check_both_ways(deterministic=deterministic)
        assert nan_rows(out) == nan_rows(lse) == nan_rows(dq) == [0, 2, 5, 6]
        assert dkv[:50].isnan().any() and dkv[202:248].isfinite().all()

    @head_counts
    def test_a_bad_row_leaves_nothing_behind_for_the_next(self, engine, heads):
        rows = many_rows(engine)
        indices, lengths = slots(engine, rows, 130, 300), torch.full((rows,), 130)
        lengths[::5], indices[1::7, 100] = -1, BAD_INDEX
        attention(engine, rows, heads, 130, indices=indices, lengths=lengths).check()

    def test_a_length_that_is_bad_only_in_backward(self, engine):
        call = attention(engine, 2, 4, 70, lengths=[70, 9], sinks=torch.float32).backward()
        dq, _, dsinks = call.changed(lengths=engine.ints([70, -1])).poison(0).check()
        assert nan_rows(dq) == [1] and dsinks.isnan().all()

    def test_slots_that_are_put_in_order(self, gpu_engine):
        indices = slots(gpu_engine, 4, 70, 16_000)
        indices[1], indices[2] = BAD_INDEX, -1
        options = {"keys": 16_000, "indices": indices, "lengths": [-1, 70, 70, 70]}
        assert nan_rows(attention(gpu_engine, 4, 3, 70, **options).backward().check()[0]) == [0, 1]

    @pytest.mark.parametrize("heads", [0, 4, 64, 100])
    def test_ranges(self, engine, heads):
        limits = [-1, 0, 9, 70, 0, 71, 3], [5, 71, 8, 70, 70, 71, 40]
        for e4m3 in (False, True):
            (out,) = scores(engine, 7, heads, 70, limits, e4m3=e4m3).check()
            assert nan_rows(out) == [0, 1, 2, 5]
        values, indices = indexer_topk(engine, 7, heads, 70, 9, limits).check()
        assert nan_rows(values) == [0, 1, 2, 5] and (indices[[0, 1, 2, 5]] == BAD_INDEX).all()

    @each_sum
    def test_a_bad_range_is_not_hidden_by_gradients_of_zero(self, engine, deterministic):
        call = scores(engine, 3, 4, 70, ([0, 9, 0], [70, 8, 5]))
        dq, dk, dweights = call.backward(torch.zeros(3, 70), deterministic=deterministic).check()
        assert nan_rows(dq) == nan_rows(dweights) == [1] and dk.isnan().all()

    def test_the_lengths_of_topk(self, engine):
        values, _ = topk(engine, engine.host_randn(4, 70), 9, [70, 71, 0, -1]).check()
        assert nan_rows(values) == [1, 3]

    @pytest.mark.parametrize("name", ["lengths", "ends"])
    def test_the_loss(self, engine, name):
        call = loss(engine, 3, 5, 4, 20 if name == "lengths" else None, keys=70)
        call = call.changed(**{name: engine.ints([20, -1, 5])})
        found, dq, _, dweights = call.check_both_ways()
        assert found.isnan() and nan_rows(dq) == nan_rows(dweights) == [1]

    @head_counts
    @pytest.mark.parametrize("integers", [torch.int32, torch.int64], ids=str)
    def test_a_fault_in_the_indexer_reaches_attention_and_the_loss(self, engine, heads, integers):
        chosen = indexer_topk(engine, 3, 4, 200, 70, (None, [200, 201, 9])).run()[1].cpu()
        chosen = torch.cat([slots(engine, 3, 64, 200), chosen], 1)  # As beside a window of keys.
        call = attention(engine, 3, heads, 134, keys=200, indices=chosen, integers=integers)
        out, _, dq, _ = call.check_both_ways()
        assert nan_rows(out) == nan_rows(dq) == [1]
        call = loss(engine, 3, heads, 4, 70, indices=chosen[:, 64:], integers=integers)
        found, dq, *_ = call.check_both_ways()
        assert found.isnan() and nan_rows(dq) == [1]
