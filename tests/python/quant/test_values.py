"""The bits that each format gives, for ordinary values and for extreme ones."""

import itertools

import numpy as np
import pytest
import torch

import instride
from instride._reference.formats import COLUMNS, E2M1, E4M3, FORMATS, SQUARES, packed_place
from support.formats import (
    DTYPES,
    Dequantize,
    Quantize,
    along,
    assert_same,
    each_engine,
    kinds,
    values,
)
from support.harness import INF, NAN

pytestmark = each_engine
MX = ["mxfp8", "mxfp8_e5m2", "mxfp4"]


def finite_values(element):
    """Of every bit pattern, in their order."""
    decoded = torch.from_numpy(
        element.decode(np.arange(16 if element is E2M1 else 256, dtype="u1"))
    )
    return decoded[decoded.isfinite()]


def ties_of(element):
    """Halfway between neighbouring values, as fractions of the largest."""
    levels = finite_values(element).abs().unique().double()
    return (levels[1:] + levels[:-1]) / 2 / element.largest


def led_by(leader, others, block):
    """Rows of one block each, in which `leader` comes first."""
    others = torch.cat([others, others.new_zeros(-len(others) % (block - 1))]).view(-1, block - 1)
    return torch.cat([others.new_full((len(others), 1), leader), others], 1)


def with_neighbours(x, reach):
    """On a new last axis, the float32 numbers within `reach` steps of each of x."""
    steps = torch.arange(-reach, reach + 1, dtype=torch.int32)
    return (x.float().view(torch.int32)[..., None] + steps).view(torch.float32)


class TestWorkedExamples:
    """Figures from the definition, which hold the oracle to it too."""

    def test_the_scale_is_the_least_power_of_two_that_fits(self, engine):
        data, scales = Quantize(engine, torch.tensor([[1.0], [448], [450]]), "mxfp8").check()
        assert scales.tolist() == [[119], [127], [128]]
        assert data.tolist() == [[0x78], [0x7E], [0x76]]

    def test_ones_under_the_least_scale_and_under_nan(self, engine):
        data, scales = torch.full((2, 32), 0x38).byte(), torch.tensor([[0], [255]]).byte()
        (out,) = Dequantize(engine, {"data": data, "scales": scales}, "mxfp8").check()
        assert (out[0].cpu() == 2.0**-127).all() and out[1].isnan().all()

    def test_the_place_of_a_packed_scale(self, engine):
        x = torch.zeros(40, 8 * 32)
        x[33, 5 * 32] = 448
        _, scales = Quantize(engine, x, "mxfp8", scale_layout="packed").check()
        assert (scales.numel(), scales.nonzero().tolist()) == (128 * 8, [[533]])
        assert packed_place(33, 5, 8) == 533

    def test_nvfp4_puts_even_elements_in_the_low_halves(self, engine):
        x = torch.tensor([[0, 0.5, 1, 1.5, 2, 3, 4, 6, -6], [0] * 9])
        data, scales, tensor_scale = Quantize(engine, x, "nvfp4").check()
        assert data.tolist() == [[0x10, 0x32, 0x54, 0x76, 0x0F], [0] * 5]
        assert (scales.tolist(), tensor_scale.item()) == ([[0x7E], [0]], 448)

    def test_the_least_scale_of_fp8_block_is_the_least_normal_number(self, engine):
        x = torch.tensor([[896.0], [448 * 2**-100], [0]])
        _, scales = Quantize(engine, x, "fp8_block").check()
        assert scales.tolist() == [[2], [2**-100], [2**-126]]


