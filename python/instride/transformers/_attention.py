"""The attention function: one call of `attention` for each layer."""

import math
from typing import Any

import torch
from torch import Tensor

import instride

from .._frameworks.torch.private import base_of
from .._torch_arguments import autocast_dtype, beside
from .._torch_offsets import spoiled_rows
from ._describe import reverse_causality
from ._layer import attends_within_text, knows_if_causal
from ._log import say_once
from ._mask import Mask, same_document
from ._mask_tensor import resolved

# Arguments that change the result, and that `attention` has no counterpart of.
_UNSERVED = {
    "block_indices": "a selection of key blocks for each query",
    "sinks": "a sink for each token",
    "block_table": "the paged KV cache of continuous batching",
    "head_mask": "a mask of heads",
}


def _refuse_unserved(extras: dict[str, Any]) -> None:
    for name, meaning in _UNSERVED.items():
        if extras.get(name) is not None:
            raise instride.Unsupported(
                f'attn_implementation="instride" does not serve {name}, which is {meaning}'
            )
    if extras.get("output_attentions"):
        raise instride.Unsupported(
            'attn_implementation="instride" forms no attention weights: '
            'output_attentions needs "eager"'
        )


def _is_head_major(x: Tensor) -> bool:
    """Whether (B, Hk, S, D) is compact, and reaches the kernel as it is."""
    # Inductor loses the offset of a view that `as_strided` is applied to.
    is_lost = torch.compiler.is_compiling() and base_of(x) is not x
    return x.is_contiguous() and autocast_dtype(x) in (None, x.dtype) and not is_lost


def _keys_end_to_end(q: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, int]:
    """k and v as (T, Hk, D), and how many of those rows lie between two batch entries.

    A head-major KV cache has such a view too: its heads overlap, and the offsets skip the rows that
    are not the first head's. A gradient or a cast of that view would be Hk times too large.
    """
    batch, heads, length, _ = key.shape
    head_major = batch > 1 and _is_head_major(key) and _is_head_major(value)
    if head_major and not any(x.requires_grad for x in (q, key, value)):
        pitch = heads * length
        rows = (batch - 1) * pitch + length
        k, v = (
            x.as_strided((rows, heads, x.shape[3]), (x.shape[3], length * x.shape[3], 1))
            for x in (key, value)
        )
        return k, v, pitch
    k, v = (x.transpose(1, 2).flatten(0, 1) for x in (key, value))
    return k, v, length


def _both(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """Joins two biases, each boolean or additive."""
    if a is None or b is None:
        return b if a is None else a
    if a.dtype == torch.bool:
        return a & b if b.dtype == torch.bool else torch.where(a, b, -math.inf)
    return torch.where(b, a, -math.inf) if b.dtype == torch.bool else a + b


def _selected(indices: Tensor, keys: int) -> Tensor:
    """The boolean bias that keeps each query's chosen keys. An index that names none is idle."""
    places = indices.long().where((indices >= 0) & (indices < keys), keys)
    kept = places.new_zeros((*places.shape[:-1], keys + 1), dtype=torch.bool)
    kept = kept.scatter_(-1, places, True)[..., :keys]
    return kept if kept.dim() == 4 else kept[:, None]


def _window(causal: bool, size: int | tuple[int, int] | None) -> tuple[int | None, int | None]:
    """As transformers' flash attention reads `sliding_window`."""
    sides = (-1, -1) if size is None else (size - 1, size - 1) if isinstance(size, int) else size
    left, right = (None if side < 0 else side for side in sides)
    return left, 0 if causal else right


def _for_layer(mask: Mask, layer: object, causal: bool | None) -> Mask:
    """Under sdpa and flash attention, a layer's is_causal overrules a plain mask's."""
    if causal is None or mask.is_causal is None or bool(causal) == mask.is_causal:
        return mask
    queries, keys = mask.shape[2:]
    if queries == 1 or (causal and queries != keys) or not knows_if_causal(type(layer)):
        return mask
    return reverse_causality(mask)


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes (B, H, S, D) and returns (B, S, H, Dv). A mask overrides the window."""
    _refuse_unserved(extras)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    options: dict[str, Any] = {
        "scale": scaling,
        "softcap": softcap,
        "sinks": beside(q, s_aux),
        "dropout": dropout,
        "deterministic": bool(deterministic),
    }
    if (cu_seq_lens_q is None) != (cu_seq_lens_k is None):
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be given together")

    stated = getattr(module, "is_causal", None) if is_causal is None else is_causal
    causal = bool(stated)
    if cu_seq_lens_q is not None and not attends_within_text(module, causal):
        cu_seq_lens_q = cu_seq_lens_k = None
    given, mask, bias = resolved(attention_mask), None, position_bias
    if indices is not None:
        bias = _both(bias, _selected(indices, keys))
    if isinstance(given, Mask):
        mask = _for_layer(given, module, stated)
        # Only the layer knows whether a mask of another pattern is causal.
        if cu_seq_lens_q is None and (given.is_pattern or causal):
            mask = mask.divided(extras.get("position_ids"), module)
            cu_seq_lens_q = cu_seq_lens_k = mask.offsets if mask.explicit is None else None
        is_varlen = cu_seq_lens_q is not None
        if (
            mask.explicit is not None
            or mask.shape != (batch, 1, queries, keys)
            or (is_varlen and mask.used_k is not None)
            # A varlen call's bias counts from each sequence's start.
            or (bias is not None and (is_varlen or mask.rows is not None))
        ):
            bias, mask = _both(bias, mask.kept()), None
        else:
            options["window"] = mask.window
    elif given is None:
        options["window"] = _window(causal, sliding_window)
    elif given.ndim == 4:
        bias = _both(bias, given)
    else:
        raise ValueError(
            f"attention_mask reached a layer with shape {tuple(given.shape)}. "
            "It must be 4-D, or come from one of transformers' mask functions"
        )

    if cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        if bias is None:
            if mask is not None and mask.window[1] == 0 and mask.align == "top_left":
                k, v = k[:, :queries], v[:, :queries]  # A new static KV cache has more rows.
            q, k, v = (x.flatten(0, 1) for x in (q, k, v))
            options.update(cu_seqlens_q=cu_seq_lens_q, cu_seqlens_k=cu_seq_lens_k)
        elif queries == keys:
            bias = _both(bias, same_document(cu_seq_lens_q, cu_seq_lens_k, batch, queries))
        else:
            raise instride.Unsupported(
                "cu_seq_lens_q goes with padding, a 4-D mask or a position bias only where there "
                f"are as many queries as keys, not {queries} and {keys}"
            )
    elif mask is not None:
        options.update(align=mask.align, seqlens_q=mask.used_q, seqlens_k=mask.used_k)
        if mask.rows is not None and mask.first_k is not None:
            q, (k, v, pitch) = q.flatten(0, 1), _keys_end_to_end(q, key, value)
            options.update(
                cu_seqlens_q=mask.first_q, cu_seqlens_k=mask.first_k.add(mask.rows, alpha=pitch)
            )

    if bias is not None:
        say_once(f"{type(module).__name__} has a dense mask or bias, so it runs a slower kernel")
    out: Tensor = instride.attention(q, k, v, bias=beside(q, bias), **options)
    if bias is not None and cu_seq_lens_q is not None:  # The offsets have become a part of it.
        spoiled = spoiled_rows(batch * queries, cu_seq_lens_q, cu_seq_lens_k).view(batch, -1, 1, 1)
        out = out * torch.where(spoiled, math.nan, 1).to(out.dtype)
    return out.view(batch, queries, *out.shape[-2:]), None
