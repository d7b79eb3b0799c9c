"""Every public operation in every framework, against references that do not use the library."""

import inspect
from pathlib import Path

import pytest
import torch

import instride
from instride._reference import check_gemm, check_sparse, check_topk, formats, sparse
from instride._reference.merge import check_merge
from support import frameworks
from support.frameworks import from_numpy, ints, output_of, randn, to_numpy
from support.reference import (
    append_to_cache,
    check_attention,
    check_gradients,
    check_merge_gradients,
)

pytestmark = pytest.mark.filterwarnings("ignore::instride.LayoutWarning")

F32 = torch.float32


@pytest.fixture(params=frameworks.ALL)
def fw(request):
    return frameworks.start(request)


@pytest.fixture(params=frameworks.WITH_AUTOGRAD)
def autograd(request):
    return frameworks.start(request)


def differentiate(fw, function, inputs, douts, **constants):
    """The gradients of `inputs`, each under "d" and its name."""
    constants = fw.put(constants)

    def call(**named):
        results = function(**named, **constants)
        return results[: len(douts)] if isinstance(results, tuple) else (results,)

    gradients = fw.get(fw.gradients(call, fw.put(inputs), fw.put(douts)))
    assert {n: x.dtype for n, x in gradients.items()} == {n: x.dtype for n, x in inputs.items()}
    return {"d" + name: x for name, x in gradients.items()}


def garbage(like):
    return torch.full_like(like, torch.nan)


def test_the_suite_calls_every_public_function():
    source = Path(__file__).read_text()
    names = [name for name in instride.__all__ if inspect.isfunction(getattr(instride, name))]
    assert [name for name in names if f"instride.{name}" not in source] == []


# Attention


def qkv(dtype=torch.bfloat16):
    k, v = (randn(2, 45, 2, 64, dtype=dtype, seed=seed) for seed in (1, 2))
    return {"q": randn(2, 37, 4, 64, dtype=dtype), "k": k, "v": v}


def packed():
    tensors = {name: randn(70, 2, 64, seed=seed) for seed, name in enumerate("qkv")}
    return tensors, {"cu_seqlens_q": ints(0, 30, 30, 70), "causal": True, "window": (20, 0)}


def with_addends():
    addends = {"sinks": randn(4, dtype=F32), "bias": randn(1, 4, 37, 45)}
    return qkv() | addends, {"softcap": 9.0, "dropout": 0.25, "seed": 5}


each_attention = pytest.mark.parametrize("case", [packed, with_addends])


@each_attention
def test_attention(fw, case):
    tensors, options = case()
    results = instride.attention(**fw.put(tensors | options), return_lse=True)
    check_attention(*fw.get(results), **tensors, **options)


@pytest.mark.parametrize("dtype", [torch.float16, F32], ids=str)
def test_other_types(fw, dtype):
    tensors = qkv(dtype)
    if fw.on_gpu and dtype == F32:
        with pytest.raises(instride.Unsupported, match="float32"):
            instride.attention(**fw.put(tensors))
    else:
        check_attention(fw.get(instride.attention(**fw.put(tensors))), None, **tensors)


def test_views_and_a_given_output(fw):
    fused = randn(2, 6, 37, 64)
    q, k, v = (fw.put(fused).swapaxes(1, 2)[:, :, at : at + 2] for at in (0, 2, 4))
    out = fw.put(garbage(fused[:, :2])).swapaxes(1, 2)
    result = instride.attention(q, k, v, out=out)
    assert fw.is_immutable or result is out
    check_attention(fw.get(result), None, *fused.swapaxes(1, 2).split(2, 2))


