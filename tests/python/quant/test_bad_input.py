"""Each bad call of the quantisers names its argument, writes nothing and harms no later one."""

import pytest
import torch

import instride
from instride import Quantized, Unsupported
from instride._reference.formats import COLUMNS, FORMATS, SQUARES
from support.formats import GGUF, Quantize, each_engine, on_gpu, random_bytes, values
from support.harness import same_bits


def refuses(call, error, pattern, **changes):
    outputs = call.blank_outputs()
    with pytest.raises(error, match=pattern):
        call.run_into(**outputs | changes)
    assert same_bits(tuple(outputs.values()), tuple(call.blank_outputs().values()))
    call.check()


def making(engine, *options):
    return Quantize(engine, values(40, 70), *options)


@each_engine
class TestQuantize:
    def test_x(self, engine):
        call = making(engine, "mxfp8")
        x = call.arguments["x"]
        refuses(call, TypeError, "^x .*list", x=[1.0])
        refuses(call, TypeError, "^x has dtype.*float64", x=x.double())
        refuses(call, TypeError, "^x has dtype.*uint8", x=x.byte())
        for wrong in (x[0, 0], x[0], x[None, None]):
            refuses(call, ValueError, "^x has shape", x=wrong)
        for wrong in (x[1:], x[:, 1:], x[None]):
            refuses(call, ValueError, r"\b(x|length)\b", x=wrong)

    @pytest.mark.parametrize(
        ("error", "pattern", "options"),
        [
            (Unsupported, "format is 'q7_k'.*mxfp8.*iq4_nl", {"format": "q7_k"}),
            (Unsupported, "format.*q4_0", {"format": "q4_0"}),
            (TypeError, "^format", {"format": 8}),
            (ValueError, "^axis is 2", {"axis": 2}),
            (TypeError, "^axis", {"axis": "rows"}),
            (ValueError, "^axis.*fp8_block", {"axis": SQUARES}),
            (ValueError, "^scale_layout.*swizzled", {"scale_layout": "swizzled"}),
            (ValueError, "^scale_layout", {"format": "fp8_block", "scale_layout": "packed"}),
            (ValueError, "^engine.*sm70", {"engine": "sm70"}),
            (TypeError, "^out must be a Quantized", {"out": torch.zeros(64, 64)}),
        ],
    )
    def test_options(self, engine, error, pattern, options):
        with pytest.raises(error, match=pattern):
            instride.quantize(engine.randn(64, 64), **{"format": "mxfp8"} | options)

    def test_offsets(self, engine):
        call = making(engine, "mxfp8", COLUMNS, "plain", [10, 40])
        x, offsets = call.arguments["x"], call.arguments["offsets"]
        refuses(call, TypeError, "^offsets .*list", offsets=[10, 40])
        refuses(call, TypeError, "^offsets has dtype float32", offsets=offsets.float())
        refuses(call, ValueError, "^offsets has shape", offsets=offsets[None])
        for matrix, format, axis in [
            (x[None], "mxfp8", COLUMNS),
            (x, "mxfp4", COLUMNS),
            (x, "fp8_block", SQUARES),
        ]:
            with pytest.raises(ValueError, match="offsets"):
                instride.quantize(matrix, format, axis=axis, offsets=offsets)

    def test_an_out_of_another_kind(self, engine):
        x = engine.randn(64, 64)
        out = instride.quantize(x, "mxfp8")
        before = out.data.clone(), out.scales.clone()
        for name, value in [("format", "mxfp8_e5m2"), ("axis", -2), ("scale_layout", "packed")]:
            with pytest.raises(ValueError, match=f"^out has {name}"):
                instride.quantize(3 * x, **{"format": "mxfp8", name: value}, out=out)
        assert same_bits((out.data, out.scales), before)

    def test_outputs_that_overlap_themselves(self, engine):
        call = making(engine, "mxfp8")
        for name, x in call.blank_outputs().items():
            refuses(call, ValueError, f"^{name} ", **{name: x[:1].expand_as(x)})

    def test_a_packed_buffer_too_small_for_any_groups_gives_the_size_expected(self, engine):
        call = making(engine, "mxfp8", COLUMNS, "packed", [10, 40])
        scales = call.blank_outputs()["scales"]
        refuses(call, ValueError, r"^scales .*\b1024\b", scales=scales[:-1])


