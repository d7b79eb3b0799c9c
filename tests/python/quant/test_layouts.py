"""Shapes, groups of rows, and the ways that values, data and scales can lie in memory."""

import itertools

import pytest
import torch

import instride
from instride._reference.formats import COLUMNS, ROWS, SQUARES
from support.formats import (
    GROUPED,
    Dequantize,
    Quantize,
    along,
    assert_same,
    each_engine,
    kinds,
    on_gpu,
    scale_layouts,
    values,
)
from support.gemm import STRIDED, TRANSPOSED, UNALIGNED
from support.harness import NAN
from support.observers import INT32_MAX

LAYOUTS = [TRANSPOSED, {"pad": 16, "align": 16}, UNALIGNED, STRIDED, TRANSPOSED | UNALIGNED]
grouped = pytest.mark.parametrize(
    ("format", "scale_layout"), [(f, layout) for f in GROUPED for layout in scale_layouts(f)]
)


@each_engine
@kinds
def test_whole_and_partial_blocks_in_matrices_and_stacks(engine, format, axis):
    shapes = [
        (1, 1),
        (3, 15),
        (2, 33),
        (128, 256),
        (129, 127),
        (260, 161),
        (3, 130, 72),
        (1, 5, 16),
    ]
    for shape, scale_layout in itertools.product(shapes, scale_layouts(format)):
        call = Quantize(engine, along(axis, values(*shape)), format, axis, scale_layout)
        call.check_both_ways()
        call.judge(call.run())


@each_engine
@kinds
def test_empty_tensors(engine, format, axis):
    shapes = [(0, 40), (40, 0), (0, 0), (0, 5, 40), (2, 0, 40), (2, 5, 0)]
    for shape, scale_layout in itertools.product(shapes, scale_layouts(format)):
        call = Quantize(engine, values(*shape), format, axis, scale_layout)
        assert call.check_both_ways().shape == shape
        call.judge(call.run())


@each_engine
@kinds
def test_each_tensor_in_each_layout(engine, format, axis):
    making = Quantize(
        engine, along(axis, values(2, 144 if axis == SQUARES else 48, 160)), format, axis
    )
    for call, matrix in [(making, "x"), (making.inverse(), "out")]:
        names = [matrix, "data", "scales"]
        for name, layout in itertools.product(names, LAYOUTS):
            call.laid_out({name: layout}).check()
        call.laid_out({name: {"order": [1, 0, 2]} for name in names}).check()


@each_engine
@kinds
def test_inputs_with_a_stride_of_zero(engine, format, axis):
    for shape in [(1, 40, 144), (2, 1, 144), (2, 40, 1)]:
        x = values(*shape)
        call = Quantize(engine, x.expand(2, 40, 144), format, axis)
        call.check(x=x.to(engine.device).expand(2, 40, 144))

    buffers = dict(call.expected)
    buffers["data"] = buffers["data"][:1].expand_as(buffers["data"])
    buffers["scales"] = buffers["scales"][:1, :1, :1].expand_as(buffers["scales"])
    call = Dequantize(engine, buffers, format, axis)
    data, scales = call.arguments["data"], call.arguments["scales"]
    call.check(data=data[:1].expand_as(data), scales=scales[:1, :1, :1].expand_as(scales))


@each_engine
@kinds
def test_the_stride_of_an_axis_of_size_one_is_ignored(engine, format, axis):
    call = Quantize(engine, values(1, 1, 64), format, axis)
    call.check(x=call.arguments["x"].as_strided((1, 1, 64), (2**40 + 1, 3, 1)))


@each_engine
@pytest.mark.parametrize("axis", [ROWS, COLUMNS])
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_plain_strided_packed_and_flat_scales_give_the_same_values(engine, format, axis):
    x = values(2, 200, 170)
    plain = Quantize(engine, x, format, axis).check_both_ways()
    strided = Quantize(engine, x, format, axis, layouts={"scales": TRANSPOSED | STRIDED})
    assert_same("strided", strided.check_both_ways(), plain)
    packed = Quantize(engine, x, format, axis, "packed", layouts={"scales": {"shift": 1}})
    assert_same("flat", packed.check_both_ways(), plain)
    reading = packed.inverse()
    for shape in [(2, 256, -1), (2, 2, -1, 32, 4, 4), (1, -1)]:
        assert_same("packed", reading.run(scales=reading.arguments["scales"].view(shape))[0], plain)
        outputs = packed.blank_outputs()
        packed.run_into(**outputs | {"scales": outputs["scales"].view(shape)})
        packed.judge(outputs.values())


@each_engine
def test_weights_of_5760_by_2880_do_not_depend_on_their_padding(engine):
    """A line has 90 blocks, so 2 of every 92 scale bytes are padding."""
    part = Quantize(engine, values(128, 2880), "mxfp8", scale_layout="packed")
    x = part.arguments["x"].repeat(45, 1)
    weights = instride.quantize(x, "mxfp8", scale_layout="packed", engine=engine.name)
    assert_same("scales", weights.scales, part.expected["scales"].repeat(45))
    reading = part.inverse()
    assert (reading.arguments["scales"] == 0xFF).sum() == 128 * 2
    weights.scales.copy_(reading.arguments["scales"].repeat(45))
    expected = reading.expected["out"].to(engine.device).expand(45, -1, -1)
    assert torch.equal(weights.dequantize(engine=engine.name).view(45, 128, 2880), expected)


@each_engine
@pytest.mark.parametrize("axis", [ROWS, COLUMNS])
def test_1199_rows_of_6144_with_a_stride_of_6208_give_the_bits_of_compact_ones(engine, axis):
    padded = values(109, 6208, dtype=torch.float16).to(engine.device).repeat(11, 1)
    padded[:, 6144:] = NAN
    a, b = (
        instride.quantize(x, "mxfp8", axis=axis, engine=engine.name)
        for x in (padded[:, :6144], padded[:, :6144].contiguous())
    )
    assert torch.equal(a.data, b.data) and torch.equal(a.scales, b.scales)