@each_attention
def test_attention_backward(fw, case):
    tensors, options = case()
    dout, arguments = randn(*tensors["q"].shape, seed=3), fw.put(tensors | options)
    out, lse = instride.attention(**arguments, return_lse=True)
    given = fw.put({"d" + name: garbage(x) for name, x in list(tensors.items())[3:]})
    results = instride.attention_backward(fw.put(dout), out=out, lse=lse, **arguments, **given)
    gradients = fw.get(fw.written(results, *given.values()))
    check_gradients(dict(zip(tensors, gradients, strict=True)), dout, **tensors, **options)


@each_attention
def test_attention_autograd(autograd, case):
    tensors, options = case()
    shape = tensors["q"].shape
    dout, dlse = randn(*shape, seed=3), randn(*shape[:-3], shape[-2], shape[-3], dtype=F32)
    found = differentiate(
        autograd, instride.attention, tensors, (dout, dlse), return_lse=True, **options
    )
    check_gradients({n[1:]: x for n, x in found.items()}, dout, dlse=dlse, **tensors, **options)


def test_a_loss_of_lse_alone(autograd):
    def lse(**tensors):
        return instride.attention(**tensors, return_lse=True)[1]

    tensors, dlse = qkv(), randn(2, 4, 37, dtype=F32)
    found = differentiate(autograd, lse, tensors, (dlse,))
    dout = torch.zeros_like(tensors["q"])
    check_gradients({n[1:]: x for n, x in found.items()}, dout, dlse=dlse, **tensors)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_append_to_pages_and_attend(fw, dtype):
    q, k, v = randn(2, 3, 4, 64), randn(2, 3, 2, 64, seed=1), randn(2, 3, 2, 64, seed=2)
    caches = tuple(randn(6, 16, 2, 64, dtype=dtype, seed=seed) for seed in (1, 2))
    batch = {"seqlens_k": ints(34, 17), "page_table": ints([4, 0, 2], [5, 1, 3])}
    given = fw.put(caches)
    returned = instride.append_to_cache(*fw.put((k, v)), *given, **fw.put(batch))
    assert (returned is None) != fw.is_immutable
    written = returned or given
    append_to_cache(k, v, *caches, **batch)
    for found, expected in zip(fw.get(written), caches, strict=True):
        assert torch.equal(found.view(torch.uint8), expected.view(torch.uint8))
    out = instride.attention(fw.put(q), *written, causal=True, **fw.put(batch))
    check_attention(fw.get(out), None, q, *caches, causal=True, **batch)


def merge_case():
    parts = {}
    for seed, name in enumerate("ab"):
        parts[f"out_{name}"] = randn(9, 2, 64, seed=seed)
        parts[f"lse_{name}"] = randn(2, 9, dtype=F32, seed=seed)
    return parts, randn(9, 2, 64, seed=2), randn(2, 9, dtype=F32, seed=2)


def test_merge_and_its_backward(fw):
    named, dout, dlse = merge_case()
    parts = tuple(named.values())
    merged = instride.merge_attention(*fw.put(parts), out_dtype=fw.dtype(F32))
    check_merge(fw.get(merged), parts, F32)
    merged = instride.merge_attention(*fw.put(parts))
    gradients = instride.merge_attention_backward(
        *fw.put((dout, *parts)), *merged, dlse=fw.put(dlse)
    )
    check_merge_gradients(fw.get(gradients), parts, fw.get(merged), dout, dlse)


def test_merge_autograd(autograd):
    parts, dout, dlse = merge_case()
    found = differentiate(autograd, instride.merge_attention, parts, (dout, dlse))
    merged = autograd.get(instride.merge_attention(**autograd.put(parts)))
    gradients = [found["d" + name] for name in parts]
    check_merge_gradients(gradients, list(parts.values()), merged, dout, dlse)


# GEMMs

OFFSETS = ints(17, 17, 50)  # An empty group, and 6 rows of none.


