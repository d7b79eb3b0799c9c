"""Attention in PyTorch's autograd: what is recorded, saved and allocated, and autocast."""

import gc
import weakref

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import instride
from support.harness import Operators, same_bits
from support.observers import deterministic_algorithms, record_option
from support.reference import check_gradients


def leaves(*tensors):
    return [x.detach().requires_grad_() for x in tensors]


def test_agrees_with_pytorchs_attention(cpu):
    """The one check of the gradients that does not pass through this project's own reference."""
    tensors = *cpu.qkv(2, 50, 70, heads=6, dtype=torch.float32), cpu.randn(50, 70).float()
    q, k, v, bias = inputs = leaves(*tensors)
    dout = cpu.randn(*q.shape, dtype=torch.float32)
    by_head = (x.transpose(1, 2) for x in (q, k, v))
    expected = scaled_dot_product_attention(*by_head, bias, enable_gqa=True).transpose(1, 2)
    torch.testing.assert_close(
        torch.autograd.grad(instride.attention(q, k, v, bias=bias), inputs, dout),
        torch.autograd.grad(expected, inputs, dout),
    )


@pytest.mark.parametrize("used", ["out", "lse", "both"])
def test_every_input_through_either_result(engine, used):
    q, k, v, offsets = engine.packed([70, 9], [5, 150])
    q, k, v, sinks, bias = inputs = leaves(q, k, v, engine.randn(4), engine.randn(70, 150).float())
    options = {"sinks": sinks, "bias": bias, "dropout": 0.2, "seed": 5, **offsets}
    out, lse = engine.run(q, k, v, **options)
    dout, dlse = engine.randn(*out.shape), engine.randn(*lse.shape, dtype=torch.float32)
    pairs = {"out": [(out, dout)], "lse": [(lse, dlse)], "both": [(out, dout), (lse, dlse)]}[used]
    results, incoming = zip(*pairs, strict=True)
    with Operators() as operators:
        gradients = torch.autograd.grad(results, inputs, incoming)
    check_gradients(
        dict(zip(["q", "k", "v", "sinks", "bias"], gradients, strict=True)),
        *(dout * (used != "lse"), q, k, v),
        dlse=None if used == "out" else dlse,
        **options,
    )
    zeroed = sum(size for name, size in operators.seen if "zero" in name or "fill" in name)
    assert zeroed == (out[0, 0].nbytes if used == "lse" else 0), "an unused gradient is not made"


@pytest.mark.parametrize("name", ["q", "k", "v", "sinks", "bias"])
def test_any_one_input_may_require_grad(cpu, name):
    arguments = dict(zip("qkv", cpu.qkv(1, 5, 5), strict=True))
    arguments |= {"sinks": cpu.randn(4), "bias": cpu.randn(5, 5)}
    expected, dout = instride.attention(**arguments), cpu.randn(1, 5, 4, 64)
    arguments[name].requires_grad_()
    out = instride.attention(**arguments)
    assert same_bits(out.detach(), expected)
    out.backward(dout)
    check_gradients({name: arguments[name].grad}, dout, **arguments)
    with torch.no_grad():
        assert not instride.attention(**arguments).requires_grad


def test_gradients_need_no_copy(engine):
    q = engine.randn(2, 4, 70, 64).transpose(1, 2)
    k, v = engine.randn(2, 4, 90, 64).transpose(1, 2).split(2, dim=2)
    q, k, v, bias = leaves(q, k, v, engine.randn(90, 70).T)
    out, dout = instride.attention(q, k, v, bias=bias, engine=engine.name), engine.randn(*q.shape)
    with Operators() as operators:
        out.backward(dout)
    assert {name for name, _ in operators.seen} <= {"empty", "new_empty", "empty_like", "detach"}
    assert (q.grad.stride(), bias.grad.stride()) == (q.stride(), bias.stride())
    assert k.grad.is_contiguous()


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("target", ["whole", "view", "view with history", "beside the inputs"])
def test_out_takes_part_in_the_graph(cpu, target, return_lse):
    source, dwide, dlse = (
        cpu.randn(1, 9, 12, 64),
        cpu.randn(1, 9, 12, 64),
        cpu.randn(1, 4, 9).float(),
    )
    (source,) = leaves(source)
    wide = {"whole": None, "view": source.detach().clone()}.get(target, source.clone())
    out = torch.zeros_like(dwide[:, :, 8:]) if wide is None else wide[:, :, 8:]
    holder = wide if target == "beside the inputs" else source
    q, k, v = holder[:, :, :4], holder[:, :, 4:6], holder[:, :, 6:8]

    def gradient(result, lse=None):
        loss = (result * dwide[:, :, -result.shape[2] :]).sum()
        return torch.autograd.grad(loss if lse is None else loss + (lse * dlse).sum(), source)[0]

    results = instride.attention(q, k, v, out=out, return_lse=return_lse)
    returned, *lse = results if return_lse else [results]
    assert returned is out
    actual = gradient(out if wide is None else wide, *lse)

    plain, lse = instride.attention(*source[:, :, :8].split([4, 2, 2], dim=2), return_lse=True)
    if target in ("view with history", "beside the inputs"):
        plain = torch.cat([source[:, :, :8], plain], dim=2)
    expected = gradient(plain, lse if return_lse else None)
    # Separate nodes for out and lse round their gradients separately.
    rounding = torch.finfo(q.dtype).eps * expected.abs().max().item()
    torch.testing.assert_close(actual, expected, rtol=0, atol=2 * rounding)


