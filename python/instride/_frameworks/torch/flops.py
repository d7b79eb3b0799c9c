"""Each operator's floating-point operations, for `FlopCounterMode` and the compiler's estimates.

As in PyTorch's own formulas, only GEMMs count, and masks and skipped rows save nothing.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch.utils.flop_counter import register_flop_formula

from ..._ops.rule import Rule
from .arguments import by_name
from .private import is_stand_in
from .tensors import RULES

_Call: TypeAlias = Mapping[str, Any]

# The columns of sparse attention's kv that are values.
_VALUE_SIZE = 512


def _lengths(rows: Any, offsets: Any) -> list[Any]:
    """Of each sequence of a varlen batch. Where offsets have no values, all are equally long."""
    count = offsets.shape[0] - 1
    if is_stand_in(offsets):
        return [rows // max(count, 1)] * count
    lengths: list[int] = offsets.diff().tolist()
    return lengths


def _logits(call: _Call) -> Any:
    q, k, table = call["q"], call["k"], call["page_table"]
    offsets_q, offsets_k = call["cu_seqlens_q"], call["cu_seqlens_k"]
    if table is not None:
        return math.prod(q.shape[:-1]) * table.shape[1] * k.shape[1]
    if offsets_q is None:
        return math.prod(q.shape[:-1]) * k.shape[1]
    queries = _lengths(q.shape[0], offsets_q)
    keys = _lengths(k.shape[0], offsets_q if offsets_k is None else offsets_k)
    return q.shape[1] * sum(n * m for n, m in zip(queries, keys, strict=True))


def _attention(of_keys: int, of_values: int, call: _Call) -> Any:
    """With so many GEMMs over each of the two head sizes."""
    return _logits(call) * (of_keys * call["q"].shape[-1] + of_values * call["v"].shape[-1])


def _sparse_attention(of_keys: int, of_values: int, call: _Call) -> Any:
    rows, heads, size = call["q"].shape
    return rows * heads * call["indices"].shape[1] * (of_keys * size + of_values * _VALUE_SIZE)


def _scores(gemms: int, call: _Call) -> Any:
    return gemms * math.prod(call["q"].shape) * call["k"].shape[0]


def _loss(gemms: int, call: _Call) -> Any:
    keys = call["kv"].shape[0] if call["indices"] is None else call["indices"].shape[1]
    return keys * (gemms * math.prod(call["index_q"].shape) + math.prod(call["q"].shape))


def _gemm(left: str, right: str, call: _Call) -> Any:
    """Every row of `left`, once for each expert that it names, meets one matrix of `right`."""
    rows = call["expert_ids"].numel() if "expert_ids" in call else math.prod(call[left].shape[:-1])
    return rows * math.prod(call[right].shape[-2:])


def _mlp(call: _Call) -> Any:
    return _gemm("x", "w1", call) + _gemm("x", "w2", call)


def _mlp_backward(call: _Call) -> Any:
    made = call["made"]
    of_w1, of_w2 = len(made & {"dx", "dw1"}), 1 + ("dw2" in made)
    return of_w1 * _gemm("x", "w1", call) + of_w2 * _gemm("x", "w2", call)


# The multiply-adds of each operation that has a GEMM.
_FORMULAS: dict[str, Callable[[_Call], Any]] = {
    "attention": functools.partial(_attention, 1, 1),
    "attention_backward": functools.partial(_attention, 3, 2),
    "matmul": functools.partial(_gemm, "a", "b"),
    "grouped_matmul": functools.partial(_gemm, "a", "w"),
    "grouped_glu": functools.partial(_gemm, "x", "w1"),
    "grouped_glu_backward": functools.partial(_gemm, "dout", "w2"),
    "grouped_mlp": _mlp,
    "grouped_mlp_backward": _mlp_backward,
    "moe": _mlp,
    "moe_backward": _mlp_backward,
    "sparse_attention": functools.partial(_sparse_attention, 1, 1),
    "sparse_attention_backward": functools.partial(_sparse_attention, 3, 2),
    "indexer_scores": functools.partial(_scores, 1),
    "indexer_scores_backward": functools.partial(_scores, 3),
    "indexer_topk": functools.partial(_scores, 1),
    "indexer_loss": functools.partial(_loss, 1),
    "indexer_loss_backward": functools.partial(_loss, 3),
}


def _count(rule: Rule, *arguments: Any, out_val: Any = None) -> Any:
    formula = _FORMULAS.get(rule.operation.name)
    return 0 if formula is None else 2 * formula(by_name(rule, arguments))


for _name, _rule in RULES.items():
    _register = register_flop_formula(getattr(torch.ops.instride, _name), get_raw=True)
    _register(functools.partial(_count, _rule))