def test_matmul(fw):
    a, weight, old = randn(40, 64), randn(48, 64), randn(40, 48, dtype=F32)
    out = instride.matmul(fw.put(a), fw.put(weight).T, out_dtype=fw.dtype(F32))
    assert fw.get(out).dtype == F32
    check_gemm({"out": fw.get(out)}, instride.matmul, a, weight.T)
    options = {"out": old, "alpha": 0.5, "beta": 2.0}
    out = instride.matmul(fw.put(a), fw.put(weight).T, **fw.put(options))
    check_gemm({"out": fw.get(out)}, instride.matmul, a, weight.T, **options)


def test_matmul_autograd(autograd):
    def linear(a, weight):
        return instride.matmul(a, weight.T, alpha=0.5)

    a, weight, dout = randn(40, 64), randn(48, 64), randn(40, 48)
    found = differentiate(autograd, linear, {"a": a, "weight": weight}, (dout,))
    check_gemm({"out": found["da"]}, instride.matmul, dout, weight, alpha=0.5)
    check_gemm({"out": found["dweight"]}, instride.matmul, dout.T, a, alpha=0.5)


def grouped_case():
    tensors = {"a": randn(56, 64), "w": randn(3, 64, 48), "bias": randn(3, 48)}
    return tensors, randn(56, 48), {"offsets": OFFSETS, "probs": randn(56, dtype=F32)}


def test_grouped_matmul_in_both_forms(fw):
    tensors, dout, rows = grouped_case()
    out = instride.grouped_matmul(**fw.put(tensors | rows))
    check_gemm({"out": fw.get(out)}, instride.grouped_matmul, **tensors, **rows)
    a, dbias = tensors["a"], fw.put(garbage(tensors["bias"]))
    out = instride.grouped_matmul(fw.put(a).T, fw.put(dout), dbias=dbias, **fw.put(rows))
    results = dict(zip(("out", "dbias"), fw.get(fw.written(out, dbias)), strict=True))
    check_gemm(results, instride.grouped_matmul, a.T, dout, **rows)


@pytest.mark.parametrize("names", [("a", "w", "bias"), ("bias",)], ids="-".join)
def test_grouped_matmul_autograd(autograd, names):
    tensors, dout, rows = grouped_case()
    a, w = tensors["a"], tensors["w"]
    inputs = {name: tensors.pop(name) for name in names}
    found = differentiate(autograd, instride.grouped_matmul, inputs, (dout,), **tensors, **rows)
    check_gemm({"dbias": found["dbias"]}, instride.grouped_matmul, a.T, dout, **rows)
    if "a" in names:
        check_gemm({"out": found["da"]}, instride.grouped_matmul, dout, w.mT, OFFSETS)
        check_gemm({"out": found["dw"]}, instride.grouped_matmul, a.T, dout, OFFSETS)


def test_autograd_where_groups_divide_the_sum(autograd):
    a, w, dout = randn(64, 56), randn(56, 48), randn(3, 64, 48)
    inputs = {"a": a, "w": w}
    found = differentiate(autograd, instride.grouped_matmul, inputs, (dout,), offsets=OFFSETS)
    check_gemm({"out": found["da"].T}, instride.grouped_matmul, w, dout.mT, OFFSETS)
    check_gemm({"out": found["dw"]}, instride.grouped_matmul, a.T, dout, OFFSETS)


def coarse(*shape):
    """Weights that every 8-bit format with a power-of-two scale holds exactly."""
    return (randn(*shape, dtype=F32, scale=3).round().clamp(-8, 8) / 32).bfloat16()


def mlp_case(routed):
    """Forward, backward, the inputs with a gradient in its order, the others, and the rows of c."""
    tensors = {"x": randn(56, 64), "w1": coarse(3, 64, 128), "w2": coarse(3, 64, 64)}
    biases = {"b1": randn(3, 128), "b2": randn(3, 64)}
    if not routed:
        tensors |= {"probs": randn(56, dtype=F32)} | biases
        return (
            instride.grouped_mlp,
            instride.grouped_mlp_backward,
            tensors,
            {"offsets": OFFSETS},
            56,
        )
    tensors |= {"expert_weights": randn(56, 2, dtype=F32)} | biases
    ids = (torch.arange(112, dtype=torch.int32) * 7 % 11 % 4).view(56, 2)  # Id 3 is skipped.
    options = {"expert_ids": ids, "activation": "swiglu_oai", "interleave": 1}
    return instride.moe, instride.moe_backward, tensors, options, 112


