"""The three forms of matmul and grouped_matmul."""

import pytest
import torch

import instride
from support.gemm import MATMULS, STRIDED, TRANSPOSED, UNALIGNED, Call
from support.harness import same_bits

SIZES = [70, 0, 133, 1, 16]
forms = pytest.mark.parametrize("form", MATMULS)
sums = pytest.mark.parametrize("sums", [None, torch.float32], ids=["narrow", "float32"])


@forms
def test_a_plain_call(engine, dtype, form):
    call = Call(engine, form, SIZES, 136, 200, rest=9, dtype=dtype, without="all")
    results = call.run()
    assert results.out.is_contiguous()
    assert same_bits(results, call.check())


@forms
@pytest.mark.parametrize("turned", ["a", "b", "out", "a b", "a out", "b out", "a b out"])
def test_either_major_order(engine, form, turned):
    """With groups, sm90 takes activations in their natural order alone."""
    call = Call(engine, form, SIZES, 150, 139, rest=9, without="all", whole=True)
    names = [{"b": call.operands[1]}.get(name, name) for name in turned.split()]
    flipped = {"transposed": False} if form == "weight_gradient" else TRANSPOSED
    call = call.laid_out(**{name: flipped if name == "a" else TRANSPOSED for name in names})
    activations = {"matmul": [], "grouped_matmul": ["a"], "weight_gradient": ["a", "w"]}[form]
    if engine.name == "sm90" and set(names) & set(activations):
        assert call.explain(engine=None).engine == "sm80"
    else:
        call.check()


@forms
@sums
@pytest.mark.parametrize(("alpha", "beta"), [(-0.3, 0), (1, 1), (0.7, -2.5), (0, 3)])
def test_alpha_and_beta(engine, form, sums, alpha, beta):
    """With a beta of 0 the outputs start as NaN."""
    Call(engine, form, SIZES, 72, 139, rest=9, sums=sums, alpha=alpha, beta=beta).check()


@forms
def test_a_float32_result_is_never_rounded_to_16_bits(engine, dtype, form):
    options = {"dtype": dtype, "sums": torch.float32, "whole": True, "alpha": 0.5, "beta": 2}
    call = Call(engine, form, [300, 231], 200, 139, **options)
    for name in call.operands:
        call.give(name, call.arguments[name] * 31)
    out = call.check().out
    assert (out != out.to(dtype)).float().mean() > 0.5


@forms
def test_out_dtype_gives_a_new_float32_result(engine, form):
    call = Call(engine, form, SIZES, 72, 40, sums=torch.float32, without="all")
    assert same_bits(call.run(out_dtype=torch.float32), call.check())


@forms
def test_out_is_returned(engine, form):
    call = Call(engine, form, SIZES, 8, 8)
    outputs = call.blank_outputs()
    assert call.function(**call.arguments | outputs) is outputs["out"]


@pytest.mark.parametrize("form", MATMULS[1:])
@pytest.mark.parametrize("without", [[], ["probs"]], ids=["probs", "no probs"])
@pytest.mark.parametrize("wide", [False, True], ids=["narrow", "float32"])
def test_bias_and_its_gradient(engine, dtype, form, without, wide):
    side = torch.float32 if wide else dtype
    options = {"dtype": dtype, "side": side, "sums": side, "without": without}
    Call(engine, form, SIZES, 9, 267, rest=9, alpha=0.25, **options).check()


@forms
@sums
@pytest.mark.parametrize(
    "layout", [UNALIGNED, STRIDED, TRANSPOSED], ids=["unaligned", "strided", "transposed"]
)
def test_adding_to_outputs_in_any_layout(engine, form, sums, layout):
    call = Call(engine, form, SIZES, 131, 139, rest=9, sums=sums, beta=0.5)
    call.laid_out(**dict.fromkeys(call.output_names, layout)).check()


@forms
def test_float32_on_the_cpu(cpu, form):
    Call(cpu, form, SIZES, 300, 139, rest=9, dtype=torch.float32, alpha=2, beta=1).check()


def test_a_matrix_times_its_own_transpose(engine):
    a = engine.randn(150, 72).round()
    assert torch.equal(instride.matmul(a, a.T, engine=engine.name), (a.float() @ a.float().T).to(a))
