"""Each option of attention, on each engine, under the accuracy rule."""

import random

import pytest
import torch

import instride
from support.harness import INF, NAN, embed, lse_shape, same_bits, surroundings_hold
from support.reference import check_attention

both_masks = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
both_aligns = pytest.mark.parametrize("align", ["bottom_right", "top_left"])

Q_LENGTHS = [1, 0, 130, 64, 257, 7, 33]
K_LENGTHS = [300, 5, 130, 0, 129, 1, 260]


@both_masks
@pytest.mark.parametrize("d", [64, 128, 256])
def test_dense(engine, dtype, causal, d):
    q, k, v = engine.qkv(2, 300, 333, d=d, dtype=dtype)
    out, lse = engine.run(q, k, v, causal=causal)
    check_attention(out, lse, q, k, v, causal=causal)
    assert out.is_contiguous()
    assert lse.is_contiguous()


@both_masks
def test_float32(cpu, causal):
    cpu.check(*cpu.qkv(2, 150, 333, d=40, dv=72, dtype=torch.float32), causal=causal)


@both_masks
def test_lengths_around_tile_edges(engine, causal):
    for length in [1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 175, 176, 177, 191, 193, 256, 257]:
        engine.check(*engine.qkv(1, length, length, heads=2), causal=causal)


@both_aligns
@pytest.mark.parametrize(("queries", "keys"), [(1, 400), (70, 400), (400, 70), (400, 1)])
def test_causal_alignments(engine, align, queries, keys):
    engine.check(*engine.qkv(2, queries, keys), causal=True, align=align)


@both_masks
@both_aligns
def test_packed(engine, dtype, causal, align):
    q, k, v, offsets = engine.packed(Q_LENGTHS, K_LENGTHS, dtype=dtype)
    engine.check(q, k, v, causal=causal, align=align, **offsets)


def test_key_offsets_default_to_the_query_offsets(engine):
    q, k, v, offsets = engine.packed(Q_LENGTHS, Q_LENGTHS)
    alone = engine.check(q, k, v, causal=True, cu_seqlens_q=offsets["cu_seqlens_q"])
    assert same_bits(alone, engine.run(q, k, v, causal=True, **offsets))


@both_masks
@pytest.mark.parametrize("sides", ["q", "k", "qk"])
def test_used_lengths_of_a_dense_batch(engine, causal, sides):
    used = {"q": [200, 0, 129, 1, 64], "k": [1, 50, 260, 0, 128]}
    lengths = {f"seqlens_{side}": engine.ints(used[side]) for side in sides}
    engine.check(*engine.qkv(5, 200, 260), causal=causal, **lengths)


@pytest.mark.parametrize("integers", [torch.int32, torch.int64], ids=["int32", "int64"])
@pytest.mark.parametrize("step", [1, 3])
def test_packed_with_gaps(engine, integers, step):
    values = {
        "cu_seqlens_q": [5, 150, 150, 290, 300],
        "cu_seqlens_k": [2, 40, 70, 340, 390],
        "seqlens_q": [131, 0, 17, 10],
        "seqlens_k": [38, 9, 200, 0],
    }
    options = {
        name: embed(engine.ints(entries, integers), step=step, shift=1, fill=-7)
        for name, entries in values.items()
    }
    engine.check(*engine.qkv(None, 310, 400), causal=True, **options)


def test_integer_types_may_differ_and_lengths_may_broadcast(engine):
    engine.check(
        *engine.qkv(None, 200, 200),
        cu_seqlens_q=engine.ints([0, 90, 200], torch.int64),
        cu_seqlens_k=engine.ints([0, 120, 200], torch.int32),
        seqlens_k=engine.ints([75], torch.int64).expand(2),
    )


@pytest.mark.parametrize("ratio", [1, 2, 3, 4, 7, 8, 16, 32, 71])
def test_grouped_heads(engine, ratio):
    sizes = {"heads": 2 * ratio, "kv_heads": 2}
    engine.check(*engine.qkv(2, 70, 150, **sizes), causal=True)
    q, k, v, offsets = engine.packed([1, 37, 0, 20], [140, 37, 3, 9], **sizes)
    sinks, slopes = (engine.randn(2 * ratio, dtype=torch.float32) for _ in range(2))
    engine.check(q, k, v, window=(30, 2), sinks=sinks, **offsets)
    engine.check(q, k, v, alibi_slopes=slopes.abs() / 8, **offsets)


