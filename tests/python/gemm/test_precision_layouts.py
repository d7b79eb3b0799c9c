"""Quantised operands in any layout, and the options of a GEMM."""

import pytest
import torch

from support.gemm import STRIDED, TRANSPOSED, UNALIGNED
from support.precision import (
    GGUF,
    MADE,
    MAIN,
    SAME,
    WEIGHTS,
    ScaledCall,
    exact_if_possible,
    format_of,
    k_for,
    matmul,
    pairs,
    shapes,
)

pytestmark = pytest.mark.usefixtures("both_weight_only_kernels")


def scale_words(kind):
    plain = ["scales_turned", "scales_strided"]
    return plain if format_of(kind) == "fp8_block" else [*plain, "packed", "flat"]


def laid(kind, word):
    return kind and f"{kind}-{word}"


@pairs(*WEIGHTS[:5], "mxfp8-stored_across", "nvfp4-stored_across", *SAME)
@shapes((137, 2880, 130), (40, 210, 300))
def test_each_layout_of_scales_gives_the_same_bits(engine, a, b, m, k, n):
    """A line of 2880 elements has 90 scales, so that the lines of scales are not aligned."""
    call = matmul(engine, m, k, n, a, b)
    expected = call.check()
    for word in scale_words(b):
        assert call.with_kinds(a=laid(a, word), b=laid(b, word)).gives(expected), word


@pytest.mark.parametrize("form", ["grouped_matmul", "weight_gradient"])
@pytest.mark.parametrize("format", ["mxfp8", "fp8_block"])
def test_each_layout_of_a_groups_scales_gives_the_same_bits(engine, form, format):
    options = {"rest": 40, "without": "all", "a": format, "w": format}
    call = ScaledCall(engine, form, [70, 0, 260, 1], 200, 136, **options)
    expected = call.check()
    for word in scale_words(format):
        assert call.with_kinds(a=laid(format, word), w=laid(format, word)).gives(expected), word


@pairs(*WEIGHTS[:5], "mxfp8*mxfp8", "mxfp8_e5m2*mxfp4")
def test_either_order_of_storage_gives_the_same_bits(engine, a, b):
    call = matmul(engine, 75, 330, 139, a, b)
    expected = call.check()
    assert call.with_kinds(b=laid(b, "stored_across")).gives(expected)
    if a is None:
        assert call.laid_out(a=TRANSPOSED).gives(expected)
    else:
        assert call.with_kinds(a=laid(a, "stored_across")).gives(expected)


@pairs(*WEIGHTS, *SAME)
def test_data_in_any_strides_give_the_same_bits(any_layout_engine, a, b):
    call = matmul(any_layout_engine, 67, 163, 131, a, b)
    expected = call.check()
    for word in ["compact", "unaligned", "strided", "stored_across", "stored_across-unaligned"]:
        assert call.with_kinds(a=laid(a, word), b=laid(b, word)).gives(expected), word


@pytest.mark.parametrize("format", [*MADE, "q8_0", "q5_k"])
@pytest.mark.parametrize("side", "ab")
@pytest.mark.parametrize("words", ["blocks_across", "blocks_across-stored_across"])
def test_blocks_across_k(any_layout_engine, format, side, words):
    kind, size = f"{format}-{words}", k_for(format, 141)
    ScaledCall(any_layout_engine, "matmul", [size], 75, size, **{side: kind}).check()


@pytest.mark.parametrize("a", [*MADE, "fp8_block-squares", "nvfp4-stored_across", *GGUF])
def test_a_quantised_a_against_a_16_bit_b(any_layout_engine, a):
    matmul(any_layout_engine, 139, 200, 72, a, None).check()


@pairs("fp8_block-squares*fp8_block", "fp8_block-squares*fp8_block-squares")
def test_squares_on_the_left(engine, a, b):
    matmul(engine, 270, 300, 139, a, b, **exact_if_possible()).check()


@pairs(*MAIN, "nvfp4*nvfp4", "q6_k")
@pytest.mark.parametrize("sums", [None, torch.float32], ids=["narrow", "float32"])
def test_alpha_beta_and_any_layout_of_out(engine, a, b, sums):
    call = matmul(engine, 75, 264, 139, a, b, dtype=torch.float16, sums=sums, alpha=-0.3, beta=2)
    expected = call.check()
    for layout in ({"pad": 64}, TRANSPOSED, UNALIGNED, STRIDED):
        assert call.laid_out(out=layout).gives(expected), layout


@pairs(*MAIN, "nvfp4*nvfp4")
def test_a_bias_is_not_scaled(engine, a, b):
    k = k_for(b, 136)
    ScaledCall(engine, "grouped_matmul", [70, 0, 9], k, 139, rest=5, a=a, w=b, alpha=2).check()


@pytest.mark.parametrize("b", GGUF)
def test_padded_rows_against_gguf_into_float32_with_beta(engine, b):
    call = matmul(engine, 151, 1536, 200, None, b, dtype=torch.float16, sums=torch.float32, beta=1)
    assert call.laid_out(a={"pad": 64}, out={"pad": 64}).gives(call.check())


@pytest.mark.parametrize("w", ["mxfp8", "nvfp4", "fp8_block-squares", "q4_0"])
def test_one_weight_broadcast_to_every_group(engine, w):
    call = ScaledCall(engine, "grouped_matmul", [70, 9, 30], 160, 136, w=w, without="all")
    q = call.arguments["w"]
    for name, x in call.buffers().items():
        if name in ("w.data", "w.scales"):
            x[1:] = x[0]
    expected = call.run()
    q.data = q.data[:1].expand_as(q.data)
    q.scales = None if q.scales is None else q.scales[:1].expand_as(q.scales)
    assert expected.out.isfinite().all() and call.gives(expected)


@pytest.mark.usefixtures("gives_memory_back")
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "fp8_block"])
def test_offsets_past_2_to_the_32_bytes(engine, format):
    """Each buffer in turn has its last line, or group, that far from its first."""
    memory = engine.huge_buffer()
    call = ScaledCall(engine, "grouped_matmul", [20, 3, 17], 256, 24, a=format, w=format)
    expected = call.check()
    for q in (call.arguments["a"], call.arguments["w"]):
        for part in ("data", "scales"):
            x = getattr(q, part)
            for axis in (axis for axis in range(x.dim()) if x.stride(axis) != 1):
                strides = list(x.stride())
                strides[axis] = 2**32 // x.element_size() // (x.shape[axis] - 1) // 16 * 16 + 16
                setattr(q, part, memory.view(x.dtype).as_strided(x.shape, strides).copy_(x))
                assert call.gives(expected), (q.shape, part, axis)
            setattr(q, part, x)


@pairs("mxfp8", "q4_k", "nvfp4*fp8_block")
def test_float32_on_the_cpu(cpu, a, b):
    matmul(cpu, 70, 300, 139, a, b, dtype=torch.float32).check()
