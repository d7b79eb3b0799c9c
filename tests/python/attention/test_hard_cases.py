"""Small forms of inputs that broke other attention libraries.

The cache replayed through a CUDA graph is in test_contract.py.
"""

import pytest
import torch

import instride
from support.harness import INF, NAN, same_bits
from support.reference import check_attention


def test_empty_sequences_between_single_queries(engine):
    q, k, v, offsets = engine.packed([0, 1, 0, 1], [0, 3, 0, 5], heads=9, kv_heads=3)
    out, _ = engine.check(q, k, v, causal=True, **offsets)
    assert out.shape == (2, 9, 64)


def test_keys_without_queries(engine):
    q, k, v = engine.qkv(None, 2048, 8192, heads=4, kv_heads=1, d=256)
    k[:2538] = v[:2538] = k[5120:] = v[5120:] = NAN
    cu_q, cu_k = engine.ints([0, 0, 1208, 2048, 2048]), engine.ints([0, 2538, 4280, 5120, 8192])
    engine.check(q, k, v, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k)


def test_queries_without_keys(engine):
    q, k, v, offsets = engine.packed([4, 4], [0, 7])
    out, lse = engine.check(q, k, v, **offsets)
    assert (out[:4] == 0).all()
    assert (lse[:, :4] == -INF).all()


@pytest.mark.parametrize(("batch", "queries"), [(0, 5), (2, 0)])
def test_no_queries(engine, batch, queries):
    out, lse = engine.run(*engine.qkv(batch, queries, 7))
    assert out.shape == (batch, queries, 4, 64)
    assert lse.shape == (batch, 4, queries)


def test_a_packed_batch_of_no_sequences(engine):
    out, lse = engine.check(*engine.qkv(None, 9, 9), cu_seqlens_q=engine.ints([4]))
    assert (out == 0).all()
    assert (lse == -INF).all()


@pytest.mark.parametrize("packed", [False, True])
def test_no_keys_and_null_pointers(engine, packed):
    q, k, v, offsets = engine.packed([5], [0]) if packed else (*engine.qkv(2, 5, 0), {})
    assert k.data_ptr() == v.data_ptr() == 0
    out, lse = engine.check(q, k, v, **offsets)
    assert (out == 0).all()
    assert (lse == -INF).all()


def test_causal_with_more_queries_than_keys(engine):
    out, lse = engine.check(*engine.qkv(1, 5, 2), causal=True)
    assert (out[:, :3] == 0).all()
    assert (lse[..., :3] == -INF).all()
    assert lse[..., 3:].isfinite().all()


def test_rows_after_the_last_sequence(engine):
    offsets = engine.ints([0, 144, 432, 944])
    out, lse = engine.check(*engine.qkv(None, 946, 946), cu_seqlens_q=offsets)
    assert (out[944:] == 0).all()
    assert (lse[:, 944:] == -INF).all()


def test_nan_in_the_gaps(engine):
    q, k, v = engine.qkv(None, 13, 13)
    gaps, used = [3, 6, 7, 12], engine.ints([3, 2, 4])
    options = {"cu_seqlens_q": engine.ints([0, 4, 8, 13]), "seqlens_q": used, "seqlens_k": used}
    clean = engine.run(q, k, v, **options)
    q[gaps] = k[gaps] = v[gaps] = NAN
    out, lse = engine.check(q, k, v, **options)
    assert same_bits((out, lse), clean)
    assert (out[gaps] == 0).all()


def test_a_large_batch_of_single_tokens(engine):
    q, k, v = engine.qkv(8300, 1, 1, heads=16, kv_heads=16, d=128)
    assert torch.equal(instride.attention(q, k, v, engine=engine.name), v)


@pytest.mark.usefixtures("gives_memory_back")
@pytest.mark.parametrize("axis", range(3), ids=["batch", "row", "head"])
def test_offsets_past_2_to_the_31_along_each_axis(engine, axis):
    tensors = engine.qkv(3, 3, 3, heads=3, kv_heads=3)
    strides = list(tensors[0].stride())
    strides[axis] = 2**30 + 2**20
    buffer = engine.huge_buffer()
    q, k, v, out = (
        buffer.as_strided(x.shape, strides, 4096 * index).copy_(x)
        for index, x in enumerate([*tensors, torch.full_like(tensors[0], NAN)])
    )
    assert same_bits(engine.run(q, k, v, out=out), engine.check(*tensors))


