"""Decode, speculative decode and chunked prefill, alone and mixed, in every shape."""

import pytest
import torch

from support.serving import MIXES, Served, draw, served

caches = pytest.mark.parametrize("page_size", [16, None], ids=["paged", "unpaged"])
packings = pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
SKEWED = [(1, 9001), (1, 3), (2, 700), (1, 0), (1, 2049), (7, 4096), (1, 64)]


@caches
@packings
@pytest.mark.parametrize("gap", [0, 3])
@pytest.mark.parametrize("mix", MIXES)
def test_each_mix(engine, mix, gap, packed, page_size):
    served(engine, MIXES[mix], gap=gap, packed=packed, page_size=page_size).check()


@caches
@pytest.mark.parametrize("group", [1, 3, 4, 8])
def test_every_number_of_queries_to_70_in_one_batch(engine, group, page_size):
    lengths = [(n, n + (37 * n) % 90) for n in range(1, 71)]
    served(engine, lengths, heads=group, kv_heads=1, d=32, page_size=page_size).check()


@pytest.mark.parametrize("group", [1, 3, 4, 8, 71])
def test_dense_queries_on_both_sides_of_each_tile(engine, group):
    """A dense batch's shape can choose the kernels, so each count gets its own call."""
    edges = {rows // group + more for rows in (8, 16, 32, 64, 128) for more in (0, 1)}
    for queries in sorted(n for n in edges | {1, 2, 16, 17} if 0 < n <= 70):
        lengths = [(queries, 150), (queries, 71)]
        served(engine, lengths, heads=group, kv_heads=1, d=32, packed=False).check()


@pytest.mark.parametrize("group", [1, 3, 4, 8, 71])
def test_groups(engine, group):
    lengths = [(1, 600), (2, 130), (19, 70), (1, 5), (5, 200)]
    served(engine, lengths, heads=2 * group, kv_heads=2).check()


@pytest.mark.parametrize("e4m3", [None, "each"])
@pytest.mark.parametrize(
    ("d", "dv"), [(32, 32), (64, 64), (72, 72), (128, 128), (192, 128), (256, 256), (24, 136)]
)
def test_head_sizes(engine, dtype, d, dv, e4m3):
    lengths = [(1, 520), (70, 150), (6, 65)]
    served(engine, lengths, d=d, dv=dv, dtype=dtype, e4m3=e4m3).check()


@pytest.mark.parametrize("e4m3", [None, "each"])
@pytest.mark.parametrize(("d", "dv"), [(512, 512), (320, 64), (1, 1), (101, 7)])
def test_wide_and_odd_head_sizes(any_layout_engine, d, dv, e4m3):
    served(any_layout_engine, [(1, 300), (70, 90), (6, 65)], d=d, dv=dv, e4m3=e4m3).check()


@caches
@pytest.mark.parametrize(
    "options",
    [{}, {"deterministic": True}, {"e4m3": "one"}, {"window": (3000, None)}, {"packed": False}],
    ids=str,
)
def test_long_skewed_keys(engine, options, page_size):
    served(engine, SKEWED, kv_heads=1, page_size=page_size, **options).check_each()


@caches
@pytest.mark.parametrize("deterministic", [False, True])
def test_each_key_counts_once(engine, deterministic, page_size):
    """With equal weights, the sum of a row's is its number of keys."""
    lengths = [(1, 19_802), (3, 8193), (1, 1), (1, 1023), (100, 5000), (1, 4097)]
    sequences = [s._replace(q=0 * s.q) for s in draw(engine, lengths, heads=2, kv_heads=1, d=16)]
    call = Served(engine, sequences, page_size=page_size, causal=True, deterministic=deterministic)
    results = call.check_each()
    for index, (queries, keys) in enumerate(lengths):
        counts = call.part(results, index)[1].double().exp().round()
        assert counts.tolist() == [list(range(keys - queries + 1, keys + 1))] * 2


@caches
def test_one_key_anywhere_can_outweigh_all_others(engine, page_size):
    """The splits' maxima then differ by more than float32 can hold."""
    (sequence,) = draw(engine, [(1, 6000)], heads=8, kv_heads=1)
    keys = [0, 63, 64, 1023, 2048, 3333, 5998, 5999]
    sequence.q[0] = 40 * sequence.k[keys, 0]
    out, _ = Served(engine, [sequence], page_size=page_size).check_each()
    torch.testing.assert_close(out[0], sequence.v[keys, 0])


def test_a_short_chunk_over_a_long_context(engine):
    served(engine, [(33, 5000), (130, 2100)], heads=2, kv_heads=1).check_each()


@caches
@pytest.mark.parametrize("chunk", [0, 70], ids=["decode", "mixed"])
def test_more_tiles_than_sms(engine, chunk, page_size):
    lengths = [(chunk if i % 9 == 0 else 1 + i % 2, (53 * i) % 140) for i in range(330)]
    served(engine, lengths, heads=4, kv_heads=4, d=16, page_size=page_size).check()


def test_more_sequences_than_a_block_has_threads(engine):
    lengths = [(1, 40)] * 1100 + [(1, 3000)]
    served(engine, lengths, heads=2, kv_heads=1, d=16, page_size=64, packed=True).check()
