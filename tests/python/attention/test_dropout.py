"""Dropout's mask, read back from the results. Masks here are (B, H, Sq, Sk) and True keeps."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import instride
from support.dropout import keep_mask
from support.harness import same_bits
from support.observers import capture

SIGMAS = 5  # The seeds are fixed, so a fair generator that passes once passes always.


def expected_mask(engine, shape, dropout, seed):
    batch, heads, *lengths = shape
    queries, keys = (torch.arange(length, device=engine.device) for length in lengths)
    return keep_mask(dropout, seed, range(batch), heads, queries, keys)


def one_hot_rows(like, first=0):
    """Like (B, S, H, D), with a 1 in column c of row `first` + c."""
    rows, columns = (torch.arange(like.shape[axis], device=like.device) for axis in (1, 3))
    return (rows[:, None, None] == first + columns).to(like.dtype).expand_as(like).contiguous()


def revealing_inputs(engine, *sizes, **named):
    """All logits are 0, and column j of `out` is the weight of key j."""
    q, k, v = engine.qkv(*sizes, **named)
    return q.zero_(), k, one_hot_rows(v)


def kept(out):
    return out.transpose(1, 2) > 0


def forward_mask(engine, shape, kv_heads=1, d=128, **options):
    batch, heads, queries, keys = shape
    q, k, v = revealing_inputs(engine, batch, queries, keys, heads, kv_heads, d)
    outs = [
        instride.attention(q, k, one_hot_rows(v, first), engine=engine.name, **options)
        for first in range(0, keys, d)
    ]
    return kept(torch.cat(outs, dim=-1))[..., :keys]


@pytest.mark.parametrize(("d", "kv_heads"), [(64, 6), (128, 2), (256, 1)])
def test_the_mask_equals_the_reference_so_the_engines_agree(engine, d, kv_heads):
    shape = (2, 6, 210, 300)
    mask = forward_mask(engine, shape, kv_heads, d, dropout=0.3, seed=7)
    assert torch.equal(mask, expected_mask(engine, shape, 0.3, 7))


def test_a_packed_sequence_has_the_mask_of_its_place_in_a_dense_batch(engine):
    q_lengths, k_lengths = [70, 0, 150], [128, 9, 33]
    q, k, v, offsets = engine.packed(q_lengths, k_lengths, d=128)
    v = torch.cat([one_hot_rows(rows[None])[0] for rows in v.split(k_lengths)])
    out, _ = engine.run(q.zero_(), k, v, dropout=0.5, seed=3, **offsets)
    dense = expected_mask(engine, (3, 4, 150, 128), 0.5, 3)
    for rows, keys, expected in zip(out.split(q_lengths), k_lengths, dense, strict=True):
        assert torch.equal(kept(rows[None])[0, ..., :keys], expected[:, : len(rows), :keys])


def test_kept_weights_grow_and_lse_does_not_change(engine, dtype):
    q, k, v = engine.qkv(2, 150, 200, dtype=dtype)
    _, lse = engine.check(q, k, v, causal=True, dropout=0.4, seed=1)
    torch.testing.assert_close(lse, engine.run(q, k, v, causal=True)[1], rtol=0, atol=1e-5)


@pytest.mark.parametrize("dropout", [0.001, 0.1, 0.5, 0.99])
def test_the_keep_rate(engine, dropout):
    mask = forward_mask(engine, (4, 8, 256, 128), dropout=dropout, seed=0)
    spread = math.sqrt(dropout * (1 - dropout) / mask.numel())
    assert mask.double().mean().item() == pytest.approx(1 - dropout, abs=SIGMAS * spread)


@pytest.mark.parametrize("dropout", [0.1, 0.5])
def test_neighbours_are_independent(engine, dropout):
    masks = [forward_mask(engine, (4, 4, 128, 128), dropout=dropout, seed=s) for s in range(4)]
    z = (torch.stack(masks).double() - (1 - dropout)) / math.sqrt(dropout * (1 - dropout))
    products = {
        "diagonal": z[..., 1:, 1:] * z[..., :-1, :-1],
        "antidiagonal": z[..., 1:, :-1] * z[..., :-1, 1:],
        "square": z[..., ::2, ::2] * z[..., ::2, 1::2] * z[..., 1::2, ::2] * z[..., 1::2, 1::2],
        # A seed must not merely move the pattern to the next head or key.
        "seed and head": z[1:, :, :-1] * z[:-1, :, 1:],
        "seed and key": z[1:, ..., :-1] * z[:-1, ..., 1:],
    }
    for axis, name in enumerate(["seed", "sequence", "head", "query", "key"]):
        for gap in (1, 2):
            pairs = z.shape[axis] - gap
            products[f"{name} + {gap}"] = z.narrow(axis, 0, pairs) * z.narrow(axis, gap, pairs)
    sigmas = {name: x.sum().item() / math.sqrt(x.numel()) for name, x in products.items()}
    assert all(abs(value) < SIGMAS for value in sigmas.values()), sigmas


@pytest.mark.parametrize("dropout", [0.1, 0.5])
@pytest.mark.parametrize("first", [0, 1 << 20])
def test_no_wave_and_no_pair_of_lines_stands_out(dropout, first):
    """Of the reference's mask. A product of positions left unmixed would show in all three."""
    size = 1024
    positions = torch.arange(first, first + size)
    mask = keep_mask(dropout, 0, range(2), 2, positions, positions)
    z = (mask.float() - (1 - dropout)) / math.sqrt(dropout * (1 - dropout))
    # Each power is exponential with mean 1, so one of these two million passes 22 in 0.05% of runs.
    assert (torch.fft.rfft2(z).abs() / size).square().max() < 22
    for lines in (z, z.mT):
        sigmas = (lines @ lines.mT / math.sqrt(size)).triu(1)
        assert sigmas.abs().max() < 7
        assert sigmas.square().sum() / (2 * size * (size - 1)) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("d", [64, 128, 256])