@each_engine
@grouped
class TestGroups:
    @pytest.mark.parametrize(
        ("sizes", "rest"),
        [
            ([162, 0, 2577, 446, 0, 83], 0),
            ([0, 0, 31, 32, 33, 1, 127, 128, 129, 0], 150),
            ([1, 0, 2] * 100, 3),
            ([0, 0], 70),
            ([0, 0], 0),
        ],
        ids=["uneven", "edges", "many", "only rest", "no rows"],
    )
    def test_blocks_restart_at_each_group(self, engine, format, scale_layout, sizes, rest):
        x = values(sum(sizes) + rest, 136 if rest else 24)
        x[sum(sizes) :] = NAN
        ends = [*itertools.accumulate(sizes)]
        call = Quantize(engine, x, format, COLUMNS, scale_layout, ends)
        assert not call.check_both_ways()[sum(sizes) :].any()
        call.judge(call.run(offsets=engine.ints(ends)))

    @pytest.mark.parametrize(
        "ends",
        [
            [-9, 50, 20, INT32_MAX],
            [45, 45, 190, 189],
            [200, 100, 0, -INT32_MAX],
            [301] * 4,
            [2**32 + 5, 7],
            [-(2**63), 9],
        ],
        ids=str,
    )
    def test_values_are_nan_from_the_first_bad_offset_on(self, engine, format, scale_layout, ends):
        types = [torch.int64] + [torch.int32] * all(abs(end) <= INT32_MAX for end in ends)
        for dtype in types:
            offsets = torch.tensor(ends, dtype=dtype)
            call = Quantize(engine, values(300, 40), format, COLUMNS, scale_layout, offsets)
            used = {45: 190, 200: 200}.get(ends[0], 0)
            back = call.check_both_ways()
            assert back[:used].isfinite().all() and back[used:].isnan().all()

    def test_each_layout(self, engine, format, scale_layout):
        names = ["x", "out", "data", "offsets"] + ["scales"] * (scale_layout == "plain")
        for layout in LAYOUTS:
            layouts = dict.fromkeys(names, layout)
            call = Quantize(
                engine, values(200, 48), format, COLUMNS, scale_layout, [45, 190], layouts=layouts
            )
            call.check_both_ways()

    def test_in_the_transpose_the_groups_divide_the_columns(self, engine, format, scale_layout):
        x, ends = values(300, 40), [45, 45, 290]
        reading = Quantize(engine, x, format, COLUMNS, scale_layout, ends).inverse()
        out = reading.wrapped().mT.dequantize(x.dtype, engine=engine.name)
        assert_same("out", out, reading.expected["out"].T)
        Quantize(engine, along(COLUMNS, x), format, ROWS, scale_layout, ends).check_both_ways()

    def test_a_group_of_256_rows_among_512_is_as_if_alone(self, engine, format, scale_layout):
        x = values(512, 72)
        x[256:] = NAN
        data, scales = Quantize(engine, x, format, COLUMNS, scale_layout, [256]).check()
        alone = Quantize(engine, x[:256], format, COLUMNS, scale_layout).check()
        assert_same("data", data[:256], alone[0])
        assert_same("scales", scales[: len(alone[1])], alone[1])


@each_engine
def test_packed_scales_of_groups_are_read_from_a_buffer_of_any_size(engine):
    call = Quantize(engine, values(300, 40), "mxfp8", COLUMNS, "packed", [100, 290]).inverse()
    scales, expected = call.arguments["scales"], call.expected["out"]
    call.check(scales=scales[: 3 * 512])
    call.check(scales=torch.cat([scales, scales]))
    # The first group's scales are all that is left, and the rest is still 0.
    first = call.run(scales=scales[:512])[0]
    assert_same("the first group", first[:100], expected[:100])
    assert first[100:290].isnan().all() and not first[290:].any()
    assert call.run(scales=scales[:0])[0][:290].isnan().all()


@each_engine
@pytest.mark.usefixtures("gives_memory_back")
def test_strides_that_reach_past_2_to_the_31(engine):
    buffer = engine.huge_buffer()
    for format, axis in [("mxfp8", ROWS), ("nvfp4", COLUMNS)]:
        making = Quantize(engine, values(2, 34, 48), format, axis)
        for call in (making, making.inverse()):
            for name, x in (call.arguments | call.blank_outputs()).items():
                for far_axis in range(3) if x.dim() == 3 else []:
                    strides = list(x.stride())
                    reach = 2**32 // x.element_size()
                    strides[far_axis] = reach // (x.shape[far_axis] - 1) // 16 * 16 + 16
                    far = buffer.view(x.dtype).as_strided(x.shape, strides).copy_(x)
                    call.check(**{name: far})


@on_gpu
@pytest.mark.usefixtures("gives_memory_back")
@pytest.mark.parametrize(("format", "axis"), [("mxfp8", ROWS), ("fp8_block", COLUMNS)])
def test_more_than_2_to_the_31_elements(engine, format, axis):
    part, count = Quantize(engine, values(128, 1024), format, axis), 2**14 + 3
    x = part.arguments["x"].repeat(count, 1)
    made = instride.quantize(x, format, axis=axis, engine=engine.name)
    made.dequantize(out=x, engine=engine.name)
    expected = part.expected | part.inverse().expected
    for name, result in {"data": made.data, "scales": made.scales, "out": x}.items():
        words = expected[name].to(engine.device).flatten().view(torch.int64)
        assert (result.flatten().view(torch.int64).view(count, -1) == words).all(), name
