"""Describes a window and its padding by the lengths and offsets that `attention` takes."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import Unsupported
from .._frameworks.torch.private import assert_async, is_traced
from ._mask import Mask, readable


def _describe_rows(mask: Mask, padding: Tensor | None) -> bool:
    """Sets the lengths and first rows. Returns False if there are none that give this mask."""
    batch, _, queries, keys = mask.shape
    left, right = mask.window
    banded = left is not None or right is not None
    known = not isinstance(mask.diagonal, Tensor)
    # From the top left, the diagonal does not depend on how many keys are used.
    from_start = not banded or (known and mask.diagonal == 0)
    end = mask.diagonal + queries if right == 0 else keys  # Of the keys that a query may see.
    if not from_start and (right != 0 or (known and not 0 <= end <= keys)):
        return False
    mask.align = "top_left" if from_start else "bottom_right"
    spare_keys = not from_start and not (known and end == keys)

    if padding is None:
        if spare_keys:
            mask.used_k = torch.zeros(batch, dtype=torch.int64, device=mask.device) + end
        return True

    columns = torch.arange(keys, device=mask.device)
    tokens = padding & (columns < end)
    used = tokens.sum(1)
    first = torch.where(tokens, columns, keys).amin(1)
    last = torch.where(tokens, columns + 1, 0).amax(1) if from_start else end
    irregular = ((last - first != used) & (used > 0)).any()
    padded = on_left = True
    if readable(padding):
        flags = torch.stack([irregular, (used != end).any(), (first > 0).any()])
        has_holes, padded, on_left = flags.tolist()
        if has_holes:
            return False
    else:
        assert_async(
            ~irregular,
            "instride: in a graph, the tokens of each row of attention_mask must be one run, "
            "which with a cache ends at the last query. Pass a 4-D mask",
        )
    if padded:
        mask.padding = padding
    if padded or spare_keys:
        mask.used_k = used
    if on_left:
        rows = torch.arange(batch + 1, device=mask.device)
        mask.rows, mask.first_k = rows.clamp(max=batch - 1), pad(first, (0, 1), value=keys)
        mask.first_q = rows * queries
        if banded and from_start:
            skipped = first.clamp(max=queries)
            mask.first_q, mask.used_q = mask.first_q + pad(skipped, (0, 1)), queries - skipped
    return True


def describe(
    mask: Mask,
    window: tuple[int | None, int | None],
    diagonal: int | Tensor,
    padding: Tensor | None,
    offsets: Tensor | None,
) -> Mask:
    mask.is_pattern, mask.window, mask.diagonal, mask.offsets = True, window, diagonal, offsets
    # Only the compiler's graphs are sure to keep an assertion about the padding.
    is_unchecked = not torch.compiler.is_compiling() and is_traced()
    if is_unchecked or not _describe_rows(mask, padding):
        mask.padding = padding
        mask.explicit = mask.kept_in_documents()
    return mask


def reverse_causality(mask: Mask) -> Mask:
    """As flash attention reads it: both sides of a window that is not causal are alike."""
    if not mask.is_pattern:
        raise Unsupported("a layer with is_causal=False got a mask of causal chunks")
    if mask.reversed is not None:
        return mask.reversed
    (batch, _, queries, keys), left, padding = mask.shape, mask.window[0], mask.padding
    end = mask.diagonal + queries
    if mask.is_causal and (isinstance(end, Tensor) or end != keys):  # A KV cache has unused rows.
        used = torch.arange(keys, device=mask.device) < end
        padding = used.expand(batch, -1) if padding is None else padding & used
    window = left, left if mask.is_causal else 0
    other = describe(Mask(mask.shape, mask.device), window, mask.diagonal, padding, mask.offsets)
    other.may_be_packed = mask.may_be_packed
    if not torch.compiler.is_compiling():
        mask.reversed = other
    return other


def last_rows(mask: Mask, count: int) -> Mask:
    """A view of a pattern that has no documents."""
    batch, _, queries, keys = mask.shape
    view = Mask((batch, 1, count, keys), mask.device)
    view.whole = mask
    return describe(view, mask.window, mask.diagonal + (queries - count), mask.padding, None)
