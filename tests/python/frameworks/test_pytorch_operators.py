"""Every function as an ordinary PyTorch operator: under tracers, modes, transforms and wrappers."""

import functools
import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import instride
from instride._operation import OPERATIONS
from support.frameworks import ints, output_of, randn
from support.harness import engines
from support.observers import record_operations
from support.torch_calls import (
    CALLS,
    F32,
    each_call,
    each_differentiable,
    gradients_of,
    leaves_of,
    loss_of,
    step,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit",
    "ignore::torch.jit.TracerWarning",
    "ignore::instride.LayoutWarning",
    "error:.*quantises a QuantizedWeight",
)

assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
each_device = pytest.mark.parametrize("engine", engines("cpu", "sm90"), indirect=True)


class Seen(TorchDispatchMode):
    """Records each call of one of the package's operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "instride":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))

    @property
    def names(self):
        return {operator.name() for operator, _ in self.calls}


def profiler():
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True)


def names_in(profile):
    return {event.name for event in profile.events() if event.name.startswith("instride::")}


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def test_the_calls_reach_every_operator():
    reached = set().union(*(call.operators for call in CALLS.values()))
    assert reached == {f"instride::{name}" for name in OPERATIONS}


def test_private_apis_are_used_in_one_module_a_framework():
    root, found = Path(instride.__file__).parent, []
    private = re.compile(
        r"\b(torch|paddle)(\.\w+)*\._[A-Za-z]|from (torch|paddle)\S* import .*\b_[A-Za-z]"
        r"|paddle\.jit\.sot|\._(base|version|current_level|bump_\w+|register_\w+)\b"
    )
    for path in root.rglob("*.py"):
        # The benchmark times PyTorch's private kernels, and the references serve it.
        if path.stem == "private" or {"_bench", "_reference"} & set(path.parts):
            continue
        code = re.sub(r'"torch\.\w+"', "", path.read_text())
        found += [f"{path.relative_to(root)}: {match[0]}" for match in private.finditer(code)]
    assert found == []


class TestWatchers:
    @each_call
    def test_a_plain_call_never_reaches_the_dispatcher(self, call, monkeypatch):
        monkeypatch.setattr("instride._frameworks.torch.library._OVERLOADS", {})
        ran = record_operations(monkeypatch)
        with torch.device("cpu"):  # A torch function mode.
            step(call, call.function, call.inputs())
        assert call.operators <= {f"instride::{name}" for name in ran}

    @each_device
    @each_call
    def test_a_dispatch_mode_and_the_profiler_see_it(self, engine, call):
        inputs = call.inputs(engine.device.type)
        expected = step(call, call.function, inputs)
        with Seen() as seen:
            assert_equal(step(call, call.function, inputs), expected)
        with profiler() as profile:
            assert_equal(step(call, call.function, inputs), expected)
        assert call.operators <= seen.names == names_in(profile)

    @each_differentiable
    @pytest.mark.parametrize("recomputes", [False, True])
    def test_backward_alone_is_watched(self, call, recomputes, monkeypatch):
        function = call.function
        if recomputes:
            function = functools.partial(checkpoint, function, use_reentrant=False)
        leaves = leaves_of(call.inputs())
        loss, again = (loss_of(function(*leaves)) for _ in range(2))
        ran = record_operations(monkeypatch)
        with Seen() as seen:
            found = gradients_of(loss, leaves)
        assert [operator.name() for operator, _ in seen.calls] == [f"instride::{x}" for x in ran]
        assert ran
        assert_equal(found, gradients_of(again, leaves))

    def test_the_profiler_adds_no_copy_of_a_given_output(self):
        x, b, y = CALLS["matmul"].inputs()
        with profiler() as profile:
            instride.matmul(x, b, out=y, beta=1.0)
        names = [event.name for event in profile.events()]
        assert names.count("instride::matmul") == 1 and "aten::copy_" not in names

    @each_differentiable
    def test_selective_checkpointing_saves_what_its_policy_names(self, call, monkeypatch):
        saved = [getattr(torch.ops.instride, x.partition("::")[2]).default for x in call.operators]
        contexts = functools.partial(create_selective_checkpoint_contexts, saved)
        function = functools.partial(
            checkpoint, call.function, use_reentrant=False, context_fn=contexts
        )
        ran, inputs = record_operations(monkeypatch), call.inputs()
        expected = step(call, call.function, inputs)
        plain = list(ran)
        ran.clear()
        assert_equal(step(call, function, inputs), expected)
        assert ran == plain

    def test_options_may_be_numpys_scalars(self):
        q, k, v = CALLS["attention"].inputs()[:3]
        options = {"causal": np.True_, "scale": np.float32(0.5), "window": [np.int64(2), None]}
        options |= {"dropout": np.float32(0.5), "seed": np.int64(3), "deterministic": 1}
        with Seen():
            found = instride.attention(q, k, v, **options), instride.topk(q[0, 0], np.int64(2))
        assert_equal(found, (instride.attention(q, k, v, **options), instride.topk(q[0, 0], 2)))

    @each_call
    def test_opcheck(self, call):
        with Seen() as seen:
            call.function(*call.inputs())
        for operator, arguments in dict(seen.calls).items():
            if call.is_differentiable:
                arguments = [leaves_of([x])[0] if torch.is_tensor(x) else x for x in arguments]
            # test_aot_dispatch_dynamic is slow, and each family's own tests run it.
            checks = "test_schema", "test_autograd_registration", "test_faketensor"
            torch.library.opcheck(operator, tuple(arguments), test_utils=checks)


def flops_of(function, *inputs):
    with FlopCounterMode(display=False) as forward:
        loss = loss_of(function(*inputs))
    with FlopCounterMode(display=False) as backward:
        if loss.requires_grad:
            loss.backward()
    return forward.get_total_flops(), backward.get_total_flops()


class TestFlops:
    def test_attention_counts_what_pytorchs_does(self):
        from torch.utils.flop_counter import sdpa_backward_flop_count, sdpa_flop_count

        shapes = (2, 4, 5, 64), (2, 4, 7, 64), (2, 4, 7, 32)
        inputs = leaves_of([randn(*shape).transpose(1, 2) for shape in shapes])
        expected = sdpa_flop_count(*shapes), sdpa_backward_flop_count((2, 4, 5, 32), *shapes)
        assert flops_of(lambda *qkv: [instride.attention(*qkv)], *inputs) == expected

    def test_a_paged_cache_counts_its_room(self):
        q, pages = randn(2, 1, 4, 64), randn(9, 16, 2, 64)
        found = flops_of(lambda: [instride.attention(q, pages, pages, page_table=ints([1], [2]))])
        assert found == (2 * 2 * 4 * 16 * 128, 0)

    # Multiply-adds of forward and of backward, from the shapes in torch_calls.py.
    @pytest.mark.parametrize(
        ("name", "forward", "backward"),
        [
            ("varlen_into_a_view", 2 * (9 + 16) * 128, 2 * (9 + 16) * 320),
            ("matmul", 2 * 12 * 64 * 64, 4 * 12 * 64 * 64),
            ("grouped_matmul", 12 * 64 * 128, 2 * 12 * 64 * 128),
            ("grouped_mlp", 12 * 64 * 192, 2 * 12 * 64 * 192),
            ("quantize_weight", 12 * 64 * (192 + 64), 12 * 64 * (2 * 192 + 64)),
            ("moe", 24 * 64 * 192, 2 * 24 * 64 * 192),
            ("grouped_glu", 12 * 64 * 192, 0),
            ("sparse_attention", 3 * 16 * 4 * (576 + 512), 3 * 16 * 4 * (3 * 576 + 2 * 512)),
            ("indexer_scores", 3 * 32 * 128 * 9, 3 * 3 * 32 * 128 * 9),
            ("indexer_topk", 3 * 32 * 128 * 9, 0),
            ("indexer_loss", 3 * 4 * (32 * 128 + 16 * 576), 3 * 4 * (3 * 32 * 128 + 16 * 576)),
            ("merge_attention", 0, 0),
        ],
    )
    def test_the_others(self, name, forward, backward):
        call = CALLS[name]
        inputs = leaves_of(call.inputs()) if call.is_differentiable else call.inputs()
        assert flops_of(call.function, *inputs) == (2 * forward, 2 * backward)


def jit_trace(function, inputs):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no TorchScript")
    return torch.jit.trace(Module(function), inputs, check_trace=False)


def saved_jit_trace(function, inputs):
    file, traced = io.BytesIO(), jit_trace(function, inputs)
    torch.jit.save(traced, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


TRACERS = {
    "jit": jit_trace,
    "saved_jit": saved_jit_trace,
    "make_fx": lambda function, inputs: make_fx(Module(function))(*inputs),
    "pre_dispatch": lambda function, inputs: make_fx(Module(function), pre_dispatch=True)(*inputs),
    "export": lambda function, inputs: torch.export.export(Module(function), inputs).module(),
}


class TestTracers:
    @each_call
    @pytest.mark.parametrize("tracer", TRACERS)
    def test_a_program_gives_the_eager_results_of_new_inputs(self, call, tracer):
        program, inputs = TRACERS[tracer](call.function, call.inputs()), call.inputs(seed=1)
        if tracer == "make_fx":  # It traces below autograd, and drops each `detach`.
            assert_equal(tuple(program(*inputs)), tuple(call.function(*inputs)))
        else:
            assert_equal(step(call, program, inputs), step(call, call.function, inputs))

    @each_differentiable
    def test_make_fx_follows_backward(self, call):
        def train(*inputs):
            return step(call, call.function, inputs)

        program, inputs = make_fx(train)(*call.inputs()), call.inputs(seed=1)
        assert_equal(program(*inputs), train(*inputs))

    def test_a_jit_trace_serves_other_lengths(self):
        def attend(q, k, v):
            return instride.attention(q, k, v, causal=True, scale=q.shape[-1] ** -0.5)

        traced = jit_trace(attend, CALLS["attention"].inputs()[:3])
        longer = [randn(3, 11, 4, 64, dtype=F32, seed=seed) for seed in range(3)]
        assert_equal(traced(*longer), attend(*longer))

    def test_symbolic_trace(self):
        for call in map(CALLS.get, ["attention", "matmul", "moe", "append_to_cache"]):
            program, inputs = torch.fx.symbolic_trace(call.function), call.inputs()
            program.graph.eliminate_dead_code()
            program.recompile()
            assert_equal(step(call, program, inputs), step(call, call.function, inputs))

    @pytest.mark.parametrize("imports", ["instride, torch", "torch, instride"])
    def test_a_new_process_loads_a_saved_program(self, tmp_path, imports):
        call = CALLS["attention"]
        inputs = call.inputs()
        torch.export.save(torch.export.export(Module(call.function), inputs), tmp_path / "a.pt2")
        if hasattr(torch.jit, "trace"):
            torch.jit.trace(Module(call.function), inputs).save(tmp_path / "a.pt")
        torch.save((inputs, call.function(*inputs)), tmp_path / "values")
        code = f"""
            import os, sys, {imports}
            print("torch._dynamo" in sys.modules, type(torch.__loader__).__name__)
            os.chdir({str(tmp_path)!r})
            inputs, expected = torch.load("values")
            programs = [torch.jit.load("a.pt")] if os.path.exists("a.pt") else []
            programs.append(torch.export.load("a.pt2").module())
            print(all(all(map(torch.equal, each(*inputs), expected)) for each in programs))
            from torch.utils.flop_counter import FlopCounterMode
            with FlopCounterMode(display=False) as counter:
                programs[-1](*inputs)
            print(counter.get_total_flops())
        """
        flops = str(2 * 2 * 4 * 5 * 7 * 128)
        assert output_of(code) == ["False", "SourceFileLoader", "True", flops]


def floats_in(inputs):
    return tuple(at for at, x in enumerate(inputs) if x.is_floating_point())


def stacked(rows):
    return tuple(torch.stack(column) for column in zip(*rows, strict=True))


class TestTransforms:
    @each_device
    @each_differentiable
    def test_grad_and_vjp(self, engine, call):
        def loss(*inputs):
            return loss_of(call.function(*inputs))

        inputs = call.inputs(engine.device.type)
        leaves, places = leaves_of(inputs), floats_in(inputs)
        expected = gradients_of(loss(*leaves), leaves)
        assert_equal(torch.func.grad(loss, places)(*inputs), expected)
        value, pull = torch.func.vjp(lambda x: loss(x, *inputs[1:]), inputs[0])
        with torch.no_grad():
            assert_equal(pull(torch.ones_like(value))[0], expected[0])

    @each_call
    def test_vmap(self, call):
        members = [call.inputs(seed=seed) for seed in range(3)]
        inputs = [x.movedim(0, 1) for x in stacked(members)]
        found = torch.vmap(call.function, in_dims=1)(*inputs)
        torch.testing.assert_close(found, stacked(call.function(*each) for each in members))

    @each_differentiable
    def test_vmap_and_autograd_in_either_order(self, call):
        def loss(*inputs):
            return loss_of(call.function(*inputs))

        members = [call.inputs(seed=seed) for seed in range(2)]
        expected = stacked(gradients_of(loss(*x), x) for x in map(leaves_of, members))
        inputs = stacked(members)
        found = torch.vmap(torch.func.grad(loss, floats_in(inputs)))(*inputs)
        torch.testing.assert_close(found, expected)
        leaves = leaves_of(inputs)
        torch.testing.assert_close(gradients_of(torch.vmap(loss)(*leaves).sum(), leaves), expected)

    @pytest.mark.parametrize(
        ("name", "mapped", "calls"),
        [
            ("attention", "q k v bias lengths", 1),
            ("attention", "q k v lengths", 3),
            ("attention", "q k v bias sinks lengths", 3),
            ("attention", "sinks", 3),
            ("merge_attention", "q lse_a other lse_b", 1),
            ("matmul", "x y", 2),
            ("sparse_attention", "rows indices", 1),
            ("sparse_attention", "rows", 3),
            ("indexer_scores", "index_q weights", 2),
            ("moe", "x", 3),
        ],
    )
    def test_vmap_folds_independent_rows_into_one_call(self, name, mapped, calls):
        call = CALLS[name]
        axes = tuple(0 if each in mapped.split() else None for each in call.names)
        every, shared = stacked(call.inputs(seed=seed) for seed in range(3)), call.inputs()

        def inputs(index):
            return [
                y if a is None else x[index] for x, y, a in zip(every, shared, axes, strict=True)
            ]

        expected = stacked(call.function(*inputs(index)) for index in range(3))
        with Seen() as seen:
            torch.testing.assert_close(torch.vmap(call.function, axes)(*inputs(...)), expected)
        assert len(seen.calls) == calls

    def test_vmap_refuses_to_write_one_cache_for_all_members(self):
        k, cache = randn(3, 1, 1, 2, 64), randn(2, 1, 4, 2, 64)
        with pytest.raises(ValueError, match="k_cache is not mapped"):
            torch.vmap(lambda k: instride.append_to_cache(k, k, *cache, ints(1)) or k)(k)

    def test_jacrev(self):
        a, b = randn(3, 8, dtype=F32), randn(8, 2, dtype=F32)
        expected = torch.func.jacrev(torch.matmul, (0, 1))(a, b)
        torch.testing.assert_close(torch.func.jacrev(instride.matmul, (0, 1))(a, b), expected)

    @each_call
    def test_functionalize(self, call):
        inputs = call.inputs()
        assert_equal(torch.func.functionalize(call.function)(*inputs), call.function(*inputs))

    @each_differentiable
    def test_forward_mode_raises(self, call):
        first, *others = call.inputs()
        program = TRACERS["pre_dispatch"](call.function, (first, *others))
        with pytest.raises(instride.Unsupported, match="forward-mode"):
            torch.func.jvp(lambda x: call.function(x, *others), (first,), (first,))
        with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
            program(forward_ad.make_dual(first, first), *others)

    def test_a_second_derivative_raises(self):
        q, k, v = CALLS["attention"].inputs()[:3]
        first = torch.func.grad(lambda q: instride.attention(q, k, v).sum())
        with pytest.raises(instride.Unsupported, match="second derivative"):
            torch.func.grad(lambda q: first(q).sum())(q)

    def test_a_saved_program_and_a_compiled_one_take_grad(self):
        call = CALLS["attention"]
        inputs = call.inputs()

        def gradient(function):
            return torch.func.grad(lambda *x: loss_of(function(*x)))

        expected = gradient(call.function)(*inputs)
        assert_equal(gradient(TRACERS["export"](call.function, inputs))(*inputs), expected)
        compiled = torch.compile(gradient(call.function), backend="aot_eager", fullgraph=True)
        assert_equal(compiled(*inputs), expected)


def forms(tensors):
    return [(x.shape, x.stride(), x.dtype) for x in tensors]


class TestStandIns:
    @each_call
    def test_meta_and_fake_tensors(self, call):
        inputs = call.inputs()
        expected = forms(step(call, call.function, inputs))
        found = step(call, call.function, [x.to("meta") for x in inputs])
        assert forms(found) == expected and all(x.is_meta for x in found)
        mode = FakeTensorMode()
        fakes = [mode.from_tensor(x) for x in inputs]
        with mode:
            assert forms(step(call, call.function, fakes)) == expected

    def test_a_meta_tensor_beside_real_ones_is_refused(self):
        q, k, v = CALLS["attention"].inputs()[:3]
        with Seen(), pytest.raises(TypeError, match="k is on device meta, but v is not"):
            instride.attention(q, k.to("meta"), v)
        with pytest.raises(TypeError, match="k is on device meta"):
            instride.append_to_cache(k.to("meta"), v, k.clone(), v.clone(), ints(7, 7))

    def test_questions_about_fake_tensors(self):
        x = randn(4, 70)
        with FakeTensorMode() as mode:
            found = instride.preferred_row_stride(mode.from_tensor(x))
            with pytest.raises(TypeError, match="explain needs real tensors"):
                instride.explain(instride.topk, mode.from_tensor(x), 2)
        assert found == instride.preferred_row_stride(x)

    @each_call
    def test_a_wrapper_subclass(self, call):
        pair = call.inputs(), call.inputs(seed=1)
        found = step(call, call.function, list(map(TwoTensor, *pair)))
        for side, inputs in zip("ab", pair, strict=True):
            expected = step(call, call.function, inputs)
            assert_equal([getattr(x, side, x) for x in found], list(expected))

    @each_call
    def test_the_result_of_a_collective(self, call):
        inputs = call.inputs()
        found = step(call, call.function, [AsyncCollectiveTensor(x.clone()) for x in inputs])
        assert_equal([x + 0 for x in found], list(step(call, call.function, inputs)))

    def test_a_collectives_result_as_a_seed_a_buffer_or_a_gradient(self):
        q, k, v = leaves_of(CALLS["attention"].inputs()[:3])
        seed, weight = torch.tensor([5]), instride.quantize(randn(64, 64, dtype=F32), "mxfp8")

        def run(wrap):
            out = instride.attention(q, k, v, dropout=0.5, seed=wrap(seed))
            b = instride.Quantized(wrap(weight.data), wrap(weight.scales), format="mxfp8")
            plain = instride.attention(q, k, v)
            engine = instride.explain(instride.attention, wrap(q.detach()), k, v).engine
            assert engine == "cpu"
            return out, instride.matmul(q[0, 0], b), torch.autograd.grad(plain, q, wrap(q.detach()))

        assert_equal(run(AsyncCollectiveTensor), run(lambda x: x))

    def test_a_dtensor_is_refused_by_name(self):
        from torch.distributed.tensor import DTensor, init_device_mesh

        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        try:
            a = DTensor.from_local(randn(8, 8), init_device_mesh("cpu", (1,)))
            with pytest.raises(TypeError, match=r"a is a DTensor.*a\.to_local\(\)"):
                instride.matmul(a, a)
        finally:
            torch.distributed.destroy_process_group()
