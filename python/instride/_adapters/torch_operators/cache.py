"""The operators that append to a cache and merge partial results."""

import torch
from torch import Tensor

from ..._operation import Values
from .operator import Operator


class _Append(Operator):
    schema = "str? engine"


class _MergeBackward(Operator):
    schema = "str? engine"


class _Merge(Operator):
    schema = _MergeBackward.schema + ", ScalarType? out_dtype"

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        dtype = torch.float32 if slot else options[-1]
        out_a: Tensor = inputs[0]
        return out_a.new_empty(inputs[slot].shape, dtype=dtype)


OPERATORS = (
    _Append("append_to_cache"),
    _Merge("merge_attention"),
    _MergeBackward("merge_attention_backward"),
)
