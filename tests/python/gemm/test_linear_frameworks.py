"""A linear layer in each framework: its gradients, and PyTorch's tracers and transforms.

Inputs are small whole numbers, so every result is the exact one rounded once.
"""

import numpy as np
import pytest
import torch
from torch.nn import functional

import instride
from frameworks.test_compile import fresh_compiler  # noqa: F401
from frameworks.test_pytorch_operators import Seen, flops_of
from gemm.test_compile import step
from support import frameworks
from support.harness import engines, same_bits

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:dynamo_pgo")

K, N = 64, 24
F32 = torch.float32


@pytest.fixture(params=frameworks.ALL)
def any_fw(request):
    return frameworks.start(request)


@pytest.fixture(params=frameworks.WITH_AUTOGRAD)
def fw(request):
    return frameworks.start(request)


def whole(*shape, dtype=torch.bfloat16, seed=0):
    return frameworks.randn(*shape, dtype=F32, seed=seed).round().to(dtype)


def inputs(*leading, side=torch.bfloat16):
    return {"x": whole(*leading, K), "w": whole(N, K), "bias": whole(N, dtype=side)}


def linear(x, w, bias, **options):
    return instride.matmul(x, w.T, bias=bias, **options)


def formula(x, w, bias, alpha=1):
    return (alpha * functional.linear(x.double(), w.double()) + bias.double()).to(x.dtype)


def gradients_of(function, tensors, dout):
    leaves = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    return dict(
        zip(leaves, torch.autograd.grad(function(**leaves), [*leaves.values()], dout), strict=True)
    )


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("leading", [(), (7,), (2, 3, 5)], ids=str)
def test_the_result(any_fw, leading):
    tensors = inputs(*leading)
    assert_equal(any_fw.get(linear(**any_fw.put(tensors))), formula(**tensors))


def test_negative_strides():
    x, w, bias = (x.float().numpy() for x in inputs(3, 5).values())
    x, bias = x[::-1, ::-1], bias[::-1]
    np.testing.assert_array_equal(linear(x, w, bias), x @ w.T + bias, strict=True)
    with pytest.raises(instride.Unsupported, match=r"strides \(320, -64, 1\)"):
        linear(x[::-1], w, bias)


@pytest.mark.parametrize("leading", [(), (7,), (2, 3, 50), (3, 0)], ids=str)
@pytest.mark.parametrize("side", [torch.bfloat16, F32], ids=["narrow", "float32"])
def test_the_gradients(fw, leading, side):
    """The sums of dout pass 256, beyond which a bfloat16 cannot count."""
    tensors, dout = inputs(*leading, side=side), whole(*leading, N, seed=1) + 3
    found = fw.gradients(lambda **t: [linear(**t, alpha=0.5)], fw.put(tensors), fw.put((dout,)))
    assert_equal(fw.get(found), gradients_of(lambda **t: formula(**t, alpha=0.5), tensors, dout))


@pytest.mark.parametrize("name", ["x", "w", "bias"])
def test_one_gradient_alone(fw, name):
    tensors, dout = inputs(3, 5), whole(3, 5, N, seed=1)
    given = fw.put(tensors)
    found = fw.gradients(lambda **t: [linear(**given | t)], {name: given[name]}, fw.put((dout,)))
    assert_equal(fw.get(found[name]), gradients_of(formula, tensors, dout)[name])


@pytest.mark.filterwarnings("ignore::instride.LayoutWarning")
@pytest.mark.parametrize("kind", ["Quantized", "QuantizedWeight", "mxfp8", "fp8_block"])
def test_quantised_gradients_are_those_of_the_rows(fw, kind):
    def function(x, w, bias):
        if kind == "Quantized":
            return [linear(x, instride.quantize(w, "mxfp8"), bias)]
        if kind == "QuantizedWeight":
            return [linear(x, instride.quantize_weight(w, "mxfp8"), bias)]
        return [linear(x, w, bias, precision=kind)]

    def gradients(x, dout):
        given = fw.put(tensors | {"x": x})
        wanted = {name: given[name] for name in given if (name, kind) != ("w", "Quantized")}
        return fw.get(fw.gradients(lambda **t: function(**given | t), wanted, fw.put((dout,))))

    tensors, dout = inputs(4, 8), whole(4, 8, N, seed=1)
    found = gradients(tensors["x"], dout)
    assert_equal(found.pop("bias"), gradients_of(formula, tensors, dout)["bias"])
    expected = gradients(tensors["x"].flatten(0, 1), dout.flatten(0, 1))
    found["x"] = found["x"].flatten(0, 1)
    assert_equal(found, {name: expected[name] for name in found})


def test_an_incoming_gradient_whose_leading_axes_do_not_fold(fw):
    tensors, dout = inputs(3, 5), whole(5, 3, N, seed=1)
    found = fw.gradients(lambda **t: [linear(**t).swapaxes(0, 1)], fw.put(tensors), fw.put((dout,)))
    assert_equal(fw.get(found), gradients_of(formula, tensors, dout.swapaxes(0, 1)))


