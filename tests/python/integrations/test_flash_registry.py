"""PyTorch's own attention functions, with instride activated in its flash attention registry."""

import os

import pytest
import torch
from torch.nn import attention as registry
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

import instride
from instride._frameworks.torch import flash
from integrations.test_compat import compiled, on_each_device, on_gpu, step


@pytest.fixture
def calls(engine, monkeypatch):
    """PyTorch has these operators on a GPU alone, so the tests give them to the CPU too."""
    made = []
    for name in "attention", "attention_backward":

        def record(*args, name=name, **options):
            made.append(name)
            return getattr(instride, name)(*args, **options)

        monkeypatch.setattr(flash, name, record)
    registry.activate_flash_attention_impl("instride")
    on_cpu = flash.Activation("CPU")
    yield made
    on_cpu.remove()
    registry.restore_flash_attention_impl()


def operands(engine, rows_q, rows_k):
    shapes = (*rows_q, 4, 64), (*rows_k, 2, 64), (*rows_k, 2, 64)
    torch.manual_seed(0)
    return [torch.randn(shape).to(engine.device, torch.bfloat16) for shape in shapes]


def flash_forward(q, k, v, dropout=0.0, **options):
    sizes = q.shape[1], k.shape[1]
    forward = torch.ops.aten._flash_attention_forward
    return forward(q, k, v, None, None, *sizes, dropout, True, False, **options)


def assert_same(ours, direct, calls):
    """Backward adds in any order on a GPU."""
    assert calls[-2:] == ["attention", "attention_backward"]
    assert torch.equal(ours[0][0], direct[0][0])
    torch.testing.assert_close(ours[1], direct[1], rtol=2**-7, atol=2**-9)


@on_gpu
@pytest.mark.parametrize("compiles", [False, True])
def test_sdpa(engine, calls, compiles):
    def sdpa(*tensors):
        q, k, v = (x.transpose(1, 2) for x in tensors)
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(
            1, 2
        )

    tensors = operands(engine, (2, 200), (2, 200))
    ours = step(compiled(sdpa, "aot_eager") if compiles else sdpa, *tensors)
    assert_same(ours, step(lambda *x: instride.attention(*x, causal=True), *tensors), calls)


@on_each_device
def test_varlen_attn(engine, calls):
    offsets = torch.tensor([0, 70, 70, 200], dtype=torch.int32, device=engine.device)
    tensors = [x[:, :2] for x in operands(engine, (200,), (200,))]
    ours = step(
        lambda *x: varlen_attn(*x, offsets, offsets, 130, 130, window_size=(9, 0)), *tensors
    )
    direct = step(lambda *x: instride.attention(*x, cu_seqlens_q=offsets, window=(9, 0)), *tensors)
    assert_same(ours, direct, calls)


@on_each_device
def test_dropout_and_rows_with_no_key(engine, calls):
    tensors, states = operands(engine, (2, 50), (2, 40)), []

    def forward(*x):
        out, lse, state, *_ = flash_forward(*x, dropout=0.3, scale=0.2)
        assert lse[..., :10].isposinf().all() and lse[..., 10:].isfinite().all()
        states.append(state.view(torch.int64)[:1])
        return out

    ours = step(forward, *tensors)
    options = {"causal": True, "dropout": 0.3, "scale": 0.2, "seed": states[0]}
    assert_same(ours, step(lambda *x: instride.attention(*x, **options), *tensors), calls)
    assert not torch.equal(forward(*tensors), forward(*tensors))


@on_each_device
def test_what_backward_would_not_be_told_has_no_gradient(engine, calls):
    q, k, v = operands(engine, (2, 8), (2, 40))
    used = torch.tensor([9, 30], dtype=torch.int32, device=engine.device)
    out = flash_forward(q, k, v, seqused_k=used)[0]
    assert torch.equal(out, instride.attention(q, k, v, causal=True, seqlens_k=used))
    with pytest.raises(instride.Unsupported, match="seqused_k"):
        flash_forward(q.requires_grad_(), k, v, seqused_k=used)


def test_restoring_leaves_nothing():
    def state():
        kernels = torch._C._dispatch_dump("aten::_flash_attention_forward")
        return torch._C._get_sdp_priority_order(), dict(os.environ), kernels

    before = state()
    registry.activate_flash_attention_impl("instride")
    assert registry.current_flash_attention_impl() == "instride"
    assert state()[0][0] == int(registry.SDPBackend.FLASH_ATTENTION) and state()[2] != before[2]
    registry.restore_flash_attention_impl()
    assert state() == before
