"""Applies the accuracy rule to samples of a sparse workload's results.

Each check takes a call's arguments, its results and a multiple of the limit. It returns the largest
error or raises AssertionError.
"""

from typing import Any

import torch
from torch import Tensor

from .. import indexer_loss, indexer_scores
from .._reference import check_sparse, check_topk
from .._reference.sparse import of_rows
from .gemm_checks import some
from .harness import check_whole

Arguments = dict[str, Any]
Results = tuple[Tensor, ...]

_SAMPLED_ROWS = 8
_SAMPLED_KEYS = 8
_LAST_ROWS = 32


def _sample(x: Tensor, count: int = _SAMPLED_ROWS) -> Tensor:
    return some(0, len(x), count, x.device)


def _check(function: str, x: Arguments, slack: float, **results: Tensor) -> float:
    return max(error.largest for error in check_sparse(results, function, x, slack=slack).values())


def _in_some_rows(function: str, x: Arguments, slack: float, **results: Tensor) -> float:
    rows = _sample(x["q"])
    return _check(function, of_rows(x, rows), slack, **{n: y[rows] for n, y in results.items()})


def attention(x: Arguments, results: Results, slack: float) -> float:
    out, lse = results
    check_whole("out", out, (*x["q"].shape[:2], out.shape[-1]))
    check_whole("lse", lse, x["q"].shape[:2])
    return _in_some_rows("sparse_attention", x, slack, out=out, lse=lse)


def attention_backward(x: Arguments, results: Results, slack: float) -> float:
    """Given out and lse, a key's gradient depends on no other key, so a few keys stand alone."""
    dq, dkv = results
    check_whole("dq", dq, x["q"].shape)
    check_whole("dkv", dkv, x["kv"].shape)
    keys = _sample(dkv, _SAMPLED_KEYS)
    named = torch.stack([(x["indices"] == key).any(1) for key in keys], 1)
    indices = torch.arange(len(keys), device=keys.device).where(named, -1)
    function, alone = "sparse_attention_backward", x | {"kv": x["kv"][keys], "indices": indices}
    return max(
        _in_some_rows(function, x, slack, dq=dq), _check(function, alone, slack, dkv=dkv[keys])
    )


def scores(x: Arguments, results: Results, slack: float) -> float:
    (out,) = results
    if not torch.equal(out.isfinite().sum(1), x["ends"].long()):
        raise AssertionError("out is not finite exactly in the ranges")
    return _in_some_rows("indexer_scores", x, slack, out=out)


def topk(x: Arguments, results: Results, slack: float) -> float:
    (values, indices), rows = results, _sample(x["scores"])
    check_topk(values[rows], indices[rows], x["scores"][rows], x["k"])
    return 0


def any_topk(x: Arguments, results: Results, slack: float) -> float:
    """A peer may return any order, and any of several equal scores."""
    rows = _sample(x["scores"])
    largest = x["scores"][rows].sort().values[:, -x["k"] :]
    if not torch.equal(results[0][rows].sort().values, largest):
        raise AssertionError("values are not the largest")
    return 0


def indexer_topk(x: Arguments, results: Results, slack: float) -> float:
    """Near ties depend on rounding, so the values must be right and beat every key left out."""
    rows = _sample(x["q"])
    values, indices = (y[rows] for y in results)
    sample = {name: y for name, y in of_rows(x, rows).items() if name != "count"}
    out = indexer_scores(**sample).scatter_(1, indices.long().clamp(0, len(x["k"]) - 1), values)
    error = _check("indexer_scores", sample, slack, out=out)
    # The other keys' scores may come from another engine, so they too may be off by the error.
    others = (out - 2 * error).scatter_(1, indices.long().clamp(0, len(x["k"]) - 1), values)
    check_topk(values, indices, others, x["count"], None, sample["ends"])
    return error


def loss(x: Arguments, results: Results, slack: float) -> float:
    """The reference judges the loss of some rows. With the others' it must make the whole."""
    (whole,), rows = results, _sample(x["q"])
    part = indexer_loss(**of_rows(x, rows))
    lengths = torch.full_like(x["indices"][:, 0], x["indices"].shape[1]).index_fill_(0, rows, 0)
    total = indexer_loss(**x, lengths=lengths) + part * len(rows) / len(lengths)
    if not torch.isclose(whole, total, rtol=1e-4, atol=0):
        raise AssertionError(f"loss is {whole.item()}, but its parts make {total.item()}")
    return _check("indexer_loss", of_rows(x, rows), slack, loss=part)


def loss_backward(x: Arguments, results: Results, slack: float) -> float:
    """The call is causal, so the last rows alone name the last keys."""
    dq, dk, dweights = results
    for name, result in zip(("index_q", "index_k", "weights"), results, strict=True):
        check_whole(f"the gradient of {name}", result, x[name].shape)
    last = slice(-min(_LAST_ROWS, len(dq)), None)
    rows = torch.unique(torch.cat([_sample(dq), torch.arange(len(dq), device=dq.device)[last]]))
    sample = of_rows(x, rows) | {"dloss": x["dloss"] * len(rows) / len(dq)}
    found = {"dq": dq[rows], "dk": dk[last], "dweights": dweights[rows]}
    errors = check_sparse(found, "indexer_loss_backward", sample, keys=last, slack=slack)
    return max(error.largest for error in errors.values())
