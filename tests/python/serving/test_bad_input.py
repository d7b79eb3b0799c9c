"""Each bad call raises an error naming the argument, writes nothing and harms no later call."""

import pytest
import torch

import instride
from instride import Unsupported
from support.harness import same_bits
from support.serving import Append, Merge, MergeBackward, parts, served

LENGTHS = [(1, 40), (5, 9)]


def both(a, change, names="kv"):
    return {name: change(a[name]) for name in names}


CACHES = ["k_cache", "v_cache"]

# The error, a pattern in its message, and the changes to a good call `a` on the engine `e`.
# fmt: off
SHARED = [
    (TypeError, "page_table has dtype float32", lambda e, a: {"page_table": e.floats([[0], [1]])}),
    (TypeError, "page_table must be.*not list", lambda e, a: {"page_table": [[0], [1]]}),
    (ValueError, r"page_table has shape \(2,\)", lambda e, a: {"page_table": e.ints([0, 1])}),
    (ValueError, r"page_table has shape \(1, 2\)", lambda e, a: {"page_table": e.ints([[0, 1]])}),
    (ValueError, "seqlens_k has shape", lambda e, a: {"seqlens_k": e.ints([1, 2, 3])}),
    (TypeError, "seqlens_k has dtype float32", lambda e, a: {"seqlens_k": e.floats([1, 2])}),
    (TypeError, "k_scale must be.*not float", lambda e, a: {"k_scale": 0.5}),
    (TypeError, "v_scale has dtype bfloat16", lambda e, a: {"v_scale": e.randn(2)}),
    (ValueError, r"k_scale has shape \(4,\)", lambda e, a: {"k_scale": e.floats([1] * 4)}),
    (ValueError, r"v_scale has shape \(0,\)", lambda e, a: {"v_scale": e.floats([])}),
    (ValueError, "engine is 'sm100'", lambda e, a: {"engine": "sm100"}),
]
ATTENTION = [
    (ValueError, "cu_seqlens_k is given with page_table",
     lambda e, a: {"cu_seqlens_k": a["cu_seqlens_q"]}),
    (ValueError, "k has shape.*with page_table.*rank 4", lambda e, a: both(a, lambda x: x[0])),
    (ValueError, "v has shape", lambda e, a: {"v": a["v"][1:]}),
    (ValueError, "v has shape", lambda e, a: {"v": a["v"][:, :8]}),
    (ValueError, "k has shape", lambda e, a: {"k": a["k"][..., :32]}),
    (TypeError, "v has dtype bfloat16", lambda e, a: {"v": a["v"].bfloat16()}),
    (TypeError, "k has dtype .*e5m2", lambda e, a: both(a, lambda x: x.view(torch.float8_e5m2))),
    (TypeError, "q has dtype torch.uint8", lambda e, a: {"q": a["q"].to(torch.uint8)}),
    (ValueError, "k_scale is given, but k has dtype bfloat16",
     lambda e, a: both(a, torch.Tensor.bfloat16)),
    (ValueError, "out .*overlaps page_table",
     lambda e, a: {"page_table": a["out"].view(torch.int32)[:2, 0]}),
    (ValueError, "out .*overlaps v_scale",
     lambda e, a: {"v_scale": a["out"].view(torch.float32)[0, 0, :2]}),
    (Unsupported, "k has 1099511627776 pages; the limit is",
     lambda e, a: both(a, lambda x: x[:1].expand(2**40, -1, -1, -1))),
]
APPEND = [
    (TypeError, "seqlens_k must be.*not NoneType", lambda e, a: {"seqlens_k": None}),
    (TypeError, "v has dtype float16", lambda e, a: {"v": a["v"].half()}),
    (TypeError, "k has dtype int32", lambda e, a: both(a, torch.Tensor.int)),
    (TypeError, "k_cache has dtype float16", lambda e, a: both(a, torch.Tensor.half, CACHES)),
    (TypeError, "v_cache has dtype bfloat16", lambda e, a: {"v_cache": a["v_cache"].bfloat16()}),
    (ValueError, "k_scale is given, but k_cache has dtype bfloat16",
     lambda e, a: both(a, torch.Tensor.bfloat16, CACHES)),
    (ValueError, "k has shape.*without cu_seqlens_q", lambda e, a: {"cu_seqlens_q": None}),
    (ValueError, "k has shape.*with cu_seqlens_q", lambda e, a: both(a, lambda x: x[None])),
    (ValueError, "v has shape", lambda e, a: {"v": a["v"][1:]}),
    (ValueError, "k_cache has shape", lambda e, a: {"k_cache": a["k_cache"][:, :, :1]}),
    (ValueError, "k_cache has shape", lambda e, a: {"page_table": None}),
    (ValueError, "v_cache has shape", lambda e, a: {"v_cache": a["v_cache"][..., :8]}),
    (ValueError, "_cache .*overlaps ._cache", lambda e, a: {"v_cache": a["k_cache"]}),
    (ValueError, "k_cache .*overlaps itself",
     lambda e, a: {"k_cache": a["k_cache"][:1].expand_as(a["k_cache"])}),
    (Unsupported, "engine is set to",
     lambda e, a: {"engine": "sm80" if e.name == "cpu" else "cpu"}),
]
PARTS = [
    (ValueError, "out_a has shape.*rank 4", lambda e, a: {"out_a": a["out_a"][0, 0]}),
    (ValueError, "out_b has shape", lambda e, a: {"out_b": a["out_b"][..., :8]}),
    (ValueError, "lse_a has shape", lambda e, a: {"lse_a": a["lse_a"].mT}),
    (TypeError, "lse_b has dtype bfloat16", lambda e, a: {"lse_b": a["lse_b"].bfloat16()}),
    (TypeError, "lse_b must be.*not NoneType", lambda e, a: {"lse_b": None}),
    (TypeError, "out_b has dtype float16", lambda e, a: {"out_b": a["out_b"].half()}),
    (TypeError, "out_b has dtype int32", lambda e, a: {"out_b": a["out_b"].int()}),
    (ValueError, "out has shape", lambda e, a: {"out": a["out"][:1]}),
    (ValueError, "lse has shape", lambda e, a: {"lse": a["lse"].mT}),
]
MERGE = [
    (TypeError, "out_dtype", lambda e, a: {"out": None, "out_dtype": torch.int32}),
    (ValueError, "out .*overlaps out_b", lambda e, a: {"out_b": a["out"]}),
    (ValueError, "lse .*overlaps itself", lambda e, a: {"lse": a["lse"][:1].expand(2, -1, -1)}),
]
MERGE_BACKWARD = [
    (ValueError, "dout has shape", lambda e, a: {"dout": a["dout"][:1]}),
    (TypeError, "dout_b has dtype float32", lambda e, a: {"dout_b": a["dout_b"].float()}),
    (ValueError, "dlse has shape", lambda e, a: {"dlse": a["dlse"].mT}),
    (ValueError, "dlse_. .*overlaps dlse_.", lambda e, a: {"dlse_b": a["dlse_a"]}),
]
# fmt: on


