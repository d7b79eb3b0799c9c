"""Matrix products and the MLP in PyTorch."""

from typing import Any

import torch
from torch import Tensor

from ..._errors import Unsupported
from ..._operation import OPERATIONS, Values
from ..._quant import QuantizedWeight
from .. import Holder
from ..parts import for_backward, plain_of
from .rule import Flags, Rule, Run, empty_like, needs_gradient

_OUT_ALONE = (True, False)
_GROUPED_MATMUL = OPERATIONS["grouped_matmul"]

# The inputs that have the call's type, unless they are quantised.
_TYPED = ("a", "b", "w", "x", "w1", "w2", "c", "dout")


class _Product(Rule):
    takes_quantized = True

    def dtype(self, inputs: Values) -> Any:
        """The call's type, as the extension finds it."""
        named = zip(self.operation.inputs, inputs, strict=True)
        typed = [x for name, x in named if name in _TYPED]
        types = [x.dtype for x in typed if isinstance(x, Tensor)]
        types += [x.dtype for x in typed if x.dtype != torch.float32]
        return types[0] if types else torch.float32 if typed[0]._held().is_cpu else torch.bfloat16

    def stand_ins(self, inputs: Values) -> Values:
        def stand_in(x: Any) -> Any:
            if self.operation.is_backward and isinstance(plain_of(x), Tensor):
                return plain_of(x)
            return x._held().new_empty(x.shape, dtype=self.dtype(inputs))

        return tuple(stand_in(x) if isinstance(x, Holder) else x for x in inputs)


class _Matmul(_Product):
    """With the private input `layout`, a new result is laid out as the gradient of that tensor."""

    operands: tuple[str, ...] = ("a", "b")
    schema = "float alpha, float beta, ScalarType? out_dtype, str? engine, str? precision"

    def decay(self, options: Values) -> Any:
        return options[1]

    def save(self, inputs: Values, outputs: Values, options: Values, needs: Flags) -> Values:
        a, b = inputs[:2]
        if isinstance(b, Holder):
            b = b._typed(self.dtype(inputs))  # For `_as_operand`.
        # Only the other's gradient reads an operand's values. A frozen weight keeps no activation.
        return a if needs[1] or isinstance(a, Holder) or not a.is_contiguous() else None, b

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        a, b = saved
        dout, options = _as_operand(incoming[0], b), _for_gradients(options)
        da = None
        if needs[0]:
            da = run(self.operation, (None, dout, b.T, plain_of(a)), options, (True,))[0]
        if not needs[1]:
            return (da,)
        if options[-1] != "fp8_block":
            return da, run(self.operation, (None, a.T, dout, plain_of(b)), options, (True,))[0]
        # A dense product would take dout for a weight, and give it squares.
        one_group = dout.new_full((1,), dout.shape[0], dtype=torch.int32)
        tensors = None, None, a.T, dout, plain_of(b)[None], None, None, one_group
        return da, run(_GROUPED_MATMUL, tensors, options, _OUT_ALONE)[0][0]

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        a: Tensor = inputs[0]
        if inputs[2] is not None:
            return empty_like(inputs[2])
        return a.new_empty(self.shape(inputs), dtype=options[2])

    def shape(self, inputs: Values) -> tuple[int, ...]:
        return *inputs[0].shape[:1], *inputs[1].shape[-1:]


class _GroupedMatmul(_Matmul):
    operands = ("a", "w")
    addends = ("bias", "probs")

    def check(self, tensors: Values, options: Values) -> None:
        super().check(tensors, options)
        out, _, _, w = tensors[:4]
        # Rows of no group lose their old values, so that the gradient would need a mask.
        if needs_gradient(out) and len(getattr(w, "shape", ())) == 3 and self.decay(options) != 0:
            raise Unsupported(
                "out requires grad and beta is not 0, but the old values of out have no gradient "
                "where groups divide M; add them to a new result instead"
            )

    def save(self, inputs: Values, outputs: Values, options: Values, needs: Flags) -> Values:
        a, w, _, bias, probs, offsets = inputs
        kept, w = super().save(inputs, outputs, options, needs)
        return kept if len(w.shape) == 3 else a, w, bias, probs, offsets

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        a, w, bias, probs, offsets = saved
        wants_a, wants_w, _, wants_bias, wants_probs, _ = needs
        if incoming[1] is not None:
            raise Unsupported("dbias has no derivative; detach it")
        if wants_probs:
            raise Unsupported("probs requires grad, but grouped_matmul gives it none; detach it")
        dout, options = _as_operand(incoming[0], w), _for_gradients(options)

        def product(left: Any, right: Any, layout: Any) -> Any:
            tensors = None, None, left, right, plain_of(layout), None, None, offsets
            return run(self.operation, tensors, options, _OUT_ALONE)[0]

        if len(w.shape) == 2:
            if any(getattr(x, "offsets", None) is not None for x in (a, w)):
                raise Unsupported(
                    "a factor has blocks that restart at each group, and backward sums across "
                    "them; pass it dequantised, or detach the other"
                )
            da = product(w, dout.mT, _dense(plain_of(a)).T).T if wants_a else None
            return da, product(a.T, dout, w) if wants_w else None
        da = product(dout, w.mT, a) if wants_a else None
        if not wants_bias:
            return da, product(a.T, dout, w) if wants_w else None
        # Without dw, the product that brings dbias along has no rows.
        left, layout = (a.T, plain_of(w)) if wants_w else (dout.T[:0], None)
        tensors = None, None, left, dout, layout, bias, probs, offsets
        dw, dbias = run(self.operation, tensors, options, (True, True))
        return da, dw if wants_w else None, None, dbias

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        return empty_like(inputs[3]) if slot else super().new_output(slot, inputs, options)

    def shape(self, inputs: Values) -> tuple[int, ...]:
        groups = inputs[-1].shape[:1] if inputs[1].dim() == 2 else ()
        return *groups, *super().shape(inputs)


