"""Applies the accuracy rule to the sparse family."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from . import sparse
from .formulas import Precision
from .rule import Error, Output, distance, judge, largest, take_nans


def check_sparse(
    results: Mapping[str, Tensor],
    function: str,
    arguments: Mapping[str, Any],
    *,
    keys: slice = slice(None),
    slack: float = 1,
) -> dict[str, Error]:
    """Raises AssertionError unless some results of a public function meet the accuracy rule.

    Whatever no valid slot reaches must be exact, and whatever is NaN in the reference must be NaN.
    For E4M3 the plain formula is in bfloat16. `keys` are the rows of dk that `results` has.
    """

    def evaluate(**options: Any) -> dict[str, Tensor]:
        found = sparse.evaluate(function, arguments, **options)
        return found | ({"dk": found["dk"][keys]} if "dk" in found else {})

    def baselines_in(precision: Precision) -> dict[str, Tensor]:
        plain = evaluate(rounded=precision)
        errors = {n: distance(x, exact[n]).masked_fill(nans[n], 0) for n, x in plain.items()}
        found = {name: largest(errors[name]) for name in results}
        if "loss" in found:  # One number's error can be small by luck, unlike its terms'.
            spread = errors["loss_terms"].square().sum().sqrt()
            found["loss"] = found["loss"].maximum(spread)
        return found

    q = arguments["q"]
    dtype = torch.bfloat16 if q.element_size() == 1 else q.dtype
    exact = evaluate()
    nans = {name: x.isnan() for name, x in exact.items()}
    baselines = baselines_in(Precision(dtype))
    if dtype == torch.float16 and torch.stack(list(baselines.values())).isinf().any():
        baselines = baselines_in(Precision(dtype, wide=True))  # It overflowed.

    unreached = _unreached(function, arguments, keys)
    outputs = [
        Output(
            name,
            result,
            _type_of(name, function, arguments),
            exact[name],
            baselines[name],
            exact[name].isinf() | unreached.get(name, False),
        )
        for name, result in results.items()
    ]
    outputs = [take_nans(x, nans[x.name], nans[x.name]) for x in outputs]
    factor = 3 if function.endswith("_backward") else 2
    try:
        return dict(zip(results, judge(outputs, factor, slack), strict=True))
    except AssertionError:
        noise = evaluate(noise=True)  # A third pass, so only when it could matter.
    noise = {name: x.masked_fill(nans[name], 0) for name, x in noise.items()}
    outputs = [replace(x, least_limit=x.limit(factor) + noise[x.name]) for x in outputs]
    return dict(zip(results, judge(outputs, factor, slack), strict=True))


def _type_of(name: str, function: str, arguments: Mapping[str, Any]) -> torch.dtype:
    if name in ("lse", "loss") or function == "indexer_scores":
        return torch.float32
    dtype: torch.dtype = arguments[name[1:] if name in ("dsinks", "dweights") else "q"].dtype
    return dtype


def _unreached(function: str, arguments: Mapping[str, Any], keys: slice) -> dict[str, Tensor]:
    if function == "indexer_scores":
        return {}
    rows = ~sparse.valid_slots(arguments)[1].any(1)[:, None, None]
    heads = rows
    if arguments.get("sinks") is not None:
        heads = rows | (arguments["sinks"] == math.inf)[:, None]
    dq = heads
    if arguments.get("dlse") is not None:
        dq = rows | (heads & (arguments["dlse"] == 0)[..., None])
    unnamed = ~sparse.reached_keys(arguments)[keys, None]
    return {"out": heads, "dq": dq, "dweights": rows[..., 0], "dkv": unnamed, "dk": unnamed}


def check_topk(
    values: Tensor, indices: Tensor, scores: Tensor, k: int, starts: Any = None, ends: Any = None
) -> None:
    """Raises AssertionError unless these are exactly the top k, in the order of their indices."""
    wanted = sparse.topk(scores, k, starts, ends)
    for name, x, exact in [("indices", indices, wanted[1]), ("values", values, wanted[0])]:
        if (x.dtype, x.shape) != (exact.dtype, exact.shape):
            raise AssertionError(f"{name} is {x.dtype} {tuple(x.shape)}")
        wrong = (x != exact) & ~(x.isnan() & exact.isnan())
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{int(wrong.sum())} of {wrong.numel()} {name} are wrong, first "
                f"{name}{list(at)} = {x[at].item()}, expected {exact[at].item()}"
            )
