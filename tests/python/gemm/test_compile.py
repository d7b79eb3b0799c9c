"""The GEMMs under torch.compile and torch.export."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import instride
from frameworks.test_compile import fresh_compiler  # noqa: F401
from instride._operation import pack
from support.harness import engines, same_bits
from support.operators import operator_arguments

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:dynamo_pgo")

G, H, N = 3, 64, 24


def step(function, *tensors):
    """The results of `function`, then the gradients of the arguments that they depend on."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    results = function(*inputs)
    torch.manual_seed(0)
    torch.autograd.backward(results, [torch.randn_like(x) for x in results])
    return *(x.detach() for x in results), *(x.grad for x in inputs if x.grad is not None)


def layer_inputs(e, rows):
    """Weights are stored (G, N, K), and the last row belongs to no group."""
    weights = e.randn(G, 2 * N, H).mT / 8, e.randn(G, H, N).mT / 8, e.randn(G, 2 * N)
    ids = e.ints([[token % G, (token + 1) % G] for token in range(rows)])
    return e.randn(rows, H), *weights, e.randn(rows).float(), e.ints([2, 2, rows - 1]), ids


def mlps(x, w1, w2, b1, probs, offsets, ids):
    y = instride.grouped_mlp(x, w1, w2, offsets, probs=probs, b1=b1, interleave=1, limit=2.0)
    return (instride.moe(y, w1.detach(), w2.detach(), ids, None, activation="geglu"),)


def matmuls(x, w1, w2, b1, probs, offsets, ids):
    y = instride.grouped_matmul(x, w1, offsets, bias=b1, probs=probs.detach(), alpha=0.5)
    square = instride.grouped_matmul(y.T, x.detach(), offsets)
    return (instride.matmul(square[2], w2[0].T, out_dtype=torch.float32),)


@pytest.mark.parametrize("engine", engines("cpu", "sm90"), indirect=True)
@pytest.mark.parametrize("function", [mlps, matmuls])
def test_new_row_counts_compile_nothing(engine, function):
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for index, rows in enumerate([37, 130, 9]):
        inputs = layer_inputs(engine, rows)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            results = step(compiled, *inputs)
        assert same_bits(results, step(function, *inputs))


@pytest.mark.parametrize("engine", engines("cpu", "sm90"), indirect=True)
def test_inductor_adds_no_copy_and_compiles_once(engine):
    def model(x, w1, w2, w3, w4, ids, weights, offsets):
        y = instride.moe(x, w1, w2, ids, weights)
        return (instride.matmul(instride.grouped_matmul(y, w3, offsets), w4),)

    def inputs(rows):
        x, w1, w2, _, _, offsets, ids = layer_inputs(engine, rows)
        w3, w4 = engine.randn(G, 40, H).mT, engine.randn(16, 40).T
        return x, w1, w2, w3, w4, ids, engine.randn(rows, 2), offsets

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    _, programs = run_and_get_code(step, compiled, *inputs(37))
    assert ["instride.moe_backward" in program for program in programs] == [False, True]
    for kernel in ("cpp_fused", "triton_poi_", "empty_strided_cpu(", "empty_strided_cuda("):
        assert not any(kernel in program for program in programs)
    tensors = inputs(90)
    with torch.compiler.set_stance("fail_on_recompile"):
        results = step(compiled, *tensors)
    assert same_bits(results, step(model, *tensors))


def test_c_is_made_only_for_a_gradient(cpu):
    x, w1, w2, _, _, offsets, _ = layer_inputs(cpu, 9)
    made = []

    def backend(graph, _inputs):
        made.extend(
            node.args[-1] for node in graph.graph.nodes if "grouped_mlp" in str(node.target)
        )
        return graph

    compiled = torch.compile(instride.grouped_mlp, backend=backend, fullgraph=True)
    compiled(x, w1, w2, offsets)
    compiled(x.requires_grad_(), w1, w2, offsets)
    assert made == [[True, False], [True, True]]


