"""Attention's named kernels, forced, and the paths inside them that only some inputs take."""

import pytest
import torch

from support.attention_kernels import forward_rows, rows_of
from support.harness import (
    GUARD,
    NAN,
    Backward,
    Deterministic,
    Engine,
    Forward,
    directed_engines,
    embed,
    engines,
    guards_hold,
    same_bits,
    surroundings_hold,
)
from support.kernels import forcing, running
from support.observers import guarded, guarded_workspace

pytestmark = pytest.mark.usefixtures("gives_memory_back")

NAN_IN_EITHER_WIDTH = 0x7FC07FC0
REDUCE = "attention_bwd_reduce_dkv"
PREPROCESS, INLINE = "attention_bwd_preprocess", "attention_bwd_inline_preprocess"
ROW = ("name", "kernel", "d", "dv")


@pytest.fixture(params=directed_engines("sm90")[:2])
def each_direction(request):
    """Forward and backward. `deterministic` would change nothing in these calls."""
    return Engine(*request.param)


@pytest.fixture(params=engines("sm90"))
def back(request):
    return Engine(request.param, Backward)


def check(call, *kernels, **layout):
    """On these kernels, in a workspace full of NaN, with guard bands around it and the outputs."""
    with running(call, *kernels):
        outputs = guarded(call.blank_outputs(), **layout)
        workspace = guarded_workspace(call, NAN_IN_EITHER_WIDTH)
        results = call.check(workspace=workspace, **outputs)
    assert guards_hold(outputs) and surroundings_hold(workspace, GUARD)
    return results


def two_passes(call):
    """The kernel that the call would take if it could not be fused."""
    return call.explain(deterministic=True).kernels[1]


def fused(d, general=False):
    return f"attention_bwd_d{64 if d <= 64 else 128}_fused" + "_general" * general


def with_gaps(e, spans_q, used_q, spans_k, used_k, **sizes):
    """A varlen batch with NaN before, between and after the used rows of its sequences."""
    q, k, v = e.qkv(None, sum(spans_q) + 8, sum(spans_k) + 8, **sizes)
    options = {}
    for side, spans, used, tensors in [("q", spans_q, used_q, [q]), ("k", spans_k, used_k, [k, v])]:
        offsets = e.offsets(spans) + 3
        unused = torch.ones(len(tensors[0]), dtype=torch.bool)
        for start, length in zip(offsets.tolist(), used, strict=False):
            unused[start : start + length] = False
        for x in tensors:
            x[unused.to(e.device)] = NAN
        options |= {f"cu_seqlens_{side}": offsets, f"seqlens_{side}": e.ints(used)}
    return q, k, v, options


@pytest.mark.parametrize(
    (*ROW, "direction"),
    [
        pytest.param(*row.values, direction, marks=row.marks, id=row.id)
        for direction, rows in [
            (Forward, forward_rows(kv_cache=False)),
            (Backward, rows_of("kSm90Backward", "sm90") + rows_of("kSm80Backward", "sm80")),
        ]
        for row in rows
    ],
)
def test_each_kernel_at_its_head_sizes_and_far_below(name, kernel, d, dv, direction):
    e, softcap = Engine(name, direction), 4.0 if "general" in kernel else None
    check(e.call(*e.qkv(2, 210, 331, 6, 2, d, dv), causal=True, softcap=softcap), kernel)
    *tensors, offsets = e.packed([130, 0, 257, 7], [300, 5, 129, 1], d=24, dtype=torch.float16)
    check(e.call(*tensors, **offsets), kernel)


def test_explain_says_why_each_faster_kernel_declined(sm90):
    explanation = sm90.explain(*sm90.qkv(2, 500, 500, d=96), softcap=4.0)
    assert explanation.kernels == ("attention_fwd_d128_general",)
    reasons = explanation.declined_kernels
    assert "500 queries" in reasons["attention_decode"]
    assert "softcap" in reasons["attention_fwd_d96"]
    assert "head size 96" in reasons["attention_fwd_d64_general"]