@pytest.mark.usefixtures("gives_memory_back")
def test_a_sequence_that_starts_past_2_to_the_31_elements(gpu_engine):
    engine, start, rows = gpu_engine, 225_304, 225_604
    fused = engine.huge_buffer().as_strided((rows, 6, 96), (9728, 96, 1)).fill_(NAN)
    fused[start:, :4] = engine.randn(rows - start, 4, 96)
    q, k, v, out = fused.split([2, 1, 1, 2], dim=1)
    offsets = engine.ints([start, start + 100, rows])
    _, lse = engine.run(q, k, v, causal=True, cu_seqlens_q=offsets, out=out)
    used = [x[start:] for x in (q, k, v)]
    check_attention(out[start:], lse[:, start:], *used, causal=True, cu_seqlens_q=offsets - start)
    assert (out[:start] == 0).all()
    assert (lse[:, :start] == -INF).all()


@pytest.mark.filterwarnings("ignore::instride.LayoutWarning")
def test_heads_innermost(any_layout_engine):
    engine = any_layout_engine
    _, k, v = engine.qkv(2, 128, 128)
    q = engine.randn(2, 128, 64, 4).transpose(2, 3)
    assert same_bits(engine.check(q, k, v), instride.attention(q, k, v, return_lse=True))


@pytest.mark.parametrize("heads", [1, 4])
def test_one_token_whose_size_1_axes_have_a_2_byte_stride(engine, heads):
    strides = (1, 1, 64 if heads > 1 else 1, 1)
    q, k, v = (x.as_strided(x.shape, strides) for x in engine.qkv(1, 1, 1, heads, heads))
    assert torch.equal(engine.check(q, k, v)[0], v)


def test_very_negative_lse_and_a_partial_last_tile(engine):
    q, k, v = engine.qkv(1, 704, 704)
    _, lse = engine.check(q.fill_(4), k.fill_(-4), v)
    assert (lse < -89).all()


def test_a_bias_that_grows_with_distance(engine):
    position = torch.arange(1025.0, device=engine.device)
    q, k, v = engine.qkv(1, 1025, 1025, heads=2)
    out, _ = engine.check(q, k, v, causal=True, bias=position[:, None] - position)
    # Each row's own constant drops out, and without it the plain formula is a far finer judge.
    check_attention(out, None, q, k, v, causal=True, bias=-position)


def test_a_decode_row_is_the_same_beside_any_neighbours(engine):
    q, k, v = engine.qkv(3, 1, 19_802, heads=4, kv_heads=1)
    results = []
    for before, after in [(0, 0), (19_802, 17), (300, 9000)]:
        lengths = engine.ints([before, 19_802, after])
        out, lse = engine.check(q, k, v, causal=True, seqlens_k=lengths, deterministic=True)
        results.append((out[1], lse[1]))
    assert same_bits(results[0], results[1])
    assert same_bits(results[0], results[2])


@pytest.mark.parametrize("form", ["dense", "packed", "windowed", "d256"])
def test_repeated_calls_give_the_same_bits(engine, form):
    length, heads, runs = (200, 4, 3) if engine.name == "cpu" else (2048, 16, 200)
    q, k, v = engine.qkv(2, length, length, heads, d=256 if form == "d256" else 128)
    options = {"causal": True, "deterministic": True}
    if form == "packed":
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        options["cu_seqlens_q"] = engine.ints([0, 77, length + 9, 2 * length])
    if form == "windowed":
        options["window"] = (128, 0)
    first_out, first_lse = engine.check(q, k, v, **options)
    differences = torch.zeros((), dtype=torch.int64, device=engine.device)
    for _ in range(runs):
        out, lse = engine.run(q, k, v, **options)
        differences += (out != first_out).sum() + (lse != first_lse).sum()
    assert differences == 0
