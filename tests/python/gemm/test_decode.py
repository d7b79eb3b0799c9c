"""`gemm_decode` with each of its tiles forced, on both GPU engines.

The tests of quantised operands reach it too, with the tiles that it chooses.
"""

import itertools

import pytest
import torch

import instride
from support.checkpoints import STORED
from support.gemm import STRIDED, TRANSPOSED, UNALIGNED, Call
from support.kernels import running
from support.precision import GGUF, WEIGHTS, ScaledCall, exact_if_possible, k_for, matmul

DECODE = "gemm_decode"
TILES = list(itertools.product([16, 32, 64], [32, 64, 128]))
tiles = pytest.mark.parametrize("tile", [f"tile_{m}x{n}" for m, n in TILES])


@pytest.mark.parametrize("kind", [*WEIGHTS, *STORED])
@pytest.mark.parametrize(("rows", "columns"), [(16, 64), (16, 128), (64, 64)], ids=str)
def test_each_format_in_whole_and_half_tiles(gpu_engine, dtype, kind, rows, columns):
    """K takes more steps than there are stages, and ends inside a warp's share of one."""
    m, k, n = (
        rows + 3,
        9 * 256 + 34 if columns > 64 else 5 * 1024 + 162,
        160 if kind in STORED else 139,
    )
    options = {} if kind in STORED else exact_if_possible(kind)
    call = matmul(gpu_engine, m, k, n, None, kind, dtype=dtype, **options)
    with running(call, DECODE, f"tile_{rows}x{columns}"):
        call.check()


@pytest.mark.parametrize("kind", [*WEIGHTS, *STORED])
def test_each_format_with_more_tiles_than_sms(gpu_engine, kind):
    """Two blocks then share an SM, with the fewest warps along K."""
    tiles = torch.cuda.get_device_properties().multi_processor_count + 1
    options = {} if kind in STORED else exact_if_possible(kind)
    call = matmul(gpu_engine, 32 * tiles // 2 + 40, 930, 160, None, kind, **options)
    with running(call, DECODE, "tile_32x128"):
        call.check()


@pytest.mark.parametrize("kind", ["iq1_s", "iq2_xxs", "q2_k"])
def test_one_row_where_the_weights_take_less_of_a_stage_than_the_rows(gpu_engine, kind):
    call = matmul(gpu_engine, 1, 512, 256, None, kind)
    with running(call, DECODE, "tile_16x32"):
        call.check()


@tiles
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8", "fp8_block", "q4_k", "q8_0"])
def test_every_layout_gives_the_same_bits(gpu_engine, format, tile):
    call = matmul(gpu_engine, 41, 1346, 203, None, format, without="all")
    layouts = ["stored_across", "scales_turned", "scales_strided"] * (format not in GGUF)
    layouts += ["packed"] * (format not in [*GGUF, "fp8_block"])
    any_layout = gpu_engine.name == "sm80"
    layouts += ["compact", "unaligned", "strided"] * any_layout
    with running(call, DECODE, tile):
        expected = call.check()
        for layout in layouts:
            assert call.with_kinds(b=f"{format}-{layout}").gives(expected), layout
        for layout in [TRANSPOSED, *[UNALIGNED, STRIDED] * any_layout]:
            assert call.laid_out(a=layout, out=layout).gives(expected), layout


@tiles
@pytest.mark.parametrize("form", ["matmul", "grouped_matmul"])
def test_16_bit_weights(gpu_engine, dtype, form, tile):
    sizes, name = ([37], "b") if form == "matmul" else ([3, 0, 37], "w")
    call = Call(gpu_engine, form, sizes, 2210, 139, dtype=dtype, whole=True)
    call = call.laid_out(**{name: TRANSPOSED})
    with running(call, DECODE, tile):
        call.check()


@tiles
@pytest.mark.parametrize("kind", ["nvfp4", "q6_k"])
def test_split_k(gpu_engine, kind, tile):
    options = {"sums": torch.float32, "alpha": 0.5, "beta": -2, **exact_if_possible(kind)}
    call = matmul(gpu_engine, 9, 4200, 70, None, kind, **options)
    with running(call, DECODE, tile, "split_k_reduce"):
        call.check()


@tiles
@pytest.mark.parametrize(
    ("form", "kind", "options"),
    [("moe", "mxfp4", {"activation": "swiglu_oai", "interleave": 1}),
     ("moe", "fp8_block-squares", {"dtype": torch.float16}),
     ("mlp", "mxfp8-stored_across", {"interleave": 32}),
     ("mlp", "q4_0", {"activation": "srelu"})],
)  # fmt: skip
def test_experts_of_any_load_with_biases_and_skipped_choices(gpu_engine, form, kind, options, tile):
    sizes = [1, 0, 70, 8, 0, 17, 33] + [0, 1, 2] * 12
    h, i = k_for(kind, 328), 160
    call = ScaledCall(gpu_engine, form, sizes, h, i, rest=11, w1=kind, w2=kind, **options)
    with running(call, DECODE, tile):
        expected = call.check()
        assert all(call.gives(expected) for _ in range(3))


def test_a_gemm_waits_for_the_one_that_makes_its_operand(gpu_engine):
    """Each may start before the last has ended, and writes what the last but one was reading."""
    call = matmul(gpu_engine, 16, 1024, 1024, None, "mxfp4", **exact_if_possible())
    first, second = call.arguments["a"], torch.zeros_like(call.arguments["a"])
    expected = first.roll(40, 1)
    shift = torch.eye(1024, device=gpu_engine.device).roll(1, 1).to(first.dtype)
    b = instride.quantize(shift.T.contiguous(), "mxfp4").T
    with running(call, DECODE):
        for _ in range(20):
            call.run(a=first, b=b, out=second)
            call.run(a=second, b=b, out=first)
    assert torch.equal(first, expected)