class TestTilesOfKeysSplitAlongTheQueries:
    """Few KV heads and keys leave most of the GPU idle, unless the queries are shared out."""

    @pytest.mark.parametrize(
        ("d", "dv"),
        [(20, 20), (64, 64), (77, 65), (96, 96), (128, 128), (160, 160), (192, 128), (192, 192),
         (255, 250)],
    )  # fmt: skip
    def test_two_passes(self, back, d, dv):
        dtype = torch.float16 if d % 64 else torch.bfloat16
        call = Deterministic(back, *back.qkv(1, 1100, 1030, 8, 1, d, dv, dtype), causal=d != 96)
        check(call, two_passes(call), REDUCE)

    @pytest.mark.parametrize(("d", "dv"), [(20, 20), (64, 64), (112, 77), (128, 128)])
    @pytest.mark.parametrize("window", [(None, 0), (3000, 40)], ids=str)
    def test_the_fused_pass(self, back, d, dv, window):
        dtype = torch.float16 if d % 64 else torch.bfloat16
        call = back.call(*back.qkv(1, 600, 4200, 4, 1, d, dv, dtype), window=window)
        check(call, fused(d), REDUCE)

    @pytest.mark.parametrize("align", ["bottom_right", "top_left"])
    def test_windows_and_several_kv_heads(self, back, align):
        call = Deterministic(back, *back.qkv(2, 1100, 900, 12, 2), window=(500, 30), align=align)
        check(call, REDUCE)

    @pytest.mark.parametrize("d", [64, 128])
    @pytest.mark.parametrize("fuses", [False, True], ids=["two passes", "fused"])
    def test_gaps_and_empty_sequences(self, back, fuses, d):
        """A sequence of three queries has fewer steps than splits."""
        spans_q = [900, 0, 10, 290] if fuses else [2000, 0, 10, 900]
        spans_k = [7000, 200, 300, 500] if fuses else [1500, 200, 300, 500]
        lengths = spans_q, [spans_q[0] - 7, 0, 3, 280], spans_k, [spans_k[0] - 99, 130, 257, 0]
        *tensors, options = with_gaps(back, *lengths, heads=4 if fuses else 8, kv_heads=1, d=d)
        call = back.call(*tensors, causal=True, use_lse=True, deterministic=not fuses, **options)
        check(call, fused(d) if fuses else two_passes(call), REDUCE)

    @pytest.mark.parametrize("d", [64, 128, 256])
    def test_all_options(self, back, d):
        call = back.call(
            *back.qkv(1, 1100, 300, 6, 2, d),
            softcap=4.0,
            sinks=back.randn(6, dtype=torch.float32),
            bias=back.randn(1100, 300),
            alibi_slopes=back.randn(6, dtype=torch.float32).abs() / 256,
            dropout=0.1,
            seed=3,
            use_lse=True,
        )
        check(call, REDUCE)

    @pytest.mark.parametrize("d", [64, 77])
    def test_every_run_and_layout_has_the_same_bits(self, back, d):
        call = Deterministic(back, *back.qkv(2, 1100, 300, 8, 2, d))
        expected = check(call, REDUCE)
        layouts = [{"step": 3}, {"shift": 1}, {"order": (3, 2, 1, 0)}, {"pad": 8, "align": 8}]
        for layout in layouts + [{}] * 10:
            outputs = guarded(call.blank_outputs(), **layout)
            with running(call, REDUCE):
                results = call.run_into(**outputs)
            assert same_bits(results, expected) and guards_hold(outputs), layout

    @pytest.mark.parametrize("packed", [False, True], ids=["dense", "varlen"])
    def test_long_rows_in_no_sequence(self, back, packed):
        options = {"cu_seqlens_q": back.ints([4])} if packed else {}
        tensors = back.qkv(None if packed else 0, 2048, 2048)
        call = back.call(*tensors, sinks=back.randn(4), **options)
        assert all((x == 0).all() for x in call.run_into(**call.blank_outputs()))


