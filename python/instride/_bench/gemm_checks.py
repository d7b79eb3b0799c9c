"""Applies the accuracy rule to samples of a GEMM workload's results."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import grouped_mlp, grouped_mlp_backward, matmul, moe, moe_backward
from .._reference import check_gemm
from .gemm_inputs import Inputs
from .harness import check_whole

_SAMPLED_ROWS = 128
_SAMPLED_TOKENS = 16  # Each brings its experts' weights along.

# Where it lies, some results, and the call that should give them.
_Sample = tuple[str, dict[str, Tensor], Callable[..., Any], tuple[Any, ...], dict[str, Any]]


def check(x: Inputs, outputs: Tensor | tuple[Tensor, ...], slack: float) -> float:
    """Takes `out`, or that and the gradients of x, w1, w2 and probs. Returns the largest error."""
    tensors = outputs if isinstance(outputs, tuple) else (outputs,)
    results = dict(zip(("out", "dx", "dw1", "dw2", "dprobs"), tensors, strict=False))
    shapes = (x.shape.out_shape, *(t.shape for t in (x.x, *x.weights, x.probs)))
    for (name, result), shape in zip(results.items(), shapes, strict=False):
        check_whole(name, result, shape)
    largest = 0.0
    samples = _of_moe if x.shape.function == "moe" else _of_groups
    for where, sample, function, arguments, options in samples(x, results):
        try:
            errors = check_gemm(sample, function, *arguments, slack=slack, **options)
        except AssertionError as error:
            raise AssertionError(f"in {where}, {error}") from None
        largest = max(largest, *(error.largest for error in errors.values()))
    return largest


def some(start: int, stop: int, count: int, device: torch.device) -> Tensor:
    """The first, the last, and others between."""
    chosen = random.Random(0).sample(range(start, stop), min(count, stop - start))
    return torch.tensor(sorted({start, *chosen, stop - 1}), device=device)


def _some_groups(x: Inputs) -> list[int]:
    """Of those with rows: the first, the last and the largest."""
    used = [group for group, rows in enumerate(x.shape.rows) if rows]
    return sorted({used[0], used[-1], max(used, key=lambda group: x.shape.rows[group])})


def _expert(x: Inputs, group: int, rows: Tensor) -> tuple[Tensor, ...]:
    """x, w1, w2 and offsets for a call with this group alone."""
    weights = (w[group : group + 1] for w in x.weights)
    return x.x[rows], *weights, rows.new_tensor([len(rows)])


def _of_groups(x: Inputs, results: dict[str, Tensor]) -> Iterator[_Sample]:
    device = x.x.device
    for group in _some_groups(x):
        start = sum(x.shape.rows[:group])
        stop = start + x.shape.rows[group]
        rows = some(start, stop, _SAMPLED_ROWS, device)
        where, out = f"a sample of group {group}", {"out": results["out"][rows]}
        if x.shape.is_mlp:
            yield where, out, grouped_mlp, _expert(x, group, rows), {"probs": x.probs[rows]}
        elif x.shape.function == "matmul":
            yield "a sample of rows", out, matmul, (x.x[rows], *x.weights), {}
        else:
            yield where, out, matmul, (x.x[rows], x.weights[0][group]), {}
        if "dx" in results:  # A weight's gradient sums over rows, so this sample has all of them.
            rows = torch.arange(start, stop, device=device)
            by_row = {name: results[name][rows] for name in ("dx", "dprobs")}
            yield _of_gradients(x, group, rows, x.probs[rows], results, by_row)


def _of_moe(x: Inputs, results: dict[str, Tensor]) -> Iterator[_Sample]:
    tokens = some(0, len(x.x), _SAMPLED_TOKENS, x.x.device)
    experts, ids = torch.unique(x.groups[tokens], return_inverse=True)
    arguments = (x.x[tokens], *(w[experts] for w in x.weights), ids, x.probs[tokens])
    where = "a sample of tokens"
    yield where, {"out": results["out"][tokens]}, moe, arguments, {}
    if "dx" not in results:
        return
    by_token = {"dx": results["dx"][tokens], "dexpert_weights": results["dprobs"][tokens]}
    yield where, by_token, moe_backward, (x.dout[tokens], *arguments, None), {}
    for group in _some_groups(x):
        rows, choices = (x.groups == group).nonzero(as_tuple=True)
        yield _of_gradients(x, group, rows, x.probs[rows, choices], results, {})


def _of_gradients(
    x: Inputs,
    group: int,
    rows: Tensor,
    probs: Tensor,
    results: dict[str, Tensor],
    by_row: dict[str, Tensor],
) -> _Sample:
    sample = by_row | {name: results[name][group : group + 1] for name in ("dw1", "dw2")}
    arguments = (x.dout[rows], *_expert(x, group, rows), None)
    return f"group {group}", sample, grouped_mlp_backward, arguments, {"probs": probs}
