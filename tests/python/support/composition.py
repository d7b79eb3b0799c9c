"""`Composition` for the calls that the benchmark does not make."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from instride import grouped_matmul
from instride._reference.composition import Composition, aligned
from instride._reference.gemm import Rows


class FullComposition(Composition):
    """Adds `moe`, a wgrad by itself, and the gradients of biases."""

    def _compose(self, name: str) -> None:
        given = self._given
        if name.startswith("moe"):
            self._routed(partial(super()._compose, name))
        elif "w" in given and len(given["w"].shape) == 2:
            self._gradient("out", given["a"].mT, given["w"], self._chosen("alpha", "beta"))
            if "dbias" in given:
                self._bias_gradient("dbias", given["w"], self._chosen("beta", "probs"))
        else:
            super()._compose(name)

    def _backward(self) -> None:
        super()._backward()
        beta = {"beta": 1} if self._given.get("accumulate") else {}
        if "db1" in self._given:
            self._bias_gradient("db1", self.results["dc"], beta)
        if "db2" in self._given:
            self._bias_gradient("db2", self._given["dout"], beta | self._chosen("probs"))

    def _routed(self, grouped: Callable[[], None]) -> None:
        given = self._given
        ids = given["expert_ids"]
        rows = Rows(given, len(ids), ids.device)
        given |= {name: given[name][rows.token] for name in given.keys() & {"x", "dout"}}
        given["offsets"] = rows.counts.cumsum(0)
        if "c" in given:
            given["c"] = given["c"][: len(rows.token)]
        if "expert_weights" in given:
            given["probs"] = given["expert_weights"].flatten()[rows.entry]
        for name in given.keys() & {"expert_ids", "out", "dx"}:
            del given[name]
        if self._short_range or given["engine"] == "cpu":
            self._row_type = torch.float32
        grouped()

        def by_entry(x: Tensor) -> Tensor:
            entries = x.new_zeros(ids.numel(), *x.shape[1:]).index_copy(0, rows.entry, x)
            return entries.view(*ids.shape, *x.shape[1:])

        if "dprobs" in self.results:
            self.results["dexpert_weights"] = by_entry(self.results.pop("dprobs"))
        for name in self.results.keys() & {"out", "dx"}:
            # Each engine adds in the order of the choices, the CPU's in float64.
            wide = torch.float64 if given["engine"] == "cpu" else torch.float32
            choices = by_entry(self.results[name]).to(wide)
            total = sum(choices.unbind(1), torch.zeros_like(choices.sum(1)))
            self.results[name] = total.to(self._dtype)
        for step in self.steps:
            for own in [own for own, name in step.names.items() if not name.startswith("dw")]:
                del step.names[own]

    def _bias_gradient(self, name: str, dy: Tensor, options: dict[str, Any]) -> None:
        """Comes with a GEMM, which is kept narrow."""
        dy, offsets = aligned(dy), self._given["offsets"]
        a = dy[:, :8].T
        outputs = {"out": dy.new_zeros(len(offsets), len(a), dy.shape[1])}
        outputs["dbias"] = self._given[name].clone()
        arguments = {"a": a, "w": dy, "offsets": offsets} | options
        self._run(grouped_matmul, arguments, outputs, {"dbias": name})