def test_each_gradient_uses_the_mask_of_forward(engine, d, deterministic):
    shape = batch, heads, queries, keys = (2, 2, d - 9, d - 3)
    q, k, v = engine.qkv(batch, queries, keys, heads, 1, d)
    options = {"dropout": 0.4, "seed": 11, "engine": engine.name, "deterministic": deterministic}
    mask = forward_mask(engine, shape, dropout=0.4, seed=11)

    def gradients(q, k, dout):
        """With v all 1, a logit's gradient is positive exactly where its weight is kept."""
        ones = torch.ones_like(v)
        out, lse = instride.attention(q, k, ones, return_lse=True, **options)
        return instride.attention_backward(dout, q, k, ones, out, lse, **options)

    dq, _, _ = gradients(torch.zeros_like(q), one_hot_rows(k), one_hot_rows(q))
    assert torch.equal(kept(dq)[..., :keys], mask)
    for head in range(heads):  # One at a time, because dk and dv sum over them.
        dout = one_hot_rows(q)
        dout[:, :, 1 - head] = 0
        _, dk, dv = gradients(one_hot_rows(q), torch.zeros_like(k), dout)
        assert torch.equal(kept(dk)[:, 0, :, :queries].mT, mask[:, head])
        assert torch.equal(kept(dv)[:, 0, :, :queries].mT, mask[:, head])


@pytest.mark.parametrize("seed", [0, 2**32, 2**63 + 5, -1, 2**64 + 3])
def test_a_seed_is_an_integer_modulo_2_to_the_64_or_a_tensor(engine, seed):
    shape = (2, 2, 40, 128)
    expected = expected_mask(engine, shape, 0.5, seed % 2**64)
    signed = (seed + 2**63) % 2**64 - 2**63
    for form in (seed, engine.ints([signed], torch.int64), engine.ints(signed, torch.int64)):
        assert torch.equal(forward_mask(engine, shape, dropout=0.5, seed=form), expected)


def test_with_no_seed_the_generator_of_pytorch_decides(engine):
    def two_masks():
        torch.manual_seed(5)
        return [forward_mask(engine, (2, 2, 40, 128), dropout=0.5) for _ in range(2)]

    first, second = two_masks()
    assert 0.45 < (first == second).double().mean() < 0.55
    assert all(map(torch.equal, two_masks(), (first, second)))


def test_no_dropout_draws_no_seed(engine):
    q, k, v = engine.qkv(1, 20, 20)
    draws = []
    for call in (lambda: None, lambda: engine.run(q, k, v, dropout=0.0)):
        torch.manual_seed(5)
        call()
        draws.append(torch.rand(4, device=engine.device))
    assert torch.equal(*draws)


def masks_of_a_step(engine):
    """Returns a function of the options that gives forward's mask and backward's."""
    q, k, v = revealing_inputs(engine, 2, 128, 128, heads=2, kv_heads=2, d=128)
    dout = one_hot_rows(q)

    def step(**options):
        leaf = v.detach().requires_grad_()
        out = instride.attention(q, k, leaf, dropout=0.5, engine=engine.name, **options)
        (dv,) = torch.autograd.grad(out, leaf, dout)
        return kept(out), kept(dv).mT

    return step


def test_backward_keeps_the_seed_that_forward_drew(engine):
    assert torch.equal(*masks_of_a_step(engine)())


def test_a_replayed_graph_reads_its_seed_tensor_again(gpu_engine):
    step, seed = masks_of_a_step(gpu_engine), gpu_engine.ints([0], torch.int64)
    graph, masks = capture(lambda: step(seed=seed))
    for value in (1, 2**40, 1):
        seed.fill_(value)
        graph.replay()
        expected = expected_mask(gpu_engine, masks[0].shape, 0.5, value)
        assert all(torch.equal(mask, expected) for mask in masks)


def test_a_replayed_graph_with_no_seed_draws_a_new_one(gpu_engine):
    graph, (forward, backward) = capture(masks_of_a_step(gpu_engine))
    graph.replay()
    first = forward.clone()
    graph.replay()
    assert torch.equal(forward, backward)
    assert 0.45 < (forward == first).double().mean() < 0.55


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_masks_again(engine, reentrant):
    inputs, dout = engine.qkv(2, 100, 100), engine.randn(2, 100, 4, 64)

    def layers(x, k, v):
        for _ in range(2):
            x = instride.attention(x, k, v, dropout=0.5, deterministic=True, engine=engine.name)
        return x

    def step(run, seed=0):
        torch.manual_seed(seed)
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = run(*leaves)
        torch.rand(1, device=engine.device)  # The generator moves on before backward.
        out.backward(dout)
        return out.detach(), *(leaf.grad for leaf in leaves)

    assert same_bits(step(lambda *x: checkpoint(layers, *x, use_reentrant=reentrant)), step(layers))
    assert not same_bits(step(layers, seed=1), step(layers))
