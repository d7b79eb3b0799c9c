"""GEMMs, dense and grouped, and the mixture-of-experts (MoE) MLP."""

import math
from typing import Any, Literal, TypeAlias

from .._adapter import Holder, adapter_for
from .._core import FORMATS
from .._errors import Unsupported
from .._operation import OPERATIONS, Flags, Operation, Values, reorder, replaced
from .binding import bound
from .parts import for_backward, plain_of
from .quant import Quantized
from .rule import Paired, Rule, Run
from .tensors import Tensors
from .weight import QuantizedWeight

Activation: TypeAlias = Literal["swiglu", "swiglu_oai", "geglu", "srelu"]
Copies: TypeAlias = tuple[Quantized | None, Quantized | None]


@bound("out")
def matmul(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    out_dtype: Any = None,
    bias: Any = None,
    precision: str | None = None,
    deterministic: bool = False,
    engine: str | None = None,
) -> Any:
    """Computes alpha * a @ b + beta * out + bias, reading each tensor in place through its strides.

    A linear layer is `matmul(x, weight.T, bias=bias)`.

    All tensors come from one framework (PyTorch, Paddle, JAX, CuPy or NumPy) and lie on one device.
    GPU work is queued on the framework's current stream. Where the framework has an autograd, the
    result is differentiable. In JAX, given outputs are returned as for `attention`.

    Either operand may be a `Quantized`, and a weight a `QuantizedWeight`. "a's type" then means
    that of a plain operand; with none, the first 16-bit `dtype` among them; and failing that,
    float32 on the CPU and bfloat16 on a GPU.

    Args:
        a: (..., K), or (M, K) if it is quantised. bfloat16 or float16; on the CPU also float32. Its
            leading axes must fold into one of evenly spaced rows, and so must those of `out`.
        b: (K, N), of a's type. Pass a weight that is stored (N, K) as its transposed view.
        out: Receives the result: a's type or float32, in any layout that overlaps neither itself
            nor an input.
        alpha: Multiplies a @ b.
        beta: Multiplies the old values of `out`, which it needs. With 0 they are never read.
        out_dtype: The result's type: a's, which is the default, or float32.
        bias: (N,), float32 or a's type. It is added to each row before the result is rounded.
        precision: A format of `quantize`. Each operand that is still plain is quantised first, in
            blocks along K, and so are those of backward, which needs 8 bits.
        deterministic: Makes the call batch-invariant: on one engine, a row's bits do not depend on
            the other rows, or on how many there are. They are the same on every run without it too.
        engine: Forces "sm90", "sm80" or "cpu". The default is the fastest that serves the call.

    Returns:
        `out`, (..., N) and compact if it is new.

    Raises:
        TypeError, ValueError: An argument is bad. The message names it.
        Unsupported: The request is valid, but no engine serves it.
        RuntimeError: CUDA reported an error.
    """


@bound("out")
def grouped_matmul(
    a: Any,
    w: Any,
    offsets: Any,
    *,
    out: Any = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    out_dtype: Any = None,
    bias: Any = None,
    dbias: Any = None,
    probs: Any = None,
    precision: str | None = None,
    deterministic: bool = False,
    engine: str | None = None,
) -> Any:
    """As `matmul`, with one GEMM for each group. The rank of `w` says what the groups divide.

    With w (G, K, N) they divide M: out[rows] = a[rows] @ w[g] + probs[rows] * bias[g], and rows of
    no group become 0. With w (K, N) they divide K: out[g] = a[:, rows] @ w[rows], which is a
    weight's gradient (wgrad).

    Args:
        a: (M, K).
        w: (G, K, N) or (K, N).
        offsets: (G,) int32 or int64: the end of each group. A group may have any size.
        bias: (G, N), float32 or a's type, where the groups divide M.
        dbias: (G, N), float32 or a's type, where they divide K. Receives `beta` times itself, plus
            the sum of probs * w over each group's rows.
        probs: One weight for each row that the groups divide, for `bias` or `dbias`. It has no
            gradient.

    Returns:
        `out`, (M, N) or (G, M, N).
    """