@pytest.mark.parametrize("name", ["k", "out", "lse", "seqlens_k", "seed"])
def test_changing_a_saved_tensor_is_an_error(cpu, name):
    q, k, v = cpu.qkv(1, 5, 5)
    options = {"seqlens_k": cpu.ints([4]), "seed": cpu.ints([1], torch.int64)}
    out, lse = cpu.run(q.requires_grad_(), k, v, dropout=0.5, **options)
    loss = out.sum()
    {"k": k, "out": out, "lse": lse, **options}[name].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_graph_holds_no_cycle(cpu):
    q, k, v = leaves(*cpu.qkv(1, 5, 5))
    gc.disable()
    try:
        for out in (None, q.new_zeros(2, 5, 4, 64)[:1]):
            lse = weakref.ref(cpu.run(q, k, v, out=out)[1])
            assert lse() is None
    finally:
        gc.enable()


def test_alibi_slopes_have_no_gradient(cpu):
    out = instride.attention(*cpu.qkv(1, 5, 5), alibi_slopes=cpu.randn(4).requires_grad_())
    with pytest.raises(instride.Unsupported, match="alibi_slopes requires grad"):
        out.sum().backward()


def test_a_second_derivative_raises_instead_of_going_missing(cpu):
    q, k, v = leaves(*cpu.qkv(1, 5, 5))
    out, lse = cpu.run(q, k, v)
    (recorded,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    explicit = instride.attention_backward(out.detach(), q, k, v, out.detach(), lse.detach())[0]
    for dq in (recorded, explicit):
        with pytest.raises(instride.Unsupported, match="no second derivative"):
            (dq.sum() + q.sum()).backward()


def test_writing_a_gradient_invalidates_what_autograd_saved(cpu):
    q, k, v = cpu.qkv(1, 5, 5)
    dq = torch.zeros_like(q)
    loss = (torch.ones_like(q, requires_grad=True) * dq).sum()
    instride.attention_backward(q, q, k, v, *cpu.run(q, k, v), dq=dq)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_deterministic_follows_pytorchs_setting_at_the_time_of_backward(cpu, monkeypatch):
    asked = record_option(monkeypatch, "attention_backward", "deterministic")
    loss = instride.attention(*leaves(*cpu.qkv(1, 5, 5))).sum()
    for setting in (True, False):
        with deterministic_algorithms(setting):
            loss.backward(retain_graph=True)
    assert asked == [True, False]


def test_a_captured_training_step_draws_new_dropout_at_each_replay(gpu_engine):
    """With v = 1 and dout = 1, out and dv both add up to the kept weights, if their masks agree."""
    q, k, v = gpu_engine.qkv(1, 3, 3, heads=2)
    q, k, v = leaves(q, k, v.fill_(1))
    dout = torch.ones_like(q)

    def step():
        out = instride.attention(q, k, v, dropout=0.5, engine=gpu_engine.name)
        return out.detach(), torch.autograd.grad(out, v, dout)[0]

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, dv = step()
    seen = set()
    for _ in range(6):
        graph.replay()
        torch.testing.assert_close(out.float().sum(1), dv.float().sum(1), rtol=0.02, atol=0)
        seen.add(tuple(out[..., 0].flatten().tolist()))
    assert len(seen) > 3


def test_autocast_casts_q_k_and_v_alone(engine, dtype):
    tensors = *engine.qkv(1, 70, 90, dtype=torch.float32), engine.randn(70, 90).float()
    q, k, v, bias = inputs = leaves(*tensors)
    options = {"bias": bias, "deterministic": True}
    dout = engine.randn(*q.shape, dtype=dtype)
    with torch.autocast(engine.device.type, dtype):
        out, lse = engine.run(q, k, v, **options)
        assert engine.explain(q, k, v, **options).engine == engine.name
        with torch.no_grad():
            assert same_bits(engine.run(q, k, v, **options)[0], out.detach())
    assert (out.dtype, lse.dtype) == (dtype, torch.float32)
    by_hand, _ = engine.run(q.to(dtype), k.to(dtype), v.to(dtype), **options)
    assert same_bits(out.detach(), by_hand.detach())
    assert same_bits(*(torch.autograd.grad(x, inputs, dout) for x in (out, by_hand)))


def test_autocast_follows_pytorchs_rules(cpu):
    q, k, v = cpu.qkv(1, 5, 5, heads=2, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = q.half(), k, v.bfloat16()
        expected = scaled_dot_product_attention(*mixed).dtype
        assert instride.attention(*mixed, bias=cpu.randn(5).half()).dtype == expected
        assert instride.attention(q, k, v, out=torch.empty_like(q)).dtype == torch.float32
        with pytest.raises(TypeError, match=r"q has dtype torch\.float64"):
            instride.attention(q.double(), k, v)
        with torch.autocast("cpu", enabled=False):
            assert instride.attention(q, k, v).dtype == torch.float32
