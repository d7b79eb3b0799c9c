"""The operators of sparse attention, its indexer and top-k."""

import torch
from torch import Tensor

from ..._operation import Values
from .operator import Operator

VALUE_SIZE = 512


class _AttentionBackward(Operator):
    schema = "str? engine, float? scale, bool deterministic"


class _Attention(Operator):
    schema = _AttentionBackward.schema + ", bool return_lse"

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        q: Tensor = inputs[0]
        if slot == 0:
            return q.new_empty((*q.shape[:2], VALUE_SIZE))
        return q.new_empty(q.shape[:2], dtype=torch.float32)


class _ScoresBackward(Operator):
    schema = "str? engine, float scale, bool deterministic"


class _Scores(Operator):
    schema = _ScoresBackward.schema

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        q: Tensor = inputs[0]
        return q.new_empty((*q.shape[:1], *inputs[1].shape[:1]), dtype=torch.float32)


class _Topk(Operator):
    schema = "str? engine, SymInt k"

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        return _new_top(slot, inputs[0], options[-1], inputs[0].dtype)


class _IndexerTopk(Operator):
    schema = "str? engine, float scale, SymInt count"

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        return _new_top(slot, inputs[0], options[-1], torch.float32)


def _new_top(slot: int, rows: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    shape = *rows.shape[:1], torch.sym_max(count, 0)  # type: ignore[no-untyped-call]
    return rows.new_empty(shape, dtype=torch.int32 if slot else dtype)


class _LossBackward(Operator):
    schema = _ScoresBackward.schema + ", float? attention_scale"


class _Loss(Operator):
    schema = _LossBackward.schema

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        index_q: Tensor = inputs[0]
        return index_q.new_empty((), dtype=torch.float32)


OPERATORS = (
    _Attention("sparse_attention"),
    _AttentionBackward("sparse_attention_backward"),
    _Scores("indexer_scores"),
    _ScoresBackward("indexer_scores_backward"),
    _Topk("topk"),
    _IndexerTopk("indexer_topk"),
    _Loss("indexer_loss"),
    _LossBackward("indexer_loss_backward"),
)
