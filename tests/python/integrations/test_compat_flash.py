"""FlashAttention's six functions for training, against a plain formula."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import instride
from instride import Unsupported, compat
from instride.compat import _flash
from integrations.test_compat import (
    assert_accurate,
    assert_step_is_accurate,
    compiled,
    dense_formula,
    each_sequence,
    on_each_device,
    step,
)
from support.harness import INF, Operators, same_bits

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:dynamo_pgo")

FORMS = ["", "qkvpacked_", "kvpacked_", "varlen_", "varlen_qkvpacked_", "varlen_kvpacked_"]
STACKED = [form for form in FORMS if "packed" in form]


class Form:
    """One function, with inputs for three sequences. Unless they are one tensor, Sq is not Sk."""

    def __init__(self, e, form, dtype=torch.bfloat16):
        self.function = getattr(compat, f"flash_attn_{form}func")
        self.is_varlen, is_qkv = "varlen" in form, "qkv" in form
        self.q_lengths = [21, 9, 37]
        self.k_lengths = self.q_lengths if is_qkv else [30, 0, 25]
        self.lengths = ()
        if self.is_varlen:
            offsets = e.offsets(self.q_lengths), e.offsets(self.k_lengths)
            self.lengths = (offsets[0], 37) if is_qkv else (*offsets, 37, 30)
            sizes = None, sum(self.q_lengths), sum(self.k_lengths)
        else:
            sizes = 3, 37, 37 if is_qkv else 25
        q, k, v = e.qkv(*sizes, kv_heads=4 if is_qkv else 2, dtype=dtype)
        if is_qkv:
            self.tensors = [torch.stack([q, k, v], -3)]
        else:
            self.tensors = [q, torch.stack([k, v], -3)] if "kv" in form else [q, k, v]

    def run(self, *tensors, **options):
        return self.function(*tensors, *self.lengths, **options)

    def formula(self, *tensors, **options):
        q, k, v = tensors if len(tensors) == 3 else (*tensors[:-1], *tensors[-1].unbind(-3))
        if not self.is_varlen:
            return dense_formula(q, k, v, **options)
        parts = q.split(self.q_lengths), k.split(self.k_lengths), v.split(self.k_lengths)
        outs, lses = each_sequence(*parts, **options)
        return torch.cat(outs), torch.cat(lses, 1)

    def check(self, used=slice(None), **options):
        ours = partial(self.run, return_attn_probs=True, **options)
        assert_step_is_accurate(ours, partial(self.formula, **options), *self.tensors, used=used)


def slopes(e, *shape):
    return e.randn(*shape, dtype=torch.float32).abs() / 8


CASES = {
    "plain": lambda e: {},
    "causal": lambda e: {"causal": True},
    "window": lambda e: {"window_size": (5, 2), "softmax_scale": 0.2},
    "causal window": lambda e: {"window_size": [7, 3], "causal": True},
    "one side": lambda e: {"window_size": (-7, 0), "softcap": -1.0},
    "other side": lambda e: {"window_size": (0, -1), "softcap": 1.5},
    "causal alibi": lambda e: {"alibi_slopes": slopes(e, 4), "causal": True},
    "alibi": lambda e: {"alibi_slopes": slopes(e, 3, 4)},
}


@on_each_device
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("form", FORMS)
def test_results_and_gradients(engine, form, case):
    Form(engine, form).check(**CASES[case](engine))


@on_each_device
@pytest.mark.parametrize("used", [slice(1), slice(1, 2)], ids=["out", "lse"])
@pytest.mark.parametrize("form", STACKED)
def test_one_result_is_used(engine, form, used):
    Form(engine, form, torch.float16).check(used, causal=True)


@on_each_device
@pytest.mark.parametrize("form", FORMS)
def test_what_is_returned(engine, form):
    f = Form(engine, form)
    out, lse, weights = f.run(*f.tensors, causal=True, return_attn_probs=True)
    assert same_bits(f.run(*f.tensors, causal=True), out) and out.is_contiguous()
    assert (weights.shape, weights.dtype, weights.device) == ((0,), out.dtype, out.device)
    is_empty = lse.mT == INF
    assert is_empty.any() == ("qkv" not in form) and not out[is_empty].any()
    with pytest.raises(Unsupported, match="return_attn_probs"):
        f.run(*f.tensors, dropout_p=0.1, return_attn_probs=True)


@pytest.mark.parametrize("kind", [torch.tensor, np.array])
@pytest.mark.parametrize("form", FORMS)
def test_numbers_may_be_tensors_or_numpys(cpu, form, kind):
    f = Form(cpu, form)
    options = {"window_size": (5, -1), "softmax_scale": 0.25, "softcap": 2.0, "dropout_p": 0.5}
    options |= {"causal": True, "deterministic": True}
    held = {name: kind(value)[()] for name, value in options.items()}
    expected = step(partial(f.run, **options), *f.tensors)
    assert same_bits(step(partial(f.run, **held), *f.tensors), expected)


@pytest.mark.parametrize("deterministic", [False, True])
def test_many_queries_on_one_key_keep_flash_attentions_bound(
    engine, dtype, deterministic, monkeypatch
):
    """dv is the sum of dout's rows, which the plain formula rounds once."""
    monkeypatch.setattr(_flash, "attention", partial(instride.attention, engine=engine.name))
    q, k, v = engine.qkv(1, 339, 1, heads=12, kv_heads=12, d=160, dtype=dtype)
    _, (_, _, dv) = step(partial(compat.flash_attn_func, deterministic=deterministic), q, k, v)
    _, (_, _, exact) = step(dense_formula, *(x.cpu().double() for x in (q, k, v)))
    rounding = (exact.to(dtype) - exact).abs().max()
    assert (dv.cpu() - exact).abs().max() <= 2 * rounding + 2e-4


