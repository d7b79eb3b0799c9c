"""`quantize` and `Quantized` as Python sees them: frameworks, views, tracing and bad arguments."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from torch._inductor.utils import run_and_get_code

import instride
from frameworks.test_compile import fresh_compiler  # noqa: F401
from frameworks.test_numpy import each_type, randn, to_torch
from instride import Quantized, Unsupported, quantize
from instride._frameworks.torch import direct
from instride._operation import pack
from instride._reference.formats import SQUARES
from support.formats import buffers
from support.harness import Operators, engines, same_bits
from support.operators import operator_arguments

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:dynamo_pgo")

R, C = 131, 165
# Each way that the shapes of the buffers can follow from the arguments.
FORMS = {
    "rows": {"format": "mxfp8"},
    "packed-columns": {"format": "mxfp8_e5m2", "axis": -2, "scale_layout": "packed"},
    "nibble-columns": {"format": "mxfp4", "axis": -2},
    "packed-nibbles": {"format": "nvfp4", "scale_layout": "packed"},
    "squares": {"format": "fp8_block", "axis": SQUARES},
    "groups": {"format": "fp8_block", "axis": -2, "offsets": [3, 3, 40]},
    "packed-groups": {"format": "mxfp8", "axis": -2, "scale_layout": "packed", "offsets": [3, 40]},
}
each_form = pytest.mark.parametrize("form", FORMS)


def options_of(form, ints=torch.tensor):
    return {name: ints(x) if name == "offsets" else x for name, x in FORMS[form].items()}


def rewrap(q, **changes):
    names = "data", "scales", "format", "axis", "scale_layout", "tensor_scale", "offsets", "dtype"
    arguments = {name: getattr(q, name) for name in names}
    arguments["length"] = q.shape[-2 if q.axis == -2 else -1]
    return Quantized(**arguments | changes)


class TestNumPy:
    @each_form
    @each_type
    def test_gives_the_bits_of_pytorch(self, form, dtype):
        x = randn(R, C, dtype=dtype)
        ours = quantize(x, **options_of(form, np.array))
        theirs = quantize(to_torch(x), **options_of(form))
        values = ours.dequantize()
        assert ours.data.dtype == np.uint8 and ours.dtype == values.dtype == dtype
        assert same_bits(tuple(map(to_torch, buffers(ours))), buffers(theirs))
        assert same_bits(to_torch(values), theirs.dequantize())

    def test_reads_reversed_and_read_only_arrays(self):
        x = randn(8, 64)
        q = quantize(np.broadcast_to(x[::-1], x.shape), "mxfp8")
        data, scales = (np.broadcast_to(y[::-1], y.shape) for y in buffers(q))
        wrapped = Quantized(data, scales, format="mxfp8")
        assert wrapped.dtype == np.float32
        assert np.array_equal(wrapped.dequantize(), quantize(x, "mxfp8").dequantize())
        with pytest.raises(ValueError, match="data is read-only"):
            quantize(x, "mxfp8", out=wrapped)

    def test_wraps_the_float8_types(self):
        data = randn(4, 64, dtype=ml_dtypes.float8_e4m3fn)
        scales = np.full((4, 2), 0.25).astype(ml_dtypes.float8_e8m0fnu)
        q = Quantized(data, scales, format="mxfp8", axis=np.int64(-1), length=np.int64(64))
        assert q.data is data and q.scales is scales and type(q.shape[1]) is int
        assert np.array_equal(q.dequantize(np.float16), data.astype(np.float16) / 4)

    def test_refuses_four_bit_codes_that_take_a_byte_each(self):
        data = np.zeros((4, 16), ml_dtypes.float4_e2m1fn)
        with pytest.raises(TypeError, match=r"data .*dtype float4_e2m1fn"):
            Quantized(data, np.zeros((4, 1), np.uint8), format="mxfp4")


class TestWrapping:
    @pytest.mark.parametrize("exchange", [True, False])
    @pytest.mark.parametrize(
        ("format", "data_type", "scale_type"),
        [
            ("mxfp8", torch.float8_e4m3fn, torch.float8_e8m0fnu),
            ("mxfp8_e5m2", torch.float8_e5m2, torch.int8),
            ("nvfp4", torch.float4_e2m1fn_x2, torch.float8_e4m3fn),
            ("fp8_block", torch.int8, torch.float32),
        ],
    )
    def test_one_byte_types_are_used_in_place(
        self, engine, format, data_type, scale_type, exchange, monkeypatch
    ):
        if not exchange:
            monkeypatch.setattr(direct, "FRAMEWORK", direct.make_framework(exchange=None))
        x, y = engine.randn(2, 5, 160)
        q = quantize(x, format)
        data, scales = q.data.view(data_type), q.scales.view(scale_type)
        with Operators() as operators:
            wrapped = rewrap(q, data=data, scales=scales)
            assert quantize(y, format, out=wrapped, engine=engine.name) is wrapped
        workspace = instride.explain(quantize, y, format, engine=engine.name).workspace_bytes
        assert sum(size for _, size in operators.seen) == workspace
        assert wrapped.data is data and wrapped.scales is scales
        assert same_bits(buffers(q), buffers(quantize(y, format)))
        assert same_bits(wrapped.dequantize(engine=engine.name), q.dequantize())

    def test_only_codes_may_have_a_one_byte_type(self, cpu):
        with pytest.raises(TypeError, match=r"x has dtype torch\.float8_e4m3fn; values are"):
            quantize(cpu.randn(4, 32).to(torch.float8_e4m3fn), "mxfp8")

    @pytest.mark.parametrize(
        ("format", "size", "length"), [("MXFP4", 8, 16), ("Q8_0", 68, 64), ("q6_K", 210, 256)]
    )
    def test_the_defaults(self, format, size, length):
        data = torch.zeros(2, 3, size, dtype=torch.uint8)
        q = Quantized(data, data[..., :1] if format == "MXFP4" else None, format=format)
        assert (q.format, q.axis, q.scale_layout) == (format.lower(), -1, "plain")
        assert q.shape == q.dequantize().shape == (2, 3, length) and q.dtype == torch.float32

    def test_the_type_of_the_values(self, cpu):
        q = quantize(cpu.randn(4, 32), "mxfp8")
        exact = q.dequantize(torch.float32)
        assert same_bits(q.dequantize(), exact.bfloat16())
        assert same_bits(rewrap(q, dtype=torch.float16).dequantize(), exact.half())
        out = torch.empty(32, 4).T
        assert q.dequantize(out=out) is out and torch.equal(out, exact)

    def test_out_keeps_its_offsets_unless_they_are_replaced(self, cpu):
        x, options = cpu.randn(R, C), options_of("groups")
        q, moved = quantize(-x, **options), torch.tensor([1, 50, 129])
        quantize(x, "fp8_block", axis=-2, out=q)
        assert same_bits(buffers(q), buffers(quantize(x, **options)))
        options["offsets"] = moved
        assert quantize(x, **options, out=q).offsets is moved
        assert same_bits(buffers(q), buffers(quantize(x, **options)))

    def test_copies_and_pickles(self, cpu):
        q = quantize(cpu.randn(5, 33), "nvfp4")
        for other in (copy.deepcopy(q), pickle.loads(pickle.dumps(q))):
            assert other.data is not q.data and same_bits(other.dequantize(), q.dequantize())


class TestViews:
    @each_form
    def test_a_transpose_shares_its_buffers(self, engine, form):
        q = quantize(engine.randn(R, C), **options_of(form, engine.ints))
        assert q.shape == q.T.T.shape == (R, C) and q.T.shape == (C, R)
        assert q.T.axis == {-1: -2, -2: -1, SQUARES: SQUARES}[q.axis]
        assert [x.data_ptr() for x in buffers(q.T)] == [x.data_ptr() for x in buffers(q)]
        assert same_bits(q.T.dequantize(engine=engine.name), q.dequantize().T)

    @pytest.mark.parametrize("form", [form for form in FORMS if "groups" not in form])
    def test_a_stack(self, form):
        q = quantize(randn(2, R, C), **FORMS[form])
        assert q.mT.shape == (2, C, R)
        assert np.array_equal(q.mT.dequantize(), q.dequantize().swapaxes(1, 2))
        with pytest.raises(ValueError, match=r"stack \(2, 131, 165\); use mT"):
            _ = q.T

    def test_a_gguf_weight(self):
        data = torch.arange(3 * 36, dtype=torch.uint8).view(3, 36)
        q = Quantized(data, format="q4_0")
        assert q.T.shape == (64, 3) and same_bits(q.T.dequantize(), q.dequantize().T)

    def test_repr(self, cpu):
        assert repr(quantize(randn(2, 3, 5), "NVFP4")) == (
            "Quantized(format='nvfp4', shape=(2, 3, 5), axis=-1, dtype=float32, device='cpu')"
        )
        assert repr(quantize(cpu.randn(R, C), **options_of("packed-groups"))) == (
            "Quantized(format='mxfp8', shape=(131, 165), axis=-2, scale_layout='packed', groups=2, "
            "dtype=torch.bfloat16, device='cpu')"
        )


class TestPyTorch:
    def test_explain_allocates_nothing(self, engine):
        x = engine.randn(R, C)
        q = quantize(x, "nvfp4", engine=engine.name)
        with Operators() as operators:
            explanations = (
                instride.explain(quantize, x, "NVFP4", axis=-2, engine=engine.name),
                instride.explain(quantize, x, "nvfp4", out=q, engine=engine.name),
                instride.explain(q.dequantize, torch.float32, engine=engine.name),
            )
        assert operators.seen == [] and {e.engine for e in explanations} == {engine.name}

    @pytest.mark.parametrize("traced", [False, True])
    def test_results_carry_no_gradient(self, cpu, traced):
        def straight_through(x):
            q = quantize(x, "fp8_block")
            return x + (q.dequantize() - x.detach()), q.scales

        if traced:
            straight_through = torch.compile(straight_through, backend="aot_eager", fullgraph=True)
        x = cpu.randn(4, 32).requires_grad_()
        y, scales = straight_through(x)
        y.sum().backward()
        assert not scales.requires_grad and torch.equal(x.grad, torch.ones_like(x))

    def test_an_output_that_requires_grad_is_refused(self, cpu):
        q = quantize(cpu.randn(4, 32), "mxfp8")
        out = torch.zeros(4, 32, requires_grad=True) + 0
        with pytest.raises(Unsupported, match="out requires grad"):
            q.dequantize(out=out)
        assert not out.any()

    def test_autocast_leaves_x_alone(self, cpu):
        x = cpu.randn(R, C, dtype=torch.float32)
        with torch.autocast("cpu", torch.bfloat16):
            q = quantize(x, "fp8_block")
            assert q.dequantize().dtype == torch.float32
        assert same_bits(buffers(q), buffers(quantize(x, "fp8_block")))


class TestTracing:
    @pytest.mark.parametrize("engine", engines("cpu", "sm80"), indirect=True)
    @each_form
    def test_new_sizes_compile_nothing(self, engine, form):
        options = options_of(form, engine.ints)

        def function(x):
            q = quantize(x, **options)
            return q, rewrap(q.mT).dequantize(torch.float32)

        compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
        for index, shape in enumerate([(R, C), (256, 512), (641, 130)]):
            x = engine.randn(*shape)
            with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
                q, values = compiled(x)
            expected, expected_values = function(x)
            assert repr(q) == repr(expected)
            assert same_bits((*buffers(q), values), (*buffers(expected), expected_values))

    def test_a_quantized_argument(self, cpu):
        def function(q, x):
            return q.T.dequantize(), quantize(x, "nvfp4", out=q).dequantize()

        compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
        for index, shape in enumerate([(R, C), (70, 96)]):
            old, new = cpu.randn(*shape), cpu.randn(*shape)
            q, expected = quantize(old, "nvfp4"), quantize(old, "nvfp4")
            with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
                assert same_bits(compiled(q, new), function(expected, new))
            assert same_bits(buffers(q), buffers(expected))

    @pytest.mark.parametrize("engine", engines("cpu", "sm80"), indirect=True)
    def test_inductor_adds_no_copy(self, engine):
        def function(data, scales):
            values = Quantized(data, scales, format="mxfp8").dequantize()
            return buffers(quantize(values.mT, "nvfp4", scale_layout="packed"))

        q = quantize(engine.randn(2, R, C), "mxfp8")
        inputs = q.data.view(torch.float8_e4m3fn), q.scales.view(torch.float8_e8m0fnu)
        compiled = torch.compile(function, fullgraph=True, dynamic=True)
        results, (program,) = run_and_get_code(compiled, *inputs)
        assert same_bits(results, function(*inputs))
        assert "cpp_fused" not in program and "triton_poi_" not in program

    @pytest.mark.parametrize("strict", [False, True])
    def test_export(self, cpu, strict):
        class RoundTrip(torch.nn.Module):
            def forward(self, x):
                return rewrap(quantize(x, "mxfp4")).dequantize()

        x = cpu.randn(R, C)
        program = torch.export.export(RoundTrip(), (x,), strict=strict)
        assert same_bits(program.module()(x), RoundTrip()(x))

    @each_form
    def test_foreseen_buffers_are_the_real_ones(self, cpu, form):
        x = cpu.randn(*(() if "groups" in form else (2,)), 256, C)
        arguments = {"x": x, **options_of(form)}
        for operator, packed in (
            (torch.ops.instride.quantize, pack(quantize, arguments)),
            (
                torch.ops.instride.dequantize,
                pack(Quantized.dequantize, {"self": quantize(**arguments).mT}),
            ),
        ):
            flat = operator_arguments(*packed)
            torch.library.opcheck(operator.default, flat, test_utils="test_faketensor")

    def test_bad_buffers_are_refused_when_the_program_runs(self, cpu):
        @torch.compile(backend="aot_eager", fullgraph=True)
        def function(data, scales):
            return Quantized(data, scales, format="mxfp8").dequantize()

        q = quantize(cpu.randn(4, 64), "mxfp8")
        with pytest.raises(ValueError, match=r"scales has shape \(4, 1\).*\(4, 2\)"):
            function(q.data, q.scales[:, :1])


def zero_bytes(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


# fmt: off
BAD_OPTIONS = [
    (Unsupported, "format is 'Q7_K'; the known formats are mxfp8, .*iq4_nl", {"format": "Q7_K"}),
    (TypeError, "format must be a string, not NoneType", {"format": None}),
    (ValueError, r"axis is 0; it must be -1, -2 or \(-2, -1\)", {"axis": 0}),
    (ValueError, r"axis is \(-1, -2\)", {"axis": (-1, -2)}),
    (TypeError, "axis must be an int or a tuple, not float", {"axis": -1.0}),
    (ValueError, "scale_layout is 'flat'; it must be one of 'plain', ", {"scale_layout": "flat"}),
    (TypeError, "scale_layout must be a string", {"scale_layout": None}),
    (TypeError, r"offsets must be a torch\.Tensor.*not list", {"axis": -2, "offsets": [2, 4]}),
]
BAD_CALLS = [
    (TypeError, r"x must be a torch\.Tensor or .*, not list", {"x": [[1.0]]}),
    (ValueError, r"x has shape \(64,\)", {"x": torch.zeros(64)}),
    (Unsupported, "format is q8_0.*not made", {"format": "q8_0"}),
    (ValueError, "engine is 'gpu'", {"engine": "gpu"}),
    (TypeError, "out must be a Quantized, not Tensor", {"out": zero_bytes(4, 64)}),
]
BAD_WRAPS = [
    (TypeError, r"data must be a torch\.Tensor or .*, not bytes", {"data": b"0"}),
    (TypeError, r"data has dtype torch\.int16; quantised data is",
     {"data": zero_bytes(4, 64).short()}),
    (TypeError, "data has dtype bool", {"data": zero_bytes(4, 64).bool()}),
    (ValueError, r"data has shape \(64,\)", {"data": zero_bytes(64)}),
    (TypeError, r"scales must be a torch\.Tensor.*not numpy", {"scales": zero_bytes(4, 2).numpy()}),
    (ValueError, "scales is missing", {"scales": None}),
    (ValueError, r"scales has shape \(4, 3\).*\(4, 2\)", {"scales": zero_bytes(4, 3)}),
    (ValueError, "511 bytes.*must have 512", {"scales": zero_bytes(511), "scale_layout": "packed"}),
    (ValueError, "tensor_scale is missing", {"format": "nvfp4", "scales": zero_bytes(4, 8)}),
    (ValueError, r"data has shape \(4, 64\).*length of 63 takes 63", {"length": 63}),
    (ValueError, "length is -1", {"length": -1}),
    (Unsupported, "elements in a line; the limit is", {"length": 2**70}),
    (TypeError, "length must be an integer", {"length": 64.0}),
    (TypeError, "dtype must be a dtype of this call's framework", {"dtype": np.float32}),
    (TypeError, "dtype is float64", {"dtype": torch.float64}),
]
# fmt: on


class TestBadArguments:
    @pytest.mark.parametrize(("error", "pattern", "changes"), BAD_OPTIONS + BAD_CALLS)
    def test_quantize(self, error, pattern, changes):
        arguments = {"x": torch.zeros(4, 64), "format": "mxfp8"} | changes
        with pytest.raises(error, match=pattern):
            quantize(**arguments)
        with pytest.raises(error, match=pattern):
            instride.explain(quantize, **arguments)

    @pytest.mark.parametrize(("error", "pattern", "changes"), BAD_OPTIONS + BAD_WRAPS)
    def test_wrapping(self, error, pattern, changes):
        with pytest.raises(error, match=pattern):
            Quantized(
                **{"data": zero_bytes(4, 64), "scales": zero_bytes(4, 2), "format": "mxfp8"}
                | changes
            )

    @pytest.mark.parametrize(
        ("pattern", "changes"),
        [
            ("out has format 'mxfp4', but format is 'nvfp4'", {"format": "nvfp4"}),
            ("out has axis -1, but axis is -2", {"axis": -2}),
            ("out has scale_layout 'plain', but", {"scale_layout": "packed"}),
            (r"x has shape \(4, 63\)", {"x": torch.ones(4, 63)}),
        ],
    )
    def test_an_out_that_does_not_match(self, pattern, changes):
        out = Quantized(zero_bytes(4, 32), zero_bytes(4, 2), format="mxfp4")
        with pytest.raises(ValueError, match=pattern):
            quantize(**{"x": torch.ones(4, 64), "format": "mxfp4"} | changes, out=out)
        assert not out.data.any() and not out.scales.any()

    def test_a_dtype_that_is_not_that_of_out(self):
        q, out = quantize(torch.ones(4, 64), "mxfp8"), torch.zeros(4, 64)
        with pytest.raises(TypeError, match="out has dtype float32, but dtype is float16"):
            q.dequantize(torch.float16, out=out)
        assert not out.any()

    def test_only_an_operand_may_be_quantised(self):
        q = quantize(torch.ones(4, 32), "mxfp8")
        with pytest.raises(TypeError, match=r"x must be a torch\.Tensor.*not instride\.Quantized"):
            quantize(q, "mxfp8")
        with pytest.raises(TypeError, match=r"out must be a torch\.Tensor.*instride\.Quantized"):
            instride.matmul(q, torch.ones(32, 32), out=q)
