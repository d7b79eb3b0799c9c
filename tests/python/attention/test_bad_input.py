"""Each bad call raises an error naming the argument, writes nothing and harms no later call."""

import pytest
import torch

import instride
from instride import Unsupported, distributed
from support.harness import INF, NAN, engines, same_bits

B, SQ, SK, H, HK, D = 2, 6, 9, 4, 2, 16


def packed(e, a, **changes):
    tensors = {name: a[name].flatten(0, 1) for name in ("q", "k", "v", "out")}
    return {**tensors, "cu_seqlens_q": e.ints([0, 5, 12]), **changes}


def heads(a, count):
    return {name: a[name][:, :, :1].expand(-1, -1, count, -1) for name in "kv"}


# The error, a pattern in its message, and the changes to a good call `a` on the engine `e`.
# fmt: off
CASES = [
    (ValueError, r"q has shape \(4, 16\).*rank 4", lambda e, a: {"q": a["q"][0, 0]}),
    (ValueError, r"q has shape \(\)", lambda e, a: {"q": a["q"][0, 0, 0, 0]}),
    (ValueError, "q has shape.*without cu_seqlens_q", lambda e, a: {"q": a["q"][0]}),
    (ValueError, "q has rank 7", lambda e, a: {"q": a["q"][None, None, None]}),
    (ValueError, "k has shape.*rank 4", lambda e, a: {"k": a["k"].flatten(2)}),
    (ValueError, "v has shape.*rank 4", lambda e, a: {"v": a["v"][None]}),
    (ValueError, "q has shape.*with cu_seqlens_q", lambda e, a: {"cu_seqlens_q": e.ints([0, 6])}),
    (ValueError, "q has 4 heads and k has 3", lambda e, a: heads(a, 3)),
    (ValueError, "q has 4 heads and k has 8", lambda e, a: heads(a, 8)),
    (ValueError, "k has 0 heads", lambda e, a: heads(a, 0)),
    (ValueError, "q has head size 0", lambda e, a: {"q": a["q"][..., :0], "k": a["k"][..., :0]}),
    (ValueError, "k has shape", lambda e, a: {"k": a["k"][..., :8]}),
    (ValueError, "k has shape", lambda e, a: {"k": a["k"][:1]}),
    (ValueError, "v has shape", lambda e, a: {"v": a["v"][:, :5]}),
    (ValueError, "v has shape", lambda e, a: {"v": a["v"][:, :, :1]}),
    (ValueError, "out has shape", lambda e, a: {"out": a["out"][..., :8]}),
    (ValueError, "out has shape", lambda e, a: {"out": a["out"].transpose(1, 2)}),
    (ValueError, "out .*overlaps itself", lambda e, a: {"out": a["out"][:1].expand(B, -1, -1, -1)}),
    (ValueError, "out .*overlaps itself",
     lambda e, a: {"out": a["out"].as_strided(a["q"].shape, (384, 64, 8, 1))}),
    (ValueError, "out .*overlaps q", lambda e, a: {"q": a["out"]}),
    (ValueError, "out .*overlaps v",
     lambda e, a: {"v": a["out"][:, 5:, 2:].expand(-1, SK, -1, -1)}),
    (ValueError, "out .*overlaps sinks", lambda e, a: {"sinks": a["out"][1, 2, :, 3]}),
    (TypeError, "q must be a torch.Tensor or .*, not list", lambda e, a: {"q": [1.0]}),
    (TypeError, "k must be a torch.Tensor.*not NoneType", lambda e, a: {"k": None}),
    (TypeError, "v must be.*not numpy.ndarray", lambda e, a: {"v": a["v"].float().cpu().numpy()}),
    (TypeError, "seqlens_k must be.*not list", lambda e, a: {"seqlens_k": [3, 4]}),
    (TypeError, "q has dtype torch.float64", lambda e, a: {"q": a["q"].double()}),
    (TypeError, "q has dtype int32", lambda e, a: {"q": a["q"].int()}),
    (TypeError, "k has dtype float16; it must be bfloat16", lambda e, a: {"k": a["k"].half()}),
    (TypeError, "v has dtype torch.float8", lambda e, a: {"v": a["v"].to(torch.float8_e4m3fn)}),
    (TypeError, "out has dtype float16", lambda e, a: {"out": a["out"].view(torch.float16)}),
    (TypeError, "k .*device meta", lambda e, a: {"k": a["k"].to("meta")}),
    (TypeError, "bias .*not a strided tensor", lambda e, a: {"bias": e.randn(SQ, SK).to_sparse()}),
    (ValueError, "k is a lazily negated view", lambda e, a: {"k": torch._neg_view(a["k"])}),
    (TypeError, "cu_seqlens_q has dtype float32",
     lambda e, a: packed(e, a, cu_seqlens_q=e.floats([0, 12]))),
    (ValueError, r"cu_seqlens_q has shape \(0,\)",
     lambda e, a: packed(e, a, cu_seqlens_q=e.ints([]))),
    (ValueError, "cu_seqlens_q has shape",
     lambda e, a: packed(e, a, cu_seqlens_q=e.ints([[0, 9]]))),
    (ValueError, "cu_seqlens_k has shape", lambda e, a: packed(e, a, cu_seqlens_k=e.ints([0, 9]))),
    (ValueError, "cu_seqlens_k is given without", lambda e, a: {"cu_seqlens_k": e.ints([0, 4, 9])}),
    (ValueError, "seqlens_q has shape", lambda e, a: {"seqlens_q": e.ints([1, 2, 3])}),
    (TypeError, "seqlens_k has dtype torch.int16",
     lambda e, a: {"seqlens_k": e.ints([1, 2], torch.int16)}),
    (ValueError, "sinks has shape", lambda e, a: {"sinks": e.floats([0] * HK)}),
    (TypeError, "sinks has dtype int32", lambda e, a: {"sinks": e.ints([0] * H)}),
    (ValueError, "alibi_slopes has shape", lambda e, a: {"alibi_slopes": e.randn(H, B)}),
    (ValueError, "bias has shape", lambda e, a: {"bias": e.randn(SK, SQ)}),
    (ValueError, "bias has shape", lambda e, a: {"bias": e.randn(1, B, H, SQ, SK)}),
    (TypeError, "bias has dtype float16", lambda e, a: {"bias": e.randn(SK, dtype=torch.float16)}),
    (TypeError, "causal must be a bool, not str", lambda e, a: {"causal": "no"}),
    (TypeError, "return_lse must be a bool", lambda e, a: {"return_lse": None}),
    (TypeError, "deterministic must be a bool", lambda e, a: {"deterministic": 0.5}),
    (TypeError, "scale must be a real number, not torch.Tensor",
     lambda e, a: {"scale": e.floats(1)}),
    (ValueError, "scale is nan", lambda e, a: {"scale": NAN}),
    (ValueError, "scale is inf", lambda e, a: {"scale": 1e300}),
    (ValueError, "scale does not fit", lambda e, a: {"scale": 10**400}),
    (ValueError, "softcap is 0", lambda e, a: {"softcap": 0.0}),
    (ValueError, "softcap is -1", lambda e, a: {"softcap": -1}),
    (ValueError, "softcap is inf", lambda e, a: {"softcap": INF}),
    (ValueError, "window has left side -1.*None", lambda e, a: {"window": (-1, -1)}),
    (ValueError, "window has right side -3", lambda e, a: {"window": (4, -3), "causal": True}),
    (ValueError, r"window is \(1, 2, 3\)", lambda e, a: {"window": (1, 2, 3)}),
    (TypeError, "window must be a pair", lambda e, a: {"window": 128}),
    (TypeError, "window's left side must be an integer", lambda e, a: {"window": (1.5, 0)}),
    (ValueError, "align is 'top'.*'top_left'", lambda e, a: {"align": "top"}),
    (TypeError, "align must be a string", lambda e, a: {"align": None}),
    (ValueError, "engine is 'sm100'.*'sm90', 'sm80', 'cpu'", lambda e, a: {"engine": "sm100"}),
    (Unsupported, "engine is set to",
     lambda e, a: {"engine": "sm80" if e.name == "cpu" else "cpu"}),
    (ValueError, "dropout is 1; it must be", lambda e, a: {"dropout": 1.0}),
    (ValueError, "dropout is nan", lambda e, a: {"dropout": NAN}),
    (ValueError, "dropout is -0.1", lambda e, a: {"dropout": -0.1}),
    (TypeError, "dropout must be a real number", lambda e, a: {"dropout": e.floats([0.1, 0.2])}),
    (TypeError, "seed has dtype int32; it must be int64", lambda e, a: {"seed": e.ints([1])}),
    (ValueError, r"seed has shape \(2,\); it must have one",
     lambda e, a: {"seed": e.ints([1, 2], torch.int64)}),
    (TypeError, "seed must be an integer.*not float", lambda e, a: {"seed": 1.0}),
    (TypeError, "seed must be an integer", lambda e, a: {"seed": "1"}),
    (ValueError, "page_table has shape", lambda e, a: {"page_table": e.ints([0, 1])}),
    (Unsupported, "q has head size 584; the limit is",
     lambda e, a: {"q": e.randn(B, SQ, H, 584), "k": e.randn(B, SK, HK, 584)}),
    (Unsupported, "k has 1073741824 rows; the limit is",
     lambda e, a: {name: a[name][:, :1].expand(-1, 2**30, -1, -1) for name in "kv"}),
    (Unsupported, "q has .* rows; the limit is",
     lambda e, a: {"q": a["q"][:, :1].expand(-1, 2**45, -1, -1), "out": None}),
]
# fmt: on