def on(engine, tensors):
    return {name: x.to(engine.device) for name, x in tensors.items()}


class TestAutograd:
    def test_a_gradient_has_its_tensors_layout(self, engine):
        tensors = on(engine, inputs(4, 6) | {"x": whole(K, 4, 6).permute(1, 2, 0)})
        dout = whole(4, 6, N, seed=1).to(engine.device)
        found = gradients_of(lambda **t: linear(**t, engine=engine.name), tensors, dout)
        assert_equal(found, gradients_of(formula, tensors, dout))
        assert [x.stride() for x in found.values()] == [x.stride() for x in tensors.values()]

    def test_the_bias_sums_a_float32_gradient_as_it_is(self, cpu):
        dout = torch.full((2, 2, N), 1 + 2**-12)
        found = gradients_of(lambda **t: linear(**t, out_dtype=F32), inputs(2, 2, side=F32), dout)
        assert_equal(found["bias"], dout.sum((0, 1)))

    def test_out_and_beta(self, cpu):
        tensors, dout = inputs(3, 5) | {"old": whole(3, 5, N)}, whole(3, 5, N, seed=1)
        found = gradients_of(lambda old, **t: linear(**t, out=old * 1, beta=2), tensors, dout)
        assert_equal(found, gradients_of(lambda old, **t: formula(**t) + 2 * old, tensors, dout))

    def test_a_second_derivative(self, cpu):
        def penalty(function):
            leaves = [x.float().requires_grad_() for x in inputs(2, 3).values()]
            first = torch.autograd.grad(function(*leaves).square().sum(), leaves, create_graph=True)
            return torch.autograd.grad(sum(x.sum() for x in first), leaves)

        assert_equal(penalty(linear), penalty(functional.linear))

    def test_autocast(self, cpu):
        tensors = {name: x.float() for name, x in inputs(3, 5).items()}
        with torch.autocast("cpu", torch.bfloat16):
            assert_equal(linear(**tensors), formula(**inputs(3, 5)))
            assert_equal(linear(**tensors | {"bias": whole(N).half()}), formula(**inputs(3, 5)))


class TestOperators:
    @pytest.mark.parametrize("engine", engines("cpu", "sm90"), indirect=True)
    def test_new_leading_sizes_compile_nothing(self, engine):
        def model(*tensors):
            return (linear(*tensors),)

        compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
        for index, leading in enumerate([(3, 5), (7, 2), (4, 33)]):
            tensors = on(engine, inputs(*leading)).values()
            with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
                results = step(compiled, *tensors)
            assert same_bits(results, step(model, *tensors))

    def test_export(self, cpu):
        class Layer(torch.nn.Module):
            def forward(self, x, w, bias):
                return linear(x, w, bias), linear(x[0, 0], w, bias)

        sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens")}
        example = tuple(inputs(3, 5).values())
        program = torch.export.export(Layer(), example, dynamic_shapes=(sizes, None, None))
        tensors = inputs(6, 2).values()
        assert same_bits(step(program.module(), *tensors), step(Layer(), *tensors))

    @pytest.mark.parametrize(("leading", "rows"), [((), 1), ((3, 5), 15)], ids=str)
    def test_flops(self, leading, rows):
        leaves = [x.requires_grad_() for x in inputs(*leading).values()]
        assert flops_of(lambda *t: [linear(*t)], *leaves) == (2 * rows * K * N, 4 * rows * K * N)

    @pytest.mark.parametrize(
        ("leading", "axis"), [((3,), 0), ((3,), 1), ((3, 2, 5), 0), ((1, 5, 3), 2)], ids=str
    )
    def test_vmap_over_rows_is_one_call(self, leading, axis):
        tensors = inputs(*leading)
        with Seen() as seen:
            x = tensors["x"].T if (leading, axis) == ((3,), 1) else tensors["x"]
            found = torch.vmap(linear, (axis, None, None))(x, tensors["w"], tensors["bias"])
        assert_equal(found, formula(**tensors | {"x": x.movedim(axis, 0)}))
        assert len(seen.calls) == 1

    def test_vmap_over_biases(self):
        (x, w, _), biases = inputs(2, 5).values(), whole(3, N)
        found = torch.vmap(linear, (None, None, 0))(x, w, biases)
        assert_equal(found, formula(x, w, biases[:, None, None]))

    @pytest.mark.parametrize("leading", [(3,), (3, 2, 5)], ids=str)
    def test_a_gradient_for_each_sample(self, leading):
        def by_sample(function):
            gradients = torch.func.grad(lambda *t: function(*t).square().sum(), (0, 1, 2))
            return torch.vmap(gradients, (0, None, None))(*tensors)

        tensors = [x.float() for x in inputs(*leading).values()]
        assert_equal(by_sample(linear), by_sample(functional.linear))
