"""What XLA copies around a call: nothing, where the engines can address the operands."""

import math
import warnings

import numpy as np
import pytest

import instride
from support.jax_calls import (
    assert_equal,
    experts,
    jax,
    jnp,
    opcodes,
    platform_fixture,  # noqa: F401
    qkv,
)


def with_gradients(function):
    def both(dout, *primals):
        out, pull = jax.vjp(function, *primals)
        return out, pull(dout)

    return both


def assert_only_calls(count, platform, function, *arguments):
    """And that it gives what it gives when XLA has laid out every operand."""
    assert opcodes(lambda *x: function(lambda x: x, *x), *arguments) == ["custom-call"] * count
    actual, expected = (
        jax.jit(lambda *x, keep=keep: function(keep, *x))(*arguments)
        for keep in (lambda x: x, jax.lax.optimization_barrier)
    )
    platform.assert_close(actual, expected)


@pytest.mark.parametrize("transposed", [False, True], ids=["KN", "NK"])
@pytest.mark.parametrize("name", ["matmul", "grouped_matmul", "moe"])
def test_a_product_and_its_gradients_copy_nothing(platform, name, transposed):
    (x, w1, w2), ends = experts(platform), platform.ends(3, 40)
    ids = platform.integers(0, 3, 40, 2)
    function, weights, count = {
        "matmul": (instride.matmul, [w2[0]], 3),
        "grouped_matmul": (lambda x, w: instride.grouped_matmul(x, w, ends), [w2], 3),
        "moe": (lambda x, w1, w2: instride.moe(x, w1, w2, ids, None), [w1, w2], 2),
    }[name]

    def step(keep, *arguments):
        def model(x, *stored):
            return function(x, *[keep(w.mT) if transposed else w for w in stored])

        return with_gradients(model)(*arguments)

    stored = [w.mT if transposed else w for w in weights]
    assert_only_calls(count, platform, step, platform.normal(40, 64), x, *stored)


def test_leading_axes_that_fold_are_not_copied(platform):
    def step(keep, x, w, bias):
        return instride.matmul(keep(x[..., :64]), keep(w.T), bias=bias)

    arguments = platform.normal(3, 8, 128), platform.normal(32, 64), platform.normal(32)
    assert_only_calls(1, platform, step, *arguments)


def test_leading_axes_that_do_not_fold_are_copied_and_the_weight_is_not(platform):
    def step(x, w):
        return instride.matmul(x[:, 1:], w.T)

    x, w = platform.normal(3, 8, 64), platform.normal(32, 64)
    assert opcodes(step, x, w) == opcodes(lambda x, b: instride.matmul(x[:, 1:], b), x, w.T)
    platform.assert_close(jax.jit(step)(x, w), step(x, w))


def test_head_major_attention_and_its_gradients_copy_nothing(platform):
    def step(keep, *arguments):
        def model(*stored):
            return instride.attention(*[keep(x.swapaxes(1, 2)) for x in stored], causal=True)

        return with_gradients(model)(*arguments)

    stored = [x.swapaxes(1, 2) for x in qkv(platform, 2, 24)]
    assert_only_calls(2, platform, step, platform.normal(2, 24, 4, 64), *stored)


def test_a_fused_qkv_and_a_broadcast_bias_are_read_in_place(platform):
    def model(keep, fused, bias):
        q, k, v = (keep(x.reshape(2, 24, -1, 64)) for x in jnp.split(fused, [256, 384], axis=-1))
        return instride.attention(q, k, v, bias=keep(jnp.broadcast_to(bias, (2, 4, 24, 24))))

    assert_only_calls(1, platform, model, platform.normal(2, 24, 512), platform.normal(24, 24))


def test_a_transposed_quantised_weight_is_read_in_place(platform):
    def model(keep, a, w):
        return instride.matmul(a, keep(w.T))

    w = instride.quantize(platform.normal(32, 128), "mxfp8")
    assert_only_calls(1, platform, model, platform.normal(40, 128), w)


