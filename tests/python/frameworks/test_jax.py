"""What is JAX's own in a call: immutable outputs, seeds, errors, pytrees and compilation."""

import contextlib
import os
import subprocess
import sys

import numpy as np
import pytest

import instride
from support.jax_calls import (
    assert_equal,
    experts,
    jax,
    jnp,
    platform_fixture,  # noqa: F401
    qkv,
    to_numpy,
)


def test_out_is_not_changed_and_its_new_value_is_returned(platform):
    a, out = platform.normal(64, 64), platform.float32(64, 64)
    before, product = np.array(out), instride.matmul(a, a, out_dtype=jnp.float32)
    platform.assert_close(instride.matmul(a, a, out=out), product)
    platform.assert_close(instride.matmul(a, a, out=out, beta=2), product + 2 * before)
    assert_equal(out + 0, before)


def test_out_may_be_an_input_even_when_donated(platform):
    a = platform.normal(64, 64)
    expected = instride.matmul(a, a.T, out=a + 0, beta=1)
    in_place = jax.jit(lambda a: instride.matmul(a, a.T, out=a, beta=1), donate_argnums=0)
    platform.assert_close(in_place(a), expected)


def test_one_array_may_start_both_caches(platform):
    (_, k, v), zeros = qkv(platform, 2, 3), jnp.zeros((2, 3, 2, 64), platform.dtype)
    lengths = platform.put([3, 3], jnp.int32)
    append = jax.jit(lambda x: instride.append_to_cache(k, v, x, x, lengths), donate_argnums=0)
    assert_equal(append(zeros), (k, v))


def test_further_outputs_follow_the_usual_results(platform):
    (x, w1, w2), ends, probs = experts(platform), platform.ends(3, 40), platform.float32(40)
    options = {"probs": probs}
    out, c = instride.grouped_mlp(x, w1, w2, ends, c=jnp.zeros((40, 128), x.dtype), **options)
    _, pull = jax.vjp(lambda *a: instride.grouped_mlp(*a[:3], ends, probs=a[3]), x, w1, w2, probs)
    dx, dw1, dw2, dprobs = pull(out)

    totals = {"dw1": platform.float32(*w1.shape), "dw2": platform.float32(*w2.shape)}
    actual = instride.grouped_mlp_backward(
        out, x, w1, w2, ends, c, dprobs=probs, accumulate=True, **totals, **options
    )
    platform.assert_close(actual, (dx, totals["dw1"] + dw1, totals["dw2"] + dw2, dprobs))


def test_quantised_copies_are_returned_and_feed_the_next_product(platform):
    (x, w1, _), ends = experts(platform), platform.ends(3, 40)

    def copies_of(a, ends):
        return instride.quantize(a, "mxfp8"), instride.quantize(a, "mxfp8", axis=-2, offsets=ends)

    @jax.jit
    def fused(x, w1, ends):
        a, copies = instride.grouped_glu(x, w1, ends, a_copies=copies_of(x, ends))
        return a, copies, instride.grouped_matmul(copies[1].T, x, ends)

    a, copies, dw = fused(x, w1, ends)
    expected = copies_of(a, ends)
    assert_equal([q.dequantize() for q in copies], [q.dequantize() for q in expected])
    platform.assert_close(dw, instride.grouped_matmul(expected[1].T, x, ends))
    with pytest.raises(ValueError, match="offsets"):
        instride.grouped_matmul(expected[1].T, x, ends + 0)


def test_quantised_weights_are_pytrees(platform):
    w = platform.normal(3, 64, 32)
    weight, a = instride.quantize_weight(w, "mxfp8"), platform.normal(40, 64)
    each = [instride.matmul(a, instride.quantize_weight(own, "mxfp8")) for own in w]
    platform.assert_close(jax.vmap(lambda w: instride.matmul(a, w))(weight), np.stack(each))

    weight.weight = 2 * w
    updated = jax.jit(instride.QuantizedWeight.update)(weight)
    assert_equal(updated, instride.quantize_weight(2 * w, "mxfp8"))


