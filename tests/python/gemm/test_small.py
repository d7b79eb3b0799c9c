"""A short tour of the GEMM kernels' paths, for running under compute-sanitizer.

With PYTORCH_NO_CUDA_MEMORY_CACHING=1 each tensor is an allocation of its own. These have no guard
bands, so the sanitizer sees their ends. They are small enough to be judged on the CPU.
"""

import pytest
import torch

from support.gemm import FORMS, GROUPED, STRIDED, TRANSPOSED, Call
from support.kernels import running

pytestmark = pytest.mark.small
forms = pytest.mark.parametrize("form", FORMS)
SIZES = [270, 0, 17, 1]


def tight(*arguments, **options):
    return Call(*arguments, guard=0, **options)


@forms
def test_each_form(engine, dtype, form):
    tight(engine, form, SIZES, 136, 72, rest=5, dtype=dtype).check()


@forms
def test_odd_sizes_transposed_weights_and_strided_outputs(engine, form):
    call = tight(engine, form, SIZES, 67, 131, sums=torch.float32)
    turned = [name for name in call.operands if form == "matmul" or "g" in call.axes[name]]
    others = [name for name in call.tensor_names() if name not in call.operands]
    call.laid_out(**dict.fromkeys(turned, TRANSPOSED), **dict.fromkeys(others, STRIDED)).check()


@forms
def test_compact_rows_of_odd_length(any_layout_engine, form):
    call = tight(any_layout_engine, form, [70, 3], 67, 35)
    call.laid_out(**{name: {"align": 1} for name in call.tensor_names()}).check()


@pytest.mark.parametrize("form", ["glu", "glu_backward"])
@pytest.mark.parametrize(
    "options",
    [{"interleave": 1}, {"interleave": 3}, {"interleave": 32}, {"activation": "srelu"}],
    ids=str,
)
def test_each_arrangement_of_c(engine, form, options):
    tight(engine, form, [70, 3], 40, 96, rest=5, **options).check()
    tight(engine, form, [70, 3], 40, 96, without="all", **options).check()


@pytest.mark.parametrize("sums", [None, torch.float32], ids=["narrow", "float32"])
def test_adding_to_outputs(engine, sums):
    tight(engine, "matmul", [20], 4100, 136, sums=sums, beta=1).check()
    tight(engine, "grouped_matmul", SIZES, 40, 136, rest=5, sums=sums, beta=1).check()
    tight(engine, "mlp_backward", SIZES, 136, 40, sums=sums, accumulate=True).check()


@pytest.mark.parametrize(
    "names",
    ["gemm_small tile_64x64 split_k_cluster_4", "gemm_small tile_128x64 split_k_cluster_8",
     "gemm_small tile_64x128", "gemm_small tile_128x128", "gemm_small split_k_reduce",
     "gemm_16bit", "gemm_16bit split_k_reduce"],
)  # fmt: skip
def test_each_kernel_of_a_dense_gemm(sm90, names):
    call = tight(sm90, "matmul", [133], 577, 139)
    with running(call, *names.split()):
        call.check()
        call.laid_out(a=TRANSPOSED, b=TRANSPOSED, out=TRANSPOSED).check()


@pytest.mark.parametrize(("m", "n", "k"), [(37, 139, 577), (70, 67, 2100), (3, 17_001, 72)])
def test_dense_gemms_in_both_orders(engine, m, n, k):
    call = tight(engine, "matmul", [m], k, n)
    call.check()
    call.laid_out(a=TRANSPOSED, b=TRANSPOSED, out=TRANSPOSED).check()


@pytest.mark.parametrize("form", GROUPED)
def test_offsets_and_ids_out_of_range(engine, form):
    call = tight(engine, form, [30] * 4, 40, 24, poison=None)
    if call.routed:
        call.give("expert_ids", (call.arguments["expert_ids"] - 1) * 3)
    else:
        call.give("offsets", engine.ints([-9, 50, 20, 2**31 - 1]))
    call.check()


@pytest.mark.parametrize("form", ["moe", "moe_backward"])
def test_several_tiles_for_each_block(engine, form):
    tight(engine, form, [1, 0, 20, 3] * 100, 16, 8, rest=50, k=4).check()


def test_the_tallest_tiles(engine):
    tight(engine, "mlp_backward", [250] * 56, 8, 8).check()
    tight(engine, "moe", [250] * 56, 8, 8).check()


@pytest.mark.parametrize("form", ["grouped_matmul", "mlp_backward", "moe_backward"])
def test_no_rows_and_no_k(engine, form):
    tight(engine, form, [0, 0], 40, 24).check()
    tight(engine, form, [5, 3], 0, 24).check()
