"""The plain formulas of the GEMM family, in any type, and the accuracy rule applied to them.

A call is given as for `explain`: the public function, then its arguments. Gradients come from
PyTorch's autograd. They are taken at the given `c`, which is rounded, since an unrounded one can
lie on the other side of a limit.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .formats import good_offsets, spans
from .rounding import rounding_spread
from .rule import Error, Output, distance, judge, largest

# No element's limit is below this many times its `rounding_spread`. The rule itself gives more
# unless the result has few elements.
_LEAST_SPREADS = 5
# FP8 tensor cores keep 13 bits of a block's running sum, so each of its 128 terms loses up to 2^-13
# of that sum. The losses have random signs, and those of the blocks add up as the blocks' sums do.
_FP8_ACCUMULATOR_ERROR = math.sqrt(128) * 2**-13
_BY_GROUP = {"dw1", "dw2", "db1", "db2", "dbias"}
_FACTORS = {"a", "b", "w", "x", "w1", "w2", "dout"}


def gemm_formula(
    function: Callable[..., Any], /, *args: Any, dtype: torch.dtype, **options: Any
) -> dict[str, Tensor]:
    """All that `function(*args, **options)` can write, by name, evaluated in `dtype`.

    Outputs among the arguments are only read, and only under `beta` or `accumulate`. A backward
    call's `c` may be None, and is then computed. The `c` of `moe` ends at its last used row.
    """
    call = _Call(function, args, options)
    results = call.evaluate(dtype)
    return {name: x.masked_fill(call.faulty(name, x), math.nan) for name, x in results.items()}


def check_gemm(
    results: Mapping[str, Tensor],
    function: Callable[..., Any],
    /,
    *args: Any,
    slack: float = 1,
    input_type: torch.dtype | None = None,
    fp8_accumulator: bool = False,
    **options: Any,
) -> dict[str, Error]:
    """Raises AssertionError unless `results`, any of `gemm_formula`'s, meet the accuracy rule.

    Rows of no group, empty groups and skipped entries must be exact, and what a bad offset governs
    must be NaN. Under `beta` or `accumulate` the arguments must hold the outputs' old values.
    `slack` multiplies the limits.

    A quantised operand is given as its values in float32. The baseline rounds them to `input_type`,
    which is the call's. `fp8_accumulator` is for a GEMM on FP8 tensor cores.
    """
    call = _Call(function, args, options, input_type)
    sum_error = _FP8_ACCUMULATOR_ERROR * fp8_accumulator
    exact, plain = call.evaluate(torch.float64), call.evaluate(call.dtype)
    if not results or not results.keys() <= exact.keys():
        raise ValueError(f"results has the keys {list(results)}; choose from {list(exact)}")

    outputs = []
    for name, result in results.items():
        truth = exact[name]
        if name == "c" and call.rows.routed:
            result = result[: len(truth)]
        if call.rows.faulty and result.shape == truth.shape:
            faulty = call.faulty(name, truth)
            if not (result.isnan() | ~faulty).all():
                raise AssertionError(f"{name} has numbers where a bad offset calls for NaN")
            result = truth.to(result.dtype).where(faulty, result)
        # A baseline that overflows excuses nothing.
        baseline = largest(distance(plain[name], truth).nan_to_num(posinf=0))
        must_match = call.unused(name, truth) & (truth.to(result.dtype) == truth)
        output = Output(name, result, result.dtype, truth, baseline, must_match, None, sum_error)
        outputs.append(output)

    factor = 3 if "dout" in call.given else 2
    try:
        return dict(zip(results, judge(outputs, factor, slack), strict=True))
    except AssertionError:  # Many more passes, so only when they could matter.
        spread = rounding_spread(lambda: call.evaluate(torch.float64), exact, call.dtype, sum_error)
    outputs = [replace(x, least_limit=_LEAST_SPREADS * spread[x.name]) for x in outputs]
    return dict(zip(results, judge(outputs, factor, slack), strict=True))


class Rows:
    """The rows that belong to a group, in the order of the groups."""

    def __init__(self, given: Mapping[str, Any], total: int, device: torch.device) -> None:
        self.total, self.routed = total, "expert_ids" in given
        if self.routed:
            ids, groups = given["expert_ids"], given["w1"].shape[0]
            experts, entries = ids.flatten().long().sort(stable=True)
            kept = (experts >= 0) & (experts < groups)
            self.sizes = experts[kept].bincount(minlength=groups).tolist()
            self.good_groups = groups
            self.entry = entries[kept]
            self.token = self.entry // max(ids.shape[1], 1)
        else:
            offsets = given["offsets"].tolist() if "offsets" in given else [total]
            self.sizes = [span.stop - span.start for span in spans(total, offsets)]
            self.good_groups = len(good_offsets(total, offsets))
            self.entry = self.token = torch.arange(sum(self.sizes), device=device)
        self.faulty = self.good_groups < len(self.sizes)
        self.counts = torch.tensor(self.sizes, dtype=torch.int64, device=device)
        self.group = torch.repeat_interleave(self.counts)

    def gather(self, x: Tensor) -> Tensor:
        return _select(x, self.token)

    def combine(self, rows: Tensor) -> Tensor:
        """Each token's sum, and 0 for one with no row."""
        zeros = rows.new_zeros(self.total, *rows.shape[1:])
        if not self.routed:
            return zeros.index_copy(0, self.token, rows)
        return _wide(zeros).index_add(0, self.token, _wide(rows)).to(rows.dtype)

    def times(self, rows: Tensor, w: Tensor) -> Tensor:
        if not len(rows):
            return _matmul(rows, w[:0].sum(0))
        parts = zip(rows.split(self.sizes), w, strict=True)  # type: ignore[no-untyped-call]
        return torch.cat([_matmul(part, matrix) for part, matrix in parts if len(part)])


