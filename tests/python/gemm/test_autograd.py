"""The GEMMs in PyTorch's autograd: what is recorded, saved and allocated, and autocast."""

import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import instride
from instride._frameworks.torch import direct
from instride._reference import check_gemm
from support.harness import Operators, blank_like, same_bits
from support.observers import record_operations

# Group 1 is empty, and the last 8 rows belong to no group.
M, H, N, ENDS = 88, 64, 32, [9, 9, 80]
G = len(ENDS)
FORMS = ["matmul", "grouped_matmul", "weight_gradient", "grouped_mlp", "moe"]
MLPS = FORMS[3:]
ALLOCATIONS = {"empty", "new_empty", "empty_like"}
VIEWS = {"detach", "permute", "transpose", "slice"}


def make(engine, form, dtype=torch.bfloat16):
    """A function, its differentiable arguments and the rest. Weights are stored (G, N, K)."""

    def draw(*shape, scale=1.0):
        return engine.randn(*shape, dtype=dtype) * scale

    offsets, rest = engine.ints(ENDS), {"engine": engine.name}
    if form == "matmul":
        return instride.matmul, {"a": draw(M, H), "b": draw(N, H).T}, rest | {"alpha": -0.5}
    if form == "grouped_matmul":
        inputs = {"a": draw(M, H), "w": draw(G, N, H).mT, "bias": draw(G, N).float()}
        rest |= {"offsets": offsets, "probs": draw(M), "alpha": -0.5}
        return instride.grouped_matmul, inputs, rest
    if form == "weight_gradient":
        inputs = {"a": draw(M, H).T, "w": draw(M, N)}
        return instride.grouped_matmul, inputs, rest | {"offsets": offsets, "alpha": -0.5}
    inputs = {"x": draw(M, H), "w1": draw(G, 2 * N, H, scale=0.25).mT}
    inputs |= {"w2": draw(G, N, H, scale=0.25), "b1": draw(G, 2 * N), "b2": draw(G, H).float()}
    if form == "grouped_mlp":
        return (
            instride.grouped_mlp,
            inputs | {"probs": draw(M).float()},
            rest | {"offsets": offsets},
        )
    ids = engine.ints([[token % G, token % 5 - 1] for token in range(M)])
    return instride.moe, inputs | {"expert_weights": draw(M, 2)}, rest | {"expert_ids": ids}


def leaves(inputs, names=None):
    return {
        name: x.detach().requires_grad_(name in (names or inputs)) for name, x in inputs.items()
    }


def gradients(engine, out, inputs):
    """Under a dout that depends only on the shape of `out`."""
    dout = type(engine)(engine.name, seed=1).randn(*out.shape).to(out.dtype)
    return torch.autograd.grad(out, [x for x in inputs.values() if x.requires_grad], dout)


def judge(form, found, dout, t):
    """Applies the accuracy rule to gradients by name, through the calls that define them."""
    t = {name: x.detach() if torch.is_tensor(x) else x for name, x in t.items()}
    if form in MLPS:
        results = {"d" + name: x for name, x in found.items()}
        check_gemm(results, getattr(instride, form + "_backward"), dout, c=None, **t)
        return
    a, b = t["a"], t.get("b", t.get("w"))
    function, rest = instride.matmul, ()
    if form != "matmul":
        function, rest = instride.grouped_matmul, (t["offsets"],)
    for name, x in found.items():
        if name == "bias":
            arguments = a.T, dout, *rest
            check_gemm({"dbias": x}, function, *arguments, probs=t["probs"])
            continue
        operands = (dout, b.mT) if name == "a" else (a.T, dout)
        if form == "weight_gradient" and name == "a":
            x, operands = x.T, (b, dout.mT)
        check_gemm({"out": x}, function, *operands, *rest, alpha=t["alpha"])


