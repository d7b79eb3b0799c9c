"""DeepSeek sparse attention: the attention itself, its indexer, top-k, and the indexer's loss."""

from typing import Any

from .._adapter import adapter_for
from .._errors import Unsupported
from .._operation import Flags, Operation, Values, reorder
from .binding import bound
from .quant import Quantized
from .rule import Paired, Rule, Run
from .tensors import Tensors

# An indexer's head, which is one block of "fp8_block".
_INDEX_SIZE = 128


def _data_and_scales(x: Any, scales: Any, name: str) -> tuple[Any, Any]:
    """Takes a `Quantized` apart into views, and leaves anything else as it is."""
    if not isinstance(x, Quantized):
        return x, scales
    if scales is not None:
        raise ValueError(f"{name}_scales is given, but {name} is a Quantized, which has its own")
    if x.format != "fp8_block" or x.axis != -1 or x.offsets is not None:
        groups = "" if x.offsets is None else ", in groups"
        raise Unsupported(
            f"{name} is in {x.format} along axis {x.axis}{groups}; an indexer reads fp8_block "
            "along axis -1, with no offsets"
        )
    if x.shape[-1] != _INDEX_SIZE:
        raise ValueError(f"{name} has head size {x.shape[-1]}; it must be {_INDEX_SIZE}")
    return adapter_for(x, name).as_bytes(x.data), x.scales[..., 0]


def _take_apart(q: Any, q_scales: Any, k: Any, k_scales: Any) -> Values:
    return *_data_and_scales(q, q_scales, "q"), *_data_and_scales(k, k_scales, "k")


@bound("out")
def sparse_attention(
    q: Any,
    kv: Any,
    indices: Any,
    *,
    lengths: Any = None,
    sinks: Any = None,
    scale: float | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    out: Any = None,
    engine: str | None = None,
) -> Any:
    """Attends from each row of `q` to the rows of `kv` that its `indices` name.

    Tensors, errors and `engine` are as for `attention`. `out` is differentiable with respect to
    q, kv and sinks, and `lse` with respect to q and kv.

    Args:
        q: (T, H, D), where D is 512 or 576. bfloat16 or float16; on the CPU also float32.
        kv: (S, D), which all heads share. The values are its first 512 columns.
        indices: (T, K) int32 or int64. One outside [0, S) is skipped, and duplicates count apart.
        lengths: (T,) int32 or int64: how many of each row's first indices count. The default is K.
            One that is negative, or past both K and S, makes its row NaN.
        sinks: (H,) logits that join each softmax and have no value. float32 or q's type.
        scale: Multiplies the logits. The default is D ** -0.5.
        deterministic: Gives kv's gradient the same bits on every run, as all other results have.
            `torch.use_deterministic_algorithms` turns it on too.
        return_lse: Also returns the log of each softmax's sum, without the sink: (T, H) float32.
        out: Receives the result, in any layout that overlaps neither itself nor an input.

    Returns:
        `out`, (T, H, 512) and compact if it is new; or `(out, lse)`. A row with no valid index
        has 0 and -inf.
    """


@bound("dq", "dkv", "dsinks")
def sparse_attention_backward(
    dout: Any,
    q: Any,
    kv: Any,
    indices: Any,
    out: Any,
    lse: Any,
    *,
    dlse: Any = None,
    lengths: Any = None,
    sinks: Any = None,
    scale: float | None = None,
    deterministic: bool = False,
    dq: Any = None,
    dkv: Any = None,
    dsinks: Any = None,
    engine: str | None = None,
) -> tuple[Any, Any, Any]:
    """Computes the gradients of a `sparse_attention` call, with no autograd.

    Args:
        dout: The gradient of `out`.
        q, kv, indices, lengths, sinks, scale: The forward call's.
        out, lse: Its results. An `lse` of +inf also marks a row with no valid index.
        dlse: The gradient of `lse`, if the loss used it.
        dq, dkv, dsinks: Overwritten. A new one has its input's layout if that is dense, else is
            compact.

    Returns:
        `(dq, dkv, dsinks)`, with None for `dsinks` if there are no sinks.
    """


