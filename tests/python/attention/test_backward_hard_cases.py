"""Small forms of inputs that broke the backward pass of other attention libraries."""

import pytest
import torch

import instride
from support.harness import NAN, Deterministic, blank_like, embed
from support.reference import check_gradients

large = pytest.mark.usefixtures("gives_memory_back")
may_fall_back = pytest.mark.filterwarnings("ignore::instride.LayoutWarning")


def all_zero(*tensors):
    return all((x == 0).all() for x in tensors)


def test_empty_sequences_between_single_queries(backward):
    q, k, v, offsets = backward.packed([0, 1, 0, 1], [0, 3, 0, 5], heads=9, kv_heads=3)
    backward.check(q, k, v, causal=True, **offsets)


def test_keys_without_queries(backward):
    shrink = 4 if backward.name == "cpu" else 1
    cu_q = backward.ints([0, 0, 1208, 2048, 2048]) // shrink
    cu_k = backward.ints([0, 2538, 4280, 5120, 8192]) // shrink
    q, k, v = backward.qkv(None, 2048 // shrink, 8192 // shrink, heads=4, kv_heads=1, d=256)
    before, after = slice(2538 // shrink), slice(5120 // shrink, None)
    k[before] = v[before] = k[after] = v[after] = NAN
    _, dk, dv = backward.check(q, k, v, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k)
    assert all_zero(dk[before], dv[before], dk[after], dv[after])


def test_queries_without_keys(backward):
    q, k, v, offsets = backward.packed([4, 4], [0, 7])
    assert all_zero(backward.check(q, k, v, use_lse=True, **offsets)[0][:4])


@pytest.mark.parametrize(
    ("batch", "queries", "keys"), [(0, 5, 7), (2, 0, 7), (2, 5, 0), (2, 0, 0), (None, 0, 7)]
)
def test_empty_tensors_with_null_pointers(backward, batch, queries, keys):
    q, k, v = backward.qkv(batch, queries, keys)
    assert 0 in (q.data_ptr(), k.data_ptr())
    options = {}
    if batch is None:
        options = {"cu_seqlens_q": backward.ints([0, 0]), "cu_seqlens_k": backward.ints([0, 7])}
    for extras in ({}, {"sinks": backward.randn(4), "bias": backward.randn(4, 1, 1)}):
        call = backward.call(q, k, v, **options, **extras)
        assert all_zero(*call.run_into(**call.blank_outputs()))


def test_a_packed_batch_of_no_sequences(backward):
    options = {"cu_seqlens_q": backward.ints([4]), "sinks": backward.randn(4)}
    call = backward.call(*backward.qkv(None, 9, 9), bias=backward.randn(9, 9), **options)
    assert all_zero(*call.run_into(**call.blank_outputs()))


def test_causal_with_more_queries_than_keys(backward):
    assert all_zero(backward.check(*backward.qkv(1, 5, 2), causal=True)[0][:, :3])


def test_rows_after_the_last_sequence(backward):
    offsets = backward.ints([0, 144, 432, 944])
    gradients = backward.check(*backward.qkv(None, 946, 946), cu_seqlens_q=offsets)
    assert all_zero(*(x[944:] for x in gradients))


def test_nan_in_the_gaps(backward):
    q, k, v = backward.qkv(None, 13, 13)
    gaps, used = [3, 6, 7, 12], backward.ints([3, 2, 4])
    options = {"cu_seqlens_q": backward.ints([0, 4, 8, 13]), "seqlens_q": used, "seqlens_k": used}
    clean = backward.run(q, k, v, **options)
    q[gaps] = k[gaps] = v[gaps] = NAN
    call = backward.call(q, k, v, **options)
    gradients = call.check()
    assert call.agree(gradients, clean)
    assert all_zero(*(x[gaps] for x in gradients))


@large
def test_a_large_batch_of_single_tokens(backward):
    """Scratch that pads each sequence to a tile would pass 2^31 elements."""
    q, k, v, dout = backward.randn(8303, 1, 16, 128).unfold(0, 8300, 1).movedim(-1, 1)
    call = backward.call(q, k, v, dout=dout)
    dq, dk, dv = call.run_into(**call.blank_outputs())
    assert torch.equal(dv, dout)
    # With one key these are the difference of two equal float32 sums.
    assert dq.abs().max() < 1e-4
    assert dk.abs().max() < 1e-4


@large
@pytest.mark.parametrize("axis", range(3), ids=["batch", "row", "head"])
def test_offsets_past_2_to_the_31_along_each_axis(backward, axis):
    call = backward.call(*backward.qkv(3, 3, 3, heads=3, kv_heads=3))
    strides = list(call.qkv[0].stride())
    strides[axis] = 2**30 + 2**20
    buffer = backward.huge_buffer()
    named = {name: call.arguments[name] for name in ("q", "k", "v", "out", "dout")}
    spread = {
        name: buffer.as_strided(x.shape, strides, 4096 * index).copy_(x)
        for index, (name, x) in enumerate((named | call.blank_outputs()).items())
    }
    assert call.agree(call.run(**spread), call.check())


@large
def test_a_sequence_that_starts_past_2_to_the_31_elements(gpu_backward):
    e, start, rows = gpu_backward, 225_304, 225_604
    fused = e.huge_buffer().as_strided((rows, 10, 96), (9728, 96, 1)).fill_(NAN)
    fused[start:, :6] = e.randn(rows - start, 6, 96)
    q, k, v, dout, dq, dk, dv = fused.split([2, 1, 1, 2, 2, 1, 1], dim=1)
    offsets = e.ints([start, start + 100, rows])
    e.call(q, k, v, dout=dout, causal=True, cu_seqlens_q=offsets).run(dq=dq, dk=dk, dv=dv)
    gradients = {"q": dq[start:], "k": dk[start:], "v": dv[start:]}
    used = [x[start:] for x in (dout, q, k, v)]
    check_gradients(gradients, *used, causal=True, cu_seqlens_q=offsets - start)
    assert all_zero(fused[:start, 6:])


def differentiate(engine, tensors, dout):
    """Through autograd and with a free choice of engine, which these layouts need."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = instride.attention(*leaves, engine="sm80" if engine.name == "sm80" else None)
    if dout is None:
        out.sum().backward()
    else:
        out.backward(dout)
    return {name: x.grad for name, x in zip("qkv", leaves, strict=True)}


@may_fall_back
def test_the_gradient_of_a_sum_has_only_zero_strides(engine):
    tensors = engine.qkv(2, 150, 140)
    check_gradients(differentiate(engine, tensors, None), torch.ones_like(tensors[0]), *tensors)


@may_fall_back
def test_dout_compact_then_sliced_then_shifted(engine):
    tensors, dout = engine.qkv(2, 150, 140), engine.randn(2, 150, 4, 64)
    for view in (dout, embed(dout, pad=8), embed(dout, shift=1)):
        check_gradients(differentiate(engine, tensors, view), dout, *tensors)


@may_fall_back
def test_heads_innermost(engine):
    _, k, v = engine.qkv(2, 128, 128)
    q, dout = engine.randn(2, 128, 64, 4).transpose(2, 3), engine.randn(2, 128, 4, 64)
    gradients = differentiate(engine, (q, k, v), dout)
    check_gradients(gradients, dout, q, k, v)
    assert gradients["q"].stride() == q.stride()


def test_one_token_whose_size_1_axes_have_a_2_byte_stride(backward):
    q, k, v, dout = (x.as_strided(x.shape, (1, 1, 1, 1)) for x in backward.randn(4, 1, 1, 1, 64))
    dv = blank_like(v).as_strided(v.shape, (1, 1, 1, 1))
    backward.call(q, k, v, dout=dout).check(dv=dv)
    assert torch.equal(dv, dout)


def test_very_negative_lse_and_a_partial_last_tile(backward):
    for length in (704, 700):
        q, k, v = backward.qkv(1, length, length, heads=2)
        assert backward.check(q.fill_(4), k.fill_(-4), v)[0].isfinite().all()


def test_a_bias_that_grows_with_distance(backward):
    position = torch.arange(1025.0, device=backward.device)
    q, k, v = backward.qkv(1, 1025, 1025, heads=2)
    gradients = backward.check(q, k, v, causal=True, bias=position[:, None] - position)
    assert all(x.isfinite().all() for x in gradients)


@large
@pytest.mark.parametrize("form", ["dense", "packed", "windowed", "d256"])
def test_repeated_calls_give_the_same_bits(engine, form):
    length, heads, runs = (200, 4, 3) if engine.name == "cpu" else (2048, 16, 200)
    q, k, v = engine.qkv(2, length, length, heads, d=256 if form == "d256" else 128)
    options = {"causal": True}
    if form == "packed":
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        options["cu_seqlens_q"] = engine.ints([0, 77, length + 9, 2 * length])
    if form == "windowed":
        options["window"] = (128, 0)
    call = Deterministic(engine, q, k, v, **options)
    first = call.check()
    differs = torch.zeros((), dtype=torch.bool, device=engine.device)
    for _ in range(runs):
        for gradient, expected in zip(call.run(), first, strict=True):
            differs |= (gradient != expected).any()
    assert not differs