@each_engine
class TestBuffers:
    @pytest.mark.parametrize(
        ("options", "expected"),
        [
            (("mxfp8",), r"\(40, 3\)"),
            (("nvfp4", COLUMNS), r"\(3, 70\)"),
            (("fp8_block", SQUARES), r"\(1, 1\)"),
            (("mxfp8", COLUMNS, "plain", [10, 40]), r"\(3, 70\)"),
            (("mxfp8", -1, "packed"), r"\b512\b"),
            (("nvfp4", -1, "packed"), r"\b1024\b"),
        ],
        ids=str,
    )
    def test_scales_of_the_wrong_size_give_the_size_expected(self, engine, options, expected):
        call = making(engine, *options)
        scales = call.blank_outputs()["scales"]
        for wrong in (scales[1:], scales[..., 1:], torch.cat([scales, scales], -1)):
            for way in (call, call.inverse()):
                refuses(way, ValueError, f"^scales .*{expected}", scales=wrong)

    def test_types_ranks_and_absence(self, engine):
        call = making(engine, "nvfp4").inverse()
        for name, x in call.arguments.items():
            refuses(call, TypeError, f"^{name} .*list", **{name: [1]})
            refuses(call, TypeError, f"^{name} has dtype", **{name: x.half()})
            refuses(call, (TypeError, ValueError), f"^{name} ", **{name: None})
            refuses(call, ValueError, f"^{name} has shape", **{name: x.new_zeros(2, 2, 2, 2)})
        call = making(engine, "fp8_block").inverse()
        scales = call.arguments["scales"]
        refuses(call, TypeError, "^scales has dtype int32", scales=scales.int())
        refuses(call, TypeError, "^scales has dtype .*e4m3", scales=scales.to(torch.float8_e4m3fn))
        refuses(call, ValueError, "^tensor_scale ", tensor_scale=engine.floats(1))

    def test_packed_scales_with_gaps(self, engine):
        call = making(engine, "mxfp8", -1, "packed").inverse()
        refuses(call, ValueError, "^scales ", scales=call.arguments["scales"].repeat(2)[::2])

    def test_length(self, engine):
        call = making(engine, "mxfp4").inverse()
        for length in (-1, 68, 71):
            refuses(call, ValueError, "length", length=length)
        refuses(call, TypeError, "^length", length="70")

    def test_the_out_and_the_dtype_of_dequantize(self, engine):
        call = making(engine, "mxfp8").inverse()
        out = call.blank_outputs()["out"]
        refuses(call, ValueError, r"^out has shape.*\(40, 70\)", out=out[:, 1:])
        refuses(call, ValueError, "^out ", out=out[:1].expand_as(out))
        refuses(call, TypeError, "^out has dtype", out=out.int(), dtype=None)
        refuses(call, TypeError, "dtype", dtype=torch.float32)
        with pytest.raises(TypeError, match=r"^dtype"):
            call.run(dtype=torch.int32)

    @pytest.mark.parametrize("format", GGUF)
    def test_gguf_takes_whole_blocks_and_no_scales(self, engine, format):
        elements, size = GGUF[format]
        data = random_bytes(2, 2 * size).to(engine.device)
        with pytest.raises(ValueError, match=r"^data "):
            Quantized(data[:, 1:], format=format)
        with pytest.raises(ValueError, match=r"^length"):
            Quantized(data, format=format, length=2 * elements - 1)
        with pytest.raises(ValueError, match=r"^scales "):
            Quantized(data, data[:, :2], format=format)


@on_gpu
def test_a_tensor_on_another_device(engine):
    call = making(engine, "mxfp8", COLUMNS, "plain", [10, 40]).inverse()
    for name, x in (call.arguments | call.blank_outputs()).items():
        if name != "data":  # It sets the device.
            refuses(call, ValueError, f"^{name} is on cpu", **{name: x.cpu()})


def test_a_name_may_have_any_letter_case():
    x = values(2, 32)
    assert [instride.quantize(x, format.upper()).format for format in FORMATS] == list(FORMATS)
