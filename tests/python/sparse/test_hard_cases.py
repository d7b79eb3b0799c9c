"""Inputs that broke other libraries' sparse attention and top-k."""

import pytest
import torch

from support.harness import INF
from support.sparse import attention, loss, randint, topk


@pytest.mark.parametrize("heads", [16, 64, 128])
def test_invalid_indices_an_empty_row_and_an_infinite_sink(engine, heads):
    indices = randint(engine, 0, 300, 4, 128)
    indices[0, ::2], indices[1, 1::2], indices[3] = -1, 300, -1
    sinks = torch.zeros(heads).index_fill_(0, torch.tensor([1]), INF)
    call = attention(
        engine, 4, heads, 128, indices=indices, lengths=[128, 128, 0, 128], sinks=sinks
    )
    out, lse, dq, _, dsinks = call.check_both_ways()
    assert (lse[2:] == -INF).all() and lse[:2].isfinite().all()
    assert not any(x.any() for x in (out[2:], dq[2:], out[:, 1], dq[:, 1], dsinks[1]))


@pytest.mark.parametrize("deterministic", [False, True])
def test_with_every_sink_infinite_all_gradients_are_zero(engine, deterministic):
    call = attention(engine, 3, 16, 70, sinks=torch.full((16,), INF))
    assert not any(x.any() for x in call.backward(deterministic=deterministic).check())


@pytest.mark.parametrize("rest", ["near -1e5", "-inf"])
def test_top_2048_when_only_100_scores_are_positive(engine, rest):
    x = engine.host_randn(256, 4099) - (INF if rest == "-inf" else 1e5)
    positive = engine.host_randn(256, 4099).topk(100).indices
    x.scatter_(1, positive, engine.host_randn(256, 100).abs() + 0.1)
    values, indices = topk(engine, x, 2048).check()
    assert ((indices >= 0) & (indices < 4099)).all()
    assert ((values > 0).sum(1) == 100).all()


@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize("size", [300, 1e5])
@pytest.mark.parametrize("deterministic", [False, True])
def test_logits_so_large_that_a_probability_rounds_above_1(engine, heads, size, deterministic):
    """At 1e10, one rounding of a logit is enough to make its exponential infinite."""
    q, kv = size * engine.host_randn(4, heads, 576), size * engine.host_randn(300, 576)
    call = attention(engine, 4, heads, 130, q=q, kv=kv, sinks=torch.float32)
    assert all(x.isfinite().all() for x in call.run())
    assert all(x.isfinite().all() for x in call.backward(deterministic=deterministic).run())


def test_a_recomputed_probability_is_at_most_1(engine):
    call = attention(engine, 4, 16, 1, indices=[[0], [1], [2], [3]]).backward()
    call.arguments["lse"] -= 200
    assert all(x.isfinite().all() for x in call.check())


def test_the_loss_is_finite_at_such_logits(engine):
    call = loss(engine, 4, 16, 8, 70, attention_scale=1e9)
    assert all(x.isfinite().all() for x in (*call.run(), *call.backward().run()))