@pytest.mark.parametrize(("error", "pattern", "change"), CASES, ids=[case[1] for case in CASES])
def test_bad_argument(engine, error, pattern, change):
    q, k, v = engine.qkv(B, SQ, SK, H, HK, D)
    good = {"q": q, "k": k, "v": v, "out": torch.full_like(q, 7), "engine": engine.name}
    expected, _ = engine.run(q, k, v)
    bad = good | change(engine, good)
    with pytest.raises(error, match=pattern) as raised:
        instride.attention(**bad)
    with pytest.raises(error) as explained:
        instride.explain(instride.attention, **bad)
    assert str(explained.value) == str(raised.value)
    assert (good["out"] == 7).all()
    assert same_bits(instride.attention(**good), expected)


@pytest.mark.parametrize("name", ["k", "out", "seqlens_k", "sinks", "seed"])
def test_a_tensor_on_another_device(gpu_engine, name):
    q, k, v = gpu_engine.qkv(B, SQ, SK, H, HK, D)
    good = {"k": k, "v": v, "out": torch.full_like(q, 7)}
    good |= {"seqlens_k": gpu_engine.ints([3, 4]), "sinks": gpu_engine.floats([0] * H)}
    good["seed"] = gpu_engine.ints([1], torch.int64)
    with pytest.raises(ValueError, match=f"{name} is on cpu"):
        gpu_engine.run(q, **good | {name: good[name].cpu()})
    assert (good["out"] == 7).all()
    gpu_engine.check(q, **good)


