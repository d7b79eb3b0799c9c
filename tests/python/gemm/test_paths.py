"""Each named GEMM kernel, with each of its tiles and kinds of split-K, reached by forcing it.

The operands are whole numbers, so that one missing term shows. tests/cpp/gemm_kernels_test.cpp
checks which kernel is chosen when none is forced.
"""

import itertools

import pytest
import torch

from support.gemm import STRIDED, TRANSPOSED, UNALIGNED, Call
from support.kernels import running
from support.precision import exact_if_possible, matmul

SMALL, PERSISTENT, SPLIT_K = "gemm_small", "gemm_16bit", "split_k_reduce"
PADDED = {"pad": 64}

# M, N and K, under the tile and the cluster that each is given.
SMALL_SHAPES = {
    "one element": ((1, 1, 1), "64x64", 1),
    "one row": ((1, 640, 4096), "64x64", 8),
    "one column": ((130, 1, 200), "64x64", 1),
    "64x64": ((130, 201, 72), "64x64", 1),
    "64x64 in 4": ((37, 999, 1500), "64x64", 4),
    "64x64 in 8": ((70, 257, 4033), "64x64", 8),
    "64x128": ((60, 12_001, 200), "64x128", 1),
    "64x128 in 2": ((300, 1500, 3001), "64x128", 2),
    "64x192": ((60, 1001, 1500), "64x192", 1),
    "64x256": ((3, 1001, 1500), "64x256", 1),
    "128x64": ((700, 999, 200), "128x64", 1),
    "128x64 in 4": ((70, 999, 1500), "128x64", 4),
    "128x64 in 8": ((70, 520, 3001), "128x64", 8),
    "128x128": ((1000, 1101, 450), "128x128", 1),
    "128x128 in 2": ((130, 3000, 3001), "128x128", 2),
    "128x128 in 4": ((500, 520, 2000), "128x128", 4),
    "128x128 in 8": ((250, 500, 8200), "128x128", 8),
    "several waves": ((2100, 1101, 200), "64x64", 2),
}
small_shapes = pytest.mark.parametrize("name", SMALL_SHAPES)


def dense(engine, m, n, k, *, whole=True, **options):
    return Call(engine, "matmul", [m], k, n, whole=whole, **options)


def small(engine, name, **options):
    """A call, and the names to force."""
    shape, tile, cluster = SMALL_SHAPES[name]
    clusters = [f"split_k_cluster_{cluster}"] if cluster > 1 else []
    return dense(engine, *shape, **options), [SMALL, f"tile_{tile}", *clusters]


def assert_every_order_gives(call, expected):
    """The NaN after each line of an operand reaches past its last step or tile."""
    for a, b, out in itertools.product([{}, TRANSPOSED], repeat=3):
        assert call.laid_out(a=a | PADDED, b=b | PADDED, out=out).gives(expected), (a, b, out)


def test_explain_names_the_kernel_of_each_gemm(engine):
    expected = "gemm_cpu" if engine.name == "cpu" else PERSISTENT
    assert list(Call(engine, "mlp_backward", [9, 5], 64, 64).explain().kernels) == [expected] * 4


def test_explain_says_why_faster_kernels_declined(sm90):
    explanation = matmul(sm90, 800, 256, 64, None, "mxfp4").explain()
    assert explanation.kernels[0] == "gemm_dequant"
    assert "a and b are not both in fp8_block" in str(explanation)


@small_shapes
def test_the_small_kernel_in_every_order(sm90, name):
    call, names = small(sm90, name)
    with running(call, *names):
        assert_every_order_gives(call, call.check())


@small_shapes
def test_the_small_kernel_with_alpha_and_any_out(sm90, name):
    call, names = small(sm90, name, dtype=torch.float16, alpha=-0.25)
    with running(call, *names):
        expected = call.check()
        for layout in (UNALIGNED, STRIDED, UNALIGNED | TRANSPOSED):
            assert call.laid_out(out=layout).gives(expected), layout


@pytest.mark.parametrize("name", ["one row", "64x64 in 4", "64x128 in 2", "128x64", "128x128 in 4"])
def test_the_small_kernel_in_fp8_block(sm90, dtype, name):
    (m, n, k), tile, cluster = SMALL_SHAPES[name]
    kinds = "fp8_block", "fp8_block-squares"
    call = matmul(sm90, m, k, n, *kinds, dtype=dtype, **exact_if_possible(*kinds))
    with running(call, SMALL, f"tile_{tile}", *[f"split_k_cluster_{cluster}"] * (cluster > 1)):
        expected = call.check()
        assert call.with_kinds(a="fp8_block-scales_turned").gives(expected)
    with running(call, SMALL, SPLIT_K):
        call.check()


