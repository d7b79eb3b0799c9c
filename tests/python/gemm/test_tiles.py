"""Sizes at the edges of the engines' tiles.

sm90 has tiles of 128 columns, taken by clusters of two, by 8 to 256 rows. It stages them in
subtiles of 128 rows, or 64 in float32, and uses split-K for a dense GEMM with few tiles. sm80 has
tiles of 128 by 128. Both take 64 of K at a step. Matmuls here are of whole numbers, so that one
missing term shows. Small dense GEMMs with 16-bit results have a kernel of their own on sm90, which
test_paths.py covers.
"""

import pytest
import torch

from support.gemm import FORMS, GROUPED, MATMULS, TRANSPOSED, Call

HEIGHTS = range(8, 257, 8)
sums = pytest.mark.parametrize("sums", [None, torch.float32], ids=["narrow", "float32"])


def exact_if_possible(form):
    return {"whole": True, "without": "all"} if form in MATMULS else {}


def sized(engine, *, gpu, cpu):
    """Only a GPU needs this much work to be full."""
    return cpu if engine.name == "cpu" else gpu


@pytest.mark.parametrize("form", GROUPED)
@pytest.mark.parametrize("short", [0, 7])
def test_groups_of_every_height(engine, form, short):
    sizes = [height - short for height in [*HEIGHTS, 272, 528]]
    Call(engine, form, sizes, 72, 40, rest=short, **exact_if_possible(form)).check()


@pytest.mark.parametrize("height", HEIGHTS[12:])
@pytest.mark.parametrize("form", ["grouped_matmul", "mlp", "moe", "mlp_backward"])
def test_tall_tiles_of_groups(engine, form, height):
    """Each group is one tile, since they fill a Hopper GPU once and shorter tiles would not."""
    sizes = [height - g % 8 for g in range(sized(engine, gpu=56, cpu=2))]
    adding = {"sums": torch.float32, "beta": height // 16 % 2, "whole": True}
    Call(engine, form, sizes, 72, 72, **adding if form in MATMULS else {}).check()


@pytest.mark.parametrize("height", HEIGHTS)
@pytest.mark.parametrize("form", ["matmul", "weight_gradient"])
def test_results_of_every_height(engine, form, height):
    """They are wide, so that tall tiles are worth taking."""
    m, n = height - height // 8 % 3, sized(engine, gpu=128 * 131 - 8, cpu=40)
    options = {"sums": torch.float32 if height % 48 else None, **exact_if_possible(form)}
    if form == "matmul":
        # Adding to a 16-bit result keeps the GEMM from the small kernel.
        call = Call(engine, form, [m], 72, n, beta=int(height in (48, 96)), **options)
        call.laid_out(a=TRANSPOSED).check()
        call.laid_out(b=TRANSPOSED).check()
    else:
        call = Call(engine, form, [72], m, n, **options)
    call.check()


@pytest.mark.parametrize("form", MATMULS)
@pytest.mark.parametrize("n", [1, 8, 127, 128, 129, 256, 257, 384, 635])
def test_odd_and_even_numbers_of_column_tiles(engine, form, n):
    Call(engine, form, [33, 130], 72, n, **exact_if_possible(form)).check()


@pytest.mark.parametrize("k", [1, 7, 16, 63, 64, 65, 128, 200, 577, 1100])
def test_each_k(engine, k):
    """From part of one step to more steps than a pipeline has stages."""
    options = {"whole": True, "without": "all", "sums": torch.float32}
    dense = Call(engine, "matmul", [37], k, 139, **options)
    dense.check()
    dense.laid_out(a=TRANSPOSED, b=TRANSPOSED).check()
    Call(engine, "grouped_matmul", [37, 3], k, 139, **options).check()
    Call(engine, "weight_gradient", [3, k, k], 37, 139, rest=70, **options).check()


@sums
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 1, 20_000), (1, 640, 4096), (16, 128, 8200), (70, 257, 4033), (300, 136, 3000)],
)
def test_few_tiles_and_a_long_k(engine, sums, m, n, k):
    Call(engine, "matmul", [m], k, n, sums=sums, whole=True).check()
    call = Call(engine, "matmul", [m], k, n, dtype=torch.float16, sums=sums, alpha=0.1, beta=-3)
    call.laid_out(b=TRANSPOSED, out=TRANSPOSED).check()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("h", [40, 520], ids=["one step", "nine steps"])
def test_more_tiles_than_blocks_give_the_same_bits_on_every_run(engine, form, h):
    sizes = [600, 0, 17, 1300, 129, 1] * sized(engine, gpu=3, cpu=1)
    i = sized(engine, gpu=904, cpu=24)
    call = Call(engine, form, sizes, h, i, rest=300, k=4, **exact_if_possible(form))
    expected = call.check()
    assert all(call.gives(expected) for _ in range(3))


@pytest.mark.parametrize("form", GROUPED)
def test_a_few_rows_in_each_group_as_in_decoding(engine, form):
    sizes = [1, 0, 2, 1, 0, 0, 5, 1, 17, 1, 0, 64]
    h, i = sized(engine, gpu=(1032, 264), cpu=(136, 72))
    Call(engine, form, sizes, h, i, k=8, **exact_if_possible(form)).check()