class TestPreprocessInsideTheFusedPass:
    """Its idle warps preprocess and postprocess. The shapes have many waves of long tiles."""

    @staticmethod
    def packed(e, d, **options):
        """Short sequences come first, so consumers help. One has no keys, and one no queries."""
        spans_q, spans_k = [70, 300, 0, 130, 2100], [200, 0, 500, 129, 24_000]
        lengths = spans_q, [65, 300, 0, 1, 2093], spans_k, [200, 0, 500, 100, 23_901]
        *tensors, offsets = with_gaps(e, *lengths, heads=6, kv_heads=3, d=d)
        return e.call(*tensors, causal=True, **offsets, **options)

    @pytest.mark.parametrize(("d", "dv"), [(20, 20), (64, 64), (112, 77), (128, 128)])
    def test_a_dense_batch(self, back, d, dv):
        dtype = torch.float16 if d % 64 else torch.bfloat16
        call = back.call(*back.qkv(2, 600, 8401, 12, 4, d, dv, dtype), causal=d != 64)
        check(call, fused(d), INLINE)

    def test_fewer_tiles_than_sms(self, back):
        check(back.call(*back.qkv(2, 300, 200), causal=True), fused(64), INLINE)

    @pytest.mark.parametrize("d", [64, 128])
    @pytest.mark.parametrize("options", [{}, {"softcap": 4.0, "dropout": 0.1, "seed": 3}], ids=str)
    def test_gaps_sinks_and_dlse(self, back, d, options):
        sinks = back.randn(6, dtype=torch.float32)
        call = self.packed(back, d, sinks=sinks, use_lse=True, **options)
        check(call, fused(d, bool(options)), INLINE)

    @pytest.mark.parametrize("d", [64, 128])
    def test_every_run_and_layout_agrees(self, back, d):
        call = back.call(*back.qkv(2, 600, 8401, 12, 4, d))
        expected = check(call, fused(d), INLINE)
        call.arguments["out"] = embed(call.arguments["out"], shift=1, step=2)
        for layout in [{"step": 3}, {"shift": 1}] + [{}] * 20:
            outputs = guarded(call.blank_outputs(), **layout)
            with running(call, fused(d), INLINE):
                workspace = guarded_workspace(call, NAN_IN_EITHER_WIDTH)
                results = call.run_into(workspace=workspace, **outputs)
            assert call.agree(results, expected) and guards_hold(outputs), layout

    @pytest.mark.parametrize(
        "offsets",
        [[2500, 2000, 1500, 1000, 500, 0], [0, 2608] * 3, [150, -7, 10**9, 20, 2000, 64]],
        ids=str,
    )
    def test_offsets_that_fall_leave_no_block_waiting(self, back, offsets):
        call = self.packed(back, 64)
        call.arguments |= {"cu_seqlens_q": back.ints(offsets), "seqlens_q": None}
        with running(call, fused(64), INLINE):
            outputs, workspace = guarded(call.blank_outputs()), guarded_workspace(call)
            call.run_into(workspace=workspace, **outputs)
        assert guards_hold(outputs) and surroundings_hold(workspace, GUARD)


@pytest.mark.parametrize("d", [48, 128])
@pytest.mark.parametrize("option", ["dropout", "softcap", "alibi_slopes", "bias", "scale"])
def test_the_general_fused_kernels(back, d, option):
    options = {
        "dropout": {"dropout": 0.2, "seed": 5},
        "softcap": {"softcap": 3.0},
        "alibi_slopes": {"alibi_slopes": back.randn(6, dtype=torch.float32).abs() / 256},
        "bias": {"bias": back.randn(2, 6, 1, 2100)},
        "scale": {"scale": -0.1},
    }[option]
    check(
        back.call(*back.qkv(2, 300, 2100, 6, 2, d), causal=d == 48, **options),
        fused(d, general=True),
    )


class TestPreprocessInsideTheDqPass:
    """It computes each row's delta. The shapes have many rows that see few keys each."""

    @staticmethod
    def call(e, group, d, dv, dtype=torch.bfloat16, **options):
        """The first 70 queries of one sequence see no key, and all those of another."""
        spans, kv_heads = [530, 0, 200, 330, 340], 96 if group == 1 else 64
        lengths = spans, [523, 0, 200, 1, 331], spans, [530, 0, 130, 330, 0]
        sizes = {"heads": group * kv_heads, "kv_heads": kv_heads, "d": d, "dv": dv, "dtype": dtype}
        *tensors, offsets = with_gaps(e, *lengths, **sizes)
        return e.call(*tensors, window=(63, 0), **offsets, **options)

    @pytest.mark.parametrize(
        ("group", "d", "dv"),
        [(5, 40, 40), (3, 64, 64), (1, 72, 72), (2, 96, 88), (1, 128, 128), (1, 160, 160),
         (1, 192, 128), (1, 192, 192), (1, 256, 256), (7, 20, 8)],
    )  # fmt: skip
    def test_head_sizes_and_groups(self, back, group, d, dv):
        dtype = torch.float16 if d % 64 else torch.bfloat16
        call = self.call(back, group, d, dv, dtype, use_lse=group > 1)
        check(call, two_passes(call), INLINE)

    def test_fewer_tiles_than_sms(self, back):
        check(back.call(*back.qkv(2, 300, 200), causal=True), "attention_bwd_d64", INLINE)

    @pytest.mark.parametrize("d", [40, 128, 200])
    def test_dsinks_and_dbias_read_its_deltas(self, back, d):
        options = {"sinks": back.randn(96, dtype=torch.float32), "bias": back.randn(530, 530)}
        check(self.call(back, 1, d, d, use_lse=True, **options), INLINE)

    @pytest.mark.parametrize("d", [40, 72, 128])
    def test_it_has_the_bits_of_the_preprocess_kernel(self, back, d):
        """Which an `out` with unaligned rows needs."""
        tensors = back.qkv(36, 70, 70, 64, 32, d)
        call = back.call(*tensors, sinks=back.randn(64), use_lse=True)
        kernel = two_passes(call)
        expected = check(call, kernel, INLINE)
        assert same_bits(check(call, kernel, PREPROCESS), expected)
        for name in ("lse", "dlse"):
            call.arguments[name] = embed(call.arguments[name], order=(2, 0, 1), step=2)
        layouts = {PREPROCESS: {"shift": 1}, INLINE: {"order": (0, 2, 1, 3), "pad": 8}}
        for preprocess, layout in layouts.items():
            call.arguments["out"] = embed(call.arguments["out"], **layout)
            with forcing(kernel, INLINE):
                assert call.explain().kernels[0] == preprocess
                assert same_bits(call.run_into(**call.blank_outputs()), expected)