def _as_operand(dout: Tensor, other: Any) -> Tensor:
    """A float32 result has a float32 gradient."""
    return dout if dout.dtype == other.dtype else dout.to(other.dtype)


def _dense(matrix: Tensor) -> Tensor:
    """A matrix whose transpose has the layout that the transposed gradient needs."""
    return matrix if matrix.is_contiguous() or matrix.T.is_contiguous() else empty_like(matrix)


def _for_gradients(options: Values) -> Values:
    alpha, _beta, _out_dtype, engine, precision = options
    if precision is not None and (precision := precision.lower()) in ("mxfp4", "nvfp4"):
        raise Unsupported(
            f"precision is {precision}; a backward needs mxfp8, mxfp8_e5m2 or fp8_block"
        )
    return alpha, 0.0, None, engine, precision


class _Glu(_Product):
    operands: tuple[str, ...] = ("x", "w1")
    addends: tuple[str, ...] = ("probs", "b1")
    residuals = 1
    schema = "str activation, SymInt? interleave, float? limit, str? engine, str? precision"

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        x: Tensor = inputs[0]
        halves = 1 if options[0] == "srelu" else 2
        return x.new_empty((*x.shape[:1], *[size // halves for size in inputs[1].shape[-1:]]))


class _GluBackward(_Product):
    residuals = 2
    schema = _Glu.schema

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        c: Tensor = inputs[-1]
        return c.new_empty(c.shape)


class _Mlp(_Product):
    operands = ("x", "w1", "w2")
    addends = ("probs", "expert_weights", "b1", "b2")
    wanted = (True, True)
    residuals = 1
    schema = _Glu.schema

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._backward = OPERATIONS[name + "_backward"]

    def save(self, inputs: Values, outputs: Values, options: Values, needs: Flags) -> Values:
        x, w1, w2, c = *inputs[:3], outputs[1]
        if c is None or (type(w1) is not QuantizedWeight and type(w2) is not QuantizedWeight):
            return *inputs, c
        return x, for_backward(w1), for_backward(w2), *inputs[3:], c

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        if True not in needs:
            return ()
        if saved[-1] is None:  # The program was exported from a call that needed no gradient.
            c = run(self.operation, (None, None, *saved[:-1]), options, self.wanted)[1]
            saved = *saved[:-1], c
        tensors = None, None, None, None, None, None, *saved, incoming[0]
        return run(self._backward, tensors, (*options, False), needs[:6])

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        x: Tensor = inputs[0]
        return x.new_empty((*self.rows(inputs), *inputs[1].shape[-1:]) if slot else x.shape)

    def rows(self, inputs: Values) -> tuple[int, ...]:
        return tuple(inputs[0].shape[:1])


class _Moe(_Mlp):
    def rows(self, inputs: Values) -> tuple[int, ...]:
        return (inputs[-1].numel(),)

    def keeps_values(self, slot: int, options: Values) -> bool:
        return self.operation.outputs[slot] == "c"


class _MlpBackward(_Product):
    made = 3
    schema = _Mlp.schema + ", bool accumulate"

    def keeps_values(self, slot: int, options: Values) -> bool:
        return bool(options[-1]) and self.operation.outputs[slot] in ("dw1", "dw2", "db1", "db2")


RULES = (
    _Matmul("matmul"),
    _GroupedMatmul("grouped_matmul"),
    _Glu("grouped_glu"),
    _GluBackward("grouped_glu_backward"),
    _Mlp("grouped_mlp"),
    _MlpBackward("grouped_mlp_backward"),
    _Moe("moe"),
    _MlpBackward("moe_backward"),
)
