"""`gemm_stream_k`, forced. The count of SMs decides where tiles are cut."""

import contextlib

import pytest
import torch

from support.checkpoints import STORED
from support.gemm import TRANSPOSED, Call
from support.kernels import forcing, running
from support.precision import GGUF, WEIGHTS, ScaledCall, exact_if_possible, k_for, matmul

STREAM_K = "gemm_stream_k"
TILES = ["tile_16x64", "tile_16x128", "tile_16x256", "tile_32x128", "tile_32x256", "tile_64x256"]
tiles = pytest.mark.parametrize("tile", TILES)


@pytest.fixture
def hopper(gpu_engine):
    if gpu_engine.name != "sm90":
        pytest.skip("only sm90 has this kernel")
    return gpu_engine


@contextlib.contextmanager
def sharing(call):
    """Blocks that share a tile then do so through the workspace."""
    with forcing(STREAM_K, "tile_16x256", "no_cluster"):
        assert list(call.explain().kernels) == [STREAM_K, "tile_16x256"]
        yield


def options_for(kind):
    return {} if kind in STORED else exact_if_possible(kind)


@pytest.mark.parametrize("kind", [*WEIGHTS, *STORED])
@pytest.mark.parametrize(
    ("rows", "tile"),
    [(19, "tile_16x64"), (19, "tile_16x256"), (3, "tile_32x128"), (70, "tile_64x256")],
)
def test_each_format_at_each_width_of_wgmma(hopper, dtype, kind, rows, tile):
    """K ends inside a thread's run."""
    n = 288 if kind in STORED else 267
    call = matmul(hopper, rows, 9 * 256 + 34, n, None, kind, dtype=dtype, **options_for(kind))
    with running(call, STREAM_K, tile):
        call.check()


@pytest.mark.parametrize("kind", ["mxfp4", "fp8_block-squares", "q6_k", "iq2_xs"])
@pytest.mark.parametrize("waves", [0.4, 1, 1.1, 2, 3.3])
def test_any_count_of_tiles(hopper, kind, waves):
    """A block then has parts of two tiles, whole ones, or both, and more steps than stages."""
    tiles = round(waves * torch.cuda.get_device_properties().multi_processor_count)
    call = matmul(hopper, 16 * tiles - 9, 2560, 40, None, kind, **options_for(kind))
    with sharing(call):
        expected = call.check()
        assert all(call.gives(expected) for _ in range(3))


def test_more_partners_than_a_warp_has_lanes(hopper):
    call = matmul(hopper, 1, 256 * 150, 24, None, "mxfp4", **exact_if_possible())
    with sharing(call):
        call.check()


@tiles
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8", "fp8_block", "q4_k", "q8_0"])
@pytest.mark.parametrize("k", [1346, 1536])
def test_every_layout_gives_the_same_bits(hopper, format, tile, k):
    call = matmul(hopper, 41, k, 459, None, format, without="all")
    layouts = ["stored_across", "scales_turned", "scales_strided"] * (format not in GGUF)
    layouts += ["packed"] * (format not in [*GGUF, "fp8_block"])
    with running(call, STREAM_K, tile):
        expected = call.check()
        for layout in layouts:
            assert call.with_kinds(b=f"{format}-{layout}").gives(expected), layout
        assert call.laid_out(a=TRANSPOSED, out=TRANSPOSED).gives(expected)


@tiles
@pytest.mark.parametrize("form", ["matmul", "grouped_matmul"])
def test_16_bit_weights_either_way_round(hopper, dtype, form, tile):
    sizes, name = ([37], "b") if form == "matmul" else ([3, 0, 37], "w")
    call = Call(hopper, form, sizes, 2211, 395, dtype=dtype)
    with running(call, STREAM_K, tile):
        expected = call.check()
        assert call.laid_out(**{name: TRANSPOSED}).gives(expected)
        assert call.laid_out(out=TRANSPOSED).gives(expected)


@tiles
@pytest.mark.parametrize("blocks", [2, 3, 8])
@pytest.mark.parametrize("rows", [1, 13, 27, 64, 75])
def test_split_k_in_a_cluster(hopper, tile, blocks, rows):
    call = matmul(hopper, rows, 9 * 1024 + 34, 300, None, "mxfp4", **exact_if_possible())
    with running(call, STREAM_K, tile, f"split_k_cluster_{blocks}"):
        call.check()


@pytest.mark.parametrize("kind", ["nvfp4", "q6_k"])
@pytest.mark.parametrize("more", [["split_k_cluster_4"], ["split_k_reduce"]], ids=str)
def test_alpha_and_beta_in_float32(hopper, kind, more):
    options = {"sums": torch.float32, "alpha": 0.5, "beta": -2, **exact_if_possible(kind)}
    call = matmul(hopper, 9, 4200, 70, None, kind, **options)
    with running(call, STREAM_K, *more):
        call.check()


@tiles
@pytest.mark.parametrize("sizes", [[1, 0, 70, 8, 0, 17, 33] + [0, 1, 2] * 12, [2], [0, 0]], ids=len)
@pytest.mark.parametrize(
    ("form", "kind", "options"),
    [("moe", "mxfp4", {"activation": "swiglu_oai", "interleave": 1}),
     ("moe", "fp8_block-squares", {"dtype": torch.float16}),
     ("mlp", "mxfp8-stored_across", {"interleave": 32}),
     ("mlp", "nvfp4-stored_across", {}),
     ("mlp", "int4_awq", {}),
     ("mlp", "q4_0", {"activation": "srelu"})],
)  # fmt: skip
def test_experts_of_any_load_with_biases_and_skipped_choices(
    hopper, form, kind, options, sizes, tile
):
    h, i = k_for(kind, 584), 288
    call = ScaledCall(hopper, form, sizes, h, i, rest=11, w1=kind, w2=kind, **options)
    with running(call, STREAM_K, tile):
        expected = call.check()
        assert all(call.gives(expected) for _ in range(3))


@pytest.mark.small
@pytest.mark.parametrize(
    "kind", ["mxfp4", "nvfp4", "fp8_block-squares", "q6_k", "int4_awq-float16"]
)
@pytest.mark.parametrize(
    "forced", [("tile_16x256", "no_cluster"), ("tile_64x256", "split_k_cluster_2")], ids=" ".join
)
def test_small(hopper, kind, forced):
    n = 288 if kind in STORED else 139
    call = matmul(hopper, 19, 4 * 256 + 34, n, None, kind, **options_for(kind))
    with forcing(STREAM_K, *forced):
        assert STREAM_K in call.explain().kernels
        call.check()
