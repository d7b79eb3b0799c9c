"""Tensors of the GEMM family in any layout, and the engine that serves each."""

import warnings

import pytest
import torch

import instride
from support.gemm import FORMS, GROUPED, MATMULS, SIDE_INPUTS, STRIDED, TRANSPOSED, UNALIGNED, Call
from support.harness import Engine, embed, engines, same_bits

SIZES = [70, 0, 133, 1]
forms = pytest.mark.parametrize("form", FORMS)
LAYOUTS = {
    "padded": {"pad": 64},
    "odd stride": {"align": 1, "pad": 1},
    "unaligned": UNALIGNED,
    "strided": STRIDED,
    "transposed": TRANSPOSED,
}


@forms
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_bits_of_the_compact_call(engine, form, layout):
    """sm90 needs its operands aligned, and takes every other tensor in any layout."""
    call = Call(engine, form, SIZES, 136, 72, rest=9)
    names = call.tensor_names()
    if engine.name == "sm90" and layout != "padded":
        names = [name for name in names if name not in call.operands]
    assert call.laid_out(**dict.fromkeys(names, LAYOUTS[layout])).gives(call.check())


@forms
def test_compact_rows_of_odd_length(any_layout_engine, form):
    call = Call(any_layout_engine, form, SIZES, 67, 131, rest=9, dtype=torch.float16)
    call.laid_out(**{name: {"align": 1} for name in call.tensor_names()}).check()


@pytest.mark.parametrize("form", ["matmul", "grouped_matmul", "weight_gradient", "mlp_backward"])
@pytest.mark.parametrize("order", [{"transposed": False}, TRANSPOSED], ids=str)
def test_rows_that_start_anywhere_in_16_bytes(any_layout_engine, form, order):
    """Rows end 1, 7 and 8 elements into a chunk, and NaN follows them at once."""
    for h, i in ((193, 135), (64, 128)):
        call = Call(any_layout_engine, form, SIZES, h, i, rest=9, whole=form in MATMULS)
        expected = call.check()
        for pad, shift in ((0, 0), (1, 0), (2, 0), (3, 5), (4, 0), (0, 7), (7, 2)):
            layout = order | {"align": 1, "pad": pad, "shift": shift}
            assert call.laid_out(**dict.fromkeys(call.operands, layout)).gives(expected), layout


@pytest.mark.parametrize("form", GROUPED)
def test_groups_that_are_not_the_outermost_axis(engine, form):
    call = Call(engine, form, SIZES, 40, 24, rest=9)
    names = [name for name in call.tensor_names() if len(call.shape(name)) == 3]
    assert call.laid_out(**{name: {"order": (1, 0, 2)} for name in names}).gives(call.check())


@pytest.mark.parametrize("form", GROUPED)
def test_weights_biases_and_probabilities_broadcast(engine, form):
    call = Call(engine, form, SIZES, 40, 24, rest=9, poison=None)
    for name in call.arguments.keys() & {"w", "w1", "w2", *SIDE_INPUTS}:
        if name != "w" or form != "weight_gradient":
            call.arguments[name] = call.arguments[name][:1].expand(call.shape(name))
    call.check()


@forms
def test_operands_broadcast_along_each_axis(any_layout_engine, form):
    """The gradient of a sum arrives like this."""
    call = Call(any_layout_engine, form, SIZES, 40, 24, rest=9, poison=None)
    given = dict(call.arguments)
    for axis in (-1, -2):
        for name in call.operands:
            call.arguments[name] = given[name].narrow(axis, 0, 1).expand_as(given[name])
        call.check()


@forms
def test_the_stride_of_a_size_1_axis_is_ignored(engine, form):
    call = Call(engine, form, [1], 40, 24, k=1)
    expected, outputs = call.check(), call.blank_outputs()
    for tensors in (call.arguments, outputs):
        for name in tensors.keys() & call.axes.keys():
            x = tensors[name]
            strides = [3 if n == 1 else s for n, s in zip(x.shape, x.stride(), strict=True)]
            tensors[name] = x.as_strided(x.shape, strides)
    assert call.agree(call.run_into(**outputs), expected)


def test_an_output_between_the_rows_of_its_input_is_no_overlap(engine):
    call = Call(engine, "mlp", SIZES, 40, 24)
    expected = call.check()
    x, out, c = torch.cat([call.arguments["x"], *call.blank_outputs().values()], 1).split(
        [40, 40, 48], 1
    )
    assert call.agree(call.run_into(x=x, out=out, c=c), expected)


@pytest.mark.usefixtures("gives_memory_back")
def test_offsets_past_2_to_the_31_elements(engine):
    """Each 16-bit tensor in turn has its last row, or group, that far from its first."""
    buffer = engine.huge_buffer()
    for form in FORMS:
        call = Call(engine, form, [20, 3, 17], 24, 16, side=torch.bfloat16)
        expected = call.check()
        for name in call.tensor_names():
            x = (call.arguments | call.blank_outputs())[name]
            for axis in range(x.dim()) if x.dtype == buffer.dtype else []:
                if x.dim() > 1 and x.stride(axis) == 1:
                    continue
                strides = list(x.stride())
                strides[axis] = 2**31 // (x.shape[axis] - 1) // 8 * 8 + 8
                far = buffer.as_strided(x.shape, strides).copy_(x)
                assert call.gives(expected, **{name: far}), (form, name, axis)


@pytest.mark.usefixtures("nothing_warned_yet")
@pytest.mark.parametrize("engine", engines("cpu", "sm90"), indirect=True)
@forms
def test_a_stride_that_tma_cannot_express_goes_to_sm80_with_one_warning(engine, form):
    """The cpu engine serves it, and has nothing to warn of."""
    declines = engine.name == "sm90"
    serving = Engine("sm80") if declines else engine
    call = Call(serving, form, SIZES, 40, 24)
    assert call.explain(engine=None).engine == engine.name
    for name in call.operands:
        odd = call.laid_out(**{name: {"align": 1, "pad": 1}})
        explanation, expected = odd.explain(engine=None), odd.check()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert odd.gives(expected, engine=None) and odd.gives(expected, engine=None)
        assert explanation.engine == serving.name
        assert [w.category for w in caught] == [instride.LayoutWarning] * declines
        if declines:
            assert f"sm90 cannot address {name}: " in str(caught[0].message)
            assert explanation.declined["sm90"] in str(caught[0].message)
            with pytest.raises(instride.Unsupported) as refusal:
                odd.run(engine="sm90")
            assert explanation.declined["sm90"] in str(refusal.value)


@pytest.mark.parametrize("engine", engines("cpu", "sm90"), indirect=True)
@pytest.mark.parametrize("columns", [1, 67, 128, 2881])
def test_the_fastest_engine_serves_the_preferred_row_stride(engine, dtype, columns):
    compact = engine.randn(20, columns, dtype=dtype)
    stride = instride.preferred_row_stride(compact)
    assert stride == instride.preferred_row_stride(compact[:, :1], columns)
    assert columns <= stride < columns + 64
    a = embed(compact, align=stride)
    assert instride.explain(instride.matmul, a, a.T).engine == engine.name
    aligned = embed(compact, align=8)
    assert same_bits(instride.matmul(a, a.T), instride.matmul(aligned, aligned.T))
