"""Appending to a cache and merging partial results."""

from ..._operation import OPERATIONS, Values
from .rule import Flags, Rule, Run

_MERGE_BACKWARD = OPERATIONS["merge_attention_backward"]


class _Append(Rule):
    operands = ("k", "v")
    caches = ("k_cache", "v_cache")
    constants = ("k", "v", "k_scale", "v_scale")
    residuals = 2
    in_place = True


class _MergeBackward(Rule):
    made = 4


class _Merge(Rule):
    made = 2

    def save(self, inputs: Values, outputs: Values, options: Values, needs: Flags) -> Values:
        return inputs

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        dout, dlse = incoming
        dout = self.or_zeros(dout, saved[0])
        # Backward reads only the shapes and types of the merged results, so these stand in.
        tensors = *[None] * 4, *saved, dout, saved[1], dout, dlse
        return run(_MERGE_BACKWARD, tensors, options[:-1], (True,) * 4)


RULES: dict[str, type[Rule]] = {
    "append_to_cache": _Append,
    "merge_attention": _Merge,
    "merge_attention_backward": _MergeBackward,
}
