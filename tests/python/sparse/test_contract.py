"""The promises of docs/contract.md, observed on the sparse family."""

import pytest
import torch

import instride
from instride._reference import check_sparse
from support import observers
from support.harness import Engine, same_bits
from support.sparse import FORMS, indexer

forms = pytest.mark.parametrize("form", FORMS)


@forms
class TestOnEachEngine:
    def test_pytorch_only_allocates_and_reads_no_value(self, engine, form):
        call = FORMS[form](engine)
        observers.assert_pytorch_only_allocates_outputs_and_workspace(call)
        observers.assert_no_value_is_read_through_pytorch(call)

    def test_the_workspace_may_hold_anything(self, engine, form):
        observers.assert_workspace_may_hold_anything(FORMS[form](engine))

    def test_explain_allocates_nothing_and_nothing_is_printed(self, engine, form, capfd):
        call = FORMS[form](engine)
        observers.assert_explain_names_the_engine_that_runs(call)
        assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("form", [form for form in FORMS if form != "topk"])
def test_what_unused_keys_hold_changes_no_bit(engine, form):
    call = FORMS[form](engine, 2)
    assert any(x.isnan().any() for x in call.tensors().values())
    expected = call.check()
    for poison in [0, *observers.POISONS, 3e38]:
        assert call.agree(call.poison(poison).run(), expected), poison


def test_threads_and_streams_run_at_once(engine):
    calls = [make(Engine(engine.name, seed=seed)) for seed, make in enumerate(FORMS.values())]
    observers.assert_threads_and_streams_run_at_once(calls[::2], times=3)


class TestOnAGpu:
    @forms
    def test_only_kernels_are_launched_and_nothing_waits(self, gpu_engine, form):
        observers.assert_launches_only_kernels_that_fit(FORMS[form](gpu_engine))

    def test_the_device_allocator_sees_only_the_workspace(self, gpu_engine):
        for form in ("attention_deterministic", "indexer_topk", "loss_backward"):
            observers.assert_device_allocator_sees_only_workspace(FORMS[form](gpu_engine))


def training_step(engine, q, kv, sinks, index_q, index_k, weights, ends, target, dloss):
    """Selects keys, attends, and takes the gradients of the model's loss and the indexer's."""
    on = {"engine": engine.name}
    leaves = [x.detach().requires_grad_() for x in (q, kv, sinks, index_q, index_k, weights)]
    q, kv, sinks, *index = leaves
    scores = instride.indexer_scores(*index, ends=ends, scale=0.03, **on)
    indices = instride.topk(scores.detach(), 70, lengths=ends, **on)[1]
    at_once = instride.indexer_topk(*index, 70, ends=ends, scale=0.03, **on)[1]
    on["deterministic"] = True
    out, lse = instride.sparse_attention(q, kv, indices, sinks=sinks, return_lse=True, **on)
    index_loss = instride.indexer_loss(*index, q, kv, lse, indices=indices, scale=0.03, **on)
    total = (out.float() - target).square().sum() + dloss * index_loss
    gradients = torch.autograd.grad(total, leaves)
    return indices, at_once, out.detach(), lse, index_loss.detach(), *gradients


def test_a_training_step_replays_in_a_graph_with_new_inputs(engine):
    """On the CPU, calls with the same buffers stand for the graph."""

    def draw(kind):
        x = indexer(engine, 12, 8, 200, kind)
        tensors = [engine.randn(12, 17, 576), engine.randn(200, 576), engine.host_randn(17)]
        tensors += [x["q"], x["k"], x["weights"], x["ends"]]
        tensors += [engine.host_randn(12, 17, 512), engine.host_randn()]
        return [x.to(engine.device) for x in tensors]

    inputs = draw("causal")
    if engine.device.type == "cuda":
        graph, results = observers.capture(lambda: training_step(engine, *inputs))
    for kind in ("scattered", "corrupt", "packed"):
        new = draw(kind)
        for x, values in zip(inputs, new, strict=True):
            x.copy_(values)
        if engine.device.type == "cuda":
            graph.replay()
        else:
            results = training_step(engine, *inputs)
        assert same_bits(results, training_step(engine, *new))

    q, kv, sinks, index_q, index_k, weights, _, target, dloss = new
    indices, at_once, out, lse, index_loss, *gradients = results
    assert same_bits(indices, at_once)
    shared = {"q": q, "kv": kv, "indices": indices, "lse": lse}
    attending = shared | {"sinks": sinks, "out": out, "dout": (2 * (out - target)).bfloat16()}
    learning = shared | {"index_q": index_q, "index_k": index_k, "weights": weights, "scale": 0.03}
    check_sparse({"out": out, "lse": lse}, "sparse_attention", attending)
    check_sparse({"loss": index_loss}, "indexer_loss", learning)
    named = dict(zip(["dq", "dkv", "dsinks"], gradients[:3], strict=True))
    check_sparse(named, "sparse_attention_backward", attending)
    named = dict(zip(["dq", "dk", "dweights"], gradients[3:], strict=True))
    check_sparse(named, "indexer_loss_backward", learning | {"dloss": dloss})
