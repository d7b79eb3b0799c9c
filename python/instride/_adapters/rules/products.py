"""Matrix products and the MLP."""

from typing import Any

from ..._errors import Unsupported
from ..._operation import OPERATIONS, Values
from ..._quant import QuantizedWeight
from .. import Holder
from ..parts import for_backward, plain_of
from .rule import Flags, Rule, Run
from .tensors import Tensors

_OUT_ALONE = (True, False)
_GROUPED_MATMUL = OPERATIONS["grouped_matmul"]

# The inputs that have the call's type, unless they are quantised.
_TYPED = ("a", "b", "w", "x", "w1", "w2", "c", "dout")


class Product(Rule):
    takes_quantized = True

    def dtype(self, inputs: Values) -> Any:
        """The call's type, as the extension finds it."""
        named = zip(self.operation.inputs, inputs, strict=True)
        typed = [x for name, x in named if name in _TYPED]
        types = [x.dtype for x in typed if isinstance(x, self.tensors.type)]
        types += [x.dtype for x in typed if x.dtype != self.tensors.float32]
        if types:
            return types[0]
        is_on_cpu = self.tensors.is_on_cpu(typed[0]._held())
        return self.tensors.float32 if is_on_cpu else self.tensors.bfloat16


class _Matmul(Product):
    """With the private input `layout`, a new result is laid out as the gradient of that tensor."""

    operands: tuple[str, ...] = ("a", "b")

    def decay(self, options: Values) -> Any:
        return options[1]

    def save(self, inputs: Values, outputs: Values, options: Values, needs: Flags) -> Values:
        a, b = inputs[:2]
        if isinstance(b, Holder):
            b = b._typed(self.dtype(inputs))  # For `_as_operand`.
        # Only the other's gradient reads an operand's values. A frozen weight keeps no activation.
        keeps_a = needs[1] or isinstance(a, Holder) or not self.tensors.is_compact(a)
        return a if keeps_a else None, b

    def _as_operand(self, dout: Any, other: Any) -> Any:
        """A float32 result has a float32 gradient."""
        return dout if dout.dtype == other.dtype else self.tensors.cast(dout, other.dtype)

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        a, b = saved
        dout, options = self._as_operand(incoming[0], b), _for_gradients(options)
        da = None
        if needs[0]:
            da = run(self.operation, (None, dout, b.T, plain_of(a)), options, (True,))[0]
        if not needs[1]:
            return (da,)
        if options[-1] != "fp8_block":
            return da, run(self.operation, (None, a.T, dout, plain_of(b)), options, (True,))[0]
        # A dense product would take dout for a weight, and give it squares.
        one_group = self.tensors.int32_vector(dout, dout.shape[0])
        tensors = None, None, a.T, dout, plain_of(b)[None], None, None, one_group
        return da, run(_GROUPED_MATMUL, tensors, options, _OUT_ALONE)[0][0]


class _GroupedMatmul(_Matmul):
    operands = ("a", "w")
    addends = ("bias", "probs")

    def check(self, tensors: Values, options: Values) -> None:
        super().check(tensors, options)
        out, _, _, w = tensors[:4]
        # Rows of no group lose their old values, so that the gradient would need a mask.
        divides_m = len(getattr(w, "shape", ())) == 3
        if divides_m and self.decay(options) != 0 and self.tensors.needs_gradient(out):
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
        dout, options = self._as_operand(incoming[0], w), _for_gradients(options)

        def product(left: Any, right: Any, layout: Any) -> Any:
            tensors = None, None, left, right, plain_of(layout), None, None, offsets
            return run(self.operation, tensors, options, _OUT_ALONE)[0]

        if len(w.shape) == 2:
            if any(getattr(x, "offsets", None) is not None for x in (a, w)):
                raise Unsupported(
                    "a factor has blocks that restart at each group, and backward sums across "
                    "them; pass it dequantised, or detach the other"
                )
            da = product(w, dout.mT, self.tensors.dense(plain_of(a)).T).T if wants_a else None
            return da, product(a.T, dout, w) if wants_w else None
        da = product(dout, w.mT, a) if wants_a else None
        if not wants_bias:
            return da, product(a.T, dout, w) if wants_w else None
        # Without dw, the product that brings dbias along has no rows.
        left, layout = (a.T, plain_of(w)) if wants_w else (dout.T[:0], None)
        tensors = None, None, left, dout, layout, bias, probs, offsets
        dw, dbias = run(self.operation, tensors, options, (True, True))
        return da, dw if wants_w else None, None, dbias


def _for_gradients(options: Values) -> Values:
    alpha, _beta, _out_dtype, engine, precision = options
    if precision is not None and (precision := precision.lower()) in ("mxfp4", "nvfp4"):
        raise Unsupported(
            f"precision is {precision}; a backward needs mxfp8, mxfp8_e5m2 or fp8_block"
        )
    return alpha, 0.0, None, engine, precision


class _Glu(Product):
    operands: tuple[str, ...] = ("x", "w1")
    addends: tuple[str, ...] = ("probs", "b1")
    residuals = 1


class _GluBackward(Product):
    residuals = 2


class _Mlp(Product):
    operands = ("x", "w1", "w2")
    addends = ("probs", "expert_weights", "b1", "b2")
    wanted = (True, True)
    residuals = 1

    def __init__(self, name: str, tensors: Tensors) -> None:
        super().__init__(name, tensors)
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


class _Moe(_Mlp):
    def keeps_values(self, slot: int, options: Values) -> bool:
        return self.operation.outputs[slot] == "c"


class _MlpBackward(Product):
    made = 3

    def keeps_values(self, slot: int, options: Values) -> bool:
        return bool(options[-1]) and self.operation.outputs[slot] in ("dw1", "dw2", "db1", "db2")


RULES: dict[str, type[Rule]] = {
    "matmul": _Matmul,
    "grouped_matmul": _GroupedMatmul,
    "grouped_glu": _Glu,
    "grouped_glu_backward": _GluBackward,
    "grouped_mlp": _Mlp,
    "grouped_mlp_backward": _MlpBackward,
    "moe": _Moe,
    "moe_backward": _MlpBackward,
}
