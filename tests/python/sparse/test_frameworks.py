"""The sparse family as Python sees it: autograd, autocast, tracing, NumPy and `explain`."""

import inspect
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from torch._inductor.utils import run_and_get_code

import instride
from frameworks.test_compile import compiles_once, fresh_compiler, step  # noqa: F401
from frameworks.test_numpy import to_torch
from instride import Quantized, Unsupported, quantize
from instride._operation import OPERATIONS, pack
from support.harness import NAN, Operators, blank_like, embed, engines, same_bits
from support.observers import capture, deterministic_algorithms, record_option
from support.operators import operator_arguments

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:dynamo_pgo")

T, S, K = 9, 21, 6

# Each differentiable function, and the inputs that get a gradient.
PRIMALS = {
    "sparse_attention": ("q", "kv", "sinks"),
    "indexer_scores": ("q", "k", "weights"),
    "indexer_loss": ("index_q", "index_k", "weights"),
}
FORWARD = [*PRIMALS, "topk", "indexer_topk"]
ALL = FORWARD + [name + "_backward" for name in PRIMALS]

each_derivative = pytest.mark.parametrize("name", PRIMALS)
each_function = pytest.mark.parametrize("name", ALL)


def model(e, rows=T, keys=S, dtype=torch.bfloat16):
    """index_q, index_k, weights, q, kv, sinks and ends. The first rows have fewer than K keys."""
    shapes = (rows, 4, 128), (keys, 128), (rows, 4), (rows, 3, 576), (keys, 576), (3,)
    ends = e.ints([row * keys // (rows - 1) for row in range(rows)])
    return *(e.randn(*shape, dtype=dtype) for shape in shapes), ends


def arguments_of(e, name, dtype=torch.bfloat16):
    """Those of the function `name`, with no option at its default."""
    if name.endswith("_backward"):
        forward = name.removesuffix("_backward")
        return for_backward(e, forward, arguments_of(e, forward, dtype))
    index_q, index_k, weights, q, kv, sinks, ends = model(e, dtype=dtype)
    indexer = {"q": index_q, "k": index_k, "weights": weights, "scale": 0.125}
    indexer |= {"starts": ends // 4, "ends": ends}
    indices = e.ints([[(row + 5 * slot) % (S + 1) - 1 for slot in range(K)] for row in range(T)])
    slots = {"indices": indices, "lengths": ends // 2}
    attention = {"q": q, "kv": kv, "scale": 0.03, **slots}
    if name == "indexer_loss":
        _, lse = instride.sparse_attention(**attention, return_lse=True)
        own = attention | {"index_q": index_q, "index_k": index_k, "weights": weights, "lse": lse}
        own |= {"scale": 0.125, "attention_scale": 0.03}
    else:
        own = {
            "sparse_attention": attention | {"sinks": sinks},
            "indexer_scores": indexer,
            "indexer_topk": indexer | {"count": K},
            "topk": {"scores": e.randn(T, S, dtype=dtype), "k": K, "lengths": ends},
        }[name]
    return own | {"engine": e.name} | ({"deterministic": True} if name in PRIMALS else {})


def for_backward(e, name, arguments):
    """Adds what the explicit backward of `name` needs."""
    if name == "sparse_attention":
        out, lse = instride.sparse_attention(**arguments, return_lse=True)
        return arguments | {"out": out, "lse": lse, "dout": e.randn(*out.shape, dtype=out.dtype)}
    if name == "indexer_scores":
        return arguments | {"dscores": e.randn(T, S, dtype=torch.float32)}
    return arguments | {"dloss": e.floats(-2.5)}


def upstream(arguments):
    return next(arguments[name] for name in ("dout", "dscores", "dloss") if name in arguments)


def call(name, arguments):
    """The results, as a tuple."""
    results = getattr(instride, name)(**arguments)
    return results if isinstance(results, tuple) else (results,)


def with_leaves(arguments, names):
    return arguments | {name: arguments[name].detach().requires_grad_() for name in names}


def training_step(index_q, index_k, weights, q, kv, sinks, ends, engine=None):
    indexer, options = (index_q, index_k, weights), {"deterministic": True, "engine": engine}
    _, indices = instride.indexer_topk(*indexer, K, ends=ends, scale=0.125, engine=engine)
    out, lse = instride.sparse_attention(q, kv, indices, sinks=sinks, return_lse=True, **options)
    return out, instride.indexer_loss(*indexer, q, kv, lse, indices=indices, scale=0.125, **options)


def best_scores(index_q, index_k, weights, ends):
    scores = instride.indexer_scores(index_q, index_k, weights, ends=ends, deterministic=True)
    return instride.topk(scores, K, lengths=ends)[:1]


class TestAutograd:
    @each_derivative
    def test_gives_the_bits_of_the_explicit_backward(self, engine, name):
        arguments = arguments_of(engine, name)
        explicit = for_backward(engine, name, arguments)
        expected = call(name + "_backward", explicit)
        assert all(x.any() and x.isfinite().all() for x in expected)
        arguments = with_leaves(arguments, PRIMALS[name])
        with Operators() as operators:
            call(name, arguments)[0].backward(upstream(explicit))
        assert same_bits(tuple(arguments[x].grad for x in PRIMALS[name]), expected)
        assert {name for name, _ in operators.seen} <= {
            "empty",
            "new_empty",
            "empty_like",
            "detach",
        }

    @each_derivative
    def test_one_input_alone_and_a_given_output(self, cpu, name):
        arguments, last = arguments_of(cpu, name), PRIMALS[name][-1]
        explicit = for_backward(cpu, name, arguments)
        out = embed(blank_like(upstream(explicit)), pad=1)
        arguments = with_leaves(arguments, [last])
        assert call(name, arguments | {"out": out})[0] is out
        out.backward(upstream(explicit))
        assert same_bits(arguments[last].grad, call(name + "_backward", explicit)[-1])

    def test_a_gradient_has_the_layout_of_its_input(self, engine):
        arguments = arguments_of(engine, "sparse_attention_backward")
        q = arguments["q"].transpose(0, 1).contiguous().transpose(0, 1)
        kv = embed(arguments["kv"], pad=8)
        changes = {"q": q, "kv": kv, "sinks": None}
        dq, dkv, dsinks = instride.sparse_attention_backward(**arguments | changes)
        assert dq.stride() == q.stride() and dkv.is_contiguous() and dsinks is None

    @pytest.mark.parametrize("backend", [None, "aot_eager"])
    @pytest.mark.parametrize("uses_out", [False, True])
    def test_lse_has_a_gradient(self, cpu, backend, uses_out):
        attend, names = instride.sparse_attention, PRIMALS["sparse_attention"]
        attend = torch.compile(attend, backend=backend, fullgraph=True) if backend else attend
        explicit = arguments_of(cpu, "sparse_attention_backward")
        dout, dlse = explicit.pop("dout") * uses_out, cpu.randn(T, 3, dtype=torch.float32)
        expected = instride.sparse_attention_backward(dout, **explicit, dlse=dlse)
        arguments = with_leaves(explicit, names) | {"out": None}
        del arguments["lse"]
        out, lse = attend(**arguments, return_lse=True)
        torch.autograd.backward((lse, out)[: 1 + uses_out], (dlse, dout)[: 1 + uses_out])
        assert expected[0].any() and same_bits(tuple(arguments[x].grad for x in names), expected)

    def test_what_has_no_gradient(self, cpu):
        arguments = with_leaves(arguments_of(cpu, "indexer_topk"), ["q", "k", "weights"])
        assert not any(x.requires_grad for x in instride.indexer_topk(**arguments))

    @pytest.mark.parametrize("backend", [None, "aot_eager"])
    def test_the_loss_leaves_the_attentions_graph_alone(self, cpu, backend):
        loss = instride.indexer_loss
        loss = torch.compile(loss, backend=backend, fullgraph=True) if backend else loss
        arguments = with_leaves(arguments_of(cpu, "indexer_loss"), ["q", "kv", "lse"])
        assert not loss(**arguments).requires_grad
        leaf, q = arguments["q"], arguments["q"].tanh()
        loss(**with_leaves(arguments, ["weights"]) | {"q": q}).backward()
        assert leaf.grad is arguments["kv"].grad is arguments["lse"].grad is None
        q.sum().backward()  # Fails if the first backward freed what tanh saved.

    def test_the_losss_upstream_gradient_is_passed_as_it_is(self, cpu, monkeypatch):
        operation, dloss, passed = OPERATIONS["indexer_loss_backward"], cpu.floats(3.0), []

        def spy(*arguments, run=operation.run):
            passed.append(arguments[1][operation.tensors.index("dloss")].data_ptr())
            return run(*arguments)

        monkeypatch.setattr(operation, "run", spy)
        loss = instride.indexer_loss(**with_leaves(arguments_of(cpu, "indexer_loss"), ["index_k"]))
        assert loss.shape == () and loss.dtype == torch.float32
        loss.backward(dloss)
        assert passed == [dloss.data_ptr()]

    @each_derivative
    def test_deterministic_follows_pytorchs_setting(self, cpu, name, monkeypatch):
        asked = record_option(monkeypatch, name + "_backward", "deterministic")
        arguments = with_leaves(arguments_of(cpu, name), PRIMALS[name]) | {"deterministic": False}
        (result,) = call(name, arguments)
        for setting in (True, False):
            with deterministic_algorithms(setting):
                result.backward(torch.ones_like(result), retain_graph=True)
        assert asked == [True, False]

    @each_derivative
    def test_a_changed_input_and_a_second_derivative_are_errors(self, cpu, name):
        first, second, _ = PRIMALS[name]
        arguments = with_leaves(arguments_of(cpu, name), [first])
        (result,) = call(name, arguments)
        ones = torch.ones_like(result)
        (gradient,) = torch.autograd.grad(result, arguments[first], ones, create_graph=True)
        with pytest.raises(Unsupported, match="no second derivative"):
            gradient.sum().backward()
        arguments[second].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.backward(ones)

    @pytest.mark.parametrize("keys", [0, S])
    def test_topk_sends_each_gradient_to_its_column(self, engine, keys):
        scores = engine.randn(3, keys, dtype=torch.float32).requires_grad_()
        lengths = engine.ints([0, 2, S])
        values, indices = instride.topk(scores, K, lengths=lengths, engine=engine.name)
        dvalues = engine.randn(3, K, dtype=torch.float32).masked_fill(indices < 0, NAN)
        values.backward(dvalues)
        expected = torch.zeros_like(scores)
        for row, slot in (indices >= 0).nonzero().tolist():
            expected[row, indices[row, slot]] = dvalues[row, slot]
        assert torch.equal(scores.grad, expected) and expected.count_nonzero() == min(keys, 2 + K)

    def test_topk_does_not_keep_the_scores(self, cpu):
        scores = cpu.randn(T, S).requires_grad_() + 1
        storage = weakref.ref(scores.untyped_storage())
        values, _ = instride.topk(scores, K)
        del scores
        assert values.requires_grad and storage() is None

    def test_a_step_with_autograd_replays_from_a_graph(self, gpu_engine):
        def both_steps(inputs):
            results = training_step(*inputs, engine=gpu_engine.name)
            results += best_scores(*inputs[:3], inputs[-1])
            incoming = [torch.ones_like(x) for x in results]
            gradients = torch.autograd.grad(results, inputs[:-1], incoming)
            return *(x.detach() for x in results), *gradients

        inputs = [x.requires_grad_(x.is_floating_point()) for x in model(gpu_engine)]
        graph, results = capture(lambda: both_steps(inputs))
        with torch.no_grad():
            for x, new in zip(inputs, model(gpu_engine), strict=True):
                x.copy_(new.flip(0))
        graph.replay()
        assert same_bits(results, both_steps(inputs))


@pytest.mark.parametrize("name", FORWARD)
def test_autocast_casts_queries_and_keys_alone(engine, name):
    arguments = arguments_of(engine, name)
    tensors = {key: x for key, x in arguments.items() if torch.is_tensor(x)}
    wide = {key: x.float() for key, x in tensors.items() if x.is_floating_point()}
    kept = {key: x for key, x in wide.items() if key in ("sinks", "weights", "scores")}
    with torch.autocast(engine.device.type, torch.bfloat16):
        results = call(name, arguments | wide)
    assert same_bits(results, call(name, arguments | kept))


class TestE4M3:
    @staticmethod
    def quantized(e, name):
        arguments = arguments_of(e, name)
        return arguments | {x: quantize(arguments[x], "fp8_block") for x in "qk"}

    @pytest.mark.parametrize("name", ["indexer_scores", "indexer_topk"])
    @pytest.mark.parametrize("weights_type", [torch.bfloat16, torch.float16, torch.float32])
    def test_every_form_gives_the_same_bits(self, engine, name, weights_type):
        arguments = self.quantized(engine, name)
        arguments["weights"] = arguments["weights"].to(weights_type)
        with Operators() as operators:
            expected = call(name, arguments)
        assert {name for name, _ in operators.seen} <= {"empty", "new_empty", "select"}
        q, k = arguments["q"], arguments["k"]
        scales = {"q_scales": q.scales[..., 0], "k_scales": k.scales[:, 0]}
        for dtype in (torch.uint8, torch.float8_e4m3fn):
            data = {"q": q.data.view(dtype), "k": k.data.view(dtype)}
            assert same_bits(call(name, arguments | data | scales), expected)
        signed = Quantized(q.data.view(torch.int8), q.scales, format="fp8_block")
        assert same_bits(call(name, arguments | {"q": signed}), expected)

    def test_numpy(self, cpu):
        arguments = self.quantized(cpu, "indexer_scores")
        arrays = to_numpy(arguments)
        for x in "qk":
            data, arrays[x + "_scales"] = arguments[x].data, arguments[x].scales.numpy()[..., 0]
            arrays[x] = data.numpy().view(ml_dtypes.float8_e4m3fn)
        scores = instride.indexer_scores(**arrays)
        assert same_bits(to_torch(scores), instride.indexer_scores(**arguments))
        with pytest.raises(TypeError, match="k has dtype float8_e5m2"):
            instride.indexer_scores(**arrays | {"k": arrays["k"].view(ml_dtypes.float8_e5m2)})

    def test_what_is_refused(self, cpu):
        arguments = self.quantized(cpu, "indexer_scores")
        plain, data = cpu.randn(S, 128), arguments["k"].data
        for error, pattern, changes in [
            (TypeError, "k has dtype torch.int8", {"k": data.view(torch.int8)}),
            (TypeError, "k has dtype torch.float8_e5m2", {"k": data.view(torch.float8_e5m2)}),
            (TypeError, "k has dtype bfloat16", {"k": plain}),
            (ValueError, "k_scales is given", {"k_scales": plain[:, 0].float()}),
            (Unsupported, "k is in mxfp8", {"k": quantize(plain, "mxfp8")}),
            (Unsupported, "along axis -2", {"k": quantize(plain, "fp8_block", axis=-2)}),
            (ValueError, "k has head size 64", {"k": quantize(plain[:, :64], "fp8_block")}),
        ]:
            with pytest.raises(error, match=pattern):
                instride.indexer_scores(**arguments | changes)

    def test_a_gradient_is_refused_when_it_is_asked_for(self, cpu):
        arguments = with_leaves(self.quantized(cpu, "indexer_scores"), ["weights"])
        scores = instride.indexer_scores(**arguments)
        with pytest.raises(Unsupported, match="E4M3"):
            scores.sum().backward()

    def test_compiles_once(self, cpu):
        def select(index_q, index_k, weights):
            q, k = quantize(index_q, "fp8_block"), quantize(index_k, "fp8_block")
            return instride.indexer_scores(q, k, weights), *instride.indexer_topk(q, k, weights, K)

        compiled = torch.compile(select, backend="aot_eager", fullgraph=True, dynamic=True)
        for index, sizes in enumerate([(T, S), (13, 5)]):
            inputs = model(cpu, *sizes)[:3]
            with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
                assert same_bits(compiled(*inputs), select(*inputs))


class TestTracing:
    @pytest.mark.parametrize("engine", engines("cpu", "sm90"), indirect=True)
    def test_a_training_step_compiles_once(self, engine):
        compiles_once(engine, training_step, lambda e, a, b: model(e, a + 2, b), "aot_eager")

    def test_scores_and_topk_compile_once(self, cpu):
        def make_inputs(e, rows, keys):
            *indexer, _, _, _, ends = model(e, rows, keys)
            return *indexer, ends

        compiles_once(cpu, best_scores, make_inputs, "aot_eager")

    @pytest.mark.parametrize("engine", engines("cpu", "sm90"), indirect=True)
    def test_inductor_adds_no_copy(self, engine):
        compiled, inputs = torch.compile(training_step, fullgraph=True, dynamic=True), model(engine)
        results, programs = run_and_get_code(step, compiled, *inputs)
        assert same_bits(results, step(training_step, *inputs))
        assert ["instride.indexer_loss_backward" in text for text in programs] == [False, True]
        assert not any("cpp_fused" in text or "@triton" in text for text in programs)

    @each_function
    def test_given_outputs(self, cpu, name):
        arguments = arguments_of(cpu, name)
        expected = call(name, arguments)
        outputs = dict(zip(OPERATIONS[name].outputs, map(torch.zeros_like, expected), strict=False))
        compiled = torch.compile(getattr(instride, name), backend="aot_eager", fullgraph=True)
        compiled(**arguments, **outputs)
        assert same_bits(tuple(outputs.values()), expected)

    def test_backward_without_sinks(self, cpu):
        function = instride.sparse_attention_backward
        arguments = arguments_of(cpu, "sparse_attention_backward") | {"sinks": None}
        *gradients, dsinks = torch.compile(function, backend="aot_eager", fullgraph=True)(
            **arguments
        )
        assert dsinks is None and same_bits(tuple(gradients), function(**arguments)[:2])

    @pytest.mark.parametrize("strict", [False, True])
    def test_an_exported_step_is_differentiable(self, cpu, strict):
        class Layer(torch.nn.Module):
            def forward(self, *inputs):
                return training_step(*inputs)

        inputs = model(cpu)
        program = torch.export.export(Layer(), inputs, strict=strict)
        assert same_bits(step(program.module(), *inputs), step(training_step, *inputs))

    @each_function
    def test_opcheck(self, cpu, name):
        arguments = with_leaves(arguments_of(cpu, name), PRIMALS.get(name, ()))
        packed = operator_arguments(*pack(getattr(instride, name), arguments))
        checks = "test_schema", "test_faketensor", "test_autograd_registration"
        torch.library.opcheck(getattr(torch.ops.instride, name).default, packed, test_utils=checks)

    def test_a_bad_call_raises_what_it_does_in_eager_mode(self, cpu):
        compiled = torch.compile(instride.topk, backend="aot_eager", fullgraph=True)
        with pytest.raises(ValueError, match=r"scores has shape \(5,\)"):
            compiled(cpu.randn(5), 2)
        with pytest.raises(ValueError, match="k is -1"):
            compiled(cpu.randn(5, 5), -1)


def to_numpy(arguments):
    def convert(x):
        is_bfloat16 = x.dtype == torch.bfloat16
        return x.float().numpy().astype(ml_dtypes.bfloat16) if is_bfloat16 else x.numpy()

    return {name: convert(x) if torch.is_tensor(x) else x for name, x in arguments.items()}


@each_function
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_numpy_gives_the_bits_of_pytorch(cpu, name, dtype):
    arguments = arguments_of(cpu, name, dtype)
    results = call(name, to_numpy(arguments))
    assert all(isinstance(x, np.ndarray) and x.flags.c_contiguous for x in results)
    assert same_bits(tuple(map(to_torch, results)), call(name, arguments))


class TestExplain:
    @each_function
    def test_foresees_the_engine_and_the_workspace(self, engine, name):
        arguments = arguments_of(engine, name)
        with Operators() as operators:
            explanation = instride.explain(getattr(instride, name), **arguments)
            assert operators.seen == []
            results = call(name, arguments)
        assert explanation.engine == engine.name
        workspace = sum(size for _, size in operators.seen) - sum(x.nbytes for x in results)
        assert 0 <= workspace - explanation.workspace_bytes < 4  # It comes as float32.

    def test_takes_quantized_arguments(self, cpu):
        arguments = TestE4M3.quantized(cpu, "indexer_topk")
        assert instride.explain(instride.indexer_topk, **arguments).workspace_bytes >= 4 * T * S

    @pytest.mark.parametrize("function", [instride.indexer_scores, instride.indexer_topk])
    def test_every_argument_reaches_its_slot(self, function):
        arguments = {name: name for name in inspect.signature(function).parameters}
        operation, tensors, options = pack(function, arguments)
        assert tensors + options == operation.tensors + operation.options

    @pytest.mark.parametrize(
        ("name", "error", "pattern", "changes"),
        [
            ("topk", TypeError, "k must be an integer, not", {"k": None}),
            ("topk", TypeError, "k must be an integer, not", {"k": torch.tensor(2)}),
            ("topk", ValueError, "values has 2 columns, but k is 6", {"values": torch.ones(T, 2)}),
            ("indexer_topk", ValueError, "count is -3", {"count": -3}),
            ("indexer_scores", ValueError, "^out has shape", {"out": torch.ones(T, 2)}),
            ("indexer_loss", ValueError, "^out has shape", {"out": torch.ones(2)}),
            ("indexer_loss_backward", TypeError, "dloss must be a torch.Tensor", {"dloss": 1.0}),
            (
                "indexer_loss",
                Unsupported,
                "the indexer's loss",
                {"index_q": torch.ones(T, 4, 128).byte(), "index_k": torch.ones(S, 128).byte()},
            ),
        ],
    )
    def test_raises_what_the_call_does(self, cpu, name, error, pattern, changes):
        function, arguments = getattr(instride, name), arguments_of(cpu, name) | changes
        with pytest.raises(error, match=pattern):
            function(**arguments)
        with pytest.raises(error, match=pattern):
            instride.explain(function, **arguments)