@bound("out", convert=_take_apart)
def indexer_scores(
    q: Any,
    k: Any,
    weights: Any,
    *,
    starts: Any = None,
    ends: Any = None,
    scale: float = 1.0,
    q_scales: Any = None,
    k_scales: Any = None,
    deterministic: bool = False,
    out: Any = None,
    engine: str | None = None,
) -> Any:
    """Scores key j in row t as scale * sum over h of weights[t, h] * max(q[t, h] @ k[j], 0).

    The result is differentiable with respect to q, k and weights, unless q and k are in E4M3.

    Args:
        q: (T, Hi, 128). bfloat16 or float16; on the CPU also float32. Or E4M3: a float8_e4m3fn or
            uint8 tensor, or a `Quantized` in "fp8_block" along the last axis.
        k: (S, 128), of q's type, or in E4M3 if q is.
        weights: (T, Hi), float32 or q's type. With E4M3, any of the three floating types.
        starts, ends: (T,) int32 or int64: each row's first key, and the one after its last. The
            defaults are 0 and S. Unless 0 <= start <= end <= S, the row is NaN.
        q_scales, k_scales: (T, Hi) and (S,) float32 scales of E4M3 tensors. A negative one is NaN.
        deterministic: As for `sparse_attention`, for k's gradient.
        out: Receives the result.

    Returns:
        `out`, (T, S) float32, with -inf outside each row's range.
    """


@bound("dq", "dk", "dweights")
def indexer_scores_backward(
    dscores: Any,
    q: Any,
    k: Any,
    weights: Any,
    *,
    starts: Any = None,
    ends: Any = None,
    scale: float = 1.0,
    deterministic: bool = False,
    dq: Any = None,
    dk: Any = None,
    dweights: Any = None,
    engine: str | None = None,
) -> tuple[Any, Any, Any]:
    """Computes the gradients of an `indexer_scores` call that is not in E4M3, with no autograd.

    Args:
        dscores: (T, S) float32. It is not read outside a row's range.
        q, k, weights, starts, ends, scale: The forward call's.
        dq, dk, dweights: Overwritten, or made as by `sparse_attention_backward`.

    Returns:
        `(dq, dk, dweights)`.
    """


@bound("values", "indices")
def topk(
    scores: Any,
    k: int,
    *,
    lengths: Any = None,
    values: Any = None,
    indices: Any = None,
    engine: str | None = None,
) -> tuple[Any, Any]:
    """Finds exactly the `k` largest scores of each row, in the order of their indices.

    Ties go to the lower index, and NaN ranks above +inf. `values` is differentiable.

    Args:
        scores: (T, S). bfloat16, float16 or float32, on any device.
        k: A row with fewer scores ends in values of -inf and indices of -1.
        lengths: (T,) int32 or int64: how many of each row's first columns take part. One outside
            [0, S] gives NaN values, and indices that make `sparse_attention`'s row NaN.
        values, indices: Receive the results.

    Returns:
        `(values, indices)`, both (T, k): of the scores' type, and int32.
    """


@bound("values", "indices", convert=_take_apart)
def indexer_topk(
    q: Any,
    k: Any,
    weights: Any,
    count: int,
    *,
    starts: Any = None,
    ends: Any = None,
    scale: float = 1.0,
    q_scales: Any = None,
    k_scales: Any = None,
    values: Any = None,
    indices: Any = None,
    engine: str | None = None,
) -> tuple[Any, Any]:
    """Finds the `count` best keys in each row's range, and never holds all the scores.

    The arguments are those of `indexer_scores`, and the results those of `topk`, with float32
    values. Indices count from key 0, not from `starts`. Neither result carries a gradient.
    """


