"""GGUF's blocks, against the dequantiser of the gguf package."""

import numpy as np
import pytest
import torch

import instride
from instride._reference.formats import COLUMNS, ROWS
from instride._reference.gguf import BLOCKS, type_name
from support.formats import DTYPES, GGUF, Dequantize, each_engine, on_gpu, random_bytes
from support.gemm import STRIDED, TRANSPOSED, UNALIGNED

pytestmark = pytest.mark.parametrize("format", GGUF)


def by_gguf(data, format):
    gguf = pytest.importorskip("gguf")
    with np.errstate(all="ignore"):
        values = gguf.quants.dequantize(data.numpy(), gguf.GGMLQuantizationType[type_name(format)])
    return torch.from_numpy(values)


def check_types_and_layouts(engine, format, reference):
    """Random bytes hold every quant, and scales of every size: subnormal, infinite and NaN too."""
    data = random_bytes(2, 70, 3 * GGUF[format][1])
    expected = reference(data, format)
    assert (
        expected.shape == (2, 70, 3 * GGUF[format][0]) and expected.isfinite().float().mean() > 0.8
    )
    for dtype in DTYPES:
        Dequantize(engine, {"data": data}, format, dtype=dtype, expected=expected).check()
    for layout in [TRANSPOSED, UNALIGNED, STRIDED]:
        for axis, turn in [(ROWS, lambda x: x[0]), (COLUMNS, lambda x: x.mT)]:
            layouts = {"data": layout, "out": layout}
            buffers = {"data": turn(data)}
            Dequantize(
                engine, buffers, format, axis, expected=turn(expected), layouts=layouts
            ).check()


@each_engine
def test_random_blocks_in_each_type_and_layout(engine, format):
    check_types_and_layouts(engine, format, by_gguf)


@each_engine
def test_every_value_of_every_byte_of_a_block(engine, format):
    size = GGUF[format][1]
    data = ((torch.arange(256)[:, None] + 37 * torch.arange(size)) % 256).byte()
    data = torch.cat([data, torch.arange(256).byte()[:, None].expand(-1, size)])
    Dequantize(engine, {"data": data}, format, expected=by_gguf(data, format)).check()


@each_engine
def test_scales_that_are_zero_tiny_huge_or_no_number(engine, format):
    """Each float16 field takes each of them with each of the other's, so zeros have both signs."""
    sizes = torch.tensor([0, 2**-24, 1, 65504, torch.inf, torch.nan], dtype=torch.float16)
    fields = BLOCKS[format].fields
    if not fields:
        pytest.skip("it has no float16 field")
    cases = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * len(fields)).view(-1, len(fields))
    data = random_bytes(len(cases), 4, GGUF[format][1])
    data.view(torch.float16)[..., [first // 2 for first in fields]] = cases[:, None]
    data = data.flatten(1)
    expected = by_gguf(data, format)
    assert expected[expected == 0].signbit().unique().tolist() == [False, True]
    Dequantize(engine, {"data": data}, format, expected=expected).check()


@on_gpu
def test_the_gpu_gives_the_bits_of_the_cpu(engine, format):
    """This one runs where the gguf package is missing."""
    check_types_and_layouts(
        engine, format, lambda data, format: instride.Quantized(data, format=format).dequantize()
    )


@each_engine
def test_no_rows_and_no_blocks(engine, format):
    elements, size = GGUF[format]
    for rows, blocks in [(0, 2), (3, 0)]:
        data = random_bytes(rows, blocks * size).to(engine.device)
        out = instride.Quantized(data, format=format).dequantize(engine=engine.name)
        assert (out.shape, out.dtype) == ((rows, blocks * elements), torch.float32)
