"""A small call of every operation, which runs on the tensors of JAX and of PyTorch alike."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import torch

import instride
from support.harness import engines

jax = pytest.importorskip("jax")
jnp = jax.numpy


class Platform:
    """Makes seeded arrays on one device: float32 on the CPU, and bfloat16 on a GPU."""

    def __init__(self, name):
        self.name, self.is_cpu = name, name == "cpu"
        self.device = jax.devices(name)[0]
        self.dtype = jnp.float32 if self.is_cpu else jnp.bfloat16
        self.random = np.random.default_rng(0)

    def put(self, values, dtype=None):
        return jax.device_put(np.asarray(values, dtype or self.dtype), self.device)

    def normal(self, *shape, dtype=None):
        return self.put(self.random.normal(size=shape) / 2, dtype)

    def float32(self, *shape):
        return self.normal(*shape, dtype=jnp.float32)

    def integers(self, low, high, *shape):
        return self.put(self.random.integers(low, high, shape), jnp.int32)

    def ends(self, groups, rows):
        return self.put([*np.sort(self.random.integers(0, rows, groups - 1)), rows], jnp.int32)

    def starts(self, sequences, rows):
        return self.put([0, *np.asarray(self.ends(sequences, rows))], jnp.int32)

    def to_torch(self, array):
        host = np.array(array, np.float32 if array.dtype == jnp.bfloat16 else None)
        return torch.from_numpy(host).to(
            "cpu" if self.is_cpu else "cuda", getattr(torch, array.dtype.name)
        )

    def assert_close(self, actual, expected):
        """For the same sums in another order: within a few roundings of the largest value."""
        actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
        assert len(actual) == len(expected)
        for at, (x, y) in enumerate(zip(actual, expected, strict=True)):
            x, y = to_numpy(x), to_numpy(y)
            largest = np.abs(y[np.isfinite(y)]).max(initial=0)
            bound = largest * (2**-18 if self.is_cpu else 2**-6)
            assert x.shape == y.shape
            np.testing.assert_allclose(x, y, 0, bound, equal_nan=False, err_msg=f"result {at}")


def to_numpy(x):
    if isinstance(x, torch.Tensor):
        return x.detach().double().cpu().numpy()
    return np.asarray(x).astype(np.float64)


def assert_equal(actual, expected):
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(to_numpy(x), to_numpy(y), strict=True)


@pytest.fixture(
    params=["cpu", pytest.param("gpu", marks=engines("sm80")[0].marks)], name="platform"
)
def platform_fixture(request):
    if request.param == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("JAX has no CUDA device")
    platform = Platform(request.param)
    with jax.default_device(platform.device):
        yield platform


def opcodes(function, *arguments, **options):
    """Of the compiled program's instructions that can move data, with those inside fusions."""
    text = jax.jit(function, **options).lower(*arguments).compile().as_text()
    found = re.findall(r"^\s*(?:ROOT )?\S+ = .*? ([a-z-]+)\(", text, re.MULTILINE)
    free = ("parameter", "bitcast", "tuple", "get-tuple-element", "constant", "call")
    return [opcode for opcode in found if opcode not in free]


class Call(NamedTuple):
    function: Callable
    arguments: Callable
    # How many of the first arguments have a gradient.
    differentiable: int = 0


def qkv(p, *leading):
    return p.normal(*leading, 4, 64), p.normal(*leading, 2, 64), p.normal(*leading, 2, 64)


def experts(p):
    return p.normal(40, 64), p.normal(3, 64, 128), p.normal(3, 64, 64)


def indexer(p):
    return p.normal(8, 16, 128), p.normal(32, 128), p.float32(8, 16)


def sparse(p):
    return p.normal(8, 64, 576), p.normal(32, 576)


def attention_and_backward(q, k, v, dout):
    out, lse = instride.attention(q, k, v, causal=True, return_lse=True)
    return instride.attention_backward(dout, q, k, v, out, lse, causal=True)


def merge_and_backward(*parts):
    out, lse = instride.merge_attention(*parts)
    return instride.merge_attention_backward(parts[0], *parts, out, lse)


def sparse_and_backward(q, kv, indices):
    out, lse = instride.sparse_attention(q, kv, indices, return_lse=True)
    return instride.sparse_attention_backward(out, q, kv, indices, out, lse)[:2]


def append_and_attend(q, k, v, k_cache, v_cache, lengths):
    caches = instride.append_to_cache(k, v, k_cache, v_cache, lengths) or (k_cache, v_cache)
    return *caches, instride.attention(q, *caches, seqlens_k=lengths, causal=True)


def quantize_and_back(x):
    q = instride.quantize(x, "nvfp4", scale_layout="packed")
    return q.data, q.tensor_scale, q.dequantize()


def parts(p):
    return p.normal(2, 9, 4, 64), p.float32(2, 4, 9), p.normal(2, 9, 4, 64), p.float32(2, 4, 9)


