"""Checks an attention workload's results: samples by the accuracy rule, or all by a peer's."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from .._reference import blocks, checks
from .attention_inputs import Inputs
from .harness import Check, check_whole
from .timing import Call

_SAMPLED_ROWS = 160  # More than a tile, so that each sample crosses an edge.
# Backward takes no more samples once it has checked this many scores.
_ENOUGH_SCORES = {"cpu": 1 << 24, "cuda": 1 << 27}


def check_forward(x: Inputs, out: Tensor, slack: float) -> float:
    """Returns the largest error."""
    check_whole("out", out, x.dout.shape)
    largest = 0.0
    for sample in _samples(x):
        (o, q), (k, v) = sample.of_queries(out, x.q), sample.of_keys(x.k, x.v)
        first = round(sample.along_rows * max(q.shape[1] - _SAMPLED_ROWS, 0))
        queries = slice(first, first + _SAMPLED_ROWS)
        # Cutting the keys where the queries end leaves the diagonal in place.
        keys = slice(queries.stop if x.shape.causal else None)
        o, q, k, v = o[:, queries], q[:, queries], k[:, keys], v[:, keys]
        with sample.located(first):
            (error,) = checks.check_forward(blocks.Call(q, k, v, **x.shape.mask), o, None, slack)
        largest = max(largest, error.largest)
    return largest


def check_backward(x: Inputs, gradients: tuple[Tensor, Tensor, Tensor], slack: float) -> float:
    """Returns the largest error. dk and dv sum over rows, so a sample has all of them."""
    for name, gradient in zip("qkv", gradients, strict=True):
        check_whole(f"d{name}", gradient, getattr(x, name).shape)
    largest, scores = 0.0, 0
    for sample in _samples(x):
        dq, dout, q = sample.of_queries(gradients[0], x.dout, x.q)
        dk, dv, k, v = sample.of_keys(*gradients[1:], x.k, x.v)
        with sample.located(0):
            call = blocks.Call(q, k, v, **x.shape.mask)
            errors = checks.check_backward(call, {"q": dq, "k": dk, "v": dv}, dout, slack=slack)
        largest = max(largest, *(error.largest for error in errors.values()))
        scores += q.shape[1] * q.shape[2] * k.shape[1]
        if scores >= _ENOUGH_SCORES[q.device.type]:
            break
    return largest


def like(witness: Callable[[], Call], dropout: float) -> Check:
    """Compares with another library's result, which costs little at any length.

    Two draws of dropout lie about sqrt(2 * dropout) of their norm apart, and have the same norm.
    """

    def named(results: Tensor | tuple[Tensor, ...]) -> dict[str, Tensor]:
        if isinstance(results, Tensor):
            return {"out": results.detach()}
        return dict(zip(("dq", "dk", "dv"), results, strict=True))

    @cache
    def expected() -> dict[str, Tensor]:
        call = witness()
        with call.context():
            return named(call.output(call.run()))

    def check(results: Tensor | tuple[Tensor, ...], slack: float) -> float:
        largest = 0.0
        for name, found in named(results).items():
            wanted = expected()[name]
            check_whole(name, found, wanted.shape)
            rounding = slack * max(2 * torch.finfo(found.dtype).eps, 1e-5)
            error, size = found - wanted, _norm(wanted)
            worst = error.abs().max().item()
            shares = {"error": (_norm(error) / size, rounding + 1.25 * (2 * dropout) ** 0.5)}
            if dropout:
                shares["change of norm"] = abs(_norm(found) / size - 1), rounding + dropout / 4
            else:
                shares["largest error"] = worst / wanted.abs().max().item(), 4 * rounding
            for what, (share, limit) in shares.items():
                if not share <= limit:
                    raise AssertionError(
                        f"{name} has a relative {what} of {share:.2g} from PyTorch's, "
                        f"over the limit of {limit:.2g}"
                    )
            largest = max(largest, worst)
        return largest

    return check


def _norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32).double().norm())


@dataclass(frozen=True)
class _Sample:
    """One KV head of one sequence, with its query heads."""

    x: Inputs
    sequence: int
    kv_head: int
    heads: slice
    along_rows: float

    def of_queries(self, *tensors: Tensor) -> list[Tensor]:
        return [self.x.sequence(tensor, self.sequence)[:, :, self.heads] for tensor in tensors]

    def of_keys(self, *tensors: Tensor) -> list[Tensor]:
        return [self.x.sequence(t, self.sequence).narrow(2, self.kv_head, 1) for t in tensors]

    @contextmanager
    def located(self, row: int) -> Iterator[None]:
        try:
            yield
        except AssertionError as error:
            where = f"sequence {self.sequence}, from row {row} and head {self.heads.start}"
            raise AssertionError(f"in {where}, {error}") from None


def _samples(x: Inputs) -> Iterator[_Sample]:
    """At the end, at the start and at two places between."""
    chance = random.Random(0)
    places = [(1.0,) * 3, (0.0,) * 3, *(tuple(chance.random() for _ in range(3)) for _ in range(2))]
    group = x.shape.heads // x.shape.kv_heads
    for along_batch, along_rows, along_heads in places:
        sequence = round(along_batch * (len(x.shape.key_lengths) - 1))
        head = round(along_heads * (x.shape.kv_heads - 1))
        yield _Sample(x, sequence, head, slice(head * group, (head + 1) * group), along_rows)