def formula(form, t):
    """PyTorch's own operators, one group at a time."""
    if form == "matmul":
        return t["alpha"] * t["a"] @ t["b"]
    rows = torch.arange(M)
    groups = torch.bucketize(rows, torch.tensor(ENDS), right=True)
    chosen = (t["expert_ids"] if form == "moe" else groups[:, None])[..., None] == torch.arange(G)
    if form == "weight_gradient":
        return t["alpha"] * torch.einsum("hm,mg,mn->ghn", t["a"], chosen[:, 0].float(), t["w"])
    if form == "grouped_matmul":
        each = t["alpha"] * t["a"] @ t["w"] + t["probs"][:, None] * t["bias"][:, None]
        return torch.einsum("mg,gmn->mn", chosen[:, 0].float(), each)
    gate, up = (t["x"] @ t["w1"] + t["b1"][:, None]).chunk(2, -1)
    each = (torch.nn.functional.silu(gate) * up) @ t["w2"] + t["b2"][:, None]
    weights = t["expert_weights"] if form == "moe" else t["probs"][:, None]
    return torch.einsum("mk,mkg,gmh->mh", weights, chosen.float(), each)


@pytest.mark.parametrize("form", FORMS)
def test_agrees_with_pytorchs_operators(cpu, form):
    """The one check of the gradients that does not pass through this project's own reference."""
    function, inputs, rest = make(cpu, form, torch.float32)
    inputs = leaves(inputs)
    out, expected = function(**inputs, **rest), formula(form, inputs | rest)
    torch.testing.assert_close(
        (out, *gradients(cpu, out, inputs)),
        (expected, *gradients(cpu, expected, inputs)),
        rtol=1e-4,
        atol=1e-3,
    )


@pytest.mark.parametrize("form", FORMS)
def test_gradients_are_accurate_and_need_no_copy(engine, form, dtype):
    function, inputs, rest = make(engine, form, dtype)
    inputs = leaves(inputs)
    with Operators() as forward:
        out = function(**inputs, **rest)
    dout = engine.randn(*out.shape, dtype=dtype)
    with Operators() as backward:
        out.backward(dout)
    assert {name for name, _ in forward.seen + backward.seen} <= ALLOCATIONS | VIEWS
    for x in inputs.values():
        assert (x.grad.stride(), x.grad.dtype) == (x.stride(), x.dtype)
    judge(form, {name: x.grad for name, x in inputs.items()}, dout, inputs | rest)


@pytest.mark.parametrize("form", FORMS)
def test_only_the_wanted_gradient_is_made(engine, form):
    function, inputs, rest = make(engine, form)
    for name in inputs:
        one = leaves(inputs, [name])
        out = function(**one, **rest)
        dout = engine.randn(*out.shape)
        with Operators() as operators:
            out.backward(dout)
        made = [size for op, size in operators.seen if op in ("new_empty", "empty_like") and size]
        assert made == [one[name].nbytes]
        judge(form, {name: one[name].grad}, dout, one | rest)


@pytest.mark.parametrize("form", FORMS)
def test_a_gradient_takes_any_dense_layout_and_is_otherwise_compact(cpu, form):
    function, inputs, rest = make(cpu, form)
    reverse = {name: list(reversed(range(x.dim()))) for name, x in inputs.items()}
    dense = {n: x.permute(reverse[n]).contiguous().permute(reverse[n]) for n, x in inputs.items()}
    gapped = {name: torch.stack([x, x], -1)[..., 0] for name, x in dense.items()}
    expected = gradients(cpu, function(**(inputs := leaves(inputs)), **rest), inputs)
    for layout in (leaves(dense), leaves(gapped)):
        found = gradients(cpu, function(**layout, **rest), layout)
        torch.testing.assert_close(found, expected)
        for gradient, x in zip(found, layout.values(), strict=True):
            is_gapped = x.untyped_storage().nbytes() > x.nbytes
            assert gradient.is_contiguous() if is_gapped else gradient.stride() == x.stride()


def saved_by(function, **arguments):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x), lambda _: None):
        function(**arguments)
    return saved


@pytest.mark.parametrize("form", MLPS)
def test_an_mlp_saves_its_arguments_and_c_alone(engine, form):
    function, inputs, rest = make(engine, form)
    arguments = leaves(inputs) | rest
    held = {x.data_ptr() for x in arguments.values() if torch.is_tensor(x)}
    new = [x.shape for x in saved_by(function, **arguments) if x.data_ptr() not in held]
    assert new == [(M * (2 if form == "moe" else 1), 2 * N)]
    with torch.no_grad(), Operators() as operators:
        out = function(**arguments)
    assert [size for name, size in operators.seen if name == "new_empty"] == [out.nbytes]


