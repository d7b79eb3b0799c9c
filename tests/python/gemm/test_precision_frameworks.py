"""GEMMs of quantised operands as Python sees them: types, weights, autograd and tracing."""

import copy
import gc
import inspect
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import instride
from frameworks.test_compile import fresh_compiler  # noqa: F401
from frameworks.test_numpy import each_type, randn, to_torch
from gemm.test_autograd import (
    ALLOCATIONS,
    ENDS,
    FORMS,
    MLPS,
    H,
    M,
    N,
    formula,
    gradients,
    leaves,
    make,
    saved_by,
)
from gemm.test_compile import layer_inputs, step
from instride import Quantized, QuantizedWeight, Unsupported, quantize, quantize_weight
from instride._operation import OPERATIONS, pack
from instride._reference.formats import SQUARES
from support.formats import buffers
from support.harness import Operators, engines, same_bits
from support.observers import record_operations
from support.operators import operator_arguments

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.script", "ignore:dynamo_pgo", "ignore::instride.LayoutWarning"
)

G = len(ENDS)
WEIGHTS = ("b", "w", "w1", "w2")
WEIGHTED = [form for form in FORMS if form != "weight_gradient"]
each_precision = pytest.mark.parametrize("precision", ["mxfp8", "fp8_block"])


def with_weights(inputs, convert):
    return {name: convert(x) if name in WEIGHTS else x for name, x in inputs.items()}


def results(engine, function, arguments, inputs):
    out = function(**arguments)
    return out.detach(), *gradients(engine, out, inputs)


def copies_like(x, offsets, format="mxfp8"):
    zeros = torch.zeros_like(x)
    return quantize(zeros, format), quantize(zeros, format, axis=-2, offsets=offsets)


class TestTypes:
    @pytest.mark.parametrize(
        ("a", "b", "expected"),
        [
            (torch.float32, torch.float16, torch.float16),
            (torch.float16, torch.bfloat16, torch.float16),
            (torch.float32, torch.float32, None),
        ],
    )
    def test_with_no_plain_operand(self, engine, a, b, expected):
        a = quantize(engine.randn(8, 64).to(a), "mxfp8")
        b = quantize(engine.randn(16, 64).to(b), "mxfp8").T
        expected = expected or (torch.float32 if engine.name == "cpu" else torch.bfloat16)
        compiled = torch.compile(
            lambda a, b: instride.matmul(a, b) * 2, backend="aot_eager", fullgraph=True
        )
        assert instride.matmul(a, b).dtype == compiled(a, b).dtype == expected

    def test_a_plain_operand_decides(self, cpu):
        x, q = cpu.randn(64, 64, dtype=torch.float16), quantize(cpu.randn(64, 64), "mxfp8")
        assert instride.matmul(x, q).dtype == instride.matmul(q, x).dtype == torch.float16
        assert instride.matmul(q, x, out_dtype=torch.float32).dtype == torch.float32

    def test_autocast_sets_the_type_and_leaves_a_float32_weight(self, engine):
        w = engine.randn(H, N, dtype=torch.float32).requires_grad_()
        x, weight = engine.randn(M, H, dtype=torch.float32), quantize_weight(w, "mxfp8")
        with torch.autocast(engine.device.type, torch.float16), Operators() as operators:
            out = instride.matmul(quantize(x, "mxfp8"), weight)
        assert out.dtype == torch.float16 and weight.dtype == torch.float32
        assert {name for name, _ in operators.seen} <= ALLOCATIONS
        out.backward(torch.ones_like(out))
        sums = quantize(x, "mxfp8").dequantize().sum(0)
        torch.testing.assert_close(w.grad, sums[:, None].expand(H, N), rtol=1e-4, atol=1e-3)


