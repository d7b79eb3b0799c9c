"""What `precision` means: `quantize`, and single GEMMs of quantised operands.

A formula for the whole call would make a poor judge, since a last bit of an intermediate can change
its quantised value by a whole step. Each GEMM here is judged by itself, at its own operands.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .. import (
    Quantized,
    QuantizedWeight,
    grouped_glu,
    grouped_glu_backward,
    grouped_matmul,
    matmul,
    quantize,
)
from .gemm import Rows

_ALIGNMENT = 16  # Of the rows of an operand, in elements of any type.


@dataclass(frozen=True)
class Step:
    """One GEMM."""

    function: Callable[..., Any]
    arguments: dict[str, Any]  # With the old values of the outputs that it adds to.
    results: dict[str, Tensor]
    names: dict[str, str]  # The whole call's, for the results that are also its own.

    @property
    def divides_k(self) -> bool:
        return "w" in self.arguments and len(self.arguments["w"].shape) == 2

    @property
    def fp8_accumulator(self) -> bool:
        """Whether the whole call runs this GEMM on FP8 tensor cores."""
        formats = [x.format for x in self.arguments.values() if isinstance(x, Quantized)]
        return self.arguments["engine"] == "sm90" and formats == ["fp8_block"] * 2

    def values(self) -> dict[str, Any]:
        """The arguments, as `check_gemm` takes them."""
        return {
            name: x.dequantize(torch.float32) if isinstance(x, Quantized) else x
            for name, x in self.arguments.items()
        }

    def results_in(self, whole: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Its results, with those of the whole call in their places."""
        return self.results | {own: whole[n] for own, n in self.names.items() if n in whole}


