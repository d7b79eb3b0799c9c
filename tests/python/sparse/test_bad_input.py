"""Each bad call of the sparse family names its argument, writes nothing and harms no later one."""

import pytest
import torch

from instride import Unsupported
from support.harness import INF, NAN, Operators, same_bits
from support.sparse import FORMS, attention, scores


class Refusals:
    """Tries bad calls. At the end the outputs must be untouched, and the call must still work."""

    def __init__(self, call):
        self.call, self.outputs = call, call.blank_outputs()

    def __call__(self, error, pattern, **changes):
        with pytest.raises(error, match=pattern):
            self.call.run_into(**self.outputs | changes)

    def __enter__(self):
        return self, self.call.arguments | self.outputs

    def __exit__(self, kind, *_):
        if kind is None:
            blank = self.call.blank_outputs()
            assert same_bits(tuple(self.outputs.values()), tuple(blank.values()))
            self.call.check()


@pytest.mark.parametrize("form", [form for form in FORMS if "deterministic" not in form])
def test_every_tensors_type_and_rank(engine, form):
    with Refusals(FORMS[form](engine)) as (refuses, arguments):
        for name, x in arguments.items():
            if torch.is_tensor(x):
                refuses(TypeError, rf"^{name} .*list", **{name: [1]})
                refuses(TypeError, rf"^{name} has dtype.*float64", **{name: x.double()})
                refuses(
                    ValueError,
                    rf"^{name} has shape",
                    **{name: x[None, None, None] if x.dim() < 2 else x[None]},
                )


def test_attention(engine):
    with Refusals(FORMS["attention"](engine)) as (refuses, x):
        narrow = {"q": x["q"][..., :128], "kv": x["kv"][:, :128]}
        refuses(ValueError, "^q has head size 128.*512 or 576", **narrow)
        refuses(ValueError, "^kv has shape", kv=x["kv"][:, :512])
        refuses(TypeError, "^kv has dtype.*float16", kv=x["kv"].half())
        refuses(TypeError, "^indices has dtype", indices=x["indices"].float())
        refuses(TypeError, "^sinks has dtype", sinks=x["sinks"].half())
        refuses(TypeError, "^lse has dtype", lse=x["lse"].bfloat16())
        for name in ("indices", "lengths", "sinks", "out", "lse"):
            refuses(ValueError, f"^{name} has shape", **{name: x[name][1:]})
        refuses(ValueError, "^out has shape", out=torch.empty_like(x["q"]))
        refuses(ValueError, r"^out\b", out=x["out"][:1].expand_as(x["out"]))
        refuses(ValueError, r"^out\b.*\bq\b", out=x["q"][..., :512])
        for scale in (NAN, INF, 1e39):
            refuses(ValueError, "^scale", scale=scale)
        refuses(TypeError, "^scale", scale="1")
        refuses(ValueError, "^engine.*sm70", engine="sm70")


def test_attention_backward(engine):
    with Refusals(FORMS["attention_backward"](engine)) as (refuses, x):
        for name in ("dout", "out", "lse", "dq", "dkv", "dsinks"):
            refuses(ValueError, f"^{name} has shape", **{name: x[name][1:]})
        refuses(TypeError, "^dkv has dtype", dkv=x["dkv"].float())
        refuses(TypeError, "^lse", lse=None)
        refuses(ValueError, "^dsinks.*sinks", sinks=None)
        refuses(TypeError, "^deterministic", deterministic="yes")


def test_scores(engine):
    with Refusals(FORMS["scores"](engine)) as (refuses, x):
        refuses(ValueError, "^q has head size 64.*128", q=x["q"][..., :64], k=x["k"][:, :64])
        refuses(TypeError, "^k has dtype", k=x["k"].to(torch.float8_e4m3fn))
        refuses(TypeError, "^q has dtype", q=x["q"].to(torch.float8_e5m2))
        refuses(TypeError, "^weights has dtype", weights=x["weights"].half())
        refuses(TypeError, "^out has dtype", out=x["out"].bfloat16())
        refuses(ValueError, "^q_scales.*E4M3", q_scales=x["weights"])
        refuses(ValueError, "^scale", scale=NAN)
        for name in ("weights", "starts", "ends", "out"):
            refuses(ValueError, f"^{name} has shape", **{name: x[name][1:]})
    with Refusals(FORMS["scores_e4m3"](engine)) as (refuses, x):
        for name in ("q_scales", "k_scales"):
            refuses(ValueError, f"^{name} has shape", **{name: x[name][1:]})
            refuses(TypeError, f"^{name} has dtype", **{name: x[name].bfloat16()})


def test_e4m3_has_no_gradients_and_no_loss(engine):
    e4m3 = FORMS["scores_e4m3"](engine).arguments
    with Refusals(FORMS["scores_backward"](engine)) as (refuses, _):
        refuses(Unsupported, "^q .*E4M3", q=e4m3["q"], k=e4m3["k"])
    with Refusals(FORMS["dense_loss"](engine)) as (refuses, _):
        refuses(Unsupported, "^index_q .*E4M3", index_q=e4m3["q"][:, :8], index_k=e4m3["k"])


@pytest.mark.parametrize(("form", "name"), [("topk", "k"), ("indexer_topk", "count")])
def test_selections(engine, form, name):
    with Refusals(FORMS[form](engine)) as (refuses, x):
        refuses(ValueError, f"^{name} is -1", **{name: -1})
        refuses(TypeError, f"^{name} ", **{name: 2.5})
        refuses(ValueError, f"^values has .* columns, but {name} is 3", **{name: 3})
        refuses(TypeError, "^indices has dtype", indices=x["indices"].long())
        refuses(TypeError, "^values has dtype", values=x["values"].half())


def test_loss(engine):
    with Refusals(FORMS["loss"](engine)) as (refuses, x):
        refuses(ValueError, "^q has 8 rows.*9", q=x["q"][1:], lse=x["lse"][1:])
        refuses(ValueError, "^kv has 399 keys.*400", kv=x["kv"][1:])
        refuses(ValueError, "^lse has shape", lse=x["lse"].T)
        refuses(ValueError, "^lengths .*without indices", indices=None)
        refuses(ValueError, "^ends .*with indices", ends=x["lengths"])
        refuses(ValueError, "^attention_scale", attention_scale=INF)


def test_dloss_is_refused_from_its_metadata_alone(engine):
    with Refusals(FORMS["loss_backward"](engine)) as (refuses, x):
        two, half, none = x["dloss"].expand(2), x["dloss"].half(), x["dloss"].expand(0)
        with Operators() as operators:
            refuses(ValueError, r"^dloss has shape \(2,?\).*one element", dloss=two)
            refuses(ValueError, "^dloss has shape", dloss=none)
            refuses(TypeError, "^dloss has dtype float16", dloss=half)
            refuses(TypeError, "^dloss .*float", dloss=1.0)
        assert operators.seen == []


def test_a_gpu_takes_no_float32_and_no_tensor_of_the_host(gpu_engine):
    for call in (
        attention(gpu_engine, 2, 2, 5, dtype=torch.float32),
        scores(gpu_engine, 2, 2, 5, dtype=torch.float32),
    ):
        with pytest.raises(Unsupported, match="float32"):
            call.run()
    for form, name in [("attention", "indices"), ("topk", "lengths"), ("loss_backward", "dloss")]:
        with Refusals(FORMS[form](gpu_engine)) as (refuses, x):
            refuses(ValueError, f"^{name} .*cpu", **{name: x[name].cpu()})
