"""One small PyTorch call of every public function, in its plain, `out=` and quantised forms.

A call is a function of tensors that returns a tuple. Its floating-point inputs are all that vary.
"""

import inspect

import pytest
import torch

import instride
from support.frameworks import ints, randn

F32 = torch.float32
CALLS = {}

_SHAPES = {
    "q": (2, 5, 4, 64),
    "k": (2, 7, 2, 64),
    "v": (2, 7, 2, 64),
    "bias": (2, 1, 5, 7),
    "sinks": (4,),
    "other": (2, 5, 4, 64),
    "lse_a": (2, 4, 5),
    "lse_b": (2, 4, 5),
    "x": (12, 64),
    "y": (12, 64),
    "b": (64, 64),
    "w1": (3, 64, 128),
    "w2": (3, 64, 64),
    "b1": (3, 128),
    "probs": (12,),
    "routing": (12, 2),
    "rows": (3, 16, 576),
    "kv": (9, 576),
    "index_q": (3, 32, 128),
    "index_k": (9, 128),
    "weights": (3, 32),
}
_INTEGERS = {
    "lengths": ints(7, 6),
    "offsets": ints(5, 5, 12),
    "ids": (torch.arange(24, dtype=torch.int32) * 7 % 3).view(12, 2),
    "indices": ints([0, 8, -1, 3], [1, 2, 3, 4], [7, 7, 5, -1]),
    "cu_seqlens": ints(0, 3, 7),
}


class Call:
    def __init__(self, function, operators, is_differentiable):
        self.function, self.name = function, function.__name__
        self.names = list(inspect.signature(function).parameters)
        self.operators = {f"instride::{name}" for name in operators}
        self.is_differentiable = is_differentiable

    def inputs(self, device="cpu", seed=0):
        dtype = F32 if device == "cpu" else torch.bfloat16

        def make(at, name):
            if name in _INTEGERS:
                return _INTEGERS[name].to(device, copy=True)
            own = F32 if name.startswith("lse") else dtype
            return randn(*_SHAPES[name], dtype=own, scale=0.25, seed=10 * seed + at).to(device)

        return tuple(make(at, name) for at, name in enumerate(self.names))


def _call(*operators, differentiable=True):
    def register(function):
        CALLS[function.__name__] = Call(function, operators, differentiable)

    return register


@_call("attention")
def attention(q, k, v, bias, sinks, lengths):
    options = {"causal": True, "window": (3, None), "seqlens_k": lengths, "deterministic": True}
    return instride.attention(q, k, v, bias=bias, sinks=sinks, return_lse=True, **options)


@_call("attention")
def varlen_into_a_view(k, v, cu_seqlens):
    wide = torch.cat([k, v])
    options = {"cu_seqlens_q": cu_seqlens, "dropout": 0.25, "seed": 7, "deterministic": True}
    instride.attention(k[0], k[1], v[0], out=wide[1], **options)
    return (wide,)


@_call("attention", "attention_backward", differentiable=False)
def attention_backward(q, k, v, other, sinks):
    out, lse = instride.attention(q, k, v, sinks=sinks, return_lse=True)
    given = {"dq": torch.zeros_like(q), "dsinks": torch.zeros_like(sinks), "deterministic": True}
    found = instride.attention_backward(other, q, k, v, out, lse, sinks=sinks, **given)
    return *found, given["dsinks"]


@_call("append_to_cache", differentiable=False)
def append_to_cache(q, k, v, lengths):
    caches = torch.stack([k, v])
    instride.append_to_cache(q[:, :, :2], q[:, :, 2:], caches[0], caches[1], lengths)
    return (caches,)


@_call("merge_attention")
def merge_attention(q, lse_a, other, lse_b):
    return instride.merge_attention(q, lse_a, other, lse_b)


@_call("merge_attention_backward", differentiable=False)
def merge_attention_backward(q, lse_a, other, lse_b):
    return instride.merge_attention_backward(q, q, lse_a, other, lse_b, q, lse_a, dlse=lse_b)


@_call("matmul")
def matmul(x, b, y):
    total = y * 1
    instride.matmul(x, b, out=total, alpha=0.5, beta=2.0)
    return total, instride.matmul(x, b.T, out_dtype=F32)


@_call("grouped_matmul")
def grouped_matmul(x, w1, b1, offsets):
    return (instride.grouped_matmul(x, w1, offsets, bias=b1),)


@_call("grouped_mlp")
def grouped_mlp(x, w1, w2, probs, offsets):
    return (instride.grouped_mlp(x, w1, w2, offsets, probs=probs, precision="mxfp8"),)


@_call("moe")
def moe(x, w1, w2, b1, routing, ids):
    return (instride.moe(x, w1, w2, ids, routing, b1=b1),)