def test_float32_on_a_gpu(gpu_engine):
    with pytest.raises(Unsupported, match="q has dtype float32"):
        instride.attention(*gpu_engine.qkv(1, 5, 5, dtype=torch.float32))


@pytest.mark.parametrize("engine", engines("cpu", "sm90"), indirect=True)
def test_a_short_workspace(engine):
    q, k, v = engine.qkv(200, SQ, SK, H, HK, D)  # A small call on sm90 needs none.
    needed = engine.explain(q, k, v).workspace_bytes
    out, short = torch.full_like(q, 7), q.new_empty(needed // 4 - 1, dtype=torch.float32)
    with pytest.raises(ValueError, match=f"workspace has {needed - 4} bytes.*needs {needed}"):
        engine.run_into(q, k, v, out=out, workspace=short)
    assert (out == 7).all()
    engine.check(q, k, v, out=out)


def test_an_output_between_the_rows_of_its_inputs_is_no_overlap(engine):
    q, k, v, out = engine.randn(B, SQ, 4, H, D).unbind(2)
    engine.check(q, k, v, out=out)


@pytest.mark.parametrize("fn", [print, distributed.attention, distributed.moe])
def test_explain_takes_only_the_operations(fn):
    with pytest.raises(TypeError, match=r"fn must be instride\.attention"):
        instride.explain(fn, *torch.ones(3, 1, 2, 1, 8))
