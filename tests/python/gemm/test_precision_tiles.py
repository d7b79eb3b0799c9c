"""Sizes at the edges of the blocks and of the engines' tiles, with quantised operands."""

import pytest
import torch

from support.gemm import TRANSPOSED
from support.precision import (
    EIGHT_BIT,
    MAIN,
    SAME,
    WEIGHTS,
    ScaledCall,
    exact_if_possible,
    k_for,
    matmul,
    pairs,
    shapes,
)

pytestmark = pytest.mark.usefixtures("both_weight_only_kernels")
HEIGHTS = range(8, 257, 8)
FP8 = "fp8_block*fp8_block-squares"
ACROSS = "mxfp8-stored_across*mxfp8-stored_across"


def sized(engine, *, gpu, cpu):
    """Only a GPU needs this much work to be full."""
    return cpu if engine.name == "cpu" else gpu


@pairs(*WEIGHTS[:5], *SAME, ACROSS)
@pytest.mark.parametrize("k", [0, 2, 30, 34, 66, 130, 200, 1100], ids="k{}".format)
def test_partial_blocks_and_steps(engine, a, b, k):
    matmul(engine, 37, k, 139, a, b, sums=torch.float32, **exact_if_possible()).check()


@pairs("mxfp8", "mxfp8*mxfp8_e5m2", FP8, "mxfp4", "nvfp4*nvfp4")
@pytest.mark.parametrize("k", [1, 129], ids="k{}".format)
def test_odd_k(engine, a, b, k):
    """The spare half byte of a 4-bit line holds 0xF. sm90 leaves such lines to sm80."""
    call = matmul(engine, 37, k, 139, a, b, sums=torch.float32, **exact_if_possible())
    if engine.name == "sm90" and "fp4" in b:
        assert call.explain(engine=None).engine == "sm80"
    else:
        call.check()


@pairs(*WEIGHTS[5:])
@pytest.mark.parametrize("blocks", [0, 1, 3, 9], ids="blocks{}".format)
def test_any_number_of_gguf_blocks(engine, a, b, blocks):
    matmul(engine, 37, blocks * k_for(b, 1), 139, a, b).check()


@pairs(*MAIN, ACROSS)
@pytest.mark.parametrize("n", [1, 129, 635], ids="n{}".format)
def test_odd_and_even_numbers_of_column_tiles(engine, a, b, n):
    matmul(engine, 163, 136, n, a, b, **exact_if_possible(b)).check()


@pairs(*MAIN, "nvfp4*nvfp4")
@pytest.mark.parametrize("short", [0, 7], ids="short{}".format)
def test_groups_of_every_height(engine, a, b, short):
    sizes = [height - short for height in [*HEIGHTS, 272, 300]]
    options = {"rest": short, "a": a, "w": b, **exact_if_possible(b)}
    ScaledCall(engine, "grouped_matmul", sizes, k_for(b, 136), 40, **options).check()


@pairs("mxfp4", "mxfp8*mxfp8", FP8)
@pytest.mark.parametrize("height", HEIGHTS[1::2], ids="rows{}".format)
def test_tiles_of_every_height(engine, a, b, height):
    """Each group is one tile, since they fill a Hopper GPU once and shorter tiles would not."""
    height -= 8 * (a is None and height % 32 == 0 and height < 256)
    sizes = [height - g % 8 for g in range(sized(engine, gpu=56, cpu=2))]
    options = {"sums": torch.float32 if height % 48 else None, **exact_if_possible()}
    ScaledCall(engine, "grouped_matmul", sizes, 136, 24, a=a, w=b, **options).check()


@pytest.mark.parametrize("m", [1, 63, 127, 190, 256, 300], ids="m{}".format)
@pytest.mark.parametrize("format", ["mxfp8", "fp8_block"])
def test_wide_results_of_operands_stored_across_k(engine, format, m):
    """They are wide, so that tall tiles are worth taking."""
    n, options = sized(engine, gpu=128 * 131 - 8, cpu=40), exact_if_possible()
    ScaledCall(engine, "weight_gradient", [40], m, n, a=format, w=format, **options).check()
    matmul(engine, m, 40, n, None, format, **options).laid_out(a=TRANSPOSED).check()


@pairs(*MAIN, "nvfp4*nvfp4", "q8_0", "mxfp4-packed-stored_across")
@shapes((1, 8200, 130), (16, 4096, 264), (70, 3010, 40))
def test_few_rows_and_a_long_k(engine, a, b, m, k, n):
    """A GPU splits K."""
    options = {"sums": torch.float32, "alpha": 0.5, "beta": -2} if m == 16 else {}
    matmul(engine, m, k, n, a, b, **options, **exact_if_possible(b)).check()


@pairs(*MAIN)
@pytest.mark.parametrize("k", [64, 768], ids="k{}".format)
def test_more_tiles_than_blocks_give_the_same_bits_on_every_run(engine, a, b, k):
    m, n = sized(engine, gpu=(4100, 1160), cpu=(300, 40))
    call = matmul(engine, m, k, n, a, b, **exact_if_possible(b))
    expected = call.check()
    assert all(call.gives(expected) for _ in range(3))


@pytest.mark.parametrize("precision", EIGHT_BIT[::2])
@pytest.mark.parametrize("form", ["mlp", "mlp_backward", "moe", "moe_backward"])
def test_a_layer_with_many_tiles_gives_the_same_bits_on_every_run(engine, form, precision):
    sizes = [600, 0, 17, 1300, 129, 1] * sized(engine, gpu=2, cpu=1)
    h, i = sized(engine, gpu=(520, 648), cpu=(24, 16))
    call = ScaledCall(engine, form, sizes, h, i, rest=300, k=4, precision=precision)
    expected = call.check()
    assert all(call.gives(expected) for _ in range(3))
