"""The shapes of the serving workloads, their KV caches, and checks of samples of their results."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._reference import blocks, cache, checks
from . import attention_inputs
from .harness import Settings, check_whole

Arguments = dict[str, Any]

_SAMPLED_ROWS = 160  # More than a tile, so that each sample crosses an edge.
_E4M3_SCALE = 0.015  # Normal values then fill the range of E4M3.


@dataclass(frozen=True)
class Shape:
    what: str
    kind: str  # "decode", "mla", "prefill", "mixed", "append" or "merge".
    groups: Sequence[Sequence[int]]  # A number of sequences, then the queries and keys of each.
    heads: int
    kv_heads: int
    d: int
    mla_value_size: int | None = None  # Then v is that many columns of k.


def shapes(device: str) -> dict[str, Shape]:
    """An entry that is "like" a varlen attention workload takes its sizes from that."""
    listed = json.loads(Path(__file__).with_name("serving.json").read_text())[device]
    for fields in listed.values():
        if "like" in fields:
            like = attention_inputs.shapes(device)[fields.pop("like")]
            fields["groups"] = [(1, n, n) for n in like.lengths]
            fields |= {"heads": like.heads, "kv_heads": like.kv_heads, "d": like.d}
    return {name: Shape(**fields) for name, fields in listed.items()}


def _starts(lengths: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(lengths)]


@dataclass(frozen=True)
class Batch:
    """A causal varlen batch, from which each form of KV cache is made."""

    queries: Sequence[int]
    keys: Sequence[int]
    q: Tensor
    k: Tensor
    v: Tensor
    scale: Tensor | None = None  # Of E4M3 k and v.
    is_mla: bool = False

    @classmethod
    def random(cls, shape: Shape, settings: Settings) -> "Batch":
        queries, keys = ([g[side] for g in shape.groups for _ in range(g[0])] for side in (1, 2))
        generator = torch.Generator(settings.device).manual_seed(0)

        def normal(rows: int, heads: int) -> Tensor:
            x = torch.empty(rows, heads, shape.d, device=settings.device, dtype=settings.dtype)
            return x.normal_(generator=generator)

        k, v = (normal(sum(keys), shape.kv_heads) for _ in "kv")
        q = normal(sum(queries), shape.heads)
        if shape.mla_value_size is not None:
            return cls(queries, keys, q, k, k[..., : shape.mla_value_size], is_mla=True)
        return cls(queries, keys, q, k, v)

    def in_e4m3(self) -> "Batch":
        scale = torch.tensor([_E4M3_SCALE], device=self.q.device)
        k, v = (cache.encode(x, scale) for x in (self.k, self.v))
        return replace(self, k=k, v=v, scale=scale)

    def with_queries(self, count: int) -> "Batch":
        generator = torch.Generator(self.q.device).manual_seed(1)
        q = self.q.new_empty(count * len(self.keys), *self.q.shape[1:])
        return replace(self, queries=[count] * len(self.keys), q=q.normal_(generator=generator))

    def skewed(self) -> "Batch":
        """As many keys in all, with the n-th sequence's share proportional to 1 / n."""
        shares = [1 / n for n in range(1, len(self.keys) + 1)]
        rest = [int(len(self.k) * share / sum(shares)) for share in shares[1:]]
        return replace(self, keys=[*rest, len(self.k) - sum(rest)])

    def part(self, first: int, end: int) -> "Batch":
        rows, keys = (slice(_starts(n)[first], _starts(n)[end]) for n in (self.queries, self.keys))
        tensors = self.q[rows], self.k[keys], self.v[keys]
        return Batch(
            self.queries[first:end], self.keys[first:end], *tensors, self.scale, self.is_mla
        )

    def operations(self) -> int:
        lengths = zip(self.queries, self.keys, strict=True)
        return 4 * sum(m * n - m * (m - 1) // 2 for m, n in lengths) * self.q[0].numel()

    def _ints(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.q.device)

    def _dense(self, x: Tensor) -> Tensor:
        return x.view(len(self.keys), -1, *x.shape[1:])

    def _query_side(self) -> Arguments:
        """Dense if it can be."""
        options = {"causal": True, "k_scale": self.scale, "v_scale": self.scale}
        if len(set(self.queries)) == 1:
            return options | {"q": self._dense(self.q)}
        return options | {"q": self.q, "cu_seqlens_q": self._ints(_starts(self.queries))}

    def unpaged(self) -> Arguments:
        x = self._query_side()
        if "cu_seqlens_q" in x:
            return x | {"k": self.k, "v": self.v, "cu_seqlens_k": self._ints(_starts(self.keys))}
        return x | {"k": self._dense(self.k), "v": self._dense(self.v)}

    def paged(self, page_size: int, head_major: bool = False) -> Arguments:
        """The pages are shuffled."""
        device, lengths = self.q.device, self._ints(self.keys)
        counts = [-(-n // page_size) for n in self.keys]
        generator = torch.Generator(device).manual_seed(0)
        pages = torch.randperm(sum(counts), generator=generator, device=device)
        table = torch.nn.utils.rnn.pad_sequence(list(pages.split_with_sizes(counts)), True, -1)
        used = torch.arange(max(self.keys), device=device) < lengths[:, None]
        sequence, key = used.nonzero().T
        x = self._query_side() | {"page_table": table.int(), "seqlens_k": lengths}
        for name, values in (("k", self.k), ("v", self.v)):
            pool = values.new_zeros(len(pages), page_size, *values.shape[1:])
            pool[table[sequence, key // page_size], key % page_size] = values
            x[name] = pool.transpose(1, 2).contiguous().transpose(1, 2) if head_major else pool
        if self.is_mla:
            x["v"] = x["k"][..., : self.v.shape[-1]]
        return x

    def check(self, out: Tensor, slack: float) -> float:
        """Judges one KV head's last rows in the first, middle and last sequences."""
        out = out.flatten(0, -3)
        check_whole("out", out, (*self.q.shape[:-1], self.v.shape[-1]))
        kv_heads, last, largest = self.k.shape[1], len(self.keys) - 1, 0.0
        group = self.q.shape[1] // kv_heads
        for index, kv_head in {(0, 0), (last // 2, kv_heads // 2), (last, kv_heads - 1)}:
            one = self.part(index, index + 1)
            end = _starts(self.queries)[index + 1]
            rows = slice(end - min(len(one.q), _SAMPLED_ROWS), end)
            o, q = (x[None, rows].narrow(2, kv_head * group, group) for x in (out, self.q))
            k, v = (x[None].narrow(2, kv_head, 1) for x in (one.k, one.v))
            call = blocks.Call(q, k, v, causal=True, k_scale=self.scale, v_scale=self.scale)
            (error,) = checks.check_forward(call, o, None, slack)
            largest = max(largest, error.largest)
        return largest

    def last_rows(self, x: Tensor) -> Tensor:
        """Of a tensor like k: the rows that belong to the queries."""
        ends = _starts(self.keys)[1:]
        return torch.cat([x[end - n : end] for n, end in zip(self.queries, ends, strict=True)])
