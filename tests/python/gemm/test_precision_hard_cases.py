"""Inputs that have broken other libraries' GEMMs of quantised operands, and sizes of 0 and 1."""

import pytest
import torch

import instride
from instride._reference.formats import packed_place
from support.gemm import FORMS, GROUPED
from support.harness import INF, NAN, same_bits
from support.precision import MADE, ScaledCall, matmul, pairs

pytestmark = pytest.mark.usefixtures("both_weight_only_kernels")
trained = pytest.mark.parametrize("precision", ["mxfp8", "fp8_block"])


@trained
@pytest.mark.parametrize("form", ["weight_gradient", "mlp_backward", "moe_backward"])
def test_empty_groups_get_exact_zeros_over_nan(engine, form, precision):
    call = ScaledCall(engine, form, [162, 0, 2577, 446, 0, 83], 136, 72, precision=precision)
    gradients = [x for name, x in call.check()._asdict().items() if "g" in call.axes[name]]
    assert gradients and all((x[[1, 4]] == 0).all() for x in gradients)


@trained
@pytest.mark.parametrize("form", GROUPED)
def test_no_rows_at_all(engine, form, precision):
    for groups, rest in [(0, 0), (3, 0), (0, 300), (3, 300)]:
        call = ScaledCall(engine, form, [0] * groups, 72, 40, rest=rest, precision=precision)
        results = call.run_into(**call.blank_outputs())
        written = results[:1] if form == "moe" else results
        assert all((x == 0).all() for x in written), (groups, rest)


@trained
@pytest.mark.parametrize("form", [FORMS[0], *FORMS[5:]])
@pytest.mark.parametrize(("h", "i"), [(0, 24), (24, 0), (1, 1)])
def test_sizes_of_0_and_1(engine, form, precision, h, i):
    ScaledCall(engine, form, [70, 0, 3], h, i, rest=9, precision=precision).check()


@trained
@pytest.mark.parametrize("form", ["mlp", "mlp_backward"])
def test_one_group_in_a_longer_buffer_gives_the_results_of_an_exact_one(engine, form, precision):
    call = ScaledCall(engine, form, [256], 136, 72, rest=256, precision=precision)
    expected = call.check()._asdict()

    def used(tensors):
        return {n: x[:256] if "m" in call.axes.get(n, "") else x for n, x in tensors.items()}

    results = call.run_into(**used(call.arguments | call.blank_outputs()))
    assert same_bits(results, tuple(used(expected).values()))


def test_the_padding_of_packed_scales_has_no_effect(engine):
    """A line of 2880 elements has 90 scales, and room for 92."""
    n = 5760 if engine.device.type == "cuda" else 200
    x, w = engine.randn(20, 2880), engine.randn(n, 2880)
    a, b = (instride.quantize(t, "mxfp8", scale_layout="packed") for t in (x, w))
    expected = [instride.matmul(left, b.T, engine=engine.name) for left in (x, a)]
    for q in (a, b):
        used = packed_place(torch.arange(q.shape[0])[:, None], torch.arange(90), 90).flatten()
        assert len(used) < len(q.scales)
        scales = q.scales[used]
        q.scales.fill_(0xFF)[used] = scales
    for left, out in zip((x, a), expected, strict=True):
        assert same_bits(instride.matmul(left, b.T, engine=engine.name), out)
        assert (out.float() - x.float() @ w.float().T).abs().max() < 0.25 * 2880**0.5


@pytest.mark.parametrize(
    ("form", "precision"),
    [*(("mlp", format) for format in MADE), *(("mlp_backward", f) for f in MADE[::4])],
)
def test_small_inputs_keep_their_relative_accuracy(engine, dtype, form, precision):
    """The results are near 1e-5, which any absolute tolerance would pass."""
    options = {"dtype": dtype, "without": "all", "precision": precision}
    call = ScaledCall(engine, form, range(9, 257, 32), 136, 72, **options)
    for name in call.operands:
        call.give(name, 0.02 * engine.host_randn(*call.shape(name)).to(dtype))
    if "c" in call.arguments:
        call.give("c", call.arguments["c"] / 600)
    assert 0 < call.check()[0].abs().max() < 1e-4


@pytest.mark.parametrize("precision", MADE)
def test_precision_may_quantise_the_activations_alone(engine, precision):
    operands = dict.fromkeys(("x", "w1", "w2"), precision)
    ScaledCall(engine, "mlp", [70, 0, 33], 128, 64, precision=precision, **operands).check()


def test_a_first_operand_in_gguf_with_no_k_gives_zeros(engine):
    call = matmul(engine, 4, 0, 8, "q8_0", "mxfp8")
    if engine.name == "sm90":
        assert call.explain(engine=None).engine == "sm80"
    else:
        assert not call.check()[0].any()


@pairs("q4_k", "q8_0", "mxfp8")
def test_an_activation_with_row_stride_6208_gives_the_bits_of_the_compact_call(engine, a, b):
    m, n = (47, 24) if engine.name == "cpu" else (1199, 264)
    call = matmul(engine, m, 6144, n, a, b, dtype=torch.float16)
    padded = call.laid_out(a={"pad": 64}, out={"pad": 64})
    assert padded.arguments["a"].stride(0) == 6208
    assert padded.gives(call.check())


@trained
@pytest.mark.parametrize("form", ["matmul", "mlp", "moe"])
def test_nan_reaches_its_own_row_alone(engine, form, precision):
    call = ScaledCall(engine, form, [70, 17], 136, 72, precision=precision)
    expected = call.check().out
    call.arguments[call.operands[0]][20, 66] = NAN
    out = call.run().out
    assert out[20].isnan().all()
    assert same_bits((out[:20], out[21:]), (expected[:20], expected[21:]))


@pytest.mark.parametrize("precision", MADE)
def test_blocks_of_zeros_and_an_infinity(engine, precision):
    call = ScaledCall(engine, "matmul", [40], 256, 72, precision=precision)
    call.arguments["a"][:9] = 0
    call.arguments["b"][128:] = 0
    assert not call.check().out[:9].any()
    call.arguments["a"][39, 3] = INF
    out = call.run().out
    assert out[:39].isfinite().all() and out[39].isnan().all()
