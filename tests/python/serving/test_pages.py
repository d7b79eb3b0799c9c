"""Attention through a page table."""

import pytest
import torch

import instride
from support import reference
from support.harness import INF, Forward, embed, guards_hold, same_bits
from support.observers import INT32_MAX, guarded
from support.serving import ALIGNED, MIXES, UNALIGNED, Served, draw, served

PAGE_SIZES = [1, 3, 16, 64, 100, 256]
packings = pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
# With one query a sequence goes to split-KV decode, and with 90 to the main kernel.
paths = pytest.mark.parametrize("queries", [1, 90])


@pytest.mark.parametrize("layout", ALIGNED)
@pytest.mark.parametrize("page_size", PAGE_SIZES)
def test_page_sizes(engine, page_size, layout):
    lengths = [(1, 513), (90, 301), (3, page_size), (1, page_size + 1), (70, 2 * page_size)]
    served(engine, lengths, page_size=page_size, layout=layout, d=128).check()


@pytest.mark.parametrize("layout", UNALIGNED)
@pytest.mark.parametrize("page_size", PAGE_SIZES)
def test_unaligned_pages(any_layout_engine, page_size, layout):
    d = 35 if page_size % 2 else 64
    served(
        any_layout_engine, [(1, 290), (80, 130)], page_size=page_size, layout=layout, d=d
    ).check()


@pytest.mark.usefixtures("nothing_warned_yet")
@pytest.mark.parametrize("e4m3", [None, "one"])
def test_sm90_leaves_unaligned_pages_to_sm80(sm90, e4m3):
    call = served(sm90, MIXES["mixed"], layout={"align": 4, "pad": 1}, e4m3=e4m3)
    with pytest.raises(instride.Unsupported, match=r"k has \w+ stride"):
        call.run()
    assert call.explain(engine=None).engine == "sm80"
    with pytest.warns(instride.LayoutWarning, match=r"k has \w+ stride"):
        call.judge(call.run(engine=None))


@paths
def test_keys_and_values_in_one_pool_or_in_different_layouts(engine, queries):
    call = served(engine, [(queries, 200), (queries, 97)], d=128)
    expected = call.check()
    _, k, v = call.qkv
    for axis in (1, 3):
        fused = dict(zip("kv", torch.stack([k, v], axis).unbind(axis), strict=True))
        assert same_bits(call.run(**fused), expected)
    assert same_bits(call.run(v=embed(v, **ALIGNED["head-major"])), expected)


@packings
@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=["int32", "int64"])
def test_the_table_in_any_type_and_strides(engine, index, packed):
    call = served(engine, MIXES["mixed"], index=index, packed=packed)
    expected = call.check()
    for layout in ({"order": [1, 0]}, {"step": 3, "shift": 1}):
        table = embed(call.arguments["page_table"], fill=-1, **layout)
        assert same_bits(call.run(page_table=table), expected)


def pool(engine, queries, batch=3, pages=12, page_size=16):
    """Dense q, and pages that all hold numbers, between bands of NaN."""
    q = engine.randn(batch, queries, 4, 64)
    return q, *(embed(engine.randn(pages, page_size, 2, 64), guard=4096) for _ in "kv")


@paths
def test_sequences_share_pages(engine, queries):
    table = engine.ints([[5, 2, 9, 0, 7, 1, 3], [5, 2, 9, 0, 11, 4, 4], [5, 5, 5, 5, 5, 5, 5]])
    tensors, lengths = pool(engine, queries), engine.ints([100, 111, 97])
    engine.check(*tensors, page_table=table, seqlens_k=lengths, causal=True)
    engine.check(*tensors, page_table=table[:1].expand(3, -1), seqlens_k=lengths, causal=True)


@paths
def test_with_no_lengths_every_entry_is_used(engine, queries):
    q, k, v = pool(engine, queries, batch=2)
    out, lse = engine.run(
        q, k, v, page_table=engine.ints([[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]])
    )
    reference.check_attention(out, lse, q, k.view(2, 96, 2, 64), v.view(2, 96, 2, 64))


