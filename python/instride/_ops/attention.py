"""Scaled dot-product attention."""

from numbers import Real
from typing import Any, Literal

from .._errors import Unsupported
from .._operation import OPERATIONS, Flags, Values, replaced
from .binding import bound
from .rule import Paired, Rule, Run

# The tensors of a dense call whose first axis is always the batch, for `vmap`.
BY_SEQUENCE = frozenset(
    ["q", "k", "v", "out", "lse", "seqlens_q", "seqlens_k", "dq", "dk", "dv", "dout", "dlse"]
)
# Those that all sequences share, if they have at most this rank.
SHARED_RANKS = {"sinks": 1, "alibi_slopes": 1, "bias": 3, "k_scale": 1, "v_scale": 1}


@bound("out")
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] = (None, None),
    align: Literal["bottom_right", "top_left"] = "bottom_right",
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    seqlens_q: Any = None,
    seqlens_k: Any = None,
    page_table: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    softcap: float | None = None,
    sinks: Any = None,
    bias: Any = None,
    alibi_slopes: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    deterministic: bool = False,
    return_lse: bool = False,
    out: Any = None,
    engine: str | None = None,
) -> Any:
    """Computes softmax(scale * q @ k.T) @ v, reading every tensor in place through its strides.

    All tensors come from one framework (PyTorch, Paddle, JAX, CuPy or NumPy) and lie on one device.
    GPU work is queued on the framework's current stream. Where the framework has an autograd, both
    results are differentiable with respect to q, k, v, sinks and bias. With pages or E4M3 there is
    no gradient, and backward raises `Unsupported`.

    JAX's arrays cannot be written, so there every function returns the new value of each output
    that it is given, after its usual results.

    Args:
        q: (B, Sq, H, D), or (T, H, D) with `cu_seqlens_q`. bfloat16 or float16; on the CPU also
            float32.
        k: (B, Sk, Hk, D) or (Tk, Hk, D), where Hk divides H (GQA); with `page_table`, a paged KV
            cache (pages, page size, Hk, D). Of q's type, or E4M3 as float8_e4m3fn or uint8.
        v: As `k`, with its own head size Dv.
        causal: Hides the keys after the diagonal.
        scale: Multiplies the logits. The default is D ** -0.5.
        window: How many keys each query sees before and after the diagonal. None is all.
        align: The corner of the score matrix that the diagonal passes through.
        cu_seqlens_q: (B + 1,) int32 or int64, for a varlen (packed) batch: each sequence's first
            row, then the last one's end.
        cu_seqlens_k: The same for `k` and `v`. The default is `cu_seqlens_q`.
        seqlens_q: (B,) int32 or int64: how many query rows of each sequence are used.
        seqlens_k: The same for `k` and `v`. The default is every row.
        page_table: (B, pages a sequence) int32 or int64. Key j of sequence b is row j % page size
            of page `page_table[b, j // page size]`. There is then no `cu_seqlens_k`.
        k_scale, v_scale: Multiply E4M3 k and v: float32, one element or (Hk,). The default is 1.
        softcap: Replaces each logit x by softcap * tanh(x / softcap).
        sinks: (H,) logits that join each softmax and have no value.
        bias: Broadcasts to (B, H, Sq, Sk). Added to the logits or, if boolean, True keeps a key.
        alibi_slopes: (H,) or (B, H): subtracts slope * distance from the diagonal.
        dropout: The probability, below 1, that an entry of P is dropped. The rest are scaled up.
        seed: Decides which are dropped: an integer, or a one-element int64 tensor beside
            `q`. The default comes from PyTorch's or Paddle's generator, and for CuPy and NumPy from
            the system. JAX has none.
        deterministic: Makes backward give the same bits on every run, as forward always does, and
            forward batch-invariant: a sequence's bits do not depend on the rest of the batch.
            `torch.use_deterministic_algorithms` turns it on too.
        return_lse: Also returns the log of each softmax's sum, LSE: float32, (B, H, Sq) or (H, T).
        out: Receives the result, in any layout that overlaps neither itself nor an input.
        engine: Forces "sm90", "sm80" or "cpu". The default is the fastest that serves the call.

    Returns:
        `out`, shaped as `q` with head size Dv and compact if it is new; or `(out, lse)`.

    Raises:
        TypeError, ValueError: An argument is bad. The message names it.
        Unsupported: The request is valid, but no engine serves it.
        RuntimeError: CUDA reported an error.
    """


@bound("dq", "dk", "dv")
def attention_backward(
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    *,
    dlse: Any = None,
    dq: Any = None,
    dk: Any = None,
    dv: Any = None,
    dsinks: Any = None,
    dbias: Any = None,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] = (None, None),
    align: Literal["bottom_right", "top_left"] = "bottom_right",
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    seqlens_q: Any = None,
    seqlens_k: Any = None,
    page_table: Any = None,
    softcap: float | None = None,
    sinks: Any = None,
    bias: Any = None,
    alibi_slopes: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    deterministic: bool = False,
    engine: str | None = None,
) -> Any:
    """Computes the gradients of an `attention` call, with no autograd.

    Each gradient has the shape and type of the tensor that it belongs to. Those that are written
    may have any layout that overlaps nothing else in the call, such as slices of one dQKV buffer.
    The options after `dbias` must be those of the forward call, and dropout needs its `seed`.
    Pages and E4M3 are `Unsupported`.

    Args:
        dout: The gradient of `out`.
        q, k, v: The forward call's inputs.
        out, lse: Its results.
        dlse: The gradient of `lse`, if the loss used it.
        dq, dk, dv: Overwritten. A new one has its input's layout if that is dense, else is compact.
        dsinks, dbias: Overwritten if given, else not computed.

    Returns:
        `(dq, dk, dv)`.

    Raises:
        What `attention` does.
    """


_K, _PAGE_TABLE = map(OPERATIONS["attention"].inputs.index, ("k", "page_table"))
_WINDOW, _DROPOUT, _SEED = map(OPERATIONS["attention"].options.index, ("window", "dropout", "seed"))


class _Attention(Paired):
    operands = ("q", "k", "v")
    addends = ("sinks", "bias", "alibi_slopes")
    caches = ("k", "v")
    required = ("dq", "dk", "dv")

    def has_cache(self, inputs: Values) -> bool:
        if inputs[_PAGE_TABLE] is not None:
            return True
        return isinstance(inputs[_K], self.tensors.type) and self.tensors.itemsize(inputs[_K]) == 1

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
        seed = options[_SEED] if isinstance(options[_SEED], self.tensors.type) else None
        return *self.pick_saved(*inputs, *outputs), seed

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        if not saved:
            raise Unsupported(
                "attention with a page_table or E4M3 keys has no gradient; detach its inputs, or "
                "call it with gradients off, as under no_grad()"
            )
        *tensors, seed = saved
        if seed is not None:
            options = replaced(options, _SEED, seed)
        return super().backward(run, tuple(tensors), options, needs, incoming)


RULES: dict[str, type[Rule]] = {"attention": _Attention}
