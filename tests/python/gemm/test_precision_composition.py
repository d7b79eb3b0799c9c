"""`precision`, which has the bits of `quantize` and single GEMMs, and `QuantizedWeight`."""

import pytest
import torch

import instride
from instride._reference import gemm_formula
from support.gemm import FORMS, STRIDED, TRANSPOSED, optional_names
from support.harness import blank_like, same_bits
from support.precision import BACKWARD, EIGHT_BIT, MADE, ScaledCall

SIZES = [70, 0, 133, 1, 16]
TRAINED = ["mxfp8", "fp8_block"]
LAYERS = ["mlp", "mlp_backward", "moe", "moe_backward"]
SERVED = [
    (form, precision)
    for form in FORMS
    for precision in (EIGHT_BIT if form in [*BACKWARD, "weight_gradient"] else MADE)
]
trained = pytest.mark.parametrize("precision", TRAINED)
layers = pytest.mark.parametrize("form", LAYERS)


def weights_of(call):
    return [name for name in call.operands if name == "b" or "g" in call.axes[name]]


@pytest.mark.parametrize(("form", "precision"), SERVED)
def test_each_form_in_each_precision(engine, form, precision):
    dtype = torch.float16 if SERVED.index((form, precision)) % 2 else torch.bfloat16
    ScaledCall(engine, form, SIZES, 264, 138, rest=9, dtype=dtype, precision=precision).check()


@layers
@trained
@pytest.mark.parametrize(
    ("activation", "interleave", "i"),
    [("swiglu", 32, 160), ("swiglu_oai", 1, 139), ("geglu", 3, 141), ("srelu", None, 200)],
)
def test_each_activation_and_interleave(engine, form, precision, activation, interleave, i):
    options = {"activation": activation, "interleave": interleave, "precision": precision}
    ScaledCall(engine, form, SIZES, 136, i, rest=9, k=3, **options).check()


@layers
@trained
def test_any_layout_of_the_inputs_gives_the_same_bits(engine, form, precision):
    """The GEMMs read copies, so sm90 serves these too."""
    call = ScaledCall(engine, form, SIZES, 136, 72, rest=9, precision=precision)
    expected = call.check()
    for layout in (TRANSPOSED, STRIDED):
        assert call.laid_out(**dict.fromkeys(call.tensor_names(), layout)).gives(expected), layout


@pytest.mark.parametrize("form", ["mlp_backward", "moe_backward"])
@trained
def test_adding_to_float32_gradients(engine, form, precision):
    options = {"sums": torch.float32, "accumulate": True, "precision": precision}
    ScaledCall(engine, form, SIZES, 136, 72, rest=9, **options).check()


@trained
@pytest.mark.parametrize(
    ("form", "name"), [(form, name) for form in LAYERS[:2] for name in optional_names(form)]
)
def test_each_optional_tensor_left_out(engine, form, name, precision):
    ScaledCall(engine, form, [70, 17], 40, 72, rest=9, without=[name], precision=precision).check()


@trained
def test_the_second_bias_meets_the_16_bit_gradient(engine, precision):
    call = ScaledCall(engine, "glu_backward", [70], 136, 72, precision=precision)
    dout, b2 = call.arguments["dout"], call.arguments["b2"]
    term = call.check().dprobs - call.run(b2=None).dprobs
    torch.testing.assert_close(term.double(), dout.double() @ b2[0].double(), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("form", "precision", "kinds"),
    [
        ("matmul", "mxfp8", {"b": "q4_0"}),
        ("matmul", "nvfp4", {"a": "mxfp8"}),
        ("weight_gradient", "mxfp8", {"a": "mxfp8_e5m2-packed"}),
        ("mlp", "mxfp8", {"w1": "mxfp4", "w2": "mxfp4-stored_across"}),
        ("mlp", "fp8_block", {"x": "fp8_block", "w1": "fp8_block-squares"}),
        ("moe", "mxfp8_e5m2", {"w2": "nvfp4"}),
        ("mlp_backward", "mxfp8", {"x": "mxfp8", "w1": "mxfp8", "w2": "mxfp8-stored_across"}),
    ],
    ids=str,
)
def test_an_operand_that_is_already_quantised_stays_as_it_is(engine, form, precision, kinds):
    ScaledCall(engine, form, SIZES, 160, 72, rest=9, precision=precision, **kinds).check()


