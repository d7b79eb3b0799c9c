"""Attention."""

from numbers import Real

from ..._errors import Unsupported
from ..._operation import OPERATIONS, Values
from .rule import Flags, Rule, Run, replaced

_BACKWARD = OPERATIONS["attention_backward"]
_DROPOUT, _SEED = _BACKWARD.options.index("dropout"), _BACKWARD.options.index("seed")
_WINDOW = _BACKWARD.options.index("window")
_PAGE_TABLE = _BACKWARD.inputs.index("page_table")


class _Backward(Rule):
    made = 3


class _Forward(Rule):
    operands = ("q", "k", "v")
    addends = ("sinks", "bias", "alibi_slopes")
    caches = ("k", "v")
    made = 2
    wanted = (True, True)

    def has_cache(self, inputs: Values) -> bool:
        k = inputs[1]
        if inputs[_PAGE_TABLE] is not None:
            return True
        return isinstance(k, self.tensors.type) and self.tensors.itemsize(k) == 1

    def prepare(self, tensors: Values, options: Values) -> Values:
        if isinstance(options[_WINDOW], list):  # The caller could change it before backward.
            options = replaced(options, _WINDOW, tuple(options[_WINDOW]))
        dropout = options[_DROPOUT]
        if options[_SEED] is None and isinstance(dropout, (float, Real)) and float(dropout) > 0:
            return replaced(options, _SEED, self.tensors.draw_seed(tensors[self.count]))
        return options

    def save(self, inputs: Values, outputs: Values, options: Values, needs: Flags) -> Values:
        if self.has_cache(inputs):
            return ()
        seed = options[_SEED]
        # All the inputs but the scales.
        return *inputs[:-2], *outputs, seed if isinstance(seed, self.tensors.type) else None

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        if not saved:
            raise Unsupported(
                "attention with a page_table or E4M3 keys has no gradient; detach its inputs, or "
                "call it with gradients off, as under no_grad()"
            )
        _, _, _, wants_sinks, wants_bias, wants_slopes = needs[:6]
        if wants_slopes:
            raise Unsupported("alibi_slopes requires grad, but it has no gradient; detach it")
        *inputs, out, lse, seed = saved
        if seed is not None:
            options = replaced(options, _SEED, seed)
        dout, dlse = incoming
        tensors = *[None] * 5, *inputs, out, lse, self.or_zeros(dout, out), dlse
        return run(_BACKWARD, tensors, options[:-1], (True, True, True, wants_sinks, wants_bias))


RULES: dict[str, type[Rule]] = {
    "attention": _Forward,
    "attention_backward": _Backward,
}