each_mlp = pytest.mark.parametrize("routed", [False, True], ids=["grouped_mlp", "moe"])


@each_mlp
def test_mlp_and_its_backward(fw, routed):
    forward, backward, tensors, options, rows = mlp_case(routed)
    arguments, c, dout = fw.put(tensors | options), fw.put(randn(rows, 128)), randn(56, 64, seed=1)
    out, c = fw.written(forward(**arguments, c=c), c)
    check_gemm(fw.get({"out": out, "c": c}), forward, **tensors, **options)
    given = fw.put({"d" + name: garbage(x) for name, x in list(tensors.items())[3:]})
    results = fw.written(backward(fw.put(dout), c=c, **arguments, **given), *given.values())
    found = {"d" + name: x for name, x in zip(tensors, fw.get(results), strict=True)}
    check_gemm(found, backward, dout, c=fw.get(c), **tensors, **options)


@each_mlp
@pytest.mark.parametrize("format", [None, "mxfp8"])
def test_mlp_autograd(autograd, routed, format):
    forward, backward, tensors, options, _ = mlp_case(routed)

    def call(w1, w2, **others):
        w1, w2 = (instride.quantize_weight(w, format) if format else w for w in (w1, w2))
        return forward(w1=w1, w2=w2, **others)

    dout = randn(56, 64, seed=1)
    found = differentiate(autograd, call, tensors, (dout,), **options)
    check_gemm(found, backward, dout, c=None, **tensors, **options)


def test_glu_and_its_backward(fw):
    x, w1, w2, dout = randn(56, 64), coarse(3, 64, 128), coarse(3, 64, 64), randn(56, 64, seed=1)
    rows, c = {"offsets": OFFSETS, "probs": randn(56, dtype=F32)}, fw.put(randn(56, 128))
    out, c = fw.written(instride.grouped_glu(*fw.put((x, w1)), c=c, **fw.put(rows)), c)
    check_gemm(fw.get({"out": out, "c": c}), instride.grouped_glu, x, w1, **rows)
    given = fw.put({"a": garbage(x), "dprobs": garbage(rows["probs"])})
    dc = instride.grouped_glu_backward(*fw.put((dout, w2)), c=c, **fw.put(rows), **given)
    found = dict(zip(("dc", *given), fw.get(fw.written(dc, *given.values())), strict=True))
    check_gemm(found, instride.grouped_glu_backward, dout, w2, c=fw.get(c), **rows)


# Formats


def rounded(x, format, axis):
    """The values that quantising leaves, in float32."""
    buffers = formats.quantize(to_numpy(x), format, axis=axis)
    length = x.shape[-2 if axis == -2 else -1]
    return from_numpy(formats.dequantize(buffers, format, axis=axis, length=length))


@pytest.mark.parametrize("format", formats.FORMATS)
def test_quantize_and_dequantize(fw, format):
    x = randn(20, 160)
    q, expected = instride.quantize(fw.put(x), format), formats.quantize(to_numpy(x), format)
    for name, buffer in expected._asdict().items():
        assert buffer is None or torch.equal(fw.get(getattr(q, name)), from_numpy(buffer)), name
    values = rounded(x, format, -1)
    assert torch.equal(fw.get(q.dequantize()), values.bfloat16())
    assert torch.equal(fw.get(q.T.dequantize(fw.dtype(F32))), values.T)
    wrapped = instride.Quantized(q.data, q.scales, format=format, tensor_scale=q.tensor_scale)
    assert instride.quantize(fw.put(-x), format, out=wrapped) is wrapped
    assert torch.equal(fw.get(wrapped.dequantize()), -values)


