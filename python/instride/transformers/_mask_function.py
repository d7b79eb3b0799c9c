"""The mask function. It runs once a forward, and describes the mask by lengths and offsets."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.masking_utils import causal_mask_function, sdpa_mask

from ._describe import describe
from ._mask import Mask, offsets_of, readable
from ._mask_tensor import as_tensor
from ._pattern import Pattern, recognise


def _pattern_of(function: Callable[..., Any], is_own: bool) -> Pattern | None:
    """A model's own function counts only as a window with image blocks, of which it has none."""
    pattern = None if is_own and torch.compiler.is_compiling() else recognise(function)
    if pattern is None or pattern.blocks is None:
        return None if is_own else pattern
    if (is_own and pattern.documents is not None) or not readable(pattern.blocks):
        return None
    return None if (pattern.blocks >= 0).any() else pattern


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | None = None,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    local_size: int | None = None,
    **hints: Any,
) -> Tensor:
    """A model that allows a skip lets other implementations go by each layer's is_causal."""
    mask = Mask((batch_size, 1, q_length, kv_length), torch.device(device))
    diagonal = q_offset - kv_offset
    nothing_cached = not isinstance(diagonal, Tensor) and diagonal == 0 and q_length == kv_length
    mask.may_be_packed = attention_mask is None and nothing_cached and q_length > 1

    pattern = _pattern_of(mask_function, is_own=use_vmap)
    if pattern is not None and (pattern.documents is None or q_length == kv_length):
        padding = offsets = None
        if attention_mask is not None:
            padding = attention_mask[:, kv_offset : kv_offset + kv_length].bool()
            padding = pad(padding, (0, kv_length - padding.shape[1])).expand(batch_size, -1)
        if pattern.documents is not None:
            offsets = offsets_of(pattern.documents[:, 1:] != pattern.documents[:, :-1])
        describe(mask, (pattern.left, pattern.right), diagonal, padding, offsets)
        causal = pattern.right == 0
        if offsets is not None or not causal:
            mask.may_be_packed = False
        if offsets is not None or (allow_is_causal_skip if causal else allow_is_bidirectional_skip):
            mask.is_causal = causal
        return as_tensor(mask, dtype)

    if allow_is_causal_skip and local_size is not None:
        mask.is_causal = True
    mask.explicit = sdpa_mask(
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,  # type: ignore[arg-type]
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        allow_is_causal_skip=False,
        use_vmap=use_vmap,
        device=device,
    )
    return as_tensor(mask, dtype)