@bound("out")
def grouped_mlp(
    x: Any,
    w1: Any,
    w2: Any,
    offsets: Any,
    *,
    probs: Any = None,
    b1: Any = None,
    b2: Any = None,
    activation: Activation = "swiglu",
    interleave: int | None = None,
    limit: float | None = None,
    precision: str | None = None,
    deterministic: bool = False,
    out: Any = None,
    c: Any = None,
    engine: str | None = None,
) -> Any:
    """Computes probs * (activation(x @ w1 + b1) @ w2 + b2), each row with its own group's weights.

    Tensors, quantised operands, `precision`, `engine` and errors are as for `matmul`. The result is
    differentiable with respect to x, the weights, the biases and probs.

    Args:
        x: (M, H), its rows ordered by group.
        w1: (G, H, 2I), or (G, H, I) for "srelu".
        w2: (G, I, H).
        offsets: (G,) int32 or int64: the end of each group. Rows past the last become 0.
        probs: (M,). It and the biases are float32 or x's type.
        b1, b2: (G, 2I) and (G, H).
        activation: "swiglu", "swiglu_oai", "geglu" or "srelu".
        interleave: Gate and up alternate in runs of this many columns, gate first. The default is
            two halves.
        limit: Clamps gate from above and up from both sides. The default is none for "swiglu", and
            7 for "swiglu_oai". The other activations take none.
        out: Receives the result.
        c: (M, 2I). Receives x @ w1 + b1, which `grouped_mlp_backward` needs. It has no gradient.

    Returns:
        `out`, (M, H).
    """


@bound("out")
def moe(
    x: Any,
    w1: Any,
    w2: Any,
    expert_ids: Any,
    expert_weights: Any,
    *,
    b1: Any = None,
    b2: Any = None,
    activation: Activation = "swiglu",
    interleave: int | None = None,
    limit: float | None = None,
    precision: str | None = None,
    deterministic: bool = False,
    out: Any = None,
    c: Any = None,
    engine: str | None = None,
) -> Any:
    """Sends each token through its experts' MLPs, and returns the weighted sum of their results.

    The weights and options are those of `grouped_mlp`. The result is differentiable with respect to
    `expert_weights` too.

    Args:
        x: (T, H), in any order.
        expert_ids: (T, k) int32 or int64. Ids outside [0, G) are skipped.
        expert_weights: (T, k), float32 or x's type. None weighs every expert 1.
        c: (T * k, 2I). Receives the pre-activations, ordered by expert and then by token. One row
            at its end is left untouched for each skipped id.

    Returns:
        `out`, (T, H).
    """


@bound("dx", "dw1", "dw2")
def grouped_mlp_backward(
    dout: Any,
    x: Any,
    w1: Any,
    w2: Any,
    offsets: Any,
    c: Any,
    *,
    probs: Any = None,
    b1: Any = None,
    b2: Any = None,
    dx: Any = None,
    dw1: Any = None,
    dw2: Any = None,
    dprobs: Any = None,
    db1: Any = None,
    db2: Any = None,
    accumulate: bool = False,
    activation: Activation = "swiglu",
    interleave: int | None = None,
    limit: float | None = None,
    precision: str | None = None,
    deterministic: bool = False,
    engine: str | None = None,
) -> Any:
    """Computes the gradients of a `grouped_mlp` call, with no autograd.

    Each gradient has the shape and type of its tensor; dw1, dw2, db1 and db2 may also be float32.
    The other arguments must be those of the forward call, except that x and the weights may be
    other quantised copies of the same values.

    Args:
        dout: The gradient of `out`.
        c: What the forward call wrote to its `c`.
        dx, dw1, dw2: Written. A new one has its tensor's layout if that is dense, else is compact.
        dprobs, db1, db2: Written if given, else not computed.
        accumulate: Adds to dw1, dw2, db1 and db2 instead of overwriting them. It needs dw1 and dw2.

    Returns:
        `(dx, dw1, dw2)`.
    """


