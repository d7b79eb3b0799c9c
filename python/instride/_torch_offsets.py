"""For integrations that turn offsets into something else before `attention` can check them."""

import torch
from torch import Tensor

from ._ops.attention import attention


def spoiled_rows(rows: int, offsets_q: Tensor, offsets_k: Tensor | None = None) -> Tensor:
    """(rows,), True where `attention` would give NaN for these offsets. The host reads nothing."""
    x = offsets_q.new_zeros((rows, 1, 8), dtype=torch.bfloat16)
    out: Tensor = attention(x, x, x, cu_seqlens_q=offsets_q, cu_seqlens_k=offsets_k, window=(0, 0))
    return out[:, 0, 0].isnan()
