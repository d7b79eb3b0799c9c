"""GEMMs by weights in int4, int8, FP8 and NVFP4, as checkpoints store them."""

import pytest
import torch

import instride
from support.checkpoints import STORED
from support.precision import ScaledCall, matmul

pytestmark = pytest.mark.usefixtures("both_weight_only_kernels")
stored = pytest.mark.parametrize("kind", STORED)


@stored
@pytest.mark.parametrize(("m", "k", "n"), [(3, 64, 32), (45, 1346, 160), (300, 2080, 352)], ids=str)
def test_a_dense_gemm(engine, dtype, kind, m, k, n):
    matmul(engine, m, k, n, None, kind, dtype=dtype, alpha=0.7).check()


@pytest.mark.parametrize("format", ["int4", "int4-stored_across", "int4_gptq", "int4_awq"])
@pytest.mark.parametrize("group", ["g32", "g64-float16", "g96-bfloat16", "line"])
def test_groups_of_each_size_with_a_short_last_one(engine, format, group):
    matmul(engine, 21, 3 * 384 + 40, 136, None, f"{format}-{group}").check()


@pytest.mark.parametrize(
    "kind", ["int4-g64", "int4_gptq-float16", "int4_awq-bfloat16", "int8-line", "fp8-squares-e8m0"]
)
def test_every_layout_gives_the_same_bits(engine, kind):
    call = matmul(engine, 41, 840, 200, None, kind)
    expected = call.check()
    layouts = ["scales_turned", "scales_strided"]
    if engine.name != "sm90":
        layouts += ["compact", "unaligned", "strided"]
    if engine.name != "sm90" or "awq" not in kind:
        layouts += ["stored_across"]
    for layout in layouts:
        assert call.with_kinds(b=f"{kind}-{layout}").gives(expected), layout


@stored
@pytest.mark.parametrize("i", [96, 128, 144])
def test_moe_with_biases_and_skipped_choices(engine, kind, i):
    kind = kind.replace("halves", "per_matrix") if i == 144 else kind
    ScaledCall(engine, "moe", [1, 0, 70, 8, 33], 160, i, rest=6, w1=kind, w2=kind).check()


@pytest.mark.parametrize("kind", ["int4-symmetric", "int4_gptq-stored_across", "int4_awq"])
@pytest.mark.parametrize("interleave", [1, 8, 32, 64])
def test_interleaved_gate_and_up(engine, kind, interleave):
    ScaledCall(engine, "glu", [9, 40], 256, 128, w1=kind, interleave=interleave).check()


@pytest.mark.parametrize("kind", STORED)
def test_as_the_first_operand_and_with_blocks_across_k(any_layout_engine, kind):
    matmul(any_layout_engine, 72, 200, 24, kind, None).check()
    matmul(any_layout_engine, 24, 72, 200, None, f"{kind}-blocks_across").check()


@pytest.mark.parametrize("b", ["fp8-line", "fp8-tensor", "fp8_block-squares-e8m0"])
def test_against_a_quantised_a(engine, b):
    matmul(engine, 70, 384, 160, "fp8_block", b).check()


def test_a_quantised_a_against_integers_is_left_to_sm80(sm90):
    call = matmul(sm90, 70, 384, 160, "fp8_block", "int4_awq")
    assert "against int4_awq the engine needs a plain tensor" in str(call.explain(engine=None))
    assert call.explain(engine=None).engine == "sm80"


def test_a_tensor_scale_for_each_half_refuses_an_interleaved_weight(cpu):
    call = ScaledCall(cpu, "glu", [3, 4], 64, 32, w1="nvfp4-halves", interleave=16)
    with pytest.raises(ValueError, match=r"^w1.tensor_scale has one for each half.*interleave"):
        call.run()
    ScaledCall(cpu, "glu", [3, 4], 64, 32, w1="nvfp4-halves", interleave=32).check()


@pytest.mark.filterwarnings("ignore::instride.LayoutWarning")
def test_the_gradient_of_x_through_a_frozen_weight(engine):
    call = matmul(engine, 5, 256, 64, None, "int4_awq-float16", without="all")
    x, w = call.arguments["a"].clone().requires_grad_(), call.arguments["b"]
    out = instride.matmul(x, w)
    dout = engine.randn(5, 64)
    out.backward(dout)
    expected = dout.double() @ w.dequantize().double().T
    torch.testing.assert_close(x.grad.double(), expected, rtol=2**-7, atol=2**-7 * expected.std())
