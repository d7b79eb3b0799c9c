"""What changes between calls in PyTorch: dropout's seed, a quantised weight, saved arguments."""

import copy
import functools
import pickle
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import instride
from frameworks.test_compile import fresh_compiler  # noqa: F401
from frameworks.test_pytorch_operators import TRACERS, assert_equal
from instride import QuantizedWeight, quantize_weight
from support.frameworks import ints, randn
from support.harness import engines
from support.observers import record_operations
from support.torch_calls import F32, each_differentiable, gradients_of, leaves_of, loss_of

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit",
    "ignore:dynamo_pgo",
    "ignore::torch.jit.TracerWarning",
    "ignore::instride.LayoutWarning",
    "error:.*quantises a QuantizedWeight",
)


def dropped(q, first, second):
    """Two calls with dropout, behind one whose result a memory budget can save or repeat."""
    q = instride.attention(q, q, q)
    return tuple(instride.attention(q, q, v, dropout=0.5) for v in (first, second))


def assert_one_new_mask_a_call(function, *members):
    """With v = 1 and dout = 1, out and dv both add up to the kept weights, if their masks agree."""
    q = randn(*members, 1, 16, 2, 8, dtype=F32)
    values, sums = [torch.ones_like(q, requires_grad=True) for _ in range(2)], []
    for _ in range(3):
        outs = function(q, *values)
        gradients = torch.autograd.grad(outs, values, values)
        torch.testing.assert_close([x.sum() for x in gradients], [x.sum() for x in outs])
        sums += [x.sum().item() for x in outs]
    assert len(set(sums)) == len(sums)


def checkpointed(saved):
    options = {"use_reentrant": False}
    if saved is not None:
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, saved)
    return lambda *inputs: checkpoint(dropped, *inputs, **options)


class TestDropout:
    @pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
    @pytest.mark.parametrize("budget", [0, 0.1, 0.9])
    def test_under_a_memory_budget(self, backend, budget):
        with torch._functorch.config.patch(activation_memory_budget=budget):
            assert_one_new_mask_a_call(torch.compile(dropped, backend=backend, fullgraph=True))

    @pytest.mark.parametrize("saved", [None, [], [torch.ops.instride.attention.default]])
    @pytest.mark.parametrize("compiles", [False, True])
    def test_under_checkpointing(self, saved, compiles):
        function = checkpointed(saved)
        if compiles:
            function = torch.compile(function, backend="aot_eager", fullgraph=True)
        assert_one_new_mask_a_call(function)

    @pytest.mark.parametrize("tracer", ["jit", "pre_dispatch", "export"])
    def test_in_a_traced_program(self, tracer):
        inputs = tuple(x.clone() for x in randn(3, 1, 16, 2, 8, dtype=F32))
        assert_one_new_mask_a_call(TRACERS[tracer](dropped, inputs))

    def test_under_vmap(self):
        q = randn(1, 16, 2, 8, dtype=F32).expand(2, -1, -1, -1, -1)
        for randomness in ("same", "different"):
            mapped = torch.vmap(dropped, randomness=randomness)
            assert_one_new_mask_a_call(mapped, 2)
            assert torch.equal(*mapped(q, q, q)[0]) == (randomness == "same")
        with pytest.raises(RuntimeError, match="randomness"):
            torch.vmap(dropped)(q, q, q)


def stepped_by(kind, **options):
    def change(w):
        w.grad = torch.ones_like(w)
        kind([w], lr=0.5, **options).step()

    return change