@pytest.mark.parametrize(("group", "d"), [(2, 64), (3, 128), (8, 64), (7, 96), (4, 256)])
@pytest.mark.parametrize("window", [(0, 0), (31, 0), (128, 0), (200, 70)], ids=str)
def test_a_sliding_window_over_grouped_heads(back, group, d, window):
    """Each half of a tile of keys skips other steps, for every head of its group."""
    check(back.call(*back.qkv(2, 700, 760, 2 * group, 2, d), window=window))
    *tensors, offsets = back.packed([450, 0, 70], [300, 9, 400], heads=2 * group, d=d)
    check(back.call(*tensors, window=window, softcap=5.0 if group % 2 else None, **offsets))


@pytest.mark.parametrize(
    ("d", "dv"), [(136, 136), (160, 160), (160, 64), (64, 160), (168, 168), (192, 192), (136, 192)]
)
def test_head_sizes_between_128_and_192(each_direction, d, dv):
    e, dtype = each_direction, torch.float16 if d % 32 else torch.bfloat16
    check(e.call(*e.qkv(3, 520, 610, 24, 12, d, dv, dtype), causal=True))
    *tensors, offsets = e.packed([130, 0, 257, 7], [300, 5, 129, 1], d=d, dv=dv, dtype=dtype)
    check(e.call(*tensors, **offsets))


class TestForwardTiles:
    """A dense batch takes tiles of 128 or of 192 rows, whichever fill the GPU better."""

    @staticmethod
    def check(call, rows, **layout):
        size = 64 if call.qkv[0].shape[-1] <= 64 else 128
        check(call, f"attention_fwd_d{size}" + "_m128" * (rows == 128), **layout)

    @pytest.mark.parametrize(("d", "dv"), [(20, 20), (64, 64), (104, 128), (128, 128)])
    @pytest.mark.parametrize("window", [(None, None), (None, 0), (300, 20)], ids=str)
    def test_short_ones_that_leave_sms_idle(self, sm90, d, dv, window):
        dtype = torch.float16 if d % 64 else torch.bfloat16
        self.check(sm90.call(*sm90.qkv(2, 500, 1000, 6, 2, d, dv, dtype), window=window), 128)

    @pytest.mark.parametrize("d", [64, 128])
    @pytest.mark.parametrize(("rows", "keys"), [(128, 1000), (192, 380)])
    def test_several_for_each_sm(self, sm90, dtype, d, rows, keys):
        self.check(sm90.call(*sm90.qkv(33, rows - 3, keys, 12, 12, d, dtype=dtype)), rows)

    @pytest.mark.parametrize("d", [64, 128])
    def test_short_ones_with_used_lengths_sinks_and_a_strided_out(self, sm90, d):
        q, k, v = sm90.qkv(4, 500, 700, d=d)
        q[1:, 400:] = k[1:, 129:] = v[1:, 129:] = NAN
        used = {
            "seqlens_q": sm90.ints([500, 0, 400, 129]),
            "seqlens_k": sm90.ints([700, 9, 129, 0]),
        }
        self.check(sm90.call(q, k, v, causal=True, sinks=sm90.randn(4), **used), 128, step=2)

    @pytest.mark.parametrize("d", [64, 128])
    def test_with_deterministic_a_sequence_has_the_same_bits_in_any_batch(self, sm90, d):
        q, k, v = sm90.qkv(11, 189, 380, 12, 12, d)
        out, lse = sm90.check(q, k, v, deterministic=True)
        assert same_bits(sm90.run(q[:1], k[:1], v[:1], deterministic=True), (out[:1], lse[:1]))


