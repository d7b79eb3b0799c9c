"""Each bad backward call raises an error naming the argument, and writes nothing."""

import pytest
import torch

import instride
from instride import Unsupported
from support.harness import Backward

# The error, a pattern in its message, and the changes to a good call `a` on the engine `e`.
# fmt: off
CASES = [
    (TypeError, "dout must be a torch.Tensor.*not NoneType", lambda e, a: {"dout": None}),
    (TypeError, "out must be a torch.Tensor.*not NoneType", lambda e, a: {"out": None}),
    (TypeError, "lse must be a torch.Tensor.*not NoneType", lambda e, a: {"lse": None}),
    (TypeError, "dsinks must be a torch.Tensor.*not bool", lambda e, a: {"dsinks": True}),
    (TypeError, "dout has dtype float32; it must be bf", lambda e, a: {"dout": a["dout"].float()}),
    (TypeError, "lse has dtype float16", lambda e, a: {"lse": a["lse"].half()}),
    (TypeError, "dlse has dtype float16", lambda e, a: {"dlse": a["dlse"].half()}),
    (TypeError, "dk has dtype float32", lambda e, a: {"dk": a["dk"].float()}),
    (TypeError, "dsinks has dtype float32", lambda e, a: {"dsinks": a["dsinks"].float()}),
    (TypeError, "dbias is given, but bias has dtype bool", lambda e, a: {"bias": a["bias"] > 0}),
    (ValueError, r"dout has shape \(1, 6, 4, 16\)", lambda e, a: {"dout": a["dout"][:1]}),
    (ValueError, "out has shape", lambda e, a: {"out": a["out"][..., :8]}),
    (ValueError, "lse has shape", lambda e, a: {"lse": a["lse"].mT}),
    (ValueError, "dlse has shape", lambda e, a: {"dlse": a["dlse"][0]}),
    (ValueError, "dq has shape", lambda e, a: {"dq": a["dq"][:, :5]}),
    (ValueError, "dv has shape", lambda e, a: {"dv": a["dv"][:, :, :1]}),
    (ValueError, "dbias has shape", lambda e, a: {"dbias": a["dbias"][None]}),
    (ValueError, "k has shape", lambda e, a: {"k": a["k"][0]}),
    (ValueError, "dsinks is given without sinks", lambda e, a: {"sinks": None}),
    (ValueError, "dbias is given without bias", lambda e, a: {"bias": None}),
    (ValueError, "dq .*overlaps dout", lambda e, a: {"dout": a["dq"]}),
    (ValueError, "dq .*overlaps out", lambda e, a: {"out": a["dq"]}),
    (ValueError, "dk .*overlaps k", lambda e, a: {"k": a["dk"]}),
    (ValueError, "dv .*overlaps dk", lambda e, a: {"dv": a["dk"]}),
    (ValueError, "dk .*overlaps itself", lambda e, a: {"dk": a["dk"][:1].expand_as(a["k"])}),
    (ValueError, "dbias .*overlaps itself", lambda e, a: {"dbias": a["dbias"][:1].expand(6, 9)}),
    (ValueError, "dout is a lazily negated", lambda e, a: {"dout": torch._neg_view(a["dout"])}),
    (ValueError, "dq is a leaf", lambda e, a: {"dq": a["dq"].detach().requires_grad_()}),
    (ValueError, "seed is None; with dropout", lambda e, a: {"dropout": 0.1}),
    (ValueError, "softcap is -1", lambda e, a: {"softcap": -1}),
    (TypeError, "deterministic must be a bool", lambda e, a: {"deterministic": "yes"}),
    (Unsupported, "page_table", lambda e, a: {"page_table": e.ints([[0], [1]])}),
]
# fmt: on


def good_call(engine):
    q, k, v = engine.qkv(2, 6, 9, d=16)
    return Backward(engine, q, k, v, sinks=engine.randn(4), bias=engine.randn(6, 9), use_lse=True)


def test_bad_arguments(engine):
    call = good_call(engine)
    outputs = call.blank_outputs()
    good = call.arguments | outputs
    for error, pattern, change in CASES:
        bad = good | change(engine, good)
        with pytest.raises(error, match=pattern) as raised:
            instride.attention_backward(**bad)
        with pytest.raises(error) as explained:
            instride.explain(instride.attention_backward, **bad)
        assert str(explained.value) == str(raised.value)
    assert all(x.isnan().all() for x in outputs.values())
    call.check(**outputs)


def test_a_tensor_on_another_device(gpu_engine):
    call = good_call(gpu_engine)
    good = call.arguments | call.blank_outputs()
    for name in ["dout", "lse", "dlse", "dv", "dbias"]:
        with pytest.raises(ValueError, match=f"{name} is on cpu"):
            instride.attention_backward(**good | {name: good[name].cpu()})


def test_a_short_workspace(engine):
    call = good_call(engine)
    outputs, needed = call.blank_outputs(), call.explain().workspace_bytes
    short = torch.empty((needed - 1) // 4, device=engine.device)
    with pytest.raises(ValueError, match=f"workspace has {short.nbytes} bytes.*needs {needed}"):
        call.run_into(workspace=short, **outputs)
    assert all(x.isnan().all() for x in outputs.values())
