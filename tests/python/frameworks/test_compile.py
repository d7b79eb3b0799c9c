"""Attention under torch.compile and torch.export."""

import subprocess
import sys

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import instride
from instride._operation import pack
from support.harness import Engine, blank_like, engines, same_bits
from support.operators import operator_arguments

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:dynamo_pgo")


@pytest.fixture(autouse=True)
def fresh_compiler():
    """PyTorch's caches on disk do not notice a change to an operator's derivative."""
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


def step(function, *tensors):
    """The results of `function`, then the gradients of its floating-point arguments."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    torch.manual_seed(0)
    results = function(*inputs)
    incoming = [torch.randn_like(x) for x in results]
    gradients = torch.autograd.grad(results, [x for x in inputs if x.requires_grad], incoming)
    return *(x.detach() for x in results), *gradients


def dense(q, k, v, sinks, bias):
    options = {"window": (40, 2**70), "softcap": 9.0, "deterministic": True}
    return instride.attention(q, k, v, sinks=sinks, bias=bias, return_lse=True, **options)


def dense_inputs(e, batch, length):
    keys = length + 40
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in e.qkv(batch, length, keys))
    return q, k, v, e.randn(4), e.randn(length, keys)


def packed(qkv, offsets):
    q, k, v = qkv.split([4, 2, 2], dim=1)
    options = {"causal": True, "dropout": 0.25, "deterministic": True}
    return (instride.attention(q, k, v, cu_seqlens_q=offsets, **options),)


def packed_inputs(e, batch, length):
    return e.randn(batch * length, 8, 64), e.offsets([length] * batch)


def compiles_once(engine, function, make_inputs, backend):
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    for index, (batch, length) in enumerate([(5, 37), (3, 130), (7, 9)]):
        inputs = make_inputs(engine, batch, length)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            results = step(compiled, *inputs)
        assert same_bits(results, step(function, *inputs))


@pytest.mark.parametrize("engine", engines("cpu", "sm90"), indirect=True)
def test_a_dense_batch_compiles_once(engine):
    compiles_once(engine, dense, dense_inputs, "inductor")


@pytest.mark.parametrize("engine", engines("cpu", "sm90"), indirect=True)
def test_a_packed_batch_with_dropout_compiles_once(engine):
    """This back end keeps PyTorch's generator, so the eager call drops the same weights."""
    compiles_once(engine, packed, packed_inputs, "aot_eager")


def test_inductor_draws_one_seed_for_both_directions(cpu):
    """With v = 1 and dout = 1, out and dv both add up to the kept weights, if their masks agree."""
    compiled = torch.compile(packed, fullgraph=True, dynamic=True)
    qkv = cpu.randn(9, 8, 64, dtype=torch.float32)
    qkv[:, 6:] = 1
    sums = []
    for _ in range(2):
        (out,) = compiled(qkv.requires_grad_(), cpu.offsets([4, 5]))
        dv = torch.autograd.grad(out.sum(), qkv)[0][:, 6:]
        torch.testing.assert_close(dv.sum(), out.sum())
        sums.append(out.sum().item())
    assert sums[0] != sums[1]


def test_inductor_adds_no_copy(cpu):
    def from_views(q, kv):
        k, v = kv.detach().split(2, dim=2)
        return (instride.attention(q.transpose(1, 2), k, v),)

    compiled = torch.compile(from_views, fullgraph=True, dynamic=True)
    inputs = cpu.randn(3, 6, 37, 64), cpu.randn(3, 50, 4, 64)

    def both_ways():
        (out,) = compiled(inputs[0].requires_grad_(), inputs[1])
        out.backward(torch.ones_like(out))

    _, programs = run_and_get_code(both_ways)
    assert ["instride.attention_backward" in program for program in programs] == [False, True]
    assert not any(
        "cpp_fused" in program or "empty_strided_cpu(" in program for program in programs
    )
    assert inputs[0].grad.is_contiguous()