@pytest.mark.parametrize("format", FORMATS)
def test_every_code_is_read_under_every_scale(engine, format):
    element, block, _ = FORMATS[format]
    scales = torch.arange(256, dtype=torch.uint8)
    buffers = {"data": scales.repeat(256, 1)}
    if format == "fp8_block":
        scales = torch.cat([1.9 ** torch.arange(-130.0, 123), torch.tensor([0, INF, NAN])])
    buffers["scales"] = scales[:, None].repeat(1, 256 * element.per_byte // block)
    if format == "nvfp4":
        buffers["tensor_scale"] = torch.tensor([3.7])
    for dtype in DTYPES:
        Dequantize(engine, buffers, format, dtype=dtype).check()


@kinds
def test_every_finite_code_is_made_and_comes_back(engine, format, axis):
    element, block, _ = FORMATS[format]
    x = along(axis, led_by(element.largest, finite_values(element), block))
    assert_same("x", Quantize(engine, x, format, axis).check_both_ways(), x)


@kinds
def test_every_16_bit_pattern(engine, dtype, format, axis):
    element, block, _ = FORMATS[format]
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    shuffled = every[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    arrangements = [
        every.view(-1, 128),  # Beside its neighbours.
        shuffled.view(-1, 128),
        every.nan_to_num(0, 0, 0).view(-1, 128),  # No block is NaN.
        led_by(element.largest, every[every.abs() <= element.largest], block),  # Not scaled.
    ]
    if block <= 32:
        arrangements.append(every.view(-1, 1))  # As the largest of its block.
    for lines in arrangements:
        Quantize(engine, along(axis, lines), format, axis).check()


@pytest.mark.parametrize("format", MX)
def test_the_largest_values_around_each_change_of_scale(engine, format):
    edges = FORMATS[format].element.largest * torch.arange(-140.0, 128).double().exp2()
    x = with_neighbours(edges[edges < 2.0**128], 2).view(-1, 1)
    _, scales = Quantize(engine, x, format).check()
    assert scales.unique().tolist() == list(range(int(scales.max()) + 1))


@pytest.mark.parametrize("largest", [0.37, 5.3, 1234.5])
def test_the_largest_values_around_each_tie_of_an_nvfp4_scale(engine, largest):
    maxima = with_neighbours(ties_of(E4M3) * largest, 2).flatten()
    x = torch.cat([maxima, torch.tensor([largest])]).view(-1, 1)
    Quantize(engine, x, "nvfp4").check()


@kinds
def test_values_around_each_tie(engine, format, axis):
    """Multiplying by a reciprocal, or rounding twice, would move some of them across."""
    element, block, _ = FORMATS[format]
    ties = ties_of(element)
    leaders = torch.tensor([2.0**-120, 2.0**-9, 1, 2.0**100]) * element.largest
    if format == "nvfp4":
        leaders = finite_values(E4M3).abs().unique()[1:] * 0.0123
    elif format == "fp8_block":
        leaders = torch.cat([torch.linspace(0.01, 900, 12), torch.logspace(-37, -15, 12)])
    lines = [led_by(a, with_neighbours(ties * a, 2).flatten(), block) for a in leaders.tolist()]
    x = torch.stack(lines) if axis == SQUARES else along(axis, torch.cat(lines))
    Quantize(engine, torch.cat([x, -x]), format, axis).check()


@kinds
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_zero_tiny_huge_infinite_and_nan_blocks(engine, dtype, format, axis):
    info, block = torch.finfo(dtype), FORMATS[format].block
    sizes = [0, info.tiny * info.eps, info.tiny, 1e-4, 1, info.max, INF, NAN]
    special = torch.tensor([*sizes, *(-size for size in sizes)], dtype=dtype)
    # Blocks of one value with another among it.
    pairs = torch.tensor([*itertools.product(special.tolist(), repeat=2)], dtype=dtype)
    lines = pairs[:, :1].repeat(1, block)
    lines[torch.arange(len(pairs)), torch.arange(len(pairs)) % block] = pairs[:, 1]
    x = lines[:, None] if axis == SQUARES else along(axis, lines)
    Quantize(engine, x, format, axis).check_both_ways()


@kinds
@pytest.mark.parametrize("value", [NAN, INF, -INF])
def test_a_block_with_a_value_that_is_not_finite_is_nan(engine, dtype, format, axis, value):
    """With no oracle. The other blocks are as if the value were not there."""
    x = values(256, 256, dtype=dtype).to(engine.device)
    x[130, 140] = 0
    expected = instride.quantize(x, format, axis=axis, engine=engine.name).dequantize()
    height, width = FORMATS[format].block_shape(axis)
    expected[130 // height * height :, 140 // width * width :][:height, :width] = NAN
    x[130, 140] = value
    back = instride.quantize(x, format, axis=axis, engine=engine.name).dequantize()
    assert_same("the values", back, expected)


@kinds
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_largest_numbers_stay_finite(engine, dtype, format, axis):
    info = torch.finfo(dtype)
    for top in (1 - info.eps / 2 * torch.arange(4).double()) * info.max:
        x = (top * torch.linspace(-1, 1, 128).double().repeat(2, 1)).to(dtype)
        back = Quantize(engine, along(axis, x), format, axis).check_both_ways()
        assert back.isfinite().all() and back.max() >= 0.75 * top


@pytest.mark.parametrize("largest", [0, 1e-44, 1e-38, 7e-36, 9e-36, 1e-10, 3e38, INF, NAN])
def test_nvfp4_with_an_extreme_tensor_maximum(engine, largest):
    x = values(5, 40, dtype=torch.float32)
    Quantize(engine, x / x.abs().max() * largest, "nvfp4").check_both_ways()


@pytest.mark.parametrize("place", [(0, 0, 0), (1, 77, 300), (2, 299, 514)])
def test_nvfp4_finds_the_maximum_anywhere_in_a_stack(engine, place):
    x = values(3, 300, 515)
    x[place], x[1, 5, 5] = -(2.0**30), NAN
    assert Quantize(engine, x, "nvfp4").check()[2].item() == 2688 / 2**30


@kinds
def test_the_error_is_within_half_a_step(engine, format, axis):
    """With no oracle. The small inputs are those for which an absolute tolerance says nothing."""
    x = 0.02 * engine.randn(130, 200, dtype=torch.float32)
    back = instride.quantize(x, format, axis=axis, engine=engine.name).dequantize()
    relative, absolute = {"mxfp8_e5m2": (1 / 8, 1e-5), "mxfp4": (1 / 4, 1 / 12)}.get(
        "mxfp4" if "fp4" in format else format, (1 / 16, 1e-5)
    )
    assert ((back - x).abs() <= (relative * x.abs()).clamp(min=absolute * x.abs().max())).all()


@pytest.mark.parametrize("format", FORMATS)
def test_columns_are_the_rows_of_the_transpose(engine, format):
    x = values(70, 150).to(engine.device)
    columns = instride.quantize(x, format, axis=COLUMNS, engine=engine.name)
    rows = instride.quantize(x.T, format, engine=engine.name)
    assert columns.data.is_contiguous() and rows.data.is_contiguous()
    assert_same("data", columns.data, rows.data.T)
    assert_same("scales", columns.scales, rows.scales.T)
    assert_same("values", columns.dequantize(), rows.mT.dequantize())
