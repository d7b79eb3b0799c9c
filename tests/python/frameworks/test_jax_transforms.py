"""Every operation under JAX's transformations, against PyTorch on the same engine."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import instride
from instride._frameworks.jax import adapter, transforms
from support.jax_calls import (
    CALLS,
    DIFFERENTIABLE,
    Platform,
    experts,
    jax,
    jnp,
    opcodes,
    platform_fixture,  # noqa: F401
    qkv,
    to_numpy,
)

jaxpr_as_fun = pytest.importorskip("jax.extend.core").jaxpr_as_fun


def floats(results):
    return [x for x in jax.tree.leaves(results) if "float" in str(x.dtype)]


def loss_of(call):
    """Every result counts, with weights that differ."""

    def loss(*arguments):
        results = [x.astype(jnp.float32) for x in floats(call.function(*arguments))]
        return sum(jnp.sin(jnp.where(jnp.isfinite(x), x, 0)).sum() for x in results)

    return loss


def members(platform, call, is_mapped, size=2):
    """The arguments of each member of a batch, and those of `vmap`, mapped along the last axis."""
    drawn = [call.arguments(platform) for _ in range(size)]
    each = [[x if is_mapped(at) else drawn[0][at] for at, x in enumerate(own)] for own in drawn]
    axes = [x.ndim if is_mapped(at) else None for at, x in enumerate(drawn[0])]
    stacked = [
        own[0] if axis is None else jax.device_put(np.stack(own, axis), platform.device)
        for own, axis in zip(zip(*each, strict=True), axes, strict=True)
    ]
    return each, stacked, axes


def stack(results):
    return jax.tree.map(lambda *xs: np.stack(xs), *results)


def test_the_calls_cover_every_operation(monkeypatch):
    seen, run = set(), transforms.run
    for module in adapter, transforms:
        monkeypatch.setattr(module, "run", lambda op, *rest: seen.add(op.name) or run(op, *rest))
    for call in CALLS.values():
        jax.eval_shape(lambda *x, call=call: call.function(*x), *call.arguments(Platform("cpu")))
    assert seen == set(instride._core.OPERATIONS)


@pytest.mark.parametrize("name", CALLS)
def test_jit_gives_what_pytorch_does(platform, name):
    call = CALLS[name]
    arguments = call.arguments(platform)
    actual = jax.jit(call.function)(*arguments)
    expected = call.function(*map(platform.to_torch, arguments))
    platform.assert_close(actual, expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert f"torch.{x.dtype}" == str(y.dtype)
        assert x.devices() == {platform.device}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_are_those_of_pytorch(platform, name):
    call = CALLS[name]
    arguments, count = call.arguments(platform), call.differentiable
    tensors = [platform.to_torch(x).requires_grad_(at < count) for at, x in enumerate(arguments)]
    results = floats(call.function(*tensors))
    douts = [platform.normal(*x.shape, dtype=str(x.dtype)[len("torch.") :]) for x in results]
    expected = torch.autograd.grad(results, tensors[:count], list(map(platform.to_torch, douts)))

    @jax.jit
    def gradients(primals, rest, douts):
        return jax.vjp(lambda *x: floats(call.function(*x, *rest)), *primals)[1](douts)

    platform.assert_close(gradients(arguments[:count], arguments[count:], douts), expected)


@pytest.mark.parametrize("name", CALLS)
def test_vmap_of_every_other_argument(platform, name):
    call = CALLS[name]
    last = len(call.arguments(platform)) - 1
    each, stacked, axes = members(platform, call, lambda at: (last - at) % 2 == 0)
    function = jax.jit(call.function)
    actual = jax.vmap(function, axes)(*stacked)
    platform.assert_close(actual, stack([function(*own) for own in each]))


@pytest.mark.parametrize(
    ("name", "mapped"),
    [
        ("attention", 3),
        ("attention", 4),
        ("attention with a bias", 3),
        ("attention with a bias", 4),
        ("attention with dropout", 3),
        ("attention, packed", 1),
        ("moe", 1),
        ("grouped_mlp of quantised weights", 2),
        ("topk", 1),
    ],
)
def test_vmap_and_grad_in_either_order(platform, name, mapped):
    call = CALLS[name]
    each, stacked, axes = members(platform, call, lambda at: at < mapped)
    loss, primals = loss_of(call), tuple(range(call.differentiable))
    gradient = jax.jit(jax.grad(loss, primals))
    expected = jax.tree.map(to_numpy, stack([gradient(*own) for own in each]))
    platform.assert_close(jax.vmap(gradient, axes)(*stacked), expected)

    total = jax.grad(lambda *x: jax.vmap(loss, axes)(*x).sum(), primals)
    summed = [
        x.sum(0) if axis is None else np.moveaxis(x, 0, axis)
        for x, axis in zip(expected, axes, strict=False)
    ]
    platform.assert_close(jax.jit(total)(*stacked), summed)


def test_nested_vmaps_of_dense_attention_are_one_call_each_way(platform):
    def gradients(q, k, v, dout):
        return jax.vjp(lambda *x: instride.attention(*x, causal=True), q, k, v)[1](dout)

    arguments = *qkv(platform, 2, 3, 2, 24), platform.normal(2, 3, 2, 24, 4, 64)
    mapped = jax.vmap(jax.vmap(gradients))
    assert opcodes(mapped, *arguments) == ["custom-call"] * 2
    expected = gradients(*[x.reshape(12, *x.shape[3:]) for x in arguments])
    platform.assert_close([x.reshape(12, *x.shape[3:]) for x in mapped(*arguments)], expected)


@pytest.mark.parametrize("remat", [False, True], ids=["saved", "checkpoint"])
def test_scan_over_layers(platform, remat):
    x, ids = platform.normal(40, 64), platform.integers(0, 3, 40, 2)
    layers = platform.normal(2, 3, 64, 128) / 4, platform.normal(2, 3, 64, 64) / 4
    layers += (platform.integers(0, 99, 2),)

    def layer(x, own):
        w1, w2, seed = own
        heads = x.reshape(1, 40, 1, 64)
        x = instride.attention(heads, heads, heads, causal=True, dropout=0.2, seed=seed)
        return instride.moe(x.reshape(40, 64), w1, w2, ids, None), None

    def scanned(x, w1, w2):
        return jax.lax.scan(jax.checkpoint(layer) if remat else layer, x, (w1, w2, layers[2]))[0]

    def unrolled(x, w1, w2):
        for own in zip(w1, w2, layers[2], strict=True):
            x = layer(x, own)[0]
        return x

    actual, expected = (
        jax.jit(lambda *primals, f=f: jax.vjp(f, *primals)[1](x))(x, *layers[:2])
        for f in (scanned, unrolled)
    )
    platform.assert_close(actual, expected)


def test_only_the_gradients_that_are_asked_for_are_computed(platform):
    a, b = platform.normal(40, 64), platform.normal(64, 32)

    def pull(a, b, dout):
        return jax.vjp(lambda a: instride.matmul(a, b), a)[1](dout)

    assert opcodes(pull, a, b, platform.normal(40, 32)) == ["custom-call"]


def test_one_traced_call_gives_whichever_gradient_is_asked_for(platform):
    arguments = platform.normal(32, 32), platform.normal(32, 32)
    traced = jax.make_jaxpr(lambda a, b: instride.matmul(a, b).sum())(*arguments)
    for at in 0, 1, 0, 1:
        actual = jax.grad(lambda *x: jaxpr_as_fun(traced)(*x)[0], at)(*arguments)
        platform.assert_close(actual, jax.grad(lambda a, b: (a @ b).sum(), at)(*arguments))


def test_a_frozen_weight_keeps_no_activation(platform):
    a, b = platform.normal(40, 64), platform.normal(64, 32)
    _, pull = jax.vjp(lambda a: instride.matmul(a, b), a)
    assert [x.shape for x in jax.tree.leaves(pull) if x.size] == [b.shape]


def test_a_loss_of_the_lse_alone(platform):
    q, k, v = qkv(platform, 2, 24)
    lse = lambda q, k, v: instride.attention(q, k, v, return_lse=True)[1].sum()  # noqa: E731
    tensors = [platform.to_torch(x).requires_grad_() for x in (q, k, v)]
    expected = torch.autograd.grad(lse(*tensors), tensors)
    platform.assert_close(jax.grad(lse, (0, 1, 2))(q, k, v), expected)


def test_the_old_values_of_out_get_beta_times_the_gradient(platform):
    a, b, out = platform.normal(40, 64), platform.normal(64, 32), platform.normal(40, 32)
    for beta in (0.0, 0.5):
        total = lambda out, beta=beta: instride.matmul(a, b, out=out, beta=beta).sum()  # noqa: E731
        assert (to_numpy(jax.grad(total)(out)) == beta).all()


def test_a_float32_master_weight_gets_a_float32_gradient(platform):
    a, w = platform.normal(40, 64, dtype=jnp.bfloat16), platform.float32(64, 32)

    def loss(w):
        return instride.matmul(a, instride.quantize_weight(w, "mxfp8")).sum()

    dw = jax.jit(jax.grad(loss))(w)
    assert dw.dtype == jnp.float32
    np.testing.assert_allclose(dw, np.tile(to_numpy(a).sum(0)[:, None], 32), atol=1e-4)


def test_a_product_has_a_second_derivative(platform):
    a, b = platform.normal(40, 64) / 4, platform.normal(64, 32) / 4

    def second(matmul):
        first = jax.grad(lambda a, b: (matmul(a, b) ** 2).sum())
        return jax.jit(jax.grad(lambda b: (first(a, b) ** 2).sum()))(b)

    platform.assert_close(second(instride.matmul), second(jnp.matmul))


def test_constants_get_no_gradient(platform):
    arguments = CALLS["indexer_loss"].arguments(platform)
    gradients = jax.grad(instride.indexer_loss, (0, 3, 4, 5))(*arguments)
    assert [to_numpy(x).any() for x in gradients] == [True, False, False, False]


def test_derivatives_that_do_not_exist_are_refused(platform):
    (q, k, v), slopes = qkv(platform, 2, 24), platform.float32(4)
    (x, w1, _), ends = experts(platform), platform.ends(3, 40)
    first = jax.grad(lambda q: instride.attention(q, k, v).sum())
    for message, function, primal in [
        ("alibi_slopes", lambda s: instride.attention(q, k, v, alibi_slopes=s), slopes),
        ("no second derivative", first, q),
        ("grouped_glu has no derivative", lambda x: instride.grouped_glu(x, w1, ends), x),
        (
            "beta is not 0",
            lambda out: instride.grouped_matmul(x, w1, ends, out=out, beta=1),
            platform.normal(40, 128),
        ),
    ]:
        with pytest.raises(instride.Unsupported, match=message):
            jax.eval_shape(jax.grad(lambda x, function=function: function(x).sum()), primal)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(lambda q: instride.attention(q, k, v), (q,), (q,))


SHARDED = """
import jax, numpy as np, instride
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