def check_scaled(fw, out, a, b, format=None):
    fp8_accumulator = fw.on_gpu and format == "fp8_block"
    options = {"input_type": torch.bfloat16, "fp8_accumulator": fp8_accumulator}
    check_gemm({"out": out}, instride.matmul, a, b, **options)


def test_quantised_factors(fw):
    a, b = randn(40, 96), randn(96, 48)
    weight = instride.quantize_weight(fw.put(b), "mxfp8")
    out = instride.matmul(instride.quantize(fw.put(a), "mxfp8"), weight)
    check_scaled(fw, fw.get(out), rounded(a, "mxfp8", -1), rounded(b, "mxfp8", -2))


def test_autograd_of_a_quantised_weight_in_float32(autograd):
    def linear(a, b):
        return instride.matmul(a, instride.quantize_weight(b, "mxfp8"))

    a, b, dout = randn(40, 96), randn(96, 48, dtype=F32), randn(40, 48)
    found = differentiate(autograd, linear, {"a": a, "b": b}, (dout,))
    check_scaled(autograd, found["da"], dout, rounded(b, "mxfp8", -1).T)
    check_scaled(autograd, found["db"], a.T, dout)


@pytest.mark.parametrize("format", ["mxfp8", "fp8_block"])
def test_autograd_with_precision(autograd, format):
    a, b, dout = randn(128, 256), randn(256, 128), randn(128, 128)
    found = differentiate(autograd, instride.matmul, {"a": a, "b": b}, (dout,), precision=format)
    weight = rounded(b, format, (-2, -1) if format == "fp8_block" else -1)
    check_scaled(autograd, found["da"], rounded(dout, format, -1), weight.T, format)
    check_scaled(autograd, found["db"], rounded(a, format, -2).T, rounded(dout, format, -2), format)


# Sparse attention


def sparse_case():
    tensors = {"q": randn(5, 16, 576), "kv": randn(40, 576), "sinks": randn(16, dtype=F32)}
    indices = (torch.arange(60, dtype=torch.int32) * 13 % 43 - 1).view(5, 12)
    return tensors, {"indices": indices, "lengths": ints(12, 0, 7, 12, 3)}, randn(5, 16, 512)


def test_sparse_attention_and_its_backward(fw):
    tensors, keys, dout = sparse_case()
    arguments = fw.put(tensors | keys)
    out, lse = instride.sparse_attention(**arguments, return_lse=True)
    check_sparse(fw.get({"out": out, "lse": lse}), "sparse_attention", tensors | keys)
    results = instride.sparse_attention_backward(fw.put(dout), out=out, lse=lse, **arguments)
    found = {"d" + name: x for name, x in zip(tensors, fw.get(results), strict=True)}
    forward = fw.get({"out": out, "lse": lse})
    check_sparse(found, "sparse_attention_backward", tensors | keys | forward | {"dout": dout})


def test_sparse_attention_autograd(autograd):
    tensors, keys, dout = sparse_case()
    found = differentiate(autograd, instride.sparse_attention, tensors, (dout,), **keys)
    out, lse = instride.sparse_attention(**autograd.put(tensors | keys), return_lse=True)
    forward = autograd.get({"out": out, "lse": lse})
    check_sparse(found, "sparse_attention_backward", tensors | keys | forward | {"dout": dout})


@pytest.mark.parametrize("uses_out", [False, True])
def test_sparse_attention_autograd_through_lse(autograd, uses_out):
    def attend(**arguments):
        return instride.sparse_attention(**arguments, return_lse=True)[not uses_out :]

    tensors, keys, dout = sparse_case()
    upstream = {"dout": dout * uses_out, "dlse": 20 * randn(5, 16, dtype=F32)}
    found = differentiate(autograd, attend, tensors, (*upstream.values(),)[not uses_out :], **keys)
    out, lse = instride.sparse_attention(**autograd.put(tensors | keys), return_lse=True)
    forward = autograd.get({"out": out, "lse": lse})
    check_sparse(found, "sparse_attention_backward", tensors | keys | forward | upstream)