def test_the_first_call_of_a_process_may_be_traced():
    code = """
import torch, instride
attend = torch.compile(lambda x: instride.attention(x, x, x), backend="eager", fullgraph=True)
x = torch.ones(1, 3, 2, 8)
first = attend(x)
torch.compiler.set_stance("fail_on_recompile")
import colorsys  # A new module is no reason to compile again.
assert torch.equal(first, instride.attention(x, x, x))
assert instride.attention(*[x.numpy()] * 3).sum() == attend(x).sum()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_integer_seeds_of_any_size(cpu):
    def attend(q, k, v, seed):
        return instride.attention(q, k, v, dropout=0.5, seed=seed)

    tensors = cpu.qkv(1, 9, 9)
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for seed in [7, 8, -3, 2**64 - 3, cpu.ints([7], torch.int64)]:
        assert same_bits(compiled(*tensors, seed), attend(*tensors, seed))


def test_autocast_out_and_lse_alone(cpu):
    def attend(q, k, v):
        with torch.autocast("cpu", torch.bfloat16):
            out = instride.attention(q, k, v)
        wide = q.new_zeros(2, *q.shape)
        instride.attention(q, k, v, causal=True, out=wide[1])
        return out, wide, instride.attention(q, k, v, scale=1.0, return_lse=True)[1]

    tensors = cpu.qkv(1, 9, 9, dtype=torch.float32)
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(step(compiled, *tensors), step(attend, *tensors))


def test_explicit_backward(cpu):
    def fused_gradient(qkv, dout, sinks):
        q, k, v = qkv.split([4, 2, 2], dim=2)
        dqkv, dsinks = blank_like(qkv), blank_like(sinks)
        outputs = {"dq": dqkv[:, :, :4], "dk": dqkv[:, :, 4:6], "dv": dqkv[:, :, 6:]}
        out, lse = instride.attention(q, k, v, sinks=sinks, return_lse=True)
        instride.attention_backward(dout, q, k, v, out, lse, sinks=sinks, dsinks=dsinks, **outputs)
        return dqkv, dsinks

    inputs = cpu.randn(2, 9, 8, 64), cpu.randn(2, 9, 4, 64), cpu.randn(4)
    compiled = torch.compile(fused_gradient, backend="aot_eager", fullgraph=True)
    assert same_bits(compiled(*inputs), fused_gradient(*inputs))


def test_a_bad_call_raises_what_it_does_in_eager_mode(cpu):
    q, k, v = cpu.qkv(1, 9, 9)
    compiled = torch.compile(instride.attention, backend="aot_eager", fullgraph=True)
    with pytest.raises(ValueError, match=r"q has shape \(4, 64\)"):
        compiled(q[0, 0], k, v)
    with pytest.raises(ValueError, match="dropout is 2"):
        compiled(q, k, v, dropout=2.0)


@pytest.mark.parametrize("strict", [False, True])
def test_export(cpu, strict):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return instride.attention(q, k, v, causal=True)

    tensors = tuple(cpu.qkv(2, 9, 9))
    program = torch.export.export(Layer(), tensors, strict=strict)
    assert same_bits(program.module()(*tensors), Layer()(*tensors))


@pytest.mark.parametrize("form", ["dense", "packed"])
def test_opcheck(form):
    e = Engine("cpu")
    if form == "dense":
        arguments = dict(zip(["q", "k", "v", "sinks", "bias"], dense_inputs(e, 2, 9), strict=True))
    else:
        qkv, offsets = packed_inputs(e, 3, 9)
        arguments = dict(zip("qkv", qkv.split([4, 2, 2], dim=1), strict=True))
        arguments |= {"cu_seqlens_q": offsets, "dropout": 0.5, "seed": e.ints([3], torch.int64)}
    out, lse = instride.attention(**arguments, return_lse=True)
    incoming = {"out": out, "lse": lse, "dout": e.randn(*out.shape), "dlse": torch.ones_like(lse)}
    wanted = (True, True, True, form == "dense", form == "dense")
    packed = pack(instride.attention_backward, arguments | incoming)
    backward = operator_arguments(*packed, wanted)
    torch.library.opcheck(torch.ops.instride.attention_backward.default, backward)

    shared = operator_arguments(*pack(instride.attention, arguments))
    is_real = [torch.is_tensor(x) and x.is_floating_point() for x in shared]
    leaves = [
        x.detach().requires_grad_() if real else x for x, real in zip(shared, is_real, strict=True)
    ]
    torch.library.opcheck(torch.ops.instride.attention.default, tuple(leaves))