@bound("dx", "dw1", "dw2")
def moe_backward(
    dout: Any,
    x: Any,
    w1: Any,
    w2: Any,
    expert_ids: Any,
    expert_weights: Any,
    c: Any,
    *,
    b1: Any = None,
    b2: Any = None,
    dx: Any = None,
    dw1: Any = None,
    dw2: Any = None,
    dexpert_weights: Any = None,
    db1: Any = None,
    db2: Any = None,
    accumulate: bool = False,
    activation: Activation = "swiglu",
    interleave: int | None = None,
    limit: float | None = None,
    precision: str | None = None,
    deterministic: bool = False,
    engine: str | None = None,
) -> Any:
    """Computes the gradients of a `moe` call, as `grouped_mlp_backward` does.

    `dexpert_weights` is written if given, with 0 for a skipped id.

    Returns:
        `(dx, dw1, dw2)`.
    """


@bound("out")
def grouped_glu(
    x: Any,
    w1: Any,
    offsets: Any,
    *,
    probs: Any = None,
    b1: Any = None,
    activation: Activation = "swiglu",
    interleave: int | None = None,
    limit: float | None = None,
    precision: str | None = None,
    deterministic: bool = False,
    out: Any = None,
    c: Any = None,
    a_copies: Copies | None = None,
    engine: str | None = None,
) -> Any:
    """Computes the first GEMM of `grouped_mlp` alone: probs * activation(x @ w1 + b1).

    It takes that function's arguments, and has no derivative.

    Args:
        a_copies: `(rows, columns)`, each a `Quantized` in an 8-bit format or None. They receive
            what quantising the result would give: along axis -1, and along -2 with these `offsets`.

    Returns:
        `out`, (M, I).
    """


@bound("dc")
def grouped_glu_backward(
    dout: Any,
    w2: Any,
    offsets: Any,
    c: Any,
    *,
    probs: Any = None,
    b2: Any = None,
    dc: Any = None,
    a: Any = None,
    dprobs: Any = None,
    dc_copies: Copies | None = None,
    a_copies: Copies | None = None,
    activation: Activation = "swiglu",
    interleave: int | None = None,
    limit: float | None = None,
    precision: str | None = None,
    deterministic: bool = False,
    engine: str | None = None,
) -> Any:
    """Computes the first GEMM of `grouped_mlp_backward` alone: the gradient of `c`.

    Args:
        dout: (M, H), the gradient of the MLP's result.
        b2: The MLP's second bias. Only `dprobs` depends on it.
        dc: Receives the result.
        a: (M, I). If given, receives the result of `grouped_glu` again, for the gradient of w2.
        dprobs: Written if given, else not computed.
        dc_copies, a_copies: Quantised copies of those two, as in `grouped_glu`. `a_copies` does not
            need `a`.

    Returns:
        `dc`, shaped as `c`.
    """


def preferred_row_stride(like: Any, columns: int | None = None) -> int:
    """The least row stride, in elements, at which the fastest engine works at full speed.

    Any other stride gives right results too.

    Args:
        like: A tensor of the type and on the device in question.
        columns: The length of a row. The default is the size of the last axis of `like`.
    """
    adapter = adapter_for(like, "like")
    if columns is None:
        if like.ndim == 0:
            raise ValueError("like has shape (); without columns it must have an axis")
        columns = like.shape[-1]
    return adapter.ask("preferred_row_stride", like, columns)


# The inputs that have the call's type, unless they are quantised.
_TYPED = ("a", "b", "w", "x", "w1", "w2", "c", "dout")


class Gemm(Rule):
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

    def _cast(self, x: Any, sources: Values, dtype: Any) -> Any:
        x = super()._cast(x, sources, dtype)
        # The weight only takes a gradient, which may be float32.
        weight = x.weight if isinstance(x, QuantizedWeight) else None
        if weight is not None and weight.dtype != self.tensors.float32:
            x.weight = self.tensors.cast(weight, dtype)
        return x


# Both have the same options. Their private input `layout` lays a new result out as the gradient of
# that tensor.
_DENSE, _GROUPED = OPERATIONS["matmul"], OPERATIONS["grouped_matmul"]
_BETA, _PRECISION = map(_DENSE.options.index, ("beta", "precision"))
_override = reorder(("beta", "out_dtype", "precision", *_DENSE.options), _DENSE.options)
_dense = reorder(("a", "b", "layout"), _DENSE.tensors)
_pick_bias = reorder(_DENSE.inputs, ("bias",))
_grouped = reorder(("a", "w", "layout", "offsets", "bias", "probs"), _GROUPED.tensors)
_pick_grouped = reorder(_GROUPED.inputs, ("a", "w", "bias", "probs", "offsets"))


