"""Judges a workload with quantised operands GEMM by GEMM, on samples of a group or two."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import Quantized, grouped_mlp_backward
from .._reference import check_gemm
from .._reference.composition import Composition, Step
from . import gemm, gemm_checks
from .gemm_checks import some
from .gemm_inputs import Inputs
from .harness import check_whole

_SAMPLED_LINES = 64
_BY_GROUP = {"w", "w1", "w2"}


def check(
    x: Inputs, engine: str | None, outputs: Tensor | tuple[Tensor, ...], slack: float
) -> float:
    """Takes `out`, or that and the gradients of x, w1, w2 and probs. Returns the largest error."""
    if x.shape.function == "moe":  # Only its weights are quantised, so it is judged whole.
        weights = (w.dequantize() if isinstance(w, Quantized) else w for w in x.weights)
        return gemm_checks.check(replace(x, weights=tuple(weights)), outputs, slack)
    tensors = outputs if isinstance(outputs, tuple) else (outputs,)
    results = dict(zip(("out", "dx", "dw1", "dw2", "dprobs"), tensors, strict=False))
    arguments, options = x.arguments()
    options["engine"], dtype = engine or gemm.engine_for(x), x.dout.dtype
    forward = Composition(gemm.FUNCTIONS[x.shape.function], dtype, *arguments, **options)
    steps = forward.steps
    if "dx" in results:
        arguments = x.dout, *arguments, forward.results["c"]
        steps += Composition(grouped_mlp_backward, dtype, *arguments, **options).steps

    largest = 0.0
    for step in steps:
        for own, name in step.names.items():
            if name in results:
                check_whole(name, results[name], step.results[own].shape)
        rule: dict[str, Any] = {
            "input_type": dtype,
            "fp8_accumulator": step.fp8_accumulator,
            "slack": slack,
        }
        for group, sample, given in _samples(x, step, step.results_in(results)):
            try:
                errors = check_gemm(sample, step.function, **given, **rule)
            except AssertionError as error:
                where = f"group {group} of the GEMM that gives {', '.join(step.names.values())}"
                raise AssertionError(f"in {where}, {error}") from None
            largest = max(largest, *(error.largest for error in errors.values()))
    return largest


def _samples(
    x: Inputs, step: Step, results: dict[str, Tensor]
) -> Iterator[tuple[int, dict[str, Tensor], dict[str, Any]]]:
    """Of the first and the last group with rows: some results, and the arguments that give them."""
    values, device = step.values(), x.dout.device
    used = [group for group, rows in enumerate(x.shape.rows) if rows]
    for group in sorted({used[0], used[-1]}):
        start = sum(x.shape.rows[:group])
        stop = start + x.shape.rows[group]
        if step.divides_k:
            lines, count = some(0, len(values["a"]), _SAMPLED_LINES, device), stop - start
            sample = {"out": results["out"][group : group + 1, lines]}
            given = {"a": values["a"][lines, start:stop], "w": values["w"][start:stop]}
        else:
            rows = some(start, stop, _SAMPLED_LINES, device)
            sample, count = {name: result[rows] for name, result in results.items()}, len(rows)
            given = {
                name: tensor[group : group + 1] if name in _BY_GROUP else tensor[rows]
                for name, tensor in values.items()
                if isinstance(tensor, Tensor) and name not in ("b", "offsets")
            }
        if "offsets" in values:
            given["offsets"] = torch.tensor([count])
        yield group, sample, values | given