def test_a_paged_e4m3_cache(platform):
    q, k, v = qkv(platform, 2, 5)
    e4m3, scale = jnp.zeros((4, 4, 2, 64), jnp.float8_e4m3fn), platform.put([2**-6], jnp.float32)
    batch = {"page_table": platform.put([[3, 0], [1, 2]], jnp.int32), "k_scale": scale}
    batch |= {"seqlens_k": platform.put([5, 5], jnp.int32), "v_scale": scale}
    caches = instride.append_to_cache(k, v, e4m3, e4m3, **batch)
    assert caches[0].dtype == jnp.float8_e4m3fn
    rounded = [platform.put(to_numpy((np.asarray(x) * 64).astype(e4m3.dtype)) / 64) for x in (k, v)]
    platform.assert_close(instride.attention(q, *caches, **batch), instride.attention(q, *rounded))


def test_tiny_values_are_quantised_as_in_numpy(platform):
    """XLA's own threads flush subnormal numbers, such as the least scale."""
    x = np.ldexp(platform.random.normal(size=(3, 64)), [[-130], [-126], [-120]]).astype(np.float32)
    actual, expected = (instride.quantize(y, "mxfp8") for y in (platform.put(x, np.float32), x))
    assert expected.data.any(1).all()
    assert_equal((actual.data, actual.scales), (expected.data, expected.scales))


def test_empty_calls(platform):
    q, k, v = qkv(platform, 0, 24)
    assert jax.grad(lambda q: instride.attention(q, k, v).sum())(q).shape == q.shape
    product = instride.matmul(platform.normal(8, 0), platform.normal(0, 8))
    assert_equal(product, np.zeros((8, 8)))


def test_a_seed_means_the_same_as_an_integer_and_as_an_array(platform):
    q, k, v = qkv(platform, 2, 24)

    def dropped(seed):
        return instride.attention(q, k, v, dropout=0.5, seed=seed)

    for seed, dtype in (7, jnp.uint8), (-3, jnp.int32), (2**32 - 1, jnp.uint32):
        assert_equal(jax.jit(dropped)(platform.put([seed], dtype)), dropped(seed))
    assert_equal(dropped(platform.put([5, 1], jnp.uint32)), dropped(2**32 + 5))
    with jax.enable_x64():
        assert_equal(jax.jit(dropped)(platform.put(-(2**40), jnp.int64)), dropped(-(2**40)))

    keys = jax.random.split(jax.random.key(0))
    first, second = jax.vmap(dropped)(keys)
    assert_equal(first, dropped(keys[0]))
    assert (first != second).any()


@contextlib.contextmanager
def compilations():
    seen, is_open = [], True

    def listen(event, *_arguments, **_options):
        if is_open and event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    is_open = False


def test_eager_calls_compile_once_for_their_shapes(platform):
    def step(seed):
        q, k, v = qkv(platform, 1, 23)
        options = {"dropout": 0.1, "seed": seed, "seqlens_k": platform.integers(1, 23, 1)}
        instride.attention(q, k, v, **options)
        jax.vjp(lambda q: instride.attention(q, k, v, **options), q)[1](q)

    with compilations() as first:
        step(1)
    with compilations() as second:
        step(2)
    assert first
    assert not second


def test_it_runs_with_jit_disabled(platform):
    a = platform.normal(16, 16)
    gradient = jax.grad(lambda a: instride.matmul(a, a).sum())
    with jax.disable_jit():
        actual = gradient(a)
    platform.assert_close(actual, gradient(a))


def test_an_executable_reads_new_lengths_on_every_run(platform):
    """On a GPU, XLA replays so many calls from a CUDA graph."""

    def layers(q, k, v, lengths):
        for _ in range(8):
            q = instride.attention(q, k, v, seqlens_k=lengths)
        return q

    compiled, arguments = jax.jit(layers), qkv(platform, 2, 24)
    for _ in range(4):
        lengths = platform.integers(1, 25, 2)
        assert_equal(compiled(*arguments, lengths), layers(*arguments, lengths))


