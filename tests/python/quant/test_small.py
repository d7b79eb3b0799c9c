"""A short tour of the quantisers' paths, for running under compute-sanitizer.

As in gemm/test_small.py, the tensors have no guard bands, so the sanitizer sees their ends.
"""

import pytest
import torch

import instride
from instride._reference.formats import COLUMNS
from support.formats import (
    GGUF,
    GROUPED,
    Dequantize,
    Quantize,
    each_engine,
    kinds,
    random_bytes,
    scale_layouts,
    values,
)
from support.gemm import TRANSPOSED

pytestmark = [pytest.mark.small, each_engine]


@kinds
def test_aligned_odd_and_transposed(engine, format, axis):
    for x, layout in [
        (values(2, 144, 160), {}),
        (values(131, 67, dtype=torch.float32), {}),
        (values(48, 144, dtype=torch.float16), TRANSPOSED),
    ]:
        for scale_layout in scale_layouts(format):
            layouts = {"x": layout, "out": layout}
            Quantize(
                engine, x, format, axis, scale_layout, guard=0, layouts=layouts
            ).check_both_ways()


@pytest.mark.parametrize("format", GROUPED)
def test_groups_and_offsets_out_of_range(engine, format):
    for ends in ([130, 130, 147, 148], [-9, 50, 20, 2**31 - 1]):
        for scale_layout in scale_layouts(format):
            call = Quantize(engine, values(160, 40), format, COLUMNS, scale_layout, ends, guard=0)
            call.check_both_ways()


@pytest.mark.parametrize("format", GGUF)
def test_gguf(engine, format):
    data = random_bytes(5, 3 * GGUF[format][1])
    expected = instride.Quantized(data, format=format).dequantize()
    columns = Dequantize(engine, {"data": data.T}, format, COLUMNS, expected=expected.T, guard=0)
    columns.check()
    Dequantize(engine, {"data": data}, format, expected=expected, guard=0).check()