def test_backward_takes_each_layout_of_scales_with_the_same_bits(engine):
    kinds = dict.fromkeys(["x", "w1", "w2"], "mxfp8")
    call = ScaledCall(engine, "mlp_backward", SIZES, 200, 136, rest=9, precision="mxfp8", **kinds)
    expected = call.check()
    for words in ("packed", "flat", "scales_strided", "stored_across-packed"):
        assert call.with_kinds(**dict.fromkeys(kinds, f"mxfp8-{words}")).gives(expected), words


# The root-mean-square error of quantising normal values, as a share of their size.
NOISE = {"mxfp8": 0.027, "fp8_block": 0.026, "mxfp8_e5m2": 0.053, "mxfp4": 0.115, "nvfp4": 0.095}


@pytest.mark.parametrize(("form", "precision"), [pair for pair in SERVED if pair[0] in LAYERS])
def test_results_differ_from_float64_by_the_noise_of_the_format(engine, form, precision):
    """Independent noise adds in squares. A result has that of 2 operands, or of up to about 6."""
    call = ScaledCall(engine, form, [130, 70], 256, 128, without="all", precision=precision)
    arguments = {n: x.cpu() if torch.is_tensor(x) else x for n, x in call.arguments.items()}
    exact = gemm_formula(call.function, dtype=torch.float64, **arguments)
    for name, result in call.run()._asdict().items():
        error, truth = result.cpu() - exact[name], exact[name]
        assert 1.5 < (error.norm() / truth.norm() / NOISE[precision]) ** 2 < 7, name
        assert (error.norm(dim=-1) < 3 * 7**0.5 * NOISE[precision] * truth.norm(dim=-1)).all(), name


@pytest.mark.parametrize(
    ("form", "precision"),
    [(form, precision) for form, precision in SERVED if form != "weight_gradient"],
)
def test_a_quantized_weight_gives_the_bits_of_the_plain_one(engine, form, precision):
    call = ScaledCall(engine, form, SIZES, 160, 96, rest=9, poison=None, precision=precision)
    names = weights_of(call)
    if FORMS.index(form) % 2:
        call = call.laid_out(**dict.fromkeys(names, TRANSPOSED))
    expected = call.run_into(**call.blank_outputs())
    assert expected[0].isfinite().all()
    for layout in ["plain"] if precision == "fp8_block" else ["plain", "packed"]:
        made = {
            name: instride.quantize_weight(call.arguments[name], precision, scale_layout=layout)
            for name in names
        }
        assert call.gives(expected, **made), layout


@trained
@pytest.mark.parametrize("form", LAYERS[:2])
def test_a_quantized_weight_follows_its_weight(engine, form, precision):
    call = ScaledCall(engine, form, SIZES, 160, 96, poison=None, precision=precision)
    made = {n: instride.quantize_weight(call.arguments[n], precision) for n in ("w1", "w2")}
    before = call.check()
    for name in made:
        call.arguments[name].mul_(0.7)
    after = call.check()
    with pytest.warns(RuntimeWarning, match="call update"):
        assert call.gives(after, **made)
    for weight in made.values():
        weight.update()
    assert call.gives(after, **made) and not call.agree(before, after)


@trained
def test_autograd_gives_the_bits_of_the_explicit_backward(engine, precision):
    forward = ScaledCall(engine, "mlp", SIZES, 136, 72, rest=9, precision=precision)
    given, (out, c) = forward.arguments, forward.check()
    names = ["x", "w1", "w2", "b1", "b2", "probs"]
    dout, more = engine.randn(*out.shape), {"d" + n: blank_like(given[n]) for n in names[3:]}
    expected = *instride.grouped_mlp_backward(dout, **given, c=c, **more), *more.values()
    leaves = {name: given[name].detach().requires_grad_() for name in names}
    result = instride.grouped_mlp(**given | leaves)
    assert same_bits(result.detach(), out)
    assert same_bits(torch.autograd.grad(result, [*leaves.values()], dout), expected)
