"""Sparse attention, its indexer and top-k in PyTorch."""

import torch
from torch import Tensor

from ..._errors import Unsupported
from ..._operation import OPERATIONS, Values
from .rule import Flags, Rule, Run

_ATTENTION_BACKWARD = OPERATIONS["sparse_attention_backward"]
_SCORES_BACKWARD = OPERATIONS["indexer_scores_backward"]
_LOSS_BACKWARD = OPERATIONS["indexer_loss_backward"]

_VALUE_SIZE = 512
_NO_GRADIENTS, _ALL_GRADIENTS = (None, None, None), (True, True, True)


class _AttentionBackward(Rule):
    schema = "str? engine, float? scale, bool deterministic"

    def count_made(self, inputs: Values, options: Values) -> int:
        sinks = inputs[2]
        return 2 if sinks is None else 3


class _Attention(Rule):
    operands = ("q", "kv")
    addends = ("sinks",)
    made = 2
    wanted = (True, True)
    residuals = 1
    schema = _AttentionBackward.schema + ", bool return_lse"

    def save(self, inputs: Values, outputs: Values, options: Values, needs: Flags) -> Values:
        return *inputs, *outputs

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        tensors = *_NO_GRADIENTS, *saved, incoming[0]
        return run(_ATTENTION_BACKWARD, tensors, options[:-1], (True, True, needs[2]))

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        q: Tensor = inputs[0]
        if slot == 0:
            return q.new_empty((*q.shape[:2], _VALUE_SIZE))
        return q.new_empty(q.shape[:2], dtype=torch.float32)


class _ScoresBackward(Rule):
    made = 3
    schema = "str? engine, float scale, bool deterministic"


class _Scores(Rule):
    operands = ("q", "k")
    addends = ("weights",)
    schema = _ScoresBackward.schema

    def save(self, inputs: Values, outputs: Values, options: Values, needs: Flags) -> Values:
        return inputs[:-2]  # All but the scales.

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        if saved[0].element_size() == 1:
            raise Unsupported("q and k are in E4M3, so the scores have no gradient; detach them")
        return run(_SCORES_BACKWARD, (*_NO_GRADIENTS, *saved, *incoming), options, _ALL_GRADIENTS)

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        q: Tensor = inputs[0]
        return q.new_empty((*q.shape[:1], *inputs[1].shape[:1]), dtype=torch.float32)


class _Topk(Rule):
    made = 2
    residuals = 1
    schema = "str? engine, SymInt k"

    def save(self, inputs: Values, outputs: Values, options: Values, needs: Flags) -> Values:
        # A tensor with no rows keeps the scores' width, and lets their memory go.
        return inputs[0].new_empty((0, *inputs[0].shape[1:])), outputs[1]

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        (no_rows, indices), dvalues = saved, incoming[0]
        dscores = dvalues.new_zeros((indices.shape[0], no_rows.shape[1]))
        if no_rows.shape[1] == 0:
            return (dscores,)
        # The end of a short row adds zeros to column 0.
        dvalues = dvalues.masked_fill(indices < 0, 0)
        return (dscores.scatter_add_(1, indices.clamp(min=0).long(), dvalues),)

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        return _new_top(slot, inputs[0], options[-1], inputs[0].dtype)


class _IndexerTopk(Rule):
    operands, addends = _Scores.operands, _Scores.addends
    made = 2
    residuals = 2
    schema = "str? engine, float scale, SymInt count"

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        return _new_top(slot, inputs[0], options[-1], torch.float32)


def _new_top(slot: int, rows: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    shape = *rows.shape[:1], torch.sym_max(count, 0)  # type: ignore[no-untyped-call]
    return rows.new_empty(shape, dtype=torch.int32 if slot else dtype)


class _LossBackward(Rule):
    made = 3
    schema = _ScoresBackward.schema + ", float? attention_scale"


class _Loss(Rule):
    operands = ("index_q", "index_k", "q", "kv")
    addends = ("weights",)
    constants = ("q", "kv", "lse")
    schema = _LossBackward.schema

    def save(self, inputs: Values, outputs: Values, options: Values, needs: Flags) -> Values:
        return inputs

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        return run(_LOSS_BACKWARD, (*_NO_GRADIENTS, *saved, *incoming), options, _ALL_GRADIENTS)

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        index_q: Tensor = inputs[0]
        return index_q.new_empty((), dtype=torch.float32)


RULES = (
    _Attention("sparse_attention"),
    _AttentionBackward("sparse_attention_backward"),
    _Scores("indexer_scores"),
    _ScoresBackward("indexer_scores_backward"),
    _Topk("topk"),
    _IndexerTopk("indexer_topk"),
    _Loss("indexer_loss"),
    _LossBackward("indexer_loss_backward"),
)
