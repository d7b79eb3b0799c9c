"""Applies the accuracy rule to samples of an attention workload's results."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from .._reference import check_attention, check_gradients
from .attention_inputs import Inputs
from .harness import check_whole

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
            errors = check_attention(o, None, q, k, v, slack=slack, **x.shape.mask)
        largest = max(largest, errors.out.largest)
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
            named = {"q": dq, "k": dk, "v": dv}
            errors = check_gradients(named, dout, q, k, v, slack=slack, **x.shape.mask)
        largest = max(largest, *(error.largest for error in errors.values()))
        scores += q.shape[1] * q.shape[2] * k.shape[1]
        if scores >= _ENOUGH_SCORES[q.device.type]:
            break
    return largest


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