@pytest.mark.parametrize("form", STACKED)
def test_a_stack_is_differentiable_under_a_transform(cpu, form):
    f = Form(cpu, form)
    *others, stack = f.tensors
    found = torch.func.grad(lambda x: f.run(*others, x).sum())(stack)
    f.run(*others, stack.requires_grad_()).sum().backward()
    assert same_bits(found, stack.grad)


@pytest.mark.parametrize("form", FORMS[3:])
def test_max_seqlen_is_not_read(cpu, form):
    f = Form(cpu, form)
    expected = f.run(*f.tensors, window_size=(3, 3))
    f.lengths = [1 if isinstance(x, int) else x for x in f.lengths]
    assert same_bits(f.run(*f.tensors, window_size=(3, 3)), expected)


@on_each_device
@pytest.mark.parametrize("form", STACKED)
def test_a_stack_gets_its_gradient_with_no_copy(engine, form):
    f = Form(engine, form)
    inputs = [x.requires_grad_() for x in f.tensors]
    dout = torch.ones_like(f.run(*inputs))
    with Operators() as operators:
        f.run(*inputs, causal=True).backward(dout)
    views = {"select", "detach", "alias"}
    assert {name for name, _ in operators.seen} <= {"empty", "new_empty", "empty_like", *views}
    assert all(x.grad.stride() == x.stride() for x in inputs)


@on_each_device
@pytest.mark.parametrize("form", STACKED)
def test_dropout_is_the_same_in_every_form_and_under_checkpointing(engine, form):
    f = Form(engine, form)
    options = {"dropout_p": 0.3, "deterministic": True}
    function = compat.flash_attn_varlen_func if f.is_varlen else compat.flash_attn_func
    lengths = (f.lengths[0], *f.lengths, 37) if len(f.lengths) == 2 else f.lengths

    def apart(*tensors):
        return function(*tensors[:-1], *tensors[-1].unbind(-3), *lengths, **options)

    run = partial(f.run, **options)
    expected = step(apart, *f.tensors)
    assert same_bits(step(run, *f.tensors), expected)
    assert same_bits(step(partial(checkpoint, run, use_reentrant=False), *f.tensors), expected)
    assert not torch.equal(run(*f.tensors), expected[0][0])


@on_each_device
def test_block_table(engine):
    q, (k, v) = engine.randn(12, 4, 64), engine.randn(2, 6, 16, 2, 64)
    table, q_lengths, k_lengths = [[4, 0, 2], [5, -1, -1]], [9, 3], [40, 7]
    lengths = engine.offsets(q_lengths), engine.offsets(k_lengths), 9, 40
    options = {"causal": True, "block_table": engine.ints(table), "return_attn_probs": True}
    results = compat.flash_attn_varlen_func(q.requires_grad_(), k, v, *lengths, **options)

    def formula(dtype):
        ks, vs = (
            [x[pages].flatten(0, 1)[:n] for pages, n in zip(table, k_lengths, strict=True)]
            for x in (k.cpu().to(dtype), v.cpu().to(dtype))
        )
        outs, lses = each_sequence(q.detach().cpu().to(dtype).split(q_lengths), ks, vs, causal=True)
        return torch.cat(outs), torch.cat(lses, 1)

    assert_accurate(results[:2], formula(torch.float64), formula(q.dtype))
    with pytest.raises(Unsupported, match="no gradient"):
        results[0].sum().backward()