@both_aligns
@pytest.mark.parametrize(
    "window",
    [(0, 0), (1, 0), (127, 0), (128, 128), (None, 5), (5, None), (0, 300), (2**31, 2**70)],
    ids=str,
)
def test_windows(engine, window, align):
    engine.check(*engine.qkv(1, 400, 520), window=window, align=align)
    q, k, v, offsets = engine.packed(Q_LENGTHS, K_LENGTHS)
    engine.check(q, k, v, window=window, align=align, **offsets)


def test_causal_closes_the_right_side_of_a_window(engine):
    q, k, v = engine.qkv(1, 200, 200)
    both = engine.check(q, k, v, causal=True, window=(40, 9))
    assert same_bits(both, engine.run(q, k, v, window=(40, 0)))


@pytest.mark.parametrize("in_float32", [True, False])
def test_sinks(engine, dtype, in_float32):
    sinks = engine.floats([-3, 0.5, 6, 90], torch.float32 if in_float32 else dtype)
    q, k, v, offsets = engine.packed(Q_LENGTHS, K_LENGTHS, dtype=dtype)
    engine.check(q, k, v, causal=True, scale=0.2, sinks=embed(sinks, step=2), **offsets)


def test_infinite_sinks(engine):
    q, k, v = engine.qkv(1, 140, 100)
    sinks = engine.floats([INF, -INF, 1e30, -1e30])
    out, lse = engine.check(q, k, v, causal=True, sinks=sinks)
    assert (out[:, :, [0, 2]] == 0).all()
    assert (lse[:, 0] == INF).all()
    check_attention(
        out[:, :, 1:2], lse[:, 1:2], q[:, :, 1:2], k[:, :, :1], v[:, :, :1], causal=True
    )


def test_a_row_without_keys_has_its_sink_and_an_unused_row_has_none(engine):
    sinks = engine.floats([1, 2, 3, 4])
    lengths = {"seqlens_q": engine.ints([3]), "seqlens_k": engine.ints([0])}
    out, lse = engine.check(*engine.qkv(1, 5, 9), sinks=sinks, **lengths)
    assert (out == 0).all()
    torch.testing.assert_close(lse[0, :, :3], sinks[:, None].expand(4, 3))
    assert (lse[0, :, 3:] == -INF).all()


@both_masks
@pytest.mark.parametrize(
    ("softcap", "scale"), [(0.5, None), (30.0, 2.0), (50.0, None), (5.0, -1.0)]
)
def test_softcap(engine, dtype, causal, softcap, scale):
    engine.check(*engine.qkv(1, 150, 280, dtype=dtype), causal=causal, softcap=softcap, scale=scale)


@pytest.mark.parametrize("kind", ["float32", "same", "bool"])
@pytest.mark.parametrize(
    "shape",
    [(2, 4, 150, 201), (1, 4, 1, 201), (2, 1, 1, 201), (2, 1, 150, 1), (4, 150, 201), (201,), ()],
    ids=str,
)
def test_bias_broadcasts(engine, kind, shape):
    bias = {
        "float32": lambda: engine.randn(*shape, dtype=torch.float32),
        "same": lambda: engine.randn(*shape),
        "bool": lambda: engine.keep_mask(*shape),
    }[kind]()
    engine.check(*engine.qkv(2, 150, 201), bias=bias, causal=len(shape) == 3)


def test_bias_is_read_through_its_strides(engine, dtype):
    q, k, v = engine.qkv(2, 150, 201, dtype=dtype)
    bias = engine.randn(1, 4, 150, 201, dtype=dtype)
    strided = embed(bias, order=(3, 0, 1, 2), pad=1, step=2, shift=1).expand(2, -1, -1, -1)
    assert same_bits(engine.check(q, k, v, bias=strided), engine.run(q, k, v, bias=bias))


