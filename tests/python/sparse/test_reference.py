"""The sparse reference agrees with autograd on one-line formulas, and its rule catches faults."""

import pytest
import torch

from instride._reference import sparse as reference
from support.harness import INF, NAN
from support.sparse import FORMS


def in_float64(call, *names):
    """The arguments with no NaN, and those that `names` picks as leaves."""
    x = {
        name: t.double().nan_to_num(0, INF, -INF) if t.is_floating_point() else t
        for name, t in call.tensors().items()
    }
    return call.arguments | x, [x[name].requires_grad_() for name in names]


def assert_close(found, names, expected):
    torch.testing.assert_close([found[name] for name in names], list(expected))


def counts(x):
    """How many valid slots of each row name each key."""
    found = torch.zeros(len(x["q"]), len(x["kv"]), dtype=torch.float64)
    for t, (row, length) in enumerate(zip(x["indices"].tolist(), x["lengths"], strict=True)):
        for key in row[:length]:
            if 0 <= key < len(x["kv"]):
                found[t, key] += 1
    return found


def plain_scores(q, k, weights, scale):
    return scale * torch.einsum("th,thj->tj", weights, (q @ k.T).relu())


def test_attention(cpu):
    x, (q, kv, sinks) = in_float64(FORMS["attention_backward"](cpu), "q", "kv", "sinks")
    terms = counts(x)[:, None] * (q @ kv.T / 24).exp()
    out = terms @ kv[:, :512] / (terms.sum(-1) + sinks.exp())[..., None]
    x["out"], x["lse"] = out, terms.sum(-1).log()
    assert_close(reference.evaluate("sparse_attention", x), ["out", "lse"], [out, x["lse"]])
    x["dlse"] = cpu.host_randn(*x["lse"].shape).double()
    live = counts(x).any(1)
    lse_term = (terms[live].sum(-1).log() * x["dlse"][live]).sum()
    gradients = torch.autograd.grad((out * x["dout"]).sum() + lse_term, (q, kv, sinks))
    found = reference.evaluate("sparse_attention_backward", x)
    assert_close(found, ["dq", "dkv", "dsinks"], gradients)


def test_scores(cpu):
    x, leaves = in_float64(FORMS["scores_backward"](cpu), "q", "k", "weights")
    columns = torch.arange(len(x["k"]))
    inside = (x["starts"][:, None] <= columns) & (columns < x["ends"][:, None])
    scores = plain_scores(*leaves, x["scale"]).where(inside, -INF)
    assert_close(reference.evaluate("indexer_scores", x), ["out"], [scores])
    gradients = torch.autograd.grad(scores, leaves, x["dscores"])
    found = reference.evaluate("indexer_scores_backward", x)
    assert_close(found, ["dq", "dk", "dweights"], gradients)


def test_loss(cpu):
    x, leaves = in_float64(FORMS["loss_backward"](cpu), "index_q", "index_k", "weights")
    scores, loss = plain_scores(*leaves, x["scale"]), 0
    for t, row in enumerate(counts(x)):
        keys = torch.repeat_interleave(row.long())
        target = (x["q"][t] @ x["kv"][keys].T / 24 - x["lse"][t, :, None]).exp().sum(0)
        log_p = scores[t, keys].log_softmax(0)
        loss += torch.nn.functional.kl_div(log_p, target / target.sum(), reduction="sum")
    loss = loss / len(scores)
    assert_close(reference.evaluate("indexer_loss", x | {"dloss": None}), ["loss"], [loss])
    gradients = torch.autograd.grad(loss, leaves, x["dloss"])
    found = reference.evaluate("indexer_loss_backward", x)
    assert_close(found, ["dq", "dk", "dweights"], gradients)


@pytest.mark.parametrize("form", ["attention_backward", "scores_backward", "loss", "loss_backward"])
def test_runs_of_rows_add_up_to_the_whole(cpu, form, monkeypatch):
    call = FORMS[form](cpu)
    whole = reference.evaluate(call.name, call.arguments)
    monkeypatch.setattr(reference, "_RUN_ELEMENTS", 1)
    torch.testing.assert_close(reference.evaluate(call.name, call.arguments), whole)


@pytest.mark.parametrize("form", FORMS)
def test_the_rule_catches_one_wrong_element_in_any_result(cpu, form):
    call = FORMS[form](cpu)
    results = call.check()
    for which, x in enumerate(results):
        place = x.double().nan_to_num(0, 0, 0).abs().argmax()
        for factor in [0.9, NAN] if x.is_floating_point() else [0]:
            spoiled = [y.clone(memory_format=torch.contiguous_format) for y in results]
            spoiled[which].view(-1)[place] *= factor
            with pytest.raises(AssertionError, match="wrong"):
                call.judge(spoiled)


def test_the_rule_allows_nothing_where_no_slot_reaches(cpu):
    call = FORMS["attention_backward"](cpu, 2)
    dq, dkv, dsinks = call.check()
    dkv[call.arguments["kv"][:, 0].isnan()] = 1e-30
    with pytest.raises(AssertionError, match="dkv"):
        call.judge((dq, dkv, dsinks))