random = np.random.default_rng(0)
q, w = (jax.numpy.asarray(random.normal(size=n), "float32") for n in [(4, 8, 2, 16), (32, 32)])

def model(q, w):
    return instride.matmul(instride.attention(q, q, q, causal=True).reshape(-1, 32), w)

def gradients(f, *arguments):
    return jax.jit(jax.grad(lambda *x: (f(*x) ** 2).sum(), (0, 1)))(*arguments)

expected = gradients(model, q, w)
for kind in AxisType.Auto, AxisType.Explicit:
    mesh = jax.make_mesh((2,), ("data",), axis_types=(kind,))
    placed = jax.device_put((q, w), (NamedSharding(mesh, P("data")), NamedSharding(mesh, P())))
    manual = jax.shard_map(model, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    with jax.set_mesh(mesh):
        assert "all-gather" not in jax.jit(manual).lower(*placed).compile().as_text()
        for f in [manual] + [model] * (kind == AxisType.Auto):
            for x, y in zip(gradients(f, *placed), expected):
                np.testing.assert_allclose(x, y, atol=2**-18 * np.abs(np.asarray(y)).max())
try:
    model(*placed)
except instride.Unsupported as error:
    print(error)
"""


def test_sharding_over_two_devices():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    done = subprocess.run(
        [sys.executable, "-c", SHARDED], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "explicit mesh axis; call it inside jax.shard_map" in done.stdout


def test_a_loop_that_stacks_its_results_keeps_the_old_values(platform):
    """XLA may write each result straight into the stack, though it aliases a slice of an input."""
    a, b, old = platform.normal(40, 64), platform.normal(64, 32), platform.normal(3, 40, 32)

    def add_to(out):
        return instride.matmul(a, b, out=out, beta=1)

    stacked = jax.jit(lambda outs: jax.lax.map(add_to, outs))(old)
    platform.assert_close(stacked, stack([add_to(out) for out in old]))