class Composition:
    """Runs a call GEMM by GEMM. It names its `engine`, and its outputs are only read."""

    def __init__(
        self, function: Callable[..., Any], dtype: torch.dtype, /, *args: Any, **options: Any
    ) -> None:
        bound = inspect.signature(function).bind(*args, **options).arguments
        self._given = {name: x for name, x in bound.items() if x is not None}
        self._dtype, self._precision = dtype, self._given.get("precision")
        # float16 keeps the probs out of the activations, whose range they could leave.
        self._short_range = dtype == torch.float16
        self._row_type = dtype  # Of `out` and `dx`, or of the rows that `moe` adds up to them.
        self.steps: list[Step] = []
        self.results: dict[str, Tensor] = {}
        self._compose(function.__name__)

    def _compose(self, name: str) -> None:
        if name.endswith("matmul"):
            self._matmul()
        elif name.endswith("backward"):
            self._backward()
        else:
            self._forward()

    def _matmul(self) -> None:
        given = self._given
        options = self._chosen("alpha", "beta", "bias", "probs")
        if "b" in given:
            out = self._output("out", given["a"].shape[0], given["b"].shape[1])
            operands = {"a": self._rows(given["a"]), "b": self._weight(given["b"])}
            self._run(matmul, operands | options, {"out": out}, {"out": "out"})
        else:
            self._times("out", given["a"], self._weight(given["w"]), options)

    def _forward(self) -> None:
        given = self._given
        w1, rows = self._weight(given["w1"]), given["x"].shape[0]
        halves = 1 if given.get("activation") == "srelu" else 2
        a, c = self._new(rows, w1.shape[-1] // halves), self._new(rows, w1.shape[-1])
        arguments = {"x": self._rows(given["x"]), "w1": w1} | self._glu_options("b1")
        names = {"c": "c"} if "w2" in given else {"c": "c", "out": "out"}
        scales_out = self._short_range and "w2" in given and "probs" in given
        if scales_out:
            del arguments["probs"]
        self._run(grouped_glu, arguments, {"out": a, "c": c}, names)
        if scales_out:
            self._weighted_times(a, self._weight(given["w2"]))
        elif "w2" in given:
            bias = {"bias": given["b2"]} | self._chosen("probs") if "b2" in given else {}
            self._times("out", a, self._weight(given["w2"]), bias)

    def _backward(self) -> None:
        given = self._given
        dout, w2 = given["dout"], self._weight(given["w2"], backward=True)
        dc, a = self._new(*given["c"].shape), self._new(dout.shape[0], w2.shape[-2])
        arguments: dict[str, Any] = {"dout": self._rows(dout), "w2": w2} | self._glu_options("c")
        outputs = {"dc": dc, "a": a}
        if "probs" in given:
            outputs["dprobs"] = torch.empty_like(given["probs"])
        names = {name: name for name in outputs if name != "dprobs" or "b2" not in given}
        self._run(grouped_glu_backward, arguments, outputs, names)
        if "probs" in given and "b2" in given:  # Only a 16-bit dout may meet b2.
            self.results["dprobs"] = dprobs = torch.empty_like(given["probs"])
            again = arguments | self._chosen("b2", "precision", "engine")
            again["dout"] = aligned(dout)
            grouped_glu_backward(**again, dprobs=dprobs)
        if "x" not in given:
            return
        beta = {"beta": 1} if given.get("accumulate") else {}
        self._times("dx", dc, self._weight(given["w1"], backward=True).mT, {})
        self._gradient("dw1", given["x"], dc, beta)
        if self._short_range and "probs" in given:
            self._scaled_gradient(arguments, dout, beta)
        else:
            self._gradient("dw2", a, dout, beta)

    def _times(self, name: str, a: Any, w: Any, options: dict[str, Any]) -> None:
        out = self._output(name, a.shape[0], w.shape[-1], dtype=self._row_type)
        arguments = {"a": self._rows(a), "w": w} | self._chosen("offsets") | options
        self._run(grouped_matmul, arguments, {"out": out}, {"out": name})

    def _weighted_times(self, a: Tensor, w2: Any) -> None:
        """The MLP's second GEMM, with the probs applied to its float32 accumulator."""
        given = self._given
        accumulator = self._new(len(a), w2.shape[-1], dtype=torch.float32)
        arguments = {"a": self._rows(a), "w": w2, "offsets": given["offsets"]}
        arguments |= {"bias": given["b2"]} if "b2" in given else {}
        self._run(grouped_matmul, arguments, {"out": accumulator}, {})
        used = len(Rows(given, len(a), a.device).token)
        out = accumulator.clone()
        out[:used] *= given["probs"][:used, None]
        self.results["out"] = out.to(self._row_type)

    def _scaled_gradient(self, first: dict[str, Any], dout: Tensor, beta: dict[str, Any]) -> None:
        """dw2, with a power of two for each group that divides its probs and scales its result.

        `first` has the arguments of `grouped_glu_backward`.
        """
        given = self._given
        offsets, probs = given["offsets"], given["probs"].float()
        rows = Rows(given, len(dout), dout.device)
        largest = probs.new_full((len(offsets),), 2.0**-100).double()
        largest.scatter_reduce_(0, rows.group, rows.gather(probs).abs().double(), "amax")
        scales = torch.ldexp(probs.new_ones(len(offsets)), largest.log2().ceil().int())
        by_row = probs.new_ones(len(probs)).index_copy(0, rows.token, scales[rows.group])
        a = self._new(len(dout), first["w2"].shape[-2])
        grouped_glu_backward(**first | self._chosen("engine") | {"probs": probs / by_row}, a=a)

        old = self._output("dw2", len(offsets), a.shape[1], dout.shape[1])
        accumulator = torch.empty_like(old, dtype=torch.float32)
        operands = (a, a.float() * by_row[:, None], dout)
        scaled, true, w = (self._quantized(operand, -2, -1, offsets) for operand in operands)
        arguments = {"a": scaled.mT, "w": w, "offsets": offsets}
        self._run(grouped_matmul, arguments, {"out": accumulator}, {"out": "dw2"})
        accumulator *= scales[:, None, None]
        self.results["dw2"] = dw2 = (accumulator + old if beta else accumulator).to(old.dtype)
        step = self.steps.pop()
        arguments = step.arguments | {"a": true.mT} | (beta | {"out": old} if beta else {})
        self.steps.append(replace(step, arguments=arguments, results={"out": dw2}))

    def _gradient(self, name: str, x: Any, dy: Any, options: dict[str, Any]) -> None:
        offsets = self._given["offsets"]
        out = self._output(name, len(offsets), x.shape[1], dy.shape[1])
        a, w = (self._quantized(operand, -2, -1, offsets) for operand in (x, dy))
        arguments = {"a": a.mT, "w": w, "offsets": offsets} | options
        self._run(grouped_matmul, arguments, {"out": out}, {"out": name})

    def _run(
        self,
        function: Callable[..., Any],
        arguments: dict[str, Any],
        outputs: dict[str, Tensor],
        names: dict[str, str],
    ) -> None:
        arguments = arguments | self._chosen("engine")
        old = {name: x.clone() for name, x in outputs.items()} if arguments.get("beta") else {}
        function(**arguments, **outputs)
        self.steps.append(Step(function, arguments | old, outputs, names))
        self.results |= {name: outputs[own] for own, name in names.items()}

    def _rows(self, x: Any) -> Any:
        if self._precision == "nvfp4" and isinstance(x, Tensor) and "offsets" in self._given:
            rows = Rows(self._given, len(x), x.device)
            x = rows.combine(rows.gather(x))
        return self._quantized(x, -1, -1)

    def _weight(self, w: Any, backward: bool = False) -> Any:
        if isinstance(w, QuantizedWeight):
            return w.backward if backward else w.forward
        k_axis = -1 if backward else -2
        if self._precision == "fp8_block":
            return self._quantized(w, (-2, -1), k_axis)
        stored_by_columns = isinstance(w, Tensor) and w.stride(-2) < w.stride(-1)
        return self._quantized(w, k_axis, -2 if stored_by_columns else -1)

    def _quantized(self, x: Any, axis: Any, contiguous: int, offsets: Any = None) -> Any:
        if self._precision is None or isinstance(x, Quantized):
            return x
        q = quantize(x, self._precision, axis=axis, offsets=offsets, engine=self._given["engine"])
        q.data = aligned(q.data) if contiguous == -1 else aligned(q.data.mT).mT
        return q

    def _glu_options(self, *more: str) -> dict[str, Any]:
        return self._chosen("offsets", "probs", "activation", "interleave", "limit", *more)

    def _chosen(self, *names: str) -> dict[str, Any]:
        return {name: self._given[name] for name in names if name in self._given}

    def _output(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        old: Tensor | None = self._given.get(name)
        return self._new(*shape, dtype=dtype) if old is None else old.clone()

    def _new(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        device = "cpu" if self._given["engine"] == "cpu" else "cuda"
        return _empty(shape, dtype or self._dtype, torch.device(device))


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    stride = -(-shape[-1] // _ALIGNMENT) * _ALIGNMENT
    return torch.empty(*shape[:-1], stride, dtype=dtype, device=device)[..., : shape[-1]]


def aligned(x: Tensor) -> Tensor:
    return _empty(x.shape, x.dtype, x.device).copy_(x)
