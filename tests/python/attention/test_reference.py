"""The plain formulas and the accuracy rule, by which every other test judges."""

import math

import pytest
import torch

from instride._reference import blocks
from support import reference
from support.dropout import keep_mask


def test_the_reference_agrees_with_pytorch_in_chunks(monkeypatch):
    monkeypatch.setattr(blocks, "_CPU_SCORES", 5000)
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, *size).double() for size in ((50, 6, 16), (70, 2, 16), (70, 2, 8)))
    bias = torch.randn(6, 50, 70).double()
    kept = torch.ones(50, 70).tril(20).triu(11).bool()
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, v)), bias.where(kept, -math.inf), enable_gqa=True
    )
    out, _ = reference.attention(q, k, v, dtype=q.dtype, causal=True, window=(9, None), bias=bias)
    torch.testing.assert_close(out, expected.transpose(1, 2), rtol=0, atol=1e-13)


@pytest.mark.parametrize("scale", [None, 1e30], ids=["usual", "overflowing baseline"])
def test_the_rule_accepts_a_right_result_and_no_spoiled_one(scale):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 60, 4, 16).half()
    options = {"scale": scale, "seqlens_q": torch.tensor([60, 50])}
    out, lse = reference.attention(q, k, v, dtype=torch.float64, **options)
    out, lse = out.half(), lse.float()
    reference.check_attention(out, lse, q, k, v, **options)

    used, unused = (0, 3, 3), (1, 55, 3)
    for at, change in ((used, 0.05), (used, math.nan), (unused, 1e-6)):
        spoiled = out.clone()
        spoiled[at] += change
        with pytest.raises(AssertionError, match="out has error"):
            reference.check_attention(spoiled, lse, q, k, v, **options)
    for spoiled in (lse * 1.01, lse.clamp(min=-1e38)):
        with pytest.raises(AssertionError, match="lse has error"):
            reference.check_attention(out, spoiled, q, k, v, **options)


@pytest.mark.parametrize("bias_shape", [(2, 6, 20, 30), (6, 1, 30), (2, 1, 20, 1), ()], ids=str)
def test_the_gradients_agree_with_autograd_in_chunks(monkeypatch, bias_shape):
    monkeypatch.setattr(blocks, "_CPU_SCORES", 2000)
    torch.manual_seed(0)
    shapes = [(2, 20, 6, 16), (2, 30, 2, 16), (2, 30, 2, 8), (6,), bias_shape]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    q, k, v, sinks, bias = inputs
    slopes, dout, dlse = (torch.rand(shape).double() for shape in (6, (2, 20, 6, 8), (2, 6, 20)))

    i, j = torch.arange(20), torch.arange(30)
    ahead = j - (i + 10)[:, None]
    x = 2 * torch.tanh(torch.einsum("bihd,bjhd->bhij", q, k.repeat_interleave(3, 2)) * 0.3 / 2)
    x = x + bias - slopes[:, None, None] * ahead.abs()
    x = x.masked_fill((ahead < -7) | (ahead > 2), -math.inf)
    lse = x.logsumexp(-1).logaddexp(sinks[:, None])
    p = (x - lse[..., None]).exp() * keep_mask(0.25, 5, range(2), 6, i, j) / 0.75
    out = torch.einsum("bhij,bjhd->bihd", p, v.repeat_interleave(3, 2))
    expected = torch.autograd.grad((out, lse), inputs, (dout, dlse))

    options = {"scale": 0.3, "softcap": 2, "window": (7, 2), "dropout": 0.25, "seed": 5}
    options |= {"sinks": sinks, "bias": bias, "alibi_slopes": slopes, "dtype": torch.float64}
    forward = reference.attention(q, k, v, **options)
    torch.testing.assert_close(forward, (out, lse), rtol=0, atol=1e-12)
    gradients = reference.attention_backward(dout, q, k, v, dlse=dlse, **options)
    torch.testing.assert_close(tuple(gradients.values()), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("size", [1, 1e3], ids=["usual", "overflowing baseline"])
def test_the_rule_accepts_right_gradients_and_no_spoiled_ones(size):
    """Queries 0 to 9 of sequence 1 see no key, and rows from 50 and keys from 40 are unused."""
    torch.manual_seed(0)
    q, k, v, dout = torch.randn(4, 2, 60, 4, 16).half()
    q, k, dlse = q * size, k * size, torch.randn(2, 4, 60)
    bias = torch.randn(60, 60).where(torch.ones(60, 60).tril().bool(), math.nan)
    for rows in (slice(10), slice(50, None)):
        q[1, rows] = dout[1, rows] = math.nan
    k[1, 40:] = v[1, 40:] = dlse[1, :, 50:] = math.nan
    options = {"causal": True, "scale": 0.25 / math.sqrt(size), "bias": bias, "dlse": dlse}
    options |= {"seqlens_q": torch.tensor([60, 50]), "seqlens_k": torch.tensor([60, 40])}
    options["sinks"] = torch.tensor([0, 1, math.inf, -math.inf])
    exact = reference.attention_backward(dout, q, k, v, dtype=torch.float64, **options)
    right = {name: x.half() if name in "qkv" else x.float() for name, x in exact.items()}
    assert all(x.isfinite().all() for x in right.values())
    reference.check_gradients(right, dout, q, k, v, **options)

    changes = [("q", (1, 5), 1e-6), ("k", (1, 45), 1e-6), ("bias", (3, 4), 1e-6)]
    changes += [(name, (0,), math.nan) for name in right]
    if size == 1:
        changes += [(name, (0,) * x.dim(), 0.1) for name, x in right.items()]
    for name, at, change in changes:
        spoiled = right[name].clone()
        spoiled[at] += change
        with pytest.raises(AssertionError, match=f"d{name} has error"):
            reference.check_gradients({name: spoiled}, dout, q, k, v, **options)


def test_a_gradient_that_cancels_may_keep_float32_noise_and_no_more():
    torch.manual_seed(0)
    q, k, v, dout = torch.randn(4, 1, 1, 1, 64).bfloat16()
    reference.check_gradients({"q": k * 1e-6, "k": q * 1e-6, "v": dout}, dout, q, k, v)
    with pytest.raises(AssertionError, match="dq has error"):
        reference.check_gradients({"q": k * 1e-5}, dout, q, k, v)
