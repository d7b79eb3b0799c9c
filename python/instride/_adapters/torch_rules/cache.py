"""Appending to a cache and merging partial results in PyTorch."""

import torch
from torch import Tensor

from ..._operation import OPERATIONS, Values
from .rule import Flags, Rule, Run, zeros_for

_MERGE_BACKWARD = OPERATIONS["merge_attention_backward"]


class _Append(Rule):
    operands = ("k", "v")
    caches = ("k_cache", "v_cache")
    constants = ("k", "v", "k_scale", "v_scale")
    residuals = 2
    in_place = True
    schema = "str? engine"


class _MergeBackward(Rule):
    made = 4
    schema = "str? engine"


class _Merge(Rule):
    made = 2
    schema = _MergeBackward.schema + ", ScalarType? out_dtype"

    def save(self, inputs: Values, outputs: Values, options: Values, needs: Flags) -> Values:
        return inputs

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        dout, dlse = incoming
        dout = zeros_for(saved[0]) if dout is None else dout
        # Backward reads only the shapes and types of the merged results, so these stand in.
        tensors = *[None] * 4, *saved, dout, saved[1], dout, dlse
        return run(_MERGE_BACKWARD, tensors, options[:-1], (True,) * 4)

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        dtype = torch.float32 if slot else options[-1]
        out_a: Tensor = inputs[0]
        return out_a.new_empty(inputs[slot].shape, dtype=dtype)


RULES = (
    _Append("append_to_cache"),
    _Merge("merge_attention"),
    _MergeBackward("merge_attention_backward"),
)
