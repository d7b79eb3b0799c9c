"""Each bad call of the GEMM family names its argument, writes nothing and harms no later one."""

import pytest
import torch

import instride
from instride import Unsupported
from support.gemm import FORMS, Call
from support.harness import INF, NAN, same_bits

G, M, H, I = 3, 10, 16, 12  # noqa: E741
forms = pytest.mark.parametrize("form", FORMS)


class Trial:
    """A good call, which is spoiled in one way after another."""

    def __init__(self, call):
        self.call = call
        self.expected, self.outputs = self.call.check(), self.call.blank_outputs()
        self.good = self.call.arguments | self.outputs
        # It sets the type and the device that the others must have.
        self.leader = "x" if "x" in self.good else self.call.operands[0]

    def refuses(self, error, pattern, **changes):
        function, bad = self.call.function, self.good | changes
        with pytest.raises(error, match=pattern) as raised:
            function(**bad)
        with pytest.raises(error) as explained:
            instride.explain(function, **bad)
        assert str(explained.value) == str(raised.value)

    def did_no_harm(self):
        untouched = same_bits(
            *(tuple(x.values()) for x in (self.outputs, self.call.blank_outputs()))
        )
        return untouched and self.call.gives(self.expected)


def trial_of(engine, form):
    return Trial(Call(engine, form, [4, 1, 5], H, I))


@forms
def test_each_tensor_with_a_wrong_type_or_rank(engine, form):
    trial = trial_of(engine, form)
    for name in trial.call.tensor_names():
        x = trial.good[name]
        other_kind = torch.int32 if x.is_floating_point() else torch.float32
        trial.refuses(TypeError, f"^{name} must be.*not list", **{name: [1]})
        trial.refuses(TypeError, f"^{name} has dtype torch.float64", **{name: x.double()})
        trial.refuses(TypeError, f"^{name} has dtype (int|float)32", **{name: x.to(other_kind)})
        # matmul's a may have any leading axes, which out then lacks.
        named = "out" if (form, name) == ("matmul", "a") else name
        trial.refuses(ValueError, f"^{named} has shape", **{name: x[None, None]})
        trial.refuses(ValueError, rf"^{name} has shape \(\)", **{name: x[(0,) * x.dim()]})
        if name != trial.leader:
            trial.refuses(TypeError, f"^{name} has dtype float16", **{name: x.half()})
    assert trial.did_no_harm()


@forms
def test_each_tensor_with_a_wrong_size(engine, form):
    """An axis that no tensor before it has sets a size, and a later tensor then disagrees."""
    trial = trial_of(engine, form)
    names, axes = trial.call.tensor_names(), trial.call.axes
    order = sorted(names, key=lambda name: name != trial.leader)
    known = set()
    for name in order:
        x = trial.good[name]
        for axis, letter in enumerate(axes[name]):
            others = [n for n in names if n != name and set(axes[n]) & set(letter + "ije")]
            named = name if letter in known else "|".join([name, *others])
            shorter = x.narrow(axis, 0, x.shape[axis] - 1)
            trial.refuses(ValueError, f"^({named}) has shape", **{name: shorter})
        known |= set(axes[name]) | ({"i", "j"} if set(axes[name]) & {"i", "j"} else set())
    assert trial.did_no_harm()


@forms
def test_each_output_that_overlaps(engine, form):
    trial = trial_of(engine, form)
    first = trial.call.operands[0]
    for name, x in trial.outputs.items():
        trial.refuses(ValueError, f"^{name} .*overlaps itself", **{name: x[:1].expand_as(x)})
        inside = x[(0,) * (x.dim() - 1)][:1].view(torch.bfloat16)[:1].expand_as(trial.good[first])
        trial.refuses(ValueError, f"^{name} .*overlaps {first} ", **{first: inside})
    assert trial.did_no_harm()


def taller(x, axis=0):
    shape = list(x.shape)
    shape[axis] = 2**31
    return x.narrow(axis, 0, 1).expand(shape)