class TestNumPy:
    @each_type
    @each_precision
    def test_gives_the_bits_of_pytorch(self, dtype, precision):
        def run(x, w1, w2, offsets, c):
            w1 = quantize_weight(w1.swapaxes(1, 2), precision)
            rest = w1, quantize(w2, "nvfp4", axis=-2), offsets
            y = instride.grouped_mlp(quantize(x, precision), *rest, c=c, precision=precision)
            return y, *instride.grouped_mlp_backward(y, x, *rest, c, precision=precision)

        shapes = (M, H), (G, 2 * N, H), (G, N, H), (M, 2 * N)
        x, w1, w2, c = (randn(*shape, dtype=np.float32) / 8 for shape in shapes)
        arrays = *(y.astype(dtype) for y in (x, w1, w2)), np.array(ENDS), c.astype(dtype)
        expected = run(*(to_torch(y.copy()) for y in arrays))
        found = run(*arrays)
        assert same_bits(tuple(map(to_torch, found)), expected)
        assert found[2].swapaxes(1, 2).flags.c_contiguous and found[3].flags.c_contiguous

    def test_copies(self):
        x, w1, offsets = randn(M, H), randn(G, H, 2 * N), np.array(ENDS)
        rows = quantize(np.zeros((M, N), np.float32), "mxfp8")
        a = instride.grouped_glu(x, w1, offsets, a_copies=[rows, None])
        assert all(map(np.array_equal, buffers(rows), buffers(quantize(a, "mxfp8"))))
        rows.scales.flags.writeable = False
        with pytest.raises(ValueError, match=r"a_copies\.rows\.scales is read-only"):
            instride.grouped_glu(x, w1, offsets, a_copies=(rows, None))


class TestWeights:
    @pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4", "fp8_block"])
    @pytest.mark.parametrize("by_columns", [False, True])
    @pytest.mark.parametrize("shape", [(2, 256, 512), (131, 165)])
    def test_copies_have_the_bits_of_quantize_in_aligned_rows(self, cpu, format, by_columns, shape):
        w = cpu.randn(*shape)
        w = w.mT.contiguous().mT if by_columns else w
        weight = quantize_weight(w, format.upper())
        assert weight.weight is w and weight.shape == shape
        for q, axis in ((weight.forward, -2), (weight.backward, -1)):
            inner = axis if format == "fp8_block" else -2 if by_columns else -1
            assert q.data.stride(inner) == 1 and q.data.stride(-3 - inner) % 128 == 0
            expected = quantize(w, format, axis=SQUARES if format == "fp8_block" else axis)
            assert repr(q) == repr(expected) and same_bits(buffers(q), buffers(expected))

    def test_update_fills_the_same_buffers(self, engine):
        w = engine.randn(G, 40, H).mT.requires_grad_()
        weight = quantize_weight(w, "nvfp4", scale_layout="packed")
        held = *buffers(weight.forward), *buffers(weight.backward)
        w.detach().copy_(engine.randn(G, H, 40))
        assert weight.update() is weight
        new = quantize_weight(w, "nvfp4", scale_layout="packed")
        assert same_bits(held, (*buffers(new.forward), *buffers(new.backward)))

    def test_a_transpose_is_the_weight_of_the_transpose(self, cpu):
        w = cpu.randn(G, N, H)
        view, expected = quantize_weight(w, "mxfp8").mT, quantize_weight(w.mT, "mxfp8")
        assert repr(view) == repr(expected) and view.weight.stride() == w.mT.stride()
        assert same_bits(buffers(view.forward), buffers(expected.forward))
        with pytest.raises(ValueError, match="use mT"):
            _ = view.T

    def test_copies_and_pickles(self, cpu):
        x, weight = cpu.randn(4, H), quantize_weight(cpu.randn(H, N), "mxfp8")
        for other in (copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))):
            assert same_bits(instride.matmul(x, other), instride.matmul(x, weight))

    def test_bad_arguments(self, cpu):
        w = cpu.randn(H, N)
        q = quantize(w, "mxfp8")
        for error, pattern, call in (
            (TypeError, "forward must be a Quantized, not Tensor", lambda: QuantizedWeight(w, w)),
            (TypeError, "backward must be a Quantized or None", lambda: QuantizedWeight(w, q, w)),
            (TypeError, "weight must be a tensor or None", lambda: QuantizedWeight(q, q)),
            (TypeError, "weight must be a torch.Tensor", lambda: QuantizedWeight([], q)),
            (TypeError, "different frameworks", lambda: QuantizedWeight(randn(H, N), q)),
            (ValueError, r"backward has shape \(32, 64\)", lambda: QuantizedWeight(w, q, q.T)),
            (ValueError, "weight is None", QuantizedWeight(None, q).update),
            (TypeError, "w must be a tensor", lambda: quantize_weight(q, "mxfp8")),
            (ValueError, r"w has shape \(32,\)", lambda: quantize_weight(w[0], "mxfp8")),
            (Unsupported, "q4_0.*not made", lambda: quantize_weight(w, "q4_0")),
        ):
            with pytest.raises(error, match=pattern):
                call()