@on_each_device
@pytest.mark.parametrize("form", FORMS)
def test_autocast(engine, form):
    f = Form(engine, form, torch.float32)
    alibi = slopes(engine, 4).half()

    def under_autocast(*tensors):
        with torch.autocast(engine.device.type, torch.bfloat16):
            return f.run(*tensors, alibi_slopes=alibi, deterministic=True)

    def by_hand(*tensors):
        narrow = [x.bfloat16() for x in tensors]
        return f.run(*narrow, alibi_slopes=alibi.bfloat16(), deterministic=True)

    assert same_bits(step(under_autocast, *f.tensors), step(by_hand, *f.tensors))


@on_each_device
@pytest.mark.parametrize("form", FORMS)
def test_compiles_to_one_graph(engine, form):
    f = Form(engine, form, torch.float32)

    def function(*tensors):
        with torch.autocast(engine.device.type, torch.bfloat16):
            options = {"window_size": (9, -1), "softcap": 5.0, "deterministic": True}
            return f.run(*tensors, causal=True, return_attn_probs=True, **options)

    graph = compiled(function, "aot_eager", dynamic=True)
    assert same_bits(step(graph, *f.tensors), step(function, *f.tensors))


@on_each_device
def test_it_compiles_as_it_is_with_dropout(engine):
    f = Form(engine, "varlen_qkvpacked_")
    run = partial(f.run, dropout_p=0.3, softmax_scale=0.2, deterministic=True)
    expected = step(run, *f.tensors)
    f.function = compiled(f.function, "aot_eager")
    assert same_bits(step(run, *f.tensors), expected)


@pytest.mark.parametrize("form", ["", "qkvpacked_", "varlen_kvpacked_"])
def test_derivatives_that_are_not_served(cpu, form):
    f = Form(cpu, form)
    inputs = [x.requires_grad_() for x in f.tensors]
    with pytest.raises(Unsupported, match="alibi_slopes"):
        f.run(*inputs, alibi_slopes=slopes(cpu, 4).requires_grad_()).sum().backward()
    first = torch.autograd.grad(f.run(*inputs).sum(), inputs[-1], create_graph=True)[0]
    with pytest.raises(Unsupported, match="second derivative"):
        first.sum().backward()


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (ValueError, "dropout_p", 1.0),
        (TypeError, "dropout_p", "0.1"),
        (ValueError, "softmax_scale", INF),
        (TypeError, "window_size", 5),
        (TypeError, "window_size", (1, 2, 3)),
        (TypeError, "window_size", (None, 2)),
        (TypeError, "window_size", torch.ones(2)),
        (TypeError, "window_size", torch.ones(2, 2).int()),
        (TypeError, "softmax_scale", torch.ones(2)),
        (Unsupported, "softmax_scale", torch.ones((), requires_grad=True)),
        (TypeError, "softcap", None),
        (ValueError, "softcap", float("nan")),
        (ValueError, "alibi_slopes", torch.ones(5)),
    ],
)
@pytest.mark.parametrize("form", ["", "varlen_qkvpacked_"])
def test_a_bad_option_is_named(cpu, form, error, name, value):
    f = Form(cpu, form)
    with pytest.raises(error, match=name):
        f.run(*(x.requires_grad_() for x in f.tensors), **{name: value})


def test_a_bad_tensor_is_named(cpu):
    x, offsets = cpu.randn(2, 5, 3, 4, 8), cpu.offsets([2, 3])
    q = x[0, :, 0]
    with pytest.raises(ValueError, match=r"qkv has shape .* must be \(B, S, 3, H, D\)"):
        compat.flash_attn_qkvpacked_func(x[:, :, :2])
    with pytest.raises(ValueError, match="kv has shape"):
        compat.flash_attn_kvpacked_func(x[:, :, 0], x)
    with pytest.raises(TypeError, match="q must be a torch"):
        compat.flash_attn_func(None, q, q)
    with pytest.raises(TypeError, match="cu_seqlens has dtype"):
        compat.flash_attn_varlen_qkvpacked_func(x[0], offsets.float(), 3)
    with pytest.raises(TypeError, match="cu_seqlens_k must be a torch"):
        compat.flash_attn_varlen_func(q, q, q, offsets, None, 3, 3)
    with pytest.raises(ValueError, match="block_table"):
        compat.flash_attn_varlen_func(q, q, q, offsets, offsets, 3, 3, block_table=offsets)