@pytest.mark.parametrize("size", [(257, 300), (100, 50)], ids=["covering", "short"])
def test_bias_of_a_packed_batch_counts_from_each_start(engine, size):
    q, k, v, offsets = engine.packed(Q_LENGTHS, K_LENGTHS)
    engine.check(q, k, v, bias=embed(engine.randn(len(Q_LENGTHS), 4, *size)), **offsets)


@pytest.mark.parametrize("hide", ["false", "-inf", "lowest", "lowest float32"])
def test_masks_that_hide_whole_tiles_and_rows(engine, dtype, hide):
    keep = engine.keep_mask(140, 520)
    keep[:40, :300] = False
    keep[40:80, 100:] = False
    if not hide.startswith("lowest"):  # A finite bias on a whole row does not hide it.
        keep[100:110] = False
    bias = keep
    if hide != "false":
        bias_type = torch.float32 if hide.endswith("float32") else dtype
        low = -INF if hide == "-inf" else torch.finfo(bias_type).min
        bias = torch.zeros_like(keep, dtype=bias_type).masked_fill(~keep, low)
    engine.check(*engine.qkv(1, 140, 520, dtype=dtype), bias=bias)


@pytest.mark.parametrize("bias_type", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_a_row_wholly_at_the_lowest_bias_stays_finite(engine, bias_type):
    bias = engine.floats([0, torch.finfo(bias_type).min] * 35, bias_type)[:, None]
    out, lse = engine.run(*engine.qkv(1, 70, 300), bias=bias)
    assert out.isfinite().all()
    assert lse.isfinite().all()


@both_masks
@both_aligns
@pytest.mark.parametrize("shape", [(4,), (7, 4)], ids=str)
def test_alibi(engine, causal, align, shape):
    slopes = engine.randn(*shape, dtype=torch.float32 if causal else torch.bfloat16).abs() / 16
    slopes = embed(slopes, pad=1, step=2)
    q, k, v, offsets = engine.packed(Q_LENGTHS, K_LENGTHS)
    engine.check(q, k, v, causal=causal, align=align, alibi_slopes=slopes, **offsets)


def test_all_options_together(engine, dtype):
    engine.check(
        *engine.qkv(2, 200, 330, heads=6, d=96, dv=80, dtype=dtype),
        scale=0.3,
        softcap=4.0,
        window=(150, 20),
        seqlens_q=engine.ints([200, 131]),
        seqlens_k=engine.ints([97, 330]),
        sinks=engine.randn(6, dtype=torch.float32),
        bias=engine.randn(2, 1, 200, 330, dtype=dtype),
        alibi_slopes=engine.randn(2, 6, dtype=torch.float32).abs() / 32,
    )


@pytest.mark.parametrize("scale", [0.0, -0.0, -0.125, -3.0, 1e-30, 1.0])
@pytest.mark.parametrize("extra", ["none", "window", "sinks", "bias"])
def test_scales(engine, scale, extra):
    options = {
        "none": {},
        "window": {"causal": True, "window": (70, None)},
        "sinks": {"causal": True, "sinks": engine.floats([0, 1, -1, 4])},
        "bias": {"bias": engine.keep_mask(300, 270)},
    }[extra]
    engine.check(*engine.qkv(1, 300, 270), scale=scale, **options)


huge = pytest.mark.parametrize("logit", [1e4, -1e4, 1e9, -1e9, 1e30, -1e30])


@huge
@both_masks
def test_huge_equal_logits_average_the_values(engine, dtype, logit, causal):
    q, k, v = engine.qkv(1, 140, 300, dtype=dtype)
    q, k = torch.ones_like(q), torch.full_like(k, 1 if logit > 0 else -1)
    out, lse = engine.run(q, k, v, scale=abs(logit) / 64, causal=causal)
    check_attention(out, None, q, k, v, scale=0.0, causal=causal)
    _, log_keys = engine.check(q, k, v, scale=0.0, causal=causal)
    torch.testing.assert_close(lse, logit + log_keys, rtol=1e-6, atol=0)


@huge
@pytest.mark.parametrize("source", ["scale", "values", "bias", "softcap"])
def test_huge_scattered_logits(engine, logit, source):
    q, k, v = engine.qkv(1, 140, 300)
    options = {"causal": True}
    if source == "values":
        q, k = q * abs(logit) ** 0.5, k * (logit / abs(logit) ** 0.5)
    elif source == "bias":
        options["bias"] = engine.randn(140, 300).abs() * logit
    else:
        options |= {"scale": logit / 8, "softcap": 20.0 if source == "softcap" else None}
    out, lse = engine.check(q, k, v, **options)
    assert out.isfinite().all()
    assert lse.isfinite().all()


@pytest.mark.parametrize("step", [1 / 64, -1 / 64, 1 / 16, 0.5, -0.5, 2.0**20, -(2.0**20)])
@both_masks
def test_logits_that_move_steadily_along_the_keys(engine, dtype, step, causal):
    """Every tile raises the running maximum, or none does, by less or more than any margin."""
    q, k, v = engine.qkv(1, 130, 1500, heads=2, kv_heads=1, dtype=dtype)
    # Key j has the logit j * step, from two digits that either type holds exactly.
    j = torch.arange(1500, device=engine.device)
    q, k = torch.zeros_like(q), torch.zeros_like(k)
    q[..., 0], q[..., 1] = 64, 1
    k[0, :, 0, 0], k[0, :, 0, 1] = j // 64, j % 64
    k = k if step > 0 else -k
    out, lse = engine.check(q, k, v, scale=abs(step), causal=causal)
    # The plain formula rounds such logits badly, so also compare with a shifted, exact form.
    last = torch.arange(130, device=engine.device) + 1370 if causal else j[-1:]
    bias = ((j - last[:, None]) if step > 0 else j[None]) * step
    check_attention(out, None, q, k, v, scale=0.0, bias=bias.float(), causal=causal)
    assert lse.isfinite().all()


LAYOUTS = {
    "padded": {"pad": 8},
    "head-major": {"order": (0, 2, 1, 3)},
    "sequence-major": {"order": (1, 0, 2, 3), "pad": 1},
    "shifted": {"shift": 1},
    "transposed": {"order": (3, 2, 1, 0)},
    "every third": {"step": 3},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dv", [64, 77])
def test_outputs_are_written_through_their_strides(engine, layout, dv):
    q, k, v = engine.qkv(2, 150, 140, dv=dv)
    options = {"causal": True, "seqlens_q": engine.ints([150, 99])}
    expected = engine.check(q, k, v, **options)
    out = embed(torch.full_like(expected[0], NAN), fill=7, **LAYOUTS[layout])
    lse = embed(q.new_full(lse_shape(q), NAN, dtype=torch.float32), order=(2, 0, 1), step=2, fill=7)
    engine.run_into(q, k, v, out=out, lse=lse, **options)
    assert same_bits((out, lse), expected)
    assert surroundings_hold(out, 7)
    assert surroundings_hold(lse, 7)


def test_packed_lse_may_be_transposed(engine):
    q, k, v, offsets = engine.packed(Q_LENGTHS, K_LENGTHS)
    lse = q.new_full(q.shape[:2], NAN, dtype=torch.float32).T
    assert same_bits(engine.run_into(q, k, v, lse=lse, **offsets), engine.check(q, k, v, **offsets))


def test_out_is_returned_and_lse_is_optional(engine):
    q, k, v = engine.qkv(1, 150, 140)
    out = torch.full_like(q, NAN)
    assert instride.attention(q, k, v, out=out, engine=engine.name) is out
    assert same_bits(out, engine.check(q, k, v)[0])


@pytest.mark.parametrize("layout", ["fused", "head-major", "sequence-major", "padded", "broadcast"])
def test_aligned_input_layouts_give_the_bits_of_compact_ones(engine, layout):
    tensors = engine.qkv(2, 200, 200)
    if layout == "fused":
        views = torch.cat(tensors, dim=2).split([4, 2, 2], dim=2)
    elif layout == "broadcast":
        q, k, v = tensors
        views = q[:, :1].expand_as(q), k[:1].expand_as(k), v[:, :, :1].expand_as(v)
    else:
        views = [embed(x, align=8, **LAYOUTS[layout]) for x in tensors]
    compact = engine.run(*(x.contiguous() for x in views), causal=True)
    assert same_bits(engine.check(*views, causal=True), compact)


@pytest.mark.parametrize("operand", range(3), ids=["q", "k", "v"])
@pytest.mark.parametrize("layout", ["sequence-major", "shifted", "transposed", "every third"])
def test_unaligned_input_layouts(any_layout_engine, operand, layout):
    engine = any_layout_engine
    tensors = engine.qkv(2, 100, 150, d=72)
    compact = engine.run(*tensors, causal=True)
    tensors[operand] = embed(tensors[operand], **LAYOUTS[layout])
    assert same_bits(engine.check(*tensors, causal=True), compact)


@pytest.mark.parametrize("operand", range(3), ids=["q", "k", "v"])
def test_a_broadcast_innermost_axis(any_layout_engine, operand):
    tensors = any_layout_engine.qkv(1, 100, 150)
    tensors[operand] = tensors[operand][..., :1].expand_as(tensors[operand])
    any_layout_engine.check(*tensors)


@pytest.mark.parametrize("first", range(1, 257, 32))
def test_every_head_size_to_256(engine, first):
    queries, keys = (9, 20) if engine.name == "cpu" else (70, 200)
    for d in range(first, first + 32):
        dtype = torch.float16 if d % 3 == 0 else torch.bfloat16
        engine.check(*engine.qkv(1, queries, keys, d=d, dtype=dtype), causal=d % 2 == 0)


@pytest.mark.parametrize(
    ("d", "dv"), [(192, 128), (128, 192), (64, 256), (256, 64), (1, 256), (256, 1), (65, 63)]
)
def test_unequal_head_sizes(engine, d, dv):
    engine.check(*engine.qkv(1, 150, 280, d=d, dv=dv), causal=True)


@pytest.mark.parametrize(
    ("d", "dv"), [(257, 257), (320, 320), (384, 8), (8, 511), (512, 256), (512, 512)]
)
def test_head_sizes_to_512(any_layout_engine, dtype, d, dv):
    engine = any_layout_engine
    engine.check(*engine.qkv(1, 70, 140, heads=2, d=d, dv=dv, dtype=dtype), causal=True)


@pytest.mark.parametrize("d", [64, 128, 256])
@pytest.mark.parametrize("window", [(None, None), (None, 0), (128, 0)], ids=str)
def test_many_more_tiles_than_sms(gpu_engine, d, window):
    gpu_engine.check(*gpu_engine.qkv(5, 1100, 1100, heads=24, kv_heads=6, d=d), window=window)


def test_many_short_sequences(engine):
    pick = random.Random(0).choice
    count, heads = (40, 4) if engine.name == "cpu" else (300, 16)
    q_lengths = [pick([0, 0, 1, 2, 30, 64, 129, 200]) for _ in range(count)]
    k_lengths = [pick([0, length, length, length + 77]) for length in q_lengths]
    q, k, v, offsets = engine.packed(q_lengths, k_lengths, heads=heads)
    engine.check(q, k, v, causal=True, **offsets)


def test_more_sequences_than_a_grid_axis_holds(engine):
    """A packed batch of equal lengths is a dense batch, which the reference takes in one step."""
    q, k, v = engine.qkv(70_000, 2, 2, heads=1, kv_heads=1, d=8)
    engine.check(q, k, v, causal=True)
    offsets = engine.offsets([2] * 70_000)
    out, lse = engine.run(*(x.flatten(0, 1) for x in (q, k, v)), causal=True, cu_seqlens_q=offsets)
    check_attention(out.view_as(q), lse.view(70_000, 1, 2), q, k, v, causal=True)


@pytest.mark.parametrize("queries", [1, 4, 33])
def test_short_queries_over_long_keys(engine, queries):
    q, k, v = engine.qkv(2, queries, 9000, heads=8, kv_heads=1)
    engine.check(q, k, v, causal=True, seqlens_k=engine.ints([9000, 4097]))