def assert_refused(engine, function, good, cases):
    for error, pattern, change in cases:
        bad = good | change(engine, good)
        with pytest.raises(error, match=pattern) as raised:
            function(**bad)
        with pytest.raises(error) as explained:
            instride.explain(function, **bad)
        assert str(explained.value) == str(raised.value)
    if engine.device.type == "cuda":
        for name in [name for name, x in good.items() if torch.is_tensor(x)]:
            with pytest.raises((ValueError, Unsupported), match="cpu"):
                function(**good | {name: good[name].cpu()})


def test_attention(engine):
    call = served(engine, LENGTHS, e4m3="each")
    out = call.blank_outputs()["out"]
    assert_refused(engine, call.function, call.arguments | {"out": out}, SHARED + ATTENTION)
    assert out.isnan().all()
    call.check()


def test_append(engine):
    call = Append(engine, LENGTHS, e4m3="each")
    before, good = call.buffers(), call.arguments | {"engine": engine.name}
    assert_refused(engine, instride.append_to_cache, good, SHARED + APPEND)
    assert same_bits(call.buffers(), before)
    call.check()


@pytest.mark.parametrize(("form", "cases"), [(Merge, MERGE), (MergeBackward, MERGE_BACKWARD)])
def test_merge(engine, form, cases):
    call = form(engine, parts(engine, (2, 5, 3, 16)))
    outputs = call.blank_outputs()
    assert_refused(engine, call.function, call.arguments | outputs, PARTS + cases)
    assert all(x.isnan().all() for x in outputs.values())
    call.check(**outputs)


@pytest.mark.parametrize(
    ("options", "pattern"), [({}, "page_table"), ({"page_size": None, "e4m3": "one"}, "E4M3")]
)
def test_a_cache_has_no_backward(engine, options, pattern):
    call = served(engine, LENGTHS, **options)
    out, lse = call.run(q=call.qkv[0].detach().requires_grad_())
    call.judge((out.detach(), lse.detach()))
    with pytest.raises(Unsupported, match=pattern):
        out.sum().backward()


def test_a_short_workspace(engine):
    call = served(engine, [(1, 4000)])
    outputs, needed = call.blank_outputs(), call.explain().workspace_bytes
    short = torch.empty((needed - 1) // 4, device=engine.device)
    with pytest.raises(ValueError, match=f"workspace has {short.nbytes} bytes.*needs {needed}"):
        call.run_into(workspace=short, **outputs)
    assert all(x.isnan().all() for x in outputs.values())
