"""The indexer's loss and its gradients against the reference."""

import pytest
import torch

from support.harness import INF, NAN, same_bits
from support.sparse import loss, many_rows, randint, slots

forms = pytest.mark.parametrize(
    ("count", "kind"), [(70, "all"), (None, "scattered")], ids=["sparse", "dense"]
)


@forms
@pytest.mark.parametrize(
    ("heads", "index_heads", "d"),
    [(1, 1, 512), (5, 8, 576), (16, 24, 512), (17, 64, 576), (64, 32, 576), (130, 130, 512)],
)
def test_head_counts(engine, count, kind, heads, index_heads, d):
    loss(engine, 5, heads, index_heads, count, kind, d=d).check_both_ways()


@pytest.mark.parametrize("count", [0, 1, 63, 64, 65, 200, 640])
def test_slot_counts(engine, count):
    indices = slots(engine, 3, count, 700, invalid=0)
    loss(engine, 3, 16, 8, count, keys=700, indices=indices).check_both_ways()


def test_many_rows_of_mixed_lengths(engine):
    loss(engine, many_rows(engine), 17, 24, 130, lengths="mixed").check_both_ways()


@pytest.mark.parametrize("kind", ["all", "causal", "packed", "corrupt"])
def test_dense_over_many_rows(engine, kind):
    loss(engine, many_rows(engine), 5, 8, None, kind, keys=330).check_both_ways()


@forms
def test_16_bit_weights_and_int64(engine, dtype, count, kind):
    call = loss(engine, 5, 16, 8, count, kind, dtype=dtype, side=dtype, integers=torch.int64)
    call.check_both_ways()


@forms
def test_float32(cpu, count, kind):
    loss(cpu, 9, 17, 24, count, kind, dtype=torch.float32).check_both_ways()


@forms
@pytest.mark.parametrize(("scale", "attention_scale"), [(0.0, 0.1), (-0.03, -0.05), (3.0, 0.0)])
def test_scales(engine, count, kind, scale, attention_scale):
    call = loss(engine, 5, 5, 8, count, kind, scale=scale, attention_scale=attention_scale)
    call.check_both_ways()


def test_targets_that_underflow_to_zero(engine):
    loss(engine, 5, 2, 8, 130, attention_scale=4.0).check_both_ways()


def test_duplicates_and_whole_tiles_that_are_invalid(engine):
    indices = randint(engine, 0, 200, 5, 256)
    indices[0, :128] = indices[1, 64:192] = indices[2] = -1
    indices[3] %= 3
    loss(engine, 5, 16, 8, 256, indices=indices).check_both_ways()


@forms
@pytest.mark.parametrize("infinity", [INF, -INF])
def test_a_head_whose_lse_is_infinite_adds_nothing(engine, count, kind, infinity):
    call = loss(engine, 5, 5, 8, count, kind)
    call.arguments["lse"][:, 1::2] = infinity
    call.check_both_ways()


def test_the_target_is_normalised_whatever_lse_sums_to(engine):
    """The lse of attention over more keys than the loss looks at."""
    call = loss(engine, 5, 5, 8, 70)
    call.changed(lengths=engine.ints([70, 9, 1, 0, 35])).check_both_ways()


@pytest.mark.parametrize("count", [5, None], ids=["sparse", "dense"])
@pytest.mark.parametrize("sizes", [(0, 4, 4, 9), (3, 4, 0, 9), (3, 4, 4, 0)], ids=str)
def test_empty_axes(engine, count, sizes):
    *sizes, keys = sizes
    loss(engine, *sizes, count, keys=keys).check_both_ways()


def test_an_empty_row_adds_nothing_but_counts_in_the_mean(engine):
    call = loss(engine, 4, 5, 8, 70, lengths=[70, 30, 0, 0])
    halves = {n: x[:2] for n, x in call.tensors().items() if n not in ("kv", "index_k")}
    assert 2 * call.check()[0].item() == pytest.approx(call.run(**halves)[0].item(), rel=1e-6)


def test_dense_is_sparse_over_the_keys_in_range(engine):
    dense = loss(engine, 6, 5, 8, None, "causal", keys=100)
    every = engine.ints(range(100)).expand(6, -1)
    sparse = dense.changed(ends=None, indices=every, lengths=dense.arguments["ends"])
    assert dense.check()[0].item() == pytest.approx(sparse.check()[0].item(), rel=1e-5)


@forms
def test_deterministic_runs_have_the_same_bits(engine, count, kind):
    call = loss(engine, many_rows(engine), 5, 8, count, kind, keys=40)
    for each in (call, call.backward(deterministic=True)):
        expected = each.check()
        assert all(same_bits(each.run(), expected) for _ in range(3))


class TestUpstreamGradient:
    @pytest.mark.parametrize("shape", [(), (1,), (1, 1)], ids=str)
    def test_each_shape(self, engine, shape):
        call = loss(engine, 4, 5, 8, 20)
        call.backward(torch.full(shape, -2.5)).check()
        out = torch.full(shape, NAN, device=engine.device)
        call.run(out=out)
        assert same_bits(out.view(()), call.run()[0])

    @pytest.mark.parametrize("deterministic", [False, True])
    @pytest.mark.parametrize("size", [0, 1e-20, 1e20])
    def test_any_size(self, engine, size, deterministic):
        call = loss(engine, 4, 5, 8, 70)
        call.backward(torch.tensor(float(size)), deterministic=deterministic).check()

    def test_float16_with_a_loss_scale(self, engine):
        loss(engine, 4, 5, 8, 70, dtype=torch.float16).backward(torch.tensor(1024.0)).check()
