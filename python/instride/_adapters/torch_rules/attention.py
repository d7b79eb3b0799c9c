"""Attention in PyTorch."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..._errors import Unsupported
from ..._operation import OPERATIONS, Values
from .rule import Flags, Rule, Run, draw_seed, replaced, zeros_for

_BACKWARD = OPERATIONS["attention_backward"]
_DROPOUT, _SEED = _BACKWARD.options.index("dropout"), _BACKWARD.options.index("seed")
_PAGE_TABLE = _BACKWARD.inputs.index("page_table")


class _Backward(Rule):
    made = 3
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
        if seed is None or isinstance(seed, Tensor):
            seeds = seed, None
        else:
            seeds = None, (seed + 2**63) % 2**64 - 2**63
        return causal, scale, left, right, *options[3:_SEED], *seeds, *options[_SEED + 1 :]

    def unflatten(self, arguments: Sequence[Any]) -> Values:
        causal, scale, left, right, align, softcap, dropout, seed_tensor, seed, *rest = arguments
        seed = seed if seed_tensor is None else seed_tensor
        return causal, scale, (left, right), align, softcap, dropout, seed, *rest


class _Forward(_Backward):
    operands = ("q", "k", "v")
    addends = ("sinks", "bias", "alibi_slopes")
    caches = ("k", "v")
    made = 2
    wanted = (True, True)
    schema = _Backward.schema + ", bool return_lse"

    def has_cache(self, inputs: Values) -> bool:
        k = inputs[1]
        return inputs[_PAGE_TABLE] is not None or (isinstance(k, Tensor) and k.element_size() == 1)

    def prepare(self, tensors: Values, options: Values) -> Values:
        dropout = options[_DROPOUT]
        if options[_SEED] is None and isinstance(dropout, float | Real) and float(dropout) > 0:
            return replaced(options, _SEED, draw_seed(tensors[self.count]))
        return options

    def save(self, inputs: Values, outputs: Values, options: Values, needs: Flags) -> Values:
        if self.has_cache(inputs):
            return ()
        seed = options[_SEED]
        # All the inputs but the scales.
        return *inputs[:-2], *outputs, seed if isinstance(seed, Tensor) else None

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        if not saved:
            raise Unsupported(
                "attention with a page_table or E4M3 keys has no gradient; detach its inputs, or "
                "call it under torch.no_grad()"
            )
        _, _, _, wants_sinks, wants_bias, wants_slopes = needs[:6]
        if wants_slopes:
            raise Unsupported("alibi_slopes requires grad, but it has no gradient; detach it")
        *inputs, out, lse, seed = saved
        if seed is not None:
            options = replaced(options, _SEED, seed)
        dout, dlse = incoming
        tensors = *[None] * 5, *inputs, out, lse, zeros_for(out) if dout is None else dout, dlse
        return run(_BACKWARD, tensors, options[:-1], (True, True, True, wants_sinks, wants_bias))

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        q: Tensor = inputs[0]
        if slot == 0:
            return q.new_empty((*q.shape[:-1], *inputs[2].shape[-1:]))
        return q.new_empty((*q.shape[:-3], *q.shape[-2:-1], *q.shape[-3:-2]), dtype=torch.float32)


RULES = _Forward("attention"), _Backward("attention_backward")
