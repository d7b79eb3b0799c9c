"""The shapes of the GEMM workloads, and tensors for them."""

import itertools
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

import torch
from torch import Tensor

# How a weight of shape (K, N) is stored. The first is the way of `torch.nn.Linear`.
LAYOUTS = ("(N,K)", "(K,N)")


@dataclass(frozen=True)
class Shape:
    """For an MLP, `k` is the hidden size and `n` the intermediate one."""

    what: str
    function: str
    k: int
    n: int
    rows: Sequence[int] = (0,)  # Of each group.
    row_stride: int | None = None  # Of the activations.
    dtype: str | None = None
    choices: int = 1  # Of each token, for `moe`.
    # Each is a case with from the least to the most rows a group, in place of `rows`.
    decoding: Sequence[Sequence[int]] = ()
    experts: int = 0  # If given, `decoding` counts tokens, which choose among these uniformly.
    from_python: bool = False  # Times training steps on the host's clock.

    @property
    def is_mlp(self) -> bool:
        return self.function in ("grouped_mlp", "moe")

    @property
    def weight_shapes(self) -> list[tuple[int, ...]]:
        if self.is_mlp:
            return [(len(self.rows), self.k, 2 * self.n), (len(self.rows), self.n, self.k)]
        return [(self.k, self.n) if self.function == "matmul" else (len(self.rows), self.k, self.n)]

    @property
    def out_shape(self) -> tuple[int, int]:
        return sum(self.rows) // self.choices, self.k if self.is_mlp else self.n

    @property
    def operations(self) -> int:
        """Of forward. Backward has twice as many."""
        return 2 * sum(self.rows) * sum(shape[-2] * shape[-1] for shape in self.weight_shapes)

    @property
    def share_read(self) -> float:
        """Of the weights: those of a group with no rows are not."""
        return sum(rows > 0 for rows in self.rows) / len(self.rows)

    def offsets(self, device: torch.device) -> Tensor:
        """In int32, the only type that `grouped_mm` takes."""
        return torch.tensor(list(itertools.accumulate(self.rows)), device=device, dtype=torch.int32)

    def cases(self) -> Iterator["Shape"]:
        if not self.decoding:
            yield self
        for least, most in self.decoding:
            chance = random.Random(0)
            if self.experts:
                experts = range(self.experts)
                ids = [i for _ in range(most) for i in chance.sample(experts, self.choices)]
                what = f"{self.what}, {most} token{'s' * (most > 1)}"
                yield replace(self, what=what, rows=[ids.count(i) for i in experts])
                continue
            count = f"{least} to {most}" if least < most else str(most)
            what = f"{self.what}, {count} row{'s' * (most > 1)}{' each' * (len(self.rows) > 1)}"
            yield replace(self, what=what, rows=[chance.randint(least, most) for _ in self.rows])


def shapes(device: str) -> dict[str, Shape]:
    text = resources.files(__package__).joinpath("gemm.json").read_text()
    entries = json.loads(text)[device]

    def fields(name: str) -> dict[str, Any]:
        own = dict(entries[name])
        return fields(own.pop("like")) | own if "like" in own else own

    return {name: Shape(**fields(name)) for name in entries}


@dataclass(frozen=True)
class Inputs:
    shape: Shape
    x: Any  # It and the weights are tensors, or quantised.
    weights: tuple[Any, ...]
    groups: Tensor  # The offsets, or for `moe` the expert ids.
    probs: Tensor  # For `moe`, the expert weights.
    dout: Tensor
    precision: str | None = None

    @staticmethod
    def random(shape: Shape, device: torch.device, dtype: torch.dtype) -> "Inputs":
        generator = torch.Generator(device).manual_seed(0)

        def normal(*sizes: int, deviation: float = 1) -> Tensor:
            empty = torch.empty(sizes, device=device, dtype=dtype)
            return empty.normal_(0, deviation, generator=generator)

        tokens = shape.out_shape[0]
        if shape.function == "moe":
            # Dealing the experts' rows out, choice by choice, gives each expert exactly its load.
            entries = torch.repeat_interleave(torch.tensor(shape.rows, device=device))
            order = torch.rand(shape.choices, tokens, device=device, generator=generator).argsort()
            groups = entries.view(shape.choices, tokens).gather(1, order).T.contiguous()
            probs = torch.rand(groups.shape, device=device, generator=generator)
        else:
            groups = shape.offsets(device)
            probs = torch.rand(tokens, device=device, generator=generator)
        return Inputs(
            shape,
            normal(tokens, shape.row_stride or shape.k)[:, : shape.k],
            tuple(normal(*sizes, deviation=sizes[-2] ** -0.5) for sizes in shape.weight_shapes),
            groups,
            probs,
            normal(*shape.out_shape),
        )

    def stored(self, layout: str) -> "Inputs":
        if layout == "(K,N)":
            return self
        return replace(self, weights=tuple(w.mT.contiguous().mT for w in self.weights))

    def sorted(self) -> "Inputs":
        """The rows that `moe` routes to the experts, as inputs of `grouped_mlp`."""
        entries = self.groups.flatten().argsort(stable=True)
        tokens = entries // self.shape.choices
        return Inputs(
            replace(self.shape, function="grouped_mlp", choices=1),
            self.x[tokens],
            self.weights,
            self.shape.offsets(self.x.device),
            self.probs.flatten()[entries],
            self.dout[tokens],
        )

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Of instride's function: by position, and by name."""
        operands = (self.x, *self.weights)
        options: dict[str, Any] = {"precision": self.precision} if self.precision else {}
        if self.shape.function == "matmul":
            return operands, options
        if self.shape.function == "moe":
            return (*operands, self.groups, self.probs), options
        return (*operands, self.groups), options | (
            {"probs": self.probs} if self.shape.is_mlp else {}
        )