@bound("out")
def indexer_loss(
    index_q: Any,
    index_k: Any,
    weights: Any,
    q: Any,
    kv: Any,
    lse: Any,
    *,
    indices: Any = None,
    lengths: Any = None,
    starts: Any = None,
    ends: Any = None,
    scale: float = 1.0,
    attention_scale: float | None = None,
    deterministic: bool = False,
    out: Any = None,
    engine: str | None = None,
) -> Any:
    """The mean over rows of KL(attention's weights || softmax of the indexer's scores).

    The attention's weights are summed over heads, and normalised over the row's keys. The loss is
    differentiable with respect to index_q, index_k and weights. q, kv and lse are
    constants, even if they require grad.

    Args:
        index_q, index_k, weights, scale: As for `indexer_scores`, and not in E4M3.
        q, kv, lse: Those of the attention, shaped as for `sparse_attention`.
        indices, lengths: Each row's keys, as for `sparse_attention`.
        starts, ends: Without `indices`, a row's keys are all of this range.
        attention_scale: The attention's `scale`.
        deterministic: As for `sparse_attention`, for index_k's gradient.
        out: Receives the result: float32, of shape (), (1,) or (1, 1).

    Returns:
        `out`, of shape () if it is new. A row with no key adds 0, and with no rows the loss is 0.
    """


@bound("dq", "dk", "dweights")
def indexer_loss_backward(
    dloss: Any,
    index_q: Any,
    index_k: Any,
    weights: Any,
    q: Any,
    kv: Any,
    lse: Any,
    *,
    indices: Any = None,
    lengths: Any = None,
    starts: Any = None,
    ends: Any = None,
    scale: float = 1.0,
    attention_scale: float | None = None,
    deterministic: bool = False,
    dq: Any = None,
    dk: Any = None,
    dweights: Any = None,
    engine: str | None = None,
) -> tuple[Any, Any, Any]:
    """Computes the gradients of an `indexer_loss` call from its arguments, with no autograd.

    Args:
        dloss: A float32 tensor of shape (), (1,) or (1, 1), which is read on the device alone.
        dq, dk, dweights: The gradients of index_q, index_k and weights. Overwritten, or made as by
            `sparse_attention_backward`.

    Returns:
        `(dq, dk, dweights)`.
    """


class _Attention(Paired):
    operands = ("q", "kv")
    addends = ("sinks",)
    required = ("dq", "dkv")


class _AttentionBackward(Rule):
    def made(self, tensors: Values, options: Values) -> Flags:
        slot_of = self.operation.tensors.index
        return tuple([tensors[slot_of(primal)] is not None for primal in self.operation.likes])


class _Scores(Paired):
    operands = ("q", "k")
    addends = ("weights",)
    incoming = ("dscores",)
    required = ("dq", "dk", "dweights")

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        if self.tensors.itemsize(saved[self.saved.index("q")]) == 1:
            raise Unsupported("q and k are in E4M3, so the scores have no gradient; detach them")
        return super().backward(run, saved, options, needs, incoming)


class _Topk(Rule):
    residuals = ("indices",)

    def __init__(self, operation: Operation, tensors: Tensors) -> None:
        super().__init__(operation, tensors)
        self._pick = reorder(operation.tensors, ("scores", "indices"))
        self._gradients = reorder(("scores",), operation.inputs)

    def save(self, inputs: Values, outputs: Values, options: Values, needs: Flags) -> Values:
        scores, indices = self._pick(*outputs, *inputs)
        # A tensor with no rows keeps the scores' width, and lets their memory go.
        return self.tensors.zeros(scores, (0, *scores.shape[1:])), indices

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        (no_rows, indices), (dvalues, _) = saved, incoming
        return self._gradients(self.tensors.scatter(dvalues, indices, no_rows.shape[1]))


class _IndexerTopk(Rule):
    operands, addends = _Scores.operands, _Scores.addends
    residuals = ("values", "indices")


class _Loss(Paired):
    operands = ("index_q", "index_k", "q", "kv")
    addends = ("weights",)
    constants = ("q", "kv", "lse")
    incoming = ("dloss",)
    required = _Scores.required


RULES: dict[str, type[Rule]] = {
    "sparse_attention": _Attention,
    "sparse_attention_backward": _AttentionBackward,
    "indexer_scores": _Scores,
    "topk": _Topk,
    "indexer_topk": _IndexerTopk,
    "indexer_loss": _Loss,
}