def test_autocast_out_and_beta(cpu):
    def function(x, w1, w2, offsets):
        with torch.autocast("cpu", torch.bfloat16):
            narrow = instride.grouped_mlp(x, w1, w2, offsets)
        wide, c = x.new_zeros(2, *x.shape), x.new_zeros(x.shape[0], 2 * N)
        instride.grouped_mlp(x, w1, w2, offsets, out=wide[1], c=c)
        return narrow, wide, instride.matmul(c[:, :N], w2[0], out=x.sin(), beta=0.5)

    x, w1, w2, _, _, offsets, _ = layer_inputs(cpu, 9)
    tensors = x.float(), w1.float(), w2.float(), offsets
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(step(compiled, *tensors), step(function, *tensors))


def test_the_functions_with_no_autograd(cpu):
    def function(x, w1, w2, b1, probs, offsets, ids):
        rows, stride = x.shape[0], instride.preferred_row_stride(x, 2 * N)
        c = x.new_ones(rows, stride)[:, : 2 * N]
        a = instride.grouped_glu(x, w1, offsets, b1=b1, c=c)
        dprobs = torch.ones_like(probs)
        dc = instride.grouped_glu_backward(x, w2, offsets, c, probs=probs, dprobs=dprobs)
        sums = {name: w.float() for name, w in {"dw1": w1, "dw2": w2, "db1": b1}.items()}
        dx, *_ = instride.grouped_mlp_backward(
            x, x, w1, w2, offsets, c, b1=b1, accumulate=True, **sums
        )
        instride.grouped_matmul(x.T, dc, offsets, out=sums["dw1"], dbias=sums["db1"], beta=1)
        routed = x.new_ones(2 * rows, 2 * N)
        instride.moe(x, w1, w2, ids - 1, None, c=routed)
        gradients = instride.moe_backward(x, x, w1, w2, ids - 1, None, routed)
        return a, dc, dprobs, dx, *sums.values(), routed, *gradients

    inputs = layer_inputs(cpu, 9)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    assert same_bits(compiled(*inputs), function(*inputs))


def test_a_bad_call_raises_what_it_does_in_eager_mode(cpu):
    x, w1, _, _, _, offsets, _ = layer_inputs(cpu, 9)
    compiled = torch.compile(instride.grouped_matmul, backend="aot_eager", fullgraph=True)
    with pytest.raises(ValueError, match=r"w has shape \(3, 48, 64\)"):
        compiled(x, w1.mT, offsets)
    with pytest.raises(ValueError, match="out is None; a beta other than 0"):
        compiled(x, w1, offsets, beta=1.0)


@pytest.mark.parametrize("strict", [False, True])
def test_export(cpu, strict):
    class Layer(torch.nn.Module):
        def forward(self, *inputs):
            return mlps(*inputs)

    inputs = layer_inputs(cpu, 9)
    program = torch.export.export(Layer(), inputs, strict=strict)
    assert same_bits(program.module()(*inputs), mlps(*inputs))
    assert same_bits(step(program.module(), *inputs), step(mlps, *inputs))


@pytest.mark.parametrize(
    "form",
    [
        *("matmul", "grouped_matmul", "weight_gradient", "grouped_mlp", "moe", "grouped_glu"),
        *("grouped_glu_backward", "grouped_mlp_backward", "moe_backward"),
    ],
)
def test_opcheck(cpu, form):
    x, w1, w2, b1, probs, offsets, ids = layer_inputs(cpu, 9)
    wanted = ()
    arguments = {"x": x, "w1": w1, "w2": w2, "b1": b1, "probs": probs}
    arguments |= {"expert_weights": cpu.randn(9, 2)}
    if form in ("matmul", "grouped_matmul"):
        arguments = {"a": x, "b": w1[0], "w": w1, "bias": b1[0] if form == "matmul" else b1}
    elif form == "weight_gradient":
        form, arguments = "grouped_matmul", {"a": x.T, "w": cpu.randn(9, N)}
    elif form.endswith("backward"):
        arguments |= {"dout": cpu.randn(9, H), "c": cpu.randn(18 if "moe" in form else 9, 2 * N)}
    if form in ("matmul", "grouped_matmul", "grouped_mlp", "moe"):
        arguments = {name: x.detach().requires_grad_() for name, x in arguments.items()}
        wanted = (True, True) if "x" in arguments else ()
    packed = pack(getattr(instride, form), arguments | {"offsets": offsets, "expert_ids": ids})
    operator = getattr(torch.ops.instride, form).default
    torch.library.opcheck(operator, operator_arguments(*packed, wanted))
