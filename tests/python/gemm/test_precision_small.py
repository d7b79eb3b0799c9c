"""A short tour of the paths that quantised operands take, for running under compute-sanitizer.

With PYTORCH_NO_CUDA_MEMORY_CACHING=1 each tensor is an allocation of its own. These have no guard
bands, so the sanitizer sees their ends.
"""

import pytest
import torch

from gemm.test_precision_copies import check_copies
from support.gemm import TRANSPOSED
from support.precision import SAME, WEIGHTS, ScaledCall, k_for, matmul, pairs

pytestmark = [pytest.mark.small, pytest.mark.usefixtures("both_weight_only_kernels")]
SIZES = [150, 0, 17, 1]
FP8 = "fp8_block*fp8_block-squares"
trained = pytest.mark.parametrize("precision", ["mxfp8", "fp8_block"])


def tight(*arguments, **options):
    return ScaledCall(*arguments, guard=0, **options)


@pairs(
    *WEIGHTS,
    *SAME,
    "mxfp4-stored_across",
    "nvfp4-packed-stored_across",
    "mxfp8-packed-stored_across*mxfp8_e5m2-packed-stored_across",
    "fp8_block-stored_across*fp8_block-scales_strided",
)
def test_each_kind_of_operand(engine, a, b):
    dtype = torch.float16 if len(b) % 2 else torch.bfloat16
    matmul(engine, 67, 330, 131, a, b, dtype=dtype, guard=0).check()


@pairs("mxfp8-compact*nvfp4-compact", "q6_k-compact", "mxfp4-blocks_across-compact", "q4_0-strided")
def test_compact_rows_of_odd_length(any_layout_engine, a, b):
    matmul(any_layout_engine, 19, 67, 35, a, b, guard=0).check()


@pairs("q4_k", "nvfp4", FP8)
def test_split_k_and_no_k(engine, a, b):
    call = matmul(engine, 9, 2050, 40, a, b, sums=torch.float32, beta=1, guard=0)
    (call if a else call.laid_out(a=TRANSPOSED)).check()
    matmul(engine, 9, 0, 40, a, b, guard=0).check()


@pytest.mark.parametrize("kind", ["mxfp8", "mxfp8-flat", "fp8_block"])
def test_groups_along_k(engine, kind):
    tight(engine, "weight_gradient", SIZES, 67, 131, rest=5, a=kind, w=kind, without="all").check()


@pytest.mark.parametrize(
    ("form", "kind", "interleave"),
    [("moe", "mxfp4", 1), ("mlp", "q8_0", None), ("moe_backward", "mxfp8-stored_across", 8)],
)
def test_weights_alone(engine, form, kind, interleave):
    h, i = k_for(kind, 72), k_for(kind, 40)
    tight(engine, form, SIZES, h, i, rest=5, w1=kind, w2=kind, interleave=interleave).check()


@trained
@pytest.mark.parametrize("form", ["mlp", "mlp_backward", "moe", "moe_backward"])
def test_a_layer_in_each_precision(engine, form, precision):
    tight(
        engine, form, SIZES, 136, 128 if "mlp" in form else 35, rest=5, precision=precision
    ).check()


def test_a_tensors_scale(engine):
    tight(engine, "moe", SIZES, 72, 40, rest=5, precision="nvfp4").check()


@trained
@pytest.mark.parametrize("form", ["glu", "glu_backward"])
@pytest.mark.parametrize("interleave", [None, 1])
def test_copies(engine, form, precision, interleave):
    call = tight(engine, form, SIZES, 40, 128, rest=5, interleave=interleave, precision=precision)
    check_copies(call, precision, scale_layout="packed" if precision == "mxfp8" else "plain")


@trained
def test_offsets_out_of_range(engine, precision):
    call = tight(engine, "mlp_backward", [30] * 4, 40, 24, poison=None, precision=precision)
    call.give("offsets", engine.ints([-9, 50, 20, 2**31 - 1]))
    call.check()


@pairs("mxfp4", "mxfp8*mxfp8", FP8)
@pytest.mark.parametrize("sizes", [[250] * 56, [1, 0, 20, 3] * 60], ids=["tall", "many"])
def test_the_tallest_tiles_and_several_for_each_block(engine, a, b, sizes):
    tight(engine, "grouped_matmul", sizes, 16, 8, a=a, w=b).check()
