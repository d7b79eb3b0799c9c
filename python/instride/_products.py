"""Matrix products, dense and grouped, and the mixture-of-experts MLP."""

from typing import Any, Literal, TypeAlias

from ._adapters import adapter_for, results_of
from ._operation import OPERATIONS
from ._quant import Quantized

Activation: TypeAlias = Literal["swiglu", "swiglu_oai", "geglu", "srelu"]
Copies: TypeAlias = tuple[Quantized | None, Quantized | None]

_MATMUL, _GROUPED_MATMUL = OPERATIONS["matmul"], OPERATIONS["grouped_matmul"]
_MLP, _MLP_BACKWARD = OPERATIONS["grouped_mlp"], OPERATIONS["grouped_mlp_backward"]
_MOE, _MOE_BACKWARD = OPERATIONS["moe"], OPERATIONS["moe_backward"]
_GLU, _GLU_BACKWARD = OPERATIONS["grouped_glu"], OPERATIONS["grouped_glu_backward"]


def matmul(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    out_dtype: Any = None,
    precision: str | None = None,
    engine: str | None = None,
) -> Any:
    """Computes alpha * a @ b + beta * out, reading every tensor in place through its strides.

    All tensors come from one framework (PyTorch, Paddle, JAX, CuPy or NumPy) and lie on one device.
    GPU work is queued on the framework's current stream. Where the framework has an autograd, the
    result is differentiable. In JAX, given outputs are returned as for `attention`.

    Either factor may be a `Quantized`, and a weight a `QuantizedWeight`. "a's type" then means that
    of a plain factor; with none, the first 16-bit `dtype` among them; and failing that, float32 on
    the CPU and bfloat16 on a GPU.

    Args:
        a: (M, K). bfloat16 or float16; on the CPU also float32.
        b: (K, N), of a's type. Pass a weight that is stored (N, K) as its transposed view.
        out: Receives the result: a's type or float32, in any layout that overlaps neither itself
            nor an input.
        alpha: Multiplies the product.
        beta: Multiplies the old values of `out`, which it needs. With 0 they are never read.
        out_dtype: The result's type: a's, which is the default, or float32.
        precision: A format of `quantize`. Each factor that is still plain is quantised first, in
            blocks along the summed axis, and so are those of backward, which needs 8 bits.
        engine: Forces "sm90", "sm80" or "cpu". The default is the fastest that serves the call.

    Returns:
        `out`, (M, N) and compact if it is new.

    Raises:
        TypeError, ValueError: An argument is bad. The message names it.
        Unsupported: The request is valid, but no engine serves it.
        RuntimeError: CUDA reported an error.
    """
    options = alpha, beta, out_dtype, engine, precision
    return adapter_for(a, "a").run(_MATMUL, (out, a, b, None), options)[0]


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
    engine: str | None = None,
) -> Any:
    """As `matmul`, with one product for each group. The rank of `w` says what the groups divide.

    With w (G, K, N) they divide M: out[rows] = a[rows] @ w[g] + probs[rows] * bias[g], and rows of
    no group become 0. With w (K, N) they divide K: out[g] = a[:, rows] @ w[rows], which is a
    weight's gradient.

    Args:
        a: (M, K).
        w: (G, K, N) or (K, N).
        offsets: (G,) int32 or int64: the end of each group. A group may have any size.
        bias: (G, N), float32 or a's type, where the groups divide M.
        dbias: (G, N), float32 or a's type, where they divide K. Receives `beta` times itself, plus
            the sum of probs * w over each group's rows.
        probs: One factor for each row that the groups divide, for `bias` or `dbias`. It has no
            gradient.

    Returns:
        `out`, (M, N) or (G, M, N).
    """
    tensors = out, dbias, a, w, None, bias, probs, offsets
    options = alpha, beta, out_dtype, engine, precision
    return results_of(adapter_for(a, "a"), _GROUPED_MATMUL, tensors, options)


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
    out: Any = None,
    c: Any = None,
    engine: str | None = None,
) -> Any:
    """Computes probs * (activation(x @ w1 + b1) @ w2 + b2), each row with its own group's weights.

    Tensors, quantised factors, `precision`, `engine` and errors are as for `matmul`. The result is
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
    tensors = out, c, x, w1, w2, probs, b1, b2, offsets
    options = activation, interleave, limit, engine, precision
    return results_of(adapter_for(x, "x"), _MLP, tensors, options)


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
    tensors = out, c, x, w1, w2, expert_weights, b1, b2, expert_ids
    options = activation, interleave, limit, engine, precision
    return results_of(adapter_for(x, "x"), _MOE, tensors, options)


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
    tensors = dx, dw1, dw2, dprobs, db1, db2, x, w1, w2, probs, b1, b2, offsets, c, dout
    options = activation, interleave, limit, engine, precision, accumulate
    return results_of(adapter_for(x, "x"), _MLP_BACKWARD, tensors, options, 3)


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
    engine: str | None = None,
) -> Any:
    """Computes the gradients of a `moe` call, as `grouped_mlp_backward` does.

    `dexpert_weights` is written if given, with 0 for a skipped id.

    Returns:
        `(dx, dw1, dw2)`.
    """
    gradients = dx, dw1, dw2, dexpert_weights, db1, db2
    tensors = *gradients, x, w1, w2, expert_weights, b1, b2, expert_ids, c, dout
    options = activation, interleave, limit, engine, precision, accumulate
    return results_of(adapter_for(x, "x"), _MOE_BACKWARD, tensors, options, 3)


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
    out: Any = None,
    c: Any = None,
    a_copies: Copies | None = None,
    engine: str | None = None,
) -> Any:
    """Computes the first product of `grouped_mlp` alone: probs * activation(x @ w1 + b1).

    It takes that function's arguments, and has no derivative.

    Args:
        a_copies: `(rows, columns)`, each a `Quantized` in an 8-bit format or None. They receive
            what quantising the result would give: along axis -1, and along -2 with these `offsets`.

    Returns:
        `out`, (M, I).
    """
    tensors = out, c, a_copies, x, w1, probs, b1, offsets
    options = activation, interleave, limit, engine, precision
    return results_of(adapter_for(x, "x"), _GLU, tensors, options)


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
    engine: str | None = None,
) -> Any:
    """Computes the first product of `grouped_mlp_backward` alone: the gradient of `c`.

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
    tensors = dc, a, dprobs, dc_copies, a_copies, dout, w2, probs, b2, offsets, c
    options = activation, interleave, limit, engine, precision
    return results_of(adapter_for(dout, "dout"), _GLU_BACKWARD, tensors, options)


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