@pytest.mark.parametrize("form", ["matmul", "grouped_matmul"])
def test_a_frozen_weight_keeps_no_activation(cpu, form):
    function, inputs, rest = make(cpu, form)
    saved = saved_by(function, **leaves(inputs, ["a"]), **rest)
    assert saved and inputs["a"].data_ptr() not in {x.data_ptr() for x in saved}


@pytest.mark.parametrize("form", MLPS)
def test_each_direction_of_an_mlp_is_one_call_into_the_extension(cpu, form, monkeypatch):
    calls = record_operations(monkeypatch)
    function, inputs, rest = make(cpu, form)
    function(**leaves(inputs), **rest).sum().backward()
    assert calls == [form, form + "_backward"]


@pytest.mark.parametrize("form", MLPS)
@pytest.mark.parametrize(
    "options",
    [
        {"activation": "swiglu_oai", "interleave": 1, "limit": 1.5},
        {"activation": "geglu", "interleave": 16},
    ],
)
def test_autograd_gives_the_bits_of_the_explicit_backward(engine, form, options):
    function, inputs, rest = make(engine, form)
    c = inputs["x"].new_empty(M * (2 if form == "moe" else 1), 2 * N)
    tracked = leaves(inputs)
    out = function(**tracked, **rest, **options, c=c)
    assert not c.requires_grad
    dout = engine.randn(M, H)
    found = torch.autograd.grad(out, list(tracked.values()), dout)
    optional = {"d" + name: blank_like(inputs[name]) for name in list(inputs)[3:]}
    backward = getattr(instride, form + "_backward")
    expected = backward(dout, c=c, **inputs, **rest, **options, **optional)
    assert same_bits(found, (*expected, *optional.values()))


@pytest.mark.filterwarnings("ignore::instride.LayoutWarning")
@pytest.mark.parametrize("form", FORMS)
def test_a_dout_of_stride_0(any_layout_engine, form):
    function, inputs, rest = make(any_layout_engine, form)
    inputs = leaves(inputs)
    out = function(**inputs, **rest | {"engine": None})
    out.sum().backward()
    judge(form, {name: x.grad for name, x in inputs.items()}, torch.ones_like(out), inputs | rest)


@pytest.mark.parametrize("form", FORMS[:3])
def test_a_float32_result_has_gradients_of_the_inputs_types(engine, form):
    function, inputs, rest = make(engine, form)
    inputs = leaves(inputs)
    wide = function(**inputs, **rest, out_dtype=torch.float32)
    assert wide.dtype == torch.float32
    expected = gradients(engine, function(**inputs, **rest), inputs)
    assert same_bits(gradients(engine, wide, inputs), expected)


@pytest.mark.parametrize("form", FORMS)
def test_no_rows(engine, form):
    function, inputs, rest = make(engine, form)

    def without_rows(x):
        return x.narrow(x.shape.index(M), 0, 0) if torch.is_tensor(x) and M in x.shape else x

    if "offsets" in rest:  # Offsets past the rows would give NaN.
        rest["offsets"] = torch.zeros_like(rest["offsets"])
    inputs = leaves({name: without_rows(x) for name, x in inputs.items()})
    out = function(**inputs, **{name: without_rows(x) for name, x in rest.items()})
    for gradient, x in zip(gradients(engine, out, inputs), inputs.values(), strict=True):
        assert gradient.shape == x.shape
        assert not gradient.any()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("target", ["whole", "view", "view with history"])
def test_out_takes_part_in_the_graph(cpu, form, target):
    function, inputs, rest = make(cpu, form)
    inputs = leaves(inputs)
    plain = function(**inputs, **rest)
    source = cpu.randn(2, *plain.shape).requires_grad_(target == "view with history")
    wide = source.clone()
    out = wide[1].clone() if target == "whole" else wide[1]
    assert function(**inputs, **rest, out=out) is out
    inputs["source"] = source
    if target != "whole":
        out, plain = wide, torch.stack([source[0], plain])
    assert same_bits(out.detach(), plain.detach())
    assert same_bits(gradients(cpu, out, inputs), gradients(cpu, plain, inputs))


@pytest.mark.parametrize("form", ["matmul", "weight_gradient"])
def test_beta_gives_the_old_values_a_gradient(cpu, form):
    function, inputs, rest = make(cpu, form, torch.float32)
    inputs = leaves(inputs)
    plain = function(**inputs, **rest)
    old = torch.ones_like(plain, requires_grad=True)
    out, expected = function(**inputs, **rest, out=old.clone(), beta=0.25), plain + 0.25 * old
    inputs["old"] = old
    torch.testing.assert_close(
        (out, *gradients(cpu, out, inputs)), (expected, *gradients(cpu, expected, inputs))
    )


