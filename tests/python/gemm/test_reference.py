"""The GEMM family's plain formulas and its accuracy rule, by which its other tests judge."""

import math

import pytest
import torch

import instride
from instride._reference import check_gemm, gemm_formula

G, H, I = 4, 24, 12  # noqa: E741
OFFSETS = torch.tensor([20, 20, 45, 47])  # Group 1 is empty, and 3 of 50 rows have no group.


def inputs(dtype, probs_shape=(50,)):
    torch.manual_seed(0)
    shapes = {"dout": (50, H), "x": (50, H), "w1": (G, H, 2 * I), "w2": (G, I, H)}
    shapes |= {"b1": (G, 2 * I), "b2": (G, H), "probs": probs_shape}
    return {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}


def logistic(x):
    return 1 / (1 + (-x).exp())


def oai(x, y):
    x = x.clamp(max=7)
    return x * logistic(1.702 * x) * (y.clamp(-7, 7) + 1)


def geglu(x, y):
    return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) * y


@pytest.mark.parametrize(
    ("options", "activate"),
    [
        ({}, lambda c: c[:I] * logistic(c[:I]) * c[I:]),
        ({"activation": "swiglu_oai", "interleave": 1}, lambda c: oai(c[::2], c[1::2])),
        (
            {"activation": "geglu", "interleave": 6},
            lambda c: torch.cat([geglu(c[:6], c[6:12]), geglu(c[12:18], c[18:])]),
        ),
    ],
    ids=["swiglu", "swiglu_oai", "geglu"],
)
def test_moe_agrees_with_a_loop_over_tokens(options, activate):
    dout, *leaves = inputs(torch.float64, (50, 3)).values()
    x, w1, w2, b1, b2, weights = (t.requires_grad_() for t in leaves)
    ids = torch.randint(-1, G + 1, (50, 3))
    out = torch.zeros_like(x)
    for token, choice in ((ids >= 0) & (ids < G)).nonzero().tolist():
        g = ids[token, choice]
        out[token] += weights[token, choice] * (activate(x[token] @ w1[g] + b1[g]) @ w2[g] + b2[g])
    names = ["dx", "dw1", "dw2", "db1", "db2", "dexpert_weights"]
    expected = dict(zip(names, torch.autograd.grad(out, leaves, dout), strict=True))

    arguments, options = (x, w1, w2, ids, weights), options | {"b1": b1, "b2": b2, "dtype": x.dtype}
    forward = gemm_formula(instride.moe, *arguments, **options)
    torch.testing.assert_close(forward["out"], out, rtol=0, atol=1e-11)
    for c in (forward["c"], None):
        gradients = gemm_formula(instride.moe_backward, dout, *arguments, c, **options)
        torch.testing.assert_close(gradients, expected, rtol=0, atol=1e-10)


def test_both_forms_of_grouped_matmul_agree_with_slices():
    dout, x, w, _, bias, _, probs = inputs(torch.float64).values()
    options = {"probs": probs, "alpha": 2, "beta": 3, "dtype": x.dtype}
    offsets = torch.tensor([20, 20, 45, 47])
    by_rows = gemm_formula(instride.grouped_matmul, x, w, offsets, out=dout, bias=bias, **options)
    k_grouped = gemm_formula(
        instride.grouped_matmul, x.T, dout, offsets, out=w, dbias=bias, **options
    )
    for g, rows in enumerate([slice(20), slice(0), slice(20, 45), slice(45, 47)]):
        expected = 2 * x[rows] @ w[g] + 3 * dout[rows] + probs[rows, None] * bias[g]
        torch.testing.assert_close(by_rows["out"][rows], expected)
        torch.testing.assert_close(k_grouped["out"][g], 2 * x[rows].T @ dout[rows] + 3 * w[g])
        torch.testing.assert_close(k_grouped["dbias"][g], probs[rows] @ dout[rows] + 3 * bias[g])
    assert not by_rows["out"][47:].any()


def test_the_rule_accepts_right_results_and_no_spoiled_ones(dtype):
    given = inputs(dtype) | {"offsets": OFFSETS, "limit": 3.0}
    dout = given.pop("dout")
    c = gemm_formula(instride.grouped_mlp, **given, dtype=dtype)["c"]
    backward = given | {"dout": dout, "c": c}
    for function, call in [
        (instride.grouped_mlp, given),
        (instride.grouped_mlp_backward, backward),
    ]:
        right = {
            k: x.to(dtype) for k, x in gemm_formula(function, **call, dtype=torch.float64).items()
        }
        check_gemm(right, function, **call)
        for name, x in right.items():
            first = (0,) * x.dim()
            unused = (1 if len(x) == G else 49, *first[1:])
            small = 8 * torch.finfo(dtype).eps * x.abs().max()
            for at, change in [(first, small), (first, math.nan), (unused, 1e-6)]:
                spoiled = x.clone()
                spoiled[at] += change
                with pytest.raises(AssertionError, match=f"{name} has error"):
                    check_gemm({name: spoiled}, function, **call)


def test_a_sum_that_cancels_may_keep_float32_noise_and_no_more():
    a, b = torch.tensor([[1.0, -1.0]]), torch.ones(2, 1)
    check_gemm({"out": torch.tensor([[1e-7]])}, instride.matmul, a, b)
    with pytest.raises(AssertionError, match="out has error"):
        check_gemm({"out": torch.tensor([[1e-6]])}, instride.matmul, a, b)


def test_the_baseline_rounds_the_values_of_a_quantised_operand():
    torch.manual_seed(0)
    a, b = torch.randn(1, 300).bfloat16(), torch.randn(300, 1)
    b -= a.T * (a.float() @ b) / a.float().square().sum()  # The sum cancels.
    rounded = {"out": a.float() @ b.bfloat16().float()}
    check_gemm(rounded, instride.matmul, a, b, input_type=a.dtype)
    with pytest.raises(AssertionError, match="out has error"):
        check_gemm({"out": rounded["out"] + 0.3}, instride.matmul, a, b, input_type=a.dtype)


def with_13_bits(a, b):
    """Adds 32 terms at a time to the sum, all cut 13 bits below the largest one's leading bit."""

    def cut(x, largest):
        unit = (largest.abs().clamp(min=1e-30).log2().floor() - 13).exp2()
        return (x / unit).trunc() * unit

    total = a.new_zeros(len(a), b.shape[1])
    for terms in (a[:, None] * b.T).split(32, -1):
        terms = torch.cat([terms, total[..., None]], -1)
        total = cut(terms, terms.abs().amax(-1, keepdim=True)).sum(-1)
        total = cut(total, total)
    return total


@pytest.mark.parametrize(("m", "k", "n"), [(150, 128, 150), (60, 1024, 60), (1, 128, 1)])
def test_short_sums_admit_13_bits_in_a_block_and_no_missing_term(m, k, n):
    torch.manual_seed(0)
    a, b = ((100 * torch.randn(s)).to(torch.float8_e4m3fn).double() / 128 for s in ((m, k), (k, n)))
    a, b = a.nan_to_num(), b.nan_to_num()
    out = sum(map(with_13_bits, a.split(128, 1), b.split(128))).float()
    rule = {"input_type": torch.float16, "fp8_accumulator": True}
    check_gemm({"out": out}, instride.matmul, a.float(), b.float(), **rule)
    with pytest.raises(AssertionError, match="out has error"):
        spoiled = {"out": out - (a[:, :1] @ b[:1]).float()}
        check_gemm(spoiled, instride.matmul, a.float(), b.float(), **rule)
