"""PyTorch's `scaled_dot_product_attention`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import Unsupported, attention
from .._torch_arguments import check_tensor
from ._arguments import call, scalar

_NAMES = {
    "q": "query",
    "k": "key",
    "v": "value",
    "bias": "attn_mask",
    "dropout": "dropout_p",
    "causal": "is_causal",
}


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention of query (..., H, L, E) over key (..., Hk, S, E) and value (..., Hv, S, Ev).

    The leading axes broadcast, and with `enable_gqa` Hk and Hv may be any divisors of H. The
    causal diagonal passes through the top left corner. A row that sees no key is 0.

    Returns:
        (..., H, L, Ev). From rank 4 on it is stored as (..., L, H, Ev).

    Raises:
        Unsupported: float64, float32 on a GPU, nested tensors, or a head size of 0.
    """
    _check_operands(query, key, value, enable_gqa)
    dropout_p, scale = scalar("dropout_p", dropout_p), scalar("scale", scale)
    align = "top_left"
    if type(attn_mask).__name__ == "CausalBias":  # Importing the class would load the compiler.
        align = _corner(attn_mask, query, key, is_causal)
        attn_mask, is_causal = None, True

    rank = max(query.dim(), key.dim(), value.dim())
    if attn_mask is not None and check_tensor("attn_mask", attn_mask).dim() > rank:
        raise ValueError(f"attn_mask has rank {attn_mask.dim()}, but the scores have rank {rank}")
    # Unless they are grouped, the matrices of a rank-3 call count as a batch with one head.
    adds_heads = rank == 2 or (rank == 3 and not enable_gqa)
    q, k, v = (_lifted(x, rank, adds_heads) for x in (query, key, value))
    batch: Sequence[int] = q.shape[:-3]
    last = 1 if enable_gqa else 2
    if rank > 4 or k.shape[:last] != q.shape[:last] or v.shape[:2] != k.shape[:2]:
        batch, heads, kv_heads = _broadcast(q, k, v, enable_gqa, (query, key, value))
        q, k, v = _folded(q, batch, heads), _folded(k, batch, kv_heads), _folded(v, batch, kv_heads)
    if attn_mask is not None and rank != 4:
        attn_mask = _folded_mask(_lifted(attn_mask, rank, adds_heads), batch, attn_mask)

    drops_all = dropout_p == 1
    out: Tensor = call(
        attention,
        _NAMES,
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        bias=attn_mask,
        dropout=0.0 if drops_all else dropout_p,
        causal=is_causal,
        align=align,
        scale=scale,
    )
    out = (out * 0 if drops_all else out).transpose(1, 2)
    if rank < 4:
        out = out.squeeze(1 if adds_heads else 0)
        return out.squeeze(0) if rank == 2 else out
    return out if rank == 4 else torch.unflatten(out, 0, batch)


def _check_operands(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    least = 3 if enable_gqa else 2
    for name, x in ("query", query), ("key", key), ("value", value):
        if check_tensor(name, x).dim() < least:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; it needs {least} axes or more")
        if x.dtype == torch.float64:
            raise Unsupported(f"{name} has dtype float64, which no engine serves")
        if x.shape[-1] == 0:
            raise Unsupported(f"{name} has head size 0; the least is 1")
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(f"key has head size {key.shape[-1]}, but query has {query.shape[-1]}")
    if value.shape[-2] != key.shape[-2]:
        raise ValueError(f"value has {value.shape[-2]} rows, but key has {key.shape[-2]}")


def _corner(bias: Any, query: Tensor, key: Tensor, is_causal: bool) -> str:
    """A `torch.nn.attention.bias.CausalBias` is a tensor whose values mean nothing."""
    if is_causal:
        raise ValueError("attn_mask is a CausalBias, so is_causal must be False")
    sizes, wanted = (bias.seq_len_q, bias.seq_len_kv), (query.shape[-2], key.shape[-2])
    if sizes != wanted:
        raise ValueError(f"attn_mask is a CausalBias for lengths {sizes}, but they are {wanted}")
    return "bottom_right" if bias.variant.name == "LOWER_RIGHT" else "top_left"


def _lifted(x: Tensor, rank: int, adds_heads: bool) -> Tensor:
    """Adds axes of size 1, so that there are heads and at least one batch axis."""
    if x.dim() < rank:
        x = x[(None,) * (rank - x.dim())]
    if adds_heads:
        x = x.unsqueeze(-3)
    return x if x.dim() >= 4 else x.unsqueeze(0)


def _broadcast(
    q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool, given: Sequence[Tensor]
) -> tuple[list[int], int, int]:
    """The batch's shape, the heads of the result, and those that k and v can both be given."""
    last = -3 if enable_gqa else -2
    sizes = []
    for axis in zip(q.shape[:last], k.shape[:last], v.shape[:last], strict=True):
        larger = [size for size in axis if size != 1]
        if any(size != larger[0] for size in larger):
            shapes = ", ".join([f"{tuple(x.shape)}" for x in given])
            hint = "" if enable_gqa else "; grouped heads need enable_gqa=True"
            raise ValueError(f"query, key and value do not broadcast: {shapes}{hint}")
        sizes.append(larger[0] if larger else 1)
    heads = q.shape[-3] if enable_gqa else sizes.pop()
    k_heads, v_heads = k.shape[-3], v.shape[-3]
    for name, count in ("key", k_heads), ("value", v_heads):
        if count == 0 or heads == 0:
            raise Unsupported(f"query or {name} has 0 heads; the least is 1")
        if heads % count != 0:
            raise ValueError(f"{name} has {count} heads, which does not divide query's {heads}")
    fewer, more = min(k_heads, v_heads), max(k_heads, v_heads)
    return sizes, heads, more if more % fewer == 0 else heads


def _folded(x: Tensor, batch: Sequence[int], heads: int) -> Tensor:
    """(B, heads, rows, columns): a view, unless no single stride can step through B or heads."""
    own, rows, columns = x.shape[-3:]
    if x.dim() == 4 and x.shape[0] == batch[0] and own == heads:
        return x
    x = x.unsqueeze(-3).expand(*batch, own, heads // own, rows, columns)
    return x.reshape(math.prod(batch), heads, rows, columns)


def _folded_mask(mask: Tensor, batch: Sequence[int], given: Tensor) -> Tensor:
    own = mask.shape[:-3]
    if any(size != 1 and size != wanted for size, wanted in zip(own, batch, strict=True)):
        raise ValueError(
            f"attn_mask has shape {tuple(given.shape)}, which does not broadcast to a batch of "
            f"{tuple(batch)}"
        )
    # A mask that all share stays unexpanded, and so does its gradient.
    return _folded(mask, own if all(size == 1 for size in own) else batch, mask.shape[-3])
