"""GEMMs of quantised operands, one feature at a time. Run these first after a change."""

import pytest
import torch

from support.precision import (
    EIGHT_BIT,
    MADE,
    SAME,
    WEIGHTS,
    ScaledCall,
    exact_if_possible,
    matmul,
    pairs,
    shapes,
)

MIXED = ["mxfp8_e5m2*mxfp8", "mxfp8*mxfp4", "nvfp4*mxfp8_e5m2", "fp8_block*nvfp4", "mxfp8*q6_k"]


@pairs(*WEIGHTS, "fp8_block", *SAME, "fp8_block*fp8_block")
@shapes((16, 128, 128), (200, 768, 384))
def test_exact_sums(engine, a, b, m, k, n):
    matmul(engine, m, k, n, a, b, sums=torch.float32, **exact_if_possible(a, b)).check()


@pairs(*WEIGHTS, *SAME, *MIXED)
def test_each_format_in_each_type(engine, dtype, a, b):
    matmul(engine, 72, 512, 264, a, b, dtype=dtype).check()


@pairs(
    *(f"{kind}-stored_across" for kind in WEIGHTS[:5]),
    "mxfp8-stored_across*mxfp8",
    "mxfp8-stored_across*mxfp8-stored_across",
    "fp8_block*fp8_block-squares-stored_across",
    "fp8_block-stored_across*fp8_block-squares",
)
def test_data_stored_across_k(engine, a, b):
    matmul(engine, 72, 256, 256, a, b, **exact_if_possible(a, b)).check()


@pairs("mxfp8-packed", "mxfp4-packed", "nvfp4-packed", "mxfp8-packed*mxfp8", "nvfp4-packed*nvfp4")
def test_packed_scales(engine, a, b):
    matmul(engine, 136, 384, 256, a, b, **exact_if_possible(a, b)).check()


@pairs("mxfp8", "mxfp4", "q8_0", *SAME)
def test_groups_of_rows(engine, a, b):
    options = exact_if_possible(a, b)
    ScaledCall(engine, "grouped_matmul", [70, 130], 256, 256, a=a, w=b, **options).check()


@pytest.mark.parametrize("format", EIGHT_BIT)
@pytest.mark.parametrize("sizes", [[256], [128, 384], [70, 201]], ids=str)
def test_groups_along_k(engine, format, sizes):
    options = {"a": format, "w": format, **exact_if_possible()}
    ScaledCall(engine, "weight_gradient", sizes, 128, 256, **options).check()


@pytest.mark.parametrize("form", ["glu", "glu_backward"])
@pairs("mxfp8", "mxfp4", "mxfp8*mxfp8", "fp8_block*fp8_block-squares")
def test_an_activation(engine, form, a, b):
    kinds = {"x": a, "w1": b} if form == "glu" else {"dout": a, "w2": b}
    ScaledCall(engine, form, [70, 130], 256, 128, without="all", **kinds).check()


@pytest.mark.parametrize("precision", MADE)
@pytest.mark.parametrize("form", ["matmul", "mlp"])
def test_precision_forward(engine, form, precision):
    ScaledCall(engine, form, [128, 128], 256, 128, without="all", precision=precision).check()


@pytest.mark.parametrize("precision", EIGHT_BIT)
@pytest.mark.parametrize("form", ["weight_gradient", "mlp_backward"])
def test_precision_backward(engine, form, precision):
    ScaledCall(engine, form, [128, 128], 256, 128, without="all", precision=precision).check()