INDEXER_GRADIENTS = "dq", "dk", "dweights"


def indexer_case():
    tensors = {"q": randn(5, 32, 128), "k": randn(40, 128), "weights": randn(5, 32, dtype=F32)}
    options = {"starts": ints(0, 3, 9, 0, 20), "ends": ints(40, 6, 9, 25, 40), "scale": 0.05}
    return tensors, options, randn(5, 40, dtype=F32)


def test_indexer_scores_and_its_backward(fw):
    tensors, options, dscores = indexer_case()
    arguments = fw.put(tensors | options)
    out = instride.indexer_scores(**arguments)
    check_sparse({"out": fw.get(out)}, "indexer_scores", tensors | options)
    results = fw.get(instride.indexer_scores_backward(fw.put(dscores), **arguments))
    found = dict(zip(INDEXER_GRADIENTS, results, strict=True))
    check_sparse(found, "indexer_scores_backward", tensors | options | {"dscores": dscores})


def test_indexer_scores_autograd(autograd):
    tensors, options, dscores = indexer_case()
    found = differentiate(autograd, instride.indexer_scores, tensors, (dscores,), **options)
    check_sparse(found, "indexer_scores_backward", tensors | options | {"dscores": dscores})


def test_indexer_of_quantised_operands(fw):
    tensors, options, _ = indexer_case()
    arguments, e4m3 = fw.put(tensors | options), {}
    for name in "qk":
        arguments[name] = instride.quantize(arguments[name], "fp8_block")
        data, scales, _ = formats.quantize(to_numpy(tensors[name]), "fp8_block")
        e4m3 |= {name: from_numpy(data), f"{name}_scales": from_numpy(scales[..., 0])}
    out = instride.indexer_scores(**arguments)
    check_sparse({"out": fw.get(out)}, "indexer_scores", tensors | options | e4m3)


def test_indexer_topk(fw):
    tensors, options, _ = indexer_case()
    # Small integers make every score exact.
    tensors = {name: x.round() for name, x in tensors.items()}
    options["scale"] = 0.5
    scores = sparse.evaluate("indexer_scores", tensors | options)["out"].float()
    results = fw.get(instride.indexer_topk(**fw.put(tensors | options), count=8))
    check_topk(*results, scores, 8, options["starts"], options["ends"])


def test_topk(fw):
    scores, lengths = randn(4, 50), ints(50, 3, 0, 20)
    results = instride.topk(fw.put(scores), 8, lengths=fw.put(lengths))
    check_topk(*fw.get(results), scores, 8, None, lengths)


def test_topk_autograd(autograd):
    scores, lengths, dvalues = randn(4, 50), ints(50, 3, 0, 20), randn(4, 8)
    found = differentiate(
        autograd, instride.topk, {"scores": scores}, (dvalues,), k=8, lengths=lengths
    )
    expected = torch.zeros(4, 51, dtype=scores.dtype)
    expected[torch.arange(4)[:, None], sparse.topk(scores, 8, None, lengths)[1]] = dvalues
    assert torch.equal(found["dscores"], expected[:, :50])


def loss_case():
    tensors, keys, _ = sparse_case()
    del tensors["sinks"]
    lse = sparse.evaluate("sparse_attention", tensors | keys)["lse"].float()
    indexer = dict(zip(("index_q", "index_k", "weights"), indexer_case()[0].values(), strict=True))
    return indexer, tensors | keys | {"lse": lse, "scale": 0.05}, torch.tensor(0.75)