class TestAutograd:
    @each_precision
    @pytest.mark.parametrize("form", FORMS)
    def test_gradients_in_a_precision_are_near_those_of_pytorch(self, cpu, form, precision):
        function, inputs, rest = make(cpu, form, torch.float32)
        inputs = leaves(inputs)
        found = results(cpu, function, inputs | rest | {"precision": precision}, inputs)
        exact = results(cpu, lambda **t: formula(form, t), inputs | rest, inputs)
        errors = [(x - y).norm() / y.norm() for x, y in zip(found, exact, strict=True)]
        # One E4M3 rounding has a relative error of about 0.026.
        assert all(0.02 < error < 0.1 for error in errors[:3]) and max(errors) < 0.1

    @each_precision
    @pytest.mark.parametrize("form", MLPS)
    def test_gives_the_bits_of_the_explicit_backward(self, engine, form, precision):
        function, inputs, rest = make(engine, form)
        rest["precision"], tracked = precision, leaves(inputs, ["x", "w1", "w2"])
        c, dout = engine.randn(M * (2 if form == "moe" else 1), 2 * N), engine.randn(M, H)
        out = function(**tracked, **rest, c=c)
        expected = getattr(instride, form + "_backward")(dout, c=c, **inputs, **rest)
        assert same_bits(torch.autograd.grad(out, list(tracked.values())[:3], dout), expected)

    def test_the_gradient_of_a_dense_result_is_not_given_squares(self, cpu):
        a, b = cpu.randn(200, H), cpu.randn(H, N).requires_grad_()
        dout = cpu.randn(200, N) * 2.0 ** -torch.arange(N).bfloat16()
        instride.matmul(a, b, precision="FP8_block").backward(dout)
        a, dout = (quantize(x, "fp8_block", axis=-2) for x in (a, dout))
        assert same_bits(b.grad, instride.matmul(a.T, dout))

    @each_precision
    @pytest.mark.parametrize("form", WEIGHTED)
    def test_a_quantized_weight_gives_the_bits_of_a_plain_one(self, engine, form, precision):
        function, inputs, rest = make(engine, form)
        inputs, rest = leaves(inputs), rest | {"precision": precision}
        reused = with_weights(inputs, lambda w: quantize_weight(w, precision))
        found = results(engine, function, reused | rest, inputs)
        assert same_bits(found, results(engine, function, inputs | rest, inputs))
        assert [x.stride() for x in found[1:]] == [x.stride() for x in inputs.values()]

    @pytest.mark.parametrize("form", FORMS)
    @pytest.mark.parametrize("wrap", [lambda q: q, lambda q: QuantizedWeight(None, q)])
    def test_backward_reads_a_frozen_weight_as_it_is(self, cpu, form, wrap):
        function, inputs, rest = make(cpu, form, torch.float32)
        frozen = with_weights(inputs, lambda w: quantize(w, "mxfp4", axis=-2))
        tracked = leaves({name: x for name, x in inputs.items() if name not in WEIGHTS})
        found, expected = (
            results(cpu, function, with_weights(frozen, convert) | tracked | rest, tracked)
            for convert in (wrap, Quantized.dequantize)
        )
        torch.testing.assert_close(found, expected)

    @pytest.mark.parametrize("form", FORMS)
    def test_weights_have_gradients_against_a_quantised_input(self, cpu, form):
        function, inputs, rest = make(cpu, form, torch.float32)
        first = next(iter(inputs))
        q, inputs = quantize(inputs.pop(first), "mxfp8"), leaves(inputs)
        found, expected = (
            results(cpu, function, {first: x} | inputs | rest, inputs) for x in (q, q.dequantize())
        )
        torch.testing.assert_close(found, expected)

    def test_a_float32_result_against_a_weight_of_another_type(self, cpu):
        a, q = cpu.randn(M, H).requires_grad_(), quantize(cpu.randn(H, N).float(), "mxfp8")
        dout = cpu.randn(M, N)
        out = instride.matmul(a, q, out_dtype=torch.float32)
        assert a.data_ptr() not in [x.data_ptr() for x in saved_by(instride.matmul, a=a, b=q)]
        out.backward(dout.float())
        assert same_bits(a.grad, instride.matmul(dout, q.T))

    @pytest.mark.parametrize("form", MLPS)
    @pytest.mark.parametrize("reused", [False, True])
    def test_an_mlp_is_two_calls_that_keep_only_c(self, engine, form, reused, monkeypatch):
        function, inputs, rest = make(engine, form)
        inputs, dout = leaves(inputs), engine.randn(M, H)
        held = [x for x in (inputs | rest).values() if torch.is_tensor(x)]
        if reused:
            inputs = with_weights(inputs, lambda w: quantize_weight(w, "mxfp8"))
            for weight in (inputs["w1"], inputs["w2"]):
                held += [*buffers(weight.forward), *buffers(weight.backward)]
        arguments, addresses = inputs | rest | {"precision": "mxfp8"}, {x.data_ptr() for x in held}
        new = [x.shape for x in saved_by(function, **arguments) if x.data_ptr() not in addresses]
        assert new == [(M * (2 if form == "moe" else 1), 2 * N)]

        calls = record_operations(monkeypatch)
        with Operators() as operators:
            function(**arguments).backward(dout)
        assert calls == [form, form + "_backward"]
        assert {name for name, _ in operators.seen} <= ALLOCATIONS | {"detach"}

    def test_an_update_before_backward_is_an_error(self, cpu):
        weight = quantize_weight(cpu.randn(H, N), "mxfp8")
        loss = instride.matmul(cpu.randn(M, H).requires_grad_(), weight).sum()
        weight.update()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    @pytest.mark.parametrize("form", FORMS[:2] + MLPS)
    def test_a_4_bit_precision_has_no_backward(self, cpu, form):
        function, inputs, rest = make(cpu, form)
        loss = function(**leaves(inputs), **rest, precision="nvfp4").sum()
        with pytest.raises(Unsupported, match="precision is nvfp4"):
            loss.backward()

    def test_blocks_that_restart_have_no_backward(self, cpu):
        function, inputs, rest = make(cpu, "weight_gradient")
        w = quantize(inputs["w"], "mxfp8", axis=-2, offsets=rest["offsets"])
        loss = function(inputs["a"].requires_grad_(), w, **rest).sum()
        with pytest.raises(Unsupported, match="blocks that restart at each group"):
            loss.backward()

    def test_checkpointing_frees_a_quantised_input(self, cpu):
        x, w, kept = cpu.randn(M, H), cpu.randn(H, N).requires_grad_(), []

        def layer(w):
            q = quantize(x, "mxfp8")
            kept.append(weakref.ref(q.data))
            return instride.matmul(q, w)

        out = checkpoint(layer, w, use_reentrant=False)
        gc.collect()
        assert kept[0]() is None
        assert same_bits(gradients(cpu, out, {"w": w}), gradients(cpu, layer(w), {"w": w}))