def random_step(random, shape):
    """A transposition, slice, broadcast or reshape, as a function of NumPy's or JAX's arrays."""
    kind, rank = random.integers(4), len(shape)
    if kind == 0:
        order = random.permutation(rank).tolist()
        return lambda xp, x: x.transpose(order)
    if kind == 1:
        starts = [int(random.integers((size + 1) // 2)) for size in shape]
        steps = random.integers(1, 3, rank).tolist()
        index = tuple(map(slice, starts, shape, steps))
        return lambda xp, x: x[index] if xp is np else jax.lax.slice(x, starts, shape, steps)
    if kind == 2:
        axis = int(random.integers(rank + 1))
        wider = *shape[:axis], int(random.integers(1, 4)), *shape[axis:]
        return lambda xp, x: xp.broadcast_to(xp.expand_dims(x, axis), wider)
    sizes, left = [], math.prod(shape)
    for _ in range(random.integers(1, 4)):
        sizes.append(int(random.choice([n for n in range(1, left + 1) if left % n == 0])))
        left //= sizes[-1]
    return lambda xp, x: x.reshape(*sizes, left)


def test_random_views_hold_the_elements_that_numpy_gives(platform):
    base = np.arange(4 * 6 * 8, dtype=np.float32).reshape(4, 6, 8)
    chains, expected = [], []
    for _ in range(150):
        view, chain = base, []
        for _ in range(platform.random.integers(1, 5)):
            chain.append(random_step(platform.random, view.shape))
            view = chain[-1](np, view)
        chains.append(chain)
        expected.append(view.reshape(len(view), -1))

    def read(x, chain):
        for step in chain:
            x = step(jnp, x)
        x = x.reshape(len(x), -1)
        return instride.topk(x, x.shape[1])[0]  # Every value, in order.

    actual = jax.jit(lambda x: [read(x, chain) for chain in chains])(platform.put(base, base.dtype))
    assert_equal(actual, expected)


@pytest.mark.parametrize("engine", [None, "sm90"])
def test_xla_copies_a_view_that_would_need_a_slower_engine(platform, engine, nothing_warned_yet):
    q, k, v = qkv(platform, 2, 24)
    if engine and instride.explain(instride.attention, q, k, v).engine != engine:
        pytest.skip("needs sm90")
    wide = jnp.pad(q, [(0, 0)] * 3 + [(1, 0)])

    def gradient(q):
        return jax.grad(lambda q: instride.attention(q, k, v, engine=engine).sum())(q)

    with warnings.catch_warnings():
        warnings.simplefilter("error", instride.LayoutWarning)
        platform.assert_close(jax.jit(lambda x: gradient(x[..., 1:]))(wide), gradient(q))


def test_donated_caches_are_written_in_place(platform):
    _, k, v = qkv(platform, 2, 3)
    caches, lengths = qkv(platform, 2, 16)[1:], platform.put([3, 9], jnp.int32)
    before = [np.array(x) for x in caches]
    expected = [x.copy() for x in before]
    for cache, rows in zip(expected, (k, v), strict=True):
        cache[0, :3], cache[1, 6:9] = rows

    assert_equal(instride.append_to_cache(k, v, *caches, lengths), expected)
    assert_equal([x + 0 for x in caches], before)

    caches = [x + 0 for x in caches]  # Memory that NumPy shares cannot be donated.
    arguments, donated = (k, v, *caches, lengths), {"donate_argnums": (2, 3)}
    assert opcodes(instride.append_to_cache, *arguments, **donated) == ["custom-call"]
    addresses = [x.unsafe_buffer_pointer() for x in caches]
    written = jax.jit(instride.append_to_cache, **donated)(*arguments)
    assert [x.unsafe_buffer_pointer() for x in written] == addresses
    assert_equal(written, expected)


def test_a_donated_accumulator_is_added_to_in_place(platform):
    def accumulate(total, a, b):
        return instride.matmul(a.T, b, out=total, beta=1)

    arguments = platform.float32(64, 32), platform.normal(40, 64), platform.normal(40, 32)
    assert opcodes(accumulate, *arguments, donate_argnums=0) == ["custom-call"]
