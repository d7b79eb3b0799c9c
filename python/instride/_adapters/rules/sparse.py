"""Sparse attention, its indexer and top-k."""

from ..._errors import Unsupported
from ..._operation import OPERATIONS, Values
from .rule import Flags, Rule, Run

_ATTENTION_BACKWARD = OPERATIONS["sparse_attention_backward"]
_SCORES_BACKWARD = OPERATIONS["indexer_scores_backward"]
_LOSS_BACKWARD = OPERATIONS["indexer_loss_backward"]

_NO_GRADIENTS, _ALL_GRADIENTS = (None, None, None), (True, True, True)


class _AttentionBackward(Rule):
    def count_made(self, inputs: Values, options: Values) -> int:
        sinks = inputs[2]
        return 2 if sinks is None else 3


class _Attention(Rule):
    operands = ("q", "kv")
    addends = ("sinks",)
    made = 2
    wanted = (True, True)

    def save(self, inputs: Values, outputs: Values, options: Values, needs: Flags) -> Values:
        return *inputs, *outputs

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        dout, dlse = incoming
        tensors = *_NO_GRADIENTS, *saved, self.or_zeros(dout, saved[-2]), dlse
        return run(_ATTENTION_BACKWARD, tensors, options[:-1], (True, True, needs[2]))


class _ScoresBackward(Rule):
    made = 3


class _Scores(Rule):
    operands = ("q", "k")
    addends = ("weights",)

    def save(self, inputs: Values, outputs: Values, options: Values, needs: Flags) -> Values:
        return inputs[:-2]  # All but the scales.

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        if self.tensors.itemsize(saved[0]) == 1:
            raise Unsupported("q and k are in E4M3, so the scores have no gradient; detach them")
        return run(_SCORES_BACKWARD, (*_NO_GRADIENTS, *saved, *incoming), options, _ALL_GRADIENTS)


class _Topk(Rule):
    made = 2
    residuals = 1

    def save(self, inputs: Values, outputs: Values, options: Values, needs: Flags) -> Values:
        # A tensor with no rows keeps the scores' width, and lets their memory go.
        return self.tensors.zeros(inputs[0], (0, *inputs[0].shape[1:])), outputs[1]

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        no_rows, indices = saved
        return (self.tensors.scatter(incoming[0], indices, no_rows.shape[1]),)


class _IndexerTopk(Rule):
    operands, addends = _Scores.operands, _Scores.addends
    made = 2
    residuals = 2


class _LossBackward(Rule):
    made = 3


class _Loss(Rule):
    operands = ("index_q", "index_k", "q", "kv")
    addends = ("weights",)
    constants = ("q", "kv", "lse")

    def save(self, inputs: Values, outputs: Values, options: Values, needs: Flags) -> Values:
        return inputs

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        return run(_LOSS_BACKWARD, (*_NO_GRADIENTS, *saved, *incoming), options, _ALL_GRADIENTS)


RULES: dict[str, type[Rule]] = {
    "sparse_attention": _Attention,
    "sparse_attention_backward": _AttentionBackward,
    "indexer_scores": _Scores,
    "indexer_scores_backward": _ScoresBackward,
    "topk": _Topk,
    "indexer_topk": _IndexerTopk,
    "indexer_loss": _Loss,
    "indexer_loss_backward": _LossBackward,
}