CACHED = """
import sys, jax, instride

jax.monitoring.register_event_listener(lambda event, **_: "cache_hits" in event and print("hit"))
a = jax.device_put(jax.numpy.ones((16, 16), "bfloat16"), jax.devices(sys.argv[1])[0])
product = jax.jit(lambda a: instride.matmul(a, a.T, alpha=0.5))
print("start")
print(product(a).tolist()[0][0], "torch" in sys.modules)
"""


def test_another_process_runs_it_from_the_persistent_cache(platform, tmp_path):
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for expected in ["8.0", "False"], ["hit", "8.0", "False"]:
        command = sys.executable, "-c", CACHED, platform.name
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.stdout.partition("start")[2].split() == expected, done.stderr


def test_explain_agrees_with_pytorch_on_arrays_and_tracers(platform):
    (x, w1, w2), ends = experts(platform), platform.ends(3, 40)
    arguments, found = (x, w1, w2, ends), []
    expected = instride.explain(instride.grouped_mlp, *map(platform.to_torch, arguments))
    jax.eval_shape(lambda *x: found.append(instride.explain(instride.grouped_mlp, *x)), *arguments)
    assert [instride.explain(instride.grouped_mlp, *arguments), *found] == [expected] * 2
    assert expected.workspace_bytes > 0
    stride = instride.preferred_row_stride(platform.to_torch(x), 50)
    assert instride.preferred_row_stride(x, 50) == stride


BAD = [
    (ValueError, "k has shape", lambda q: {"k": q[0]}),
    (TypeError, "v has dtype int8", lambda q: {"v": q.astype(jnp.int8)}),
    (TypeError, "k has dtype float8_e5m2", lambda q: {"k": q.astype(jnp.float8_e5m2)}),
    (TypeError, "k must be a jax.Array in this call, not numpy", lambda q: {"k": np.ones(q.shape)}),
    (TypeError, "seqlens_k must be a jax.Array.*not list", lambda q: {"seqlens_k": [1, 2]}),
    (TypeError, "scale must be a real number", lambda q: {"scale": q.sum()}),
    (TypeError, "window's left side", lambda q: {"window": (1.0, None)}),
    (ValueError, "out has shape", lambda q: {"out": q[:1]}),
    (ValueError, "in JAX dropout needs one", lambda q: {"dropout": 0.1}),
    (TypeError, "seed has dtype", lambda q: {"dropout": 0.1, "seed": q}),
    (TypeError, "seed must be an integer", lambda q: {"dropout": 0.1, "seed": 1.5}),
]


@pytest.mark.parametrize(("error", "message", "change"), BAD, ids=[bad[1] for bad in BAD])
def test_bad_arguments_are_refused_while_tracing(platform, error, message, change):
    q = platform.normal(2, 24, 4, 64)
    for function in instride.attention, lambda **x: instride.explain(instride.attention, **x):
        with pytest.raises(error, match=message):
            jax.eval_shape(lambda q, f=function: f(**{"q": q, "k": q, "v": q} | change(q)), q)


def test_the_platform_decides_what_is_served(platform):
    a = platform.float32(16, 16)
    on_cpu = jax.device_put(a, jax.devices("cpu")[0])
    for function in instride.matmul, jax.jit(instride.matmul):
        platform.assert_close(function(on_cpu, on_cpu), to_numpy(a) @ to_numpy(a))
        if not platform.is_cpu:
            with pytest.raises(instride.Unsupported, match="float32"):
                function(a, a)
    with pytest.raises(instride.Unsupported, match="engine is set to sm80"):
        instride.matmul(on_cpu, on_cpu, engine="sm80")


def test_symbolic_sizes_are_refused():
    a = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, n"), jnp.float32)
    with pytest.raises(instride.Unsupported, match="not symbolic"):
        jax.eval_shape(instride.matmul, a, a)
