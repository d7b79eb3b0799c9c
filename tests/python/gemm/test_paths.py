"""The three ways of a dense product on sm90: the small kernel, the persistent one, and the latter
in parts. The factors are whole numbers, so that one missing term shows.

The shapes are for 132 multiprocessors. On such a card a test also fails if its path is not taken.
"""

import itertools
from types import SimpleNamespace

import pytest
import torch

from support.gemm import STRIDED, TRANSPOSED, UNALIGNED, Call
from support.observers import assert_path

SMALL, PARTS = "5small", "add_parts_kernel"  # As they appear in a mangled name.
PADDED = {"pad": 64}

# M, N and K, under the tile and the parts that each was chosen for.
SMALL_SHAPES = {
    "one element": (1, 1, 1),
    "one row": (1, 640, 4096),
    "one column": (130, 1, 200),
    "64x64": (130, 201, 72),
    "64x64 in 4": (37, 999, 1500),
    "64x64 in 8": (70, 257, 4033),
    "64x128": (60, 12_001, 200),
    "64x128 in 2": (300, 1500, 3001),
    "128x64": (700, 999, 200),
    "128x64 in 4": (70, 999, 1500),
    "128x64 in 8": (70, 520, 3001),
    "128x128": (1000, 1101, 450),
    "128x128 in 2": (130, 3000, 3001),
    "128x128 in 4": (500, 520, 2000),
    "128x128 in 8": (250, 500, 8200),
}
small_shapes = pytest.mark.parametrize("shape", SMALL_SHAPES.values(), ids=SMALL_SHAPES)


def dense(engine, m, n, k, **options):
    return Call(engine, "matmul", [m], k, n, whole=True, **options)


def assert_every_order_gives(call, expected):
    """The NaN after each line of a factor reaches past its last step or tile."""
    for a, b, out in itertools.product([{}, TRANSPOSED], repeat=3):
        assert call.laid_out(a=a | PADDED, b=b | PADDED, out=out).gives(expected), (a, b, out)


@small_shapes
def test_the_small_kernel_in_every_order(sm90, shape):
    call = dense(sm90, *shape)
    assert_every_order_gives(call, call.check())
    assert_path(call, runs=[SMALL])


@small_shapes
def test_the_small_kernel_with_alpha_and_any_out(sm90, shape):
    call = dense(sm90, *shape, dtype=torch.float16, alpha=-0.25)
    expected = call.check()
    for layout in (UNALIGNED, STRIDED, UNALIGNED | TRANSPOSED):
        assert call.laid_out(out=layout).gives(expected), layout


@pytest.mark.parametrize("name", ["64x64 in 8", "64x128 in 2", "128x64 in 4"])
def test_the_small_kernel_rounds_alike_on_every_run_and_for_any_out(sm90, dtype, name):
    m, n, k = SMALL_SHAPES[name]
    call = Call(sm90, "matmul", [m], k, n, dtype=dtype, alpha=0.3)
    expected = call.check()
    assert all(call.gives(expected) for _ in range(10))
    assert call.laid_out(out=TRANSPOSED).gives(expected)


def test_a_small_product_waits_for_the_one_that_makes_its_factor(sm90):
    """Each starts before the last has ended, and writes what the last but one was reading."""
    call = dense(sm90, 300, 520, 520)
    first, second = call.arguments["a"], torch.zeros_like(call.arguments["a"])
    expected = first.roll(40, 1)
    shift = torch.eye(520, device=sm90.device).roll(1, 1).to(first.dtype)
    for _ in range(20):
        call.run(a=first, b=shift, out=second)
        call.run(a=second, b=shift, out=first)
    assert torch.equal(first, expected)


@pytest.mark.parametrize(
    "shape",
    [(1500, 1701, 7), (1601, 1500, 577), (17_001, 1, 72), (17_001, 129, 200), (1, 17_001, 200),
     (48, 17_001, 1100), (96, 17_001, 64)],
    ids=str,
)  # fmt: skip
def test_more_tiles_than_multiprocessors_take_the_persistent_kernel(sm90, shape):
    call = dense(sm90, *shape, dtype=torch.float16 if shape[2] == 200 else torch.bfloat16, alpha=2)
    expected = call.check()
    assert_every_order_gives(call, expected)
    assert call.laid_out(out=UNALIGNED).gives(expected)
    assert_path(call, skips=[SMALL])


@pytest.mark.parametrize(
    "shape", [(1, 1, 70_000), (17, 15, 200_001), (20, 130, 120_001), (250, 199, 50_000)], ids=str
)
def test_more_parts_than_a_cluster_holds_go_through_the_workspace(sm90, shape):
    call = dense(sm90, *shape, alpha=0.5)
    expected = call.check()
    assert_every_order_gives(call, expected)
    assert call.laid_out(out=UNALIGNED).gives(expected)
    assert_path(call, runs=[SMALL, PARTS])


def test_a_very_long_depth_under_many_tiles_takes_the_persistent_kernel_in_parts(sm90):
    call = dense(sm90, 600, 530, 80_001)
    assert call.laid_out(out=TRANSPOSED).gives(call.check())
    assert_path(call, runs=[PARTS], skips=[SMALL])


@pytest.mark.parametrize("k", [1100, 2100, 3000, 4100, 8200])
@pytest.mark.parametrize("sums", [None, torch.float32], ids=["narrow", "float32"])
def test_2_to_8_lanes_share_the_sum_of_the_parts(gpu_engine, sums, k):
    """The chunks of the result end inside a warp."""
    call = dense(gpu_engine, 33, 131, k, sums=sums, alpha=0.5, beta=-2)
    expected = call.check()
    for layout in (STRIDED, TRANSPOSED):
        assert call.laid_out(out=layout).gives(expected), layout
    outputs = call.blank_outputs()
    assert_path(SimpleNamespace(run=lambda: call.run_into(**outputs)), runs=[PARTS])


def test_a_whole_warp_shares_the_sum_of_many_parts(gpu_engine):
    call = dense(gpu_engine, 33, 131, 17_000, sums=torch.float32, alpha=0.5, beta=-2)
    assert call.laid_out(out=TRANSPOSED).gives(call.check())