class TestArguments:
    def test_copies_are_filled_and_marked_as_written(self, engine):
        _, t, rest = make(engine, "grouped_mlp")
        c, a = engine.randn(M, 2 * N), engine.randn(M, N)
        pairs = [copies_like(x, rest["offsets"]) for x in (a, c, a)]
        versions = [q.scales._version for pair in pairs for q in pair]
        x = t["x"].requires_grad_()
        first = instride.grouped_glu(x, t["w1"], c=c, a_copies=pairs[0], **rest)
        dc = instride.grouped_glu_backward(
            x, t["w2"], c=c, a=a, dc_copies=pairs[1], a_copies=pairs[2], **rest
        )
        for y, (rows, columns) in zip((first, dc, a), pairs, strict=True):
            expected = quantize(y, "mxfp8"), quantize(y, "mxfp8", axis=-2, offsets=rest["offsets"])
            assert same_bits(buffers(rows) + buffers(columns), sum(map(buffers, expected), ()))
        assert [q.scales._version - 1 for pair in pairs for q in pair] == versions

    def test_explain_allocates_nothing(self, engine):
        function, inputs, rest = make(engine, "moe")
        inputs = leaves(inputs)
        reused = with_weights(inputs, lambda w: quantize_weight(w, "mxfp8"))
        with Operators() as operators:
            sizes = [
                instride.explain(function, **t, **rest, precision=precision).workspace_bytes
                for t, precision in ((reused, "mxfp8"), (inputs, "mxfp8"))
            ]
        assert operators.seen == [] and sizes[1] - sizes[0] >= inputs["w1"].numel()

    @pytest.mark.parametrize(
        "name", [name for name, op in OPERATIONS.items() if "precision" in op.options]
    )
    def test_a_bad_precision_is_named(self, cpu, name):
        _, t, rest = make(cpu, "grouped_mlp")
        t |= {"a": t["x"], "b": t["w1"][0], "w": t["w1"], "dout": t["x"], "c": cpu.randn(M, 2 * N)}
        t |= {"offsets": rest["offsets"], "expert_ids": cpu.ints([[0]] * M), "expert_weights": None}
        function = getattr(instride, name)
        parameters = inspect.signature(function).parameters.values()
        arguments = [t[p.name] for p in parameters if p.default is p.empty]
        for error, pattern, precision in (
            (Unsupported, "precision is 'fp6'; the known formats are mxfp8, ", "fp6"),
            (TypeError, "precision must be a string", torch.float8_e4m3fn),
            (ValueError, "precision is q4_k", "Q4_K"),
        ):
            with pytest.raises(error, match=pattern):
                function(*arguments, precision=precision)

    def test_bad_parts_are_named(self, cpu):
        _, t, rest = make(cpu, "grouped_mlp")
        x, w, offsets = t["x"], t["w1"], rest["offsets"]
        foreign, spoilt = quantize(randn(G, H, N), "mxfp8"), quantize(w, "mxfp8")
        spoilt.scales = spoilt.scales[:, 1:]
        with pytest.raises(TypeError, match=r"w\.data must be a torch\.Tensor.*numpy"):
            instride.grouped_matmul(x, foreign, offsets)
        with pytest.raises(ValueError, match=r"w\.scales has shape \(3, 63, 2\).*\(3, 64, 2\)"):
            instride.grouped_matmul(x, spoilt, offsets)
        for error, pattern, copies in (
            (TypeError, r"a_copies must be a pair \(rows, columns\)", spoilt),
            (ValueError, r"a_copies is \(None,\); it must be a pair", (None,)),
            (TypeError, r"a_copies\.columns must be a Quantized, not torch\.Tensor", (None, x)),
        ):
            with pytest.raises(error, match=pattern):
                instride.grouped_glu(x, w, offsets, a_copies=copies)