def test_outputs_that_autograd_cannot_follow_are_refused_untouched(cpu):
    function, inputs, rest = make(cpu, "grouped_matmul")
    leaf = torch.ones(M, N, dtype=torch.bfloat16, requires_grad=True)
    with pytest.raises(ValueError, match="out is a leaf"):
        function(**inputs, **rest, out=leaf)
    out = leaf.clone()
    for call in (function, lambda **arguments: instride.explain(function, **arguments)):
        with pytest.raises(instride.Unsupported, match="out requires grad and beta is not 0"):
            call(**inputs, **rest, out=out, beta=1)
    function, inputs, rest = make(cpu, "grouped_mlp")
    c = leaf.repeat(1, 2)
    with pytest.raises(instride.Unsupported, match="c requires grad"):
        function(**inputs, **rest, c=c)
    assert all((x == 1).all() for x in (leaf, out, c))


def test_grouped_matmuls_probs_and_dbias_have_no_gradient(cpu):
    function, inputs, rest = make(cpu, "grouped_matmul")
    rest["probs"].requires_grad_()
    out = function(**inputs, **rest)
    with pytest.raises(instride.Unsupported, match="probs requires grad"):
        out.sum().backward()

    function, inputs, rest = make(cpu, "weight_gradient")
    inputs, dbias = leaves(inputs), cpu.randn(2, G, N)[1]
    out = function(**inputs, **rest, dbias=dbias)
    assert same_bits(
        gradients(cpu, out, inputs), gradients(cpu, function(**inputs, **rest), inputs)
    )
    with pytest.raises(instride.Unsupported, match="dbias has no derivative"):
        dbias.sum().backward()


def test_a_derivative_that_does_not_exist_raises_instead_of_going_missing(cpu):
    function, inputs, rest = make(cpu, "grouped_mlp")
    t, c, dout = leaves(inputs), cpu.randn(M, 2 * N), cpu.randn(M, H)
    (recorded,) = torch.autograd.grad(function(**t, **rest).sum(), t["x"], create_graph=True)
    dprobs, a = blank_like(inputs["probs"]), cpu.randn(M, N)
    explicit = instride.grouped_mlp_backward(dout, c=c, **t, **rest, dprobs=dprobs)
    dc = instride.grouped_glu_backward(dout, t["w2"], c=c, a=a, **rest)
    for result in (recorded, *explicit, dprobs, dc, a):
        with pytest.raises(instride.Unsupported, match="no second derivative"):
            result.sum().backward()
    with pytest.raises(instride.Unsupported, match="grouped_glu has no derivative"):
        instride.grouped_glu(t["x"], t["w1"], **rest).sum().backward()