@pytest.mark.parametrize("boolean", [False, True], ids=["16 bits", "boolean"])
class TestBiasThroughSharedMemory:
    """A bias is staged if it starts on 16 bytes and its keys are contiguous, whatever its rows."""

    @staticmethod
    def check(e, tensors, shape, boolean, layouts, **options):
        """Each layout must give the bits of one that is read straight from global memory."""
        bias = e.keep_mask(*shape) if boolean else e.randn(*shape, dtype=tensors[0].dtype)
        fill = True if boolean else NAN
        call = e.call(*tensors, bias=embed(bias, fill=fill, step=2), **options)
        expected = check(call)
        for layout in layouts:
            laid_out = embed(bias, fill=fill, **layout)
            results = call.run_into(bias=laid_out, **call.blank_outputs())
            assert same_bits(results, expected), layout

    @pytest.mark.parametrize("d", [64, 128])
    @pytest.mark.parametrize("keys", [256, 331])
    def test_row_strides_and_offsets(self, each_direction, boolean, keys, d):
        e = each_direction
        tensors = e.qkv(2, 210, keys, 6, 2, d, dtype=torch.float16 if keys % 2 else torch.bfloat16)
        layouts = [{"pad": pad} for pad in range(16)] + [{"shift": n} for n in (1, 7, 8, 16)]
        layouts.append({"order": (2, 1, 0, 3)})
        self.check(e, tensors, (2, 6, 210, keys), boolean, layouts, causal=d == 64)

    @pytest.mark.parametrize(
        "shape", [(210, 331), (6, 210, 331), (2, 1, 210, 331), (2, 1, 1, 331), (331,), (210, 1)],
        ids=str,
    )  # fmt: skip
    def test_broadcasts(self, each_direction, boolean, shape):
        tensors = each_direction.qkv(2, 210, 331, 6, 2, 64 if len(shape) % 2 else 96)
        self.check(each_direction, tensors, shape, boolean, [{}, {"pad": 2}])

    @pytest.mark.parametrize("size", [(401, 403), (100, 171)], ids=["longer", "shorter"])
    def test_a_varlen_batch(self, each_direction, boolean, size):
        e, lengths = each_direction, ([1, 0, 130, 64, 257, 7], [300, 5, 130, 0, 229, 1])
        *tensors, offsets = e.packed(*lengths, d=128 if boolean else 64)
        self.check(e, tensors, (4, *size), boolean, [{}, {"pad": 3}], window=(150, 90), **offsets)

    def test_several_tiles_for_each_sm(self, each_direction, boolean):
        tensors = each_direction.qkv(6, 390, 401, 24, 12)
        self.check(each_direction, tensors, (6, 1, 390, 401), boolean, [{}] * 3, causal=True)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("group", "heads", "d"), [(1, 4, 64), (3, 1, 128), (2, 8, 40)])
def test_a_padding_mask_has_the_bits_of_its_copy_for_each_query(
    each_direction, dtype, group, heads, d
):
    """Its steps keep every key, none, or some. `deterministic` fixes backward's algorithm."""
    e, keys = each_direction, 700
    keep = torch.arange(keys, device=e.device) < e.ints([700, 333, 0])[:, None, None, None]
    keep = keep & (e.keep_mask(3, heads, 1, keys) | (torch.arange(keys, device=e.device) < 500))
    bias = keep if dtype == torch.bool else torch.where(keep, 0, -torch.inf).to(dtype)
    if dtype != torch.bool:
        bias[..., 130] = 1.5
    call = e.call(*e.qkv(3, 210, keys, 4 * group, 4, d), bias=bias, deterministic=True)
    expected = check(call)[:3]
    copy = e.call(*call.qkv, bias=bias.repeat(1, 1, 210, 1), deterministic=True)
    assert same_bits(copy.run()[:3], expected)