def layers(x, w1, w2, b1, probs, offsets, ids):
    """Every kind of quantised argument, made inside the function."""
    weight, frozen = quantize_weight(w1, "mxfp8"), quantize(w2, "nvfp4", axis=-2)
    y = instride.grouped_mlp(x, weight, w2, offsets, probs=probs, b1=b1, precision="mxfp8")
    y = instride.grouped_matmul(instride.moe(y, w1, frozen, ids, None), weight, offsets, bias=b1)
    z = instride.matmul(quantize(x, "fp8_block"), w2[0].T, precision="fp8_block")
    return y, z


class TestTracing:
    @pytest.mark.parametrize("engine", engines("cpu", "sm90"), indirect=True)
    def test_new_row_counts_compile_nothing(self, engine):
        compiled = torch.compile(layers, backend="aot_eager", fullgraph=True, dynamic=True)
        for index, rows in enumerate([37, 130, 9]):
            inputs = layer_inputs(engine, rows)
            with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
                found = step(compiled, *inputs)
            assert same_bits(found, step(layers, *inputs))

    @pytest.mark.parametrize("engine", engines("cpu", "sm90"), indirect=True)
    def test_inductor_reads_a_weight_from_outside_with_no_copy(self, engine):
        _, w1, w2, *_ = layer_inputs(engine, 9)
        w1, w2 = w1.mT.requires_grad_(), w2.mT.requires_grad_()
        weights = quantize_weight(w1, "fp8_block"), quantize_weight(w2, "fp8_block")

        def model(x, offsets):
            first, second = weights
            return (instride.grouped_mlp(x, first.mT, second.mT, offsets, precision="fp8_block"),)

        def train(function, rows):
            w1.grad = w2.grad = None
            x, offsets = type(engine)(engine.name).randn(rows, H), engine.ints([2, 2, rows])
            return *step(function, x, offsets), w1.grad, w2.grad

        compiled = torch.compile(model, fullgraph=True, dynamic=True)
        _, programs = run_and_get_code(train, compiled, 37)
        assert len(programs) == 2
        for kernel in ("cpp_fused", "triton_poi_", "empty_strided_cpu(", "empty_strided_cuda("):
            assert not any(kernel in program for program in programs)
        for weight in weights:
            weight.weight.detach().neg_()
            weight.update()
        with torch.compiler.set_stance("fail_on_recompile"):
            found = train(compiled, 90)
        assert same_bits(found, train(model, 90))

    @each_precision
    def test_copies_and_the_explicit_backward(self, cpu, precision):
        def function(x, w1, w2, b1, probs, offsets, ids):
            c, a = x.new_zeros(x.shape[0], w1.shape[2]), x.new_zeros(x.shape[0], w2.shape[1])
            (rows, columns), (dc, _) = (copies_like(y, offsets, precision) for y in (a, c))
            w1, q = quantize_weight(w1.float(), precision), quantize(x, precision)
            instride.grouped_glu(q, w1, offsets, c=c, a_copies=(rows, None))
            instride.grouped_glu_backward(
                q, w2, offsets, c, dc_copies=(dc, None), a_copies=(None, columns)
            )
            dw2 = instride.grouped_matmul(columns.T, x, offsets, precision=precision)
            found = instride.grouped_mlp_backward(x, q, w1, quantize(w2, precision), offsets, c)
            return *buffers(rows), *buffers(dc), dw2, *found

        inputs = layer_inputs(cpu, 9)
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
        assert same_bits(compiled(*inputs), function(*inputs))

    def test_a_weight_is_wrapped_updated_and_returned(self, cpu):
        def function(w, forward, backward):
            return QuantizedWeight(w, forward, backward).update().T

        w, old = cpu.randn(H, N), quantize_weight(cpu.randn(H, N), "nvfp4")
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
        new, expected = compiled(w, old.forward, old.backward).T, quantize_weight(w, "nvfp4")
        for weight in (old, new):
            assert same_bits(buffers(weight.forward), buffers(expected.forward))
            assert same_bits(buffers(weight.backward), buffers(expected.backward))

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
    def test_autocast(self, cpu, dtype):
        def function(x, w):
            with torch.autocast("cpu", torch.bfloat16):
                return (instride.matmul(x, quantize_weight(w, "mxfp8"), precision="mxfp8"),)

        inputs = cpu.randn(9, H).float(), cpu.randn(H, N).to(dtype)
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
        assert same_bits(step(compiled, *inputs), step(function, *inputs))

    @pytest.mark.parametrize("strict", [False, True])
    def test_export(self, cpu, strict):
        class Layers(torch.nn.Module):
            def forward(self, *inputs):
                return layers(*inputs)

        inputs = layer_inputs(cpu, 9)
        program = torch.export.export(Layers(), inputs, strict=strict)
        assert same_bits(step(program.module(), *inputs), step(layers, *inputs))

    @pytest.mark.parametrize("name", ["grouped_mlp", "grouped_mlp_backward", "grouped_glu"])
    def test_foreseen_results_are_the_real_ones(self, cpu, name):
        _, t, rest = make(cpu, "grouped_mlp")
        t |= {"dout": t["x"], "c": cpu.randn(M, 2 * N), "x": quantize(t["x"], "nvfp4")}
        t |= {"w1": quantize_weight(t["w1"].float(), "mxfp4"), "w2": quantize(t["w2"], "mxfp8")}
        t["a_copies"] = quantize(cpu.randn(M, N), "fp8_block"), None
        arguments = operator_arguments(*pack(getattr(instride, name), t | rest))
        operator = getattr(torch.ops.instride, name).default
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))