@pytest.mark.parametrize("form", FORMS[:3])
def test_a_matmul_has_a_second_derivative(cpu, form):
    function, inputs, rest = make(cpu, form, torch.float32)
    inputs = leaves(inputs, ["a", "b", "w"])
    a, b = list(inputs.values())[:2]

    def second(out):
        (da,) = torch.autograd.grad(out.square().sum(), a, create_graph=True)
        found = torch.autograd.grad(da.square().sum(), (a, b))
        return [x / x.abs().max() for x in found]

    expected = second(formula(form, inputs | rest))
    torch.testing.assert_close(second(function(**inputs, **rest)), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_raises_instead_of_losing_a_tangent(cpu):
    a = cpu.randn(4, 4)
    with forward_ad.dual_level():
        assert same_bits(instride.matmul(a, a.clone()), instride.matmul(a, a))
        with pytest.raises(instride.Unsupported, match="forward-mode"):
            instride.matmul(a, forward_ad.make_dual(a.clone(), a))


@pytest.mark.parametrize("name", ["x", "w2", "offsets", "c"])
def test_changing_a_saved_tensor_is_an_error(cpu, name):
    function, inputs, rest = make(cpu, "grouped_mlp")
    arguments = leaves(inputs, ["w1"]) | rest | {"c": cpu.randn(M, 2 * N)}
    loss = function(**arguments).sum()
    if name == "c":
        function(**arguments)
    else:
        arguments[name].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("form", FORMS)
def test_the_graph_holds_no_cycle(cpu, form):
    function, inputs, rest = make(cpu, form)
    gc.disable()
    try:
        out = weakref.ref(function(**leaves(inputs), **rest))
        assert out() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(cpu, reentrant):
    function, inputs, rest = make(cpu, "moe")

    def layer(*tensors):
        return function(**dict(zip(inputs, tensors, strict=True)), **rest)

    def step(run):
        tensors = list(leaves(inputs).values())
        run(*tensors).square().sum().backward()
        return tuple(x.grad for x in tensors)

    assert same_bits(step(lambda *x: checkpoint(layer, *x, use_reentrant=reentrant)), step(layer))


@pytest.mark.parametrize("form", MLPS)
def test_a_captured_training_step_follows_new_groups(gpu_engine, form):
    function, inputs, rest = make(gpu_engine, form)
    inputs, dout = leaves(inputs), gpu_engine.randn(M, H)

    def step():
        out = function(**inputs, **rest)
        return out.detach(), *torch.autograd.grad(out, list(inputs.values()), dout)

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        before = step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    rest["expert_ids" if form == "moe" else "offsets"].add_(1)
    graph.replay()
    assert same_bits(captured, step())
    assert not same_bits(captured, before)


@pytest.mark.parametrize("form", FORMS)
def test_autocast_casts_the_operands_and_leaves_other_float32_tensors(engine, form, dtype):
    function, inputs, rest = make(engine, form, torch.float32)
    inputs = leaves(inputs)
    with torch.autocast(engine.device.type, dtype):
        out = function(**inputs, **rest)
        assert instride.explain(function, **inputs, **rest).engine == engine.name
    operands = {"a", "b", "w", "x", "w1", "w2"}
    by_hand = function(
        **{n: x.to(dtype) if n in operands else x for n, x in inputs.items()}, **rest
    )
    assert same_bits(out.detach(), by_hand.detach())
    assert same_bits(gradients(engine, out, inputs), gradients(engine, by_hand, inputs))


def test_autocast_leaves_alone_a_call_with_out_and_backward(cpu):
    function, inputs, rest = make(cpu, "matmul", torch.float32)
    inputs = leaves(inputs)
    plain = function(**inputs, **rest)
    with torch.autocast("cpu", torch.bfloat16):
        out = function(**inputs, **rest, out=torch.empty(M, N))
        found = gradients(cpu, out, inputs)
    assert same_bits((out.detach(), *found), (plain.detach(), *gradients(cpu, plain, inputs)))


def test_a_lazily_negated_dout_is_refused(cpu):
    function, inputs, rest = make(cpu, "grouped_mlp")
    with pytest.raises(ValueError, match="dout is a lazily negated view"):
        function(**leaves(inputs), **rest).backward(torch._neg_view(cpu.randn(M, H)))


def test_a_new_output_that_is_not_as_asked_is_checked_again(cpu, monkeypatch):
    a, b = cpu.randn(M, H), cpu.randn(H, N)
    expected = instride.matmul(a, b)

    def allocate_with(new_empty):
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "new_empty", new_empty)
            framework = direct.make_framework(exchange=None)
        monkeypatch.setattr(direct, "FRAMEWORK", framework)

    def by_columns(like, *shape, dtype=None):
        return torch.empty(shape[::-1], dtype=dtype or like.dtype).t()

    allocate_with(by_columns)
    out = instride.matmul(a, b)
    assert out.stride() == (1, M) and same_bits(out, expected)
    allocate_with(lambda like, *shape, dtype=None: by_columns(like, *shape, dtype=dtype)[:1])
    with pytest.raises(ValueError, match=r"out has shape \(1, 32\)"):
        instride.matmul(a, b)


def test_subclasses_and_inference_mode(cpu):
    class Tagged(torch.Tensor):
        pass

    function, inputs, rest = make(cpu, "grouped_mlp")
    inputs = leaves(inputs)
    plain = function(**inputs, **rest)
    tagged = function(**inputs | {"x": inputs["x"].as_subclass(Tagged)}, **rest)
    assert type(tagged) is Tagged
    assert same_bits(gradients(cpu, tagged, inputs), gradients(cpu, plain, inputs))
    with torch.inference_mode():
        out = function(**inputs, **rest, out=torch.empty_like(plain))
    assert same_bits(out, plain.detach())
