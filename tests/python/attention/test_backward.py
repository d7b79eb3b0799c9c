"""Each option's gradients, on each engine, under the accuracy rule.

A test makes several calls, since on a GPU the reference's launches cost more than the kernels.
"""

import random

import pytest
import torch

import instride
from support.harness import INF, NAN, Operators, blank_like, embed, same_bits, surroundings_hold
from support.reference import check_gradients

both_masks = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
both_aligns = pytest.mark.parametrize("align", ["bottom_right", "top_left"])
large = pytest.mark.usefixtures("gives_memory_back")

Q_LENGTHS = [1, 0, 130, 64, 257, 7]
K_LENGTHS = [300, 5, 130, 0, 129, 1]


@both_masks
@pytest.mark.parametrize("d", [64, 128, 256])
def test_dense(backward, dtype, causal, d):
    backward.check(*backward.qkv(2, 300, 333, heads=2, kv_heads=1, d=d, dtype=dtype), causal=causal)


@both_masks
def test_float32(cpu, causal):
    q, k, v = (x.requires_grad_() for x in cpu.qkv(2, 150, 333, d=40, dv=72, dtype=torch.float32))
    dout = cpu.randn(2, 150, 4, 72, dtype=torch.float32)
    instride.attention(q, k, v, causal=causal).backward(dout)
    check_gradients({"q": q.grad, "k": k.grad, "v": v.grad}, dout, q, k, v, causal=causal)


@both_masks
@pytest.mark.parametrize("d", [64, 128])
def test_lengths_around_tile_edges(backward, causal, d):
    lengths = [1, 2, 17, 63, 64, 65, 127, 128, 129, 193, 256, 257]
    q, k, v, offsets = backward.packed(lengths, lengths, heads=2, d=d)
    backward.check(q, k, v, causal=causal, **offsets)


@both_aligns
def test_causal_alignments(backward, align):
    for queries, keys in [(1, 400), (70, 400), (400, 70), (400, 1)]:
        backward.check(*backward.qkv(2, queries, keys), causal=True, align=align)


@both_masks
@both_aligns
def test_packed(backward, causal, align):
    dtype = torch.float16 if align == "top_left" else torch.bfloat16
    q, k, v, offsets = backward.packed(Q_LENGTHS, K_LENGTHS, dtype=dtype)
    backward.check(q, k, v, causal=causal, align=align, use_lse=causal, **offsets)


def test_used_lengths_and_gaps(backward):
    e = backward
    used = {"seqlens_q": e.ints([200, 0, 129, 1]), "seqlens_k": e.ints([1, 50, 260, 0])}
    e.check(*e.qkv(4, 200, 260), causal=True, use_lse=True, **used)
    offsets = {
        "cu_seqlens_q": e.ints([5, 210, 210, 350, 360], torch.int64),
        "cu_seqlens_k": embed(e.ints([2, 40, 100, 370, 390]), step=3, fill=-7),
    }
    e.check(*e.qkv(None, 370, 400), use_lse=True, **used, **offsets)


@pytest.mark.parametrize("ratio", [1, 3, 4, 7, 16, 71])
def test_grouped_heads(backward, ratio):
    sizes = {"heads": 2 * ratio, "kv_heads": 2, "d": 128 if ratio in (4, 7) else 64}
    backward.check(*backward.qkv(1, 70, 150, **sizes), causal=True)
    q, k, v, offsets = backward.packed([1, 37, 0], [140, 37, 3], **sizes)
    sinks = backward.randn(2 * ratio, dtype=torch.float32)
    backward.check(q, k, v, window=(30, 2), sinks=sinks, **offsets)


@pytest.mark.parametrize(
    "window", [(0, 0), (1, 0), (127, 0), (128, 128), (None, 5), (5, None), (2**31, 2**70)], ids=str
)
def test_windows(backward, window):
    backward.check(*backward.qkv(1, 400, 520, heads=2, d=128), window=window)
    q, k, v, offsets = backward.packed([130, 257, 7], [300, 129, 1])
    backward.check(q, k, v, window=window, align="top_left", **offsets)


@pytest.mark.parametrize("in_float32", [True, False])
def test_sinks_and_the_gradient_of_lse(backward, dtype, in_float32):
    sinks = backward.floats([-3, 0.5, 6, 90], torch.float32 if in_float32 else dtype)
    q, k, v, offsets = backward.packed(Q_LENGTHS, K_LENGTHS, dtype=dtype)
    backward.check(q, k, v, causal=True, sinks=embed(sinks, step=2), use_lse=in_float32, **offsets)