@_call("grouped_mlp", "grouped_mlp_backward", differentiable=False)
def grouped_mlp_backward(x, w1, w2, y, offsets):
    c, sums = torch.cat([x, y], 1), {"dw1": w1 * 1, "dw2": w2 * 1}
    instride.grouped_mlp(x, w1, w2, offsets, c=c)
    return instride.grouped_mlp_backward(y, x, w1, w2, offsets, c, accumulate=True, **sums)


@_call("moe", "moe_backward", differentiable=False)
def moe_backward(x, w1, w2, y, routing, ids):
    c = x.repeat(2, 2)
    instride.moe(x, w1, w2, ids, routing, c=c)
    return instride.moe_backward(y, x, w1, w2, ids, routing, c)


@_call("quantize", "grouped_glu", "grouped_glu_backward", differentiable=False)
def grouped_glu(x, w1, w2, y, offsets):
    c, rows = torch.cat([x, y], 1), instride.quantize(y, "mxfp8")
    a = instride.grouped_glu(x, w1, offsets, c=c, a_copies=(rows, None))
    return a, rows.data, rows.scales, instride.grouped_glu_backward(y, w2, offsets, c)


@_call("quantize", "dequantize", differentiable=False)
def quantize(x, y):
    q = instride.quantize(x, "nvfp4")
    wrapped = instride.Quantized(q.data, q.scales, format="nvfp4", tensor_scale=q.tensor_scale)
    return q.dequantize(), instride.quantize(y, "nvfp4", out=wrapped).T.dequantize(F32)


@_call("quantize", "matmul", "grouped_mlp")
def quantize_weight(x, b, w1, w2, offsets):
    first, second = (instride.quantize_weight(w, "mxfp8") for w in (w1, w2))
    frozen = instride.matmul(instride.quantize(x, "fp8_block"), b)
    return instride.grouped_mlp(x, first, second, offsets), frozen


@_call("sparse_attention")
def sparse_attention(rows, kv, indices):
    return (instride.sparse_attention(rows, kv, indices, deterministic=True),)


@_call("sparse_attention", "sparse_attention_backward", differentiable=False)
def sparse_attention_backward(rows, kv, indices):
    out, lse = instride.sparse_attention(rows, kv, indices, return_lse=True)
    found = instride.sparse_attention_backward(out, rows, kv, indices, out, lse, deterministic=True)
    return found[:2]


@_call("indexer_scores", "topk")
def indexer_scores(index_q, index_k, weights):
    return instride.topk(instride.indexer_scores(index_q, index_k, weights, deterministic=True), 4)


@_call("indexer_scores_backward", differentiable=False)
def indexer_scores_backward(index_q, index_k, weights):
    dscores = weights[:, :9].float()
    return instride.indexer_scores_backward(dscores, index_q, index_k, weights, deterministic=True)


@_call("quantize", "indexer_topk", differentiable=False)
def indexer_topk(index_q, index_k, weights):
    q, k = (instride.quantize(x, "fp8_block") for x in (index_q, index_k))
    return instride.indexer_topk(q, k, weights, 4)


def _target(rows, kv):
    return rows.detach(), kv.detach(), rows[..., 0].detach().float()


@_call("indexer_loss")
def indexer_loss(index_q, index_k, weights, rows, kv, indices):
    options = {"indices": indices, "deterministic": True}
    return (instride.indexer_loss(index_q, index_k, weights, *_target(rows, kv), **options),)


@_call("indexer_loss_backward", differentiable=False)
def indexer_loss_backward(index_q, index_k, weights, rows, kv):
    arguments = weights[0, 0].float(), index_q, index_k, weights, *_target(rows, kv)
    return instride.indexer_loss_backward(*arguments, deterministic=True)


each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
_DIFFERENTIABLE = {name: call for name, call in CALLS.items() if call.is_differentiable}
each_differentiable = pytest.mark.parametrize("call", _DIFFERENTIABLE.values(), ids=_DIFFERENTIABLE)


def loss_of(results):
    return sum(x.float().sin().sum() for x in results if x.is_floating_point())


def leaves_of(inputs):
    return [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]


def gradients_of(loss, leaves):
    tracked = [x for x in leaves if x.requires_grad]
    return torch.autograd.grad(loss, tracked, allow_unused=True, materialize_grads=True)


def step(call, function, inputs):
    """The results of `function`, and then the gradients if the call has them."""
    if not call.is_differentiable:
        return tuple(function(*inputs))
    leaves = leaves_of(inputs)
    results = function(*leaves)
    return *(x.detach() for x in results), *gradients_of(loss_of(results), leaves)