CALLS = {
    "attention": Call(
        lambda q, k, v, n: instride.attention(q, k, v, causal=True, seqlens_k=n),
        lambda p: (*qkv(p, 2, 24), p.integers(1, 25, 2)),
        3,
    ),
    "attention with a bias": Call(
        lambda q, k, v, bias: instride.attention(q, k, v, bias=bias, return_lse=True),
        lambda p: (*qkv(p, 2, 24), p.float32(2, 1, 24, 24)),
        4,
    ),
    "attention, packed": Call(
        lambda q, k, v, sinks, starts: instride.attention(
            q, k, v, sinks=sinks, cu_seqlens_q=starts, window=[5, None], softcap=9, scale=0.2
        ),
        lambda p: (*qkv(p, 40), p.float32(4), p.starts(3, 40)),
        4,
    ),
    "attention with dropout": Call(
        lambda q, k, v: instride.attention(q, k, v, dropout=0.25, seed=2**63 + 5),
        lambda p: qkv(p, 2, 24),
        3,
    ),
    "attention_backward": Call(
        attention_and_backward, lambda p: (*qkv(p, 2, 24), p.normal(2, 24, 4, 64))
    ),
    "append_to_cache": Call(
        append_and_attend, lambda p: (*qkv(p, 2, 3), *qkv(p, 2, 16)[1:], p.integers(3, 17, 2))
    ),
    "merge_attention": Call(instride.merge_attention, parts, 4),
    "merge_attention_backward": Call(merge_and_backward, parts),
    "matmul": Call(
        lambda a, b: instride.matmul(a, b.T, alpha=0.5),
        lambda p: (p.normal(40, 64), p.normal(32, 64)),
        2,
    ),
    "matmul in fp8_block": Call(
        lambda a, b: instride.matmul(a, b, precision="fp8_block"),
        lambda p: (p.normal(40, 128), p.normal(128, 128)),
        2,
    ),
    "matmul of quantised factors": Call(
        lambda a, b: instride.matmul(
            instride.quantize(a, "mxfp8"), instride.quantize(b, "mxfp4").T
        ),
        lambda p: (p.normal(40, 64), p.normal(32, 64)),
    ),
    "grouped_matmul": Call(
        lambda a, w, bias, ends: instride.grouped_matmul(a, w, ends, bias=bias),
        lambda p: (*experts(p)[:2], p.float32(3, 128), p.ends(3, 40)),
        3,
    ),
    "grouped_matmul over the depth": Call(
        lambda a, w, ends: instride.grouped_matmul(a.T, w, ends),
        lambda p: (p.normal(40, 64), p.normal(40, 32), p.ends(3, 40)),
        2,
    ),
    "grouped_mlp": Call(
        lambda x, w1, w2, probs, b1, ends: instride.grouped_mlp(
            x, w1, w2, ends, probs=probs, b1=b1, activation="swiglu_oai", interleave=1
        ),
        lambda p: (*experts(p), p.float32(40), p.normal(3, 128), p.ends(3, 40)),
        5,
    ),
    "grouped_mlp of quantised weights": Call(
        lambda x, w1, w2, ends: instride.grouped_mlp(
            x, *[instride.quantize_weight(w, "mxfp8") for w in (w1, w2)], ends, precision="mxfp8"
        ),
        lambda p: (*experts(p), p.ends(3, 40)),
        3,
    ),
    "grouped_mlp_backward": Call(
        lambda x, w1, w2, c, ends: instride.grouped_mlp_backward(x, x, w1, w2, ends, c),
        lambda p: (*experts(p), p.normal(40, 128), p.ends(3, 40)),
    ),
    "moe": Call(
        lambda x, w1, w2, weights, ids: instride.moe(x, w1, w2, ids, weights),
        lambda p: (*experts(p), p.float32(40, 2), p.integers(-1, 3, 40, 2)),
        4,
    ),
    "moe_backward": Call(
        lambda x, w1, w2, c, ids: instride.moe_backward(x, x, w1, w2, ids, None, c),
        lambda p: (*experts(p), p.normal(80, 128), p.integers(0, 3, 40, 2)),
    ),
    "grouped_glu": Call(instride.grouped_glu, lambda p: (*experts(p)[:2], p.ends(3, 40))),
    "grouped_glu_backward": Call(
        instride.grouped_glu_backward,
        lambda p: (*experts(p)[::2], p.ends(3, 40), p.normal(40, 128)),
    ),
    "quantize": Call(quantize_and_back, lambda p: (p.normal(40, 64),)),
    "sparse_attention": Call(
        lambda q, kv, sinks, indices: instride.sparse_attention(q, kv, indices, sinks=sinks),
        lambda p: (*sparse(p), p.float32(64), p.integers(-1, 32, 8, 6)),
        3,
    ),
    "sparse_attention_backward": Call(
        sparse_and_backward, lambda p: (*sparse(p), p.integers(-1, 32, 8, 6))
    ),
    "indexer_scores": Call(instride.indexer_scores, indexer, 3),
    "indexer_scores_backward": Call(
        instride.indexer_scores_backward, lambda p: (p.float32(8, 32), *indexer(p))
    ),
    "topk": Call(
        lambda scores, lengths: instride.topk(scores, 5, lengths=lengths),
        lambda p: (p.float32(8, 32), p.integers(0, 33, 8)),
        1,
    ),
    "indexer_topk": Call(
        lambda q, k, weights: instride.indexer_topk(
            instride.quantize(q, "fp8_block"), instride.quantize(k, "fp8_block"), weights, 5
        ),
        indexer,
    ),
    "indexer_loss": Call(
        instride.indexer_loss, lambda p: (*indexer(p), *sparse(p), p.float32(8, 64)), 3
    ),
    "indexer_loss_backward": Call(
        instride.indexer_loss_backward,
        lambda p: (p.float32(), *indexer(p), *sparse(p), p.float32(8, 64)),
    ),
}

DIFFERENTIABLE = [name for name, call in CALLS.items() if call.differentiable]