@pytest.mark.parametrize("name", ["64x64 in 8", "64x128 in 2", "128x64 in 4"])
def test_the_small_kernel_rounds_alike_on_every_run_and_for_any_out(sm90, dtype, name):
    """The tiles and the cluster are the cost model's own."""
    call, _ = small(sm90, name, whole=False, dtype=dtype, alpha=0.3)
    with running(call, SMALL):
        expected = call.check()
        assert all(call.gives(expected) for _ in range(10))
        assert call.laid_out(out=TRANSPOSED).gives(expected)


@pytest.mark.parametrize("kernel", [SMALL, PERSISTENT])
def test_a_gemm_waits_for_the_one_that_makes_its_operand(sm90, kernel):
    """Each starts before the last has ended, and writes what the last but one was reading."""
    call = dense(sm90, 300, 520, 520)
    first, second = call.arguments["a"], torch.zeros_like(call.arguments["a"])
    expected = first.roll(40, 1)
    shift = torch.eye(520, device=sm90.device).roll(1, 1).to(first.dtype)
    with running(call, kernel):
        for _ in range(20):
            call.run(a=first, b=shift, out=second)
            call.run(a=second, b=shift, out=first)
    assert torch.equal(first, expected)


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (130, 201, 72), (1500, 1701, 7), (1601, 1500, 577), (17_001, 1, 72),
     (17_001, 129, 200), (1, 17_001, 200), (48, 17_001, 1100), (96, 17_001, 64)],
    ids=str,
)  # fmt: skip
def test_the_persistent_kernel_in_every_order(sm90, shape):
    call = dense(sm90, *shape, dtype=torch.float16 if shape[2] == 200 else torch.bfloat16, alpha=2)
    with running(call, PERSISTENT):
        expected = call.check()
        assert_every_order_gives(call, expected)
        assert call.laid_out(out=UNALIGNED).gives(expected)


@pytest.mark.parametrize("kernel", [SMALL, PERSISTENT])
@pytest.mark.parametrize(
    "shape", [(1, 1, 70_000), (17, 15, 130), (20, 130, 120_001), (600, 530, 8001)], ids=str
)
def test_split_k_through_the_workspace(sm90, kernel, shape):
    call = dense(sm90, *shape, alpha=0.5)
    with running(call, kernel, SPLIT_K):
        expected = call.check()
        assert_every_order_gives(call, expected)
        assert call.laid_out(out=UNALIGNED).gives(expected)


@pytest.mark.parametrize("shape", [(17, 15, 200_001), (250, 199, 50_000), (600, 530, 80_001)])
def test_a_very_long_k_with_the_splits_of_the_cost_model(sm90, shape):
    call = dense(sm90, *shape)
    assert call.laid_out(out=TRANSPOSED).gives(call.check())


@pytest.mark.parametrize("splits", [2, 5, 9, 17, 33, 64])
@pytest.mark.parametrize("sums", [None, torch.float32], ids=["narrow", "float32"])
def test_1_to_32_lanes_share_the_sum_of_the_splits(gpu_engine, sums, splits):
    """Forced, split-K has a split for each 64 of K. The result's chunks end inside a warp."""
    call = dense(gpu_engine, 33, 131, 64 * splits - 5, sums=sums, alpha=0.5, beta=-2)
    with running(call, PERSISTENT, SPLIT_K):
        expected = call.check()
        for layout in (STRIDED, TRANSPOSED):
            assert call.laid_out(out=layout).gives(expected), layout


@pytest.mark.parametrize("split_k", [[], [SPLIT_K]], ids=["chosen", "split"])
@pytest.mark.parametrize(
    ("kernel", "a", "b"),
    [("gemm_fp8", "fp8_block", "fp8_block-squares"), ("gemm_fp8", "fp8_block", "fp8_block"),
     ("gemm_dequant", "fp8_block", "fp8_block-squares"), ("gemm_dequant", None, "nvfp4"),
     ("gemm_dequant", "mxfp8", "mxfp8"), ("gemm_dequant_gguf", None, "q4_k")],
)  # fmt: skip
def test_each_kernel_for_quantised_operands(sm90, kernel, a, b, split_k):
    call = matmul(sm90, 300, 640, 264, a, b, **exact_if_possible(a, b))
    with running(call, kernel, *split_k):
        call.check()