def test_indexer_loss_and_its_backward(fw):
    indexer, others, dloss = loss_case()
    arguments = fw.put(indexer | others)
    loss = instride.indexer_loss(**arguments)
    check_sparse({"loss": fw.get(loss)}, "indexer_loss", indexer | others)
    results = fw.get(instride.indexer_loss_backward(fw.put(dloss), **arguments))
    found = dict(zip(INDEXER_GRADIENTS, results, strict=True))
    check_sparse(found, "indexer_loss_backward", indexer | others | {"dloss": dloss})


def test_indexer_loss_autograd(autograd):
    indexer, others, dloss = loss_case()
    found = differentiate(autograd, instride.indexer_loss, indexer, (dloss,), **others)
    found = {name.replace("index_", ""): x for name, x in found.items()}
    check_sparse(found, "indexer_loss_backward", indexer | others | {"dloss": dloss})


# Questions and refusals


def test_questions(fw):
    tensors = fw.put(qkv())
    engine = instride.explain(instride.attention, **tensors, causal=True).engine
    assert engine in (("sm90", "sm80") if fw.on_gpu else ("cpu",))
    like = qkv()["q"].to("cuda" if fw.on_gpu else "cpu")
    assert instride.preferred_row_stride(tensors["q"], 70) == instride.preferred_row_stride(
        like, 70
    )


def test_no_rows(fw):
    out = instride.matmul(*fw.put((randn(0, 64), randn(64, 48))))
    assert fw.get(out).shape == (0, 48)
    out = instride.matmul(*fw.put((randn(8, 0), randn(0, 48))))
    assert torch.equal(fw.get(out), torch.zeros(8, 48, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("error", "pattern", "change"),
    [
        (ValueError, r"k has shape \(2, 45, 2, 32\)", {"k": randn(2, 45, 2, 32)}),
        (TypeError, "v has dtype float16", {"v": randn(2, 45, 2, 64, dtype=torch.float16)}),
        (TypeError, "k must be a .*not list", {"k": [1.0]}),
        (TypeError, "seqlens_k", {"seqlens_k": torch.ones(2)}),
        (ValueError, "dropout", {"dropout": 1.5, "seed": 1}),
        (ValueError, "align", {"align": "middle"}),
    ],
    ids=["shape", "dtype", "list", "lengths", "dropout", "align"],
)
def test_bad_arguments_are_named(fw, error, pattern, change):
    with pytest.raises(error, match=pattern):
        instride.attention(**fw.put(qkv() | change))


def test_an_engine_of_another_device_is_refused(fw):
    with pytest.raises(instride.Unsupported):
        instride.attention(**fw.put(qkv()), engine="cpu" if fw.on_gpu else "sm80")


def test_frameworks_do_not_mix(fw):
    k = qkv()["k"]
    foreign = to_numpy(k) if fw.module is torch else k
    with pytest.raises(TypeError, match="k must be a"):
        instride.attention(**fw.put(qkv()) | {"k": foreign})


def test_what_has_no_gradient_says_so(autograd):
    slopes = {"alibi_slopes": randn(4, dtype=F32)}
    # Paddle turns every error of a backward into OSError.
    with pytest.raises((instride.Unsupported, OSError), match=r"alibi_slopes .*has no gradient"):
        differentiate(autograd, instride.attention, slopes, (qkv()["q"],), **qkv())


@pytest.mark.parametrize(
    "fw", [p for p in frameworks.ALL if p.id in ("numpy-cpu", "jax-cpu", "cupy-gpu")], indirect=True
)
def test_no_other_framework_is_imported(fw):
    name = fw.module_name
    code = f"""
import sys, instride, numpy, {name}
from {name}{".numpy" * (name == "jax")} import asarray
a = asarray(numpy.ones((8, 8), numpy.float16))
assert instride.matmul(a, a).tolist() == [[8] * 8] * 8
print(sorted(({{"torch", "paddle", "jax", "cupy"}} - {{"{name}"}}) & sys.modules.keys()))
"""
    assert output_of(code) == ["[]"]
