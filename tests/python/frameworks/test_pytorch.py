"""What the PyTorch adapter adds: ordinary results, subclasses and version counters."""

import sys
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.functional import scaled_dot_product_attention

import instride
from instride._frameworks.torch import direct
from support.harness import same_bits


def test_agrees_with_pytorchs_attention(cpu):
    """The one check that does not pass through this project's own reference."""
    q, k, v = cpu.qkv(2, 50, 70, heads=6, dtype=torch.float32)
    by_head = (x.transpose(1, 2) for x in (q, k, v))
    expected = scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
    out = instride.attention(q, k, v, causal=True, align="top_left")
    torch.testing.assert_close(out, expected.transpose(1, 2))


def test_new_results_are_ordinary_compact_tensors(engine):
    q, k, v = (x.transpose(1, 2) for x in engine.qkv(2, 4, 4, heads=9, kv_heads=9, dv=24))
    out, lse = engine.run(q, k, v)
    assert (out.shape, out.dtype) == ((2, 9, 4, 24), q.dtype)
    assert (lse.shape, lse.dtype) == ((2, 4, 9), torch.float32)
    for result in (out, lse):
        assert type(result) is torch.Tensor
        assert result.device == q.device
        assert result.is_contiguous()
        assert result._base is None
        assert result.untyped_storage().resizable()
        assert not result.requires_grad


def test_no_reference_is_kept(cpu):
    q, k, v = cpu.qkv(1, 5, 5)
    before = sys.getrefcount(q)
    results = [weakref.ref(x) for x in cpu.run(q, k, v)]
    with pytest.raises(ValueError, match="k has shape"):
        cpu.run(q, k[0], v)
    assert [result() for result in results] == [None, None]
    assert sys.getrefcount(q) == before


def test_parameters_and_subclasses(cpu):
    class Tagged(torch.Tensor):
        pass

    q, k, v = cpu.qkv(1, 5, 5)
    expected = instride.attention(q, k, v)
    from_parameter = instride.attention(torch.nn.Parameter(q, requires_grad=False), k, v)
    from_subclass = instride.attention(q.as_subclass(Tagged), k.as_subclass(Tagged), v)
    assert (type(from_parameter), type(from_subclass)) == (torch.Tensor, Tagged)
    assert same_bits((from_parameter, from_subclass), (expected, expected))


def test_a_tensor_whose_storage_was_freed_is_refused(cpu):
    q, k, v = cpu.qkv(1, 5, 5)
    k.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"k .*null data"):
        instride.attention(q, k, v)


@pytest.mark.parametrize("exchange", [True, False], ids=["exchange", "capsules"])
def test_a_view_into_freed_storage_is_refused(engine, monkeypatch, exchange):
    if not exchange:
        monkeypatch.setattr(direct, "FRAMEWORK", direct.make_framework(exchange=None))
    q, k, v = engine.qkv(1, 5, 5)
    stack = torch.stack([k, k])
    view, empty = stack[1], stack[1, :, :0]
    stack.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"^k .*null data"):
        instride.attention(q, view, v)
    assert not instride.attention(q, empty, v[:, :0]).any()


def test_freed_storage_is_refused_in_an_output_and_in_a_quantised_factor():
    a, outputs = torch.ones(32, 32), torch.empty(2, 32, 32)
    stack = instride.quantize(torch.ones(2, 32, 32), "mxfp8")
    out, b = outputs[1], instride.Quantized(stack.data[1], stack.scales[1], format="mxfp8")
    outputs.untyped_storage().resize_(0)
    stack.data.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"^out .*null data"):
        instride.matmul(a, a, out=out)
    with pytest.raises(ValueError, match=r"^b.data .*null data"):
        instride.matmul(a, b)


def test_inference_mode(engine):
    q, k, v = engine.qkv(1, 5, 5)
    expected, _ = engine.run(q, k, v)
    with torch.inference_mode():
        out, _ = engine.run(torch.nn.Parameter(q), k.clone(), v)
        assert out.is_inference()
        assert same_bits(engine.run(q, k, v, out=out.zero_())[0], expected)


def test_writing_out_invalidates_what_autograd_saved(engine):
    q, k, v = engine.qkv(1, 5, 5)
    out = torch.zeros_like(q)
    loss = (torch.ones_like(q, requires_grad=True) * out).sum()
    engine.run(q, k, v, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_may_not_be_a_leaf_that_requires_grad(cpu):
    q, k, v = cpu.qkv(1, 5, 5)
    leaf = torch.zeros_like(q, requires_grad=True)
    for out in (leaf, leaf[:]):
        with pytest.raises(ValueError, match="out is a leaf"):
            cpu.run(q, k, v, out=out)
    assert (leaf == 0).all()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_raises_instead_of_losing_a_tangent(cpu):
    q, k, v = cpu.qkv(1, 5, 5)
    with forward_ad.dual_level():
        cpu.run(q, k, v)
        with pytest.raises(instride.Unsupported, match="forward-mode"):
            cpu.run(q, k, forward_ad.make_dual(v, torch.ones_like(v)))


def test_versions_without_the_exchange_api_use_capsules(engine, monkeypatch):
    q, k, v, offsets = engine.packed([70, 9], [5, 150])
    expected = engine.check(q, k, v, **offsets)
    monkeypatch.setattr(direct, "FRAMEWORK", direct.make_framework(exchange=None))
    assert same_bits(engine.run(q, k, v, **offsets), expected)
