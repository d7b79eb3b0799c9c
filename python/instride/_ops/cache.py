"""What serving needs around attention: writing to a KV cache, and merging partial results."""

from typing import Any

from .._operation import OPERATIONS, Flags, Values
from .binding import bound
from .rule import Paired, Rule, Run


@bound()
def append_to_cache(
    k: Any,
    v: Any,
    k_cache: Any,
    v_cache: Any,
    seqlens_k: Any = None,
    *,
    page_table: Any = None,
    cu_seqlens_q: Any = None,
    seqlens_q: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    slot_mapping: Any = None,
    engine: str | None = None,
) -> Any:
    """Writes each sequence's new keys and values into the KV cache, as its last rows.

    An `attention` call with the same table, offsets, lengths and scales then reads them. Nothing
    else in the caches changes, and no gradient is recorded. A row is dropped if its position lies
    outside the sequence's room, or if its table entry names no page.

    Args:
        k: (B, Sq, Hk, D), or (T, Hk, D) with `cu_seqlens_q`. bfloat16 or float16; on the CPU also
            float32.
        v: As `k`, with its own head size Dv.
        k_cache, v_cache: (B, Sk, Hk, D), or (pages, page size, Hk, D) with `page_table`. Of k's
            type, or float8_e4m3fn or uint8 for E4M3: each value over its scale, rounded to
            nearest even and saturated.
        seqlens_k: (B,) int32 or int64: each sequence's length, counting the new rows.
        page_table, cu_seqlens_q, seqlens_q, k_scale, v_scale: As in `attention`.
        slot_mapping: (T,) int32 or int64, in place of the lengths, offsets and table: each row's
            page * page size + row in it. A row whose slot is outside the cache, as -1 is, is
            dropped.
        engine: Forces an engine. The default is the fastest that serves the call.

    Returns:
        None; in JAX, whose arrays cannot be written, the new `(k_cache, v_cache)`.

    Raises:
        What `attention` does.
    """


@bound("out", "lse")
def merge_attention(
    out_a: Any,
    lse_a: Any,
    out_b: Any,
    lse_b: Any,
    *,
    out_dtype: Any = None,
    out: Any = None,
    lse: Any = None,
    engine: str | None = None,
) -> tuple[Any, Any]:
    """Combines the attention of the same queries over two sets of keys into that over both.

    At most one of the two calls should have had the sinks. With an autograd both results are
    differentiable with respect to all four inputs.

    Args:
        out_a, out_b: (B, Sq, H, Dv) or (T, H, Dv). Each is float32 or of the call's one 16-bit
            type, as is `out`.
        lse_a, lse_b: float32, (B, H, Sq) or (H, T). Where one is -inf, its part's row is not read.
        out_dtype: The type of `out`. The default is that of `out_a`.
        out, lse: Receive the results. New ones are compact.
        engine: Forces an engine. The default is the fastest that serves the call.

    Returns:
        `(out, lse)`.

    Raises:
        What `attention` does.
    """


@bound("dout_a", "dlse_a", "dout_b", "dlse_b")
def merge_attention_backward(
    dout: Any,
    out_a: Any,
    lse_a: Any,
    out_b: Any,
    lse_b: Any,
    out: Any,
    lse: Any,
    *,
    dlse: Any = None,
    dout_a: Any = None,
    dlse_a: Any = None,
    dout_b: Any = None,
    dlse_b: Any = None,
    engine: str | None = None,
) -> tuple[Any, Any, Any, Any]:
    """Computes the gradients of a `merge_attention` call, with no autograd.

    Each gradient has the shape and type of the tensor that it belongs to.

    Args:
        dout: The gradient of `out`.
        out_a, lse_a, out_b, lse_b: The forward call's inputs.
        out, lse: Its results. Their shapes and types are checked, and their values never read.
        dlse: The gradient of `lse`, if the loss used it.
        dout_a, dlse_a, dout_b, dlse_b: Overwritten. A new one has its input's layout if that is
            dense, else is compact.

    Returns:
        `(dout_a, dlse_a, dout_b, dlse_b)`.

    Raises:
        What `attention` does.
    """


class _Append(Rule):
    operands = ("k", "v")
    caches = residuals = ("k_cache", "v_cache")
    constants = ("k", "v", "k_scale", "v_scale")
    in_place = True


class _Merge(Paired):
    # Backward reads only the shapes and types of the merged results, so those are not saved.
    incoming = ("dout", "dlse", "out", "lse")
    required = OPERATIONS["merge_attention_backward"].outputs

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        out_a, lse_a = saved[self.saved.index("out_a")], saved[self.saved.index("lse_a")]
        dout, dlse = incoming
        dout = self.or_zeros(dout, out_a)
        return super().backward(run, saved, options, needs, (dout, dlse, dout, lse_a))


RULES: dict[str, type[Rule]] = {"append_to_cache": _Append, "merge_attention": _Merge}
