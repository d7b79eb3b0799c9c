"""The quantised copies that the two activating GEMMs write beside their results."""

import pytest
import torch

import instride
from instride._reference.formats import COLUMNS, ROWS
from support.formats import Quantize, assert_same
from support.harness import INF, NAN, guards_hold
from support.precision import EIGHT_BIT, ScaledCall

SIZES = [70, 0, 133, 1, 300]
# Each option, with the result that it copies.
COPIED = {"glu": {"a_copies": "out"}, "glu_backward": {"dc_copies": "dc", "a_copies": "a"}}
forms = pytest.mark.parametrize("form", COPIED)


def check_copies(
    call, format, axes=(ROWS, COLUMNS), scale_layout="plain", layouts=None, without=None
):
    """Every byte of each copy must be what the oracle makes of the 16-bit result."""
    expected, offsets = call.check(), call.arguments["offsets"]
    options, judged = {}, []
    for option, name in COPIED[call.form].items():
        x, copies = getattr(expected, name).cpu(), dict.fromkeys([ROWS, COLUMNS])
        for axis in axes:
            groups = offsets if axis == COLUMNS else None
            ends = None if groups is None else groups.cpu()
            quantize = Quantize(
                call.engine, x, format, axis, scale_layout, ends, guard=call.guard,
                layouts=layouts or {"data": {"align": 16}},
            )  # fmt: skip
            buffers = quantize.blank_outputs()
            copies[axis] = instride.Quantized(**buffers, **quantize.options, offsets=groups)
            judged.append((f"{option} along {axis}", quantize, buffers))
        options[option] = tuple(copies.values())

    if without:
        call.function(**call.arguments | call.blank_outputs() | options | {without: None})
    else:
        outputs = call.blank_outputs()
        for name, result in call.run_into(**outputs | options)._asdict().items():
            assert_same(name, result, getattr(expected, name))
        assert guards_hold(outputs)
    for where, quantize, buffers in judged:
        print(where)
        quantize.judge(buffers.values())
        assert guards_hold(buffers)


def activating(engine, form, i, sizes=SIZES, **options):
    return ScaledCall(engine, form, sizes, 136, i, **{"rest": 41} | options)


@forms
@pytest.mark.parametrize("format", EIGHT_BIT)
@pytest.mark.parametrize(
    "axes", [(ROWS,), (COLUMNS,), (ROWS, COLUMNS)], ids=["rows", "columns", "both"]
)
def test_each_format_and_axis(engine, form, format, axes):
    check_copies(activating(engine, form, 256, precision=format), format, axes)


@forms
@pytest.mark.parametrize("format", ["mxfp8", "mxfp8-packed", "fp8_block"])
@pytest.mark.parametrize(
    ("interleave", "i"), [(None, 96), (None, 139), (1, 200), (32, 160), (3, 141), ("srelu", 300)]
)
def test_each_arrangement_of_c(engine, form, format, interleave, i):
    """Unless a block divides I, one block of dc holds the ends of both halves."""
    format, *layout = format.split("-")
    options = {"activation": "srelu"} if interleave == "srelu" else {"interleave": interleave}
    options["dtype"] = torch.float16 if i == 200 else torch.bfloat16
    call = activating(engine, form, i, precision=format, **options)
    check_copies(call, format, (ROWS, COLUMNS), *layout)


@forms
@pytest.mark.parametrize("format", ["mxfp8", "fp8_block"])
@pytest.mark.parametrize("weights", [None, "mxfp4"], ids=["16-bit", "mxfp4"])
def test_copies_of_a_gemm_in_another_format(engine, form, format, weights):
    kinds = {"w1" if form == "glu" else "w2": weights}
    check_copies(activating(engine, form, 128, **kinds), format)


@forms
@pytest.mark.parametrize("format", ["mxfp8", "fp8_block"])
@pytest.mark.parametrize(
    "layout", [{"transposed": True}, {"step": 2, "shift": 1}], ids=["transposed", "strided"]
)
def test_copies_in_any_strides(engine, form, format, layout):
    call = activating(engine, form, 128, precision=format)
    check_copies(call, format, layouts={"data": layout, "scales": layout})


@forms
@pytest.mark.parametrize("format", ["mxfp8", "fp8_block"])
@pytest.mark.parametrize(
    ("sizes", "rest"),
    [([0, 0], 0), ([0, 0], 150), ([*range(1, 40), 127, 129], 0), ([250] * 56, 3)],
    ids=["no rows", "no used rows", "every size", "tall tiles"],
)
def test_any_groups(engine, form, format, sizes, rest):
    sizes = sizes[: 2 if engine.name == "cpu" and len(sizes) > 50 else None]
    check_copies(activating(engine, form, 32, sizes, rest=rest, precision=format), format)


@forms
@pytest.mark.parametrize("format", ["mxfp8", "fp8_block"])
@pytest.mark.parametrize("axes", [(ROWS,), (ROWS, COLUMNS)], ids=["rows", "both"])
def test_copies_are_nan_from_the_first_bad_offset_on(engine, form, format, axes):
    call = activating(engine, form, 128, precision=format, poison=None)
    call.give("offsets", engine.ints([70, 70, 203, 9, 504]))
    check_copies(call, format, axes)


def test_copies_of_results_that_are_huge_or_not_finite(engine, dtype):
    """Each result is its row's prob."""
    x, w1 = (engine.randn(*shape, dtype=dtype).zero_() for shape in [(96, 32), (1, 32, 64)])
    probs, offsets = x.new_ones(96), engine.ints([96])
    probs[5], probs[40], probs[70] = torch.finfo(dtype).max, INF, NAN
    blank = x.new_zeros(96, 64)
    rows = instride.quantize(blank, "mxfp8")
    columns = instride.quantize(blank, "mxfp8", axis=COLUMNS, offsets=offsets)
    out = instride.grouped_glu(
        x, w1, offsets, probs=probs, b1=x.new_ones(1, 64), activation="srelu", precision="mxfp8",
        a_copies=(rows, columns), engine=engine.name,
    )  # fmt: skip
    for made, axis, ends in [(rows, ROWS, None), (columns, COLUMNS, [96])]:
        Quantize(engine, out.cpu(), "mxfp8", axis, offsets=ends).judge([made.data, made.scales])
        back = made.dequantize()
        assert back[:32].isfinite().all() and back[[40, 70]].isnan().all()


@pytest.mark.parametrize("format", EIGHT_BIT)
@pytest.mark.parametrize("interleave", [None, 1, 32])
def test_copies_of_a_result_that_is_not_itself_written(engine, format, interleave):
    """The whole MLP does the same with the activations of forward, and with dc."""
    call = activating(engine, "glu_backward", 160, interleave=interleave, precision=format)
    check_copies(call, format, without="a")