class _Call:
    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        options: dict[str, Any],
        input_type: torch.dtype | None = None,
    ) -> None:
        arguments = inspect.signature(function).bind(*args, **options).arguments
        self.given = {name: x for name, x in arguments.items() if x is not None}
        for name in self.given.keys() & {"alpha", "beta", "limit"}:  # These are float32.
            self.given[name] = torch.tensor(self.given[name], dtype=torch.float32).item()
        first = next(iter(arguments.values()))
        self.dtype: torch.dtype = input_type or first.dtype
        self.divides_k = "w" in self.given and self.given["w"].dim() == 2
        self.is_dense = function.__name__ == "matmul"
        total = math.prod(first.shape[:-1]) if self.is_dense else first.shape[self.divides_k]
        self.rows = Rows(self.given, total, first.device)
        self.probs_name = "expert_weights" if self.rows.routed else "probs"
        self.formula: Callable[[dict[str, Tensor]], dict[str, Tensor]] = {
            "matmul": self.dense,
            "grouped_matmul": self.weight_gradient if self.divides_k else self.matmul,
            "grouped_glu": self.forward,
            "grouped_mlp": self.forward,
            "moe": self.forward,
            "grouped_glu_backward": self.backward,
            "grouped_mlp_backward": self.backward,
            "moe_backward": self.backward,
        }[function.__name__]

    def evaluate(self, dtype: torch.dtype) -> dict[str, Tensor]:
        inputs = {
            name: x.detach().to(dtype)
            for name, x in self.given.items()
            if isinstance(x, Tensor) and x.is_floating_point()
        }
        for name in sorted(inputs.keys() & _FACTORS):
            if (x := self.given[name]).dtype != self.dtype:  # `rounding_spread` rounds a GEMM.
                inputs[name] = inputs[name].where(x.to(self.dtype) == x, inputs[name] * 1)
        with torch.enable_grad(), torch.autocast(self.rows.group.device.type, enabled=False):
            return {name: x.detach() for name, x in self.formula(inputs).items()}

    def unused(self, name: str, result: Tensor) -> Tensor:
        """Where nothing adds to an output. Broadcasts to it."""
        if self.is_dense:
            unused = result.new_zeros(1, dtype=torch.bool)
        elif name in _BY_GROUP or self.divides_k:
            unused = self.rows.counts == 0
        elif name == "dexpert_weights":
            everywhere = result.new_ones(result.numel(), dtype=torch.bool)
            return everywhere.index_fill(0, self.rows.entry, False).view(result.shape)
        elif name == "c" and self.rows.routed:
            unused = result.new_zeros(len(result), dtype=torch.bool)
        else:
            unused = self.rows.token.bincount(minlength=self.rows.total) == 0
        return unused.view(len(unused), *[1] * (result.dim() - 1))

    def faulty(self, name: str, result: Tensor) -> Tensor:
        """Where a bad offset makes an output NaN. Broadcasts to it."""
        rows = self.rows
        first = rows.good_groups if name in _BY_GROUP or self.divides_k else len(rows.token)
        faulty: Tensor = (torch.arange(len(result), device=result.device) >= first) & rows.faulty
        return faulty.view(len(faulty), *[1] * (result.dim() - 1))

    def dense(self, t: dict[str, Tensor]) -> dict[str, Tensor]:
        """One group, whose rows are all the leading axes."""
        group = {n: t[n].reshape(self.rows.total, t[n].shape[-1]) for n in t.keys() & {"a", "out"}}
        group["w"] = t["b"][None]
        if "bias" in t:
            group["bias"] = t["bias"][None]
        return {"out": self.matmul(group)["out"].view(*t["a"].shape[:-1], t["b"].shape[1])}

    def matmul(self, t: dict[str, Tensor]) -> dict[str, Tensor]:
        rows = self.rows
        out = self.scaled(rows.times(rows.gather(t["a"]), t["w"]))
        if beta := self.given.get("beta"):
            out = out + beta * rows.gather(t["out"])
        if "bias" in t:
            out = out + self.weighted(t, _select(t["bias"], rows.group))
        return {"out": rows.combine(out)}

    def weight_gradient(self, t: dict[str, Tensor]) -> dict[str, Tensor]:
        rows = self.rows
        a, b = rows.gather(t["a"].T), rows.gather(t["w"])
        w = b.new_zeros(len(rows.sizes), a.shape[1], b.shape[1], requires_grad=True)
        bias = b.new_zeros(len(rows.sizes), b.shape[1], requires_grad=True)
        y = rows.times(a, w) + self.weighted(t, _select(bias, rows.group))
        dw, dbias = torch.autograd.grad(y, (w, bias), b)
        return self.plus_old(t, {"out": self.scaled(dw), "dbias": dbias}, self.given.get("beta"))

    def forward(self, t: dict[str, Tensor]) -> dict[str, Tensor]:
        c = self.first_layer(t)
        h = self.activate(c)
        out = self.second_layer(t, h) if "w2" in t else self.rows.combine(self.weighted(t, h))
        return {"out": out, "c": c if self.rows.routed else self.rows.combine(c)}

    def backward(self, t: dict[str, Tensor]) -> dict[str, Tensor]:
        rows = self.rows
        if self.probs_name not in t:
            shape = self.given["expert_ids"].shape if rows.routed else (rows.total,)
            t[self.probs_name] = t["dout"].new_ones(shape)
        for name, weight in (("b1", "w1"), ("b2", "w2")):
            if name not in t and weight in t:
                t[name] = t[weight].new_zeros(t[weight].shape[::2])

        def gradients(y: Tensor, dy: Tensor, *names: str) -> dict[str, Tensor]:
            found = torch.autograd.grad(y, [t[name] for name in names], dy)
            return {"d" + name: x for name, x in zip(names, found, strict=True)}

        c = t["c"][: len(rows.token)] if "c" in t else self.first_layer(t)
        t = {name: x.detach().requires_grad_() for name, x in (t | {"c": c}).items()}
        h = self.activate(t["c"])
        results = gradients(self.second_layer(t, h), t["dout"], "c", "w2", "b2", self.probs_name)
        dc = results.pop("dc")
        if "x" not in t:
            a = rows.combine(self.weighted(t, h))
            return {"dc": rows.combine(dc), "a": a, "dprobs": results["dprobs"]}
        results |= gradients(self.first_layer(t), dc, "x", "w1", "b1")
        return self.plus_old(t, results, self.given.get("accumulate"))

    def first_layer(self, t: dict[str, Tensor]) -> Tensor:
        c = self.rows.times(self.rows.gather(t["x"]), t["w1"])
        return c + _select(t["b1"], self.rows.group) if "b1" in t else c

    def second_layer(self, t: dict[str, Tensor], h: Tensor) -> Tensor:
        y = self.rows.times(h, t["w2"])
        if "b2" in t:
            y = y + _select(t["b2"], self.rows.group)
        return self.rows.combine(self.weighted(t, y))

    def activate(self, c: Tensor) -> Tensor:
        activation = self.given.get("activation", "swiglu")
        if activation == "srelu":
            return c.relu() * c.relu()
        width = c.shape[1] // 2
        run = self.given.get("interleave", max(width, 1))
        pairs = c.reshape(len(c), width // run, 2, run).unbind(2)
        gate, up = (x.reshape(len(c), width) for x in pairs)
        if activation == "geglu":
            return torch.nn.functional.gelu(gate, approximate="tanh") * up
        oai = {"swiglu": False, "swiglu_oai": True}[activation]
        limit = self.given.get("limit", 7.0 if oai else None)
        if limit is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        h: Tensor = gate * torch.sigmoid(1.702 * gate if oai else gate) * (up + 1 if oai else up)
        return h

    def weighted(self, t: dict[str, Tensor], rows: Tensor) -> Tensor:
        if self.probs_name not in t:
            return rows
        return _select(t[self.probs_name].flatten(), self.rows.entry)[:, None] * rows

    def scaled(self, x: Tensor) -> Tensor:
        alpha: float = self.given.get("alpha", 1)
        return x if alpha == 1 else alpha * x

    def plus_old(
        self, t: dict[str, Tensor], results: dict[str, Tensor], beta: float | None
    ) -> dict[str, Tensor]:
        """A float32 output is added to in float32."""
        for name in sorted(results.keys() & t.keys() & {"out", *_BY_GROUP}) if beta else ():
            dtype = torch.promote_types(self.given[name].dtype, t[name].dtype)
            results[name] = results[name] + self.given[name].detach().to(dtype) * beta
        return results


def _wide(x: Tensor) -> Tensor:
    """Sums are taken in this type and rounded once, whatever PyTorch would do on the device."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return (_wide(a) @ _wide(b)).to(a.dtype)


def _select(x: Tensor, rows: Tensor) -> Tensor:
    return _wide(x).index_select(0, rows).to(x.dtype)
