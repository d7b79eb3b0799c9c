"""Attention's operators."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ..._operation import OPERATIONS, Values
from .operator import Operator

_SEED = OPERATIONS["attention"].options.index("seed")


class _Backward(Operator):
    schema = (
        "bool causal, float? scale, SymInt? window_left, SymInt? window_right, str align, "
        "float? softcap, float dropout, Tensor? seed_tensor, SymInt? seed, bool deterministic, "
        "str? engine"
    )

    def flatten(self, options: Values) -> Values:
        causal, scale, window = options[:3]
        seed = options[_SEED]
        # Operators take integers of 64 bits.
        left, right = [None if side is None else min(side, 2**62) for side in window]
        seeds: Values
        if seed is None or isinstance(seed, Tensor):
            seeds = seed, None
        else:
            seed = int(seed) if isinstance(seed, Integral) and not isinstance(seed, int) else seed
            seeds = None, (seed + 2**63) % 2**64 - 2**63
        return causal, scale, left, right, *options[3:_SEED], *seeds, *options[_SEED + 1 :]

    def unflatten(self, arguments: Sequence[Any]) -> Values:
        causal, scale, left, right, align, softcap, dropout, seed_tensor, seed, *rest = arguments
        seed = seed if seed_tensor is None else seed_tensor
        return causal, scale, (left, right), align, softcap, dropout, seed, *rest


class _Forward(_Backward):
    schema = _Backward.schema + ", bool return_lse"

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        q: Tensor = inputs[0]
        if slot == 0:
            return q.new_empty((*q.shape[:-1], *inputs[2].shape[-1:]))
        return q.new_empty((*q.shape[:-3], *q.shape[-2:-1], *q.shape[-3:-2]), dtype=torch.float32)


OPERATORS = _Forward("attention"), _Backward("attention_backward")