# The precisions. In a backward, the blocks of wgrad must be able to restart at each group.
_MADE = {name: facts for name, facts in FORMATS.items() if facts["can_quantize"]}
_TRAINED = tuple(name for name, facts in _MADE.items() if facts["allows_groups"])
_FORWARD_ONLY = tuple(name for name in _MADE if name not in _TRAINED)
_SQUARED = tuple(name for name, facts in _MADE.items() if facts["allows_squares"])


def _for_gradients(options: Values) -> Values:
    precision = options[_PRECISION]
    if precision is not None and (precision := precision.lower()) in _FORWARD_ONLY:
        needed = f"{', '.join(_TRAINED[:-1])} or {_TRAINED[-1]}"
        raise Unsupported(f"precision is {precision}; a backward needs {needed}")
    return _override(0.0, None, precision, *options)


def _grouped_gemm(run: Run, options: Values, a: Any, w: Any, layout: Any, offsets: Any) -> Any:
    out, _ = run(_GROUPED, _grouped(a, w, layout, offsets, None, None), options, (True, False))
    return out


def _as_matrix(x: Any) -> Any:
    """A view wherever the leading axes fold. Only an incoming gradient's may not."""
    if x is None or len(x.shape) == 2:
        return x
    return x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))


class _Bilinear(Gemm):
    """What the dense and the grouped GEMM share."""

    def __init__(self, operation: Operation, tensors: Tensors) -> None:
        super().__init__(operation, tensors)
        self._pick_operands = reorder(operation.inputs, self.operands)
        self._gradients = reorder(self.operands + self.addends, operation.inputs)

    def decay(self, options: Values) -> Any:
        return options[_BETA]

    def save(self, inputs: Values, outputs: Values, options: Values, needs: Flags) -> Values:
        (a, b), (_, wants_b) = self._pick_operands(*inputs), self._pick_operands(*needs)
        if isinstance(b, Holder):
            b = b._typed(self.dtype(inputs))  # For `_as_operand`.
        # Only the other's gradient reads an operand's values. A frozen weight keeps no activation.
        keeps_a = wants_b or isinstance(a, Holder) or not self.tensors.is_compact(a)
        return a if keeps_a else None, b

    def _as_operand(self, dout: Any, other: Any) -> Any:
        """A float32 result has a float32 gradient."""
        return dout if dout.dtype == other.dtype else self.tensors.cast(dout, other.dtype)


class _Matmul(_Bilinear):
    operands = ("a", "b")
    addends = ("bias",)

    def save(self, inputs: Values, outputs: Values, options: Values, needs: Flags) -> Values:
        (bias,), (wants_bias,) = _pick_bias(*inputs), _pick_bias(*needs)
        return *super().save(inputs, outputs, options, needs), bias if wants_bias else None

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        (a, b, bias), (wants_a, wants_b) = saved, self._pick_operands(*needs)
        leading, options = incoming[0].shape[:-1], _for_gradients(options)
        a, dout = _as_matrix(a), _as_matrix(incoming[0])
        da = db = dbias = None
        if bias is not None:
            dbias = self.tensors.cast(dout.sum(0, dtype=self.tensors.float32), bias.dtype)
        dout = self._as_operand(dout, b)
        if wants_a:
            (da,) = run(_DENSE, _dense(dout, b.T, plain_of(a)), options, (True,))
            if len(leading) != 1:
                da = da.reshape((*leading, b.shape[0]))
        if wants_b and options[_PRECISION] not in _SQUARED:
            (db,) = run(_DENSE, _dense(a.T, dout, plain_of(b)), options, (True,))
        elif wants_b:
            # A dense GEMM would take dout for a weight, and give it square blocks.
            one_group = self.tensors.int32_vector(dout, dout.shape[0])
            db = _grouped_gemm(run, options, a.T, dout, plain_of(b)[None], one_group)[0]
        return self._gradients(da, db, dbias)


