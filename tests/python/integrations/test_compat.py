"""The names and signatures of `instride.compat`, and what its other test files share."""

import inspect

import pytest
import torch

from instride import compat
from instride._reference.rule import Output, distance, judge, largest
from support.harness import INF, engines

# These functions choose their own engine, so here an engine only stands for its device.
on_each_device = pytest.mark.parametrize("engine", engines("cpu", "sm90"), indirect=True)
on_gpu = pytest.mark.parametrize("engine", engines("sm90"), indirect=True)


def compiled(function, backend="inductor", **options):
    """PyTorch's caches on disk do not notice a change to an operator."""
    torch.compiler.reset()
    graph = torch.compile(function, backend=backend, fullgraph=True, **options)

    def run(*args, **kwargs):
        with torch.compiler.config.patch(force_disable_caches=True):
            return graph(*args, **kwargs)

    return run


def step(function, *tensors, used=slice(None)):
    """The results of `function`, and the gradients of its arguments from those that are `used`."""
    inputs = [x.detach().requires_grad_() for x in tensors]
    torch.manual_seed(0)
    results = function(*inputs)
    results = results[:2] if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(1)
    incoming = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in results]
    gradients = torch.autograd.grad(results[used], inputs, incoming[used], materialize_grads=True)
    return tuple(x.detach() for x in results), gradients


def assert_accurate(results, exact, plain, factor=2):
    """The accuracy rule, given a formula's values in float64 and in the input type."""
    outputs = []
    for index, (x, wanted, baseline) in enumerate(zip(results, exact, plain, strict=True)):
        error = largest(distance(baseline, wanted))
        assert error.isfinite()
        outputs.append(Output(f"#{index}", x.cpu(), baseline.dtype, wanted, error, wanted.isinf()))
    judge(outputs, factor, 1)


def assert_step_is_accurate(function, formula, *tensors, **options):
    """`formula` runs on the CPU."""
    results, gradients = step(function, *tensors, **options)
    exact = step(formula, *(x.cpu().double() for x in tensors), **options)
    plain = step(formula, *(x.cpu() for x in tensors), **options)
    assert_accurate(results, exact[0], plain[0])
    assert_accurate(gradients, exact[1], plain[1], 3)


def one_sequence(
    q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None
):
    """FlashAttention's out and lse for q (Sq, H, D), k and v (Sk, Hk, D)."""
    (queries, heads, d), (keys, kv_heads, _) = q.shape, k.shape
    k, v = (x.repeat_interleave(heads // kv_heads, 1) for x in (k, v))
    x = torch.einsum("ihd,jhd->hij", q, k) * (d**-0.5 if softmax_scale is None else softmax_scale)
    if softcap > 0:
        x = softcap * (x / softcap).tanh()
    ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    if alibi_slopes is not None:
        x = x - (alibi_slopes.cpu().double()[:, None, None] * ahead.abs()).to(x.dtype)
    left, right = (INF if side < 0 else side for side in window_size)
    seen = (ahead >= -left) & (ahead <= (0 if causal else right))
    is_empty = ~seen.any(-1)
    x = x.masked_fill(~seen, -INF).masked_fill(is_empty[:, None], 0)
    out = torch.einsum("hij,jhd->ihd", x.softmax(-1) * seen, v)
    lse = x.logsumexp(-1).masked_fill(is_empty, INF)
    return out, lse.to(torch.promote_types(lse.dtype, torch.float32))


def each_sequence(qs, ks, vs, alibi_slopes=None, **options):
    """The outs and the lses of `one_sequence`."""
    if alibi_slopes is None or alibi_slopes.dim() == 1:
        alibi_slopes = [alibi_slopes] * len(qs)
    results = [
        one_sequence(q, k, v, alibi_slopes=slopes, **options)
        for q, k, v, slopes in zip(qs, ks, vs, alibi_slopes, strict=True)
    ]
    return zip(*results, strict=True)


def dense_formula(q, k, v, **options):
    return tuple(map(torch.stack, each_sequence(q, k, v, **options)))


OPTIONS = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
    "alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
LENGTHS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"

# Those of flash-attn 2.8.4, and FlashAttention-3's used lengths.
SIGNATURES = {
    "flash_attn_func": f"(q, k, v, {OPTIONS})",
    "flash_attn_qkvpacked_func": f"(qkv, {OPTIONS})",
    "flash_attn_kvpacked_func": f"(q, kv, {OPTIONS})",
    "flash_attn_varlen_func": (
        f"(q, k, v, {LENGTHS}, {OPTIONS}, block_table=None, *, seqused_q=None, seqused_k=None)"
    ),
    "flash_attn_varlen_qkvpacked_func": f"(qkv, cu_seqlens, max_seqlen, {OPTIONS})",
    "flash_attn_varlen_kvpacked_func": f"(q, kv, {LENGTHS}, {OPTIONS})",
    "flash_attn_with_kvcache": (
        "(q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
        "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, "
        "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
        "rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False)"
    ),
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures_are_flash_attentions(name):
    parameters = inspect.signature(getattr(compat, name)).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == SIGNATURES[name]


def test_signature_is_pytorchs():
    theirs = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    ours = inspect.signature(compat.scaled_dot_product_attention).parameters.values()
    assert [(p.name, p.default, p.kind is p.KEYWORD_ONLY) for p in ours] == [
        (
            a.name,
            a.default_value if a.has_default_value() else inspect.Parameter.empty,
            a.kwarg_only,
        )
        for a in theirs
    ]


def test_nothing_else_is_public():
    public = {name for name in vars(compat) if not name.startswith("_")}
    assert (
        public
        == set(compat.__all__)
        == {*SIGNATURES, "scaled_dot_product_attention", "bert_padding"}
    )