@paths
@pytest.mark.parametrize(
    ("index", "low", "high"),
    [(torch.int32, -(2**31), INT32_MAX), (torch.int64, -(2**32) + 3, 2**32 + 3)],
    ids=["int32", "int64"],
)
def test_corrupt_entries_and_lengths_give_nan(engine, queries, index, low, high):
    table = [[3, -1, 12, low, high, 4, 1000], [high] * 7, [low] * 7]
    table = embed(engine.ints(table, index), fill=high)
    tensors = pool(engine, queries)
    for lengths in ([112, 113, high], [low, -1, 100]):
        call = Forward(engine, *tensors, page_table=table, seqlens_k=engine.ints(lengths, index))
        outputs = guarded(call.blank_outputs())
        call.check(**outputs)
        assert guards_hold(outputs)


@pytest.mark.parametrize("offsets", [[-5, 1, 100, 10_000], [3, 4, 4, 9], [INT32_MAX] * 4], ids=str)
def test_corrupt_query_offsets_give_nan(engine, offsets):
    q, k, v = pool(engine, 40)
    options = {"page_table": engine.ints([[1, 2, 3]] * 3), "cu_seqlens_q": engine.ints(offsets)}
    call = Forward(engine, q.flatten(0, 1), k, v, **options)
    outputs = guarded(call.blank_outputs())
    call.check(**outputs)
    assert guards_hold(outputs)


@paths
@pytest.mark.parametrize("page_size", [1, 16, 100])
@pytest.mark.parametrize("left", [0, 37, 128])
def test_pages_before_the_window_may_be_gone(engine, queries, page_size, left):
    lengths = [(queries, 700), (queries, 256 + left + queries), (queries, 95)]
    call = served(engine, lengths, page_size=page_size, window=(left, None))
    assert call.qkv[1].shape[0] * page_size < 700 + 8 * page_size + 3 * left
    call.check()


@paths
@pytest.mark.parametrize("missing", ["pages", "entries", "sequences"])
def test_nothing_to_read(engine, queries, missing):
    batch = 0 if missing == "sequences" else 3
    q, k, v = pool(engine, queries, batch, pages=0 if missing == "pages" else 2)
    table = engine.ints([0]).expand(batch, 0 if missing == "entries" else 4)
    call = Forward(engine, q, k, v, page_table=table, seqlens_k=engine.ints([0] * batch))
    out, lse = call.run_into(**call.blank_outputs())
    assert out.shape == q.shape
    assert (out == 0).all() and (lse == -INF).all()
    past_the_room = engine.ints([20] * batch)
    assert all(x.isnan().all() for x in call.run_into(out=out, lse=lse, seqlens_k=past_the_room))


@pytest.mark.parametrize("e4m3", [None, "one"])
def test_pages_past_2_to_the_31_elements(engine, e4m3, gives_memory_back):
    call = served(engine, [(1, 40), (70, 75)], e4m3=e4m3)
    expected = call.check()
    _, k, v = call.qkv
    buffer = engine.huge_buffer().view(k.dtype)
    stride = (len(buffer) - 8192) // (len(k) - 2) // 16 * 16
    far = {
        name: buffer.as_strided(x[:-1].shape, (stride, *x.stride()[1:]), first).copy_(x[:-1])
        for name, x, first in (("k", k, 0), ("v", v, 4096))
    }
    # The last page in use moves to the far end.
    table = call.arguments["page_table"]
    page, last = int(table[0, 0]), len(k) - 2
    for x in far.values():
        x[[page, last]] = x[[last, page]]
    table = torch.where(table == page, last, torch.where(table == last, page, table))
    assert same_bits(call.run(**far, page_table=table), expected)


def test_float32_on_the_cpu(cpu):
    for e4m3 in (None, "each"):
        served(cpu, MIXES["mixed"], page_size=3, dtype=torch.float32, e4m3=e4m3).check()


@packings
def test_the_reference_finds_the_sequences_that_were_stored(cpu, packed):
    sequences = draw(cpu, MIXES["mixed"])
    results = []
    for page_size in (None, 3):
        call = Served(cpu, sequences, page_size=page_size, packed=packed, gap=2, window=(30, 2))
        results.append(reference.attention(*call.qkv, dtype=torch.float64, **call.options))
    torch.testing.assert_close(*results, rtol=0, atol=1e-12)