def test_infinite_sinks(backward):
    sinks = backward.floats([INF, -INF, 1e30, -1e30])
    call = backward.call(*backward.qkv(1, 140, 100), causal=True, sinks=sinks, use_lse=True)
    dq, _, _, dsinks = call.check()
    assert (dq[:, :, [0, 2]] == 0).all()
    torch.testing.assert_close(dsinks[0], call.arguments["dlse"][:, 0].sum(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("softcap", "scale"), [(0.5, None), (30.0, 2.0), (5.0, -1.0)])
def test_softcap(backward, dtype, softcap, scale):
    q, k, v = backward.qkv(1, 150, 280, dtype=dtype)
    backward.check(q, k, v, causal=scale is None, softcap=softcap, scale=scale)


def test_scales(backward):
    q, k, v = backward.qkv(1, 200, 170, heads=2)
    for scale in [0.0, -0.125, 1e-30, 1.0]:
        backward.check(q, k, v, scale=scale, causal=True)
    backward.check(q, k, v, scale=0.0, bias=backward.randn(200, 170))


@pytest.mark.parametrize("broadcast", range(16), ids=lambda bits: f"{bits:04b}")
def test_bias_gradient_for_every_broadcast(backward, broadcast):
    """Each bit makes one axis of the bias size 1."""
    shape = [1 if broadcast >> (3 - axis) & 1 else n for axis, n in enumerate((2, 4, 150, 141))]
    bias = backward.randn(*shape, dtype=torch.float32 if broadcast % 3 else torch.bfloat16)
    backward.check(*backward.qkv(2, 150, 141), bias=bias, causal=broadcast % 2 == 0, use_lse=True)
    q, k, v, offsets = backward.packed([150, 33], [70, 141], d=128)
    backward.check(q, k, v, bias=bias, causal=broadcast % 2 == 1, use_lse=True, **offsets)


def test_biases_of_lower_rank(backward):
    for shape in [(4, 150, 141), (150, 141), (141,), ()]:
        backward.check(*backward.qkv(2, 150, 141), bias=backward.randn(*shape), use_lse=True)


@pytest.mark.parametrize("size", [(400, 400), (100, 50)], ids=["longer", "shorter"])
def test_bias_of_a_packed_batch_counts_from_each_start(backward, size):
    q, k, v, offsets = backward.packed(Q_LENGTHS, K_LENGTHS)
    backward.check(q, k, v, bias=embed(backward.randn(4, *size)), use_lse=True, **offsets)


@pytest.mark.parametrize("hide", ["false", "-inf", "lowest"])
def test_masks_that_hide_whole_tiles_and_rows(backward, hide):
    keep = backward.keep_mask(140, 520)
    keep[:40, :300] = keep[40:80, 100:] = keep[:, 500:] = False
    if hide != "lowest":  # A finite bias on a whole row does not hide it.
        keep[100:110] = False
    low = -INF if hide == "-inf" else torch.finfo(torch.float32).min
    bias = keep if hide == "false" else torch.where(keep, 0.0, low)
    backward.check(*backward.qkv(1, 140, 520), bias=bias)


def test_nan_in_the_bias_of_hidden_scores(backward):
    bias = backward.randn(150, 150) + backward.floats([NAN], torch.bfloat16).expand(150, 150).triu(
        1
    )
    backward.check(*backward.qkv(1, 150, 150), bias=bias, causal=True)


@both_aligns
def test_alibi(backward, align):
    q, k, v, offsets = backward.packed([130, 257, 7], [300, 129, 1])
    for shape, causal in [((4,), True), ((3, 4), False)]:
        slopes = backward.randn(*shape, dtype=torch.float32).abs() / 16
        backward.check(q, k, v, causal=causal, align=align, alibi_slopes=slopes, **offsets)


@pytest.mark.parametrize("d", [64, 128, 256])
def test_dropout(backward, d):
    backward.check(*backward.qkv(2, 150, 200, d=d), dropout=0.3, seed=-1, causal=True)
    q, k, v, offsets = backward.packed([130, 7], [70, 140], d=d, dtype=torch.float16)
    backward.check(q, k, v, dropout=0.9, seed=backward.ints([2**62], torch.int64), **offsets)


@pytest.mark.parametrize(("d", "dv"), [(64, 64), (96, 80), (128, 128), (192, 128), (256, 256)])
def test_all_options_together(backward, dtype, d, dv):
    backward.check(
        *backward.qkv(2, 200, 230, heads=6, d=d, dv=dv, dtype=dtype),
        scale=0.3,
        softcap=4.0,
        window=(150, 20),
        seqlens_q=backward.ints([200, 131]),
        seqlens_k=backward.ints([97, 230]),
        sinks=backward.randn(6, dtype=torch.float32),
        bias=backward.randn(2, 1, 200, 230, dtype=dtype),
        alibi_slopes=backward.randn(2, 6, dtype=torch.float32).abs() / 32,
        dropout=0.1,
        seed=3,
        use_lse=True,
    )


@pytest.mark.parametrize("source", ["equal", "scale", "values", "bias", "softcap"])
def test_huge_logits_give_finite_gradients(backward, source):
    for logit in [1e4, -1e4, 1e9, -1e9, 1e30, -1e30]:
        q, k, v = backward.qkv(1, 140, 300, heads=2)
        options = {"causal": True}
        if source == "equal":
            q, k = torch.ones_like(q), torch.ones_like(k)
        if source == "values":
            q, k = q * abs(logit) ** 0.5, k * (logit / abs(logit) ** 0.5)
        elif source == "bias":
            options["bias"] = backward.randn(140, 300).abs() * logit
        else:
            options |= {"scale": logit / 64, "softcap": 20.0 if source == "softcap" else None}
        assert all(x.isfinite().all() for x in backward.run(q, k, v, **options)), logit


def test_a_row_wholly_at_the_lowest_bias_stays_finite(backward):
    bias = backward.floats([0, torch.finfo(torch.float32).min] * 35)[:, None]
    assert all(x.isfinite().all() for x in backward.run(*backward.qkv(1, 70, 300), bias=bias))


@pytest.mark.parametrize("near", [8, 32, 64, 72, 80, 96, 128, 160, 192, 248])
def test_head_sizes(backward, near):
    for d in {8: (1, 7, 8), 248: (248, 249, 255)}.get(near, (near - 1, near, near + 1)):
        dtype = torch.float16 if d % 3 == 0 else torch.bfloat16
        backward.check(*backward.qkv(1, 140, 200, 2, 1, d, dtype=dtype), causal=d % 2 == 0)


@pytest.mark.parametrize(
    ("d", "dv"), [(192, 128), (128, 192), (64, 256), (256, 64), (1, 256), (256, 1), (65, 63)]
)
def test_unequal_head_sizes(backward, d, dv):
    backward.check(*backward.qkv(1, 150, 280, d=d, dv=dv), causal=True)


@pytest.mark.parametrize(("d", "dv"), [(257, 257), (384, 8), (8, 511), (512, 256), (512, 512)])
def test_head_sizes_to_512(any_layout_backward, d, dv):
    e = any_layout_backward
    e.check(*e.qkv(1, 70, 140, 2, 1, d, dv), causal=True)
    e.check(*e.qkv(1, 70, 90, 2, 1, d, dv, torch.float16), bias=e.randn(90, dtype=torch.float32))


LAYOUTS = {
    "head-major": {"order": (0, 2, 1, 3), "pad": 8},
    "sequence-major": {"order": (1, 0, 2, 3), "pad": 1},
    "shifted": {"shift": 1},
    "transposed": {"order": (3, 2, 1, 0)},
    "every third": {"step": 3},
}


@pytest.mark.parametrize("d", [64, 77])
def test_results_and_gradients_may_have_any_layout(backward, d):
    options = {"sinks": backward.randn(4), "bias": backward.randn(1, 4, 150, 140), "use_lse": True}
    for extras in ({}, options):
        call = backward.call(*backward.qkv(2, 150, 140, d=d), causal=True, **extras)
        expected = call.check()
        for layout in LAYOUTS.values():

            def move(x, fill, layout=layout):
                reversed_axes = {"order": range(x.dim())[::-1], "step": 2}
                return embed(x, fill=fill, **layout if x.dim() == 4 else reversed_axes)

            given = [name for name in ("out", "lse", "dlse") if call.arguments[name] is not None]
            inputs = {name: move(call.arguments[name], NAN) for name in given}
            outputs = {name: move(x, 7) for name, x in call.blank_outputs().items()}
            results = call.run_into(**inputs, **outputs)
            assert all(surroundings_hold(x, 7) for x in results), layout
            # The sum dout·out may be taken in another order when out has another layout.
            call.judge(results)
            assert call.agree(call.run_into(**outputs), expected), layout


def test_gradients_go_straight_into_a_fused_buffer(backward):
    q, k, v = backward.randn(2, 200, 8, 64).split([4, 2, 2], dim=2)
    call = backward.call(q, k, v, causal=True)
    views = blank_like(q._base).split([4, 2, 2], dim=2)
    results = call.run(**dict(zip(["dq", "dk", "dv"], views, strict=True)))
    assert all(result is view for result, view in zip(results, views, strict=True))
    assert call.agree(results, call.check())


def test_aligned_input_layouts_give_the_bits_of_compact_ones(backward):
    tensors = backward.qkv(2, 200, 200)
    dout = backward.randn(2, 200, 4, 64)
    q, k, v = tensors
    broadcast = q[:, :1].expand_as(q), k[:1].expand_as(k), v[:, :, :1].expand_as(v)
    for *views, view_of_dout in [
        [embed(x, align=8, **LAYOUTS["head-major"]) for x in (*tensors, dout)],
        [embed(x, align=8, **LAYOUTS["sequence-major"]) for x in (*tensors, dout)],
        [*broadcast, dout[:1, :1, :1].expand_as(dout)],
    ]:
        call = backward.call(*views, dout=view_of_dout, causal=True)
        compact = [x.contiguous() for x in (*views, view_of_dout)]
        assert call.agree(call.check(), backward.run(*compact[:3], dout=compact[3], causal=True))


@pytest.mark.parametrize("operand", ["q", "k", "v", "dout"])
def test_unaligned_input_layouts(any_layout_backward, operand):
    call = any_layout_backward.call(*any_layout_backward.qkv(2, 100, 150, d=72), causal=True)
    for layout in ["sequence-major", "shifted", "transposed", "every third"]:
        call.judge(call.run(**{operand: embed(call.arguments[operand], **LAYOUTS[layout])}))


@large
@pytest.mark.parametrize("d", [64, 128, 256])
def test_many_more_tiles_than_sms(gpu_backward, d):
    q, k, v = gpu_backward.qkv(12, 520, 520, heads=16, kv_heads=8, d=d)
    for window in [(None, None), (None, 0), (128, 0)]:
        gpu_backward.check(q, k, v, window=window)


@large
@pytest.mark.parametrize(
    ("q_lengths", "k_lengths", "causal"),
    [
        (4096, 4096, True),
        (2111, 8192, False),
        ([4099, 1, 1531], [4099, 700, 6007], True),
        ([777, 3001], [5003, 4097], False),
    ],
    ids=["dense-causal", "dense-full", "packed-causal", "packed-full"],
)
def test_long_rows(gpu_backward, q_lengths, k_lengths, causal):
    if isinstance(q_lengths, int):
        q, k, v, offsets = *gpu_backward.qkv(1, q_lengths, k_lengths, d=128), {}
    else:
        q, k, v, offsets = gpu_backward.packed(q_lengths, k_lengths, d=128)
    gpu_backward.check(q, k, v, causal=causal, **offsets)


# Engines may take another algorithm for long rows. Few queries keep these tests of it quick.
@pytest.mark.parametrize(
    ("d", "dv"), [(20, 20), (64, 64), (72, 72), (128, 64), (128, 128), (192, 128), (256, 256)]
)
def test_long_rows_of_few_queries(gpu_backward, d, dv):
    e = gpu_backward
    e.check(*e.qkv(2, 200, 4200, 2, 2, d, dv, torch.float16), causal=True)
    q, k, v = e.qkv(None, 420, 25_000, 6, 2, d, dv)
    options = {
        "cu_seqlens_q": e.ints([3, 140, 140, 205, 270, 400]),
        "cu_seqlens_k": e.ints([5, 9000, 9100, 9101, 9300, 24_000]),
        "seqlens_q": e.ints([129, 0, 65, 64, 130]),
        "seqlens_k": e.ints([8191, 100, 0, 30, 4097]),
        "sinks": e.randn(6),
    }
    q[132:140] = k[8196:9101] = v[8196:9101] = k[13_397:] = v[13_397:] = NAN
    call = e.call(q, k, v, causal=d != 128, use_lse=True, **options)
    dq = embed(blank_like(q), step=2 if d == 72 else 1, fill=7)
    call.check(dq=dq)
    assert surroundings_hold(dq, 7)


@large
@pytest.mark.parametrize("d", [64, 128])
def test_many_more_tiles_of_long_rows_than_sms(gpu_backward, d):
    q, k, v = gpu_backward.qkv(2, 330, 4200, heads=16, kv_heads=8, d=d)
    gpu_backward.check(q, k, v, causal=True)
    gpu_backward.check(q, k, v, causal=True, align="top_left")


def test_huge_logits_in_long_rows_give_finite_gradients(gpu_backward):
    q, k, v = gpu_backward.qkv(1, 70, 4100, heads=2, d=128)
    for keys, scale in [(k, 1e4), (k, 1e28), (torch.full_like(k, -4), 1.0)]:
        assert all(x.isfinite().all() for x in gpu_backward.run(q.abs(), keys, v, scale=scale))


def test_many_short_sequences(backward):
    pick = random.Random(0).choice
    count, heads = (20, 4) if backward.name == "cpu" else (100, 16)
    q_lengths = [pick([0, 0, 1, 2, 30, 64, 129, 200]) for _ in range(count)]
    k_lengths = [pick([0, length, length, length + 77]) for length in q_lengths]
    q, k, v, offsets = backward.packed(q_lengths, k_lengths, heads=heads, kv_heads=4, d=128)
    backward.check(q, k, v, causal=True, **offsets)


def test_more_sequences_than_a_grid_axis_holds(backward):
    """A packed batch of equal lengths is a dense batch, which the reference takes in one step."""
    q, k, v = backward.qkv(70_000, 2, 2, heads=1, kv_heads=1, d=8)
    dense = backward.call(q, k, v, causal=True)
    dense.check()
    packed = backward.run(
        *(x.flatten(0, 1) for x in (q, k, v)),
        dout=dense.arguments["dout"].flatten(0, 1),
        causal=True,
        cu_seqlens_q=backward.offsets([2] * 70_000),
    )
    dense.judge([x.view_as(q) for x in packed])


def test_short_queries_over_long_keys(backward):
    q, k, v = backward.qkv(2, 3, 9000, heads=4, kv_heads=1)
    backward.check(q, k, v, causal=True, seqlens_k=backward.ints([9000, 4097]))


@large
@pytest.mark.parametrize("deterministic", [False, True])
def test_memory_is_linear_from_16k_to_160k_tokens(engine, deterministic):
    # The window only saves the CPU time: memory is set aside before any mask is known.
    d, window = (16, (40, 0)) if engine.name == "cpu" else (128, (None, 0))
    options = {"window": window, "deterministic": deterministic}

    def bytes_allocated(tokens):
        generator = torch.Generator(engine.device).manual_seed(0)
        values = torch.randn(tokens, 6, d, generator=generator, device=engine.device).bfloat16()
        q, k, v, dout = values.split([2, 1, 1, 2], dim=1)
        q, offsets = q.detach().requires_grad_(), engine.ints([0, tokens])
        with Operators() as operators:
            out = instride.attention(q, k, v, cu_seqlens_q=offsets, engine=engine.name, **options)
            (dq,) = torch.autograd.grad(out, q, dout)
        last = slice(-50, None)
        tail = dout[None, last], q[None, last], k[None], v[None]
        check_gradients({"q": dq[None, last]}, *tail, **options)
        return sum(size for name, size in operators.seen if "empty" in name), values.nbytes

    (short, _), (long, inputs) = bytes_allocated(16_000), bytes_allocated(160_000)
    assert long <= 10.1 * short
    assert long <= 4 * inputs


def test_a_seed_tensor_stands_for_its_value(backward):
    seed = backward.ints([1], torch.int64)
    call = backward.call(*backward.qkv(1, 70, 70), dropout=0.5, seed=seed)
    first = call.check()
    assert call.agree(call.run(seed=2**64 + 1), first)
    seed += 1
    call.refresh()
    assert not same_bits(call.check(), first)


def test_the_cost_model_fuses_long_rows_unless_deterministic(sm90):
    def estimates(length, **options):
        q = torch.empty(1, 1, 1, 128, dtype=torch.bfloat16, device="cuda").expand(2, length, 32, -1)
        lse = q.new_empty(1, dtype=torch.float32).expand(2, 32, length)
        call = instride.attention_backward, q, q, q, q, q, lse
        return list(instride.explain(*call, causal=True, **options).estimates)

    assert estimates(8192) == ["fused", "two passes"]
    assert estimates(1024) == estimates(8192, window=(128, 0)) == ["two passes", "fused"]
    assert estimates(8192, deterministic=True) == ["two passes"]