class _GroupedMatmul(_Bilinear):
    operands = ("a", "w")
    addends = ("bias", "probs")

    def check(self, tensors: Values, options: Values) -> None:
        super().check(tensors, options)
        out, w = tensors[_GROUPED.tensors.index("out")], tensors[_GROUPED.tensors.index("w")]
        # Rows of no group lose their old values, so that the gradient would need a mask.
        divides_m = len(getattr(w, "shape", ())) == 3
        if divides_m and self.decay(options) != 0 and self.tensors.needs_gradient(out):
            raise Unsupported(
                "out requires grad and beta is not 0, but the old values of out have no gradient "
                "where groups divide M; add them to a new result instead"
            )

    def save(self, inputs: Values, outputs: Values, options: Values, needs: Flags) -> Values:
        a, _, bias, probs, offsets = _pick_grouped(*inputs)
        kept, w = super().save(inputs, outputs, options, needs)
        return kept if len(w.shape) == 3 else a, w, bias, probs, offsets

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        (a, w, bias, probs, offsets), (dout, of_dbias) = saved, incoming
        wants_a, wants_w, wants_bias, wants_probs, _ = _pick_grouped(*needs)
        if of_dbias is not None:
            raise Unsupported("dbias has no derivative; detach it")
        if wants_probs:
            raise Unsupported("probs requires grad, but grouped_matmul gives it none; detach it")
        dout, options = self._as_operand(dout, w), _for_gradients(options)

        def gemm(left: Any, right: Any, layout: Any) -> Any:
            return _grouped_gemm(run, options, left, right, plain_of(layout), offsets)

        if len(w.shape) == 2:
            if any(getattr(x, "offsets", None) is not None for x in (a, w)):
                raise Unsupported(
                    "an operand has blocks that restart at each group, and backward sums across "
                    "them; pass it dequantised, or detach the other"
                )
            da = gemm(w, dout.mT, self.tensors.dense(plain_of(a)).T).T if wants_a else None
            return self._gradients(da, gemm(a.T, dout, w) if wants_w else None, None, None)
        da = gemm(dout, w.mT, a) if wants_a else None
        if not wants_bias:
            return self._gradients(da, gemm(a.T, dout, w) if wants_w else None, None, None)
        # Without dw, the wgrad that brings dbias along has no rows.
        left, layout = (a.T, plain_of(w)) if wants_w else (dout.T[:0], None)
        tensors = _grouped(left, dout, layout, offsets, bias, probs)
        dw, dbias = run(_GROUPED, tensors, options, (True, True))
        return self._gradients(da, dw if wants_w else None, dbias, None)


class _Glu(Gemm):
    operands = ("x", "w1")
    addends = ("probs", "b1")
    residuals = ("a_copies",)


class _GluBackward(Gemm):
    residuals = ("dc_copies", "a_copies")


class _Mlp(Gemm, Paired):
    operands = ("x", "w1", "w2")
    addends = ("probs", "expert_weights", "b1", "b2")

    def __init__(self, operation: Operation, tensors: Tensors) -> None:
        super().__init__(operation, tensors)
        self._w1, self._w2, self._c = map(self.saved.index, ("w1", "w2", "c"))

    def save(self, inputs: Values, outputs: Values, options: Values, needs: Flags) -> Values:
        saved = self.pick_saved(*inputs, *outputs)
        for slot in (self._w1, self._w2):
            if type(saved[slot]) is QuantizedWeight and saved[self._c] is not None:
                saved = replaced(saved, slot, for_backward(saved[slot]))
        return saved

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        if True not in needs:
            return (None,) * len(needs)
        if saved[self._c] is None:  # The program was exported from a call that needed no gradient.
            tensors = reorder(self.saved, self.operation.tensors)(*saved)
            _, c = run(self.operation, tensors, options, self.wanted)
            saved = replaced(saved, self._c, c)
        return super().backward(run, saved, options, needs, incoming)


class _Moe(_Mlp):
    def keeps_values(self, slot: int, options: Values) -> bool:
        return bool(self.operation.outputs[slot] == "c")


class _MlpBackward(Gemm):
    def keeps_values(self, slot: int, options: Values) -> bool:
        accumulates = bool(options[self.operation.options.index("accumulate")])
        return accumulates and self.operation.outputs[slot] in ("dw1", "dw2", "db1", "db2")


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