# The form, the error, a pattern in its message, and the changes to a good call `a`.
# fmt: off
CASES = [
    ("matmul", ValueError, "alpha is nan", lambda a: {"alpha": NAN}),
    ("matmul", ValueError, "beta is inf", lambda a: {"beta": INF}),
    ("matmul", ValueError, "alpha is inf", lambda a: {"alpha": 1e300}),
    ("matmul", TypeError, "alpha must be a real number", lambda a: {"alpha": "2"}),
    ("matmul", TypeError, "beta must be a real number", lambda a: {"beta": None}),
    ("matmul", ValueError, "out is None.*beta", lambda a: {"beta": 1, "out": None}),
    ("matmul", TypeError, "out_dtype is float16", lambda a: {"out_dtype": torch.float16}),
    ("matmul", TypeError, "out_dtype", lambda a: {"out_dtype": 4}),
    ("matmul", TypeError, "out has dtype bfloat16, but out_dtype is float32",
     lambda a: {"out_dtype": torch.float32}),
    ("matmul", TypeError, "b must be.*not NoneType", lambda a: {"b": None}),
    ("matmul", TypeError, "b must be.*not numpy", lambda a: {"b": a["b"].float().cpu().numpy()}),
    ("matmul", ValueError, "b is a lazily negated", lambda a: {"b": torch._neg_view(a["b"])}),
    ("matmul", ValueError, "engine is 'sm100'", lambda a: {"engine": "sm100"}),
    ("matmul", Unsupported, "engine is set to",
     lambda a: {"engine": "sm80" if a["engine"] == "cpu" else "cpu"}),
    ("matmul", Unsupported, "a has 2147483648 rows; the limit is",
     lambda a: {"a": taller(a["a"]), "out": None}),
    ("grouped_matmul", TypeError, "offsets must be.*not NoneType", lambda a: {"offsets": None}),
    ("grouped_matmul", ValueError, "probs is given without bias", lambda a: {"bias": None}),
    ("grouped_matmul", ValueError, "dbias is given, but",
     lambda a: {"bias": None, "dbias": a["bias"]}),
    ("grouped_matmul", Unsupported, "w has 2147483648 groups; the limit is",
     lambda a: {"w": taller(a["w"])}),
    ("weight_gradient", ValueError, "bias is given, but w has rank 2",
     lambda a: {"bias": a["dbias"].clone()}),
    ("glu", ValueError, "w1 has shape.*even", lambda a: {"w1": a["w1"][..., :-1]}),
    ("glu", ValueError, "interleave is 5; it must divide I", lambda a: {"interleave": 5}),
    ("glu_backward", ValueError, "interleave is 24; it must divide", lambda a: {"interleave": 24}),
    ("glu_backward", ValueError, "dprobs .*probs", lambda a: {"probs": None}),
    ("glu_backward", ValueError, "c has shape", lambda a: {"activation": "srelu"}),
    ("mlp", ValueError, "activation is 'relu'.*'swiglu'", lambda a: {"activation": "relu"}),
    ("mlp", TypeError, "activation must be a string", lambda a: {"activation": None}),
    ("mlp", ValueError, "w2 has shape", lambda a: {"activation": "srelu"}),
    ("mlp", ValueError, "interleave is 0", lambda a: {"interleave": 0}),
    ("mlp", ValueError, "interleave is -1", lambda a: {"interleave": -1}),
    ("mlp", TypeError, "interleave must be an integer", lambda a: {"interleave": 1.0}),
    ("mlp", ValueError, "interleave is 1, but activation srelu",
     lambda a: {"interleave": 1, "activation": "srelu"}),
    ("mlp", ValueError, "limit is 0", lambda a: {"limit": 0}),
    ("mlp", ValueError, "limit is nan", lambda a: {"limit": NAN}),
    ("mlp", TypeError, "limit must be a real number", lambda a: {"limit": (-7, 7)}),
    ("mlp", ValueError, "limit is 7, but activation geglu",
     lambda a: {"limit": 7, "activation": "geglu"}),
    ("mlp", TypeError, "out has dtype float32", lambda a: {"out": a["out"].float()}),
    ("mlp", ValueError, "out .*overlaps c |c .*overlaps out ", lambda a: {"out": a["c"][:, :H]}),
    ("mlp_backward", TypeError, "c must be.*not NoneType", lambda a: {"c": None}),
    ("mlp_backward", TypeError, "dx has dtype float32", lambda a: {"dx": a["dx"].float()}),
    ("mlp_backward", TypeError, "dprobs has dtype bfloat16",
     lambda a: {"dprobs": a["dprobs"].bfloat16()}),
    ("mlp_backward", ValueError, "db1 .*b1", lambda a: {"b1": None}),
    ("mlp_backward", ValueError, "db2 .*b2", lambda a: {"b2": None}),
    ("mlp_backward", TypeError, "accumulate must be a bool", lambda a: {"accumulate": "yes"}),
    ("mlp_backward", ValueError, "dw2 is None.*accumulate",
     lambda a: {"accumulate": True, "dw2": None}),
    ("moe", TypeError, "expert_ids must be.*not NoneType", lambda a: {"expert_ids": None}),
    ("moe", Unsupported, "expert_ids has 2147483648 columns; the limit is",
     lambda a: {"expert_ids": taller(a["expert_ids"], 1)}),
    ("moe_backward", ValueError, "dexpert_weights .*expert_weights",
     lambda a: {"expert_weights": None}),
]
# fmt: on


@pytest.mark.parametrize(
    ("form", "error", "pattern", "change"), CASES, ids=[f"{c[0]}: {c[2]}" for c in CASES]
)
def test_bad_argument(cpu, form, error, pattern, change):
    """These are refused before an engine is chosen."""
    trial = trial_of(cpu, form)
    trial.refuses(error, pattern, **change(trial.good))
    assert trial.did_no_harm()


@forms
def test_a_tensor_on_another_device(gpu_engine, form):
    trial = trial_of(gpu_engine, form)
    for name in trial.call.tensor_names():
        if name != trial.leader:
            trial.refuses(ValueError, f"^{name} is on cpu", **{name: trial.good[name].cpu()})
    assert trial.did_no_harm()


def test_float32_on_a_gpu(gpu_engine):
    with pytest.raises(Unsupported, match="a has dtype float32"):
        Call(gpu_engine, "matmul", [M], H, I, dtype=torch.float32).run()


def test_more_experts_than_a_gpu_routes_to(gpu_engine):
    with pytest.raises(Unsupported, match=r"w1 has 8193 experts.*the limit is 8192"):
        Call(gpu_engine, "moe", [0] * 8192 + [2], 8, 8).run()


@pytest.mark.parametrize("form", ["mlp", "mlp_backward", "moe", "moe_backward"])
def test_a_short_workspace(engine, form):
    trial = trial_of(engine, form)
    needed = trial.call.explain().workspace_bytes
    short = torch.empty((needed - 1) // 4, device=engine.device)
    with pytest.raises(ValueError, match=f"workspace has {short.nbytes} bytes.*needs {needed}"):
        trial.call.run_into(workspace=short, **trial.outputs)
    assert trial.did_no_harm()


def test_preferred_row_stride_names_a_bad_argument():
    with pytest.raises(TypeError, match="like must be"):
        instride.preferred_row_stride([1.0])
    with pytest.raises(ValueError, match="columns is -1"):
        instride.preferred_row_stride(torch.ones(3), -1)
