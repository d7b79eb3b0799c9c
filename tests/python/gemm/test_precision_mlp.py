"""The MLP with operands that are already quantised, and no `precision`."""

import pytest
import torch

from support.gemm import ACTIVATIONS
from support.precision import SAME, WEIGHTS, ScaledCall, k_for, pairs

pytestmark = pytest.mark.usefixtures("both_weight_only_kernels")
SIZES = [70, 0, 133, 1]
FP8 = "fp8_block*fp8_block-squares"


def first_gemm(engine, form, a, b, i, **options):
    kinds = {"x": a, "w1": b} if form == "glu" else {"dout": a, "w2": b}
    return ScaledCall(engine, form, SIZES, k_for(b, 136), i, rest=9, **kinds, **options)


@pytest.mark.parametrize("form", ["mlp", "moe"])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_weights_alone_in_each_format(engine, form, kind):
    dtype = torch.float16 if WEIGHTS.index(kind) % 2 == (form == "moe") else torch.bfloat16
    h, i = k_for(kind, 136), k_for(kind, 72)
    ScaledCall(engine, form, SIZES, h, i, rest=9, dtype=dtype, w1=kind, w2=kind).check()


@pytest.mark.parametrize("form", ["mlp_backward", "moe_backward"])
@pytest.mark.parametrize("kind", ["mxfp8-packed-stored_across", "nvfp4", "fp8_block-squares"])
def test_weights_alone_backward(engine, form, kind):
    ScaledCall(engine, form, SIZES, 136, 72, rest=9, w1=kind, w2=kind).check()


@pytest.mark.parametrize("form", ["mlp_backward", "moe_backward"])
@pytest.mark.parametrize("kind", ["mxfp4-blocks_across", "q8_0-blocks_across-stored_across"])
def test_backward_reads_the_weights_that_forward_did(any_layout_engine, form, kind):
    ScaledCall(any_layout_engine, form, SIZES, 160, 96, rest=9, w1=kind, w2=kind).check()


@pytest.mark.parametrize("form", ["glu", "glu_backward"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pairs("mxfp4", "nvfp4*nvfp4", FP8)
def test_each_activation(engine, form, activation, a, b):
    without = ["b2"] if a else []
    first_gemm(engine, form, a, b, 139, activation=activation, without=without).check()


@pairs("mxfp4", "q4_k", "mxfp8-packed", "mxfp8*mxfp8-stored_across", FP8)
@pytest.mark.parametrize(
    ("interleave", "i"), [(None, 7), (None, 192), (None, 200), (1, 139), (3, 141), (32, 160)]
)
def test_each_arrangement_of_gate_and_up(engine, a, b, interleave, i):
    """The up half of a tile starts inside a square, or a packed tile of scales."""
    first_gemm(engine, "glu", a, b, i, interleave=interleave).check()


@pairs("mxfp4", FP8)
@pytest.mark.parametrize(("interleave", "i"), [(1, 139), (3, 141), (32, 160)])
def test_each_arrangement_backward(engine, a, b, interleave, i):
    first_gemm(engine, "glu_backward", a, b, i, interleave=interleave, without=["b2"]).check()


@pairs(*SAME)
def test_tokens_that_are_already_quantised(engine, a, b):
    ScaledCall(engine, "mlp", SIZES, 136, 72, rest=9, x=a, w1=b, w2=b).check()


@pytest.mark.parametrize("form", ["moe", "mlp_backward", "moe_backward"])
@pytest.mark.parametrize("x", ["mxfp8-packed", "nvfp4", "fp8_block-blocks_across"])
def test_quantised_tokens_that_are_gathered_or_summed_over(any_layout_engine, form, x):
    ScaledCall(any_layout_engine, form, SIZES, 136, 72, rest=9, x=x, w1="mxfp8").check()


def test_an_expert_layer_as_gpt_oss_stores_it(engine):
    options = {"activation": "swiglu_oai", "interleave": 1, "side": torch.bfloat16}
    ScaledCall(engine, "moe", [9, 0, 30], 2880, 96, k=4, w1="mxfp4", w2="mxfp4", **options).check()