class ThroughData(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["params"][0].data.add_(1)


def load_state(w):
    module = torch.nn.Module()
    module.w = w
    module.load_state_dict({"w": -w})


def double_in_inference_mode(w):
    with torch.inference_mode():
        w.mul_(2)


def swap_data(w):
    for _ in range(2):  # The second may get the first address again.
        w.data = w.data * 2


def into_out(w):
    instride.matmul(w.detach().clone(), w.detach().clone(), out=w.detach())


CHANGES = {
    "mul_": lambda w: w.detach().mul_(2),
    "one element": lambda w: w.detach()[3, 5].fill_(9),
    "foreach": stepped_by(torch.optim.AdamW, foreach=True),
    "fused": stepped_by(torch.optim.AdamW, fused=True),
    "optimiser through data": stepped_by(ThroughData),
    "load_state_dict": load_state,
    "inference mode": double_in_inference_mode,
    "new data": swap_data,
    "out": into_out,
    "compiled": lambda w: torch.compile(torch.Tensor.neg_, backend="aot_eager")(w.detach()),
}


@pytest.fixture(params=[*engines("cpu", "sm90"), "versions"])
def device(request, monkeypatch):
    """With "versions", weights on the CPU are followed as those on a GPU are."""
    if request.param == "versions":
        monkeypatch.setattr("instride._frameworks.torch.origins._reads_values", lambda _: False)
    return "cuda" if request.param == "sm90" else "cpu"


def operands(device="cpu"):
    return randn(8, 64).to(device), torch.nn.Parameter(randn(64, 64).to(device))


def fresh(x, w):
    return instride.matmul(x, quantize_weight(w, "mxfp8").forward)


def stale():
    return pytest.warns(RuntimeWarning, match="call update")


class TestQuantizedWeight:
    @pytest.mark.parametrize("change", CHANGES)
    def test_a_call_reads_the_new_weight(self, device, change, monkeypatch):
        x, w = operands(device)
        weight = quantize_weight(w, "mxfp8")
        old = instride.matmul(x, weight)
        CHANGES[change](w)
        expected = fresh(x, w), fresh(x, w.T)
        assert not torch.equal(old, expected[0])
        with stale():
            assert_equal((instride.matmul(x, weight), instride.matmul(x, weight.T)), expected)
        weight.T.update()
        ran = record_operations(monkeypatch)
        assert_equal(instride.matmul(x, weight), expected[0])
        assert ran == ["matmul"]

    def test_on_the_cpu_a_write_that_no_version_counts_is_seen(self):
        x, w = operands()
        weight = quantize_weight(w, "mxfp8")
        w.data[63, 63] += 1
        with stale():
            assert_equal(instride.matmul(x, weight), fresh(x, w))

    def test_an_inference_tensor(self, device):
        with torch.inference_mode():
            x, w = operands(device)[0], randn(64, 64).to(device).clone()
            weight = quantize_weight(w, "mxfp8")
            w.mul_(2)
            with stale():
                assert_equal(instride.matmul(x, weight), fresh(x, w))

    def test_backward_reads_the_new_weight_too(self, device):
        x, w = operands(device)
        weight, leaves = quantize_weight(w, "fp8_block"), (x.requires_grad_(), w)
        w.detach().neg_()
        with stale():
            found = gradients_of(loss_of([instride.matmul(x, weight)]), leaves)
        assert_equal(found, gradients_of(loss_of([instride.matmul(x, weight.update())]), leaves))

    def test_wrapped_copied_and_pickled_weights_are_followed(self, device):
        x, w = operands(device)
        made = quantize_weight(w, "mxfp8")
        wrapped = QuantizedWeight(w, made.forward)
        for weight in (copy.deepcopy(made), pickle.loads(pickle.dumps(made)), wrapped):
            assert_equal(instride.matmul(x, weight), fresh(x, w))
            weight.weight.detach().neg_()
            for changed in (weight, copy.deepcopy(weight)):
                with stale():
                    assert_equal(instride.matmul(x, changed), fresh(x, weight.weight))

    def test_a_weight_that_is_dropped_is_freed(self):
        x, w = operands()
        weight, expected, kept = quantize_weight(w, "mxfp8"), fresh(x, w).detach(), weakref.ref(w)
        weight.weight = w = None
        assert kept() is None
        assert_equal(instride.matmul(x, weight), expected)

    @pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
    def test_a_compiled_call_reads_the_new_weight(self, device, backend, monkeypatch):
        x, w = operands(device)
        weight, leaves = quantize_weight(w, "mxfp8"), (x.requires_grad_(), w)

        def train(function):
            out = function(x, weight)
            return out, *torch.autograd.grad(out, leaves, torch.ones_like(out))

        def layer(x, weight):
            return instride.matmul(x, weight.T)

        compiled, ran = torch.compile(layer, backend=backend), record_operations(monkeypatch)
        assert_equal(train(compiled), train(layer))
        assert "quantize" not in ran
        w.detach().mul_(2)
        with stale():
            found = train(compiled)
        weight.update()
        assert_equal(found, train(layer))

    def test_a_change_inside_a_compiled_function(self, device):
        def function(x, outer):
            inner, before = quantize_weight(outer.weight, "mxfp8"), instride.matmul(x, outer)
            outer.weight.copy_(instride.matmul(outer.weight, outer.weight))
            return before, instride.matmul(x, outer), instride.matmul(x, inner), inner

        x, w = (t.detach() for t in operands(device))
        old, compiled = fresh(x, w), torch.compile(function, fullgraph=True)
        with stale():
            *found, inner = compiled(x, quantize_weight(w, "mxfp8"))
            found.append(instride.matmul(x, inner))
        assert_equal(found, [old, *[fresh(x, w)] * 3])

    @pytest.mark.parametrize("tracer", ["jit", "make_fx"])
    def test_a_traced_program_reads_the_new_weight(self, tracer):
        x, w = (t.detach() for t in operands())
        weight = quantize_weight(w, "mxfp8")
        traced = TRACERS[tracer](lambda x: instride.matmul(x, weight), (x,))
        w.neg_()
        with stale():
            assert_equal(traced(x), fresh(x, w))


def same_or_refused(loss, leaves, expected):
    try:
        found = gradients_of(loss, leaves)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
    else:
        assert_equal(found, expected)


class TestArgumentsAfterForward:
    @each_differentiable
    def test_each_tensor(self, call):
        leaves = leaves_of(call.inputs())
        expected = gradients_of(loss_of(call.function(*leaves)), leaves)
        for at in range(len(leaves)):
            leaves = leaves_of(call.inputs())
            loss = loss_of(call.function(*leaves))
            leaves[at].detach().fill_(1)
            same_or_refused(loss, leaves, expected)

    def test_a_seed(self):
        q, seed = randn(1, 8, 2, 8).requires_grad_(), ints(3).long()
        loss = instride.attention(q, q, q, dropout=0.5, seed=seed).sum()
        seed += 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    @pytest.mark.parametrize("part", ["data", "scales", "tensor_scale"])
    def test_each_part_of_a_quantised_factor(self, part):
        x, w = operands()
        leaves, q = [x.requires_grad_()], instride.quantize(w, "nvfp4", axis=-2)
        first, second, third = (loss_of([instride.matmul(x, q)]) for _ in range(3))
        expected, buffer = gradients_of(first, leaves), getattr(q, part)
        setattr(q, part, torch.ones_like(buffer))
        assert_equal(gradients_of(second, leaves), expected)
        buffer.fill_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            third.backward()

    def test_quantising_into_a_factor_counts_for_each_part(self):
        x, _ = operands()
        q = instride.quantize(x, "nvfp4")
        before = [part._version for part in (q.data, q.scales, q.tensor_scale)]
        instride.quantize(x, "nvfp4", out=q)
        assert [part._version - 1 for part in (q.data, q.scales, q.tensor_scale)] == before
